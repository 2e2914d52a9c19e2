"""Restores the framing of a record whose payload is whole. A payload is never changed here.

| what is restored          | the evidence                          | the chance of a wrong record |
|---------------------------|---------------------------------------|------------------------------|
| a header                  | the footer, at one of up to 16 places | 16 in 2**32                  |
| a footer with one bad bit | the header, and the footer's other 31 | 32 in 2**32                  |
| both, since the scan      | the footer that the index has         | 1 in 2**32                   |

Damage to an odd number of bits doubles these, because the CRC's polynomial has the factor x + 1.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from tfrecordfs.index.records import framing
from tfrecordfs.index.records.framing import FOOTER, HEADER, MAX_LENGTH, OVERHEAD
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.patches import Patch, differences
from tfrecordfs.index.records.protobuf import fields
from tfrecordfs.index.records.scanner import LOOK_AHEAD
from tfrecordfs.index.records.segments import Skip
from tfrecordfs.index.records.window import Window


def reframe_gaps(window: Window, gaps: Iterable[Skip]) -> Iterator[Patch]:
    """For the gaps that a scan has found. Each is followed for as long as its lengths are known."""
    for gap in gaps:
        start, stop = gap.offset, gap.offset + gap.length
        while stop - start >= OVERHEAD:
            claimed = framing.claimed_length(window.peek(start, HEADER))
            following = stop if claimed is None else start + OVERHEAD + claimed
            places = _guesses(window, start, stop) if claimed is None else [(start, following)]
            for first, end in places:
                is_possible = end <= stop and OVERHEAD <= end - first <= OVERHEAD + MAX_LENGTH
                if is_possible and (patches := reframe(window, first, end)):
                    yield from patches
                    following = end
                    break
            start = following


def _guesses(window: Window, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Where a record may lie, in a range that starts with a bad header."""
    head = window.peek(start, HEADER)
    ends = [start + OVERHEAD + length for length in framing.surviving_lengths(head)]
    with suppress(ValueError, StopIteration):  # an Example is one field, which has its own length
        ends.append(next(fields(window.peek, start + HEADER, stop)).stop + FOOTER)
    ends += [stop] * (stop - start <= LOOK_AHEAD)
    yield from ((start, end) for end in dict.fromkeys(ends))
    if not any(head) and stop - start <= LOOK_AHEAD:  # zeros may end in a later record's header
        for chunk in window.chunks(start, stop):
            start += len(chunk) - len(rest := bytes(chunk).lstrip(b"\0"))
            if rest:
                yield from ((start - zeros, stop) for zeros in range(1, HEADER + 1))
                return


def reframe(window: Window, start: int, stop: int, tag: bytes = b"") -> list[Patch]:
    """For a range that may be one record. `tag` is what the index has of its footer."""
    head, foot = window.peek(start, HEADER), window.peek(stop - FOOTER, FOOTER)
    if not (tag or any(foot)):
        return []  # a stretch of zeros may be long, and is not worth reading
    crc = 0
    for chunk in window.chunks(start + HEADER, stop - FOOTER):
        crc = crc32c(chunk, crc)
    header, footer = framing.header(stop - start - OVERHEAD), framing.masked(crc)
    bad_bits = (int.from_bytes(foot, "little") ^ int.from_bytes(footer, "little")).bit_count()
    is_proven = footer == tag or (footer.startswith(tag) and bad_bits <= (head == header))
    if not is_proven or len(foot) < FOOTER:
        return []
    return [Patch(start, header)] * (head != header) + differences(foot, footer, stop - FOOTER)
