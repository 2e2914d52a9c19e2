"""Gathers what is known of every shard that should be in a source, and weighs its loss."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from .catalog import Catalog, ShardSet
from .classify.diagnoses import diagnosis_of
from .judge.losses import Loss, Typical, loss_of, loss_of_absent
from .judge.names import may_be_shard_name
from .judge.sets import kin_of, missing_from_series, set_of
from .records.segments import Skip
from .sidecars.corrections import Corrections
from .sources.tree import Tree
from .storage.rows import Row


class Evidence:
    def __init__(
        self,
        tree: Tree,
        catalog: Catalog,
        sets: Sequence[ShardSet],
        corrections: Corrections,
        skips: Mapping[str, Sequence[Skip]],
    ) -> None:
        self.losses: dict[str, Loss] = {}  # by path
        self.missing: list[str] = []  # shards that a series or TFDS promises, and that are absent
        self.unnamed = 0  # how many more of those there are than could be listed
        self.short: dict[
            str, int
        ] = {}  # saved datasets, and the records that no shard accounts for
        self._catalog = catalog
        self._sets = sets
        self._stated = corrections.stated
        self._weigh_files(skips)
        self._weigh_missing(tree, corrections.missing)
        for folder, (written, shards) in corrections.shortfalls.items():
            self._weigh_shortfall(folder, written, shards)

    def _weigh_files(self, skips: Mapping[str, Sequence[Skip]]) -> None:
        catalog, stated = self._catalog, self._stated
        doubted = filter(None, map(catalog.rows.get, (*catalog.shrunk, *stated)))
        for row in (*catalog.salvaged, *map(self._as_meant, catalog.spoilt), *doubted):
            if row.is_shard or row.lost:
                typical = Typical() if row.records else self._typical(row.path)
                loss = loss_of(row, skips.get(row.path, ()), stated.get(row.path), typical)
                if row.skips or row.kind != "shard" or loss.size:
                    self.losses[row.path] = loss
        for failure in catalog.failures.values():
            if failure.is_shard:
                self.losses[failure.path] = self._of_absent(failure.path, failure.size)

    def _as_meant(self, row: Row) -> Row:
        """An error page was meant as a shard if it is in a set of them, or in a series."""
        is_failed = row.size and diagnosis_of(row.content).failed_copy
        if is_failed and (set_of(row.path) in self._typicals or may_be_shard_name(row.path)):
            return row._replace(lost=row.size)
        return row

    def _weigh_missing(self, tree: Tree, listed_by_tfds: list[str]) -> None:
        catalog, missing = self._catalog, set(listed_by_tfds)

        def is_left_out(path: str) -> bool:
            """By --exclude, or because only some files were asked about."""
            is_there = path not in catalog.rows and os.path.isfile(tree.place(path))
            return tree.excludes(path) or is_there

        sets = [] if tree.only else [each.paths for each in self._sets]  # one file is no series
        for gaps, more in missing_from_series(sets):
            missing.update(gaps)
            if more and not is_left_out(gaps[-1]):
                one = self._of_absent(name := set_of(gaps[-1]), 0)
                self.losses[name] = one._replace(
                    records=one.records * more, absent=one.absent * more
                )
                self.unnamed += more
        for path in sorted(missing - catalog.failures.keys()):
            row = catalog.rows.get(path)
            if not (is_left_out(path) or (row and row.is_shard) or path in self.losses):
                self.losses[path] = self._of_absent(path, 0)
                self.missing.append(path)

    def _weigh_shortfall(self, folder: str, written: int, shards: Sequence[Row]) -> None:
        """What a saved dataset lacks beyond the losses that show in its shards."""
        known = [self.losses[row.path] for row in shards if row.path in self.losses]
        records = written - sum(row.records for row in shards) - sum(e.records for e in known)
        if records > 0:
            absent = round(records * self._typical(shards[0].path).record)
            self.losses[folder] = Loss(folder, records, absent=absent, witness="metadata")
            self.short[folder] = records

    def _of_absent(self, path: str, size: int) -> Loss:
        former = self._catalog.former.get(path)
        return loss_of_absent(path, size, former, self._stated.get(path), self._typical(path))

    def _typical(self, path: str) -> Typical:
        """Records elsewhere in the source are some guide to a file's. Shards elsewhere are none."""
        typical = self._typicals
        fellows = typical.get(set_of(path)) or typical.get(kin_of(path))
        return fellows or typical.get(None, Typical())._replace(shard=0)

    @cached_property
    def _typicals(self) -> dict[object, Typical]:
        """By the name of each set that has records, by its kin, and under None for all together."""
        groups = defaultdict[object, list[ShardSet]](list)
        for each in self._sets:
            for key in (each.name, kin_of(each.paths[0]), None) if each.records else ():
                groups[key].append(each)
        found, damaged = {}, {row.path: row for row in self._catalog.salvaged if row.records}
        for name, sets in groups.items():
            size = sum(each.size for each in sets)
            records, shards = sum(each.records for each in sets), sum(each.filled for each in sets)
            # What is left of a damaged shard would make the others seem smaller than they were.
            remains = [damaged[path] for each in sets for path in damaged.keys() & each.paths]
            whole_size = size - sum(row.size - row.lost for row in remains)
            whole = shards - len(remains)
            shard = whole_size / whole if whole else 0
            found[name] = Typical(size / records, max(shard, size / shards))
        return found
