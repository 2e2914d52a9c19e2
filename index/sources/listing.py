"""Lists a source: every file and folder, with its attributes. Links appear as what they lead to."""

import os
import stat
from collections.abc import Collection
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.mounts import OUR_TYPE, mounts
from tfrecordfs.index.base.paths import ORIGINALS, join, within

from .attributes import Stat
from .tree import Tree, unusable_source

MAX_DEPTH = 100


class Listing(NamedTuple):
    """Paths are relative to the source, and the top folder is ""."""

    files: dict[str, Stat]
    folders: dict[str, Stat]
    children: dict[str, list[str]]  # the names of each folder's files and folders, sorted
    failures: dict[str, str]  # what could not be looked at, and why
    links: dict[str, str]  # those of the folders that are links, with their real paths
    is_whole: bool = True  # else only some files were asked about

    def special_files(self) -> set[str]:
        """FIFOs, sockets and devices."""
        return {path for path, found in self.files.items() if not stat.S_ISREG(found.mode)}


def list_source(tree: Tree, only: Collection[str] | None = None) -> Listing:
    """With `only`, just those files are looked at, and no folder is listed."""
    try:
        if only is None and tree.only is None:
            return _Walk(tree).run()
        return _list_files(tree, [tree.only] if tree.only else only or ())
    except OSError as error:
        raise unusable_source(tree.source, error) from None


def _list_files(tree: Tree, paths: Collection[str]) -> Listing:
    files, failures = {}, {}
    for path in paths:
        is_possible = path.partition("/")[0] not in ("", "..") and "\0" not in path
        if not is_possible or (not tree.only and tree.excludes(path)):
            continue
        try:
            if not stat.S_ISDIR((found := os.stat(tree.locate(path))).st_mode):
                files[path] = Stat.of(found)
        except OSError as error:
            if tree.only:
                raise
            is_link = os.path.islink(tree.place(path))
            if is_link or not isinstance(error, FileNotFoundError):
                failures[path] = cause_of(error)
    top = Stat.of(os.stat(tree.reach(tree.root)))
    return Listing(files, {"": top}, {"": sorted(files)}, failures, {}, is_whole=False)


class _Walk:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        views = {mount.point for mount in mounts() if mount.type == OUR_TYPE}
        self._hidden = (tree.hidden | views) - {tree.root, *tree.detours}
        self._listing = Listing({}, {}, {}, {}, {})

    def run(self) -> Listing:
        self._descend("", self._tree.root, ())
        return self._listing

    def _descend(self, folder: str, real: str, above: tuple[str, ...]) -> None:
        """`above` has the real paths of the folders on the way here."""
        if len(above) > MAX_DEPTH:
            cause = f"folders are nested more than {MAX_DEPTH} deep"
            raise Error(
                os.path.join(self._tree.root, folder), cause, "Leave it out with --exclude."
            )
        above = (*above, real)
        names, inner = [], []
        fd = os.open(self._tree.reach(real), os.O_RDONLY | os.O_DIRECTORY)
        try:
            own = Stat.of(os.fstat(fd))
            for name in self._names(folder, real, fd):
                try:
                    found, link = self._follow(fd, real, name)
                except OSError as error:
                    self._listing.failures[join(folder, name)] = cause_of(error)
                    continue
                if stat.S_ISDIR(found.mode):
                    inner.append((name, link))
                else:
                    names.append(name)
                    self._listing.files[join(folder, name)] = found
        finally:
            os.close(fd)
        for name, link in inner:
            path, target = join(folder, name), link or os.path.join(real, name)
            if target in self._hidden or any(within(visited, target) for visited in above):
                continue  # a link to a folder above would repeat the tree without end
            try:
                self._descend(path, target, above)
            except OSError as error:
                self._listing.failures[path] = cause_of(error)
                continue
            names.append(name)
            if link:
                self._listing.links[path] = link
        self._listing.folders[folder] = own
        self._listing.children[folder] = sorted(names)

    def _names(self, folder: str, real: str, fd: int) -> list[str]:
        skipped = {os.path.basename(path) for path in self._hidden if os.path.dirname(path) == real}
        skipped.add(ORIGINALS)
        names = sorted(name for name in os.listdir(fd) if name not in skipped)
        return [name for name in names if not self._tree.excludes(join(folder, name))]

    def _follow(self, fd: int, real: str, name: str) -> tuple[Stat, str]:
        """The attributes of what a name leads to, and if it is a link, the real path of that."""
        found = os.lstat(name, dir_fd=fd)
        if not stat.S_ISLNK(found.st_mode):
            return Stat.of(found), ""
        target = self._tree.resolve(os.path.join(real, name))
        return Stat.of(os.stat(self._tree.reach(target))), target
