"""Puts an open file together from the parts in `read` and `recovery`. Any thread may call.

For a shard, from the top: `File`, then `WholeRecords` if the plan allows stand-ins or a
`WrappingReader` if it wraps, a `SegmentReader`, an `InflatingLoader` and another `SegmentReader` if
the plan inflates, and a `CheckedLoader` with the chain of recovery steps.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from typing import NamedTuple, Protocol

from tfrecordfs.index.base.mounts import Storage, storage_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.records.window import WINDOW
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.cache import SegmentCache, SegmentReader
from tfrecordfs.vfs.read.gzip_wrap import Trailer, WrappingReader
from tfrecordfs.vfs.read.inflating import InflatingLoader
from tfrecordfs.vfs.read.plan import ReadPlan, plan_read
from tfrecordfs.vfs.read.readers import Constant, Reader, Unservable
from tfrecordfs.vfs.recovery.chain import CheckedLoader, OpenShard, Recovery, Step
from tfrecordfs.vfs.recovery.damage import DamageState
from tfrecordfs.vfs.recovery.delivery import Delivery, WholeRecords
from tfrecordfs.vfs.recovery.exact import ReadAgain, WaitForSource
from tfrecordfs.vfs.recovery.joining import FromCopies
from tfrecordfs.vfs.recovery.lenders import Lenders
from tfrecordfs.vfs.recovery.origin import Origin
from tfrecordfs.vfs.recovery.outages import Outages, SourceOut
from tfrecordfs.vfs.recovery.pass_through import PassThrough
from tfrecordfs.vfs.recovery.refill import Refill
from tfrecordfs.vfs.recovery.stand_ins import StandIns
from tfrecordfs.vfs.stats import Stats

from .access import no_more_private
from .contents import Item
from .failures import Failures
from .options import ViewOptions, served_encoding
from .sidecars import OffsetIndex, OffsetIndexLoader
from .version import Shared, Version

log = logging.getLogger(__name__)

LARGEST_CHECKED = 512 << 20  # a larger shard is not checked whole when it is opened


class Spoilt(Exception):
    """A shard was checked whole, and can't be served as it was indexed."""


class Owner(Protocol):
    """What open files need of their view."""

    dataset: Dataset
    options: ViewOptions
    stats: Stats
    failures: Failures
    outages: Outages

    def donor_catalog(self) -> Catalog: ...

    def forget(self, version: Version, start: int, stop: int) -> bool: ...

    def stand_ins_assigned(self, row: Row) -> None: ...


class Inside(NamedTuple):
    """The parts of an open shard, for those who follow its plan themselves."""

    shard: OpenShard
    loader: CheckedLoader
    reader: Reader  # below any `WholeRecords`
    is_local: bool  # whether its source is best read as it is, by anyone and in any order

    def source(self) -> int | None:
        """The descriptor from which they may read the plan's extents."""
        return file.fd if (file := self.shard.origin.file) and self.is_local else None


