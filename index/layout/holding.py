"""Holds a file that has changed to the records and offsets that it had, for whoever counts on them.

Records that it has gained are withheld, and those that it has lost get stand-ins. The result is a
row like any other, whose map blocks are given to `emit`.
"""

from collections.abc import Callable, Iterator
from functools import reduce

from tfrecordfs.index.records.framing import OVERHEAD, Bytes
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.segments import Reason, Segment, Skip, u32s
from tfrecordfs.index.records.window import ByteSource, read
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import BlockReader, MapBlock, MapTotals, pack_all
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.index.storage.segment_map import SegmentMap

from .donors import Donors
from .layout import Layout, pack

Emit = Callable[[MapBlock], None]


class Change:
    """How the records of a shard's new row stand to those of its old one."""

    def __init__(self, old: Row, new: Row, read_block: BlockReader) -> None:
        self._old, self._new, self._read_block = old, new, read_block
        self._before, self._after = SegmentMap(old, read_block), SegmentMap(new, read_block)
        self._is_gain = new.records > old.records
        fewer, more = (self._before, self._after) if self._is_gain else (self._after, self._before)
        # For each segment of the row with fewer records: where its first one is in the other.
        self._places = fewer.places_in(more)
        self.moves_no_record = self._places == list(fewer.firsts[:-1])

    @property
    def is_gain(self) -> bool:
        """Whether the file has all its old records, and more."""
        return self._old.is_shard and self._is_gain and self._places is not None

    @property
    def is_loss(self) -> bool:
        """Whether the file has nothing but old records, of which damage may have taken some.

        One that has no gaps, and lacks records in its middle, was written again on purpose.
        """
        is_damage = self.moves_no_record or bool(self._new.skips)
        is_part = not self._is_gain and self._places is not None
        return self._old.is_shard and is_part and is_damage

    def without_gains(self, emit: Emit) -> Row:
        """The segments stay as they were but for their offsets, so reads are checked as before."""
        assert self._places is not None
        old, new, offsets = self._old, self._new, self._after.record_offsets()
        moved: list[Segment] = []
        for segment, place in zip(self._before.segments(), self._places, strict=True):
            # No record starts in the later segments of a large one.
            offset = offsets[place] if segment.tags else moved[-1].offset + moved[-1].size
            moved.append(segment._replace(offset=offset))
        withheld = Skip(0, new.kept - old.kept, Reason.NOT_INDEXED, new.encoding != "none")
        totals = pack_all([*moved, withheld], emit)._asdict()
        # The same records are served as before, so the loss stays what it was.
        skipped, absent = new.lost_if_keeping(old.kept), max(old.absent, old.known_size - old.size)
        lost = old.lost - old.repeated + absent
        return new._replace(
            **totals,
            kind=old.kind,
            lost=skipped,
            repeated=max(0, skipped - lost),
            absent=max(0, lost - skipped),
            known_size=0,
            known_records=old.known_records,
            examined=True,
            lost_records=old.lost_records,
            exact=(old.exact or not old.skips) and not old.known_size,
        )

    def with_stand_ins(self, file: ByteSource, emit: Emit) -> Row | None:
        """None if a lost record can have none. `emit` must make a block readable at once."""
        old, new = self._old, self._new
        blocks = (self._read_block(new, name) for name in block_names(new.map_blocks))
        skips = [skip for data in blocks for skip in map_blocks.skips(data)]
        runs = list(self._runs())
        # Offsets only rise within a map block, and a lost record may take no room in the file.
        packed = [*(pack_all(run, emit) for run, _ in runs), pack_all(skips, emit)]
        totals = reduce(MapTotals.plus, packed)._asdict()
        row = new._replace(**totals, lost_records=old.lost_records)
        records = SegmentMap(row, self._read_block)
        source = file if row.encoding == "none" else Inflated(file, row.encoding, True)

        def read_segment(number: int) -> Bytes:
            return read(source, records[number].offset, records[number].size)

        lost = [record for _, gap in runs for record in gap]
        # Until it has a donor, each lost record is marked as its own, so that it is not chosen.
        layout = Layout(row, records, records).with_stand_ins(dict(zip(lost, lost, strict=True)))
        donors, chosen = Donors(records, read_segment), dict[int, int]()
        for number, needs in layout.stand_ins.items():
            if (found := donors.choose(layout, number, needs)) is None:
                return None
            chosen |= found
        emit(block := pack(chosen))
        return row._replace(stand_ins=block.name)

    def _runs(self) -> Iterator[tuple[list[Segment], range]]:
        """All the old records, in runs of segments. Each run ends with a range of lost ones."""
        assert self._places is not None
        run: list[Segment] = []
        following = end = 0  # the number of the next record, and where the last segment ended
        for segment, place in zip(self._after.segments(), self._places, strict=True):
            if gap := range(following, place):
                yield [*run, *self._vacancies(gap, end)], gap
                run = []
            run.append(segment)
            following, end = place + len(segment.tags), segment.offset + segment.size
        gap = range(following, self._old.records)
        yield [*run, *self._vacancies(gap, end)], gap

    def _vacancies(self, lost: range, offset: int) -> Iterator[Segment]:
        """Segments that keep the places of lost records. Their bytes are never read."""
        before = self._before
        stop = before.segments_with(before.holding(lost[-1])).stop if lost else 0
        for number in range(before.holding(lost.start), stop):
            _, size, _, lengths, tags = before.segment(number)
            if len(before.segments_with(number)) == 1:
                first = before.firsts[number]
                low, high = max(0, lost.start - first), lost.stop - first
                lengths, tags = lengths[4 * low : 4 * high], tags[low:high]
                size = sum(u32s(lengths)) + OVERHEAD * len(tags)
            yield Segment(offset, size, 0, lengths, tags)
            offset += size
