"""Restores the framing of a record whose payload is whole. A payload is never changed here.

| what is restored          | the evidence                          | the chance of a wrong record |
|---------------------------|---------------------------------------|------------------------------|
| a header                  | the footer, at one of three lengths   | 3 in 2**32                   |
| a footer with one bad bit | the header, and the footer's other 31 | 32 in 2**32                  |
| both, since the scan      | the footer that the index has         | 1 in 2**32                   |

Damage to an odd number of bits doubles these, because the CRC's polynomial has the factor x + 1.
"""

from collections.abc import Iterable, Iterator

from tfrecordfs.index.records import framing
from tfrecordfs.index.records.framing import FOOTER, HEADER, MAX_LENGTH, OVERHEAD
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.patches import Patch
from tfrecordfs.index.records.scanner import LOOK_AHEAD
from tfrecordfs.index.records.segments import Skip
from tfrecordfs.index.records.window import Window


def reframe_gaps(window: Window, gaps: Iterable[Skip]) -> Iterator[Patch]:
    """For the gaps that a scan has found. Each is followed for as long as its lengths are known."""
    for gap in gaps:
        start, stop = gap.offset, gap.offset + gap.length
        while (room := stop - start - OVERHEAD) >= 0:
            head = window.peek(start, HEADER)
            claimed = framing.claimed_length(head)
            lengths = [claimed]
            if claimed is None:
                lengths = [*framing.surviving_lengths(head), room if room <= LOOK_AHEAD else None]
            for length in dict.fromkeys(lengths):
                if length is not None and length <= min(room, MAX_LENGTH):
                    if patches := reframe(window, start, start + OVERHEAD + length):
                        yield from patches
                        claimed = length
                        break
            start = stop if claimed is None else start + OVERHEAD + claimed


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
    patches = [Patch(stop - FOOTER + n, footer[n : n + 1]) for n in range(FOOTER)]
    patches = [each for each, byte in zip(patches, foot, strict=True) if each.data[0] != byte]
    return [Patch(start, header)] * (head != header) + patches
