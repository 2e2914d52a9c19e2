"""A source with a published index. What that does not describe is left out."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from .base.errors import Error
from .base.paths import Globs
from .base.text import quote
from .build.comparison import compare
from .build.schedule import Progress
from .catalog import Failure
from .dataset import Blocks, Dataset
from .judging import Snapshot
from .live import LiveDataset
from .sources.attributes import Stat
from .sources.listing import list_source
from .storage.map_blocks import MapBlock
from .storage.rows import (
    CheckResult,
    Row,
)
from .storage.stores import MemoryStore


class FrozenDataset(Dataset):
    _COMPARED = ("size",)  # copies of the data on other hosts have other mtimes
    to_get_new_version = "run `tfrecordfs publish --rescan`, and then reload"
    is_frozen = True

    def update(
        self, progress: Progress | None = None, only: Collection[str] | None = None
    ) -> Snapshot:
        compared = self._compare(only)
        exclude = self.options.under(self._terms).exclude
        self._terms = compared.stored.terms
        if set(exclude) != set(wanted := self.options.under(self._terms).exclude):
            self.tree.excluded = Globs(wanted)
            compared = compare(list_source(self.tree, only), compared.stored, self._COMPARED)
        known, failures = compared.stored.rows, {}
        for path in compared.changed:
            row, size = known.get(path), compared.listing.files[path].size
            cause = f"the index has it at {row.size:,} bytes" if row else "not in the index"
            failures[path] = Failure(path, size, "unindexed", cause, bool(row and row.is_shard))
        for row in map(known.__getitem__, compared.absent):
            if row.is_shard and not self.tree.excludes(row.path):
                cause = "it is in the index, but not in the source"
                failures[row.path] = Failure(row.path, row.size, "absent", cause, True)
        if (checking := self._checking(compared, failures)).unchecked():
            cause = "this index was not published with these content checks"
            if function := self.options.checks.function:
                cause += f", or with this version of {quote(function.path)}"
            raise Error(self.options.folder, cause, "Give `tfrecordfs publish` the same checks.")
        return self.snapshot(self._catalog(compared, failures, checking.results))

    def reload(self) -> Snapshot:
        return self.update()

    def scan_again(
        self, old: Row, found: Stat, checks: Mapping[str, CheckResult], blocks: Blocks, trust: bool
    ) -> Row | Failure:
        if trust and self.signature(old).matches(found.signature):
            return old._replace(mtime=found.mtime)
        scratch = LiveDataset(self.tree, MemoryStore(), self.options)
        with suppress(Error):  # with these, the scan can undo rot
            for name in old.blocks:
                scratch.store.put(MapBlock(name, self.map_block(old, name)))
        row = scratch.scan_again(
            self._with_patches(old, scratch.store), found, checks, blocks, trust
        )
        for name in row.blocks if isinstance(row, Row) else ():
            self.keeper(blocks)(MapBlock(name, scratch.map_block(old, name)))
        return row
