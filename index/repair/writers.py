"""Finds out whether a shard is still being written, so that it is not replaced under its writer.

A writer on this host shows by having the file open, even if it is paused. One on another host shows
only by changing the file.
"""

import errno
import fcntl
import os
import signal
import stat
import time
from contextlib import suppress
from ctypes import CDLL, create_string_buffer
from glob import iglob

from tfrecordfs.index.base.mounts import remote_type
from tfrecordfs.index.sources.attributes import Stat

CHANGED = "it changed during the repair; wait until its writer, or another repair, has ended"

_OPEN = "it is still open for writing; wait until its writer has ended"
_WATCHED, _RECENT = 5, 60  # seconds
_ASK_THE_SERVER = 0x1000 | 0x2000  # AT_EMPTY_PATH | AT_STATX_FORCE_SYNC
_BASIC_STATS = 0x7FF


def require_no_writer(fd: int) -> None:
    if _is_open_for_writing(fd):
        raise OSError(errno.EBUSY, _OPEN)


def require_idle(fd: int, scanned: Stat) -> None:
    """Raises OSError if an open shard has a writer, or is no longer as it was scanned."""
    require_no_writer(fd)
    # Shared storage answers `fstat` from a cache, which this call brings up to date.
    with suppress(AttributeError):  # an old C library lacks it
        CDLL(None).statx(fd, b"", _ASK_THE_SERVER, _BASIC_STATS, create_string_buffer(256))
    if not Stat.of(os.fstat(fd)).signature.matches(scanned.signature):
        raise OSError(errno.EBUSY, CHANGED)


def wait_for_distant_writer(fd: int, scanned: Stat, since: float) -> None:
    """Give a new file on shared storage some time to change, `since` a `time.monotonic()`."""
    if time.time() - scanned.mtime / 1e9 < _RECENT and remote_type(_path_of(fd)):
        time.sleep(max(0, since + _WATCHED - time.monotonic()))


def _is_open_for_writing(fd: int) -> bool:
    """The kernel refuses a read lease on such a file, whoever has it, and in whatever container."""
    try:
        # A writer that comes while the lease is held sends a signal, and the usual one would kill.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        # Some filesystems have no leases, and NFS and SMB also refuse one for their own reasons.
        is_trusted = (remote_type(_path_of(fd)) or "fuse").startswith("fuse")
        return (error.errno == errno.EAGAIN and is_trusted) or _has_visible_writer(fd)
    return False


def _has_visible_writer(fd: int) -> bool:
    """Among the processes that this user may look into. Other folders may hang, and are skipped."""
    folder, shard = os.path.dirname(_path_of(fd)), os.fstat(fd)
    for link in iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            is_near = os.lstat(link).st_mode & stat.S_IWUSR and os.readlink(link).startswith(folder)
            if is_near and os.path.samestat(os.stat(link), shard):
                return True
    return False


def _path_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")
