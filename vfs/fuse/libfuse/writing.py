"""The callbacks that a mount with `--writes` has besides the usual ones."""

import ctypes
import errno
import fcntl
import os
import signal
from collections.abc import Callable
from ctypes import c_uint32, c_void_p
from typing import Any

from tfrecordfs.index.base.process import call_libc
from tfrecordfs.vfs.fuse.writable import WritableFilesystem
from tfrecordfs.vfs.writes.answers import Answer
from tfrecordfs.vfs.writes.locks import FLOCK
from tfrecordfs.vfs.writes.operations import AT_FDCWD, RENAME_NOREPLACE
from tfrecordfs.vfs.writes.storage import Place

from .callbacks import WANT, Callbacks, fill, relative
from .names import Names
from .session import Session

# Constants from the headers of libfuse and the kernel.
_CAP_ATOMIC_O_TRUNC, _CAP_IOCTL_DIR = 1 << 3, 1 << 11
_CAP_READDIRPLUS = 1 << 13
_AT_SYMLINK_NOFOLLOW = 0x100
_DEVICE_SHIFT = 40  # bits
_TWO_TIMES = 4 * ctypes.sizeof(ctypes.c_long)  # bytes, as two struct timespec


class WritingCallbacks(Callbacks):
    _filesystem: WritableFilesystem

    def _start(self, session: Session, connection: Any, config: Any) -> None:
        super()._start(session, connection, config)
        # `open` has to see O_TRUNC, and folders have locks too. A listing with attributes would
        # make inodes where `Names` does not see it, and they are never cached anyway.
        connection[WANT] |= _CAP_ATOMIC_O_TRUNC | _CAP_IOCTL_DIR
        connection[WANT] &= ~_CAP_READDIRPLUS
        if config:
            config.hard_remove = True
        if self._binding.version >= (3, 17):
            # It would never tell us of a signal that is to end the wait for a lock. With this, it
            # also signals our own thread, so the signal is one that does nothing.
            config.intr, config.intr_signal = True, signal.SIGURG
        self._names = Names(self._binding, session, self._filesystem)

    def getattr(self, path: bytes, stat: Any, info: Any = None) -> None:
        if callback := self._names.thread.callback:
            callback(relative(path))
            raise Answer(errno.ENOENT, "this lookup was our own")
        filesystem, is_lookup = self._filesystem, self._names.thread.is_lookup
        if info:
            found = filesystem.fstat(info.contents.fh)
        else:
            found = filesystem.stat(relative(path), self._requester, is_lookup)
        fill(stat.contents, found)
        if isinstance(found, os.stat_result):  # the mount is one device, and its files may not be
            stat.contents.st_ino ^= (found.st_dev ^ filesystem.device) << _DEVICE_SHIFT

    fgetattr = getattr

    # Open files

    def create(self, path: bytes, mode: int, info_pointer: Any) -> None:
        info = info_pointer.contents
        info.fh = self._filesystem.create(relative(path), info.flags, mode, self._requester())
        info.direct_io = True

    def write(self, path: None, buffer: Any, size: int, offset: int, info: Any) -> int:
        file = self._filesystem.files[info.contents.fh]
        return file.write(ctypes.string_at(buffer, size), offset, info.contents.flags)

    def fallocate(self, path: None, mode: int, offset: int, size: int, info: Any) -> None:
        self._filesystem.files[info.contents.fh].allocate(mode, offset, size)

    def flush(self, path: None, info: Any) -> None:
        if file := self._filesystem.files.get(info.contents.fh):
            file.flush()

    def fsync(self, path: None, only_data: int, info: Any) -> None:
        self._filesystem.real_file(info.contents.fh).sync()

    fsyncdir = fsync

    def flock(self, path: None, info: Any, operation: int) -> None:
        file = self._filesystem.real_file(info.contents.fh)
        self._filesystem.locks.whole_file(file, operation, self._is_interrupted)

    def lock(self, path: None, info: Any, command: int, pointer: Any) -> None:
        """libfuse also calls this for every `close`, to end the locks of the closing process."""
        locks, owner = self._filesystem.locks, info.contents.lock_owner
        lock = ctypes.string_at(ctypes.cast(pointer, c_void_p), FLOCK.size)
        if FLOCK.unpack(lock)[0] == fcntl.F_UNLCK and not locks.has_any(owner):
            return
        file = self._filesystem.real_file(info.contents.fh)
        if command == fcntl.F_GETLK:
            ctypes.memmove(pointer, locks.test(file, owner, lock), FLOCK.size)
        else:
            locks.set(file, owner, lock, command == fcntl.F_SETLKW, self._is_interrupted)

    # Attributes

    def truncate(self, path: bytes, size: int, info: Any = None) -> None:
        if info:
            self._filesystem.files[info.contents.fh].truncate(size)
        else:
            self._change(path, None, lambda place: os.truncate(place, size))

    ftruncate = truncate

    def chmod(self, path: bytes, mode: int, info: Any = None) -> None:
        self._change(path, info, lambda place: os.chmod(place, mode))

    def chown(self, path: bytes, uid: int, gid: int, info: Any = None) -> None:
        ids = [-1 if each == c_uint32(-1).value else each for each in (uid, gid)]
        self._change(
            path, info, lambda at: os.chown(at, ids[0], ids[1], follow_symlinks=at.follows)
        )

    def utimens(self, path: bytes, times: Any, info: Any = None) -> None:
        """Through the C library, which knows the values for "now" and for "leave it alone"."""
        both = ctypes.string_at(times, _TWO_TIMES)  # the errand may outlast them

        def change(place: Place) -> None:
            flags = 0 if place.follows else _AT_SYMLINK_NOFOLLOW
            call_libc("utimensat", AT_FDCWD, os.fsencode(place), both, flags)

        self._change(path, info, change)

    def _change(self, path: bytes, info: Any, change: Callable[[Place], None]) -> None:
        if info:
            self._filesystem.files[info.contents.fh].change(change)
        else:
            self._filesystem.set_attribute(relative(path), change)

    # Names

    def mkdir(self, path: bytes, mode: int) -> None:
        self._filesystem.own.make(relative(path), mode, lambda place: os.mkdir(place, mode))

    def mknod(self, path: bytes, mode: int, device: int) -> None:
        self._filesystem.own.make(relative(path), mode, lambda place: os.mknod(place, mode, device))

    def symlink(self, text: bytes, path: bytes) -> None:
        self._filesystem.own.make(relative(path), 0, lambda place: os.symlink(text, place))

    def readlink(self, path: bytes, buffer: Any, size: int) -> None:
        text = os.fsencode(self._filesystem.own.readlink(relative(path)))[: size - 1] + b"\0"
        ctypes.memmove(buffer, text, len(text))

    def link(self, old: bytes, new: bytes) -> None:
        self._filesystem.own.link(relative(old), relative(new))

    def unlink(self, path: bytes) -> None:
        self._filesystem.own.remove(relative(path), os.unlink)
        self._names.thread.has_removed = True

    def rmdir(self, path: bytes) -> None:
        self._filesystem.own.remove(relative(path), os.rmdir)
        self._names.thread.has_removed = True

    def rename(self, old: bytes, new: bytes, flags: int = 0) -> None:
        if callback := self._names.thread.callback:
            callback(relative(old), relative(new))
        elif self._filesystem.inodes.is_retired(os.fsdecode(os.path.basename(new))):
            super().rename(old, new)
        elif flags & ~RENAME_NOREPLACE:
            raise Answer(errno.EINVAL, "an exchange is not supported")
        else:
            self._filesystem.own.rename(relative(old), relative(new), flags)
            self._names.thread.has_removed = True

    def _is_interrupted(self) -> bool:
        return bool(self._binding.library.fuse_interrupted())
