"""Which shards of a source need a repair, and which can vouch for a copy."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.judge.findings import Code
from tfrecordfs.index.judge.names import finished_names, is_draft
from tfrecordfs.index.judge.series import Stale
from tfrecordfs.index.judge.sets import in_order, kin_of, set_of
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Row

from .absent import Absent
from .copies import Replica

_MOST_FELLOWS = 3


def own_name(tree: Tree, path: str) -> str:
    """The real path of a file, but for its last part, which may be a symlink or be missing."""
    folder, name = os.path.split(whole := os.path.join(tree.root, path))
    with suppress(OSError):
        return os.path.join(tree.resolve(folder), name)
    return whole


def names_on_the_way(tree: Tree, path: str) -> list[str]:
    """Its `own_name`, and then that of each file that its symlinks lead to in turn."""
    names = [own_name(tree, path)]
    with suppress(OSError):  # the last one is no symlink
        while len(names) == len(set(names)):
            link = os.readlink(tree.reach(names[-1]))
            names.append(own_name(tree, os.path.join(os.path.dirname(names[-1]), link)))
    return names


def on_any_mount(tree: Tree, name: str) -> tuple[int, str]:
    """Stands for an `own_name`, even if a link reaches it through another mount of its storage."""
    folder, last = os.path.split(name)
    with suppress(OSError):
        return os.stat(tree.reach(folder)).st_ino, last
    return 0, name


class Targets:
    def __init__(self, tree: Tree, found: Snapshot, replicas: Sequence[Replica]) -> None:
        self._catalog, corrections, self._report = found.catalog, found.corrections, found.report
        self._verdicts = found.report.verdicts
        self._tree = tree
        self._replicas = replicas
        self.stated = corrections.stated  # the counts of records that the dataset's metadata gives
        self._shards = list(found.roles.shards())
        self._absent = Absent(tree, found.roles, self._shards, replicas)
        self._salvaged = [row for row in self._shards if row.records and not row.is_whole]
        self.stale = Stale(self._shards)
        # The offset indexes that go on past the end of their shards, by the shard's path.
        self._longer_indexes = {
            shard.path: index
            for index, shard, _ in corrections.indexes
            if shard.encoding == "none" and index.listed_bytes > shard.size
        }

    @cached_property
    def damaged(self) -> list[str]:
        """Those with findings that a copy can mend, and those that the copies show to be short."""
        catalog, report = self._catalog, self._report
        absent = [path for path in report.missing if path not in catalog.rows]
        present = set(report.damaged_paths()).difference(absent)
        found = {path for path in present if not self._is_meant_empty(path)}
        found.update(self._absent.true_names(absent), self._absent.deleted())
        for path, index in self._longer_indexes.items():
            if index.listed_bytes in self._sizes_of_copies(path):  # else the index is out of date
                found.add(path)
        for path in catalog.failures.keys() - found:
            if any(each.shard_at(path) for each in self._replicas):
                found.add(path)
        # An unfinished download needs no repair, once the file that it was to become has had one.
        return sorted(path for path in found if found.isdisjoint(finished_names(path)))

    def doubts(self) -> Iterator[tuple[str, str]]:
        """What a copy has more of than the source, with nothing to show that the source lacks it.

        That may be a later version of the dataset, so it is only pointed out.
        """
        roles, seen = self._verdicts.roles, set(self.damaged)
        for replica in self._replicas:
            for path in self._absent.among(replica.paths()):
                is_shard = roles.resembles(path) or path in self._catalog.former
                if is_shard and not (path in seen or is_draft(path)):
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
        return self._verdicts.written_records(path) or (index.listed_records if index else None)

    def counts_beside(self, path: str) -> list[int]:
        """How many records were written to the other shards of its set, where known. In order."""
        counts = self._counts.get(set_of(path)) or self._counts.get(kin_of(path), {})
        return [records for other, records in counts.items() if other != path]

    def is_last(self, path: str) -> bool:
        """Of its set, counting the shards that are missing or ruined."""
        key = set_of(path) if set_of(path) in self._counts else kin_of(path)
        return self._last[key] == path

    def has_copy(self, path: str) -> bool:
        return bool(self._sizes_of_copies(path))

    def other_links(self, paths: Collection[str]) -> Iterator[str]:
        """Symlinks to these shards that need no repair, and that no copy shows to be their twins.

        They are looked for in the listing, and beside the shards, where they may be excluded.
        """
        tree, files = self._tree, self._catalog.listing.files
        inodes = {files[path].inode for path in paths if path in files}
        candidates = {path for path, found in files.items() if found.inode in inodes}
        for folder in {split(path)[0] for path in paths}:
            with suppress(OSError), os.scandir(tree.place(folder)) as entries:
                candidates.update(join(folder, each.name) for each in entries if each.is_symlink())
        by_name = {own_name(tree, path): path for path in paths}
        for link in sorted(candidates.difference(self.damaged)):
            shards = filter(None, map(by_name.get, names_on_the_way(tree, link)[1:]))
            if any(
                not self._sizes_of_copies(each) & self._sizes_of_copies(link) for each in shards
            ):
                yield link

    def fellows(self, path: str) -> list[Row]:
        """A few intact shards: of the same set if there are any, or else the nearest others."""
        near = (rows for name, rows in self._intact.items() if split(name)[0] == split(path)[0])
        found = self._intact.get(set_of(path)) or next(chain(near, self._intact.values()), [])
        return found[:_MOST_FELLOWS]

    def witnesses(self, path: str) -> list[Row]:
        """The shards whose records show what version a copy is: its fellows, then damaged ones."""
        return self.fellows(path) + self._salvaged[:_MOST_FELLOWS]

    def _is_meant_empty(self, path: str) -> bool:
        """Its copies are empty too, or it has none and `check` would only warn of it."""
        findings, sizes = self._verdicts[path].findings, self._sizes_of_copies(path)
        empty = next((each for each in findings if each.code == Code.EMPTY_SHARD), None)
        return empty is not None and (sizes == {0} or (empty.is_doubt and not sizes))

    def _sizes_of_copies(self, path: str) -> set[int | None]:
        return {each.size_of(path) for each in self._replicas} - {None}

    @cached_property
    def _counts(self) -> dict[object, dict[str, int]]:
        found = defaultdict[object, dict[str, int]](dict)
        for row in sorted(self._shards, key=lambda row: in_order(row.path)):
            for key in (set_of(row.path), kin_of(row.path)) if row.written_records else ():
                found[key][row.path] = row.written_records
        return found

    @cached_property
    def _last(self) -> dict[object, str]:
        paths = sorted({*(row.path for row in self._shards), *self.damaged}, key=in_order)
        return {key: path for path in paths for key in (set_of(path), kin_of(path))}

    @cached_property
    def _intact(self) -> dict[str, list[Row]]:
        """By set."""
        found, damaged = defaultdict(list), set(self.damaged)
        for row in self._shards:
            if row.records and row.path not in damaged:
                found[set_of(row.path)].append(row)
        return dict(found)
