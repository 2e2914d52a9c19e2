"""Which shards of a source need a repair, and which can vouch for a copy."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.classify.leftovers import finished_names
from tfrecordfs.index.classify.names import is_shard_name
from tfrecordfs.index.classify.sets import family_of, fills_gap, seat_of, set_of
from tfrecordfs.index.dataset import Snapshot
from tfrecordfs.index.gate.failed_copies import failed_copies
from tfrecordfs.index.gate.findings import Code
from tfrecordfs.index.gate.series import stale_series, unwanted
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
        self._shards = [row for row in self._catalog.unchecked.every() if row.is_shard]
        self._paths = [*chain.from_iterable(self._sets.values())]
        self._salvaged = [row for row in self._shards if row.records and not row.is_whole]
        self.is_stale = unwanted({each.path for each in stale_series(self._shards)}, self._shards)
        # The offset indexes that go on past the end of their shards, by the shard's path.
        self._longer_indexes = {
            shard.path: index
            for index, shard, _ in corrections.indexes
            if shard.encoding == "none" and index.listed_bytes > shard.size
        }

    @cached_property
    def damaged(self) -> list[str]:
        """Those that `check` would find, and those of which the copies help to show a loss."""
        catalog, report = self._catalog, self._report
        absent = {path for path in report.missing if path not in catalog.rows}
        failed = (e for e in failed_copies(report, catalog, False) if e.code != Code.UNFIT_SIDECAR)
        present = {*report.damaged_paths(), *(each.path for each in failed)} - absent
        found = {path for path in present if not self._is_meant_empty(path)}
        found.update(self._name_in_copies(path) for path in absent if not self.is_stale(path))
        for path, index in self._longer_indexes.items():
            if index.listed_bytes in self._sizes_of_copies(path):  # else the index is out of date
                found.add(path)
        for path in catalog.failures.keys() - found:
            if any(each.shard_at(path) for each in self._replicas):
                found.add(path)
        found.update(filter(self._was_deleted, self._only_in_copies))
        # An unfinished download needs no repair, once the file that it was to become has had one.
        return sorted(path for path in found if found.isdisjoint(finished_names(path)))

    def doubts(self) -> Iterator[tuple[str, str]]:
        """What a copy has more of than the source, with nothing to show that the source lacks it.

        That may be a later version of the dataset, so it is only pointed out.
        """
        names = {split(family_of(row.path))[1] for row in self._shards}
        seen = set(self.damaged)
        for replica in self._replicas:
            for path in self._lacking(replica.paths()):
                is_shard = is_shard_name(path) or split(family_of(path))[1] in names
                if path not in seen and (is_shard or path in self._catalog.former):
                    seen.add(path)
                    name = quote(replica.name_of(path))
                    yield path, f"it is not in the source, but there is a {name}"
        for row in chain.from_iterable(self._intact.values()):
            larger = (each for each in self._replicas if (each.size_of(row.path) or 0) > row.size)
            if copy := next(larger, None):
                yield row.path, f"it looks whole, but {quote(copy.name_of(row.path))} is larger"

    def written_records(self, path: str) -> int | None:
        """How many records a damaged shard should have, if that is known."""
        index = self._longer_indexes.get(path)
        return self._report.written_records(path) or (index.listed_records if index else None)

    def fellows(self, path: str) -> list[Row]:
        """A few intact shards: of the same set if there are any, or else the nearest others."""
        near = (rows for name, rows in self._intact.items() if split(name)[0] == split(path)[0])
        found = self._intact.get(set_of(path)) or next(chain(near, self._intact.values()), [])
        return found[:_MOST_FELLOWS]

    def witnesses(self, path: str) -> list[Row]:
        """The shards whose records show what version a copy is: its fellows, then damaged ones."""
        return self.fellows(path) + self._salvaged[:_MOST_FELLOWS]

    def _name_in_copies(self, missing: str) -> str:
        """The name of a missing member of a series is a guess, which the copies can correct."""
        others = self._by_seat.get(seat_of(missing), [])
        return others[0] if len(others) == 1 and not self._sizes_of_copies(missing) else missing

    def _was_deleted(self, path: str) -> bool:
        """Whether a copy's file fills a gap, and has not merely been moved in the source."""
        members = self._sets.get(set_of(path))
        if not (members and fills_gap(path, members, self._paths)):
            return False
        replica = self._only_in_copies[path]
        size = replica.size_of(path)
        alike = {row.identity for row in self._shards if row.size == size}
        return not (alike and (row := replica.shard_at(path)) and row.identity in alike)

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
        for row in self._shards:
            if row.records and row.path not in damaged:
                found[set_of(row.path)].append(row)
        return dict(found)

    @cached_property
    def _by_seat(self) -> dict[object, list[str]]:
        found, missing = defaultdict[object, list[str]](list), set(self._report.missing)
        for path in self._only_in_copies.keys() - missing:
            if seat := seat_of(path):
                found[seat].append(path)
        return found

    @cached_property
    def _only_in_copies(self) -> dict[str, Replica]:
        """The paths that the source lacks, in the folders where it has shards."""
        return {
            path: replica
            for replica in reversed(self._replicas)
            for folder in sorted(self._catalog.shard_folders)
            for path in self._lacking(join(folder, name) for name in replica.names_in(folder))
        }

    def _lacking(self, paths: Iterable[str]) -> Iterator[str]:
        tree = self._tree
        for path in () if tree.only else paths:
            is_known = path in self._catalog.rows or tree.excludes(path)
            if not (is_known or os.path.lexists(tree.place(path))):
                yield path
