"""Keeps two repairs out of one folder, on one host or on several.

`flock` is local to a host on much shared storage, so the lock is a file that only one can create.
Its holder touches it every second, and a lock that stays untouched is taken over. That may wrong a
holder that was only paused, so whoever takes a lock also deletes every draft in the folder. A
holder asks for its lock again after it has written a draft: either it then learns that the lock is
lost, or its draft is there to be deleted, and can't be renamed any more.

One thread may call.
"""

import errno
import os
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from tfrecordfs.index.base.paths import DRAFT
from tfrecordfs.index.base.process import is_dying
from tfrecordfs.index.base.text import quote

LOCK = f"{DRAFT}-lock"
BUSY = "another repair is running here"

_BEAT, _PATIENCE = 1, 10  # seconds


class Locks:
    def __init__(self) -> None:
        self._holder = f"{_machine()} {os.getpid()} {os.urandom(8).hex()}"
        self._held: list[Path] = []
        self._gone: set[str | None] = set()  # holders whose other locks need no watching
        self._closed = Event()
        Thread(target=self._keep_alive, name="locks", daemon=True).start()

    def hold(self, folder: str) -> None:
        """Take a folder's lock, or confirm it. Raises OSError, with EBUSY if another has it."""
        lock = Path(folder, LOCK)
        holder, _ = found = _look_at(lock)
        if holder == self._holder:
            return
        if lock in self._held:
            raise OSError(errno.EBUSY, BUSY)
        if holder is not None:
            self._take_over(lock, found)
        try:
            with lock.open("x") as file:
                file.write(self._holder)
        except FileExistsError:
            raise OSError(errno.EBUSY, BUSY) from None
        except OSError:
            lock.unlink(missing_ok=True)  # a full disk may have left it empty
            raise
        self._held.append(lock)
        with suppress(OSError):
            lock.chmod(0o644)  # so that another user's repair can tell when it is abandoned
        for draft in set(Path(folder).glob(f"{DRAFT}*")) - {lock}:
            draft.unlink(missing_ok=True)

    def _take_over(self, lock: Path, found: tuple[str | None, int]) -> None:
        if not (found[0] and found[0] in self._gone) and not _is_abandoned(lock, found):
            raise OSError(errno.EBUSY, BUSY)
        self._gone.add(found[0])
        try:
            lock.unlink(missing_ok=True)
        except PermissionError as error:
            cause = f"another user's repair has left {quote(str(lock))}; have them delete it"
            raise OSError(error.errno, cause) from None

    def close(self) -> None:
        self._closed.set()
        for lock in self._held:
            with suppress(OSError):
                if _look_at(lock)[0] == self._holder:
                    lock.unlink()

    def _keep_alive(self) -> None:
        while not self._closed.wait(_BEAT):
            for lock in self._held:
                with suppress(OSError):
                    os.utime(lock)


def _machine() -> str:
    """The same for processes that see each other under the same ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        return os.urandom(8).hex()


def _look_at(lock: Path) -> tuple[str | None, int]:
    """Its holder, or None if there is no lock, and its mtime. Opening it makes NFS look afresh."""
    try:
        with lock.open(errors="replace") as file:
            return file.read(200), os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None, 0


def _is_abandoned(lock: Path, found: tuple[str | None, int]) -> bool:
    """The clocks of two hosts may differ, so a lock is watched, and its age counts for nothing."""
    match str(found[0]).split():
        case [machine, pid, _] if machine == _machine() and pid.isdecimal() and is_dying(int(pid)):
            return True
    for _ in range(_PATIENCE):
        time.sleep(_BEAT)
        if _look_at(lock) != found:
            return False
    return True
