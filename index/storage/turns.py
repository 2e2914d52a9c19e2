"""Lets processes that start the same scan together do it once. One thread each.

One has the turn and scans. The others wait, and then find its results in the index, or go on from
wherever it died. A turn only saves work, so whoever can't have one scans without it.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tfrecordfs.index.base.paths import open_private

from .rows import digest_of

PATIENCE = 15.0  # seconds in which a holder shows no sign of life, as when it is suspended
_NAME, _GLANCE = "scan.lock", 0.1
_SIGN = 8  # random bytes, which the holder keeps writing anew


class Turn:
    def __init__(self, folder: str | None, *what: object) -> None:
        """Scans wait for each other only if they agree in `what`, which picks a byte to lock."""
        self._path = folder and os.path.join(folder, _NAME)
        self._byte = int(digest_of(*what)[:7], 16)
        self._fd: int | None = None
        self._first_sign = self._last_sign()

    def take(self, meanwhile: Callable[[], object]) -> bool:
        """Returns whether another process has had a turn since this object was made."""
        if self._fd is not None or not self._path:
            return False
        has_waited = False
        with suppress(OSError):
            self._fd = fd = open_private(self._path, os.O_RDWR | os.O_CREAT)
            seen, since = b"", time.monotonic()
            while not self._try(fd) and time.monotonic() - since < PATIENCE:
                if seen != (seen := self._last_sign()):
                    since = time.monotonic()
                has_waited = True
                meanwhile()
                time.sleep(_GLANCE)
        return has_waited or self._last_sign() != self._first_sign

    def show_life(self) -> None:
        with suppress(OSError):
            if self._fd is not None:
                os.pwrite(self._fd, os.urandom(_SIGN), 0)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None

    def _last_sign(self) -> bytes:
        """To close any descriptor of the file would give up the turn."""
        with suppress(OSError):
            if self._fd is not None:
                return os.pread(self._fd, _SIGN, 0)
            return Path(self._path).read_bytes() if self._path else b""
        return b""

    def _try(self, fd: int) -> bool:
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._byte)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True
