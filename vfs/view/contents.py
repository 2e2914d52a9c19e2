"""Which of a catalog's files a view serves and lists. It never changes, so any thread may ask."""

import os
from copy import copy
from hashlib import blake2b

from tfrecordfs.index.classify.names import join, split
from tfrecordfs.index.dataset import Catalog
from tfrecordfs.index.sidecars.corrections import Corrections, find_corrections
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.storage.rows import Entry

from . import sidecars
from .context import Context


class Contents:
    def __init__(self, context: Context, catalog: Catalog, corrections: Corrections | None) -> None:
        self.catalog = catalog
        corrections = corrections or find_corrections(context.dataset, catalog)
        self.sidecars = sidecars.plan(context, catalog, corrections)
        self._context = context
        self._shard_folders: dict[str, bool] = {}
        self._withheld_paths: dict[bool, set[str]] = {}

    def replacing(self, entry: Entry, found: Stat) -> "Contents":
        """With another version of one file. A shard that was only touched changes nothing else."""
        catalog, old = self.catalog.replacing(entry, found), self.catalog.entries.get(entry.path)
        if not (old and old.is_shard and old.same_content(entry._replace(mtime=old.mtime))):
            return Contents(self._context, catalog, None)
        twin = copy(self)
        twin.catalog = catalog
        return twin

    def serves(self, entry: Entry, listed: bool = False) -> bool:
        """Whether a file opens by its exact name, or with `listed`, shows in its folder too."""
        if entry.kind != "other":
            return entry.is_shard
        if entry.content == "special" or self.sidecars.get(entry.path, entry) is None:
            return False
        policy = self._context.options.other_files
        if policy == "show" or (policy == "unlisted" and not listed):
            return True
        return not self._has_shards(split(entry.path)[0])

    def names(self, folder: str, listed: bool) -> list[str] | None:
        if (names := self.catalog.listing.children.get(folder)) is None:
            return None
        prefix, withheld = join(folder, ""), self._withheld(listed)
        return [name for name in names if prefix + name not in withheld]

    def fingerprint(self) -> str:
        digest = blake2b(repr(self._context.options[:2]).encode(), digest_size=16)
        rows = self.catalog.entries.scan("path", "kind", "pages", "blocks", "size")
        withheld = self._withheld(listed=False)
        for path, kind, pages, blocks, size in sorted(rows):
            if path not in withheld:
                digest.update(os.fsencode(f"{path}\0{kind} {pages} {blocks} {size}\0"))
        return digest.hexdigest()

    def _withheld(self, listed: bool) -> set[str]:
        if listed not in self._withheld_paths:
            entries = self.catalog.entries
            rest = entries.rows(entries.where("kind", lambda kind: kind != "shard"))
            self._withheld_paths[listed] = {e.path for e in rest if not self.serves(e, listed)}
        return self._withheld_paths[listed]

    def _has_shards(self, folder: str) -> bool:
        if folder not in self._shard_folders:
            names = self.catalog.listing.children[folder]
            inside = (self.catalog.entries.get(join(folder, name)) for name in names)
            self._shard_folders[folder] = any(entry and entry.is_shard for entry in inside)
        return self._shard_folders[folder]
