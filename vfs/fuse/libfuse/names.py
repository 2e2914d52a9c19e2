"""Takes the kernel's requests about names before libfuse's path API does, in a mount with writes.

That API has one inode for each path, and gives an inode up when its name is removed. An open file
would then change into the one that has replaced it, or have no attributes at all. So its inode has
to be retired first. A callback can't do that: it runs with the path locked, and can't even tell a
lookup from an `fstat`. The place for it is libfuse's low-level table, through which the path API
itself gets its requests. Four of its entries are wrapped here, and each goes on to the original.

The order of that table is part of libfuse's ABI, but its place in the session is not. It is the
first long run of pointers into libfuse's code there. Any thread may call.
"""

import ctypes
import errno
import os
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any
from weakref import WeakValueDictionary

from tfrecordfs.index.base.errors import FuseUnavailable
from tfrecordfs.index.base.process import is_dying
from tfrecordfs.vfs.fuse.writable import WritableFilesystem

from .loading import Binding
from .session import ROOT_ID, Session

# Positions in struct fuse_lowlevel_ops. The path API fills in every entry up to `read`.
_LOOKUP, _UNLINK, _RENAME, _READ, _GETLK = 2, 9, 12, 15, 31
_SEARCHED_WORDS = 64
_GLANCE = 0.2  # seconds between two looks at whether a waiting requester still lives


class _Turn:
    """One request at a time uses a name, so that no lookup comes between retiring and removing."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


class _Thread(threading.local):
    is_lookup = False
    # During a request of our own: what its callback is to do with the path.
    with_path: Callable[[str], None] | None = None


class Names:
    def __init__(self, binding: Binding, session: Session, filesystem: WritableFilesystem) -> None:
        self.thread = _Thread()
        self._library = binding.library
        self._session = session
        self._filesystem = filesystem
        self._lock = threading.Lock()
        self._turns = WeakValueDictionary[tuple[int, bytes], _Turn]()
        self._library.fuse_req_ctx.restype = POINTER(c_uint)
        self._kept: list[object] = []
        table, named = _table_of(binding, session), (c_void_p, c_uint64, c_char_p)
        flags = (c_uint,) if binding.version[0] == 3 else ()
        self._lookup = self._wrap(table, _LOOKUP, self._on_lookup, *named)
        self._unlink = self._wrap(table, _UNLINK, self._on_unlink, *named)
        self._rename = self._wrap(table, _RENAME, self._on_rename, *named, *named[1:], *flags)
        self._getlk = self._wrap(table, _GETLK, self._on_getlk, *named[:2], c_void_p, c_void_p)

    def _wrap(self, table: Any, position: int, ours: Callable[..., None], *types: Any) -> Any:
        """Returns the original."""
        prototype = CFUNCTYPE(None, *types)
        original = prototype(table[position])

        def entry(*arguments: object) -> None:
            (original if self._session.thread.is_asking else ours)(*arguments)

        self._kept.append(pointer := prototype(entry))
        table[position] = ctypes.cast(pointer, c_void_p).value
        return original

    def _on_lookup(self, request: int, folder: int, name: bytes) -> None:
        def look_up(requester: int) -> None:
            if self._filesystem.may_be_outdated(os.fsdecode(name)):
                verdicts: list[bool] = []
                self.thread.with_path = lambda p: verdicts.append(self._filesystem.is_outdated(p))
                self._session.look_up(folder, name, requester)
                self.thread.with_path = None
                if any(verdicts):
                    self._retire(folder, name, requester, even_a_folder=True)
            self.thread.is_lookup = True
            self._lookup(request, folder, name)
            self.thread.is_lookup = False

        self._in_turn(request, folder, name, look_up)

    def _on_unlink(self, request: int, folder: int, name: bytes) -> None:
        def unlink(requester: int) -> None:
            self._retire(folder, name, requester, even_a_folder=True)  # the kernel knows it is none
            self._unlink(request, folder, name)

        self._in_turn(request, folder, name, unlink)

    def _on_rename(self, request: int, old: int, name: bytes, folder: int, *rest: Any) -> None:
        def rename(requester: int) -> None:
            # A folder may turn out not to be empty, and has to keep its name then.
            self._retire(folder, rest[0], requester, even_a_folder=False)
            self._rename(request, old, name, folder, *rest)

        self._in_turn(request, folder, rest[0], rename)

    def _on_getlk(self, request: int, node: int, info: int, lock: int) -> None:
        """libfuse first looks in a list of its own, which keeps the OFD locks of closed files.

        It uses the node for nothing else, and the top folder's list is empty.
        """
        self._getlk(request, ROOT_ID, info, lock)

    def _retire(self, folder: int, name: bytes, requester: int, even_a_folder: bool) -> None:
        """It goes to the top folder, since its own may be removed while the file is open."""
        secret = self._filesystem.inodes.new_secret()
        self.thread.with_path = lambda path: self._filesystem.retire(path, secret, even_a_folder)
        self._session.rename(folder, name, secret.encode(), ROOT_ID, requester)
        self.thread.with_path = None

    def _in_turn(self, request: int, folder: int, name: bytes, work: Callable[[int], None]) -> None:
        requester = self._library.fuse_req_ctx(c_void_p(request))[2]  # after the user and the group
        with self._lock:
            turn = self._turns.setdefault((folder, name), _Turn())
        while not turn.lock.acquire(timeout=_GLANCE):
            if is_dying(requester):
                self._library.fuse_reply_err(c_void_p(request), c_int(errno.EINTR))
                return
        try:
            work(requester)
        finally:
            turn.lock.release()


def _table_of(binding: Binding, session: Session) -> Any:
    library, holder = binding.library, session.pointer
    if binding.version[0] == 2:
        library.fuse_session_data.restype = c_void_p
        holder = c_void_p(library.fuse_session_data(holder))
    words, dladdr = ctypes.cast(holder, POINTER(c_void_p)), ctypes.CDLL(None).dladdr

    def library_at(address: object) -> int | None:
        info = (c_void_p * 4)()  # a Dl_info, whose second field is where the library starts
        return info[1] if dladdr(address, info) else None

    ours, run = library_at(library.fuse_version), 0
    for number in range(_SEARCHED_WORDS):
        run = run + 1 if library_at(c_void_p(words[number])) == ours else 0
        if run > _READ:
            start = (holder.value or 0) + (number - _READ) * ctypes.sizeof(c_void_p)
            return ctypes.cast(start, POINTER(c_void_p))
    cause = f"{binding} has no table of requests where it is expected, so it can't take writes"
    raise FuseUnavailable(None, cause, "Choose the other --binding, and report this.")
