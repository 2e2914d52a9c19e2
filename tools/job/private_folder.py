"""A temporary folder for one job's mount point or export, which a later job clears if need be.

Its owner holds a lock on it, so one that is not locked was left by a job that was killed. Its name
has the host's, because a lock on a folder does not reach other hosts.
"""

import fcntl
import glob
import os
import tempfile
from contextlib import closing, suppress

from tfrecordfs.index.base.cachedir import is_ours, name_for, temporary_folder
from tfrecordfs.index.base.errors import Error
from tfrecordfs.tools.steps.ledger import Ledger
from tfrecordfs.vfs.daemon import mountpoint

_PREFIX = f"tfrecordfs-run-{name_for(os.uname().nodename)[-8:]}-"


class PrivateFolder:
    def __init__(self, for_export: bool = False, at: str | None = None) -> None:
        """`view` is an empty folder, or with `at`, that one. Make it after `sweep`."""
        # An export may be large, so it goes to $TMPDIR even if that is on network storage.
        parent = tempfile.gettempdir() if for_export else temporary_folder()
        while True:
            self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
            with suppress(FileNotFoundError, BlockingIOError):  # another job's sweep was quicker
                self._lock = _lock(self.path)
                if os.path.isdir(self.path):
                    break
        # An export must outlast us for as long as the command may be reading it.
        os.set_inheritable(self._lock, for_export)
        self.ledger, self.ticket, self.view = _contents(self.path)
        if at:
            os.symlink(at, self.view)
        else:
            os.mkdir(self.view)
        if not for_export:
            os.chmod(self.path, 0o711)  # for --allow-other; the mount guards itself
        self.view = os.path.realpath(self.view)

    def close(self) -> None:
        if self._lock >= 0:
            _clear(self.path)
            os.close(self._lock)
        self._lock = -1


def sweep() -> None:
    for parent in {tempfile.gettempdir(), temporary_folder()}:
        for path in filter(is_ours, glob.glob(os.path.join(glob.escape(parent), f"{_PREFIX}*"))):
            with suppress(OSError, Error):
                lock = _lock(path)
                try:
                    mountpoint.clear_dead(os.path.join(path, "view"))
                    _clear(path)
                finally:
                    os.close(lock)


def _contents(path: str) -> list[str]:
    return [os.path.join(path, name) for name in ("ledger", "ticket", "view")]


def _lock(path: str) -> int:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise
    except OSError:  # some network filesystems have no locks, and then no folder is old
        if os.listdir(fd):
            os.close(fd)
            raise
    return fd


def _clear(path: str) -> None:
    """Remove what we made. What the job has written into an export stays."""
    ledger, ticket, view = _contents(path)
    with suppress(OSError):
        os.unlink(ticket)
    with suppress(OSError):
        if os.path.exists(ledger):
            with closing(Ledger(ledger, os.path.realpath(view))) as made:
                made.remove_all()
            os.unlink(ledger)
        with suppress(FileNotFoundError):
            (os.unlink if os.path.islink(view) else os.rmdir)(view)
        os.rmdir(path)
