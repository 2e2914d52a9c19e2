"""Which shards of a source need a repair, and which are intact and can vouch for a copy."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, product

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.classify.sets import fills_gap, set_of
from tfrecordfs.index.dataset import Snapshot
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Row

from .copies import Replica

_MOST_FELLOWS = 3


class Targets:
    def __init__(self, tree: Tree, found: Snapshot, replicas: Sequence[Replica]) -> None:
        self._tree = tree
        self._catalog, corrections, self._report = found
        self._replicas = replicas
        self._sets = {each.name: each.paths for each in self._catalog.sets()}
        # The offset indexes that go on past the end of their shards, by the shard's path.
        self._longer_indexes = {
            shard.path: index
            for index, shard, _ in corrections.indexes
            if shard.encoding == "none" and index.listed_bytes > shard.size
        }

    @cached_property
    def damaged(self) -> list[str]:
        """Those of the report, and those of which the copies help to show a loss."""
        found = {path for path in self._report.damaged_paths() if not self._is_meant_empty(path)}
        for path, index in self._longer_indexes.items():
            if index.listed_bytes in self._sizes_of_copies(path):  # else the index is out of date
                found.add(path)
        for path in self._only_in_copies:
            if fills_gap(path, self._sets[set_of(path)]):
                found.add(path)
        return sorted(found)

    def doubts(self) -> Iterator[tuple[str, str]]:
        """What a copy has more of than the source, with nothing to show that the source lacks it.

        That may be a later version of the dataset, so it is only pointed out.
        """
        for path in sorted(self._only_in_copies.keys() - self.damaged):
            name = self._only_in_copies[path].name_of(path)
            yield path, f"it is not in the source, but there is a {quote(name)}"
        for row in chain.from_iterable(self._intact.values()):
            larger = (each for each in self._replicas if (each.size_of(row.path) or 0) > row.size)
            if replica := next(larger, None):
                yield row.path, f"it looks whole, but {quote(replica.name_of(row.path))} is larger"

    def written_records(self, path: str) -> int | None:
        """How many records a damaged shard should have, if that is known."""
        index = self._longer_indexes.get(path)
        return self._report.written_records(path) or (index.listed_records if index else None)

    def fellows(self, path: str) -> list[Row]:
        """A few intact shards: of the same set if there are any, or else the nearest others."""
        near = (rows for name, rows in self._intact.items() if split(name)[0] == split(path)[0])
        found = self._intact.get(set_of(path)) or next(chain(near, self._intact.values()), [])
        return found[:_MOST_FELLOWS]

    def _is_meant_empty(self, path: str) -> bool:
        row = self._catalog.rows.get(path)
        if not row or row.size or self._report.written_records(path):
            return False
        return self._sizes_of_copies(path) == {0}

    def _sizes_of_copies(self, path: str) -> set[int | None]:
        return {each.size_of(path) for each in self._replicas} - {None}

    @cached_property
    def _intact(self) -> dict[str, list[Row]]:
        """By set."""
        found, damaged = defaultdict(list), set(self.damaged)
        for row in self._catalog.unchecked.every():
            if row.records and row.path not in damaged:
                found[set_of(row.path)].append(row)
        return dict(found)

    @cached_property
    def _only_in_copies(self) -> dict[str, Replica]:
        """The paths that would belong to one of the source's sets, and that it does not have."""
        tree, found = self._tree, {}
        folders = [] if tree.only else sorted(self._catalog.shard_folders)
        for replica, folder in product(reversed(self._replicas), folders):
            for path in (join(folder, name) for name in replica.names_in(folder)):
                is_new = set_of(path) in self._sets and path not in self._catalog.rows
                if is_new and not (tree.excludes(path) or os.path.lexists(tree.place(path))):
                    found[path] = replica
        return found
