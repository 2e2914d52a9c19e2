"""The view with the job's own files laid over it, as filesystem operations. Any thread may call.

The job's files get no cache, no locks and no identity of our own. They are opened with `direct_io`,
their locks are taken on the real files, and each of their inodes stands for one real file.

A *node* is libfuse's path for an inode. It is the path in the mount, unless the inode is retired.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.vfs.preload.protocol import GET_REAL_FILE
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.view.view import View
from tfrecordfs.vfs.writes.answers import Answer
from tfrecordfs.vfs.writes.apart import Apart
from tfrecordfs.vfs.writes.files import OwnFile
from tfrecordfs.vfs.writes.in_source import InSource
from tfrecordfs.vfs.writes.links import without_aliases
from tfrecordfs.vfs.writes.locks import Locks
from tfrecordfs.vfs.writes.operations import CHANGING, OwnFiles
from tfrecordfs.vfs.writes.overlay import Entries, Entry
from tfrecordfs.vfs.writes.pins import Pin
from tfrecordfs.vfs.writes.storage import Place

from .adapter import Attributes, Filesystem, Groups
from .handles import Requester

_DOTS: Entries = dict.fromkeys((".", ".."), Entry(1, stat.S_IFDIR))


class WritableFilesystem(Filesystem):
    def __init__(self, view: View, folder: str, is_in_place: bool) -> None:
        super().__init__(view)
        self._is_source = folder == view.tree.source
        self._overlay = InSource(view, is_in_place) if self._is_source else Apart(view, [folder])
        self.own = OwnFiles(self._overlay, view.stats)
        self.locks = Locks()
        self.device = os.stat(view.tree.reach(folder)).st_dev
        # These three are by handle.
        self.files: dict[int, OwnFile] = {}  # the job's open files and folders
        self._behind: dict[int, OwnFile] = {}  # the real files of the view's, once they are needed
        self._folders: dict[int, tuple[str, list[tuple[str, Entry | None]]]] = {}
        self._changeable: set[str] = set()  # the names of the view's files that are not fixed
        # By thread: the node that we have told it to open again, and then the pin of that file.
        self._reopening: dict[int, tuple[str, Pin | None]] = {}

    def errno_for(self, operation: str, error: BaseException) -> int:
        if isinstance(error, Answer):
            return error.errno or errno.EIO
        return super().errno_for(operation, error)

    # Which inode a name has. `libfuse.names` asks these, with no other request on that name.

    def may_be_outdated(self, name: str) -> bool:
        return name in self._changeable or self.own.pins.has_any_named(name)

    def is_outdated(self, node: str) -> bool:
        """Whether an inode stands for another file than the one that has its name now."""
        path = self.own.pins.spot(node).path
        if self.own.pins.at(node):
            is_shard = self._overlay.is_fixed(path) and not self._view_has_folder(path)
            return is_shard or self.own.has_lost_its_name(node)  # a reload may have made it one
        try:
            return bool(self._served_file(node) and self.own.stat(node))
        except Answer as error:
            return error.errno == errno.ENOENT

    def retire(self, node: str, secret: str) -> None:
        """libfuse gives the inode the secret name, unless this raises."""
        spot = self.own.pins.spot(node)
        if not spot.is_pinned and self._overlay.is_fixed(spot.path):
            raise Answer(errno.EBUSY, "it keeps its name")
        if version := self._served_file(node):
            self.inodes.hand_over(version.path, secret)
        else:
            self.own.pins.retire(node, secret)

    def reinstate(self, secret: str, node: str) -> None:
        """libfuse gives the inode its name back, unless this raises."""
        if not self.own.pins.is_retired(secret):
            raise Answer(errno.EBUSY, "the next lookup makes a new one")
        self.own.pins.move(secret, node)

    def retiring(self, node: str, secret: str) -> None:
        super().retiring(without_aliases(node), secret)

    # Attributes

    def stat(
        self, node: str, requester: Callable[[], Requester], is_lookup: bool = False
    ) -> Attributes:
        if self._is_retired_version(node):
            return super().stat(node, requester)
        if not self._served_file(node) and (found := self.own.stat(node)):
            if is_lookup and self._reopening and stat.S_ISREG(found.st_mode):
                self._hold_for_reopening(node, requester().thread)
            return found
        path = self.own.pins.spot(node).path
        version = super().stat(viewed := self._viewed(node), requester)
        if not self._overlay.is_fixed(path):
            self._changeable.add(split(path)[1])
        elif self._view_has_folder(path):
            if viewed != path:
                self.inodes.other_paths[viewed] = path
            # Its times show the job's changes. But the way to a shard must not need the storage.
            with suppress(Answer):
                if self._is_source and not is_lookup:
                    if stat.S_ISDIR((found := self.own.stat_of_folder(path)).st_mode):
                        return found
        return version

    def fstat(self, handle: int) -> Attributes:
        file = self.files.get(handle)
        return file.stat() if file else super().fstat(handle)

    def access(self, node: str, mask: int, requester: Callable[[], Requester]) -> None:
        path = self.own.pins.spot(node).path
        if not (self._is_retired_version(node) or self._served_file(node)):
            if found := self.own.stat(node):
                self.own.access(node, mask)
                if mask == os.X_OK and stat.S_ISDIR(found.st_mode):  # as for `chdir`
                    self.own.enter(node)
                return
        if mask & os.W_OK and self._overlay.is_fixed(path):
            if not self._view_has_folder(path):
                raise Answer(errno.EROFS, "it belongs to the dataset")
            self.own.access(node if self._is_source else "", os.W_OK)
        super().access(node, mask, requester)

    def set_attribute(self, node: str, change: Callable[[Place], None]) -> None:
        if self._is_retired_version(node):
            raise _again()
        self.own.set_attribute(node, change)

    def free_bytes(self) -> int:
        with suppress(Answer):  # an error would make the mount look dead
            return (space := self.own.space()).f_bavail * space.f_frsize
        return 0

    # Open files

    def open(self, node: str, flags: int, requester: Requester, groups: Groups) -> tuple[int, bool]:
        is_retired, spot = self._is_retired_version(node), self.own.pins.spot(node)
        is_fixed = not spot.is_pinned and self._overlay.is_fixed(spot.path)
        if not (is_retired or is_fixed or self._served_file(node)):
            return self._open_own(node, flags, requester.thread), True
        if flags & CHANGING:
            if not is_retired:
                self.own.take_over(node, flags)
            raise _again()  # under an inode of its own, since this one may have readers
        return super().open(node if is_retired else self._viewed(node), flags, requester, groups)

    def _open_own(self, node: str, flags: int, thread: int) -> int:
        """If the file has gone since its lookup, the kernel must learn that, to create it."""
        try:
            handle = self._add(self.own.open(node, flags), self._viewed(node))
        except Answer as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            self._reopening[thread] = self.own.pins.spot(node).path, None
            raise _again() from None
        self._reopening.pop(thread, None)
        return handle

    def _hold_for_reopening(self, node: str, thread: int) -> None:
        """The kernel tries only twice, so the file that its second lookup finds must not escape."""
        path = self.own.pins.spot(node).path
        if thread in self._reopening and self._reopening[thread][0] == path:
            self._reopening[thread] = path, self.own.hold(node)

    def create(self, node: str, flags: int, mode: int, requester: Requester) -> int:
        self._reopening.pop(requester.thread, None)
        return self._add(self.own.open(node, flags | os.O_CREAT, mode), "")

    def _add(self, file: OwnFile, viewed: str) -> int:
        row = self._view.contents.catalog.rows.get(viewed)
        self._view.stats.opened(None if row and row.is_shard else row)
        self.files[handle := next(self.handles.numbers)] = file
        return handle

    def read(self, handle: int, buffer: memoryview, offset: int, is_direct: object) -> int:
        if not (file := self.files.get(handle)):
            return super().read(handle, buffer, offset, is_direct)
        data = file.read(len(buffer), offset)
        buffer[: len(data)] = data
        return len(data)

    def real_file(self, handle: int) -> OwnFile:
        """For any open file or folder."""
        if file := self.files.get(handle) or self._behind.get(handle):
            return file
        folder = self._folders.get(handle)
        path = folder[0] if folder else self.handles.open[handle].inode.path
        return self._behind.setdefault(handle, self.own.open_behind(path, bool(folder)))

    def ticket(self, handle: int, request: int) -> bytes | None:
        if request == GET_REAL_FILE and handle not in self.handles.open:
            return self._leases.server.offer(handle, self.real_file(handle).real)
        return super().ticket(handle, request)

    def release(self, handle: int) -> None:
        self._close_real_file(handle)
        if handle in self.handles.open:
            super().release(handle)

    def _close_real_file(self, handle: int) -> None:
        if file := self.files.pop(handle, None) or self._behind.pop(handle, None):
            self.locks.closed(file)

    # Open folders

    def opendir(self, node: str, requester: Requester, groups: Groups) -> int:
        handle = next(self.handles.numbers)
        if self.own.stat(node):
            self.files[handle] = self.own.open(node, os.O_RDONLY | os.O_DIRECTORY)
        self._folders[handle] = self.own.pins.spot(node).path, []
        return handle

    def readdir(self, handle: int, offset: int) -> Iterator[tuple[str, Attributes | Entry, int]]:
        folder, entries = self._folders[handle]
        if offset == 0 or not entries:
            found = self.own.entries(folder, self.files.get(handle))
            entries[:] = [*_DOTS.items(), *sorted(found.items())]
        for position in range(offset, len(entries)):
            name, entry = entries[position]
            with suppress(FileNotFoundError):  # a reload has removed it since it was listed
                yield (
                    name,
                    entry or self._view.lookup(self._viewed(join(folder, name))),
                    position + 1,
                )

    def releasedir(self, handle: int) -> None:
        self._close_real_file(handle)
        del self._folders[handle]

    def _viewed(self, node: str) -> str:
        """Its path in the view, or "" if it has none."""
        return self._overlay.in_view(self.own.pins.spot(node).path) or ""

    def _served_file(self, node: str) -> Version | None:
        """The version of the view's that the inode stands for, if it is a file's."""
        spot = self.own.pins.spot(node)
        version = None if spot.is_pinned else self.inodes.bound(self._overlay.in_view(spot.path))
        return version if version and not version.is_folder else None

    def _is_retired_version(self, node: str) -> bool:
        name = node if not self.own.pins.is_retired(node) else node.partition("/")[2]
        return self.inodes.is_retired(name)

    def _view_has_folder(self, path: str) -> bool:
        return self._overlay.in_view(path) in self._view.contents.catalog.listing.folders


def _again() -> Answer:
    """The kernel answers ESTALE by looking the path up again, and repeating the call once."""
    return Answer(errno.ESTALE, "the name has another inode now")
