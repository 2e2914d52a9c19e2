"""Puts an open file together from the parts in `read` and `recovery`. Any thread may call.

For a shard, from the top: `File`, then `WholeRecords` if the plan allows stand-ins or a
`WrappingReader` if it wraps, a `SegmentReader`, an `InflatingLoader` if the plan inflates, and a
`CheckedLoader` with the chain of recovery steps.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.classify.sets import set_of
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.records.window import WINDOW
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.vfs.read.cache import SegmentCache, SegmentReader
from tfrecordfs.vfs.read.gzip_wrap import Trailer, WrappingReader
from tfrecordfs.vfs.read.inflating import InflatingLoader
from tfrecordfs.vfs.read.plan import plan_read
from tfrecordfs.vfs.read.readers import Constant, Loader, PassThrough, Reader
from tfrecordfs.vfs.recovery.chain import CheckedLoader, Step
from tfrecordfs.vfs.recovery.damage import DamageState, Spool
from tfrecordfs.vfs.recovery.delivery import Delivery, WholeRecords
from tfrecordfs.vfs.recovery.donors import Sibling
from tfrecordfs.vfs.recovery.exact import JoinCopies, ReadAgain, Replicas
from tfrecordfs.vfs.recovery.stand_ins import StandIns
from tfrecordfs.vfs.stats import Stats

from .access import no_more_private
from .contents import Item
from .failures import Failures
from .options import ViewOptions, served_encoding
from .sidecars import OffsetIndex, OffsetIndexLoader
from .version import Shared, Version


class Owner(Protocol):
    """What open files need of their view."""

    def donor_catalog(self) -> Catalog: ...

    def forget(self, version: Version, start: int, stop: int) -> bool: ...

    def stand_ins_assigned(self, row: Row) -> None: ...


class File:
    """An open file. It has the same size and layout until it is closed."""

    def __init__(self, version: Version, reader: Reader, stats: Stats, failures: Failures) -> None:
        self.version = version
        self.size = version.size
        self._reader = reader
        self._stats = stats
        self._failures = failures

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` as far as the file goes, or raise `ReadFailed`."""
        started = time.monotonic()
        try:
            done = self._reader.read_into(buffer, offset)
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
    def __init__(
        self,
        dataset: Dataset,
        options: ViewOptions,
        cache: SegmentCache,
        stats: Stats,
        failures: Failures,
        owner: Owner,
    ) -> None:
        self._dataset = dataset
        self._options = options
        self._cache = cache
        self._stats = stats
        self._failures = failures
        self._owner = owner
        self._spool = Spool()
        self._lock = threading.Lock()  # over each version's `shared`; never held for I/O
        replicas = Replicas(dataset.tree, options.replicas, self._may_lend)
        # The chain of recovery, in the order that the steps are tried.
        self._steps: list[Step] = [
            ReadAgain(),
            replicas,
            JoinCopies(replicas, dataset.to_get_new_version),
            StandIns(
                self._siblings,
                self._spool,
                stats,
                dataset.to_drop_stand_ins,
                owner.stand_ins_assigned,
            ),
        ]

    def close(self) -> None:
        self._cache.close()
        self._spool.close()

    def open(self, version: Version, item: Item, file: SourceFile | None) -> File:
        """`file` is None if the source is gone. The caller closes it, and we keep a duplicate."""
        assert item.row
        reader: Reader
        if isinstance(item.sidecar, OffsetIndex):
            loader = OffsetIndexLoader(item.sidecar, self._dataset.map_block)
            reader = SegmentReader(self._cache, loader)
        elif item.sidecar or item.row.kind == "unusable":
            reader = Constant(item.sidecar or b"")
        elif item.row.kind == "other":
            reader = PassThrough(file and file.duplicate(), item.size)
        else:
            return self._open_shard(version, item.row, file)
        return File(version, reader, self._stats, self._failures)

    def _open_shard(self, version: Version, row: Row, file: SourceFile | None) -> File:
        encoding, stand_ins = served_encoding(row, self._options), self._options.on_damage != "fail"
        known = version.shared
        plan = (known and known.plan) or plan_read(
            row, encoding, self._dataset.map_block, stand_ins=stand_ins
        )
        file = file and file.duplicate()
        with self._lock:
            shared = version.shared = version.shared or Shared()
            shared.readers += 1
            shared.plan = plan
            shared.damage = shared.damage or DamageState(Delivery(version.size, version.delivered))
            damage = shared.damage
            if plan.wrap != "none":
                shared.trailer = shared.trailer or Trailer(plan.wrap)
        leave = partial(self._leave, version, shared)
        loader: Loader = CheckedLoader(plan, file, damage, self._steps, self._stats, leave)
        if plan.inflation is not None:
            loader = InflatingLoader(loader, row, plan.inflation)
        reader: Reader
        if trailer := shared.trailer:
            reader = WrappingReader(SegmentReader(self._cache, loader, trailer.note), trailer)
        else:
            reader = SegmentReader(self._cache, loader)
        if plan.record_map is not None:
            reader = WholeRecords(reader, damage.delivery, partial(self._owner.forget, version))
        return File(version, reader, self._stats, self._failures)

    def _leave(self, version: Version, shared: Shared) -> None:
        """After its last reader, a version keeps only what could not be made again."""
        with self._lock:
            shared.readers -= 1
            if not shared.readers:
                shared.plan = None
                if shared.damage and shared.damage.is_clean():
                    version.delivered = shared.damage.delivery.cells
                    shared.damage = None
                if not shared.damage and not shared.trailer:
                    version.shared = None

    def _may_lend(self, lender: SourceFile, borrower: SourceFile | None) -> bool:
        if not self._options.allow_other:
            return True
        return borrower is not None and no_more_private(self._dataset.tree, lender.fd, borrower.fd)

    def _siblings(self, own: Row, borrower: SourceFile) -> Iterator[Sibling]:
        """The other plain shards of the set that are still as they were indexed."""
        dataset, rows, name = self._dataset, self._owner.donor_catalog().rows, set_of(own.path)
        for row in (rows[path] for path in sorted(rows) if set_of(path) == name):
            if row.path != own.path and row.kind == "shard" and row.encoding == "none":
                with suppress(OSError, Error), SourceFile(dataset.tree.locate(row.path)) as file:
                    current = file.stat.signature.matches(dataset.signature(row))
                    if current and self._may_lend(file, borrower):
                        yield row.path, file, SegmentMap(row, dataset.map_block)
