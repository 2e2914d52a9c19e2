"""One shard's segments, arranged for finding a byte or a record. Any thread may ask."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import pairwise

from tfrecordfs.index.base.errors import Error, Malformed
from tfrecordfs.index.records.framing import OVERHEAD
from tfrecordfs.index.records.segments import Extent, Segment, comparable, u32s
from tfrecordfs.index.records.window import WINDOW

from . import map_blocks
from .map_blocks import BlockReader
from .record_table import RecordTable
from .rows import Row, block_names

_SMALL_BLOCK = 64 << 10
_MOST_IN_A_TABLE = 1 << 24  # records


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

    def __iter__(self) -> Iterator[Extent]:
        return map(self.__getitem__, range(len(self)))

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
        self._only_block = b""  # if it has just one, and that is small
        for name in self._names:
            self._block_starts.append(len(self))
            for extent, records in map_blocks.extents(data := read_block(row, name)):
                self.append(extent)
                self.firsts.append(self.firsts[-1] + records)
            if len(self._names) == 1 and len(data) < _SMALL_BLOCK:
                self._only_block = data
        if (self.starts[-1], self.firsts[-1]) != (row.kept, row.records):
            raise Malformed("a row disagrees with its map blocks")

    @cached_property
    def table(self) -> RecordTable | None:
        """None if it would be too large, or the index can't give it. Readers can do without."""
        if self._row.records > _MOST_IN_A_TABLE:
            return None
        firsts = [self.firsts[number] for number in (*self._block_starts, len(self))]
        try:
            parts = [
                map_blocks.lengths_and_tags(self._block(which), stop - start)
                for which, (start, stop) in enumerate(pairwise(firsts))
            ]
        except Error:
            return None
        return RecordTable(self.firsts, *(b"".join(each[n] for each in parts) for n in (0, 1)))

    @property
    def knows_table(self) -> bool:
        """Whether `table` can be had with no wait for the index."""
        return "table" in vars(self)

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
            decoded = self._decoded = which, map_blocks.segments(self._block(which))
        return decoded[1][number - self._block_starts[which]]

    def _block(self, which: int) -> bytes:
        return self._only_block or self._read_block(self._row, self._names[which])

    def segments(self) -> Iterator[Segment]:
        return map(self.segment, range(len(self)))

    def places(self, number: int) -> list[tuple[int, int, int]]:
        """Each record that starts in a segment: its number, and its start and stop from there."""
        segment = self.segment(number)
        records = enumerate(segment.records(), self.firsts[number])
        return [
            (n, at - segment.offset, at - segment.offset + size) for n, (at, size, _) in records
        ]

    def sizes(self) -> "array[int]":
        """The size of every record, with its framing."""
        lengths = (u32s(segment.lengths) for segment in self.segments())
        return array("Q", (length + OVERHEAD for some in lengths for length in some))

    def record_offsets(self) -> "array[int]":
        return array("Q", (at for segment in self.segments() for at, _, _ in segment.records()))

    def places_in(self, other: "SegmentMap", but: Collection[int] = ()) -> list[int] | None:
        """For each segment, the number that its first record has in another map of the shard.

        None means that these are not just some of the other's records, in their order. The
        segments whose numbers are in `but` are not looked for.
        """
        ours, theirs = comparable([*self.segments()], [*other.segments()])
        tags, lengths = b"".join(e.tags for e in theirs), b"".join(e.lengths for e in theirs)
        offsets = other.record_offsets()
        size = len(tags) // len(offsets) if offsets else 1  # of a tag

        def is_at(segment: Segment, at: int) -> bool:
            has_tags = tags.startswith(segment.tags, size * at)
            return has_tags and lengths.startswith(segment.lengths, 4 * at)

        places, at = [], 0
        for number, segment in enumerate(ours):
            if number in but:
                places.append(at)
                continue
            # Most damage moves nothing, and a short segment could match at a wrong place by chance.
            # So its own offset is tried first.
            own = bisect_left(offsets, segment.offset, at)
            if segment.tags and segment.offset in offsets[own : own + 1] and is_at(segment, own):
                at = own
            while at >= 0 and not is_at(segment, at):
                at = tags.find(segment.tags, size * (at + 1)) // size
            if at < 0:
                return None
            places.append(at)
            at += segment.record_count
        return places


def extents_in_file(row: Row, read_block: BlockReader) -> Extents:
    """What is read and checked of a shard: a plain one's segments, or each MiB of any other."""
    if row.encoding == "none":
        return SegmentMap(row, read_block)
    extents = Extents()
    for number, crc in enumerate(u32s(read_block(row, row.file_crcs))):
        extents.append(Extent(number * WINDOW, min(WINDOW, row.size - number * WINDOW), crc))
    return extents
