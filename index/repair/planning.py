"""Works out, for each damaged shard, the best that its copies can make of it. It writes nothing."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.paths import join, split, within
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.classify.names import is_in_series
from tfrecordfs.index.classify.sets import numbers_in, set_of
from tfrecordfs.index.dataset import Dataset, Snapshot
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from .copies import Copy, Replica, has_remains, open_copy
from .merging import OtherVersion
from .rebuilding import Rebuild, Result
from .versions import Known, stated_digest

_MOST_FELLOWS = 3
_COST_OF_A_RECORD = 2000
_AMBIGUOUS = (
    "its copies differ from each other, and nothing shows which is the original; give only one"
)


class Plan(NamedTuple):
    path: str
    records: int  # that survive in the source
    result: Result | None  # None if the copies can do nothing for it
    used: list[str]  # the copies that the result takes bytes from
    passed_over: dict[str, str]  # the copies that can't be used, and why
    problem: str = ""  # what else is in the way
    scanned: Stat | None = None  # the source's file that it was made for; None if that is missing
    removed: int = 0  # bytes, if all that it does is to take out what the copy does not have

    @property
    def gain(self) -> int:
        return len(self.result.keys) - self.records if self.result else 0


class Planner:
    def __init__(self, dataset: Dataset, found: Snapshot, replicas: Sequence[Replica]) -> None:
        self._dataset = dataset
        self._catalog = found.catalog
        self._corrections = found.corrections
        self._report = found.report
        self._replicas = replicas

    @cached_property
    def damaged(self) -> list[str]:
        """The shards to repair. A numbered shard that a copy has between two of ours is missing."""
        found = {path for path in self._report.damaged_paths() if not self._is_meant_empty(path)}
        for index, shard, _ in self._corrections.indexes:
            if shard.path in self._cut_by_index:  # else it may be the index that is out of date
                sizes = (each.size_of(shard.path) for each in self._replicas)
                found.update([shard.path] * (index.listed_bytes in sizes))
        for path in self._only_in_copies:
            numbers = [numbers_in(each) for each in self._sets[set_of(path)]]
            if min(numbers) < numbers_in(path) < max(numbers) and not is_in_series(path):
                found.add(path)
        return sorted(found)

    @contextmanager
    def plan(self, path: str) -> Iterator[Plan]:
        """The result can be read until the block ends."""
        with ExitStack() as opened:
            try:
                plan = self._plan(path, opened)
            except OSError as error:
                row = self._catalog.rows.get(path)
                plan = Plan(path, row.records if row else 0, None, [], {}, cause_of(error))
            yield plan._replace(scanned=self._catalog.listing.files.get(path))

    def cost(self, path: str) -> int:
        """Roughly what it takes to plan for a shard, as bytes to read."""
        size = max(each.size_of(path) or 0 for each in self._replicas)
        own = self._catalog.rows.get(path)
        row = own if own and own.records else next(iter(self._fellows(path)), None)
        records = size * row.records // max(1, row.size - row.lost) if row else 0
        return (size + records * _COST_OF_A_RECORD) * (1 + len(self._replicas))

    def model_for(self, path: str) -> Stat | None:
        """The attributes of a shard, or if it is missing, those of a fellow."""
        files = self._catalog.listing.files
        return files.get(path) or next((files[row.path] for row in self._fellows(path)), None)

    def doubts(self) -> Iterator[tuple[str, str]]:
        """What a copy has more of than the source, with nothing to show that the source lacks it.

        That may be a later version of the dataset, so it is only pointed out.
        """
        damaged = set(self.damaged)
        for path, replica in self._only_in_copies.items():
            if path not in damaged:
                yield (
                    path,
                    f"it is not in the source, but there is a {quote(replica.name_of(path))}",
                )
        for row in chain.from_iterable(self._intact.values()):
            larger = (each for each in self._replicas if (each.size_of(row.path) or 0) > row.size)
            if other := next(larger, None):
                yield row.path, f"it looks whole, but {quote(other.name_of(row.path))} is larger"

    def _plan(self, path: str, opened: ExitStack) -> Plan:
        self._refuse_link_into_copy(path)
        ours = self._open_ours(path, opened)
        known, records = self._known(path, ours), ours.row.records if ours else 0
        rebuild = Rebuild(ours if ours and has_remains(ours.row) else None, known)
        for replica in self._replicas:
            with rebuild.trying(replica.name_of(path)):
                copy = replica.open(path, opened)
                if not (records or known.is_original(copy)):
                    known.require_same_origin(copy, replica)
                self._require_encoding(path, ours, copy)
                rebuild.copies.append(copy)
        try:
            result = rebuild.run()
        except OtherVersion:
            return Plan(path, records, None, [], rebuild.passed_over, _AMBIGUOUS)
        names = [copy.name for copy in rebuild.copies if copy.name not in rebuild.passed_over]
        if not (result and (result.is_whole or len(result.keys) > records)):
            no_help = dict.fromkeys(names, "it is damaged too, and can't make up for the damage")
            return Plan(path, records, None, [], rebuild.passed_over | no_help)
        files = {each.file for each in result.data.ranges}
        used = [copy.name for copy in rebuild.copies if copy.whole.file in files]
        # A copy that only shows some bytes to be junk lends none of its own.
        removed = 0 if used or not ours else ours.row.size - result.data.size
        return Plan(path, records, result, used or names[:1], rebuild.passed_over, removed=removed)

    def _refuse_link_into_copy(self, path: str) -> None:
        tree = self._dataset.tree
        real = tree.real(path) if path in self._catalog.rows else tree.root
        if not within(real, tree.root) and any(each.holds(real) for each in self._replicas):
            raise OSError(f"it is a link to {quote(real)}, and copies are never written to")

    def _open_ours(self, path: str, opened: ExitStack) -> Copy | None:
        """None if the file is missing, or its storage gives none of its bytes."""
        tree, row = self._dataset.tree, self._catalog.unchecked.get(path)
        if row:
            return open_copy(path, self._dataset, row, opened)
        if failure := self._catalog.failures.get(path):
            location = tree.place(path)
            is_unseen = os.path.exists(location) and not os.access(location, os.R_OK)
            if is_unseen or os.path.isdir(location) or failure.kind == "unindexed":
                raise OSError(failure.cause)
        return None

    def _known(self, path: str, ours: Copy | None) -> Known:
        records = self._report.written_records(path) or self._cut_by_index.get(path)
        known = Known(records)
        if ours and ours.row.records:
            return known._replace(original=ours.row.was)
        if former := self._catalog.former.get(path):
            is_whole = former.intact and not former.known_size
            known = known._replace(original=former.identity if is_whole else former.was)
        elif ours and ours.row.content == "lfs_pointer":
            known = known._replace(digest=stated_digest(ours.whole.file))
        elif ours:
            size = ours.row.size if ours.row.content == "zeros" else 0
            known = known._replace(original=ours.row.was, least_size=size)
        maps = {row.path: SegmentMap(row, self._dataset.map_block) for row in self._fellows(path)}
        return known._replace(fellows=maps)

    @cached_property
    def _cut_by_index(self) -> dict[str, int]:
        """The shards whose offset index goes on past their end, and how many records it lists."""
        return {
            shard.path: index.listed_records
            for index, shard, _ in self._corrections.indexes
            if shard.encoding == "none" and index.listed_bytes > shard.size
        }

    def _require_encoding(self, path: str, ours: Copy | None, copy: Copy) -> None:
        """The shard's reader takes only one."""
        fellows = self._intact.get(set_of(path), [])
        rows = [ours.row] if ours and ours.shows_encoding else fellows
        encoding = copy.row.outward_encoding
        if rows and copy.shows_encoding and all(row.outward_encoding != encoding for row in rows):
            raise OtherVersion(f"its encoding is {encoding}, and not {rows[0].outward_encoding}")

    def _is_meant_empty(self, path: str) -> bool:
        row, sizes = self._catalog.rows.get(path), (each.size_of(path) for each in self._replicas)
        if not row or row.size or self._report.written_records(path):
            return False
        return set(sizes) - {None} == {0}

    def _fellows(self, path: str) -> list[Row]:
        """A few intact shards: of the same set if there are any, or else of the same folder."""
        near = (rows for name, rows in self._intact.items() if split(name)[0] == split(path)[0])
        found = self._intact.get(set_of(path)) or next(chain(near, self._intact.values()), [])
        return found[:_MOST_FELLOWS]

    @cached_property
    def _sets(self) -> dict[str, list[str]]:
        return {each.name: each.paths for each in self._catalog.sets()}

    @cached_property
    def _intact(self) -> dict[str, list[Row]]:
        """By set."""
        found, damaged = defaultdict(list), set(self._report.damaged_paths())
        for row in self._catalog.unchecked.every():
            if row.records and row.path not in damaged:
                found[set_of(row.path)].append(row)
        return dict(found)

    @cached_property
    def _only_in_copies(self) -> dict[str, Replica]:
        """The paths that would belong to one of the source's sets, and that it does not have."""
        tree, found = self._dataset.tree, {}
        folders = [] if tree.only else sorted(self._catalog.shard_folders)
        for replica, folder in product(reversed(self._replicas), folders):
            for path in sorted(join(folder, name) for name in replica.names_in(folder)):
                is_new = set_of(path) in self._sets and path not in self._catalog.rows
                if is_new and not (tree.excludes(path) or os.path.lexists(tree.place(path))):
                    found[path] = replica
        return found
