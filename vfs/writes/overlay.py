"""Decides whether a path is the view's or the job's, and where the job's are kept.

A path is *fixed* if it is a shard, a sidecar that the view corrects, or a folder with those below
it, and is no output. Fixed paths are always the view's, can't be changed, and are found
without touching storage. The rest depends on the folder that `--writes` names: `in_source` is for
the source itself, and `apart` for any other. Any thread may call.
"""

import errno
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tfrecordfs.index.base.paths import DRAFT, join, split
from tfrecordfs.vfs.view.view import View

from .pins import Spot
from .storage import Descriptor, Place, Storage


class Protected(OSError):
    """A change to the dataset, or one that would destroy a file that the job was not shown."""

    def __init__(self, path: str = "", is_hidden: bool = False) -> None:
        cause = "the view hides it" if is_hidden else "it belongs to the dataset"
        super().__init__(errno.EROFS, cause)
        self.path = path
        self.is_hidden = is_hidden


class Entry(NamedTuple):
    """What a listing says of one of the job's files."""

    inode: int
    type: int  # as in `st_mode`, or 0 if it is an unusual one

    @classmethod
    def of(cls, entry: os.DirEntry[str]) -> "Entry":
        if entry.is_symlink():
            return cls(entry.inode(), stat.S_IFLNK)
        if entry.is_dir():
            return cls(entry.inode(), stat.S_IFDIR)
        return cls(entry.inode(), stat.S_IFREG if entry.is_file() else 0)


Entries = dict[str, Entry | None]  # by name, with None for what is the view's


class Overlay(ABC):
    def __init__(self, view: View, folders: list[str]) -> None:
        """`folders` are the real paths of all that may be written to. The first is the top."""
        self._view = view
        self._tree = view.tree
        self._top = folders[0]
        self._storage = Storage(self._tree, folders, view.options.wait)

    # These two touch no storage.

    def in_view(self, path: str) -> str | None:
        """What the view would call a path of the mount, or None if it can't be the view's."""
        return path

    def is_fixed(self, path: str) -> bool:
        return self._is_of_dataset(path)

    # Looking

    def place(self, spot: Spot, waits: bool = True) -> Place:
        """Where a path of the job's is kept."""
        if spot.base and spot.is_pinned:
            return Place(spot.base)
        top, rest = self._start_of(spot.path)
        real = os.path.join(top, rest) if rest else top
        point = self._storage.point_above(real)
        way = real[len(point) :].lstrip("/")
        if spot.base and len(spot.rest) <= len(way):  # no other mount lies in between
            start, way = spot.base, spot.rest
        else:
            start = self._storage.enter(point, waits)
        folder, name = split(way)
        return Place(start.below(folder), name or ".")

    @abstractmethod
    def stat(self, spot: Spot) -> os.stat_result | None:
        """For a path that is not fixed. None if the view has to answer."""

    @abstractmethod
    def entries(self, path: str, opened: Descriptor | None) -> Entries:
        """What a folder lists. If it is the job's, it is `opened` already."""

    def link_text(self, spot: Spot) -> str:
        return os.readlink(self.place(spot))

    def behind(self, path: str, is_folder: bool) -> Descriptor:
        """Opens the real file of something that the view serves, to lock it or to sync it."""
        if is_folder:
            with suppress(FileNotFoundError):
                return Descriptor(self.place(Spot(path)), os.O_RDONLY | os.O_DIRECTORY)
        return Descriptor(self._tree.locate(path), os.O_RDONLY | os.O_NONBLOCK)

    # What may be changed. Each of these returns the `place` of a path, or raises `Protected`.

    @abstractmethod
    def for_making(self, spot: Spot) -> Place:
        """For a call that fails if the name is taken."""

    @abstractmethod
    def for_replacing(self, spot: Spot) -> Place:
        """To put another file in its place."""

    @abstractmethod
    def for_writing(self, spot: Spot, flags: int) -> Place:
        """To open it with these flags."""

    @abstractmethod
    def for_attributes(self, spot: Spot) -> Place:
        """To change its size, mode, owner or times, or to give it another name as well."""

    @abstractmethod
    def for_removing(self, spot: Spot) -> Place:
        """To remove it, or to rename it."""

    # What has been changed

    def take_over(self, spot: Spot, flags: int) -> None:
        """Make a file of the view the job's, because it is about to be opened with these flags."""
        self.for_writing(spot, flags)

    def note_open(self, path: str) -> None:
        """The job has opened it to change it, or has failed to."""

    def note_name(self, path: str) -> None:
        """The job is making it. No other rank must meet it before this is known."""

    def note_rename(self, old: str, new: str, place: Place) -> None:
        """The job has renamed it, and `place` has it now."""

    def note_removal(self, path: str) -> None:
        """It may be gone."""

    def _start_of(self, path: str) -> tuple[str, str]:
        """A real folder, and the way from there."""
        return self._top, path

    def _is_of_dataset(self, viewed: str) -> bool:
        contents = self._view.contents
        if viewed in contents.sidecars or viewed in contents.roles.folders_above_shards:
            return True
        return contents.roles.is_data(viewed)

    def _listed_by_view(self, path: str) -> list[str]:
        contents, folder = self._view.contents, self.in_view(path)
        is_there = folder is not None and folder in contents.catalog.listing.children
        return contents.names(folder or "") if is_there else []

    def _scan(self, path: str, opened: Descriptor | None) -> Iterator[os.DirEntry[str]]:
        """The real entries of a folder, but for those that are fixed, and for our drafts."""
        with suppress(FileNotFoundError):
            place = Place(opened) if opened else self.place(Spot(path))
            with os.scandir(place) as entries:
                for entry in entries:
                    if not (self.is_fixed(join(path, entry.name)) or entry.name.startswith(DRAFT)):
                        yield entry
