"""Puts an open file together from the parts in `read` and `recovery`. Any thread may call.

For a shard, from the top: `File`, then `WholeRecords` if its records may get stand-ins or a
`WrappingReader` if they are wrapped, a `SegmentReader` and a `StandInLoader`, an `InflatingLoader`
and another `SegmentReader` if they are inflated, and a `CheckedLoader` with the chain of recovery.

Once a shard is open its size is fixed, and only stand-ins can cover damage. So a shard that can't
count on them is checked whole first, and one that can gets a `probe`.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import NamedTuple, Protocol

from tfrecordfs.index.base.mounts import Storage, storage_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.kinds.kinds import Kinds
from tfrecordfs.index.judge.names import is_log
from tfrecordfs.index.layout.allowance import Allowance
from tfrecordfs.index.layout.layout import Layout
from tfrecordfs.index.records.window import WINDOW
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.gates import no_more_private
from tfrecordfs.index.storage.map_blocks import patches_of
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.vfs.read.cache import SegmentCache, SegmentReader
from tfrecordfs.vfs.read.growing import GrowingReader
from tfrecordfs.vfs.read.gzip_wrap import Trailer, WrappingReader
from tfrecordfs.vfs.read.inflating import InflatingLoader
from tfrecordfs.vfs.read.readers import Constant, Loader, Reader, Refused, Unservable
from tfrecordfs.vfs.recovery.chain import CheckedLoader, OpenShard, Recovery, Step
from tfrecordfs.vfs.recovery.damage import DamageState
from tfrecordfs.vfs.recovery.delivery import Delivery, WholeRecords
from tfrecordfs.vfs.recovery.exact import ReadAgain, WaitForSource
from tfrecordfs.vfs.recovery.from_index import FromIndex
from tfrecordfs.vfs.recovery.joining import FromCopies
from tfrecordfs.vfs.recovery.origin import Origin
from tfrecordfs.vfs.recovery.outages import Outages, SourceOut
from tfrecordfs.vfs.recovery.pass_through import PassThrough
from tfrecordfs.vfs.recovery.probe import doubtful_segments
from tfrecordfs.vfs.recovery.stand_ins import StandInLoader
from tfrecordfs.vfs.stats import Stats

from .contents import Item
from .failures import Failures
from .layouts import Layouts
from .news import News
from .options import ViewOptions, served_encoding
from .sidecars import OffsetIndex, OffsetIndexLoader
from .version import Version

log = logging.getLogger(__name__)

LARGEST_CHECKED = 512 << 20  # a larger shard is not checked whole when it is opened
_MOST_REFUSALS = 10  # of the opens of one shard


class Spoilt(Exception):
    """A shard has failed its check, and can't be served as it was indexed."""


class Owner(Protocol):
    """What open files need of their view."""

    dataset: Dataset
    options: ViewOptions
    stats: Stats
    failures: Failures
    outages: Outages
    allowance: Allowance
    news: News

    def may_drop(self, path: str) -> bool: ...

    @property
    def kinds(self) -> Kinds: ...


class Inside(NamedTuple):
    """The parts of an open shard, for those who follow its layout themselves."""

    shard: OpenShard
    loader: CheckedLoader
    top: Loader  # the one that gives the records
    reader: Reader  # below any `WholeRecords`
    is_local: bool  # whether its source is best read as it is, by anyone and in any order

    def source(self) -> int | None:
        """The descriptor from which they may read the layout's extents."""
        return file.fd if (file := self.shard.origin.file) and self.is_local else None


class File:
    """An open file. It has the same size and layout until it is closed, though a log `grows`."""

    def __init__(
        self,
        version: Version,
        reader: Reader,
        stats: Stats,
        failures: Failures,
        inside: Inside | None = None,
    ) -> None:
        self.version = version
        self.inside = inside
        self.size = version.size
        self.grows = isinstance(reader, GrowingReader)
        self._reader = reader
        self._stats = stats
        self._failures = failures

    def read_into(
        self, buffer: memoryview, offset: int, read: Callable[[memoryview, int], int] | None = None
    ) -> int:
        """Fill `buffer` as far as the file goes, or raise `ReadFailed`.

        Whoever follows the layout themselves gives their own `read`, to have it counted.
        """
        started = time.monotonic()
        try:
            done = (read or self._reader.read_into)(buffer, offset)
        except Exception as error:
            raise self._failures.report("read", self.version.path, error) from error
        self._stats.served(done, time.monotonic() - started)
        return done

    def chunks(self) -> Iterator[memoryview]:
        """The whole file, in order. Each chunk is valid until the next."""
        buffer = memoryview(bytearray(min(WINDOW, self.size)))
        for offset in range(0, self.size, WINDOW):
            yield buffer[: self.read_into(buffer, offset)]

    def close(self) -> None:
        self._reader.close()


