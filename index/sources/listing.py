"""Lists a source: every file and folder, with its attributes. Links appear as what they lead to."""

import os
import stat
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import compress
from operator import not_
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.mounts import OUR_TYPE, mounts
from tfrecordfs.index.base.paths import join, within
from tfrecordfs.index.base.table import Table
from tfrecordfs.index.records.loops import NATIVE

from .attributes import Stat
from .tree import Tree, unusable_source

MAX_DEPTH = 100

_NAMES_PER_CALL = 1000
_THREADS = 4  # on a network filesystem they mostly wait, so this is not the number of cores
_FIELDS, _MODE = len(Stat._fields), Stat._fields.index("mode")


class Listing(NamedTuple):
    """Paths are relative to the source, and the top folder is ""."""

    files: Table[Stat]
    folders: dict[str, Stat]
    children: dict[str, list[str]]  # the names of each folder's files and folders, sorted
    failures: dict[str, str]  # what could not be looked at, and why

    def special_files(self) -> set[str]:
        """FIFOs, sockets and devices."""
        return self.files.where("mode", lambda mode: not stat.S_ISREG(mode))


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
            is_link = os.path.islink(tree.reach(f"{tree.root}/{path}"))
            if is_link or not isinstance(error, FileNotFoundError):
                failures[path] = cause_of(error)
    top = Stat.of(os.stat(tree.reach(tree.root)))
    return Listing(Table(Stat).changed(files), {"": top}, {"": sorted(files)}, failures)


class _Walk:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        views = {mount.point for mount in mounts() if mount.type == OUR_TYPE}
        self._hidden = (tree.hidden | views) - {tree.root}
        self._paths: list[str] = []
        self._columns = [array("Q") for _ in Stat._fields]
        self._one_by_one: dict[str, Stat] = {}  # the files that the fast path left
        self._listing = Listing(Table(Stat), {}, {}, {})

    def run(self) -> Listing:
        self._descend("", self._tree.root, ())
        files = Table(Stat, self._paths, self._columns).changed(self._one_by_one)
        return self._listing._replace(files=files)

    def _descend(self, folder: str, real: str, above: tuple[str, ...]) -> None:
        if len(above) > MAX_DEPTH:
            cause = f"folders are nested more than {MAX_DEPTH} deep"
            raise Error(
                os.path.join(self._tree.root, folder), cause, "Leave it out with --exclude."
            )
        above = (*above, real)
        fd = os.open(self._tree.reach(real), os.O_RDONLY | os.O_DIRECTORY)
        try:
            own = Stat.of(os.fstat(fd))
            names, inner = self._list(folder, real, fd)
        finally:
            os.close(fd)
        for name, target in inner:
            if target in self._hidden or any(within(visited, target) for visited in above):
                continue  # a link to a folder above would repeat the tree without end
            try:
                self._descend(join(folder, name), target, above)
                names.append(name)
            except OSError as error:
                self._listing.failures[join(folder, name)] = cause_of(error)
        self._listing.folders[folder] = own
        self._listing.children[folder] = sorted(names)

    def _list(self, folder: str, real: str, fd: int) -> tuple[list[str], list[tuple[str, str]]]:
        """Take in one folder's files. Returns their names, and its folders' names and places."""
        prefix = join(folder, "")
        skipped = {os.path.basename(path) for path in self._hidden if os.path.dirname(path) == real}
        names = sorted(os.listdir(fd))
        if skipped or self._tree.has_excludes:
            names = [n for n in names if n not in skipped and not self._tree.excludes(prefix + n)]
        files, others = self._take_regular(fd, names)
        self._paths += [prefix + name for name in files] if prefix else files
        inner = []
        for name in others:
            try:
                found, target = self._follow(fd, real, name)
            except OSError as error:
                self._listing.failures[prefix + name] = cause_of(error)
                continue
            if stat.S_ISDIR(found.mode):
                inner.append((name, target))
            else:
                self._one_by_one[prefix + name] = found
                files.append(name)
        return files, inner

    def _take_regular(self, fd: int, names: list[str]) -> tuple[list[str], list[str]]:
        """The fast path: add regular files straight to the columns, with no object for each.

        Returns the names that it took, and those that it left.
        """
        if not NATIVE:
            return [], names
        taken: list[str] = []
        left: list[str] = []
        for some, stats in _lstat_many(fd, names):
            columns: list[Iterable[int]] = [stats[at::_FIELDS] for at in range(_FIELDS)]
            if all(regular := list(map(stat.S_ISREG, columns[_MODE]))):
                taken += some
            else:
                taken += compress(some, regular)
                left += compress(some, map(not_, regular))
                columns = [compress(column, regular) for column in columns]
            for whole, part in zip(self._columns, columns, strict=True):
                whole.extend(part)
        return taken, left

    def _follow(self, fd: int, real: str, name: str) -> tuple[Stat, str]:
        found, target = os.lstat(name, dir_fd=fd), os.path.join(real, name)
        if stat.S_ISLNK(found.st_mode):
            target = self._tree.resolve(target)
            found = os.stat(self._tree.reach(target))
        return Stat.of(found), target


def _lstat_many(fd: int, names: list[str]) -> Iterator[tuple[list[str], "array[int]"]]:
    """Yields some names at a time, with the fields of each one's `Stat` in one flat array.

    All the fields are zero where `lstat` fails, or where a time does not fit in 64 bits.
    """
    from tfrecordfs.index.records._native import lstat_all

    def look(some: list[str]) -> tuple[list[str], "array[int]"]:
        text = "\0".join(some)
        # Splitting makes new strings that lie side by side in memory, in sorted order. Every later
        # pass over the names is then twice as fast.
        return text.split("\0"), array("Q", lstat_all(fd, os.fsencode(text)))

    calls = [names[at : at + _NAMES_PER_CALL] for at in range(0, len(names), _NAMES_PER_CALL)]
    results: Iterator[tuple[list[str], array[int]]] = map(look, calls)
    with ExitStack() as threads:
        if len(calls) > 1:
            with suppress(RuntimeError):  # there is no pool once the main thread has ended
                from concurrent.futures import ThreadPoolExecutor

                pool = ThreadPoolExecutor(_THREADS, "lstat")
                threads.callback(pool.shutdown, cancel_futures=True)
                results = pool.map(look, calls)
        yield from results
