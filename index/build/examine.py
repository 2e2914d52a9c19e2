"""The second task for a file, where its scan has left questions that need the whole of it.

It drops valid records that must not be served, and counts what is lost. An intact shard needs none
of this, unless it belongs to a saved dataset.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise

from tfrecordfs.index.classify.near_misses import was_copied_as_text
from tfrecordfs.index.judge.names import may_be_saved
from tfrecordfs.index.judge.sidecars import saved
from tfrecordfs.index.records.framing import FOOTER, OVERHEAD
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.records.places import Gap, gaps_among, keep_only
from tfrecordfs.index.records.segments import Reason, Segment, Skip, load, u32s
from tfrecordfs.index.records.sifter import Sifter
from tfrecordfs.index.records.tally import Stretch, Tally, measure, tally_of
from tfrecordfs.index.records.window import WINDOW, Blocks, ByteSource, read
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import Emit, MapBlock
from tfrecordfs.index.storage.rows import Row, block_names

from .identify import scan_as_gzip
from .no_records import STARTS_AS_A_SHARD, looked_into


def needs_examining(row: Row) -> bool:
    if row.examined:
        return False
    if row.kind == "shard":
        return bool(row.skips) or may_be_saved(row.path)
    return row.is_shard or row.content in (*STARTS_AS_A_SHARD, "compressed")


def examine(
    emit: Emit, location: str, row: Row, blocks: list[bytes], patches: Patches
) -> tuple[Row, bool]:
    """Returns the row, and whether the file read badly once and then read well."""
    with SourceFile(location, patches) as file:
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
    shard = _Shard(raw, row, blocks, file.patches)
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
    row = row._replace(
        patches=plain.row.patches, restored=plain.row.restored, tried=plain.row.tried
    )
    inflated = _Shard(
        plain.raw, row, [blocks[name] for name in block_names(row.map_blocks)], file.patches
    )
    if any(fault.reason == Reason.TRAILING_DATA for fault in inflated.faults):
        return plain
    plain.row = plain.row._replace(expected="gzip")
    return inflated if row.records > plain.row.records else plain


class _Shard:
    """Damage can be very dense, so segments and gaps are unpacked one map block at a time."""

    def __init__(self, raw: ByteSource, row: Row, blocks: list[bytes], patches: Patches) -> None:
        self.raw = raw
        self.row = row
        self._blocks = blocks
        self._compressed = row.encoding != "none"
        self._stream = raw
        if self._compressed:
            self._stream = Inflated(raw, row.encoding, True, reach=32, patches=patches)
        # Faults are in the compression, and gaps are between records.
        self.faults: list[Skip] = []
        self._length, self._gap_count = row.kept, 0  # the length is that after inflating
        self._is_headless, self._gaps_end = False, 0
        for skip in chain.from_iterable(map(map_blocks.skips, blocks)):
            if skip.decompressed != self._compressed:
                self.faults.append(skip)
                continue
            self._length += skip.length
            self._gap_count += 1
            self._is_headless |= not skip.offset
            self._gaps_end = skip.offset + skip.length

    def has_lost_both_ends(self) -> bool:
        return not self._compressed and self._is_headless and self._gaps_end == self.row.size

    def examine(self, emit: Emit, shape: saved.Shape | None) -> Row:
        """`shape` is None unless the shard belongs to a saved dataset."""
        scanned = self.row
        tally = self._with_even_gaps(self._drop_copies(emit, is_saved=shape is not None))
        if shape:
            before = self.row.records
            self._keep_only(self._whole_elements(shape), emit)
            dropped = before - self.row.records
            tally = tally._replace(records=tally.records + dropped)
            if scanned.records - dropped == shape.records:  # all is there in a second download
                tally = Tally(repeated=self._length - self.row.kept)
        row = self.row
        if self._compressed:
            tally = self._with_faults(tally, row)
        elif self._gap_count:
            content = "text_mode" if was_copied_as_text(self.raw) else ""
            row = row._replace(content=content, headless=self._is_headless)
        return row._replace(
            examined=True,
            lost_records=tally.estimate(scanned.kept, scanned.records),
            exact=tally.exact,
            absent=tally.absent,
            repeated=tally.repeated,
        )

    def _gaps(self, block: bytes) -> list[Skip]:
        return [skip for skip in map_blocks.skips(block) if skip.decompressed == self._compressed]

    def _found(self) -> Iterator[Segment | Skip]:
        """The segments and the gaps, in order."""
        for block in self._blocks:
            items: list[Segment | Skip] = [*map_blocks.segments(block), *self._gaps(block)]
            yield from sorted(items, key=lambda item: item.offset)

    def _keep_only(self, items: Iterable[Segment | Skip], emit: Emit) -> None:
        """Unless records were dropped, the map blocks stay, and so does the fingerprint."""
        marked = (
            item._replace(decompressed=self._compressed) if isinstance(item, Skip) else item
            for item in items
        )
        blocks: list[MapBlock] = []
        totals = map_blocks.pack_all(chain(marked, self.faults), blocks.append)
        if totals.records != self.row.records:
            for block in blocks:
                emit(block)
            self._blocks = [block.data for block in blocks]
            lost = self.row.lost_if_keeping(totals.kept)
            self.row = self.row._replace(**totals._asdict(), lost=lost)

    def _drop_copies(self, emit: Emit, is_saved: bool) -> Tally:
        """That reads every record, so it is done only where there may be copies."""
        if isinstance(stream := self._stream, Inflated) and self._is_ruined(stream):
            # A saved dataset ends at its first copy, and labels repeat all the time. So there, only
            # the duplicates that lead up to the garbage count as copies.
            from_the_start = not (is_saved and self._gap_count)
            sifter: Sifter = Sifter(
                stream, lambda: from_the_start or sifter.has_met_a_gap, lambda: stream.breaks
            )
        else:
            whole = Stretch(self.row.kept)
            for gap in chain.from_iterable(map(self._gaps, self._blocks)):
                whole = whole.plus(measure(stream, gap))
            # A saved dataset needs no search, since its count of records shows a second download.
            if is_saved or not self._may_have_restarted(whole):
                return tally_of(whole, whole, self.row.kept, self.row.records)
            sifter = Sifter(stream)
        self._keep_only(sifter.sift(self._found()), emit)
        return sifter.total()

    def _is_ruined(self, stream: Inflated) -> bool:
        """Whether its faults are worse than a cut, or a stream that was never closed."""
        if not self.faults:
            return False
        stream.outcome()
        ends_in_a_gap = self._gaps_end == self._length
        return stream.is_ruined or self._gap_count > int(ends_in_a_gap)

    def _may_have_restarted(self, whole: Stretch) -> bool:
        """A seam is a break, except that among records of one size it looks like one bad record.

        A checksum can't be compressed. So if the file has no room for one at each gap, it repeats
        itself anyway. No run would prove anything, and the search would be slow for its size.
        """
        if self._gap_count * FOOTER > self.row.size:
            return False
        return bool(whole.breaks) or any(
            before.size == gap.length * before.record_count
            for before, gap in pairwise(self._found())
            if isinstance(before, Segment) and isinstance(gap, Skip)
        )

    def _with_even_gaps(self, tally: Tally) -> Tally:
        """Where all records have one size, a gap that is a multiple of it can be counted."""
        row = self.row
        is_cut = self._gaps_end == self._length
        if tally.exact or tally.repeated or self.faults or is_cut or row.records < 8:
            return tally
        size = row.kept // row.records
        for item in self._found():
            if isinstance(item, Segment):
                is_even = set(u32s(item.lengths)) <= {size - OVERHEAD}
            else:
                is_even = not item.length % size
            if not is_even:
                return tally
        return Tally(records=(self._length - row.kept) // size)

    def _whole_elements(self, shape: saved.Shape) -> Iterator[Segment | Skip]:
        """The items, with skips in place of the records of broken elements."""
        segments = [item for item in self._found() if isinstance(item, Segment)]
        # A ruined stream may have replayed any record after its first gap.
        costs = (
            (gap.offset, None if self.faults or measure(self._stream, gap).breaks else 1)
            for gap in chain.from_iterable(map(self._gaps, self._blocks))
        )
        gaps = gaps_among(segments, costs)
        if self.faults and gaps:
            gaps.append(Gap(self.row.records, None))
        tags = b"".join(each.with_short_tags().tags for each in segments)
        keep = saved.records_to_keep(tags, gaps, shape)
        return keep_only(self._found(), keep, Reason.BROKEN_ELEMENT, partial(load, self._stream))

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
