"""Counts the records that a stream has lost, going by the gaps between its valid ones."""

from operator import add, sub
from typing import NamedTuple

from .framing import (
    FOOTER,
    HEADER,
    MAX_LENGTH,
    OVERHEAD,
    claimed_length,
    masked,
    surviving_lengths,
)
from .loops import crc32c
from .scanner import LOOK_AHEAD
from .segments import Reason, Skip
from .window import ByteSource, read


class Tally(NamedTuple):
    """What all the gaps of a stream have cost."""

    records: int = 0  # those that could be counted
    uncounted: int = 0  # bytes that held an unknown number of other records
    absent: int = 0  # bytes that a cut record claims, and that are not there
    repeated: int = 0  # skipped bytes that are no loss, because a download fetched them twice
    exact: bool = True  # whether `records` is all

    def estimate(self, kept: int, records: int) -> int:
        """All the lost records, if the uncounted ones were like the `records` in `kept` bytes."""
        guess = self.records + round(self.uncounted * records / (kept or 1))
        return max(guess, int(self.uncounted > 0))


class Stretch(NamedTuple):
    """What a range of a stream holds. One from the stream's start also marks a place in it."""

    length: int = 0
    valid: int = 0  # records, copies included
    skipped: int = 0  # bytes in gaps
    lost: int = 0  # this and the next two are as the first three of `Tally`
    uncounted: int = 0
    absent: int = 0
    breaks: int = 0  # gaps that are not exactly one record

    def plus(self, other: "Stretch") -> "Stretch":
        return Stretch._make(map(add, self, other))

    def minus(self, other: "Stretch") -> "Stretch":
        return Stretch._make(map(sub, self, other))


def measure(source: ByteSource, gap: Skip) -> Stretch:
    """A gap is exactly one record if its header, half of that, or its footer says so."""
    head = read(source, gap.offset, HEADER)
    claimed, room = claimed_length(head), gap.length - OVERHEAD
    if claimed == room or (claimed is None and _is_one_record(source, gap, head)):
        return Stretch(gap.length, skipped=gap.length, lost=1)
    uncounted = absent = 0
    if claimed is None:
        uncounted = gap.length
    elif claimed < room:
        uncounted = room - claimed
    # In the middle of a file, a header that claims more than the file holds is junk.
    elif gap.reason != Reason.TRUNCATED or not read(source, gap.offset + gap.length, 1):
        absent = claimed - room if claimed <= MAX_LENGTH else 0
    return Stretch(gap.length, 0, gap.length, int(claimed is not None), uncounted, absent, breaks=1)


def _is_one_record(source: ByteSource, gap: Skip, bad_header: bytearray) -> bool:
    room = gap.length - OVERHEAD
    if room >= 0 and any(bad_header) and room in surviving_lengths(bad_header):
        return True
    if not 0 < room <= LOOK_AHEAD:
        return False
    rest = memoryview(read(source, gap.offset + HEADER, room + FOOTER))
    return masked(crc32c(rest[:room])) == rest[room:]


def tally_of(whole: Stretch, once: Stretch, kept: int, records: int) -> Tally:
    """The loss of a stream of which so many `records` are served, in `kept` bytes.

    `once` is the part of the `whole` stream that a single download would have brought.
    """
    if once.length < kept:  # so it has been misjudged, and nothing can be taken for a repeat
        once = whole
    missing, repeated = once.length - kept, whole.length - once.length
    if missing > once.skipped:  # copies stand where other records were
        uncounted = once.uncounted + missing - once.skipped
        return Tally(once.lost, uncounted, once.absent, repeated, exact=False)
    if missing == once.skipped:
        return Tally(once.lost, once.uncounted, once.absent, repeated, exact=not once.breaks)
    # Another download has brought records that this one lost.
    if once.breaks:
        return Tally(0, missing, once.absent, repeated, exact=not missing)
    return Tally(records=once.valid + once.lost - records, repeated=repeated)
