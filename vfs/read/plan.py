"""A read plan says, as data, how the bytes of a shard in the view are made from its source.

    source file --`extents`--> checked bytes --`inflation`--> records --`wrap`--> the view's file

A plan never changes, holds nothing open, and is shared by all the readers of one version.
"""

from collections.abc import Iterator
from itertools import repeat
from operator import eq
from typing import NamedTuple

from tfrecordfs.index.judge.names import is_log
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.records.segments import Extent, u32s
from tfrecordfs.index.records.window import WINDOW
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import Extents, SegmentMap


class ReadPlan(NamedTuple):
    row: Row
    # The ranges to read from the source file, each with the CRC that it must have.
    extents: Extents
    # For a compressed source that can't be served as it is: the records, after inflating those.
    inflation: SegmentMap | None = None
    # The encoding to wrap the records in.
    wrap: Encoding = "none"
    # For a plain source: `extents` again, with its records.
    record_map: SegmentMap | None = None
    # Whether a record may get a stand-in while the file is open.
    replaceable: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the view's file is just the extents, end to end."""
        return self.inflation is None and self.wrap == "none"

    def continuations(self) -> Iterator[bool]:
        """For each extent, whether it is a later part of a large record that may get a stand-in."""
        if self.record_map is None or not self.replaceable:
            return repeat(False, len(self.extents))
        return map(eq, self.record_map.firsts, self.record_map.firsts[1:])

    @property
    def can_count_on_stand_ins(self) -> bool:
        """Records that are no protobuf can't be padded, so only those of one size have donors."""
        row, records = self.row, self.record_map
        if records is None or not (self.replaceable and row.opaque):
            return self.replaceable
        second = records.segments_with(0).stop
        is_even = records.starts[second] * row.records == records.firsts[second] * row.kept
        return second < len(records) and is_even


def plan_read(
    row: Row, encoding: Encoding, read_block: BlockReader, *, stand_ins: bool
) -> ReadPlan:
    """The plan for serving a shard in an encoding."""
    if row.encoding == "none":
        segments = SegmentMap(row, read_block)
        # A wrapped stream ends in a checksum of all its records, so none of them may ever change.
        # In a saved dataset, another record would be a wrong tensor.
        replaceable = stand_ins and encoding == "none" and not (row.saved or is_log(row.path))
        return ReadPlan(row, segments, None, encoding, segments, replaceable)
    whole_file = Extents()
    for number, crc in enumerate(u32s(read_block(row, row.file_crcs))):
        whole_file.append(Extent(number * WINDOW, min(WINDOW, row.size - number * WINDOW), crc))
    if row.intact and encoding == row.encoding:
        return ReadPlan(row, whole_file)
    return ReadPlan(row, whole_file, SegmentMap(row, read_block), encoding)
