"""Keeps the records of a damaged shard in the places that they had when it was written.

Twins do that by losing the same places, and TFDS's shards by getting stand-ins. One thread.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from statistics import median_high

from tfrecordfs.index.judge.sidecars.tfds import Slices
from tfrecordfs.index.records.framing import FOOTER, OVERHEAD
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.places import IN_DOUBT, gaps_among, keep_only, locate
from tfrecordfs.index.records.segments import (
    CONTENT_REASONS,
    Reason,
    Segment,
    Skip,
    comparable,
    load,
    u32s,
)
from tfrecordfs.index.records.tally import measure
from tfrecordfs.index.records.window import ByteSource
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import BlockReader, pack_all
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.index.storage.segment_map import SegmentMap

from .padding import SMALLEST_GAP
from .vacancies import Emit, Vacancies


class Scanned:
    """A shard with its open file. Reading raises OSError if it is no longer as it was scanned."""

    def __init__(self, row: Row, file: ByteSource, read_block: BlockReader, emit: Emit) -> None:
        self.row = row
        self.blocks = read_block, emit
        self._is_compressed = row.encoding != "none"
        self.records = file
        if self._is_compressed:
            patches = map_blocks.patches_of(row, read_block)
            self.records = Inflated(file, row.encoding, True, patches=patches)
        found = list(map_blocks.items(read_block(row, n) for n in block_names(row.map_blocks)))
        self._segments = [each for each in found if isinstance(each, Segment)]
        skips = [each for each in found if isinstance(each, Skip)]
        # Faults are in the compression, and gaps are between records.
        self._gaps = [each for each in skips if each.decompressed == self._is_compressed]
        self._faults = [each for each in skips if each.decompressed != self._is_compressed]

    def places(self, written: int | None) -> list[int]:
        """The place of each valid record, or IN_DOUBT."""
        costs = [(gap.offset, self._cost_of(gap)) for gap in self._gaps]
        if isinstance(self.records, Inflated) and not all(e.is_only_wrapping for e in self._faults):
            self.records.outcome()
            costs += ((offset, None) for offset in self.records.breaks)
        if written is None or any(cost is None for _, cost in costs):
            hidden = self._may_hide_more()
            costs = [(offset, None if offset in hidden else cost) for offset, cost in costs]
        return locate(self.row.records, gaps_among(self._segments, costs), written)

    def only_at(self, places: list[int], common: Collection[int]) -> Row:
        """The row without the records whose `places` are not among the `common` ones."""
        return self._only([place in common for place in places])

    def as_in(self, earlier: Row) -> Row:
        """The row with only the segments whose records all lie where an earlier row had them."""
        old, new = comparable([*SegmentMap(earlier, self.blocks[0]).segments()], self._segments)
        had = {record for each in old for record in each.records()}
        own = ((had.issuperset(each.records()), each.record_count) for each in new)
        return self._only([is_own for is_own, records in own for _ in range(records)])

    def _only(self, keep: list[bool]) -> Row:
        items = self._kept(keep)
        return self.row._replace(**pack_all([*items, *self._faults], self.blocks[1])._asdict())

    def filled(self, places: list[int], written: int, slices: Slices) -> Row | None:
        """The row with a stand-in at each place that has no record, or None if one can't be had."""
        items = self._kept([place != IN_DOUBT for place in places])
        segments = [each for each in items if isinstance(each, Segment)]
        gaps = [each for each in items if isinstance(each, Skip)]
        known = [place for place in places if place != IN_DOUBT]
        offsets, sizes, placed = list[int](), list[int](), []
        for segment in segments:
            first = len(sizes)
            for at, size, _ in segment.records():
                offsets.append(at)
                sizes.append(size)
            # A later part of a large record starts none, and comes before the next place.
            place = known[first] if segment.tags else known[first - 1] + 1
            if segment.tags and known[len(sizes) - 1] - place >= segment.record_count:
                return None  # a compressed member is missing from its middle
            placed.append((segment, place))

        @cache
        def donors_in(fence: range) -> tuple[set[int], int, int]:
            """Their sizes, the smallest of those, and the middle one."""
            near = sizes[bisect_left(known, fence.start) : bisect_left(known, fence.stop)]
            return set(near), min(near, default=0), median_high(near or [OVERHEAD])

        def vacant(lost: range) -> Iterator[tuple[int, bytes]]:
            """A place keeps its size if that is known and a donor fits, so that no offset moves."""
            after = bisect_left(known, lost.stop)
            start = bisect_left(gaps, (offsets[after - 1],)) if after else 0
            stop = bisect_left(gaps, (offsets[after],)) if after < len(known) else len(gaps)
            own = [gap.length for gap in gaps[start:stop]] if stop - start == len(lost) else []
            for place, size in zip(lost, own or [0] * len(lost), strict=True):
                there, smallest, middle = donors_in(slices.around(place))
                is_paddable = not self.row.opaque and size >= smallest + SMALLEST_GAP
                yield size if size in there or (is_paddable and there) else middle, bytes(FOOTER)

        vacancies = Vacancies(placed, written, vacant)
        return vacancies.fill(
            self.row, chain(gaps, self._faults), self.records, slices, self.blocks
        )

    def _kept(self, keep: list[bool]) -> list[Segment | Skip]:
        items: Iterable[Segment | Skip] = chain(self._segments, self._gaps)
        ordered = sorted(items, key=lambda item: item.offset)
        kept = keep_only(ordered, keep, Reason.OUT_OF_STEP, partial(load, self.records))
        return [
            each._replace(decompressed=self._is_compressed) if isinstance(each, Skip) else each
            for each in kept
        ]

    def _cost_of(self, gap: Skip) -> int | None:
        """How many records a gap has cost, if that can be counted."""
        row = self.row
        if gap.reason in CONTENT_REASONS:
            return 1
        if gap.reason == Reason.COPY or (self._faults and not row.exact and self._is_ruined()):
            return None
        if not measure(self.records, gap).breaks:
            return 1
        # Only among records of one size is a loss with such a gap counted.
        size = row.kept // row.records
        return gap.length // size if row.exact and not (row.repeated or gap.length % size) else None

    def _may_hide_more(self) -> set[int]:
        """The offsets of the gaps that only a total could vouch for.

        Among records of one size, missing bytes easily leave a gap that looks like one record.
        """
        lengths = Counter(chain.from_iterable(u32s(each.lengths) for each in self._segments))
        damaged = (gap for gap in self._gaps if gap.reason not in CONTENT_REASONS)
        return {e.offset for e in damaged if 4 * lengths[e.length - OVERHEAD] > self.row.records}

    def _is_ruined(self) -> bool:
        """Then a gap may be of any length, whatever it has cost."""
        assert isinstance(self.records, Inflated)
        self.records.outcome()
        return self.records.is_ruined
