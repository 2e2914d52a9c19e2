"""The mount's open files, and the rule that each is opened under its own version's inode.

`open` may be the first to find that a source file has changed. The kernel has by then chosen the
old inode, and the new version needs a new one (see `inodes`). So the caller gets ESTALE, which the
kernel answers by looking the path up again and opening once more. It retries only once, so if the
file has changed yet again, it is handed out under the wrong inode and read with `direct_io`.
Any thread may call.
"""

import errno
import itertools
import os
import time
from typing import NamedTuple

from tfrecordfs.vfs.view.access import Caller
from tfrecordfs.vfs.view.opener import File
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.view.view import View

_RETRY_SECONDS = 30.0  # after which a caller that has not come back is forgotten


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
        self.retries: dict[tuple[Requester, str], float] = {}  # who has had ESTALE, and when
        self.numbers = itertools.count(1)
        self._view = view

    def add(self, inode: Version, requester: Requester, caller: Caller | None) -> int:
        """Open the path that the kernel knows as `inode`, and return the number of the handle."""
        is_retry = self._expects(requester, inode.path)
        self.retries.pop((requester, inode.path), None)
        file = self._view.open(inode.path, caller)
        if file.version is not inode and not is_retry:
            file.close()
            self.retries[requester, inode.path] = time.monotonic()
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        number = next(self.numbers)
        self.open[number] = Handle(file, inode, caller and caller.uid)
        return number

    def is_retrying(self, requester: Requester, path: str) -> bool:
        """Whether this very thread has just had ESTALE for the path."""
        return bool(requester.thread) and self._expects(requester, path)

    def inodes(self) -> list[Version]:
        return [handle.inode for handle in list(self.open.values())]

    def _expects(self, requester: Requester, path: str) -> bool:
        for key, since in list(self.retries.items()):
            if time.monotonic() - since > _RETRY_SECONDS:
                self.retries.pop(key, None)
        return (requester, path) in self.retries
