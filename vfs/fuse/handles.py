"""The mount's open files, and the rule that each is opened under its own version's inode.

`open` may be the first to find that a source file has changed. The kernel has by then chosen the
old inode, and the new version needs a new one (see `inodes`). So the open file is *parked*, and
the caller gets ESTALE. The kernel answers that by looking the path up again and opening once more,
and the parked file is handed out then. It retries only once, so if the file has changed yet again,
it is handed out under the wrong inode and read with `direct_io`. Any thread may call.
"""

import errno
import itertools
import os
import threading
import time
from typing import NamedTuple

from tfrecordfs.vfs.view.access import Caller
from tfrecordfs.vfs.view.opener import File
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.view.view import View

_PARKED_SECONDS = 30.0


class Requester(NamedTuple):
    uid: int
    gid: int
    thread: int  # 0 for all that are in other PID namespaces


class Handle(NamedTuple):
    file: File
    # The version that the kernel's inode is bound to. That is the file's own version, unless the
    # file changed again during the kernel's one retry.
    inode: Version
    opener: int | None  # the user with whose rights the source was opened, if not with our own


class Handles:
    def __init__(self, view: View) -> None:
        self.open: dict[int, Handle] = {}
        self.parked: dict[tuple[Requester, str], tuple[float, File]] = {}
        self.numbers = itertools.count(1)
        self._view = view
        self._lock = threading.Lock()

    def add(self, inode: Version, requester: Requester, caller: Caller | None) -> int:
        """Open the path that the kernel knows as `inode`, and return the number of the handle."""
        key = requester, inode.path
        file = self._unpark(key) if self.parked else None
        retrying = file is not None
        if file is None or file.version is not inode:
            if file:
                file.close()
            file = self._view.open(inode.path, caller)
        if file.version is not inode and not retrying:
            with self._lock:
                parked = self.parked.setdefault(key, (time.monotonic() + _PARKED_SECONDS, file))
            if parked[1] is not file:
                file.close()
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        number = next(self.numbers)
        self.open[number] = Handle(file, inode, caller and caller.uid)
        return number

    def is_retrying(self, requester: Requester, path: str) -> bool:
        """Whether this very thread has just had ESTALE for the path."""
        return bool(requester.thread) and (requester, path) in self.parked

    def inodes(self) -> list[Version]:
        return [handle.inode for handle in list(self.open.values())]

    def _unpark(self, key: tuple[Requester, str]) -> File | None:
        """Take a parked file, and close those that nobody came back for."""
        with self._lock:
            now = time.monotonic()
            found = self.parked.pop(key, None)
            late = [each for each, (deadline, _) in self.parked.items() if deadline < now]
            abandoned = [self.parked.pop(each)[1] for each in late]
        for file in abandoned:
            file.close()
        return found[1] if found else None
