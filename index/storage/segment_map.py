"""One shard's segments, arranged for finding a byte or a record. Any thread may ask."""

from array import array
from bisect import bisect_right

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.records.framing import OVERHEAD
from tfrecordfs.index.records.segments import Extent, Segment, u32s

from . import map_blocks
from .map_blocks import BlockReader
from .rows import Row, block_names


class Extents:
    """Extents that are served end to end: number `n` is bytes `starts[n]` to `starts[n + 1]`."""

    def __init__(self) -> None:
        self.starts = array("Q", [0])
        self.offsets = array("Q")
        self.crcs = array("I")

    def append(self, extent: Extent) -> None:
        self.starts.append(self.starts[-1] + extent.size)
        self.offsets.append(extent.offset)
        self.crcs.append(extent.crc)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, number: int) -> Extent:
        size = self.starts[number + 1] - self.starts[number]
        return Extent(self.offsets[number], size, self.crcs[number])


class SegmentMap(Extents):
    """The extents of a shard's valid records. In a compressed shard, offsets count inflated bytes.

    The records themselves take far more room, so they are read from the index only when wanted.
    """

    def __init__(self, row: Row, read_block: BlockReader) -> None:
        super().__init__()
        self.firsts = array("Q", [0])  # how many records start before each segment
        self._row = row
        self._read_block = read_block
        self._names = block_names(row.map_blocks)
        self._block_starts: list[int] = []  # the number of each map block's first segment
        self._decoded: tuple[int, list[Segment]] = (-1, [])  # the map block that was used last
        for name in self._names:
            self._block_starts.append(len(self))
            for extent, records in map_blocks.extents(read_block(row, name)):
                self.append(extent)
                self.firsts.append(self.firsts[-1] + records)
        if (self.starts[-1], self.firsts[-1]) != (row.kept, row.records):
            raise Malformed("a row disagrees with its map blocks")

    def segments_with(self, number: int) -> range:
        """The segment itself, or if it is part of a large record, all the segments of that."""
        if self.firsts[number] == self.firsts[number + 1]:  # no record starts in it
            number = self.holding(self.firsts[number] - 1)
        return range(number, min(len(self), bisect_right(self.firsts, self.firsts[number + 1]) - 1))

    def holding(self, record: int) -> int:
        """The segment that a record starts in."""
        return bisect_right(self.firsts, record) - 1

    def segment(self, number: int) -> Segment:
        which = bisect_right(self._block_starts, number) - 1
        decoded = self._decoded  # read once, because another thread may replace it
        if decoded[0] != which:
            data = self._read_block(self._row, self._names[which])
            decoded = self._decoded = which, map_blocks.segments(data)
        return decoded[1][number - self._block_starts[which]]

    def sizes(self) -> "array[int]":
        """The size of every record, with its framing."""
        lengths = (u32s(self.segment(number).lengths) for number in range(len(self)))
        return array("Q", (length + OVERHEAD for some in lengths for length in some))

    def moved_into(self, later: "SegmentMap") -> list[Segment] | None:
        """The segments at their offsets in a file that has all their records, or else None.

        Most damage moves nothing, and a short segment could match at a wrong place by chance. So
        their own offsets are tried first.
        """
        ours = list(map(self.segment, range(len(self))))
        if (places := self.places_in(later)) is None:
            return None
        records = [each for n in range(len(later)) for each in later.segment(n).records()]
        if set(records).issuperset(each for segment in ours for each in segment.records()):
            return ours
        moved: list[Segment] = []
        for segment, place in zip(ours, places, strict=True):
            # No record starts in the later segments of a large one.
            offset = records[place][0] if segment.tags else sum(moved[-1][:2])
            moved.append(segment._replace(offset=offset))
        return moved

    def places_in(self, earlier: "SegmentMap") -> list[int] | None:
        """For each segment, the number that its first record has in an earlier map of the shard.

        None means that these are not just some of the earlier records, in their order.
        """
        tags, lengths = bytearray(), bytearray()
        for segment in map(earlier.segment, range(len(earlier))):
            tags += segment.tags
            lengths += segment.lengths
        places, at = [], 0
        for segment in map(self.segment, range(len(self))):
            at = tags.find(segment.tags, at)
            while at >= 0 and not lengths.startswith(segment.lengths, 4 * at):
                at = tags.find(segment.tags, at + 1)
            if at < 0:
                return None
            places.append(at)
            at += len(segment.tags)
        return places
