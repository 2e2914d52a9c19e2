"""The overlay for a job that writes into the source itself.

The job sees all that is not fixed as it is now, apart from what `showing` keeps from it, which also
has to be safe from it. A shard that is an output is the view's for as long as it is as it was
indexed. Any thread may call.
"""

import errno
import os
import stat
from collections import Counter
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from tfrecordfs.index.base.paths import join, split, with_folders_above, within
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.vfs.view.contents import Contents
from tfrecordfs.vfs.view.view import View

from .links import Links, at_last_alias, without_aliases
from .outputs import Outputs
from .overlay import Entries, Entry, Overlay, Protected
from .pins import Spot
from .showing import Showing
from .storage import Descriptor, Place


class _Loose(NamedTuple):
    """The outputs that some contents take for the dataset, and the folders with only those."""

    contents: Contents | None
    paths: frozenset[str]


class InSource(Overlay):
    def __init__(self, view: View, is_in_place: bool) -> None:
        """`is_in_place` says that the job finds the mount at the source's own path."""
        links = view.contents.catalog.listing.links
        super().__init__(view, [view.tree.source, *links.values()])
        self._is_in_place = is_in_place
        self._links = Links(view, is_in_place)
        self._outputs = Outputs(self._top)
        self._outputs.sweep(self._tree)
        # The job writes through these links without us, so whatever appears there may be its own.
        for link in links.keys() - view.contents.roles.folders_above_shards:
            self._outputs.add(f"{link}/")
        self._showing = Showing(view, self._outputs)
        self._loose = _Loose(None, frozenset())
        self._loose_paths()
        self._reopening = Counter[str]()  # outputs that are about to be opened for writing
        self._withheld: set[str] = set()  # what was left out of a listing that the job has seen

    def in_view(self, path: str) -> str | None:
        """A link is the job's, and the view has the folder that it leads to under its alias."""
        plain = without_aliases(path)
        return plain if self._links.with_aliases(plain) == path else None

    def is_fixed(self, path: str) -> bool:
        viewed = self.in_view(path)
        if viewed is None or not self._is_of_dataset(viewed):
            return False
        return viewed not in self._loose_paths()

    # Looking

    def stat(self, spot: Spot) -> os.stat_result | None:
        found = self.place(spot).stat()
        if spot.is_pinned or stat.S_ISDIR(found.st_mode):
            return found
        if self._is_still_served(spot.path, found):
            return None
        if self._showing.is_hidden(without_aliases(spot.path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return found

    def entries(self, path: str, opened: Descriptor | None) -> Entries:
        names, folder = self._listed_by_view(path), without_aliases(path)
        found: Entries = {name: None for name in names if self.is_fixed(join(path, name))}
        real = {entry.name: Entry.of(entry) for entry in self._scan(path, opened)}
        unlisted = self._showing.unlisted(join(folder, name) for name in real)
        self._withheld |= unlisted
        found |= {name: each for name, each in real.items() if join(folder, name) not in unlisted}
        return found

    def link_text(self, spot: Spot) -> str:
        """A relative link that leads out of the source would be broken in a mount elsewhere."""
        path = without_aliases(spot.path)
        text = self._links.text_for(path, super().link_text(spot))
        absolute = os.path.normpath(os.path.join(self._top, split(path)[0], text))
        is_right = self._is_in_place or path in self._outputs or within(absolute, self._top)
        return text if is_right else absolute

    # What may be changed

    def for_making(self, spot: Spot) -> Place:
        return self._unless_of_dataset(spot)

    def for_replacing(self, spot: Spot) -> Place:
        """A job that has listed the folder may take an unlisted file's name to be free."""
        path, place = without_aliases(spot.path), self._unless_of_dataset(spot)
        is_misled = path in self._withheld and self._showing.unlisted([path])
        if place.exists() and (is_misled or self._showing.is_hidden(path)):
            raise Protected(path, is_hidden=True)
        return place

    def for_writing(self, spot: Spot, flags: int) -> Place:
        """A file that is opened only to be written, and not at its end, is being overwritten."""
        path, appends = without_aliases(spot.path), flags & os.O_APPEND
        if flags & os.O_EXCL:
            return self.for_making(spot)
        if flags & os.O_TRUNC or (flags & os.O_WRONLY and not appends):
            return self.for_replacing(spot)
        place = self._unless_of_dataset(spot)
        is_harmless = appends and not self._showing.is_unchecked_shard(path)
        if not is_harmless and place.exists() and self._showing.is_hidden(path):
            raise Protected(path, is_hidden=True)
        return place

    def for_attributes(self, spot: Spot) -> Place:
        is_folder = self.in_view(spot.path) in self._view.contents.roles.folders_above_shards
        return self.place(spot) if is_folder else self._unless_a_served_link(spot)

    def for_removing(self, spot: Spot) -> Place:
        return self._unless_of_dataset(spot)

    def _unless_of_dataset(self, spot: Spot) -> Place:
        if self.is_fixed(spot.path):
            raise Protected(spot.path)
        place = self.place(spot)
        if self._tree.excludes(without_aliases(spot.path)) and self._holds_a_shard(place):
            raise Protected(spot.path)
        return place

    def _unless_a_served_link(self, spot: Spot) -> Place:
        """The job may remove its link to a shard, but the shard is not the job's."""
        found = (place := self._unless_of_dataset(spot)).stat()
        if stat.S_ISLNK(found.st_mode) and self._is_still_served(spot.path, found):
            raise Protected(spot.path)
        return place

    def _holds_a_shard(self, place: Place) -> bool:
        """A shard may be a link to a file that is excluded, and so is not fixed itself."""
        with suppress(FileNotFoundError):
            found, files = place.stat(), self._view.contents.catalog.listing.files
            inner = (os.lstat(os.fspath(place) + each) for each in place.all_below())
            inodes = {each.st_ino for each in (found, *inner)}
            for path in (path for path, each in files.items() if each.inode in inodes):
                is_fixed = self.is_fixed(self._links.with_aliases(path))
                if is_fixed and os.stat(self._tree.locate(path)).st_dev == found.st_dev:
                    return True
        return False

    # What has been changed

    def take_over(self, spot: Spot, flags: int) -> None:
        self._unless_a_served_link(spot)
        super().take_over(spot, flags)
        self._reopening[without_aliases(spot.path)] += 1

    def note_open(self, path: str) -> None:
        """From now on its pin keeps it the job's."""
        if self._reopening:
            self._reopening -= Counter([without_aliases(path)])

    def note_name(self, path: str) -> None:
        plain = without_aliases(path)
        if not self._tree.excludes(split(plain)[0]):  # which is all the job's anyway
            self._outputs.add(plain)

    def note_rename(self, old: str, new: str, place: Place) -> None:
        old, new = without_aliases(old), without_aliases(new)
        self.note_name(new)
        self.note_removal(old)
        for inner in place.all_below():
            if self._outputs.has_now(old + inner) or self._tree.excludes(old):
                self.note_name(new + inner)
                self.note_removal(old + inner)

    def note_removal(self, path: str) -> None:
        plain = without_aliases(path)
        if self._outputs.has_now(plain) and not os.path.lexists(self._tree.place(plain)):
            self._outputs.discard(plain)

    def _start_of(self, path: str) -> tuple[str, str]:
        link, rest = at_last_alias(path)
        return self._tree.real(link) if link else self._top, rest

    def _is_still_served(self, path: str, found: os.stat_result) -> bool:
        viewed, catalog = self.in_view(path), self._view.contents.catalog
        if viewed is None or viewed in self._reopening or viewed not in catalog.rows:
            return False
        if stat.S_ISLNK(found.st_mode):  # one that leads out of the view can't be left a link
            with suppress(OSError):
                if not within(real := self._tree.real(viewed), self._top):
                    found = os.stat(self._tree.reach(real))
        indexed, now = catalog.listing.files[viewed], Stat.of(found)
        is_same = indexed.signature.matches(now.signature) and indexed.mode == now.mode
        row, contents = catalog.rows[viewed], self._view.contents
        # A log that is whole stays the real file, so that its readers see it grow.
        is_whole = row.intact and not row.patches
        is_altered = not is_whole if viewed in contents.roles.logs else row.has_records
        return is_same and ((row.is_shard and is_altered) or viewed in contents.sidecars)

    def _loose_paths(self) -> frozenset[str]:
        """An output stays loose when it is removed, or the view would serve it again."""
        contents, (known, earlier) = self._view.contents, self._loose
        if contents is known:
            return earlier
        roles = contents.roles
        shards = [*chain(*(each.paths for each in roles.sets), contents.catalog.failures)]
        outputs = {path for path in (*earlier, *self._outputs) if self._is_of_dataset(path)}
        if self._outputs.whole_folders:
            outputs.update(filter(self._outputs.__contains__, (*shards, *contents.sidecars)))
        outputs -= roles.folders_above_shards
        if outputs:
            above = with_folders_above({split(path)[0] for path in shards if path not in outputs})
            outputs |= roles.folders_above_shards - above
        self._loose = _Loose(contents, paths := frozenset(outputs))
        return paths
