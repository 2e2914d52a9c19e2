"""The overlay for a job that writes into the source itself.

The job sees all that is not fixed as it is now, so what the view would hide or leave unlisted has
to be kept from it here, and be safe from it too. A shard that is an output is the view's for as
long as it is as it was indexed. Any thread may call.
"""

import errno
import os
from contextlib import suppress

from tfrecordfs.index.base.paths import join, split, within
from tfrecordfs.index.classify.names import is_shard_name
from tfrecordfs.index.classify.strays import is_found_by_listing
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.vfs.view.view import View

from .links import Links, at_last_alias, without_aliases
from .outputs import Outputs
from .overlay import Entries, Entry, Overlay, Protected
from .pins import Spot
from .storage import Descriptor, Place


class InSource(Overlay):
    def __init__(self, view: View, is_in_place: bool) -> None:
        """`is_in_place` says that the job finds the mount at the source's own path."""
        links = view.contents.catalog.listing.links
        super().__init__(view, [view.dataset.tree.source, *links.values()])
        self._is_in_place = is_in_place
        self._links = Links(view, is_in_place)
        self._outputs = Outputs(self._tree)
        self._changed: set[str] = set()  # the indexed outputs that the job has begun to change
        self._withheld: set[str] = set()  # what was left out of a listing that the job has seen

    def in_view(self, path: str) -> str | None:
        """A link is the job's, and the view has the folder that it leads to under its alias."""
        plain = without_aliases(path)
        return plain if self._links.with_aliases(plain) == path else None

    def is_fixed(self, path: str) -> bool:
        viewed = self.in_view(path)
        return viewed is not None and self._is_of_dataset(viewed) and viewed not in self._outputs

    # Looking

    def stat(self, spot: Spot) -> os.stat_result | None:
        found = (place := self.place(spot)).stat()
        if spot.is_pinned:
            return found
        if self._is_still_served(spot.path, found):
            return None
        if self._is_hidden_now(spot.path, place):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return found

    def entries(self, path: str, opened: Descriptor | None) -> Entries:
        names = self._listed_by_view(path)
        found: Entries = {name: None for name in names if self.is_fixed(join(path, name))}
        self._outputs.refresh()
        for entry in self._scan(path, opened):
            if self._is_listed(inner := join(path, entry.name), entry):
                found[entry.name] = Entry.of(entry)
            else:
                self._withheld.add(inner)
        return found

    def link_text(self, spot: Spot) -> str:
        """A relative link that leads out of the source would be broken in a mount elsewhere."""
        path = without_aliases(spot.path)
        text = self._links.text_for(path, super().link_text(spot))
        absolute = os.path.normpath(os.path.join(self._top, split(path)[0], text))
        is_right = self._is_in_place or path in self._outputs or within(absolute, self._top)
        return text if is_right else absolute

    # Changing

    def for_making(self, spot: Spot) -> Place:
        place = self.for_removing(spot)
        if not place.exists():
            self._outputs.add(without_aliases(spot.path))
        return place

    def for_replacing(self, spot: Spot) -> Place:
        """A job that has listed the folder may take an unlisted file's name to be free."""
        path, place = spot.path, self.for_removing(spot)
        is_misled = path in self._withheld and not self._is_output(path)
        if place.exists() and (is_misled or self._is_hidden_now(path, place)):
            raise Protected(path, is_hidden=True)
        self._outputs.add(without_aliases(path))
        return place

    def for_writing(self, spot: Spot, flags: int) -> Place:
        if flags & os.O_EXCL:
            return self.for_making(spot)
        if flags & os.O_TRUNC:
            return self.for_replacing(spot)
        place = self.for_making(spot)
        if not spot.is_pinned and self._is_hidden_now(spot.path, place):
            if is_shard_name(spot.path) or not flags & os.O_APPEND:
                raise Protected(spot.path, is_hidden=True)
            self._outputs.add(without_aliases(spot.path))
        return place

    def for_attributes(self, spot: Spot) -> Place:
        is_folder = self.in_view(spot.path) in self._view.contents.catalog.folders_above_shards
        return self.place(spot) if is_folder else self.for_removing(spot)

    def for_removing(self, spot: Spot) -> Place:
        if self.is_fixed(spot.path):
            raise Protected(spot.path)
        path, place = without_aliases(spot.path), self.place(spot)
        if self._tree.excludes(path) and self._is_a_shards_target(place):
            raise Protected(spot.path)
        if self._is_of_dataset(path):
            self._changed.add(path)
        return place

    def _start_of(self, path: str) -> tuple[str, str]:
        link, rest = at_last_alias(path)
        return self._tree.real(link) if link else self._top, rest

    def _is_a_shards_target(self, place: Place) -> bool:
        """A shard may be a link to a file that is excluded, and so is not fixed itself."""
        with suppress(FileNotFoundError):
            found, files = place.stat(), self._view.contents.catalog.listing.files
            for path in files.passing("inode", found.st_ino.__eq__):
                is_fixed = self.is_fixed(self._links.with_aliases(path))
                if is_fixed and os.path.samestat(found, os.stat(self._tree.locate(path))):
                    return True
        return False

    # What the job is shown

    def _is_output(self, path: str) -> bool:
        return without_aliases(path) in self._outputs

    def _is_still_served(self, path: str, found: os.stat_result) -> bool:
        viewed, catalog = self.in_view(path), self._view.contents.catalog
        if viewed is None or viewed in self._changed or viewed not in catalog.rows:
            return False
        indexed = catalog.listing.files[viewed].signature
        return self._is_of_dataset(viewed) and indexed.matches(Stat.of(found).signature)

    def _is_hidden_now(self, path: str, place: Place) -> bool:
        """As `_is_hidden`, for a file that another rank may just have made."""
        if not self._is_hidden(path, place):
            return False
        self._outputs.refresh()
        return not self._is_output(path)

    def _is_hidden(self, path: str, real: os.PathLike[str]) -> bool:
        """Whether a file is kept from the job, even by name. An excluded folder is all its own."""
        plain, contents = without_aliases(path), self._view.contents
        folder, name = split(plain)
        if is_found_by_listing(name) or self._tree.excludes(folder) or self._is_output(path):
            return False
        is_unchecked = (
            is_shard_name(name) and (self.in_view(path) or "") not in contents.catalog.rows
        )
        is_shown = contents.shows(plain, listed=False) and not self._tree.excludes(plain)
        return (is_unchecked or not is_shown) and not os.path.isdir(real)

    def _is_listed(self, path: str, entry: os.DirEntry[str]) -> bool:
        plain, contents = without_aliases(path), self._view.contents
        if self._is_hidden(path, entry):
            return False
        if split(plain)[0] not in contents.catalog.folders_above_shards or self._is_output(path):
            return True
        if not entry.is_dir():
            return contents.shows(plain, listed=True)
        is_left_out = self._tree.excludes(plain) or plain in contents.catalog.temporary_folders
        return not is_left_out or is_found_by_listing(entry.name)
