"""The FUSE boundary, for fusepy and mfusepy alike. It converts arguments and errors, no more.

Both bindings' `FUSE` classes have one method for each libfuse callback, with the same arguments.
`Handlers` overrides the few that a read-only tree needs. That keeps names as bytes, lets a read
fill libfuse's own buffer, and replaces the bindings' handling of exceptions with one guard.
"""

import ctypes
import errno
import logging
import os
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.text import printable
from tfrecordfs.index.classify.names import join
from tfrecordfs.vfs.view.access import Caller
from tfrecordfs.vfs.view.version import Node
from tfrecordfs.vfs.view.view import View

from .handles import Handles, Requester
from .inodes import RETRY_PATIENCE, Inodes
from .requirements import Binding

log = logging.getLogger(__name__)

_CALLBACKS = [
    "init",
    "getattr",
    "statfs",
    "open",
    "read",
    "release",
    "opendir",
    "readdir",
    "releasedir",
    "rename",
]
# With no path for an open file, libfuse holds no lock on its name during a slow read.
_FEATURES = ["use_ns", "flag_nullpath_ok", "flag_nopath"]
# Readers take some others, such as ERANGE, for the end of the file, or retry them for ever.
_MEANT = {errno.ENOENT, errno.EACCES, errno.EISDIR, errno.EROFS, errno.ESTALE, errno.EIO}
_CACHE_SECONDS = 60  # we tell the kernel of every change, so this is only a backstop
_READDIR_PLUS, _FILL_DIR_PLUS = 1, 2
_CAP_AUTO_INVAL_DATA, _CAP_READDIRPLUS_AUTO = 1 << 12, 1 << 14
_WRITABLE = 0x200

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Handlers:
    def __init__(self, binding: Binding, view: View, on_init: Callable[[int], None]) -> None:
        """`on_init` is given the address of libfuse's struct fuse, once the mount exists."""
        self._binding = binding
        self._view = view
        self._on_init = on_init
        self._threads_last = binding.version >= (3, 12)  # before that, libfuse ends idle ones
        self._thread = threading.local()
        self._handles = Handles(view)
        self._listings: dict[int, tuple[str, list[str]]] = {}
        self.inodes = Inodes(view, self._handles.inodes)

    @property
    def open_files(self) -> int:
        return len(self._handles.open)

    def run(self, mountpoint: str, source: str) -> None:
        """Mount, and serve until unmounted or signalled. Raises RuntimeError as the bindings do."""
        options: dict[str, object] = {
            "ro": True,
            "fsname": _as_latin1(printable(source).replace("\\", "\\\\").replace(",", "\\,")),
            "subtype": "tfrecordfs",
            "use_ino": True,
            "noforget": True,  # node numbers must last, for NFS re-export and for `Inodes`
            "attr_timeout": _CACHE_SECONDS,
            "entry_timeout": _CACHE_SECONDS,
            "allow_other": self._view.options.allow_other,
            "default_permissions": self._view.options.allow_other,
        }
        if self._binding.version[0] == 2:
            options["nonempty"] = bool(os.listdir(mountpoint))
        elif self._binding.version >= (3, 12):
            options["max_threads"] = 160  # so that reads which hang can't take them all
        operations = SimpleNamespace(**dict.fromkeys(_CALLBACKS + _FEATURES, True))
        self._binding.module.FUSE.__init__(
            self, operations, _as_latin1(mountpoint), encoding="latin-1", foreground=True, **options
        )

    def _wrapper(self, handler: Callable[..., int | None], *args: object) -> int:
        """The guard. Whatever escapes a handler, the caller gets an error and the daemon lives."""
        try:
            return handler(*args) or 0
        except BaseException as error:
            code = error.errno if isinstance(error, OSError) else None
            if code in _MEANT:
                return -code
            try:
                self._view.stats.failed()
                expected = isinstance(error, OSError | Error)
                log.error("%s failed (EIO): %s", handler.__name__, error, exc_info=not expected)
            except BaseException:
                pass
            return -errno.EIO

    def _init(self, connection: Any, config: Any = None) -> None:
        if self._binding.version[0] == 3:
            # Versions never change under an inode, and `ls -l` should need no second round.
            connection.contents.want &= ~(_CAP_AUTO_INVAL_DATA | _CAP_READDIRPLUS_AUTO)
            config.contents.use_ino = config.contents.nullpath_ok = True
        # max_background and congestion_threshold are at the same place in every fuse_conn_info.
        words = ctypes.cast(connection, ctypes.POINTER(ctypes.c_uint32))
        # They bound read-ahead in flight, and so memory. libfuse 2's requests are 8 times smaller.
        words[7] = words[8] = 96 if self._binding.version[0] == 3 else 512
        self._on_init(self._binding.module._libfuse.fuse_get_context().contents.fuse)

    def fgetattr(self, path: bytes, stat: Any, info: Any) -> None:
        if info:
            node = self._handles.open[info.contents.fh].inode
        elif self._handles.parked and self._is_retrying(_relative(path)):
            node = self.inodes.node(_relative(path), RETRY_PATIENCE)
        else:
            node = self.inodes.node(_relative(path))
        _fill(stat.contents, node)

    def statfs(self, path: bytes, result: Any) -> None:
        found = result.contents
        found.f_bsize = found.f_frsize = 4096
        found.f_namemax = 255
        entries = self._view.context.catalog.entries
        found.f_blocks = sum(entries.column("size")) // 4096 + 1
        found.f_files = len(entries)

    def open(self, path: bytes, info_pointer: Any) -> None:
        info = info_pointer.contents
        if info.flags & (os.O_ACCMODE | os.O_TRUNC):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        inode = self.inodes.node(_relative(path), patience=0)
        info.fh = self._handles.add(inode, self._requester(), self._caller())
        info.keep_cache = True
        # Under another version's inode, a file must go around that inode's size and cache.
        info.direct_io = self._handles.open[info.fh].file.node is not inode

    def read(self, path: None, buffer: Any, size: int, offset: int, info: Any) -> int:
        if self._threads_last and not self._thread.__dict__:
            # Without this extra claim, ctypes makes and destroys a thread state for every call.
            self._thread.state = ctypes.pythonapi.PyGILState_Ensure()
        file, inode = self._handles.open[info.contents.fh]
        if file.node is not inode and not info.contents.lock_owner:  # only direct reads have one
            raise RuntimeError("a file that kept changing was mapped; open it again")
        done = file.read_into(_view_of(buffer, size, _WRITABLE), offset)
        if done != max(0, min(size, file.size - offset)):
            raise RuntimeError("a short read, which the kernel would take for the end of the file")
        return done

    def release(self, path: None, info: Any) -> None:
        self._handles.remove(info.contents.fh)

    def opendir(self, path: bytes, info: Any) -> None:
        self._view.check_listing(_relative(path), self._caller())
        info.contents.fh = number = next(self._handles.numbers)
        self._listings[number] = _relative(path), []

    def _readdir(
        self, path: None, buffer: Any, add: Any, offset: int, info: Any, flags: int | None = None
    ) -> None:
        folder, names = self._listings[info.contents.fh]
        if offset == 0 or not names:
            names[:] = [".", "..", *self._view.names(folder)]
        dots = {".": folder, "..": os.path.dirname(folder)}
        extra = () if flags is None else (_FILL_DIR_PLUS if flags & _READDIR_PLUS else 0,)
        stat = self._binding.module.c_stat()
        for position in range(offset, len(names)):
            name = names[position]
            try:
                node = self.inodes.node(dots[name] if position < 2 else join(folder, name))
            except FileNotFoundError:  # removed by a reload since the folder was opened
                continue
            _fill(stat, node)
            if add(buffer, os.fsencode(name), stat, position + 1, *extra):
                break

    def releasedir(self, path: None, info: Any) -> None:
        del self._listings[info.contents.fh]

    def _rename(self, old: bytes, new: bytes, flags: int = 0) -> None:
        """Only `Inodes` gets here: the kernel refuses to rename on a read-only mount."""
        self.inodes.renaming(_relative(old), os.fsdecode(os.path.basename(new)))

    def _requester(self) -> Requester:
        return Requester(*self._binding.module.fuse_get_context())

    def _is_retrying(self, path: str) -> bool:
        requester = self._requester()
        return bool(requester.thread) and (requester, path) in self._handles.parked

    def _caller(self) -> Caller | None:
        """Whose rights to use, if not our own."""
        uid, gid, _ = self._requester()
        if not self._view.options.allow_other or os.geteuid() or not uid:
            return None
        groups = (ctypes.c_uint * 1024)()
        found = self._binding.library.fuse_getgroups(len(groups), groups)
        return Caller(uid, gid, tuple(groups[: max(0, found)]))


