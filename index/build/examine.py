"""The second task for a file, where its scan has left questions that need the whole of it.

It drops valid records that must not be served, and counts what is lost. An intact shard needs none
of this, unless it belongs to a saved dataset.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain

from tfrecordfs.index.base.allocator import collector_paused
from tfrecordfs.index.classify.near_misses import was_copied_as_text
from tfrecordfs.index.judge.names import may_be_saved
from tfrecordfs.index.judge.sidecars import saved
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.segments import (
    Reason,
    Segment,
    Skip,
    drop_records,
    join_skips,
    load,
    u32s,
    whole_records,
)
from tfrecordfs.index.records.sifter import Sifter, Tally, all_differ
from tfrecordfs.index.records.window import WINDOW, Blocks, ByteSource, read
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import Emit, MapBlock
from tfrecordfs.index.storage.rows import Row, block_names

from .identify import scan_as_gzip
from .no_records import STARTS_AS_A_SHARD, looked_into

_DENSE = 32  # damage is dense if there are fewer records than this for each gap


def needs_examining(row: Row) -> bool:
    if row.examined:
        return False
    if row.kind == "shard":
        return bool(row.skips) or may_be_saved(row.path)
    return row.is_shard or row.content in (*STARTS_AS_A_SHARD, "compressed")


@collector_paused()
def examine(emit: Emit, location: str, row: Row, blocks: list[bytes]) -> tuple[Row, bool]:
    """Returns the row, and whether the file read badly once and then read well."""
    with SourceFile(location) as file:
        with suppress(OSError):
            return _examine(emit, file, RetryingReader(file), row, blocks), False
        return _examine(emit, file, RetryingReader(file, read_twice=True), row, blocks), True


def _examine(
    emit: Emit, file: SourceFile, reader: ByteSource, row: Row, blocks: list[bytes]
) -> Row:
    if row.kind != "shard":
        return looked_into(row, reader)
    # The file may have grown since its scan.
    raw = Blocks(row.size, lambda at: read(reader, at, min(WINDOW, row.size - at)))
    shard = _Shard(raw, row, blocks)
    if shard.has_lost_both_ends():
        shard = _as_gzip(emit, file, shard)
    shape = saved.shape_of(row.path, file.path)
    return shard.examine(emit, shape)._replace(saved=shape is not None)


def _as_gzip(emit: Emit, file: SourceFile, plain: "_Shard") -> "_Shard":
    """Deflate stores what it can't shrink, so a gzip file with no header can pass for plain.

    Later members that hold records show what it is. Members in the payloads of a plain shard
    don't count, and those are followed by a footer, which is junk to gzip.
    """
    blocks: dict[str, bytes] = {}

    def collect(item: MapBlock | int) -> None:
        if isinstance(item, MapBlock):
            blocks[item.name] = item.data
            emit(item)

    row = scan_as_gzip(collect, file, plain.row.path)
    if row.kind != "shard" or row.size != plain.row.size:
        return plain
    inflated = _Shard(plain.raw, row, [blocks[name] for name in block_names(row.map_blocks)])
    if any(fault.reason == Reason.TRAILING_DATA for fault in inflated.faults):
        return plain
    plain.row = plain.row._replace(expected="gzip")
    return inflated if row.records > plain.row.records else plain


class _Shard:
    def __init__(self, raw: ByteSource, row: Row, blocks: list[bytes]) -> None:
        self.raw = raw
        self.row = row
        self._compressed = row.encoding != "none"
        skips = list(chain.from_iterable(map(map_blocks.skips, blocks)))
        # Faults are in the compression, and gaps are between records.
        self.faults = [skip for skip in skips if skip.decompressed != self._compressed]
        self._gaps = [skip for skip in skips if skip.decompressed == self._compressed]
        self._segments = list(chain.from_iterable(map(map_blocks.segments, blocks)))
        self._length = row.kept + sum(gap.length for gap in self._gaps)  # after inflating
        self._stream = Inflated(raw, row.encoding, True, reach=32) if self._compressed else raw

    def has_lost_both_ends(self) -> bool:
        gaps = [] if self._compressed else self._gaps
        return len(gaps) > 1 and not gaps[0].offset and sum(gaps[-1][:2]) == self.row.size

    def examine(self, emit: Emit, shape: saved.Shape | None) -> Row:
        """`shape` is None unless the shard belongs to a saved dataset."""
        sifter = self._sifter(is_saved=shape is not None)
        items = None  # unless something may have been dropped
        if self._may_have_copies(sifter, is_saved=shape is not None):
            items = list(sifter.sift(self._found))
        elif not sifter.skips:
            sifter.count(self._gaps)
        tally = self._with_even_gaps(sifter)
        if shape:
            items, dropped = self._whole_elements(items or self._found, sifter, shape)
            tally = tally._replace(records=tally.records + dropped)
            if self.row.records - dropped == shape.records:  # all is there in a second download
                skipped = sum(item.length for item in items if isinstance(item, Skip))
                tally = Tally(repeated=skipped)
        row = self.row
        if items and items != self._found:  # else the map blocks stay, and so does the fingerprint
            marked = (self._marked(item) for item in items)
            totals = map_blocks.pack_all(chain(marked, self.faults), emit)
            row = row._replace(**totals._asdict(), lost=row.lost_if_keeping(totals.kept))
        if not self._compressed and self._gaps:
            content = "text_mode" if was_copied_as_text(self.raw) else ""
            row = row._replace(content=content, headless=not self._gaps[0].offset)
        if self._compressed:
            tally = self._with_faults(tally, row)
        return row._replace(
            examined=True,
            lost_records=tally.estimate(self.row.kept, self.row.records),
            exact=tally.exact,
            absent=tally.absent,
            repeated=tally.repeated,
        )

    @cached_property
    def _found(self) -> list[Segment | Skip]:
        """What the scan found, in order."""
        return sorted([*self._segments, *self._gaps], key=lambda item: item.offset)

    def _may_have_copies(self, sifter: Sifter, is_saved: bool) -> bool:
        if not sifter.may_find_replays:
            # A saved dataset's count of records shows a second download.
            if is_saved or (not self._may_hide_a_seam() and sifter.count(self._gaps).exact):
                return False
        # Sifting is slow at each gap, so among many gaps it pays to look for equal records first.
        is_dense = self.row.records < _DENSE * len(self._gaps)
        return not (is_dense and all_differ(self._stream, self._segments))

    def _sifter(self, is_saved: bool) -> Sifter:
        stream = self._stream
        if not (self.faults and isinstance(stream, Inflated)):
            return Sifter(stream)
        stream.outcome()
        garbage = [gap for gap in self._gaps if sum(gap[:2]) < self._length]
        if not (stream.is_ruined or garbage):  # it was only cut, or was never closed
            return Sifter(stream)
        # A saved dataset ends at its first copy, and labels repeat all the time. So there, only
        # the duplicates that lead up to the garbage count as copies.
        from_the_start = not (is_saved and self._gaps)
        sifter: Sifter = Sifter(
            stream, lambda: from_the_start or bool(sifter.skips), lambda: stream.breaks
        )
        return sifter

    def _may_hide_a_seam(self) -> bool:
        """Among records of one size, the seam between two downloads looks like one bad record."""
        gaps = iter(self._gaps)
        gap = next(gaps, None)
        for offset, size, _, _, tags in self._segments:
            while gap and gap.offset < offset + size:
                gap = next(gaps, None)
            if gap and gap.offset == offset + size and size == gap.length * len(tags):
                return True
        return False

    def _with_even_gaps(self, sifter: Sifter) -> Tally:
        """Where all records have one size, a gap that is a multiple of it can be counted."""
        tally, sizes = sifter.total(), set[int]()
        for segment in () if tally.exact or tally.repeated or self.faults else self._segments:
            sizes.update(u32s(segment.lengths))
            if len(sizes) > 1:
                return tally
        if len(sizes) != 1 or self.row.records < 8:
            return tally
        size = self.row.kept // self.row.records
        if any(gap.length % size or sum(gap[:2]) == self._length for gap in self._gaps):
            return tally
        return Tally(records=sum(gap.length for gap in self._gaps) // size)

    def _whole_elements(
        self, items: list[Segment | Skip], sifter: Sifter, shape: saved.Shape
    ) -> tuple[list[Segment | Skip], int]:
        """The items without the records of broken elements, and how many records those are."""
        is_one_record = {skip: tally.exact for skip, tally in sifter.skips}
        gaps, records = [], 0
        for item in items:
            if isinstance(item, Segment):
                records += len(item.tags)
            else:  # a ruined stream may have replayed any record after its first gap
                gaps.append((records, is_one_record[item] and not self.faults))
        tags = b"".join(item.tags for item in items if isinstance(item, Segment))
        keep = saved.records_to_keep(tags, gaps, shape)

        def kept() -> Iterator[Segment | Skip]:
            at, fetch = 0, partial(load, self._stream)
            for whole in whole_records(items):
                if isinstance(whole, Skip):
                    yield whole
                    continue
                dropped = [not each for each in keep[at : at + len(whole[0].tags)]]
                at += len(dropped)
                yield from drop_records(whole, dropped, Reason.BROKEN_ELEMENT, fetch)

        return list(join_skips(kept(), Reason.BROKEN_ELEMENT)), keep.count(0)

    def _with_faults(self, tally: Tally, row: Row) -> Tally:
        """Add what could not be inflated. `absent` and `repeated` become bytes of the file."""
        costly = [fault for fault in self.faults if not fault.is_only_wrapping]
        last = next((fault for fault in self.faults if sum(fault[:2]) >= row.size), None)
        if tally == Tally(repeated=tally.repeated) and tally.repeated and not last:
            return Tally(repeated=row.lost)  # the download began again, and then went well
        lost = sum(fault.length for fault in costly)
        growth = self._length / max(1, row.size - lost)
        uncounted = tally.uncounted + round(lost * growth)
        if uncounted and last and row.encoding == "gzip":
            # The trailer has the true length, unless it is damaged too. Replays can be far longer
            # than the records that they stand for.
            stated = int.from_bytes(read(self.raw, row.size - 4, 4), "little")
            if row.kept < stated <= 2 * (self._length + round(lost * growth)):
                tally, uncounted = tally._replace(records=0), stated - row.kept
        absent, repeated = (round(each / (growth or 1)) for each in (tally.absent, tally.repeated))
        return Tally(tally.records, uncounted, absent, repeated, tally.exact and not costly)

    def _marked(self, item: Segment | Skip) -> Segment | Skip:
        return item._replace(decompressed=self._compressed) if isinstance(item, Skip) else item
