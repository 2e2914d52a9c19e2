"""Finds, in the copies, the shards that a source lacks, where their names are not known."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.judge.roles import Roles
from tfrecordfs.index.judge.series import gap_fillers, seat_of
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Row

from .copies import Replica


class Absent:
    def __init__(
        self, tree: Tree, roles: Roles, shards: list[Row], replicas: Sequence[Replica]
    ) -> None:
        self._tree = tree
        self._roles = roles
        self._shards = {row.path: row for row in shards}
        self._replicas = replicas

    def among(self, paths: Iterable[str]) -> Iterator[str]:
        """Those of a copy's paths that the source lacks."""
        tree = self._tree
        for path in () if tree.only else paths:
            is_known = path in self._roles.catalog.rows or tree.excludes(path)
            if not (is_known or os.path.lexists(tree.place(path))):
                yield path

    def true_names(self, missing: Sequence[str]) -> Iterator[str]:
        """The name of a missing member of a series is a guess, which the copies can correct."""
        free = defaultdict(list)
        if missing and self._candidates:
            taken = {(split(path)[0], seat_of(path)) for path in self._shards}
            for path in self._candidates.keys() - missing:
                if (seat := seat_of(path)) and (split(path)[0], seat) not in taken:
                    free[seat].append(path)
        wanted = Counter(map(seat_of, missing))
        for path in missing:
            names = free.get(seat, []) if (seat := seat_of(path)) else []
            if wanted[seat] > 1:  # each folder then has a series of its own
                names = [each for each in names if split(each)[0] == split(path)[0]]
            is_wrong = len(names) == 1 and not any(e.size_of(path) for e in self._replicas)
            yield names[0] if is_wrong else path

    def deleted(self) -> Iterator[str]:
        """The files that fill a gap in a set's numbers, and that were not merely moved."""
        by_size = defaultdict[int | None, list[Row]](list)
        for row in self._shards.values():
            by_size[row.size].append(row)
        for path in gap_fillers(self._candidates, self._shards):
            replica = self._candidates[path]
            alike = by_size.get(replica.size_of(path), [])
            copy = replica.shard_at(path) if alike else None
            if not (copy and any(row.identity == copy.identity for row in alike)):
                yield path

    @cached_property
    def _candidates(self) -> dict[str, Replica]:
        """The paths that the source lacks, of sets in which it shares some name with the copy.

        With no name in common, the copy's shards would be from another run of the writer.
        """
        found: dict[str, Replica] = {}
        for replica in reversed(self._replicas):
            for folder in sorted(self._roles.shard_folders):
                paths = [join(folder, name) for name in replica.names_in(folder)]
                lacking = [*self.among(paths)]
                shared = {set_of(e) for e in paths if e in self._shards} if lacking else ()
                found |= {path: replica for path in lacking if set_of(path) in shared}
        return found