class Opener:
    def __init__(self, owner: Owner, prefetch: bool) -> None:
        self._owner = owner
        self._dataset = dataset = owner.dataset
        self._options = options = owner.options
        self.layouts = Layouts(dataset, partial(served_encoding, options=options))
        self._cache = SegmentCache(prefetch)
        self._storage_of = cache(storage_of)
        self._refused = Counter[str]()  # opens, by path
        self._lock = threading.Lock()  # over what a version's readers share; never held for I/O
        # The chain of recovery, in the order that the steps are tried.
        advice = dataset.to_get_new_version
        steps: list[Step] = [
            ReadAgain(),
            FromIndex(dataset, owner.outages, owner.news.of_patches),
            FromCopies(dataset.tree, options.replicas, self._may_lend, owner.outages, advice),
            WaitForSource(owner.outages),
        ]
        self._recovery = Recovery(
            steps,
            owner.stats,
            self._cache.disk,
            owner.outages,
            owner.allowance,
            owner.news.of_stand_ins,
        )

    def close(self) -> None:
        self._cache.close()

    def open(
        self, version: Version, item: Item, file: SourceFile | None, check: bool | None = None
    ) -> File:
        """`file` is None if the source is gone. The caller closes it, and we keep a duplicate.

        With `check`, a shard is checked whole first, which may raise `Spoilt`. By default that is
        done if damage could not be covered by stand-ins once it is open.
        """
        assert item.row
        reader: Reader
        inside = None
        if isinstance(item.sidecar, OffsetIndex):
            loader = OffsetIndexLoader(item.sidecar, self._dataset.reader_for(item.sidecar.shard))
            reader = SegmentReader(self._cache, loader)
        elif item.sidecar or item.row.kind == "unusable":
            reader = Constant(item.sidecar or b"")
        elif not item.size and is_log(item.path):
            reader = Constant(b"")
        elif item.row.kind == "other":
            reader = PassThrough(self._origin(version, file), item.size, self._owner.outages)
        else:
            reader, inside = self._open_shard(version, item.row, file, check)
        if file and is_log(item.path) and (item.row.is_shard or not item.size):
            reader = self._growing(reader, item.row, file)
        return File(version, reader, self._owner.stats, self._owner.failures, inside)

    def refuse(self, version: Version) -> File:
        """For a damaged shard of a source that has passed its limits. The open fails.

        But `ignore_errors()` repeats a failed open for ever. So in the end it succeeds, and the
        reads fail instead.
        """
        self._refused[version.path] += 1
        cause = "it is damaged, and the source has lost more than is allowed"
        if self._refused[version.path] <= _MOST_REFUSALS:
            raise Unservable(cause)
        return File(version, Refused(version.size, cause), self._owner.stats, self._owner.failures)

    def _growing(self, reader: Reader, row: Row, file: SourceFile) -> Reader:
        if row.outward_encoding != "none":
            return reader
        segments = SegmentMap(row, self._dataset.reader_for(row))
        return GrowingReader(reader, file, sum(segments[len(segments) - 1][:2]) if segments else 0)

    def _open_shard(
        self, version: Version, row: Row, file: SourceFile | None, check: bool | None
    ) -> tuple[Reader, Inside]:
        layout = known.layout if (known := version.damage) else self._layout(row)
        if known and row.patches != layout.row.patches:  # a scan has restored the same bytes
            with known.restoring:
                known.patches.add(patches_of(row, self._dataset.reader_for(row)))
        storage, origin = self._storage(file), self._origin(version, file)
        if file and storage.is_streaming:
            file.expect_reads_in_order()
        damage = self._join(version, layout)
        origin.read_with(damage.patches)
        shard, leave = OpenShard(origin, damage), partial(self._leave, version, damage)
        loader = CheckedLoader(shard, storage, self._recovery, leave)
        top, source, reader = self._stack(shard, loader, version.trailer)
        with ExitStack() as on_failure:
            on_failure.callback(reader.close)
            if check or (check is None and self._owner.may_drop(row.path)):
                self._check(shard, source, loader, storage, bool(check))
            on_failure.pop_all()
        if isinstance(top, StandInLoader):
            top.serve()
        inside = Inside(shard, loader, top, reader, not storage.is_uncached)
        if not layout.replaceable:
            return reader, inside
        return WholeRecords(
            reader, damage.delivery, partial(self._owner.news.forget, version)
        ), inside

    def _layout(self, row: Row) -> Layout:
        """The kind of its set may have changed since the rest of it was worked out."""
        layout, kinds = self.layouts.of(row), self._owner.kinds
        mendable = self._options.on_damage != "fail" and kinds.allows_stand_ins(row.path)
        replaceable = layout.replaceable and mendable
        return layout._replace(replaceable=replaceable, slices=kinds.slices_of(row.path))

    def _stack(
        self, shard: OpenShard, loader: CheckedLoader, trailer: Trailer | None
    ) -> tuple[Loader, SegmentReader, Reader]:
        """The topmost loader, the reader of the source's extents, and that of the view's file."""
        layout, observe = shard.damage.layout, trailer.note if trailer else None
        top: Loader = loader
        source = None
        if layout.records is not None:
            if layout.record_map is None:
                source = SegmentReader(self._cache, loader, feeds_a_stream=True)
                top = InflatingLoader(source, layout.row, layout.records, shard.damage.patches)
            top = StandInLoader(top, shard, self._recovery)
        records = SegmentReader(self._cache, top, observe)
        return top, source or records, WrappingReader(records, trailer) if trailer else records

    def _check(
        self,
        shard: OpenShard,
        source: SegmentReader,
        loader: CheckedLoader,
        storage: Storage,
        whole: bool,
    ) -> None:
        """Raises `Spoilt`. A shard that is too large is checked only where there is doubt."""
        file, damage = shard.origin.file, shard.damage
        layout, doubtful = damage.layout, [*damage.unmended]
        if file is None:
            doubtful += range(len(layout.extents))[:1]
        # A bucket would begin a download for the probe, even if the kernel has the shard cached.
        elif layout.replaceable and layout.records and not storage.is_streaming:
            doubtful += doubtful_segments(layout.records, file)
        if layout.can_count_on_stand_ins and not (whole or doubtful or layout.row.stand_ins):
            return
        is_whole = source.size <= LARGEST_CHECKED
        if is_whole and not (is_whole := loader.has_room_for_trial()):
            path = quote(layout.row.path)
            log.warning("%s is not checked whole: the temporary folder has no room.", path)
        try:
            # In an outage the open must still succeed. The reads will say why they fail.
            with loader.on_trial(), suppress(SourceOut):
                if is_whole:
                    source.check()
                for number in () if is_whole else doubtful:
                    source.preload(number)
                damage.unmended.clear()
        except Unservable as error:
            raise Spoilt(error.strerror) from None

    def _origin(self, version: Version, file: SourceFile | None) -> Origin:
        return Origin(self._dataset.tree, version.path, version.signature, file)

    def _storage(self, file: SourceFile | None) -> Storage:
        return self._storage_of(file.as_opened.st_dev) if file else Storage()

    def _join(self, version: Version, layout: Layout) -> DamageState:
        with self._lock:
            if version.damage is None:
                version.damage = DamageState(layout, Delivery(version.size, version.delivered))
            if layout.wrap != "none" and version.trailer is None:
                version.trailer = Trailer(layout.wrap)
            version.damage.readers += 1
            return version.damage

    def _leave(self, version: Version, damage: DamageState) -> None:
        """After its last reader, a version keeps only what could not be made again."""
        with self._lock:
            damage.readers -= 1
            if not damage.readers and damage.is_clean():
                version.delivered, version.damage = damage.delivery.kept(), None

    def _may_lend(self, replica: SourceFile, source: SourceFile | None) -> bool:
        if not self._options.allow_other:
            return True
        return source is not None and no_more_private(self._dataset.tree, replica.fd, source.fd)
