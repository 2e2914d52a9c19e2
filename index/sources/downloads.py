"""Keeps what a scan reads from costly storage, such as a bucket, for the reader that follows it.

Each file's bytes go to its own stretch of a sparse, unnamed temporary file, as far as they are read
in order. They are trusted no more than the page cache is: every reader checks them. Any thread may
call.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import inf
from weakref import WeakValueDictionary, finalize

from tfrecordfs.index.base.cachedir import temporary_folder
from tfrecordfs.index.base.mounts import storage_of
from tfrecordfs.index.base.process import punch_hole

from .attributes import Stat

BUDGET = 2 << 30  # bytes, for the files that nobody is waiting for
_STEP = 64 << 10  # a stretch is a multiple of this
_LONGEST_FILE = 1 << 40  # far below the limit of any usual filesystem
_GRACE = 5.0  # seconds, in which the kernel may ask for an open again


class _Scratch:
    """The temporary file. It lasts as long as any of its downloads."""

    def __init__(self) -> None:
        import tempfile

        file = tempfile.TemporaryFile(buffering=0, dir=temporary_folder())  # noqa: SIM115
        finalize(self, file.close)
        self.fd, self.end, self.owner = file.fileno(), 0, os.getpid()

    def release(self, start: int, size: int) -> None:
        if self.owner == os.getpid():  # else a fork has taken it over
            with suppress(OSError):
                punch_hole(self.fd, start, size)


class Download:
    def __init__(self, stat: Stat, scratch: _Scratch) -> None:
        self.stat, self.room = stat, _room_for(stat)
        self.end = 0  # the bytes before this offset are here
        self.is_spare_from = inf  # by the monotonic clock
        self._fd, self._start = scratch.fd, scratch.end
        scratch.end += self.room
        finalize(self, scratch.release, self._start, self.room)

    def read_into(
        self, buffer: memoryview, offset: int, fetch: Callable[[memoryview, int], int]
    ) -> int:
        """`fetch` reads from the file itself."""
        done = 0
        with suppress(OSError):
            if (here := self.end - offset) > 0:
                done = os.preadv(self._fd, [buffer[:here]], self._start + offset)
        start = offset + done
        fetched = buffer[done:][: fetch(buffer[done:], start)]
        with suppress(OSError):
            if fetched and start <= self.end:
                self.end = max(start + os.pwrite(self._fd, fetched, self._start + start), self.end)
        return done + len(fetched)


_by_location = WeakValueDictionary[str, Download]()


def download_of(location: str, stat: Stat) -> Download | None:
    found = _by_location.get(location)
    return found if found and found.stat.signature.matches(stat.signature) else None


def _room_for(stat: Stat) -> int:
    return (stat.size // _STEP + 1) * _STEP


class Downloads:
    """Those of one source. One that is given up lasts for as long as its file is open."""

    def __init__(self) -> None:
        self._kept: dict[str, Download] = {}  # by location, the oldest first
        self._used = 0
        self._scratch: _Scratch | None = None
        self._lock = threading.Lock()
        self._storage_of = cache(storage_of)

    def __bool__(self) -> bool:
        return bool(self._kept)

    def is_costly(self, location: str) -> bool:
        """Whether to read a file a second time may be to fetch it a second time."""
        with suppress(OSError):
            return self._storage_of(os.stat(location).st_dev).is_uncached
        return False

    def keep(self, location: str, is_awaited: bool = False) -> None:
        """From now on keep what is read of a costly file, if there is room.

        One that a reader awaits may pass the budget.
        """
        with suppress(OSError):
            stat = Stat.of(found := os.stat(location))
            if self._storage_of(found.st_dev).is_uncached:
                with self._lock:
                    self._keep(location, stat, inf if is_awaited else BUDGET)

    def spare(self, *locations: str) -> None:
        """These, or else all, may be given up when their room is needed."""
        with self._lock:
            for download in filter(None, map(self._kept.get, locations or self._kept)):
                download.is_spare_from = time.monotonic() + _GRACE
            self._make_room(0)

    def give_to(self, pid: int) -> None:
        if self._scratch:
            self._scratch.owner = pid

    def clear(self) -> None:
        self._kept, self._used, self._scratch = {}, 0, None

    def _keep(self, location: str, stat: Stat, most: float) -> None:
        if not (download := download_of(location, stat)):
            if not self._scratch or self._scratch.end > _LONGEST_FILE:
                self._scratch = _Scratch()
            self._make_room(room := _room_for(stat))
            disk = os.fstatvfs(self._scratch.fd)
            if self._used + room > min(most, disk.f_bavail * disk.f_frsize - room):
                return
            download = _by_location[location] = Download(stat, self._scratch)
        earlier = self._kept.pop(location, None)
        self._used += download.room - (earlier.room if earlier else 0)
        download.is_spare_from, self._kept[location] = inf, download

    def _make_room(self, wanted: int) -> None:
        for location, each in [*self._kept.items()] if self._used + wanted > BUDGET else ():
            if self._used + wanted > BUDGET and each.is_spare_from < time.monotonic():
                self._used -= self._kept.pop(location).room
