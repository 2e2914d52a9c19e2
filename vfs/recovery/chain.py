"""Reads the extents of a layout, checks each, and passes a bad one along the chain of steps.

A step is tried only if all before it have given up. `view.opener` lists them in their order. When
none is left, what is still bad is `Lost`. Any thread may load.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.mounts import Storage
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.layout.allowance import Allowance
from tfrecordfs.index.layout.layout import StandIns
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.disk_cache import DiskCache, Kept
from tfrecordfs.vfs.read.readers import Loader, Unservable
from tfrecordfs.vfs.stats import Stats

from .damage import DamageState
from .origin import Origin
from .outages import Outages

log = logging.getLogger(__name__)

_CHECKS_SHARE = 7 / 8  # of the disk cache; the rest is left for reads and stand-ins
_LAG = 8  # segments; loads that are this near may still need their pages


class OpenShard(NamedTuple):
    origin: Origin
    damage: DamageState


class BadRead:
    """A segment that failed its check. Each step may add to what the next one knows of it."""

    def __init__(self, shard: OpenShard, number: int) -> None:
        self.origin, self.damage = shard
        self.layout = self.damage.layout
        self.number = number
        self.extent = self.layout.extents[number]
        self.is_unread = False  # whether the source gave errors, and not merely wrong bytes
        # `FromCopies` fills these in: the numbers of the records that are bad in every copy, and
        # the segment without them. It leaves them empty unless the extent is whole records.
        self.missing: Collection[int] = ()
        self.rest: Bytes = b""
        # These outlast `StartAgain`: what was missing in each pass since the last outage.
        self.passes: list[set[int]] = []
        self.has_waited = False


class Recovered(NamedTuple):
    data: Bytes
    cure: str = ""  # if these are the exact bytes: how they were got, for the log


class Lost(Unservable):
    """No step could give a segment's indexed bytes. The reader gets stand-ins, or else EIO."""

    def __init__(self, message: str, bad: BadRead) -> None:
        super().__init__(message)
        self.missing, self.rest = bad.missing, bad.rest


class StartAgain(Exception):
    """What the steps have found so far can't be trusted, so the chain starts from its first."""


class Step(Protocol):
    def recover(self, bad: BadRead) -> Recovered | None:
        """None leaves it to the next step. Raising `Unservable` ends the chain."""


class Recovery(NamedTuple):
    """What all the open shards of a view share."""

    steps: Sequence[Step]
    stats: Stats
    disk: DiskCache
    outages: Outages
    allowance: Allowance
    announce: Callable[[Row, StandIns], None]