class File:
    """An open file. It has the same size and layout until it is closed."""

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
        self._reader = reader
        self._stats = stats
        self._failures = failures

    def read_into(
        self, buffer: memoryview, offset: int, read: Callable[[memoryview, int], int] | None = None
    ) -> int:
        """Fill `buffer` as far as the file goes, or raise `ReadFailed`.

        Whoever follows the plan themselves gives their own `read`, to have it counted.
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
        self._cache = SegmentCache(prefetch)
        self._storage_of = cache(storage_of)
        self._lock = threading.Lock()  # over each version's `shared`; never held for I/O
        self.refills: dict[str, Refill] = {}  # by path
        self.lenders = Lenders(dataset, owner.donor_catalog, self._may_lend, options.max_stand_ins)
        self.stand_ins = StandIns(
            self.lenders,
            owner.outages,
            owner.stats,
            dataset.to_drop_stand_ins,
            owner.stand_ins_assigned,
            self._cache.disk,
        )
        # The chain of recovery, in the order that the steps are tried.
        advice = dataset.to_get_new_version
        steps: list[Step] = [
            ReadAgain(),
            FromCopies(dataset.tree, options.replicas, self._may_lend, owner.outages, advice),
            WaitForSource(owner.outages),
            self.stand_ins,
        ]
        self._recovery = Recovery(steps, self.stand_ins, owner.stats, self._cache.disk)

    def close(self) -> None:
        self._cache.close()
        self.refills.clear()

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
            loader = OffsetIndexLoader(item.sidecar, self._dataset.map_block)
            reader = SegmentReader(self._cache, loader)
        elif item.sidecar or item.row.kind == "unusable":
            reader = Constant(item.sidecar or b"")
        elif item.row.kind == "other":
            reader = PassThrough(self._origin(version, file), item.size, self._owner.outages)
        else:
            reader, inside = self._open_shard(version, item.row, file, check)
        return File(version, reader, self._owner.stats, self._owner.failures, inside)

    def versions_replaced(self, paths: list[str], catalog: Catalog) -> None:
        """Let go of what was kept for the old versions of these paths."""
        self.lenders.forget(paths)
        for path in self.refills.keys() & paths:
            if not ((row := catalog.rows.get(path)) and row.same_content(self.refills[path].row)):
                del self.refills[path]

    def plan(self, row: Row) -> ReadPlan:
        encoding = served_encoding(row, self._options)
        stand_ins = self._options.allows_stand_ins(row.path)
        return plan_read(row, encoding, self._dataset.map_block, stand_ins=stand_ins)

    def records_of(self, row: Row, file: SourceFile) -> closing[Reader]:
        """The records of a shard that the view does not serve, end to end."""
        plan = plan_read(row, "none", self._dataset.map_block, stand_ins=False)
        origin = Origin(self._dataset.tree, row.path, file.stat.signature, file)
        shard = OpenShard(plan, origin, DamageState(Delivery(row.kept)))
        loader = CheckedLoader(shard, self._storage(file), self._recovery, lambda: None)
        return closing(self._stack(plan, loader, None)[0])

    def _open_shard(
        self, version: Version, row: Row, file: SourceFile | None, check: bool | None
    ) -> tuple[Reader, Inside]:
        if (refill := self.refills.get(row.path)) and refill.row.same_content(row):
            plan = ReadPlan(row, refill.extents, wrap=served_encoding(row, self._options))
            file, check = refill.file(), False
        else:
            known = version.shared
            plan = (known and known.plan) or self.plan(row)
        storage, origin = self._storage(file), self._origin(version, file)
        if file and storage.is_streaming:
            file.expect_reads_in_order()
        shared, damage = self._join(version, plan)
        leave = partial(self._leave, version, shared)
        shard = OpenShard(plan, origin, damage)
        loader = CheckedLoader(shard, storage, self._recovery, leave)
        reader, source = self._stack(plan, loader, shared.trailer)
        with ExitStack() as on_failure:
            on_failure.callback(reader.close)
            if check is None:
                check = self._options.allows_stand_ins(row.path) and not plan.can_count_on_stand_ins
            if check and source.size <= LARGEST_CHECKED:
                self._check(version, source, loader)
            on_failure.pop_all()
        inside = Inside(shard, loader, reader, not (storage.is_uncached or refill))
        if not plan.replaceable:
            return reader, inside
        forget = partial(self._owner.forget, version)
        if (
            file is None
            and (damage.delivery.kept() or damage.delivery.files)
            and not damage.stand_ins
        ):
            forget(0, version.size)  # or the reader would leave the cache inside a lost record
        return WholeRecords(reader, damage.delivery, forget), inside

    def _stack(
        self, plan: ReadPlan, loader: CheckedLoader, trailer: Trailer | None
    ) -> tuple[Reader, SegmentReader]:
        """The reader of what a plan makes, and the one below it that reads the source."""
        observe = trailer.note if trailer else None
        if plan.inflation is None:
            records = source = SegmentReader(self._cache, loader, observe)
        else:
            source = SegmentReader(self._cache, loader, feeds_a_stream=True)
            inflating = InflatingLoader(source, plan.row, plan.inflation)
            records = SegmentReader(self._cache, inflating, observe)
        return WrappingReader(records, trailer) if trailer else records, source

    def _check(self, version: Version, source: SegmentReader, loader: CheckedLoader) -> None:
        if not loader.has_room_for_trial():
            log.warning(
                "%s is not checked whole: the temporary folder has no room.", quote(version.path)
            )
            return
        try:
            # In an outage the open must still succeed. The reads will say why they fail.
            with loader.on_trial(), suppress(SourceOut):
                source.check()
        except Unservable as error:
            raise Spoilt(error.strerror) from None

    def _origin(self, version: Version, file: SourceFile | None) -> Origin:
        return Origin(self._dataset.tree, version.path, version.signature, file)

    def _storage(self, file: SourceFile | None) -> Storage:
        return self._storage_of(file.as_opened.st_dev) if file else Storage()

    def _join(self, version: Version, plan: ReadPlan) -> tuple[Shared, DamageState]:
        with self._lock:
            shared = version.shared = version.shared or Shared()
            shared.readers += 1
            shared.plan = plan
            shared.damage = shared.damage or DamageState(Delivery(version.size, version.delivered))
            if plan.wrap != "none":
                shared.trailer = shared.trailer or Trailer(plan.wrap)
            return shared, shared.damage

    def _leave(self, version: Version, shared: Shared) -> None:
        """After its last reader, a version keeps only what could not be made again."""
        with self._lock:
            shared.readers -= 1
            if not shared.readers:
                shared.plan = None
                if shared.damage and shared.damage.is_clean():
                    version.delivered = shared.damage.delivery.kept()
                    shared.damage = None
                if not shared.damage and not shared.trailer:
                    version.shared = None

    def _may_lend(self, lender: SourceFile, borrower: SourceFile | None) -> bool:
        if not self._options.allow_other:
            return True
        return borrower is not None and no_more_private(self._dataset.tree, lender.fd, borrower.fd)
