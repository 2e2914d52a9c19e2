"""Files that describe shards, made to describe the view instead."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.judge import names
from tfrecordfs.index.judge.sidecars.corrections import Corrections
from tfrecordfs.index.records.framing import OVERHEAD
from tfrecordfs.index.records.segments import u32s
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.vfs.read.readers import Loader

from .options import ViewOptions, is_served_as_it_is


class OffsetIndex(NamedTuple):
    """A line "start size" for each record of a shard as it is served."""

    shard: Row
    end: int  # only records that start before this offset in the source are listed
    starts: list[int]  # where the lines of each segment start, and last the size of the file


class OffsetIndexLoader(Loader):
    """Makes the lines a segment at a time."""

    def __init__(self, index: OffsetIndex, read_block: BlockReader) -> None:
        self.starts = sorted(set(index.starts))  # without the segments that have no lines
        self._index = index
        self._numbers = {start: number for number, start in enumerate(index.starts)}
        self._segments = SegmentMap(index.shard, read_block)

    def load(self, number: int) -> bytes:
        return _lines(self._segments, self._numbers[self.starts[number]], self._index.end)


# What is served in a sidecar's place: other bytes, an offset index, or with None, nothing.
Sidecar = bytes | OffsetIndex | None


def plan_sidecars(
    catalog: Catalog,
    corrections: Corrections,
    options: ViewOptions,
    read_block: BlockReader,
    earlier: Mapping[str, Sidecar],
) -> dict[str, Sidecar]:
    """The sidecars that are not passed through, by path. What `earlier` has is not made again.

    Sizes are worked out here and now, so that a `stat` never has to wait for the index.
    """
    changes: dict[str, Sidecar] = {**corrections.tfds, **corrections.saved}
    for index, shard, end in corrections.indexes:
        known = earlier.get(index.path)
        if not (isinstance(known, OffsetIndex) and _same_lines(known, shard, end)):
            segments = SegmentMap(shard, read_block)
            sizes = (_size_of_lines(segments, number, end) for number in range(len(segments)))
            known = OffsetIndex(shard, end, list(accumulate(sizes, initial=0)))
        changes[index.path] = known
    # Hadoop would refuse a file that its checksums don't fit.
    for path, covered in names.checksum_files(catalog.without_records()).items():
        found, failure = catalog.rows.get(covered), catalog.failures.get(covered)
        altered = not is_served_as_it_is(found, options) if found else failure and failure.size
        if altered or covered in changes or (found and found.pending):
            changes[path] = None
    return changes


def _same_lines(index: OffsetIndex, shard: Row, end: int) -> bool:
    return (index.shard.map_blocks, index.end) == (shard.map_blocks, end)


def _lines(segments: SegmentMap, number: int, end: int) -> bytes:
    shift = segments.starts[number] - segments.offsets[number]
    records = segments.segment(number).records()
    return b"".join(b"%d %d\n" % (at + shift, size) for at, size, _ in records if at < end)


def _size_of_lines(segments: SegmentMap, number: int, end: int) -> int:
    """In most segments every offset has as many digits, so the lines need not be made."""
    digits = len(str(segments.starts[number]))
    if digits < len(str(segments.starts[number + 1])) or sum(segments[number][:2]) > end:
        return len(_lines(segments, number, end))
    lengths = Counter(u32s(segments.segment(number).lengths))
    return sum((digits + len(f" {length + OVERHEAD}\n")) * n for length, n in lengths.items())