class CheckedLoader(Loader):
    def __init__(
        self, shard: OpenShard, storage: Storage, recovery: Recovery, on_close: Callable[[], None]
    ) -> None:
        self._origin, self._extents = shard.origin, shard.damage.layout.extents
        self.starts = self._extents.starts
        self.sequential = storage.is_streaming
        self._shard = shard
        self._storage = storage
        self._recovery = recovery
        self._on_close = on_close
        self._kept: dict[int, Kept] = {}  # what the check of the whole shard need not read twice
        self._is_on_trial = False
        file = self._origin.file
        self._was_cold = bool(file and not storage.is_uncached and file.is_cold())
        self._drops_pages = False
        if (records := shard.damage.layout.record_map) and not (
            self._was_cold or storage.is_uncached
        ):
            self.record_size = records.starts[-1] // records.firsts[-1]

    def is_cached_above(self) -> None:
        """What is loaded will be in the page cache twice, so drop the pages that we bring in."""
        self._drops_pages = self._was_cold

    def load(self, number: int) -> Bytes:
        if self._drops_pages and number % _LAG == 0 and number > _LAG and self._origin.file:
            self._origin.file.drop_cached(0, self._extents.offsets[number - _LAG])
        extent = self._extents[number]
        if (kept := self._kept.get(number)) and (known := kept.read()):
            return known
        if is_costly := self.is_costly(number):
            self._recovery.stats.last_download = time.monotonic()
        try:
            if extent.matches(data := self._origin.read(extent.offset, extent.size)):
                if is_costly:
                    self._keep(number, data)
                return data
            cause = "a checksum mismatch" if len(data) == extent.size else "a short read"
        except OSError as error:
            cause = cause_of(error)
        recovered = self._recover(number, cause)
        if recovered.cure:
            self._keep(number, recovered.data)
            self._recovery.stats.healed()
            where = f"{quote(self._origin.path)} at byte {extent.offset}"
            log.warning("%s: %s, healed by %s.", where, cause, recovered.cure)
        return recovered.data

    def load_part(self, number: int, start: int, stop: int) -> Bytes | None:
        """Whatever is wrong is left for `load` to find, and to recover from."""
        records = self._shard.damage.layout.record_map
        is_better_whole = self.sequential or number in self._kept
        if is_better_whole or not (records and (table := records.table) and table.tags):
            return None
        if self.is_costly(number):
            self._recovery.stats.last_download = time.monotonic()
        stretch = table.around(number, start, stop)
        with suppress(OSError):
            offset = records.offsets[number] + stretch.start
            if stretch.matches(data := self._origin.read(offset, stretch.stop - stretch.start)):
                return memoryview(data)[start - stretch.start : stop - stretch.start]
        return None

    def has_room_for_trial(self) -> bool:
        """Whether it can be checked whole with no second download. Pins what is still on disk."""
        if not self._storage.is_uncached:
            return True
        disk, needed = self._recovery.disk, 0
        for number in range(len(self._extents)):
            extent = self._extents[number]
            if kept := disk.find((self._origin.path, extent)):
                self._kept[number] = kept
            elif not self._origin.is_downloaded(extent.stop):
                needed += extent.size
        return disk.make_room(needed, _CHECKS_SHARE)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """For the check of the whole shard. What is costly to read is pinned on disk."""
        self._is_on_trial = True
        yield
        self._is_on_trial = False

    def is_at_hand(self, number: int, stop: int) -> bool:
        records = self._shard.damage.layout.record_map
        if self._storage.is_uncached or not (records and records.knows_table):
            return False
        file = self._origin.file
        return bool(file and file.is_cached(self._extents.offsets[number] + stop - 1))

    def would_wait(self, number: int) -> bool:
        offset, size, _ = self._extents[number]
        if self._storage.is_uncached:
            return self.is_costly(number)
        return not ((file := self._origin.file) and file.is_cached(offset + size - 1))

    def is_costly(self, number: int) -> bool:
        is_remote = self._storage.is_uncached and number not in self._kept
        return is_remote and not self._origin.is_downloaded(self._extents[number].stop)

    def close(self) -> None:
        self._on_close()
        self._kept.clear()
        if self._drops_pages and self._origin.file:
            self._origin.file.drop_cached()
        self._origin.close()

    def _keep(self, number: int, data: Bytes) -> None:
        """A shard is checked each time that it is opened, so a download is kept for later too."""
        key = (self._origin.path, self._extents[number]) if self._storage.is_uncached else None
        if self._is_on_trial and (kept := self._recovery.disk.keep(data, key)):
            self._kept[number] = kept

    def _recover(self, number: int, cause: str) -> Recovered:
        bad = BadRead(self._shard, number)
        while True:
            with suppress(StartAgain):
                for step in self._recovery.steps:
                    if recovered := step.recover(bad):
                        return recovered
                if bad.origin.is_replaced:  # the records are not lost, but in an older file
                    bad.missing = ()
                offset, size, _ = bad.extent
                raise Lost(f"{cause} in bytes {offset:,} to {offset + size:,}", bad)
            earlier, bad = bad, BadRead(self._shard, number)
            bad.passes, bad.has_waited = earlier.passes, earlier.has_waited
