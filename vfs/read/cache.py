"""Serves a file whose segments are loaded, and so verified, whole. Any thread may read.

The kernel asks for less than a segment at once, so a loaded segment is held until all of it has
been delivered. One `SegmentCache` bounds what all readers hold together. A segment that is pushed
out too early goes to disk, if loading it again would be costly. Each load is an errand, and no
lock is held during it. Some reads load only their own records instead, and hold nothing.

A reader's position, its prefetch depth and a slot's count of undelivered bytes are changed with no
lock. They only steer prefetch and eviction, so a lost update can cost a load but never a byte.
"""

import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from functools import partial

from tfrecordfs.index.base.process import allowed_cores
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.errands import Abandoned, Errand

from .disk_cache import DiskCache, Kept
from .readers import Loader

_HELD_LIMIT, _LEAST_HELD = 72 << 20, 8 << 20
_STREAM_SIZE = 160 << 10  # what inflating keeps between reads; it comes out of the limit
_PREFETCH_LIMIT = 32 << 20
_MOST_LOADS = 32  # nothing is loaded ahead while this many loads are under way
_STALE_SECONDS = 20.0
_MIDDLING = range(32 << 10, 256 << 10)  # sizes of records
_IN_ORDER = 128 << 10  # so many bytes, in one read or in several that follow on, are not at random
_DEEP = 8  # the most segments to load ahead, and how far out of order a request is expected to come


class _Slot:
    """One segment of one reader: being loaded, in memory, or on disk."""

    __slots__ = ("data", "generation", "kept", "load", "number", "owner", "size", "undelivered")

    def __init__(self, owner: "SegmentReader", number: int) -> None:
        self.owner = owner
        self.number = number
        self.size = self.undelivered = owner.starts[number + 1] - owner.starts[number]
        self.load: Errand[memoryview] | None = None
        self.data: memoryview | None = None
        self.kept: Kept | None = None
        self.generation = 0


class SegmentCache:
    def __init__(self, prefetch: bool = True) -> None:
        """Without `prefetch` it starts no threads, so the process may fork."""
        self.prefetches = prefetch
        self.disk = DiskCache()
        self.lock = threading.Lock()  # over all that follows, and over each reader's slots
        self.loading: set[_Slot] = set()
        self._in_memory: dict[_Slot, float] = {}  # and since when; the oldest first
        self.streams = 0  # open readers that feed one
        self._held = 0
        self._cores = allowed_cores()

    def close(self) -> None:
        self.disk.close()

    # The caller holds the lock for these.

    def has_idle_core(self) -> bool:
        """A guess: each reader keeps two cores busy, its own and one of ours."""
        owners = {slot.owner for slot in (*self._in_memory, *self.loading)}
        return 2 * sum(not owner.feeds_a_stream for owner in owners) <= self._cores

    def may_prefetch(self) -> bool:
        room = _PREFETCH_LIMIT - self._claimed()
        return len(self.loading) < _MOST_LOADS and self._held < room

    def add(self, slot: _Slot) -> list[_Slot]:
        """Count a slot's data as held. Returns the slots that have to give theirs up for it."""
        now, pushed_out, room = time.monotonic(), [], _HELD_LIMIT - self._claimed()
        self._in_memory[slot] = now
        self._held += slot.size
        while self._held > _LEAST_HELD:
            oldest, since = next(iter(self._in_memory.items()))
            if self._held <= room and now - since < _STALE_SECONDS:
                break
            self.remove(oldest)
            pushed_out.append(oldest)
        return pushed_out

    def remove(self, slot: _Slot) -> None:
        self.loading.discard(slot)
        if self._in_memory.pop(slot, None) is not None:
            self._held -= slot.size

    def _claimed(self) -> int:
        return sum(slot.size for slot in self.loading) + self.streams * _STREAM_SIZE


