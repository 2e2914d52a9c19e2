"""Which of a catalog's files a view serves and lists. It never changes, so any thread may ask."""

import errno
import os
from collections import defaultdict
from copy import copy
from functools import cached_property
from hashlib import blake2b
from heapq import merge
from typing import NamedTuple

from tfrecordfs.index.base.columns import Texts
from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.judge.names import ends_with_series, first_word, names_other_format
from tfrecordfs.index.judge.strays import is_found_by_listing, is_stray
from tfrecordfs.index.sidecars import tfds
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.gzip_wrap import encoded_size

from .options import ViewOptions, is_served_as_it_is, served_encoding
from .sidecars import Sidecar


class Item(NamedTuple):
    """A file or folder as the view serves it."""

    path: str
    size: int
    stat: Stat  # of the source
    row: Row | None = None  # a folder has none
    sidecar: Sidecar = None  # what is served instead of the file, if anything is

    def is_same_as(self, other: "Item") -> bool:
        """Whether readers can't tell the two apart, leaving aside atime and ctime."""
        ours, theirs = self.stat, other.stat
        same_access = (ours.mode, ours.uid, ours.gid) == (theirs.mode, theirs.uid, theirs.gid)
        same_rows = self.row.same_content(other.row) if self.row and other.row else True
        same_file = ours.signature.matches(theirs.signature)
        return same_file and same_access and same_rows and self.sidecar == other.sidecar


class Contents:
    def __init__(
        self, catalog: Catalog, sidecars: dict[str, Sidecar], options: ViewOptions
    ) -> None:
        self.catalog = catalog
        self.sidecars = sidecars
        self._options = options
        self._withheld_paths: dict[bool, Texts] = {}

    def with_catalog(self, catalog: Catalog) -> "Contents":
        """For a catalog that differs only in the attributes of a shard."""
        twin = copy(self)
        twin.catalog = catalog
        return twin

    def item(self, path: str) -> Item:
        """Raises FileNotFoundError for what is not served."""
        listing = self.catalog.listing
        if folder := listing.folders.get(path):
            return Item(path, folder.size, folder)
        row = self.catalog.rows.get(path)
        if row is None or not self._serves(row, listed=False):
            raise _not_found(path)
        found, sidecar = listing.files[path], self.sidecars.get(path)
        if sidecar is not None:
            size = len(sidecar) if isinstance(sidecar, bytes) else sidecar.starts[-1]
        elif is_served_as_it_is(row, self._options):
            size = found.size
        elif row.kind == "shard":
            size = encoded_size(row.kept, served_encoding(row, self._options))
        else:
            size = 0  # the one empty shard that reads in every encoding
        return Item(path, size, found, row, sidecar)

    def names(self, folder: str, listed: bool = True) -> list[str]:
        """Sorted. If `listed` is False, the names that only open when given exactly are added."""
        if (names := self.catalog.listing.children.get(folder)) is None:
            raise _not_found(folder)
        prefix, withheld = join(folder, ""), self._withheld(listed)
        return [name for name in names if prefix + name not in withheld]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for views with the same names, the same shards and the same sizes of the rest.

        People compare it between hosts and releases, so what goes into it must never change.
        """
        policy = self._options.other_files  # two of them serve the same files
        shape = "unlisted" if policy == "auto" else policy, self._options.encoding
        digest, withheld = blake2b(repr(shape).encode(), digest_size=16), self._withheld(False)
        for path, kind, map_blocks, file_crcs, size in self.catalog.identities():
            if path not in withheld:
                digest.update(os.fsencode(f"{path}\0{kind} {map_blocks} {file_crcs} {size}\0"))
        return digest.hexdigest()

    @cached_property
    def layout(self) -> bytes:
        """A digest of where the records are. Unlike the fingerprint, it ignores other files."""
        text = "\0".join([self._options.encoding, *self.catalog.shard_maps()])
        return blake2b(os.fsencode(text), digest_size=16).digest()

    def shows(self, path: str, listed: bool) -> bool:
        """Whether a file opens by its exact name, or with `listed`, shows in its folder too.

        It is no shard, and need not be in the catalog.
        """
        policy, (folder, name) = self._options.other_files, split(path)
        if policy == "show" or (policy != "hide" and not listed):
            return True
        if path in self.catalog.leftovers:
            return False
        if folder not in self.catalog.shard_folders:
            return True
        if policy == "auto":
            return not self.is_stray(path)
        row = self.catalog.rows.get(path)
        if self._options.writes and is_found_by_listing(name):
            return not (row and row.content == "offset_index")
        return bool(row and _is_of_another_dataset(row))

    def is_stray(self, path: str) -> bool:
        """For a file that is no shard, in a folder that has shards."""
        (folder, name), rows = split(path), self.catalog.rows
        # TFDS finds its shards by their exact names, and names its other files as it likes.
        words = () if join(folder, tfds.INFO) in rows else self._first_words[folder]
        if not is_stray(name, words):
            return False
        row = rows.get(path)
        return not (row and (row.content == "offset_index" or _is_of_another_dataset(row)))

    @cached_property
    def _first_words(self) -> dict[str, set[str]]:
        """Of the names of the shards, by folder."""
        found = defaultdict(set)
        for folder, name in map(split, self.catalog.rows.passing("kind", "other".__ne__)):
            found[folder].add(first_word(name))
        return found

    def _serves(self, row: Row, listed: bool) -> bool:
        if row.is_shard:
            return True
        if row.content == "special" or self.sidecars.get(row.path, b"") is None:
            return False
        return self.shows(row.path, listed)

    def _withheld(self, listed: bool) -> Texts:
        if listed not in self._withheld_paths:
            hidden = (row.path for row in self.catalog.non_shards if not self._serves(row, listed))
            shown = self._options.other_files == "show" or not listed
            folders = () if shown else self.catalog.temporary_folders
            self._withheld_paths[listed] = Texts(
                merge(hidden, sorted({*folders, *self.catalog.failures}))
            )
        return self._withheld_paths[listed]


def _is_of_another_dataset(row: Row) -> bool:
    """A shard of ArrayRecord, Parquet or Riegeli. Its own reader has to find it."""
    is_one = diagnosis_of(row.content).dataset or names_other_format(row.path)
    return is_one and ends_with_series(row.path)


def _not_found(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
