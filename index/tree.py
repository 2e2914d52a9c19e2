"""The source folder: walking it, and reaching its files without going through our own mount.

A mount may cover the source, or a place that a link in it leads to. So the folder under the mount
point is held open, links are resolved here and not by the kernel, and paths under the mount point
are reached through that descriptor. Any thread may call.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable
from fnmatch import translate
from typing import NamedTuple

from .errors import Error, cause_of
from .mounts import OUR_TYPE, mounts, within
from .names import join
from .source import Stat
from .text import quote

MAX_DEPTH = 100
_MAX_LINKS = 40


class Cover(NamedTuple):
    point: str  # the real path of a mount point, in use or about to be
    beneath: str  # a path that opens the folder under it


class Listing(NamedTuple):
    """Paths are relative to the source, and the top folder is ""."""

    files: dict[str, Stat]
    folders: dict[str, Stat]
    children: dict[str, list[str]]  # the names of each folder's files and folders, sorted
    failures: dict[str, str]  # what could not be looked at, and why


class Tree:
    def __init__(self, source: str, exclude: Iterable[str] = (), cover: Cover | None = None):
        patterns = [translate(glob.removeprefix("./").rstrip("/")) for glob in exclude]
        self._excluded = re.compile("|".join(patterns)).match if patterns else None
        self.cover = cover.point if cover else None
        self._beneath = os.open(cover.beneath, os.O_PATH | os.O_DIRECTORY) if cover else -1
        self.hidden = {self.cover} if self.cover else set()
        try:
            absolute = os.path.join(os.getcwd(), source) if source[:1] != "/" else source
            self.source = self.resolve(absolute)
            mode = os.stat(self.reach(self.source)).st_mode
            if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
                raise OSError(errno.EINVAL, "it is neither a folder nor a regular file")
            self.root, self._only = self.source, None
            if stat.S_ISREG(mode):
                folder, self._only = os.path.split(absolute)
                self.root = self.resolve(folder)
                self.source = os.path.join(self.root, self._only)
        except OSError as error:
            self.close()
            raise _unusable(source, error) from None

    def close(self) -> None:
        if self._beneath >= 0:
            os.close(self._beneath)
        self._beneath = -1

    def excludes(self, path: str) -> bool:
        """Whether a pattern matches the path or name of the file, or of a folder above it."""
        while path and self._excluded:
            folder, _, name = path.rpartition("/")
            if self._excluded(path) or self._excluded(name):
                return True
            path = folder
        return False

    def reach(self, real: str) -> str:
        """A path by which this process, or a helper, opens what `real` is without our mount."""
        if self.cover is None or not within(real, self.cover):
            return real
        return f"/proc/{os.getpid()}/fd/{self._beneath}/.{real[len(self.cover) :]}"

    def resolve(self, absolute: str) -> str:
        """`os.path.realpath`, as it would be without our mount. The file must exist."""
        real, links = "/", 0
        pending = absolute.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                real = os.path.dirname(real) if name == ".." else real
                continue
            step = os.path.join(real, name)
            if not stat.S_ISLNK(os.lstat(self.reach(step)).st_mode):
                real = step
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            target = os.readlink(self.reach(step))
            real = "/" if target.startswith("/") else real
            pending += target.split("/")[::-1]
        return real

    def real(self, path: str) -> str:
        return self.resolve(f"{self.root}/{path}")

    def locate(self, path: str) -> str:
        """What to open for a path in the source."""
        return self.reach(self.real(path))

    def walk(self) -> Listing:
        listing = Listing({}, {}, {}, {})
        views = {mount.point for mount in mounts() if mount.type == OUR_TYPE}
        try:
            if self._only is None:
                self._walk("", self.root, (), (self.hidden | views) - {self.root}, listing)
            else:
                listing.folders[""] = Stat.of(os.stat(self.reach(self.root)))
                listing.files[self._only] = Stat.of(os.stat(self.locate(self._only)))
                listing.children[""] = [self._only]
        except OSError as error:
            raise _unusable(self.source, error) from None
        return listing

    def _walk(
        self, folder: str, real: str, above: tuple[str, ...], hidden: set[str], listing: Listing
    ) -> None:
        if len(above) > MAX_DEPTH:
            cause = f"folders are nested more than {MAX_DEPTH} deep"
            raise Error(os.path.join(self.root, folder), cause, "Leave it out with --exclude.")
        above = (*above, real)
        skipped = {os.path.basename(path) for path in hidden if os.path.dirname(path) == real}
        names, inner, prefix = [], [], join(folder, "")
        fd = os.open(self.reach(real), os.O_RDONLY | os.O_DIRECTORY)
        try:
            own = Stat.of(os.fstat(fd))
            for name in sorted(os.listdir(fd)):
                path = prefix + name
                if name in skipped or (self._excluded and self.excludes(path)):
                    continue
                try:
                    found, target = os.lstat(name, dir_fd=fd), None
                    if stat.S_ISLNK(found.st_mode):
                        target = self.resolve(os.path.join(real, name))
                        found = os.stat(self.reach(target))
                except OSError as error:
                    listing.failures[path] = cause_of(error)
                    continue
                if stat.S_ISDIR(found.st_mode):
                    inner.append((name, target or os.path.join(real, name)))
                else:
                    listing.files[path] = Stat.of(found)
                    names.append(name)
        finally:
            os.close(fd)
        for name, target in inner:
            if target in hidden or any(within(visited, target) for visited in above):
                continue  # a link to a folder above would repeat the tree without end
            try:
                self._walk(join(folder, name), target, above, hidden, listing)
                names.append(name)
            except OSError as error:
                listing.failures[join(folder, name)] = cause_of(error)
        listing.folders[folder] = own
        listing.children[folder] = sorted(names) if inner else names


def _unusable(source: str, error: OSError) -> Error:
    advice = "Give a readable folder of shards, or one shard."
    if error.errno == errno.ENOTCONN:
        advice = f"A dead mount covers it: run `tfrecordfs unmount {quote(source)}`."
    return Error(source, f"can't read the source: {cause_of(error)}", advice)
