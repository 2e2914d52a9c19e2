"""Finds a real file by its path, and never on what lies beneath storage that is not mounted.

An unmounted filesystem leaves a bare folder, in which writes succeed and are hidden as soon as it
is back. So every path is walked from its mount point, once that is seen to be mounted. Nothing is
held open in between, which would keep the storage busy. Any thread may call.
"""

import errno
import logging
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tfrecordfs.index.base.mounts import OUR_TYPE, mounts
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.base.text import duration, quote
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.vfs import errands

log = logging.getLogger(__name__)

_PATH_MAX = 4096
_PAUSE = 0.2  # seconds between two looks for storage that is out


class Descriptor:
    """It is closed once nothing refers to it, because an errand may outlast its request."""

    def __init__(self, path: "str | Place", flags: int, mode: int = 0, at: int | None = None):
        self.fd = -1
        self.fd = os.open(path, flags, mode, dir_fd=at)

    @classmethod
    def taking(cls, fd: int) -> "Descriptor":
        (taken := cls.__new__(cls)).fd = fd
        return taken

    def __del__(self) -> None:
        if self.fd >= 0:
            os.closerange(self.fd, self.fd + 1)  # which raises nothing; `flush` has reported errors

    @property
    def path(self) -> str:
        """It leads to this very file, whatever has become of its name."""
        return f"/proc/self/fd/{self.fd}"

    def below(self, path: str) -> "Descriptor":
        """A folder below this one, however long its path is."""
        folder = self
        for step in filter(
            None, path.split("/") if len(os.fsencode(path)) >= _PATH_MAX else [path]
        ):
            folder = Descriptor(step, os.O_PATH | os.O_DIRECTORY, at=folder.fd)
        return folder


class Place:
    """A name in an open folder, or with no name, an open file itself. It serves as a path."""

    def __init__(self, base: Descriptor, name: str = "") -> None:
        self.base = base
        self.name = name

    def __fspath__(self) -> str:
        return f"{self.base.path}/{self.name}" if self.name else self.base.path

    @property
    def follows(self) -> bool:
        """Whether a link at the end of its path is to be followed. Only that of /proc is."""
        return not self.name

    def stat(self) -> os.stat_result:
        return os.stat(self, follow_symlinks=self.follows)

    def exists(self) -> bool:
        return os.path.lexists(self)

    def all_below(self) -> Iterator[str]:
        """Each path starts with a slash. `os.walk` would follow links, perhaps into our mount."""
        folders = [""] if stat.S_ISDIR(self.stat().st_mode) else []
        while folders:
            with os.scandir(os.fspath(self) + (folder := folders.pop())) as entries:
                for entry in entries:
                    yield (path := f"{folder}/{entry.name}")
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(path)


class Storage:
    def __init__(self, tree: Tree, folders: list[str], patience: float) -> None:
        """It watches the mounts in and above the real `folders`, which must be in place now."""
        self._tree = tree
        self._patience = patience
        self._out_since: dict[str, float] = {}
        self._bare: dict[str, set[int]] = {}  # for each mount point, the mounts that are above it
        for point in {mount.point for mount in mounts() if mount.type != OUR_TYPE}:
            if any(within(point, each) or within(each, point) for each in folders):
                with suppress(OSError):
                    above = {self._open(str(each))[1] for each in Path(point).parents}
                    if self._open(point)[1] not in above:
                        self._bare[point] = above

    def point_above(self, real: str) -> str:
        """The nearest mount point at or above a real path."""
        while real not in self._bare and real not in ("/", self._tree.cover):
            real = os.path.dirname(real)
        return real

    def enter(self, point: str, waits: bool) -> Descriptor:
        """Opens a mount point, once its storage is there."""
        while True:
            with suppress(FileNotFoundError):  # it may be on another mount that is out
                folder, mount = self._open(point)
                if mount not in self._bare.get(point, ()):
                    self._out_since.pop(point, None)
                    return folder
            if not waits or self._time_left(point) <= 0:
                raise OSError(errno.EIO, f"the storage at {quote(point)} is not mounted")
            errands.pause(_PAUSE)

    def _time_left(self, point: str) -> float:
        began = self._out_since.setdefault(point, now := time.monotonic())
        if began == now:
            said = "The storage at %s is not mounted. The job's files wait for it, for up to %s."
            log.warning(said, quote(point), duration(self._patience))
        return began + self._patience - now

    def _open(self, real: str) -> tuple[Descriptor, int]:
        """A folder, and the id of its mount. Neither needs an answer from the storage."""
        folder = Descriptor(self._tree.reach(real), os.O_PATH | os.O_DIRECTORY)
        with open(f"/proc/self/fdinfo/{folder.fd}", "rb", buffering=0) as info:
            return folder, int(re.findall(rb"mnt_id:\s*(\d+)", info.read(512))[0])
