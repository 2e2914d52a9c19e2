"""Which files a view serves and lists, by their roles. It never changes, so any thread may ask."""

import errno
import os
from copy import copy
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.judge.names import is_found_by_listing
from tfrecordfs.index.judge.roles import Role, Roles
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
        if self.row and self.row.pending:  # none of its bytes has been served
            same_rows = self.size == other.size
        same_file = ours.signature.matches(theirs.signature)
        return same_file and same_access and same_rows and self.sidecar == other.sidecar


class Contents:
    def __init__(
        self, roles: Roles, catalog: Catalog, sidecars: dict[str, Sidecar], options: ViewOptions
    ) -> None:
        """`catalog` has the rows as they are served."""
        self.roles, self.catalog = roles, catalog
        self.sidecars = sidecars
        self._options = options

    def with_catalog(self, catalog: Catalog) -> "Contents":
        """For a catalog that differs only in the attributes of shards, or in their first scans."""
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
        return [name for name in names if self._has(join(folder, name), listed)]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for views with the same names, the same shards and the same sizes of the rest.

        People compare it between hosts and releases, so what goes into it must never change.
        """
        policy = self._options.other_files  # two of them serve the same files
        shape = "unlisted" if policy == "auto" else policy, self._options.encoding
        digest = blake2b(repr(shape).encode(), digest_size=16)
        for path, row in self.catalog.rows.items():
            if self._serves(row, listed=False):
                text = f"{path}\0{row.kind} {row.offsets} {row.file_crcs} {row.size}\0"
                digest.update(os.fsencode(text))
        return digest.hexdigest()

    @cached_property
    def layout(self) -> bytes:
        """A digest of where the records are. Unlike the fingerprint, it ignores other files."""
        maps = sorted(p + row.offsets for p, row in self.catalog.rows.items() if row.offsets)
        text = "\0".join([self._options.encoding, *maps])
        return blake2b(os.fsencode(text), digest_size=16).digest()

    def shows(self, path: str, listed: bool) -> bool:
        """Whether a file opens by its exact name, or with `listed`, shows in its folder too.

        It is no shard, and need not be in the catalog.
        """
        policy, roles, (folder, name) = self._options.other_files, self.roles, split(path)
        if policy == "show" or (policy != "hide" and not listed):
            return True
        role = roles.of(path)
        if role in (Role.STRAY, Role.LEFTOVER):
            return False
        if policy == "auto" or role == Role.LOG or folder not in roles.shard_folders:
            return True
        row = self.catalog.rows.get(path)
        if self._options.writes and is_found_by_listing(name):
            return not (row and row.content == "offset_index")
        return roles.is_other_data(path)

    def _serves(self, row: Row, listed: bool) -> bool:
        if row.is_shard:
            return True
        if row.content == "special" or self.sidecars.get(row.path, b"") is None:
            return False
        return self.shows(row.path, listed)

    def _has(self, path: str, listed: bool) -> bool:
        if row := self.catalog.rows.get(path):
            return self._serves(row, listed)
        is_unlisted = listed and self._options.other_files != "show"
        is_left_out = is_unlisted and path in self.roles.temporary_folders
        return not (is_left_out or path in self.catalog.failures)


def _not_found(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
