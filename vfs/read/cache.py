"""Serves a file that is loaded, and so verified, a piece at a time. Any thread may read.

The kernel asks for less than a piece at once, so a loaded piece is held until all of it has been
delivered. One `Cache` bounds what all readers hold together, and loads ahead of sequential ones.
Only a piece's own lock is held during I/O, and no reader ever waits for the prefetch queue.
"""

import ctypes
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

from tfrecordfs.index.build.runners import allowed_cores

_HELD_LIMIT = 72 << 20
_PREFETCH_LIMIT = 32 << 20
_STALE_SECONDS = 20.0
_PREFETCH_THREADS = 32
_DEEP = 8
_RWF_NOWAIT = 8

_preadv2 = getattr(ctypes.CDLL(None), "preadv2", None)  # conda's `os.preadv` takes no flags


def is_cached(fd: int, offset: int) -> bool:
    """Whether a byte is in the page cache. Network and FUSE filesystems always answer no."""
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    return bool(_preadv2 and _preadv2(fd, vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT) == 1)


class Reader(Protocol):
    """An open file of the view. It fills every request to the end of the file, or raises."""

    @property
    def size(self) -> int: ...

    def read_into(self, buffer: memoryview, offset: int) -> int: ...

    def close(self) -> None: ...


class _Slot:
    __slots__ = ("data", "generation", "lock", "made", "size", "undelivered")

    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.data: memoryview | None = None
        self.generation = 0
        self.size = self.undelivered = size
        self.made = time.monotonic()


class Cache:
    def __init__(self) -> None:
        self.slots: dict[tuple[Pieces, int], _Slot] = {}  # oldest first
        self.may_prefetch = True
        self._held = 0
        self._cores = allowed_cores()
        self._lock = threading.Lock()
        self._queue: SimpleQueue[tuple[Pieces, int, _Slot] | None] = SimpleQueue()
        self._threads = 0
        self._queued = 0

    def has_idle_core(self) -> bool:
        """A guess: each reader keeps two cores busy, its own and one of ours."""
        with self._lock:
            return 2 * len({owner for owner, _ in self.slots}) <= self._cores

    def slot(self, owner: "Pieces", number: int, size: int) -> _Slot:
        with self._lock:
            if slot := self.slots.get((owner, number)):
                return slot
            self._evict(_HELD_LIMIT - size, time.monotonic())
            return self._add(owner, number, size)

    def prefetch(self, owner: "Pieces", number: int, size: int) -> None:
        with self._lock:
            self._evict(_PREFETCH_LIMIT - size, time.monotonic() - _STALE_SECONDS)
            if (owner, number) in self.slots or self._held + size > _PREFETCH_LIMIT:
                return
            self._queue.put((owner, number, self._add(owner, number, size)))
            self._queued += 1
            if self._threads < min(self._queued, _PREFETCH_THREADS):
                self._threads += 1
                threading.Thread(target=self._work, name="prefetch", daemon=True).start()

    def drop(self, owner: "Pieces", number: int) -> None:
        with self._lock:
            if slot := self.slots.pop((owner, number), None):
                self._held -= slot.size

    def drop_all(self, owner: "Pieces") -> None:
        with self._lock:
            for key in [key for key in self.slots if key[0] is owner]:
                self._held -= self.slots.pop(key).size

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    def _add(self, owner: "Pieces", number: int, size: int) -> _Slot:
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
            del task
            with self._lock:
                self._queued -= 1


class Pieces:
    """Piece `n` is bytes `starts[n]` to `starts[n + 1]`, and `load(n)` returns it whole.

    `ordered` is for a `load` that is cheap only in sequence. Requests that come a little out of
    order then load the pieces that they pass over, instead of going back for them later.
    `at_hand(n)` says whether a piece would load without waiting for storage. Whenever `changes`
    grows, what was loaded before is loaded again.
    """

    def __init__(
        self,
        cache: Cache,
        starts: Sequence[int],
        load: Callable[[int], bytes | bytearray],
        release: Callable[[], None] = lambda: None,
        ordered: bool = False,
        at_hand: Callable[[int], bool] = lambda number: True,
        changes: Sized = (),
    ) -> None:
        self.starts = starts
        self.size = starts[-1]
        self._cache = cache
        self._load = load
        self._release = release
        self._ordered = ordered
        self._at_hand = at_hand
        self._changes = changes
        self._lock = threading.Lock()
        self._users = 1  # the owner, and each load in progress
        self._frontier = 0  # just past the piece loaded last
        self._reached = 0  # the piece that the reader has got to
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
            if slot.generation != len(self._changes):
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
        while self._ordered:
            with self._lock:  # the frontier's piece can't be delivered and dropped meanwhile
                if not number - _DEEP <= (earlier := self._frontier) < number:
                    break
                passed = self._slot(earlier)
            self.fill(earlier, passed)
            with self._lock:  # it may have been held from before a seek back
                self._frontier = max(self._frontier, earlier + 1)
        with slot.lock:
            if slot.data is None:
                self._use(1)
                try:
                    slot.generation = len(self._changes)
                    data = self._load(number)
                finally:
                    self._use(-1)
                if len(data) != slot.size:
                    raise RuntimeError(f"piece {number} has {len(data)} bytes, not {slot.size}")
                with self._lock:  # first, so that it has passed whatever is delivered
                    self._frontier = number + 1
                slot.data = memoryview(data)
            return slot.data

    def close(self) -> None:
        self._cache.drop_all(self)
        self._use(-1)

    def _slot(self, number: int) -> _Slot:
        return self._cache.slot(self, number, self.starts[number + 1] - self.starts[number])

    def _move_to(self, number: int) -> None:
        step = number - self._reached
        if -_DEEP < step < 0:
            return  # a request that was overtaken
        self._reached = number
        last = len(self.starts) - 2
        if step != 1 or number == last or not self._cache.may_prefetch:
            return
        if not self._ordered and not self._at_hand(number + 1):
            # More in flight hides the storage's delay.
            self._depth = min(2 * self._depth or 2, _DEEP)
        else:  # loading takes only processor time, so ahead is better only on an idle core
            self._depth = (1 + self._ordered) * self._cache.has_idle_core()
        for ahead in range(number + 1, min(number + self._depth, last) + 1):
            if (self, ahead) not in self._cache.slots:
                self._cache.prefetch(self, ahead, self.starts[ahead + 1] - self.starts[ahead])

    def _use(self, change: int) -> None:
        """The source stays open until the last load ends, which may be after `close`."""
        with self._lock:
            if not self._users:
                raise ValueError("read of a closed file")
            self._users += change
            last = not self._users
        if last:
            self._release()
