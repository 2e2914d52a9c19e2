"""Lists a source: every file and folder, with its attributes. Links appear as what they lead to."""

import os
import stat
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import compress
from operator import not_
from typing import NamedTuple

from tfrecordfs.index.base.columns import Texts, compact
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.mounts import OUR_TYPE, mounts
from tfrecordfs.index.base.paths import ORIGINALS, join, within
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
    children: dict[str, Texts]  # the names of each folder's files and folders, sorted
    failures: dict[str, str]  # what could not be looked at, and why
    links: dict[str, str]  # those of the folders that are links, with their real paths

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
            is_link = os.path.islink(tree.place(path))
            if is_link or not isinstance(error, FileNotFoundError):
                failures[path] = cause_of(error)
    top = Stat.of(os.stat(tree.reach(tree.root)))
    return Listing(Table(Stat).changed(files), {"": top}, {"": Texts(sorted(files))}, failures, {})


class _Walk:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        views = {mount.point for mount in mounts() if mount.type == OUR_TYPE}
        self._hidden = (tree.hidden | views) - {tree.root, *tree.detours}
        self._paths = Texts()
        self._columns = [array("Q") for _ in Stat._fields]
        self._one_by_one: dict[str, Stat] = {}  # the files that the fast path left
        self._listing = Listing(Table(Stat), {}, {}, {}, {})

    def run(self) -> Listing:
        self._descend("", self._tree.root, ())
        columns = [compact(self._columns.pop(0)) for _ in Stat._fields]
        files = Table(Stat, self._paths, columns).changed(self._one_by_one)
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
            files, stats, others = _lstat_regular(fd, self._names(folder, real, fd))
            odd, inner = self._follow_all(folder, real, fd, others)
        finally:
            os.close(fd)
        # Files and folders are taken in the order of their paths, which spares the table a sort.
        taken = 0
        for name, target in sorted(inner, key=lambda each: each[0] + "/"):
            if target in self._hidden or any(within(visited, target) for visited in above):
                continue  # a link to a folder above would repeat the tree without end
            before = bisect_left(files, name + "/")
            self._take(folder, files, stats, slice(taken, before))
            taken = before
            try:
                self._descend(join(folder, name), target, above)
                odd.append(name)
                if target != os.path.join(real, name):
                    self._listing.links[join(folder, name)] = target
            except OSError as error:
                self._listing.failures[join(folder, name)] = cause_of(error)
        self._take(folder, files, stats, slice(taken, None))
        self._listing.folders[folder] = own
        self._listing.children[folder] = Texts(sorted(files + odd))

    def _take(self, folder: str, names: list[str], stats: "list[array[int]]", part: slice) -> None:
        if some := names[part]:
            self._paths.extend(map(join(folder, "").__add__, some))
            for whole, column in zip(self._columns, stats, strict=True):
                whole.extend(column[part])

    def _names(self, folder: str, real: str, fd: int) -> list[str]:
        prefix = join(folder, "")
        skipped = {os.path.basename(path) for path in self._hidden if os.path.dirname(path) == real}
        names = sorted(os.listdir(fd))
        if ORIGINALS in names:
            skipped.add(ORIGINALS)
        if skipped or self._tree.has_excludes:
            names = [n for n in names if n not in skipped and not self._tree.excludes(prefix + n)]
        return names

    def _follow_all(
        self, folder: str, real: str, fd: int, others: list[str]
    ) -> tuple[list[str], list[tuple[str, str]]]:
        """Take in what the fast path left. Returns the files, and the folders with their places."""
        prefix, files, inner = join(folder, ""), [], []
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

    def _follow(self, fd: int, real: str, name: str) -> tuple[Stat, str]:
        found, target = os.lstat(name, dir_fd=fd), os.path.join(real, name)
        if stat.S_ISLNK(found.st_mode):
            target = self._tree.resolve(target)
            found = os.stat(self._tree.reach(target))
        return Stat.of(found), target


def _lstat_regular(fd: int, names: list[str]) -> "tuple[list[str], list[array[int]], list[str]]":
    """The fast path, which makes no object for each file.

    Returns the names of the regular files, their fields as columns, and the names that it left.
    """
    taken: list[str] = []
    left: list[str] = []
    found = [array("Q") for _ in Stat._fields]
    if not NATIVE:
        return taken, found, names
    for some, stats in _lstat_many(fd, names):
        columns: list[Iterable[int]] = [stats[at::_FIELDS] for at in range(_FIELDS)]
        if all(regular := list(map(stat.S_ISREG, columns[_MODE]))):
            taken += some
        else:
            taken += compress(some, regular)
            left += compress(some, map(not_, regular))
            columns = [compress(column, regular) for column in columns]
        for whole, part in zip(found, columns, strict=True):
            whole.extend(part)
    return taken, found, left


def _lstat_many(fd: int, names: list[str]) -> Iterator[tuple[list[str], "array[int]"]]:
    """Yields some names at a time, with the fields of each one's `Stat` in one flat array.

    All the fields are zero where `lstat` fails, or where a time does not fit in 64 bits.
    """
    from ._lstat import lstat_all

    def look(some: list[str]) -> tuple[list[str], "array[int]"]:
        return some, array("Q", lstat_all(fd, os.fsencode("\0".join(some))))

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
