"""A shard as a list of its records and gaps, each of which knows where its bytes are to be had."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from tfrecordfs.index.records.framing import FOOTER
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.records.segments import Reason, Segment, Skip, load, whole_records
from tfrecordfs.index.records.window import ByteSource, read

from .gaps import MISPLACED, Gap, read_gap

_MOST_ATTEMPTS = 4  # of a download, within one record
_MOST_COMPARED = 16 << 20  # bytes, which are held in memory


class Piece(NamedTuple):
    """One valid record, or one gap, or any range of a file that is taken as it is."""

    file: ByteSource
    offset: int
    size: int
    key: int = 0  # a record's size and CRC as one number, which stands for its bytes
    gap: Gap | None = None

    @property
    def footer(self) -> bytes:
        return (self.key & 0xFFFFFFFF).to_bytes(FOOTER, "little")


def pieces_of(stream: ByteSource, found: Iterable[Segment | Skip]) -> list[Piece]:
    """From what a scan found, in order. Raises OSError if the records are no longer as scanned."""
    pieces: list[Piece] = []
    # The gaps by position, and whether they have copies, whose bytes belong somewhere else.
    gaps: dict[int, bool] = {}
    for whole in whole_records(found):
        if isinstance(whole, Skip):
            start = pieces.pop().offset if len(pieces) - 1 in gaps else whole.offset
            gaps[len(pieces)] = gaps.get(len(pieces)) or whole.reason == Reason.COPY
            pieces.append(Piece(stream, start, whole.offset + whole.length - start, gap=MISPLACED))
            continue
        data, start = load(stream, whole), whole[0].offset
        for offset, size, _ in whole[0].records():
            end = offset - start + size
            key = size << 32 | int.from_bytes(data[end - FOOTER : end], "little")
            pieces.append(Piece(stream, offset, size, key))
    sizes = {piece.size for piece in pieces if piece.key} if gaps else set()
    for at in (at for at, has_copies in gaps.items() if not has_copies):
        start, size = pieces[at][1:3]
        gap = read_gap(stream, start, start + size, at == len(pieces) - 1, sizes)
        is_junk = gap.held_a_record and _is_false_start(pieces, at)
        pieces[at] = pieces[at]._replace(gap=Gap(tail=gap.tail) if is_junk else gap)
    return pieces


def _is_false_start(pieces: list[Piece], at: int) -> bool:
    """Whether a gap only repeats bytes of the records on either side, and so shows no other.

    A download leaves one if it breaks off inside a record, and goes on from a little earlier.
    """
    near = pieces[max(0, at - 1) : at + 2]
    if at + 1 == len(pieces) or size_of(near) > _MOST_COMPARED:
        return False
    rest, following = (bytes(read(*piece[:3])) for piece in pieces[at : at + 2])
    before = bytes(read(*pieces[at - 1][:3])) if at else b""
    for _ in range(_MOST_ATTEMPTS):
        rest = rest[len(os.path.commonprefix([rest, following])) :]
        if before.endswith(rest):
            return True
    return False


def keys_of(pieces: Iterable[Piece]) -> list[int]:
    return [piece.key for piece in pieces if piece.key]


def is_among(some: Iterable[int], keys: Iterable[int]) -> bool:
    """Whether all of `some` occur in `keys`, in the same order."""
    rest = iter(keys)
    return all(key in rest for key in some)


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


class Result(NamedTuple):
    """The bytes that are to take a shard's place."""

    data: Joined
    encoding: Encoding
    keys: list[int]  # of its records
    is_whole: bool
    gaps: Sequence[int] = ()  # the sizes of those that remain
    ends_in_damage: bool = False

    @property
    def reach(self) -> int:
        """Of a plain shard: how many records its bytes may stand for, damaged ones included.

        A gap at the end may be a cut, so that one does not get the benefit of the doubt.
        """
        sizes = [key >> 32 for key in self.keys]
        inside = self.gaps[:-1] if self.ends_in_damage else self.gaps
        at_the_end = sum(self.gaps[len(inside) :]) * len(sizes) / sum(sizes)
        smallest = min(sizes)
        return len(sizes) + sum(ceil(gap / smallest) for gap in inside) + ceil(at_the_end)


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
