"""The task that restores what it can of a file in which a scan has found damage.

Whenever it has found patches, it scans the file again with them laid over it. So the row is the one
that the file would have had without that damage, and no later stage needs to know more.
"""

from collections.abc import Iterator, Mapping
from itertools import chain, islice

from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.records.inflate import Encoding, Inflated, encoding_of
from tfrecordfs.index.records.patches import INFLATED, MOST_PATCHES, Patch, Patches
from tfrecordfs.index.records.segments import Extent, Reason, Skip
from tfrecordfs.index.records.window import Window, read
from tfrecordfs.index.restore.flips import find_flip
from tfrecordfs.index.restore.reframing import reframe_gaps
from tfrecordfs.index.restore.rot import Rot, count_restored
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import Emit, MapBlock
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.index.storage.segment_map import extents_in_file

from .identify import scan_open_file
from .jobs import ScanJob


def may_have_rotted(found: Row | Failure, before: Row | None) -> bool:
    """Whether a file that is damaged now may be the one that an earlier row describes."""
    is_damaged = isinstance(found, Failure) or found.kind != "shard" or found.skips
    return bool(is_damaged) and is_of_use(before, found.size)


def is_of_use(before: Row | None, size: int) -> bool:
    """Whether a row may help to restore a file of this size. Patches outlast a change of size."""
    return bool(before and before.records and (before.size == size or before.patches))


def may_need_patches(found: Row | Failure, before: Row | None) -> bool:
    is_damaged = isinstance(found, Row) and bool(found.skips or found.nearly)
    return is_damaged or may_have_rotted(found, before)


def patch(
    emit: Emit, location: str, job: ScanJob, found: Row | Failure, blocks: Mapping[str, bytes]
) -> tuple[Row | Failure, bool]:
    """`blocks` are those of `found` and `job.before`. The result is `found` if nothing helps."""
    try:
        with SourceFile(location) as file:
            mtime = found.mtime if isinstance(found, Row) else file.stat.mtime
            if (file.size, file.stat.mtime) != (found.size, mtime):
                return found, False
            patched = _Patching(emit, file, found, blocks).run(job)
            return found if file.changed() else patched, False
    except OSError:
        if job.before:
            raise  # the old row is to stay, since a new one would take the rot for the truth
        return found, False


class _Patching:
    def __init__(
        self, emit: Emit, file: SourceFile, found: Row | Failure, blocks: Mapping[str, bytes]
    ) -> None:
        self._emit, self._file, self._found, self._blocks = emit, file, found, dict(blocks)
        self._unpatched = found.identity if isinstance(found, Row) and found.records else ""
        self._rot: Rot | None = None  # if there is an earlier row

    def run(self, job: ScanJob) -> Row | Failure:
        row, file, before = self._found, self._file, job.before
        if before:
            self._undo_rot(before)
            row = self._scan() if file.patches else row
        if isinstance(row, Failure):
            return row
        settled = self._settled(before, job.is_asked_for) if before else set()
        for restore in (self._flip, self._framing):
            found = restore(row, (each for each in self._skips(row) if each not in settled))
            if patches := list(islice(found, max(0, MOST_PATCHES - len(file.patches)))):
                file.patches.add(patches)
                row = self._scan()
        if row.kind != "shard":
            return self._found
        row = row._replace(tried=bool(row.skips) and (before.tried if before and settled else True))
        if not file.patches:
            return row
        self._emit(block := map_blocks.pack_patches(file.patches))
        is_inside = bool(file.patches.within(INFLATED, 2 * INFLATED))
        row = row._replace(patches=block.name, unpatched=self._unpatched, patched_inside=is_inside)
        return row._replace(restored=self._count_restored(row))

    def _settled(self, before: Row, is_asked_for: bool) -> set[Skip]:
        """The gaps that are not tried again, because an earlier try may have known more.

        A row of an earlier format has had none. But to restore its gaps would move the offsets
        that a job may hold, so that waits for --rescan.
        """
        is_due = is_asked_for and not (before.tried and before.mtime == self._file.stat.mtime)
        return set() if is_due else set(map_blocks.skips_of(before, self._read))

    def _count_restored(self, row: Row) -> int:
        if row.encoding == "none":
            return count_restored(extents_in_file(row, self._read), self._file.patches)
        return max(0, row.records - (self._found.records if isinstance(self._found, Row) else 0))

    def _undo_rot(self, before: Row) -> None:
        """The patches that the shard had come first, because its parity was made with them."""
        file, found, extents = self._file, self._found, extents_in_file(before, self._read)
        rot = self._rot = Rot(before, extents, self._read)
        is_only_touched = before.unpatched and before.unpatched == self._unpatched
        was_written = before.mtime != file.stat.mtime and not is_only_touched
        doubted = {number: each for number, each in enumerate(extents) if each.stop <= file.size}
        if isinstance(found, Row) and found.kind == "shard":
            unchanged = set(extents_in_file(found, self._read))
            doubted = {number: each for number, each in doubted.items() if each not in unchanged}
        old, kept = map_blocks.patches_of(before, self._read), list[Patch]()
        for number, extent in doubted.items():
            own = [e for e in old.within(extent.offset, extent.stop) if self._read_at(e) != e.data]
            if own and not rot.is_rewrite(Patches(own), number, RetryingReader(file), was_written):
                kept += own
        file.patches.add(kept)
        for number in [*doubted, *doubted]:
            rot.undo(number, file, was_written)
        if was_written:  # then only an extent's CRC can show that it is still the same shard
            parts = (
                (each, file.patches.within(each.offset, each.stop)) for each in doubted.values()
            )
            proven = (own for each, own in parts if own and each.matches(self._read_at(each)))
            file.patches = Patches(chain.from_iterable(proven))

    def _read_at(self, place: Patch | Extent) -> bytearray:
        return read(RetryingReader(self._file), place.offset, place.stop - place.offset)

    def _encoding_of(self, row: Row) -> Encoding:
        return encoding_of(read(self._file, 0, 4)) if row.nearly else row.outward_encoding

    def _skips(self, row: Row) -> Iterator[Skip]:
        if row.nearly:
            yield Skip(0, row.size, Reason.NO_RECORDS)
        for name in block_names(row.map_blocks):
            yield from map_blocks.skips(self._blocks[name])

    def _flip(self, row: Row, skips: Iterator[Skip]) -> Iterator[Patch]:
        if (encoding := self._encoding_of(row)) != "none" and not row.members and any(skips):
            yield from filter(None, [find_flip(RetryingReader(self._file), encoding)])

    def _framing(self, row: Row, skips: Iterator[Skip]) -> Iterator[Patch]:
        source = RetryingReader(self._file)
        if row.encoding == "none" and not (row.nearly and self._encoding_of(row) != "none"):
            for each in reframe_gaps(Window(source), skips):
                if not (self._rot and self._rot.is_in_a_true_footer(each.offset, source)):
                    yield each
        elif row.members:  # it was damaged before it was compressed
            inside = reframe_gaps(Window(Inflated(source, row.encoding, careful=True)), skips)
            yield from (Patch(INFLATED + at, data) for at, data in inside)

    def _scan(self) -> Row:
        def collect(item: MapBlock | int) -> None:
            if isinstance(item, MapBlock):
                self._blocks[item.name] = item.data
                self._emit(item)

        return scan_open_file(collect, self._file, self._found.path)

    def _read(self, _: Row, name: str) -> bytes:
        return self._blocks[name]
