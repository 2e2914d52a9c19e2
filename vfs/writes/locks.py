"""Takes the job's locks on the real files, so that they hold against every other process.

A `flock` belongs to an open file, so it goes on that file's real descriptor. A record lock belongs
to an *owner*: a process, or for the OFD kind an open file. The daemon is a single process, so each
owner gets a descriptor of its own for the file, which takes OFD locks. Those conflict with both
kinds. A thread that blocks in the kernel can't be called back, so waiting means trying again.
Any thread may call.
"""

import errno
import fcntl
import os
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import NamedTuple

from tfrecordfs.vfs import errands

from .answers import Answer, errand
from .files import OwnFile
from .storage import Descriptor

FLOCK = struct.Struct("hhqqi4x")  # struct flock: the type, whence, start, length and process id
_OFD_GETLK, _OFD_SETLK = 36, 37
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02  # seconds; with very many waiters it is longer
# The kernel tells us that a file is closed only after `close` has returned. So a `flock` may last a
# moment longer than its holder thinks, and even a call that must not block waits this long.
_FOR_A_CLOSE = 0.05


class _Holder(NamedTuple):
    descriptor: Descriptor
    file: OwnFile  # through which the owner last took a lock


class Locks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[int, dict[tuple[int, int], _Holder]] = {}  # by owner and real inode

    def whole_file(self, file: OwnFile, operation: int, is_interrupted: Callable[[], bool]) -> None:
        patience = _FOR_A_CLOSE if operation & fcntl.LOCK_NB else inf
        attempt = errand(lambda: fcntl.flock(file.real.fd, operation | fcntl.LOCK_NB))
        _persist(attempt, patience, is_interrupted)

    def has_any(self, owner: int) -> bool:
        return owner in self._holders

    def set(
        self,
        file: OwnFile,
        owner: int,
        lock: bytes,
        waits: bool,
        is_interrupted: Callable[[], bool],
    ) -> None:
        _persist(lambda: self._try(file, owner, lock), inf if waits else 0, is_interrupted)

    @errand
    def test(self, file: OwnFile, owner: int, lock: bytes) -> bytes:
        holder = self._holders.get(owner, {}).get(_identity(file))
        descriptor = holder.descriptor if holder else file.real
        return fcntl.fcntl(descriptor.fd, _OFD_GETLK, _without_process(lock))

    def closed(self, file: OwnFile) -> None:
        """A process's locks have ended with its `close`, so any that are left are the file's."""
        for owner, holders in [*self._holders.items()]:
            for identity in [key for key, each in [*holders.items()] if each.file is file]:
                with self._lock:
                    self._drop(owner, identity)

    @errand
    def _try(self, file: OwnFile, owner: int, lock: bytes) -> None:
        identity, (kind, _, start, length, _) = _identity(file), FLOCK.unpack(lock)
        with self._lock:
            holder = self._holders.get(owner, {}).get(identity)
            if holder or kind != fcntl.F_UNLCK:
                holder = _Holder(holder.descriptor if holder else _reopened(file), file)
                fcntl.fcntl(holder.descriptor.fd, _OFD_SETLK, _without_process(lock))
                self._holders.setdefault(owner, {})[identity] = holder
            if kind == fcntl.F_UNLCK and not start and not length:
                self._drop(owner, identity)

    def _drop(self, owner: int, identity: tuple[int, int]) -> None:
        self._holders.get(owner, {}).pop(identity, None)
        if not self._holders.get(owner):
            self._holders.pop(owner, None)


def _persist(
    attempt: Callable[[], None], patience: float, is_interrupted: Callable[[], bool]
) -> None:
    deadline, pause = time.monotonic() + patience, _FIRST_PAUSE
    while True:
        try:
            return attempt()
        except Answer as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES) or time.monotonic() >= deadline:
                raise
        if is_interrupted():  # the kernel starts the call again, if the signal's handler says so
            raise Answer(errno.EINTR, "a signal came")
        errands.pause(pause)
        pause = min(2 * pause, max(_LONGEST_PAUSE, threading.active_count() * _FIRST_PAUSE))


def _identity(file: OwnFile) -> tuple[int, int]:
    return (found := os.fstat(file.real.fd)).st_dev, found.st_ino


def _without_process(lock: bytes) -> bytes:
    return FLOCK.pack(*FLOCK.unpack(lock)[:-1], 0)


def _reopened(file: OwnFile) -> Descriptor:
    """An owner may go on to take either type of lock, through another descriptor of the file."""
    if file.pin:  # a file of the view is never opened for writing
        with suppress(OSError):
            return Descriptor(file.real.path, os.O_RDWR)
    try:
        return Descriptor(file.real.path, fcntl.fcntl(file.real.fd, fcntl.F_GETFL) & os.O_ACCMODE)
    except PermissionError:  # its mode was changed after it was opened
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK)) from None
