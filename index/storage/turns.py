"""Lets all who start the same scan together do it once. One thread each.

One has the turn and scans. The others wait, and then find its results in the index, or go on from
wherever it died. A turn only saves work, so whoever can't have one scans without it.
"""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from tfrecordfs.index.base.paths import open_private

from .rows import digest_of

PATIENCE = 15.0  # seconds in which a holder shows no sign of life, as when it is suspended
_NAME, _GLANCE = "scan.lock", 0.02
# A sign is random bytes, which the holder keeps writing anew. The file has one for scans of the
# whole source, and then some that single files share.
_SIGN, _SIGNS_OF_FILES = 8, 511
_GET_LOCK, _SET_LOCK = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, which conda's builds of Python lack
_LOCK = struct.Struct("hhqqi4x")
_OF_PRESENCE = 1 << 28  # the byte after those of all turns
_LEFT = b"left"  # how a sign starts whose holder has found the scan too slow to wait for


class Turn:
    def __init__(self, folder: str | None, *what: object, is_for_a_file: bool = False) -> None:
        """Scans wait for each other only if they agree in `what`, which picks a byte to lock."""
        self._path = folder and os.path.join(folder, _NAME)
        self._byte = int(digest_of(*map(ascii, what))[:7], 16)
        self._place = _SIGN * (1 + self._byte % _SIGNS_OF_FILES) if is_for_a_file else 0
        self._fd: int | None = None
        self._first_sign = self._last_sign()
        self.was_left_the_rest = False  # by one who had the turn since this object was made

    def take(self, meanwhile: Callable[[], object]) -> bool:
        """Returns whether another has had a turn since this object was made."""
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
        is_new = (sign := self._last_sign()) != self._first_sign
        self.was_left_the_rest = is_new and sign.startswith(_LEFT)
        return has_waited or is_new

    def show_life(self, start: bytes = b"") -> None:
        with suppress(OSError):
            if self._fd is not None:
                os.pwrite(self._fd, start + os.urandom(_SIGN - len(start)), self._place)

    def leave_the_rest(self) -> None:
        """Tell those who are waiting that they need not try to finish the scan either."""
        self.show_life(_LEFT)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None

    def _last_sign(self) -> bytes:
        with suppress(OSError), open(self._path or "", "rb", buffering=0) as file:
            return os.pread(file.fileno(), _SIGN, self._place)
        return b""

    def _try(self, fd: int) -> bool:
        try:
            _lock(fd, _SET_LOCK, fcntl.F_WRLCK, self._byte)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True


class Presence:
    """Shows other ranks, until this process ends, that it is reading the source too."""

    def __init__(self, folder: str | None) -> None:
        self._fd = -1
        with suppress(OSError):
            if folder:
                self._fd = open_private(os.path.join(folder, _NAME), os.O_RDWR | os.O_CREAT)
                _lock(self._fd, _SET_LOCK, fcntl.F_RDLCK, _OF_PRESENCE)

    def is_alone(self) -> bool:
        with suppress(OSError):
            return _lock(self._fd, _GET_LOCK, fcntl.F_WRLCK, _OF_PRESENCE) == fcntl.F_UNLCK
        return True


def _lock(fd: int, command: int, kind: int, byte: int) -> int:
    """These locks belong to a descriptor, so they hold between threads too."""
    answer = fcntl.fcntl(fd, command, _LOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    return int(_LOCK.unpack(answer)[0])