class SegmentReader:
    """A `Reader` over a `Loader`. `observe` is shown every segment as it is loaded.

    One that `feeds_a_stream` is read forwards, in ranges that overlap. So it holds a segment until
    a read starts beyond it, however much of it has been delivered.
    """

    def __init__(
        self,
        cache: SegmentCache,
        loader: Loader,
        observe: Callable[[int, Bytes], None] | None = None,
        feeds_a_stream: bool = False,
    ) -> None:
        self.starts = loader.starts
        self.size = loader.starts[-1]
        self.feeds_a_stream = feeds_a_stream
        self._cache = cache
        self._loader = loader
        self._observe = observe
        self._slots: dict[int, _Slot] = {}
        self._is_open = True
        self._users = 1  # the owner, and each load in progress
        self._latest: _Slot | None = None  # the one whose load was asked for last
        self._reached = 0  # the segment that the reader has got to
        self._depth = 1
        self._in_a_row = range(0)  # the latest reads that followed on from each other
        with cache.lock:
            cache.streams += feeds_a_stream

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = min(len(buffer), self.size - offset)
        number = bisect_right(self.starts, offset) - 1
        if self.feeds_a_stream and (passed := self._slots.get(number - 1)):
            self._drop(passed)
        first = self._in_a_row.start if offset == self._in_a_row.stop else offset
        self._in_a_row = range(first, offset + wanted)
        is_random = 0 < first > offset + wanted - _IN_ORDER
        done = 0
        while done < wanted:
            skip = offset + done - self.starts[number]
            if part := self._by_records(number, skip, wanted - done, is_random, wanted):
                buffer[done : done + len(part)] = part
                done, number = done + len(part), number + 1
                continue
            if number != self._reached:
                self._move_to(number)
            slot, data = self._part(number, skip, skip + wanted - done)
            if slot.generation != self._loader.generation(number):
                self._drop(slot)
                continue
            buffer[done : done + (size := len(data))] = data
            slot.undelivered -= size
            if slot.undelivered <= 0 and not self.feeds_a_stream:
                self._drop(slot)
            done += size
            number += 1
        return done

    def preload(self, number: int) -> None:
        self._part(number, 0, 1)

    def check(self) -> None:
        """Load every segment once, before the first read."""
        for number in range(len(self.starts) - 1):
            self._move_to(number)
            slot, _ = self._part(number, 0, 1)
            if number:  # the reader is about to ask for the first
                self._drop(slot)
        self._reached, self._latest = 0, self._slots.get(0)

    def close(self) -> None:
        self._is_open = False
        for slot in list(self._slots.values()):
            self._drop(slot)
        with self._cache.lock:
            self._latest = None
            self._cache.streams -= self.feeds_a_stream
        self._use(-1)

    def _part(self, number: int, start: int, stop: int) -> tuple[_Slot, memoryview]:
        """A range of a segment, as far as that goes."""
        while True:
            with self._cache.lock:
                slot = self._slots.get(number) or self._add(number)
                data, kept, load = slot.data, slot.kept, slot.load
            try:
                if data := load.result() if load else data:
                    return slot, data[start:stop]
            except Abandoned:  # the load goes on, for whoever else may want it
                raise
            except BaseException:
                self._drop(slot)
                raise
            if kept and (data := kept.read(start, stop)):
                return slot, data
            self._drop(slot)

    def _add(self, number: int) -> _Slot:
        """A slot with its load, which nothing runs yet. The caller holds the lock.

        The kernel's read-ahead sends requests a little out of order. A sequential loader would
        have to go back for each one that it had passed: it would inflate the file again, or start
        a download again. So its loads run one after another, and the segments between the last
        one and this one come first. They wait in the cache for their own requests.
        """
        following = self._latest.number + 1 if self._latest else 0
        in_order = self._loader.sequential
        for each in range(following, number) if in_order and number - following <= _DEEP else ():
            if each not in self._slots:
                self._add(each)
        slot = self._slots[number] = _Slot(self, number)
        after = self._latest.load if in_order and self._latest else None
        slot.load = Errand(partial(self._load, slot), lambda: self._is_open, after)
        self._cache.loading.add(slot)
        self._latest = slot
        return slot

    def _load(self, slot: _Slot) -> memoryview:
        try:
            data = memoryview(self._from_loader(slot))
        except BaseException:  # the next request for it tries afresh
            self._drop(slot)
            raise
        pushed_out = []
        with self._cache.lock:
            self._cache.remove(slot)
            if self._slots.get(slot.number) is slot:
                slot.data, slot.load = data, None
                pushed_out = self._cache.add(slot)
        for each in pushed_out:
            each.owner._evict(each)
        return data

    def _by_records(
        self, number: int, start: int, most: int, is_random: bool, asked: int
    ) -> Bytes | None:
        """A range of a segment, unless that is better loaded whole.

        Records of about the size of a request are quicker to read as they are asked for than to
        hand from thread to thread, as long as that needs no wait.
        """
        loader = self._loader
        is_quicker = loader.record_size in _MIDDLING and loader.record_size < 2 * asked
        if number in self._slots or self._observe or not (is_random or is_quicker):
            return None
        stop = min(start + most, self.starts[number + 1] - self.starts[number])

        def load() -> Bytes | None:
            self._use(1)
            try:
                return loader.load_part(number, start, stop)
            finally:
                self._use(-1)

        if loader.is_at_hand(number, stop):
            return load()
        return errands.call(load) if is_random else None

    def _from_loader(self, slot: _Slot) -> Bytes:
        self._use(1)
        try:
            slot.generation = self._loader.generation(slot.number)
            data = self._loader.load(slot.number)
        finally:
            self._use(-1)
        if len(data) != slot.size:
            raise RuntimeError(f"segment {slot.number} has {len(data)} bytes, not {slot.size}")
        if self._observe:
            self._observe(slot.number, data)
        return data

    def _evict(self, slot: _Slot) -> None:
        """Free a slot's memory. It goes to disk if it is costly, and the reader is near."""
        is_near = abs(slot.number - self._reached) <= _DEEP
        is_costly = is_near and self._loader.is_costly(slot.number)
        if (data := slot.data) and is_costly and (kept := self._cache.disk.keep(data)):
            with self._cache.lock:
                if slot.data:  # else it has been dropped meanwhile
                    slot.data, slot.kept = None, kept
        else:
            self._drop(slot)

    def _drop(self, slot: _Slot) -> None:
        with self._cache.lock:
            self._cache.remove(slot)
            if self._slots.get(slot.number) is slot:
                del self._slots[slot.number]
            slot.data = slot.load = slot.kept = None

    def _move_to(self, number: int) -> None:
        """Note where the reader is, and load ahead if it has moved on to the very next segment."""
        step = number - self._reached
        if -_DEEP < step < 0:
            return  # a request that was overtaken by later ones
        self._reached = number
        if left_behind := self._slots.get(number - 2 * _DEEP):
            self._drop(left_behind)  # the kernel's cache had the rest of it
        last = len(self.starts) - 2
        if step != 1 or number == last or not (self._cache.prefetches and self._loader.loads_ahead):
            return
        would_wait, loads = self._loader.would_wait(number + 1), []
        with self._cache.lock:
            if would_wait:  # more loads at once hide the storage's delay
                self._depth = min(2 * self._depth or 2, _DEEP)
            elif self.feeds_a_stream or (
                self._loader.record_size in _MIDDLING and not self._observe
            ):
                self._depth = 0
            else:  # loading takes only processor time, so loading ahead pays only on an idle core
                self._depth = (1 + self._loader.sequential) * self._cache.has_idle_core()
            for ahead in range(number + 1, min(number + self._depth, last) + 1):
                if ahead not in self._slots and self._is_open and self._cache.may_prefetch():
                    loads.append(self._add(ahead).load)
        for load in filter(None, loads):
            load.start()

    def _use(self, change: int) -> None:
        """The loader stays open until the last load ends, which may be after `close`."""
        with self._cache.lock:
            if change > 0 and not self._is_open:
                raise ValueError("read of a closed file")
            self._users += change
            last = not self._users
        if last:
            self._loader.close()
