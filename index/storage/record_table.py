"""Each record's length and tag, so that a read can check only the records that it touches.

It takes 8 bytes for each record, and never changes. Any thread may ask.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tfrecordfs.index.records.framing import OVERHEAD, Bytes
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.segments import u32s


class Stretch(NamedTuple):
    """Adjacent records of one segment. Its offsets count from the start of that."""

    start: int
    stop: int
    lengths: bytes
    tags: bytes

    def matches(self, data: Bytes) -> bool:
        return walk_records(data, len(data)) == (self.stop - self.start, self.lengths, self.tags)


class RecordTable:
    def __init__(self, firsts: Sequence[int], lengths: bytes, tags: bytes) -> None:
        """The fields are as in `SegmentMap` and `Segment`. Short tags can't vouch for a record."""
        self.firsts, self.lengths = firsts, lengths
        self.tags = tags if len(tags) == len(lengths) else b""
        self._latest: tuple[int, list[int]] = (-1, [])

    @cached_property
    def smallest(self) -> tuple[int, int]:
        """The segment of the first record of the least length, and where it starts in that."""
        lengths = u32s(self.lengths)
        number = bisect_right(self.firsts, record := lengths.index(min(lengths))) - 1
        before = lengths[self.firsts[number] : record]
        return number, sum(before) + OVERHEAD * len(before)

    def bounds(self, number: int) -> list[int]:
        """Where each record starts in a segment, and then where the last one ends."""
        latest = self._latest  # read once, because another thread may replace it
        if latest[0] != number:
            own = u32s(self.lengths[4 * self.firsts[number] : 4 * self.firsts[number + 1]])
            latest = self._latest = number, [0, *accumulate(map(OVERHEAD.__add__, own))]
        return latest[1]

    def around(self, number: int, start: int, stop: int) -> Stretch:
        """The records that a range of a segment touches. They must all start in that segment."""
        bounds = self.bounds(number)
        low, high = bisect_right(bounds, start) - 1, bisect_left(bounds, stop)
        part = slice(4 * (self.firsts[number] + low), 4 * (self.firsts[number] + high))
        return Stretch(bounds[low], bounds[high], self.lengths[part], self.tags[part])
