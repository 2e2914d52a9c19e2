"""Serves a file whose segments are loaded, and so verified, whole. Any thread may read.

The kernel asks for less than a segment at once, so a loaded segment is held until all of it has
been delivered. One `SegmentCache` bounds what all readers hold together, and loads ahead of those
that read in order. Only a segment's own lock is held during I/O, and no reader ever waits for the
prefetch queue.

A reader's position, its prefetch depth and a slot's count of undelivered bytes are changed with no
lock. They only steer prefetch and eviction, so a lost update can cost a load but never a byte.
"""

import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from tfrecordfs.index.base.process import allowed_cores
from tfrecordfs.index.records.framing import Bytes

from .readers import Loader

_HELD_LIMIT = 72 << 20
_PREFETCH_LIMIT = 32 << 20
_STALE_SECONDS = 20.0
_PREFETCH_THREADS = 32
_DEEP = 8  # the most segments to load ahead, and how far out of order a request is expected to come


class _Slot:
    """Room in the cache for one segment, which may not be loaded yet."""

    __slots__ = ("data", "generation", "lock", "made", "size", "undelivered")

    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.data: memoryview | None = None
        self.generation = 0
        self.size = self.undelivered = size
        self.made = time.monotonic()


class SegmentCache:
    def __init__(self, prefetch: bool = True) -> None:
        """Without `prefetch` it starts no threads, so the process may fork."""
        self.slots: dict[tuple[SegmentReader, int], _Slot] = {}  # oldest first
        self.prefetches = prefetch
        self._held = 0
        self._cores = allowed_cores()
        self._lock = threading.Lock()
        self._queue: SimpleQueue[tuple[SegmentReader, int, _Slot] | None] = SimpleQueue()
        self._threads = 0
        self._queued = 0

    def has_idle_core(self) -> bool:
        """A guess: each reader keeps two cores busy, its own and one of ours."""
        with self._lock:
            return 2 * len({owner for owner, _ in self.slots}) <= self._cores

    def slot(self, owner: "SegmentReader", number: int, size: int) -> _Slot:
        """A slot for a segment that is needed now. It may push out any other."""
        with self._lock:
            if slot := self.slots.get((owner, number)):
                return slot
            self._evict(_HELD_LIMIT - size, time.monotonic())
            return self._add(owner, number, size)

    def prefetch(self, owner: "SegmentReader", number: int, size: int) -> None:
        """Load a segment in the background if there is room. It pushes out only stale slots."""
        with self._lock:
            self._evict(_PREFETCH_LIMIT - size, time.monotonic() - _STALE_SECONDS)
            if (owner, number) in self.slots or self._held + size > _PREFETCH_LIMIT:
                return
            self._queue.put((owner, number, self._add(owner, number, size)))
            self._queued += 1
            if self._threads < min(self._queued, _PREFETCH_THREADS):
                self._threads += 1
                threading.Thread(target=self._work, name="prefetch", daemon=True).start()

    def drop(self, owner: "SegmentReader", number: int) -> None:
        with self._lock:
            if slot := self.slots.pop((owner, number), None):
                self._held -= slot.size

    def drop_all(self, owner: "SegmentReader") -> None:
        with self._lock:
            for key in [key for key in self.slots if key[0] is owner]:
                self._held -= self.slots.pop(key).size

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    def _add(self, owner: "SegmentReader", number: int, size: int) -> _Slot:
        slot = self.slots[owner, number] = _Slot(size)
        self._held += size
        return slot

    def _evict(self, limit: int, made_before: float) -> None:
        while self._held > limit and self.slots[key := next(iter(self.slots))].made <= made_before:
            self._held -= self.slots.pop(key).size

    def _work(self) -> None:
        while task := self._queue.get():
            if self.slots.get(task[:2]) is task[2]:
                with suppress(Exception):  # the reader will meet it again, and then it counts
                    task[0].fill(task[1], task[2])
            del task  # an idle thread must not keep a segment alive
            with self._lock:
                self._queued -= 1