def create(binding: Binding, view: View, on_init: Callable[[int], None]) -> Handlers:
    """`Handlers` over the binding's own class, under the names that this binding calls."""
    suffixes = [""] if binding.name == "fusepy" else ["_fuse_2", "_fuse_3"]
    methods = {
        name + suffix: getattr(Handlers, f"_{name}")
        for name in ("init", "readdir", "rename")
        for suffix in suffixes
    }
    mounted: type[Handlers] = type("Mount", (Handlers, binding.module.FUSE), methods)
    return mounted(binding, view, on_init)


def _relative(path: bytes) -> str:
    return os.fsdecode(path[1:])


def _as_latin1(text: str) -> str:
    """fusepy can't encode a name that is not UTF-8, but Latin-1 carries any bytes."""
    return os.fsencode(text).decode("latin-1")


def _fill(stat: Any, node: Node) -> None:
    _, mtime, _, stat.st_mode, stat.st_uid, stat.st_gid, atime, ctime = node.stat
    stat.st_ino = node.inode
    stat.st_nlink = 1
    stat.st_size = node.size
    stat.st_blocks = -(-node.size // 512)
    stat.st_atimespec = divmod(atime, 1_000_000_000)
    stat.st_mtimespec = divmod(mtime, 1_000_000_000)
    stat.st_ctimespec = divmod(ctime, 1_000_000_000)
