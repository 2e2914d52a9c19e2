"""Reads the extents of a plan, checks each, and passes a bad one along the chain of steps.

A step is tried only if all before it have given up. `view.opener` lists them in their order. When
none is left, the reader gets EIO. Any thread may load.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.mounts import Storage
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.vfs.read.disk_cache import DiskCache, Kept
from tfrecordfs.vfs.read.plan import ReadPlan
from tfrecordfs.vfs.read.readers import Loader, Unservable
from tfrecordfs.vfs.stats import Stats

from .damage import DamageState, Place
from .origin import Origin

log = logging.getLogger(__name__)

_CHECKS_SHARE = 7 / 8  # of the disk cache; the rest is left for reads and stand-ins
_LAG = 8  # segments; loads that are this near may still need their pages


class OpenShard(NamedTuple):
    plan: ReadPlan
    origin: Origin
    damage: DamageState


class BadRead:
    """A segment that failed its check. Each step may add to what the next one knows of it."""

    def __init__(self, shard: OpenShard, number: int) -> None:
        self.shard = shard
        self.plan, self.origin, self.damage = shard
        self.number = number
        self.extent = self.plan.extents[number]
        self.is_unread = False  # whether the source gave errors, and not merely wrong bytes
        # `FromCopies` fills these in for `StandIns`: the records that are bad in every copy, by
        # number, and the segment without them. For a large record, the loader sets `missing`.
        self.missing: dict[int, Place] = {}
        self.rest: Bytes = b""
        # These outlast `StartAgain`: what was missing in each pass since the last outage.
        self.passes: list[set[int]] = []
        self.has_waited = False


class Recovered(NamedTuple):
    data: Bytes
    cure: str = ""  # if these are the exact bytes: how they were got, for the log


class StartAgain(Exception):
    """What the steps have found so far can't be trusted, so the chain starts from its first."""


class Step(Protocol):
    def recover(self, bad: BadRead) -> Recovered | None:
        """None leaves it to the next step. Raising `Unservable` ends the chain."""


class Substitute(Protocol):
    """What the loader needs of `stand_ins`."""

    def lay_over(self, shard: OpenShard, segment: int, data: Bytes, part: int = 0) -> Bytes: ...

    def announce_new(self, shard: OpenShard) -> None: ...


class Recovery(NamedTuple):
    """What all the open shards of a view share."""

    steps: Sequence[Step]
    stand_ins: Substitute
    stats: Stats
    disk: DiskCache