class SegmentReader:
    """A `Reader` over a `Loader`. `observe` is shown every segment as it is loaded."""

    def __init__(
        self,
        cache: SegmentCache,
        loader: Loader,
        observe: Callable[[int, Bytes], None] | None = None,
    ) -> None:
        self.starts = loader.starts
        self.size = loader.starts[-1]
        self._cache = cache
        self._loader = loader
        self._observe = observe
        self._lock = threading.Lock()
        self._users = 1  # the owner, and each load in progress
        self._next_to_load = 0  # just past the segment that was loaded last
        self._reached = 0  # the segment that the reader has got to
        self._depth = 1

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = min(len(buffer), self.size - offset)
        number = bisect_right(self.starts, offset) - 1
        done = 0
        while done < wanted:
            if number != self._reached:
                self._move_to(number)
            slot = self._cache.slots.get((self, number)) or self._slot(number)
            data = slot.data or self.fill(number, slot)
            if slot.generation != self._loader.generation():
                self._cache.drop(self, number)
                continue
            skip = offset + done - self.starts[number]
            size = min(wanted - done, slot.size - skip)
            buffer[done : done + size] = data[skip : skip + size]
            slot.undelivered -= size
            if slot.undelivered <= 0:
                self._cache.drop(self, number)
            done += size
            number += 1
        return done

    def preload(self, number: int) -> None:
        self.fill(number, self._slot(number))

    def fill(self, number: int, slot: _Slot) -> memoryview:
        """Load a segment into its slot, unless another thread has. Returns its bytes.

        The kernel's read-ahead sends requests a little out of order. If a sequential loader served
        them as they came, it would go back for each one that it had passed, and inflate the file
        again from a checkpoint. So the segments between its position and this one are loaded
        first, and wait in the cache for their own requests.
        """
        while self._loader.sequential:
            # The slot is taken under the lock. Otherwise another thread could load, deliver and
            # drop that segment just after we chose it, and we would load it a second time.
            with self._lock:
                if not number - _DEEP <= (earlier := self._next_to_load) < number:
                    break
                passed = self._slot(earlier)
            self.fill(earlier, passed)
            with self._lock:  # if its slot was still full from before a seek, nothing was loaded
                self._next_to_load = max(self._next_to_load, earlier + 1)
        with slot.lock:
            if slot.data is None:
                self._use(1)
                try:
                    slot.generation = self._loader.generation()
                    data = self._loader.load(number)
                finally:
                    self._use(-1)
                if len(data) != slot.size:
                    raise RuntimeError(f"segment {number} has {len(data)} bytes, not {slot.size}")
                if self._observe:
                    self._observe(number, data)
                # The position moves on before the data can be delivered and dropped. In the other
                # order, the loop above could find this segment gone and still ahead of it.
                with self._lock:
                    self._next_to_load = number + 1
                slot.data = memoryview(data)
            return slot.data

    def close(self) -> None:
        self._cache.drop_all(self)
        self._use(-1)

    def _slot(self, number: int) -> _Slot:
        return self._cache.slot(self, number, self.starts[number + 1] - self.starts[number])

    def _move_to(self, number: int) -> None:
        """Note where the reader is, and load ahead if it has moved on to the very next segment."""
        step = number - self._reached
        if -_DEEP < step < 0:
            return  # a request that was overtaken by later ones
        self._reached = number
        last = len(self.starts) - 2
        if step != 1 or number == last or not self._cache.prefetches:
            return
        if self._loader.would_wait(number + 1):  # more loads at once hide the storage's delay
            self._depth = min(2 * self._depth or 2, _DEEP)
        else:  # loading takes only processor time, so loading ahead pays only on an idle core
            self._depth = (1 + self._loader.sequential) * self._cache.has_idle_core()
        for ahead in range(number + 1, min(number + self._depth, last) + 1):
            if (self, ahead) not in self._cache.slots:
                self._cache.prefetch(self, ahead, self.starts[ahead + 1] - self.starts[ahead])

    def _use(self, change: int) -> None:
        """The loader stays open until the last load ends, which may be after `close`."""
        with self._lock:
            if not self._users:
                raise ValueError("read of a closed file")
            self._users += change
            last = not self._users
        if last:
            self._loader.close()
