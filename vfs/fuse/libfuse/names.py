"""Takes the kernel's requests about names before libfuse's path API does, in a mount with writes.

That API has one inode for each path, and gives an inode up when its name is removed. An open file
would then change into the one that has replaced it, or have no attributes at all. So its inode has
to be retired first. A callback can't do that: it runs with the path locked, and can't even tell a
lookup from an `fstat`. The place for it is libfuse's low-level table, through which the path API
itself gets its requests. Five of its entries are wrapped here, and each goes on to the original.

The order of that table is part of libfuse's ABI, but its place in the session is not. It is the
first long run of pointers into libfuse's code there. Any thread may call.
"""

import ctypes
import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tfrecordfs.index.base.errors import FuseUnavailable
from tfrecordfs.index.base.process import is_dying
from tfrecordfs.vfs.fuse.writable import WritableFilesystem

from .loading import Binding
from .session import ROOT_ID, Session

# Positions in struct fuse_lowlevel_ops. The path API fills in every entry up to `read`.
_LOOKUP, _UNLINK, _RMDIR, _RENAME, _READ, _GETLK = 2, 9, 10, 12, 15, 31
_SEARCHED_WORDS = 64
_GLANCE = 0.2  # seconds between two looks at whether a waiting requester still lives

Original = Callable[..., None]


class _Place(NamedTuple):
    folder: int  # its node id
    name: bytes
    requester: int  # the thread that waits for the answer


class _Turn:
    """One request at a time uses a name, so that no lookup comes between retiring and removing."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


class _Thread(threading.local):
    """What passes between a request here and its callback."""

    is_lookup = False
    has_removed = False  # whether the callback has removed or replaced the name
    callback: Callable[..., None] | None = None  # for a request of our own; it is given the paths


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
        self._wrap(table, _LOOKUP, self._look_up, *named)
        self._wrap(table, _UNLINK, self._remove, *named)
        self._wrap(table, _RMDIR, self._remove, *named)
        self._wrap(table, _RENAME, self._rename, *named, *named[1:], *flags)
        self._wrap(table, _GETLK, self._test_lock, *named[:2], c_void_p, c_void_p)

    def _wrap(self, table: Any, position: int, ours: Callable[..., None], *types: Any) -> None:
        """`ours` is given the original, and then its arguments."""
        prototype = CFUNCTYPE(None, *types)
        original = prototype(table[position])

        def entry(*arguments: object) -> None:
            if self._session.thread.is_asking:
                original(*arguments)
            else:
                ours(original, *arguments)

        self._kept.append(pointer := prototype(entry))
        table[position] = ctypes.cast(pointer, c_void_p).value

    def _look_up(self, original: Original, request: int, folder: int, name: bytes) -> None:
        with self._turn(request, folder, name) as place:
            if not place:
                return
            if self._filesystem.may_be_outdated(os.fsdecode(name)) and self._is_outdated(place):
                self._retire(place)
            self.thread.is_lookup = True
            original(request, folder, name)
            self.thread.is_lookup = False

    def _remove(self, original: Original, request: int, folder: int, name: bytes) -> None:
        self._free(request, folder, name, partial(original, request, folder, name))

    def _rename(self, original: Original, request: int, *arguments: Any) -> None:
        self._free(request, arguments[2], arguments[3], partial(original, request, *arguments))

    def _free(self, request: int, folder: int, name: bytes, go_on: Callable[[], None]) -> None:
        """For a request that takes a name from its file. If that fails, the inode gets it back."""
        with self._turn(request, folder, name) as place:
            if not place:
                return
            secret, self.thread.has_removed = self._retire(place), False
            go_on()
            if not self.thread.has_removed:
                with self._answering(self._filesystem.reinstate):
                    self._session.rename(ROOT_ID, secret, name, folder, place.requester)

    def _test_lock(self, original: Original, request: int, node: int, *rest: int) -> None:
        """libfuse first looks in a list of its own, which keeps the OFD locks of closed files.

        It uses the node for nothing else, and the top folder's list is empty.
        """
        original(request, ROOT_ID, *rest)

    def _is_outdated(self, place: _Place) -> bool:
        verdicts: list[bool] = []
        with self._answering(lambda node: verdicts.append(self._filesystem.is_outdated(node))):
            self._session.look_up(*place)
        return any(verdicts)

    def _retire(self, place: _Place) -> bytes:
        """It goes to the top folder, since its own may be removed while the file is open."""
        secret = self._filesystem.inodes.new_secret().encode()
        with self._answering(self._filesystem.retire):
            self._session.rename(place.folder, place.name, secret, ROOT_ID, place.requester)
        return secret

    @contextmanager
    def _answering(self, callback: Callable[..., None]) -> Iterator[None]:
        self.thread.callback = callback
        yield
        self.thread.callback = None

    @contextmanager
    def _turn(self, request: int, folder: int, name: bytes) -> Iterator[_Place | None]:
        """Yields None if the requester was killed as it waited. The request is answered then."""
        requester = self._library.fuse_req_ctx(c_void_p(request))[2]  # after the user and the group
        with self._lock:
            turn = self._turns.setdefault((folder, name), _Turn())
        while not turn.lock.acquire(timeout=_GLANCE):
            if is_dying(requester):
                self._library.fuse_reply_err(c_void_p(request), c_int(errno.EINTR))
                yield None
                return
        try:
            yield _Place(folder, name, requester)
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
