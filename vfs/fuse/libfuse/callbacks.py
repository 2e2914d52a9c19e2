"""What libfuse calls in any mount. Each callback converts its C arguments for `Filesystem`."""

import ctypes
import errno
import os
import threading
from collections.abc import Callable
from ctypes import c_int, c_uint32, c_void_p
from typing import Any

from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.index.base.process import is_dying
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.fuse.adapter import Attributes, Filesystem
from tfrecordfs.vfs.fuse.handles import Requester
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.writes.overlay import Entry

from .loading import Binding
from .session import Session

# Constants from the headers of libfuse and Python.
_READDIR_PLUS, _FILL_DIR_PLUS = 1, 2
_CAP_AUTO_INVAL_DATA, _CAP_READDIRPLUS_AUTO = 1 << 12, 1 << 14
WANT, _MAX_BACKGROUND, _CONGESTION_THRESHOLD = 6, 7, 8  # words of every struct fuse_conn_info
_WRITABLE = 0x200

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Callbacks:
    """What libfuse calls. Each public method has the name of its field in libfuse's table.

    The bindings' own callbacks would decode names, copy every read once more, and turn some
    exceptions into an end of file. An argument with a default is one that libfuse 2 leaves out.
    """

    def __init__(
        self, binding: Binding, filesystem: Filesystem, on_mounted: Callable[[], Mounted]
    ) -> None:
        self._binding = binding
        self._filesystem = filesystem
        self._on_mounted = on_mounted
        self._threads_last = binding.version >= (3, 12)  # before that, libfuse ends idle ones
        self._thread = threading.local()
        self.failure: BaseException | None = None

    def __call__(self, name: str, *args: object) -> int:
        """Answer one request. A failure becomes an error number."""
        try:
            if self._threads_last and not self._thread.__dict__:
                # Without this extra claim, ctypes would make a new thread state for every call.
                self._thread.state = ctypes.pythonapi.PyGILState_Ensure()
            errands.answer_while(self._is_wanted)
            return getattr(self, name)(*args) or 0
        except BaseException as error:
            return -self._filesystem.errno_for(name, error)

    def init(self, connection: Any, config: Any = None) -> None:
        """The kernel's first request. If it fails, the mount ends, or it would never be ready."""
        library = self._binding.library
        library.fuse_get_context.restype = ctypes.POINTER(c_void_p)  # its first field is the fuse
        fuse = c_void_p(library.fuse_get_context()[0])
        try:
            session = Session(self._binding, fuse)
            self._session = session.pointer
            words = ctypes.cast(connection, ctypes.POINTER(c_uint32))
            self._start(session, words, config and config.contents)
            session.mount = self._on_mounted()  # last, because it tells the user that all is well
        except BaseException as error:
            self.failure = error
            library.fuse_exit(fuse)

    def _start(self, session: Session, connection: Any, config: Any) -> None:
        """Only libfuse 3 has a `config`."""
        if config:
            # Versions never change under an inode, and `ls -l` should need no second round.
            connection[WANT] &= ~(_CAP_AUTO_INVAL_DATA | _CAP_READDIRPLUS_AUTO)
            config.use_ino = config.nullpath_ok = True
        # These bound the read-ahead in flight, and so our memory. libfuse 2's requests are smaller.
        queue = self._filesystem.queue * (1 if config else 5)
        connection[_MAX_BACKGROUND] = connection[_CONGESTION_THRESHOLD] = queue
        self._filesystem.inodes.start(session)

    def getattr(self, path: bytes, stat: Any, info: Any = None) -> None:
        if info:
            fill(stat.contents, self._filesystem.fstat(info.contents.fh))
        else:
            fill(stat.contents, self._filesystem.stat(relative(path), self._requester))

    fgetattr = getattr

    def access(self, path: bytes, mask: int) -> None:
        self._filesystem.access(relative(path), mask, self._requester)

    def statfs(self, path: bytes, result: Any) -> None:
        found, (size, files, free) = result.contents, self._filesystem.usage()
        found.f_bsize = found.f_frsize = 4096
        found.f_bfree = found.f_bavail = free // 4096
        found.f_blocks, found.f_files, found.f_namemax = (size + free) // 4096 + 1, files, 255

    def open(self, path: bytes, info_pointer: Any) -> None:
        info = info_pointer.contents
        opened = self._filesystem.open(relative(path), info.flags, self._requester(), self._groups)
        info.fh, info.direct_io = opened
        info.keep_cache = info.fh in self._filesystem.handles.open

    def read(self, path: None, buffer: Any, size: int, offset: int, info_pointer: Any) -> int:
        info = info_pointer.contents
        # The kernel names a lock owner only in reads that go around its cache.
        return self._filesystem.read(
            info.fh, _view_of(buffer, size, _WRITABLE), offset, info.lock_owner
        )

    def ioctl(self, path: None, number: int, _: Any, info: Any, flags: int, data: int) -> int:
        if not (ticket := self._filesystem.ticket(info.contents.fh, c_uint32(number).value)):
            return -errno.ENOTTY
        ctypes.memmove(data, ticket, len(ticket))
        return 0

    def release(self, path: None, info: Any) -> None:
        self._filesystem.release(info.contents.fh)

    def opendir(self, path: bytes, info: Any) -> None:
        info.contents.fh = self._filesystem.opendir(relative(path), self._requester(), self._groups)

    def readdir(
        self, path: None, buffer: Any, add: Any, offset: int, info: Any, flags: int | None = None
    ) -> None:
        extra = () if flags is None else (_FILL_DIR_PLUS if flags & _READDIR_PLUS else 0,)
        stat = self._binding.module.c_stat()
        for name, found, following in self._filesystem.readdir(info.contents.fh, offset):
            fill(stat, found)
            if add(buffer, os.fsencode(name), stat, following, *extra):  # the buffer is full
                break

    def releasedir(self, path: None, info: Any) -> None:
        self._filesystem.releasedir(info.contents.fh)

    def rename(self, old: bytes, new: bytes, flags: int = 0) -> None:
        self._filesystem.retiring(relative(old), os.fsdecode(os.path.basename(new)))

    def _is_wanted(self) -> bool:
        """Whether anyone still waits for the answer to this thread's request.

        The kernel *interrupts* a request for any signal, but a reader that goes on living would
        take our EINTR for a failure. So that counts only where the reader can't be seen.
        """
        library = self._binding.library
        if library.fuse_session_exited(self._session):
            return False
        dying = is_dying(self._requester().thread)
        return not (library.fuse_interrupted() if dying is None else dying)

    def _requester(self) -> Requester:
        return Requester(*self._binding.module.fuse_get_context())

    def _groups(self) -> tuple[int, ...]:
        groups = (ctypes.c_uint * 1024)()
        return tuple(groups[: max(0, self._binding.library.fuse_getgroups(len(groups), groups))])


def relative(path: bytes) -> str:
    return os.fsdecode(path[1:])


def fill(stat: Any, found: Attributes | Entry) -> None:
    if isinstance(found, Entry):
        stat.st_ino, stat.st_mode = found
        return
    if isinstance(found, Version):
        known, stat.st_size, stat.st_nlink = found.stat, found.size, 1
        stat.st_blocks = -(-found.size // 512)
    else:
        known, stat.st_size, stat.st_nlink = Stat.of(found), found.st_size, found.st_nlink
        stat.st_blocks, stat.st_rdev = found.st_blocks, found.st_rdev
    _, mtime, _, stat.st_mode, stat.st_uid, stat.st_gid, atime, ctime = known
    stat.st_ino = found.st_ino
    stat.st_atimespec = divmod(atime, 1_000_000_000)
    stat.st_mtimespec = divmod(mtime, 1_000_000_000)
    stat.st_ctimespec = divmod(ctime, 1_000_000_000)
