"""A shard as a list of its records and gaps, each of which knows where its bytes are to be had."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.records.segments import Reason, Segment, Skip, load, whole_records
from tfrecordfs.index.records.window import ByteSource, read

Place = tuple[ByteSource, int]  # a file, and an offset in it


class Gap(NamedTuple):
    """What is left of whatever stood in a range that has no usable record."""

    head: bytes = b""  # its first and last bytes, if they may be a record's header and footer
    tail: bytes = b""
    others: tuple[Place, ...] = ()  # where other copies have the same range, damaged too


class Piece(NamedTuple):
    """One valid record, or one gap, or any range of a file that is taken as it is."""

    file: ByteSource
    offset: int
    size: int
    key: int = 0  # a record's size and CRC as one number, which stands for its bytes
    gap: Gap | None = None


def pieces_of(stream: ByteSource, found: Iterable[Segment | Skip]) -> list[Piece]:
    """From what a scan found, in order. Raises OSError if the records are no longer as scanned."""
    pieces: list[Piece] = []
    for whole in whole_records(found):
        if isinstance(whole, Skip):
            pieces.append(
                gap_of(stream, whole, pieces.pop() if pieces and pieces[-1].gap else None)
            )
            continue
        data, start = load(stream, whole), whole[0].offset
        for offset, size, _ in whole[0].records():
            end = offset - start + size
            key = size << 32 | int.from_bytes(data[end - FOOTER : end], "little")
            pieces.append(Piece(stream, offset, size, key))
    return pieces


def keys_of(pieces: Iterable[Piece]) -> list[int]:
    return [piece.key for piece in pieces if piece.key]


def is_among(some: Iterable[int], keys: Iterable[int]) -> bool:
    """Whether all of `some` occur in `keys`, in the same order."""
    rest = iter(keys)
    return all(key in rest for key in some)


def gap_of(stream: ByteSource, skip: Skip, before: Piece | None = None) -> Piece:
    """The gap that a skip makes, together with the one just `before` it."""
    start, end = before.offset if before else skip.offset, skip.offset + skip.length
    # A download that began again has left bytes that belong somewhere else.
    if skip.reason == Reason.COPY or (before and before.gap == Gap()):
        return Piece(stream, start, end - start, gap=Gap())
    head = bytes(read(stream, start, min(HEADER, end - start)))
    tail = bytes(read(stream, last := max(start, end - FOOTER), end - last))
    return Piece(stream, start, end - start, gap=Gap(head, tail))


class Joined:
    """A `ByteSource` of pieces, end to end."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.ranges = list(_ranges(pieces))
        self._starts = [0, *accumulate(each.size for each in self.ranges)]
        self.size = self._starts[-1]

    def read_into(self, buffer: memoryview, offset: int) -> int:
        done = 0
        while done < len(buffer) and offset + done < self.size:
            number = bisect_right(self._starts, offset + done) - 1
            piece, skip = self.ranges[number], offset + done - self._starts[number]
            wanted = buffer[done : done + piece.size - skip]
            done += (got := piece.file.read_into(wanted, piece.offset + skip))
            if got < len(wanted):
                break
        return done


def _ranges(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Neighbours in one file become one range."""
    file, start, end = None, 0, 0
    for piece in pieces:
        if piece.file is not file or piece.offset != end:
            yield from [Piece(file, start, end - start)] if file else ()
            file, start = piece.file, piece.offset
        end = piece.offset + piece.size
    yield from [Piece(file, start, end - start)] if file else ()


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(piece.size for piece in pieces)
