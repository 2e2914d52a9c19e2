"""A layout says, as data, how the bytes of a shard in the view are made from its source.

    source and `patches` --`extents`--> checked bytes --inflate--> `records` --`wrap`--> the file

The records are served in segments. Each part of a segment is either a range of the source that is
kept, or a *stand-in*: a copy of another record of the same shard, its *donor*, at the size of the
record that was lost. A stand-in is the same whether it was chosen at an open or during a read.

A row and the map blocks that it names are the stored form of a layout. A layout never changes and
holds nothing open, so any thread may ask it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import eq
from typing import NamedTuple

from tfrecordfs.index.judge.sidecars.tfds import Slices
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.records.patches import Patch
from tfrecordfs.index.storage.map_blocks import BlockReader, MapBlock, patches_of
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import Extents, SegmentMap, extents_in_file

StandIns = Mapping[int, int]  # for the number of each record that has one, that of its donor

_LEAST_SLICE = 100  # records


class Layout(NamedTuple):
    row: Row
    # The ranges to read from the source file, each with the CRC that it must have.
    extents: Extents
    # None for a compressed file that is served as it is. For a plain one, these are `extents`.
    records: SegmentMap | None = None
    wrap: Encoding = "none"
    # Whether a record may get a stand-in while the file is open.
    replaceable: bool = False
    # By the segment that their records start in.
    stand_ins: Mapping[int, StandIns] = {}
    stored: int = 0  # how many of them the row has
    slices: Slices = Slices()  # a donor comes from the same one as the lost record
    patches: Sequence[Patch] = ()  # laid over the source before its extents are checked

    @property
    def record_map(self) -> SegmentMap | None:
        """The records, if the extents hold them with no inflating."""
        return self.records if self.records is self.extents else None

    @property
    def is_plain(self) -> bool:
        """Whether the view's file is just the extents, end to end, apart from any stand-ins."""
        return self.wrap == "none" and self.records in (None, self.extents)

    @property
    def can_count_on_stand_ins(self) -> bool:
        """Records that are no protobuf can't be padded, so only those of one size have donors.

        In a small slice, too many of the records are the smallest, for which no donor fits.
        """
        row, records = self.row, self.records
        if len(self.slices.around(0)) < _LEAST_SLICE:
            return False
        if records is None or not (self.replaceable and row.opaque):
            return self.replaceable
        second = records.segments_with(0).stop
        is_even = records.starts[second] * row.records == records.firsts[second] * row.kept
        return second < len(records) and is_even

    def continuations(self) -> Iterator[bool]:
        """For each extent, whether it is a later part of a large record that may get a stand-in."""
        if self.records is None or not self.replaceable:
            return repeat(False, len(self.extents))
        return map(eq, self.records.firsts, self.records.firsts[1:])

    def segments_with_stand_ins(self) -> Iterator[int]:
        for first in self.stand_ins:
            assert self.records is not None
            yield from self.records.segments_with(first)

    def count_new_stand_ins(self) -> int:
        """Those that readers have needed, and that the row does not have."""
        return sum(map(len, self.stand_ins.values())) - self.stored

    def with_stand_ins(self, new: StandIns) -> "Layout":
        assert self.records is not None
        changed: dict[int, dict[int, int]] = {}
        for record, donor in new.items():
            if (number := self.records.holding(record)) not in changed:
                changed[number] = dict(self.stand_ins.get(number, {}))
            changed[number][record] = donor
        return self._replace(stand_ins={**self.stand_ins, **changed})


def layout_of(row: Row, encoding: Encoding, read_block: BlockReader) -> Layout:
    """For serving a shard in an encoding. It is `replaceable` wherever its bytes allow that."""
    extents, patches = extents_in_file(row, read_block), patches_of(row, read_block)
    if isinstance(extents, SegmentMap):
        # A wrapped stream ends in a checksum of all its records, so none of them may ever change.
        layout = Layout(row, extents, extents, encoding, encoding == "none")
    elif row.intact and encoding == row.encoding:
        return Layout(row, extents, patches=[*patches])
    else:
        layout = Layout(row, extents, SegmentMap(row, read_block), encoding)
    stored = stand_ins_of(row, read_block)
    return layout.with_stand_ins(stored)._replace(stored=len(stored), patches=[*patches])


def stand_ins_of(row: Row, read_block: BlockReader) -> StandIns:
    return dict(json.loads(read_block(row, row.stand_ins))["stand_ins"]) if row.stand_ins else {}


def pack(stand_ins: StandIns) -> MapBlock:
    """The block that `Row.stand_ins` names."""
    return MapBlock.of(json.dumps({"stand_ins": sorted(stand_ins.items())}).encode())
