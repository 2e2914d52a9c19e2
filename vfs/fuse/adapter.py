"""The view as filesystem operations, in plain Python. `libfuse` calls these from any thread."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from tfrecordfs.index.base.paths import join
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.errands import Abandoned
from tfrecordfs.vfs.preload.leases import MountLeases
from tfrecordfs.vfs.preload.protocol import GET_TICKET
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.view.access import Caller
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.view.view import ANSWERS, View
from tfrecordfs.vfs.writes.overlay import Entry

from .handles import Handles, Requester
from .inodes import RETRY_PATIENCE, Inodes

Groups = Callable[[], tuple[int, ...]]  # a requester's groups, which are slow to look up
Attributes = Version | os.stat_result  # of a file of the view, or of one of the job's own


class Filesystem:
    def __init__(self, view: View) -> None:
        self._view = view
        self._listings: dict[int, tuple[str, list[str]]] = {}  # open folders, and their names
        # How many requests for read-ahead may be unanswered. A long queue keeps hung reads from
        # holding up the rest, but each takes up to 2 MiB, and inflating needs that memory.
        self.queue = 96 if view.options.encoding == "keep" else 32
        self.has_logs = bool(view.contents.roles.logs)
        self.handles = Handles(view)
        self._leases = MountLeases(view)
        self.inodes = Inodes(view, self.handles.inodes)

    def errno_for(self, operation: str, error: BaseException) -> int:
        """Whatever escapes an operation, the caller gets an error and the daemon lives."""
        if isinstance(error, Abandoned):
            return errno.EINTR
        if isinstance(error, OSError) and error.errno in ANSWERS:
            return error.errno or errno.EIO
        with suppress(BaseException):
            self._view.failures.report(operation, "", error)
        return errno.EIO

    def stat(self, path: str, requester: Callable[[], Requester]) -> Attributes:
        if self.handles.retries and self.handles.is_retrying(requester(), path):
            return self.inodes.version(path, RETRY_PATIENCE)
        return self._as_it_is_now(self.inodes.version(path))

    def fstat(self, handle: int) -> Attributes:
        return self._as_it_is_now(self.handles.open[handle].inode)

    def _as_it_is_now(self, version: Version) -> Version:
        """Only a log changes under its inode: it has grown by as much as its source has."""
        if version.path in self._view.contents.roles.logs:
            with suppress(OSError):
                now = errands.call(lambda: os.stat(self._view.tree.locate(version.path)))
                return version.grown_to(Stat.of(now))
        return version

    def access(self, path: str, mask: int, requester: Callable[[], Requester]) -> None:
        """The kernel itself refuses W_OK in a read-only mount."""
        found = self.stat(path, requester) if mask & os.X_OK else None
        if isinstance(found, Version) and not found.is_folder and not found.stat.mode & 0o111:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def usage(self) -> tuple[int, int, int]:
        """Bytes, files, and the bytes that are free for the job's own files."""
        rows = self._view.contents.catalog.rows
        return sum(row.size for row in rows.values()), len(rows), self.free_bytes()

    def free_bytes(self) -> int:
        return 0

    def retiring(self, path: str, secret: str) -> None:
        """libfuse is about to give an inode of the view its secret name."""
        self.inodes.renaming(path, secret)

    def open(self, path: str, flags: int, requester: Requester, groups: Groups) -> tuple[int, bool]:
        """Returns a handle, and whether its reads must go around the inode's size and cache."""
        self._view.stats.opened(self._view.contents.catalog.rows.get(path))
        if flags & (os.O_ACCMODE | os.O_TRUNC):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        inode = self.inodes.version(path, patience=0)
        handle = self.handles.add(inode, requester, self._caller(requester, groups))
        file = self.handles.open[handle].file
        return handle, file.grows or file.version is not inode

    def release(self, handle: int) -> None:
        self._leases.close(self.handles.open.pop(handle).file)

    def ticket(self, handle: int, request: int) -> bytes | None:
        """The answer to a preloaded reader's ioctl, if there is one for this open file."""
        found = self.handles.open.get(handle) if request == GET_TICKET else None
        if found and found.file.inside and not found.file.grows:
            return self._leases.ticket(found.file, found.opener)
        return None

    def read(self, handle: int, buffer: memoryview, offset: int, is_direct: object) -> int:
        file, inode, _ = self.handles.open[handle]
        if file.inside and file.version is inode:
            file.inside.loader.is_cached_above()
        wanted = max(0, min(len(buffer), file.size - offset))
        if file.version is not inode and not is_direct:  # it would fill another version's cache
            cause = "a file that kept changing was mapped; open it again"
        elif (done := file.read_into(buffer, offset)) == wanted or file.grows:
            return done
        else:
            cause = "a short read, which the kernel would take for the end of the file"
        raise self._view.failures.report("read", inode.path, Unservable(cause))

    def opendir(self, path: str, requester: Requester, groups: Groups) -> int:
        self._view.check_listing(path, self._caller(requester, groups))
        self._listings[handle := next(self.handles.numbers)] = path, []
        return handle

    def readdir(self, handle: int, offset: int) -> Iterator[tuple[str, Attributes | Entry, int]]:
        """Each name from `offset` on, with its attributes and the offset of the next."""
        folder, names = self._listings[handle]
        if offset == 0 or not names:
            names[:] = [".", "..", *self._view.contents.names(folder)]
        for position in range(offset, len(names)):
            name = names[position]
            path = (
                (folder, os.path.dirname(folder))[position] if position < 2 else join(folder, name)
            )
            try:
                found = self.inodes.version(path)
            except OSError as error:
                if error.errno == errno.ENOENT:  # it has been removed since it was listed
                    continue
                raise
            yield name, found, position + 1

    def releasedir(self, handle: int) -> None:
        del self._listings[handle]

    def _caller(self, requester: Requester, groups: Groups) -> Caller | None:
        """Whose rights to use, if not our own."""
        if not self._view.options.allow_other or os.geteuid() or not requester.uid:
            return None
        return Caller(requester.uid, requester.gid, groups())