class CheckedLoader(Loader):
    def __init__(
        self, shard: OpenShard, storage: Storage, recovery: Recovery, on_close: Callable[[], None]
    ) -> None:
        self.starts = shard.plan.extents.starts
        self.sequential = storage.is_streaming
        self._shard = shard
        self._plan, self._origin, self._damage = shard
        self._storage = storage
        self._recovery = recovery
        self._on_close = on_close
        self._lock = threading.Lock()  # held while a large record is checked
        self._promised: set[int] = set()  # large records that this reader may have a part of
        self._kept: dict[int, Kept] = {}  # what the check of the whole shard need not read twice
        self._is_on_trial = False
        file = self._origin.file
        self._was_cold = bool(file and not storage.is_uncached and file.is_cold())
        self._drops_pages = False

    def is_cached_above(self) -> None:
        """What is loaded will be in the page cache twice, so drop the pages that we bring in."""
        self._drops_pages = self._was_cold

    def load(self, number: int) -> Bytes:
        if self._drops_pages and number % _LAG == 0 and number > _LAG and self._origin.file:
            self._origin.file.drop_cached(0, self._plan.extents.offsets[number - _LAG])
        whole, records = self._segments_with(number), self._plan.record_map
        if records is not None and len(whole) > 1:
            data = self._part_of_large_record(number, whole, records.firsts[whole.start])
        else:
            size = self.starts[number + 1] - self.starts[number]
            data = b"" if self._damage.replaced_bytes(number) == size else self._fetch(number)
            data = self._recovery.stand_ins.lay_over(self._shard, number, data)
        if not self._is_on_trial:
            self._recovery.stand_ins.announce_new(self._shard)
        return data

    def has_room_for_trial(self) -> bool:
        """Whether it can be checked whole with no second download. Pins what is still on disk."""
        if not self._storage.is_uncached:
            return True
        disk, needed = self._recovery.disk, 0
        for number in range(len(self._plan.extents)):
            extent = self._plan.extents[number]
            if kept := disk.find((self._plan.row.path, extent)):
                self._kept[number] = kept
            else:
                needed += extent.size
        return disk.make_room(needed, _CHECKS_SHARE)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """For the check of the whole shard. What is costly to read is pinned on disk.

        If the check fails, the shard is not served like this, and so neither are its stand-ins.
        """
        self._is_on_trial = True
        yield
        self._is_on_trial = False
        self._recovery.stand_ins.announce_new(self._shard)

    def would_wait(self, number: int) -> bool:
        offset, size, _ = self._plan.extents[number]
        if self._storage.is_uncached:
            return self.is_costly(number)
        return not ((file := self._origin.file) and file.is_cached(offset + size - 1))

    def is_costly(self, number: int) -> bool:
        return self._storage.is_uncached and number not in self._kept

    def generation(self, number: int) -> int:
        return self._damage.delivery.generation_in(range(*self.starts[number : number + 2]))

    def close(self) -> None:
        self._on_close()
        self._kept.clear()
        if self._drops_pages and self._origin.file:
            self._origin.file.drop_cached()
        self._origin.close()

    def _segments_with(self, number: int) -> range:
        """The segments that would get their stand-ins together with this one."""
        records = self._plan.record_map
        if records is not None and self._plan.replaceable:
            return records.segments_with(number)
        return range(number, number + 1)

    def _part_of_large_record(self, number: int, whole: range, record: int) -> Bytes:
        """A record can't be replaced once part of it is out, so all of it is checked first.

        That is done again whenever the reader comes back to its start.
        """
        first, damage = whole.start, self._damage
        place = Place(0, self.starts[whole.stop] - self.starts[first], 0)
        with self._lock:
            for each in whole if number == first or record not in self._promised else ():
                if first not in damage.stand_ins:
                    self._fetch(each, {record: place})
            self._promised.add(record)
        if first not in damage.stand_ins:
            return self._fetch(number)
        return self._recovery.stand_ins.lay_over(self._shard, first, b"", number - first)

    def _fetch(self, number: int, replaceable: dict[int, Place] | None = None) -> Bytes:
        """Read and check one segment.

        For a part of a large record, `replaceable` holds that record if it may still get a
        stand-in, which is so until this reader has been given any of it.
        """
        extent = self._plan.extents[number]
        if (kept := self._kept.get(number)) and (known := kept.read()):
            return known
        try:
            if extent.matches(data := self._origin.read(extent.offset, extent.size)):
                if self._storage.is_uncached:
                    self._keep(number, data)
                return data
            cause = "a checksum mismatch" if len(data) == extent.size else "a short read"
        except OSError as error:
            cause = cause_of(error)
        recovered = self._recover(number, replaceable or {})
        if recovered is None:
            stop = extent.offset + extent.size
            raise Unservable(f"{cause} in bytes {extent.offset:,} to {stop:,}")
        if recovered.cure:
            self._keep(number, recovered.data)
            self._recovery.stats.healed()
            where = f"{quote(self._plan.row.path)} at byte {extent.offset}"
            log.warning("%s: %s, healed by %s.", where, cause, recovered.cure)
        return recovered.data

    def _keep(self, number: int, data: Bytes) -> None:
        """A shard is checked each time that it is opened, so a download is kept for later too."""
        key = (
            (self._plan.row.path, self._plan.extents[number]) if self._storage.is_uncached else None
        )
        if self._is_on_trial and (kept := self._recovery.disk.keep(data, key)):
            self._kept[number] = kept

    def _recover(self, number: int, missing: dict[int, Place]) -> Recovered | None:
        earlier = BadRead(self._shard, number)
        while True:
            bad = BadRead(self._shard, number)
            bad.missing, bad.passes, bad.has_waited = missing, earlier.passes, earlier.has_waited
            with suppress(StartAgain):
                return next(filter(None, (s.recover(bad) for s in self._recovery.steps)), None)
            earlier = bad
