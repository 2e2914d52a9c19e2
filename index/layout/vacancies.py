"""Makes a row in which lost records keep their places, each with a stand-in."""

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import reduce

from tfrecordfs.index.judge.sidecars.tfds import Slices
from tfrecordfs.index.records.framing import OVERHEAD, Bytes
from tfrecordfs.index.records.segments import SEGMENT, Segment, Skip
from tfrecordfs.index.records.window import ByteSource, read
from tfrecordfs.index.storage.map_blocks import BlockReader, MapBlock, MapTotals, pack_all
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from .donors import Donors
from .layout import Layout, pack

Emit = Callable[[MapBlock], None]  # it must make the block readable at once
# The framed size and the tag of each record of a run that is lost.
Vacant = Callable[[range], Iterable[tuple[int, bytes]]]


class Vacancies:
    def __init__(self, placed: Iterable[tuple[Segment, int]], written: int, vacant: Vacant) -> None:
        """`placed` has each segment that is kept, with the place of its first record."""
        self.lost: list[int] = []
        self._segments: list[Segment] = []
        following = end = 0  # the next place, and where the last segment ended
        for segment, place in [*placed, (None, written)]:
            if gap := range(following, place):
                self.lost += gap
                self._segments += _placeholders(vacant(gap), end)
            if segment:
                self._segments.append(segment)
                following, end = place + segment.record_count, segment.offset + segment.size

    def fill(
        self,
        row: Row,
        skips: Iterable[Skip],
        source: ByteSource,
        slices: Slices,
        blocks: tuple[BlockReader, Emit],
    ) -> Row | None:
        """None if a lost record can have no donor. `source` has the records, inflated."""
        read_block, emit = blocks
        row = row._replace(**pack_in_turn(self._segments, skips, emit)._asdict())
        records = SegmentMap(row, read_block)

        def read_segment(number: int) -> Bytes:
            return read(source, records[number].offset, records[number].size)

        # Until it has a donor, each lost record is marked as its own, so that it is not chosen.
        layout = Layout(row, records, records, slices=slices)
        layout = layout.with_stand_ins(dict(zip(self.lost, self.lost, strict=True)))
        donors, chosen = Donors(records, read_segment), dict[int, int]()
        for number, needs in layout.stand_ins.items():
            if (found := donors.choose(layout, number, needs)) is None:
                return None
            chosen |= found
        emit(block := pack(chosen))
        return row._replace(stand_ins=block.name)


def pack_in_turn(segments: Iterable[Segment], skips: Iterable[Skip], emit: Emit) -> MapTotals:
    """Offsets only rise within a map block, and a lost record may take no room in the file."""
    runs: list[list[Segment]] = []
    for segment in segments:
        if not runs or segment.offset < runs[-1][-1].offset + runs[-1][-1].size:
            runs.append([])
        runs[-1].append(segment)
    return reduce(MapTotals.plus, [*(pack_all(run, emit) for run in runs), pack_all(skips, emit)])


def _placeholders(records: Iterable[tuple[int, bytes]], offset: int) -> Iterator[Segment]:
    """Segments that keep the places of lost records. Their bytes are never read."""
    groups: list[list[tuple[int, bytes]]] = []
    room = 0
    for size, tag in records:
        if size > room:
            groups.append([])
            room = SEGMENT
        groups[-1].append((size, tag))
        room -= size
    for group in groups:
        lengths = struct.pack(f"<{len(group)}I", *(size - OVERHEAD for size, _ in group))
        shortest = min(len(tag) for _, tag in group)
        tags = b"".join(tag[:shortest] for _, tag in group)
        end = offset + sum(size for size, _ in group)
        for at in range(offset, end, SEGMENT):  # a large record takes several
            yield Segment(at, min(SEGMENT, end - at), 0, lengths, tags)
            lengths = tags = b""
        offset = end
