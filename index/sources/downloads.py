"""Keeps what a scan reads from costly storage, such as a bucket, for the reader that follows it.

Each file's bytes go to an unnamed temporary file, as far as they are read in order. They are
trusted no more than the page cache is: every reader checks them. Any thread may call.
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

from .attributes import Stat

BUDGET = 2 << 30  # bytes, for the files that nobody is waiting for
_LEAST = BUDGET // 256  # what a file counts for at least, since each takes a descriptor
_GRACE = 5.0  # seconds, in which the kernel may ask for an open again


class Download:
    def __init__(self, stat: Stat, folder: str) -> None:
        import tempfile

        self.stat = stat
        self.end = 0  # the bytes before this offset are here
        self.is_spare_from = inf  # by the monotonic clock
        file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self.fd = file.fileno()
        finalize(self, file.close)

    def read_into(
        self, buffer: memoryview, offset: int, fetch: Callable[[memoryview, int], int]
    ) -> int:
        """`fetch` reads from the file itself."""
        done = 0
        with suppress(OSError):
            if (here := self.end - offset) > 0:
                done = os.preadv(self.fd, [buffer[:here]], offset)
        fetched = buffer[done:][: fetch(buffer[done:], start := offset + done)]
        with suppress(OSError):
            if fetched and start <= self.end:
                self.end = max(start + os.pwrite(self.fd, fetched, start), self.end)
        return done + len(fetched)


_by_location = WeakValueDictionary[str, Download]()


def download_of(location: str, stat: Stat) -> Download | None:
    found = _by_location.get(location)
    return found if found and found.stat.signature.matches(stat.signature) else None


class Downloads:
    """Those of one source. One that is given up lasts for as long as its file is open."""

    def __init__(self) -> None:
        self._kept: dict[str, Download] = {}  # by location, the oldest first
        self._lock = threading.Lock()
        self._storage_of = cache(storage_of)
        self._folder = cache(temporary_folder)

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
                self._keep(location, stat, inf if is_awaited else BUDGET)

    def _keep(self, location: str, stat: Stat, most: float) -> None:
        with self._lock:
            if not (download := download_of(location, stat)):
                disk, used = os.statvfs(self._folder()), self._trim(stat.size) + stat.size
                if used > most or used + stat.size > disk.f_bavail * disk.f_frsize:
                    return
                download = _by_location[location] = Download(stat, self._folder())
            download.is_spare_from, self._kept[location] = inf, download

    def spare(self, *locations: str) -> None:
        """These, or else all, may be given up when their room is needed."""
        with self._lock:
            for download in filter(None, map(self._kept.get, locations or self._kept)):
                download.is_spare_from = time.monotonic() + _GRACE
            self._trim(0)

    def clear(self) -> None:
        self._kept = {}

    def _trim(self, wanted: int) -> int:
        """Returns how much is used afterwards."""
        used = sum(max(each.stat.size, _LEAST) for each in self._kept.values())
        for location, each in [*self._kept.items()]:
            if used + wanted > BUDGET and each.is_spare_from < time.monotonic():
                used -= max(self._kept.pop(location).stat.size, _LEAST)
        return used
