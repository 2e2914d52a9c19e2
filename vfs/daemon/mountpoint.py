"""Mount points: finding our mount at one, making one ready, and unmounting."""

import errno
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tfrecordfs.index.base.errors import Error, UsageError, cause_of
from tfrecordfs.index.base.mounts import OUR_TYPE, Mounted, mounts
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.base.process import call_libc
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.sources.tree import unusable_source
from tfrecordfs.vfs.fuse import requirements

from . import control

log = logging.getLogger(__name__)

STOP = signal.SIGRTMIN  # ends a daemon that was started with `ends_with_parent`
_DETACH, _NO_FOLLOW = 2, 8


def top_at(point: str) -> Mounted | None:
    return next((mount for mount in reversed(mounts()) if mount.point == point), None)


def ours_at(path: str) -> Mounted | None:
    """The mount point itself is looked at only if need be, because its daemon may be busy."""
    folder, name = os.path.split(path.rstrip("/"))
    top = top_at(os.path.join(os.path.realpath(folder), name)) or top_at(os.path.realpath(path))
    return top if top and top.type == OUR_TYPE else None


def require(path: str) -> Mounted:
    if mount := ours_at(path):
        return mount
    advice = "`tfrecordfs status` lists those that there are."
    raise Error(path, "this is not a tfrecordfs mount point", advice)


def is_dead(mount: Mounted) -> bool:
    try:
        os.statvfs(mount.point)  # unlike stat, never answered from the kernel's cache
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def clear_dead(path: str) -> None:
    while (mount := ours_at(path)) and is_dead(mount):
        log.warning("Clearing a dead mount at %s.", quote(mount.point))
        unmount(mount)


def prepare(path: str, source: str) -> str:
    """Clear a dead mount, make the folder if need be, and return its real path."""
    clear_dead(path)
    if mount := ours_at(path):
        advice = "Use `tfrecordfs reload` to take in changes, or `tfrecordfs unmount` first."
        raise Error(path, f"{quote(mount.source)} is already mounted here", advice)
    try:
        os.stat(source)  # before a folder is made for nothing
    except OSError as error:
        raise unusable_source(source, error) from None
    point, source = os.path.realpath(path), os.path.realpath(source)
    try:
        if not os.path.lexists(point):
            if within(point, source):
                advice = (
                    "The source is never written to: make the folder yourself, or choose another."
                )
                raise UsageError(path, "no such folder inside the source", advice)
            os.makedirs(point)
        if os.listdir(point) and point != source:
            advice = "Choose an empty folder, or the source itself to mount in place."
            raise Error(path, "the mount point is not empty", advice)
    except OSError as error:
        advice = "Choose an empty folder that you own."
        raise Error(path, f"can't mount here: {cause_of(error)}", advice) from None
    return point


def unmount(mount: Mounted, lazy: bool = False) -> None:
    """Returns once the daemon is gone too, unless `lazy` leaves it serving those who remain."""
    control.require_owner(mount)
    lazy = lazy or is_dead(mount)
    daemon = None if lazy else control.pid_of(mount)
    if (problem := detach(mount.point, lazy)) is None:
        _wait_until(lambda: not daemon or _has_ended(daemon), 10)
        return
    if "busy" not in problem:
        raise Error(mount.point, f"can't unmount: {problem}", "Try `fusermount3 -u` or `umount`.")
    holders = ", ".join(_holders(mount)) or "a process that you can't see"
    advice = "Stop them, or pass --lazy to detach it now and let them finish."
    raise Error(mount.point, f"the mount is busy, held by {holders}", advice)


def stop(child: int, path: str) -> None:
    """Unmount, and end the daemon that this process started, even if files are open."""
    mount = ours_at(path)
    if mount and control.pid_of(mount) in (child, None):  # else it is a later mount than ours
        detach(mount.point, lazy=True)
    for patience, number in ((0.1, STOP), (4.5, signal.SIGKILL)):
        if ends_within(child, patience):
            return
        os.kill(child, number)
    ends_within(child, 0.5)


def ends_within(child: int, seconds: float) -> bool:
    with suppress(ChildProcessError):  # it has been reaped already
        return _wait_until(lambda: os.waitpid(child, os.WNOHANG)[0], seconds)
    return True


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def detach(point: str, lazy: bool) -> str | None:
    """Returns why it failed, if it did."""
    if os.geteuid() == 0:
        try:
            call_libc("umount2", os.fsencode(point), _NO_FOLLOW | (_DETACH if lazy else 0))
        except OSError as error:
            return error.strerror
        return None
    command = [requirements.fusermount(), "-uz" if lazy else "-u", "--", point]
    result = subprocess.run(command, capture_output=True, env={**os.environ, "LC_ALL": "C"})
    return os.fsdecode(result.stderr).strip().rpartition(": ")[2] if result.returncode else None


def _has_ended(pid: int) -> bool:
    state = _content(Path(f"/proc/{pid}/stat")).rpartition(b") ")[2][:1]
    return state in (b"", b"Z")


def _content(path: Path) -> bytes:
    """Of a file in /proc, which may be gone at any moment."""
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _holders(mount: Mounted) -> Iterator[str]:
    """Processes with a file open or mapped, or their working directory, in the mount."""
    major, minor = map(int, mount.device.split(":"))
    is_mapped = f" {major:02x}:{minor:02x} ".encode()
    is_open = f"mnt_id:\t{mount.id}\n".encode()  # a path could also be one beneath the mount
    for process in sorted(Path("/proc").glob("[0-9]*"), key=lambda path: int(path.name)):
        with suppress(OSError):
            if (
                any(within(os.readlink(process / link), mount.point) for link in ("cwd", "root"))
                or any(is_open in _content(info) for info in (process / "fdinfo").iterdir())
                or is_mapped in _content(process / "maps")
            ):
                name = os.fsdecode(_content(process / "comm").strip())
                yield f"{quote(name)} (pid {process.name})"
