"""Gathers the records of an indexed segment from copies of it. It does no I/O."""

from itertools import groupby

from tfrecordfs.index.records.framing import FOOTER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.segments import Segment

_CONVINCING = 4  # records in a row, where a foreign one has the same short tag 1 time in 256


class Gathering:
    def __init__(self, segment: Segment, first: int) -> None:
        """`first` is the number of the segment's first record."""
        records = enumerate(segment.records(), first)
        # By number: each record's start in the segment, its size and its tag.
        self.places = {n: (at - segment.offset, size, tag) for n, (at, size, tag) in records}
        self.missing = set(self.places)  # those that no copy has had yet
        self.data = bytearray(segment.size)
        self._has_short_tags = segment.has_short_tags

    def take_from(self, copy: bytes) -> bool:
        """Takes what the copy has as it was indexed. Returns whether it has foreign records.

        A foreign record is valid, but has another length or tag. Where there are such, some will
        have the right short tag by chance. So then only long runs count, without those of their
        ends that touch a foreign record.
        """
        good, foreign, view = [], set(), memoryview(copy)
        for number, (start, size, tag) in self.places.items():
            record = view[start : start + size]
            is_valid = walk_records(record, 1)[0] == size
            if is_valid and record[-FOOTER:][: len(tag)] == tag:
                good.append(number)
            elif is_valid or claimed_length(record) not in (None, size - OVERHEAD):
                foreign.add(number)
        if foreign and self._has_short_tags:
            runs = (
                [n for _, n in run] for _, run in groupby(enumerate(good), lambda e: e[1] - e[0])
            )
            convincing = (number for run in runs if len(run) >= _CONVINCING for number in run)
            good = [n for n in convincing if foreign.isdisjoint((n - 1, n + 1))]
        for start, size, _ in map(self.places.__getitem__, self.missing.intersection(good)):
            self.data[start : start + size] = view[start : start + size]
        self.missing.difference_update(good)
        return bool(foreign)
