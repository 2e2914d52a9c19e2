"""The FUSE boundary, for fusepy and mfusepy alike. It converts arguments and errors, no more.

Both bindings' `FUSE` classes have one method for each libfuse callback, with the same arguments.
`Handlers` overrides the few that a read-only tree needs. That keeps names as bytes, lets a read
fill libfuse's own buffer, and replaces the bindings' handling of exceptions with one guard.
"""

import ctypes
import errno
import itertools
import logging
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tfrecordfs.index.errors import Error
from tfrecordfs.index.names import join
from tfrecordfs.index.text import printable

from .access import Caller
from .binding import Binding
from .inodes import Inodes
from .node import Node
from .view import File, View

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
# Readers take some others, such as ERANGE, for the end of the file, or retry them for ever.
_MEANT = {errno.ENOENT, errno.EACCES, errno.EISDIR, errno.EROFS, errno.ESTALE, errno.EIO}
_CACHE_SECONDS = 60  # we tell the kernel of every change, so this is only a backstop
_RETRY_SECONDS = 30.0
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
        self._numbers = itertools.count(1)
        self._files: dict[int, File] = {}
        self._uncached: set[int] = set()
        self._listings: dict[int, tuple[str, list[str]]] = {}
        self._told_to_retry: dict[int, float] = {}  # by the caller's thread
        self.inodes = Inodes(view, lambda: [file.node for file in list(self._files.values())])

    @property
    def open_files(self) -> int:
        return len(self._files)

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
            options["max_threads"] = 512  # so that reads which hang can't take them all
        operations = SimpleNamespace(use_ns=True, **dict.fromkeys(_CALLBACKS, True))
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
            config.contents.use_ino = True
        # These two are at the same place in every layout of fuse_conn_info since 2.9.
        words = ctypes.cast(connection, ctypes.POINTER(ctypes.c_uint32))
        words[7], words[8] = 256, 192  # max_background and congestion_threshold
        self._on_init(self._binding.module._libfuse.fuse_get_context().contents.fuse)

    def fgetattr(self, path: bytes, stat: Any, info: Any) -> None:
        file = self._files.get(info.contents.fh) if info else None
        cached = file is not None and info.contents.fh not in self._uncached
        node = file.node if file and cached else self.inodes.node(_relative(path))
        _fill(stat.contents, node)

    def statfs(self, path: bytes, result: Any) -> None:
        found = result.contents
        found.f_bsize = found.f_frsize = 4096
        found.f_namemax = 255
        entries = self._view.context.entries
        found.f_blocks = sum(entry.size for entry in entries.values()) // 4096 + 1
        found.f_files = len(entries)

    def open(self, path: bytes, info_pointer: Any) -> None:
        info = info_pointer.contents
        if info.flags & (os.O_ACCMODE | os.O_TRUNC):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        thread = self._binding.module.fuse_get_context()[2]
        retrying = time.monotonic() < self._told_to_retry.get(thread, 0.0)
        bound = self.inodes.node(_relative(path), wait=False)
        file = self._view.open(bound.path, self._caller(), may_grow=retrying)
        if file.node is not bound and not retrying:
            # This inode is being retired. ESTALE has the kernel look the path up again, once.
            file.close()
            now = time.monotonic()
            pending = {t: end for t, end in self._told_to_retry.copy().items() if end > now}
            self._told_to_retry = {**pending, thread: now + _RETRY_SECONDS}
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        if thread:  # callers in other PID namespaces are all 0
            self._told_to_retry.pop(thread, None)
        info.fh = next(self._numbers)
        info.keep_cache = True
        if file.node is not bound:  # it changed yet again: go around this inode's size and cache
            info.direct_io = True
            self._uncached.add(info.fh)
        self._files[info.fh] = file

    def read(self, path: bytes, buffer: Any, size: int, offset: int, info: Any) -> int:
        handle = info.contents.fh
        if handle in self._uncached and not info.contents.lock_owner:
            raise RuntimeError("a file that kept changing was mapped; open it again")
        file = self._files[handle]
        done = file.read_into(_view_of(buffer, size, _WRITABLE), offset)
        if done != max(0, min(size, file.size - offset)):
            raise RuntimeError("a short read, which the kernel would take for the end of the file")
        return done

    def release(self, path: bytes, info: Any) -> None:
        self._uncached.discard(info.contents.fh)
        self._files.pop(info.contents.fh).close()

    def opendir(self, path: bytes, info: Any) -> None:
        folder = _relative(path)
        names = self._view.names(folder, self._caller())
        info.contents.fh = number = next(self._numbers)
        self._listings[number] = folder, [".", "..", *names]

    def _readdir(
        self, path: bytes, buffer: Any, add: Any, offset: int, info: Any, flags: int | None = None
    ) -> None:
        folder, names = self._listings[info.contents.fh]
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

    def releasedir(self, path: bytes, info: Any) -> None:
        del self._listings[info.contents.fh]

    def _rename(self, old: bytes, new: bytes, flags: int = 0) -> None:
        """Only `Inodes` gets here: the kernel refuses to rename on a read-only mount."""
        self.inodes.renaming(_relative(old), os.fsdecode(os.path.basename(new)))

    def _caller(self) -> Caller | None:
        """Whose rights to use, if not our own."""
        uid, gid, _ = self._binding.module.fuse_get_context()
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
