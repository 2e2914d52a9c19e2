"""The source folder, and how to reach its files without going through our own mount.

A mount may cover the source, or a place that a link in it leads to. So the folder under the mount
point is held open, links are resolved here and not by the kernel, and paths under the mount point
are reached through that descriptor. Any thread may call.
"""

import errno
import os
import stat
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import Globs, refuse_url, within
from tfrecordfs.index.base.text import quote

_MAX_LINKS = 40


class Cover(NamedTuple):
    point: str  # the real path of a mount point, in use or about to be
    beneath: str  # a path that opens the folder under it
    others: Mapping[str, str] = {}  # the same two, for other folders that this mount covers


class Tree:
    def __init__(self, source: str, exclude: Iterable[str] = (), cover: Cover | None = None):
        self.excluded = Globs(exclude)
        self.cover = cover.point if cover else None
        self._beneath = os.open(cover.beneath, os.O_PATH | os.O_DIRECTORY) if cover else -1
        self.detours = cover.others if cover else {}
        # Links that go on leading where they did, even once they are changed or removed.
        self.held_links: dict[str, str] = {}
        self.hidden = {self.cover} if self.cover else set()
        try:
            absolute = os.path.join(os.getcwd(), source) if source[:1] != "/" else source
            self.source = self.resolve(absolute)
            mode = os.stat(self.reach(self.source)).st_mode
            if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
                raise OSError(errno.EINVAL, "it is neither a folder nor a regular file")
            self.root, self.only = self.source, None
            if stat.S_ISREG(mode):
                folder, self.only = os.path.split(absolute)
                self.root = self.resolve(folder)
                self.source = os.path.join(self.root, self.only)
        except OSError as error:
            self.close()
            raise unusable_source(source, error) from None

    def close(self) -> None:
        if self._beneath >= 0:
            os.close(self._beneath)
        self._beneath = -1

    def excludes(self, path: str) -> bool:
        return path in self.excluded

    def reach(self, real: str) -> str:
        """The path that opens `real` without going through our mount, here or in a helper."""
        if self.cover is not None and within(real, self.cover):
            return f"/proc/{os.getpid()}/fd/{self._beneath}/.{real[len(self.cover) :]}"
        for point, beneath in self.detours.items():
            if within(real, point):
                return beneath + real[len(point) :]
        return real

    def resolve(self, path: str, real: str = "/") -> str:
        """`os.path.realpath` from a real folder, as if without our mount. The file must exist."""
        links = 0
        pending = path.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                real = os.path.dirname(real) if name == ".." else real
                continue
            step = os.path.join(real, name)
            if step in self.held_links or not stat.S_ISLNK(os.lstat(self.reach(step)).st_mode):
                real = self.held_links.get(step, step)
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            target = os.readlink(self.reach(step))
            real = "/" if target.startswith("/") else real
            pending += target.split("/")[::-1]
        return real

    def real(self, path: str) -> str:
        return self.resolve(f"{self.root}/{path}")

    def place(self, path: str) -> str:
        """As `locate`, for a path that may be missing. The kernel is left to follow its links."""
        return self.reach(f"{self.root}/{path}")

    def locate(self, path: str) -> str:
        """What to open for a path in the source."""
        return self.reach(self.real(path))


def unusable_source(source: str, error: OSError) -> Error:
    """Raises a better error instead, if the source is a URL."""
    refuse_url(source)
    advice = "Give a readable folder of shards, or one shard."
    if error.errno == errno.ENOTCONN:
        advice = f"A dead mount covers it: run `tfrecordfs unmount {quote(source)}`."
    return Error(source, f"can't read the source: {cause_of(error)}", advice)
