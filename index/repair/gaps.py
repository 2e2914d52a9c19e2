"""What the damaged bytes between valid records still show of the records that they were."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, claimed_length, masked
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.window import WINDOW, ByteSource, read

Place = tuple[ByteSource, int]  # a file, and an offset in it


class Trace(NamedTuple):
    """A damaged record whose header is valid."""

    at: int  # in its gap
    size: int
    stored: bytes = b""  # its footer, if the damage can't have run through that
    computed: bytes = b""  # the footer that its payload would have

    def fits(self, footer: bytes) -> bool:
        """Either its payload is true, or its footer is, but for a byte or two or a filling."""
        is_filled = 1 in (len(set(self.stored[1:])), len(set(self.stored[:-1])))
        differing = sum(a != b for a, b in zip(footer, self.stored, strict=False))
        return footer == self.computed or differing <= 2 or is_filled


class Gap(NamedTuple):
    """A range with no usable record."""

    held_a_record: bool = False  # else it may be junk that was added
    traces: tuple[Trace, ...] = ()
    tail: bytes = b""  # its last bytes, which may be a footer
    others: tuple[Place, ...] = ()  # where other copies have the same range, damaged too
    is_misplaced: bool = False  # its bytes were repeated or rewritten, and so show nothing


MISPLACED = Gap(is_misplaced=True)


def read_gap(
    stream: ByteSource, start: int, end: int, is_last: bool, sizes: Collection[int]
) -> Gap:
    """`sizes` are those that the shard's valid records have."""
    head = bytes(read(stream, start, min(HEADER, end - start)))
    tail = bytes(read(stream, at := max(start, end - FOOTER), end - at))
    traces = tuple(_traces(stream, start, end, is_last))
    length = int.from_bytes(head[:4], "little")
    signs = (
        traces,
        not any(head) and any(tail),  # zeros have torn a record
        len(sizes) == 1 and not (end - start) % min(sizes),
        len(head) > 1 and 0 < length < 2 * max(sizes, default=0),  # a part of a header
    )
    return Gap(any(signs), traces, tail)


def _traces(stream: ByteSource, start: int, end: int, is_last: bool) -> Iterator[Trace]:
    at, length = start, claimed_length(read(stream, start, HEADER))
    while at < end and length is not None:
        stop = at + OVERHEAD + length
        trace = Trace(at - start, stop - at)
        following = claimed_length(read(stream, stop, HEADER)) if stop < end else None
        if following is not None or (stop == end and not is_last):
            crc = 0
            for offset in range(at + HEADER, stop - FOOTER, WINDOW):
                crc = crc32c(read(stream, offset, min(WINDOW, stop - FOOTER - offset)), crc)
            stored = bytes(read(stream, stop - FOOTER, FOOTER))
            trace = trace._replace(stored=stored, computed=masked(crc))
        yield trace
        at, length = stop, following
