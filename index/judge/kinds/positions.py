"""Which shards a job reads together: those that have the same position in sets that are twins.

This prepares the sets of a source for `twins`, which compares them. Any thread may ask.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.judge.sets import family_of, in_order, label_of, parted_by_name
from tfrecordfs.index.judge.verdicts import Verdicts
from tfrecordfs.index.records.framing import OVERHEAD
from tfrecordfs.index.storage.rows import Row

from . import twins
from .counts import Counted, counted

_ANOTHER_ORDER = 8  # the ratio of two sets' mean sizes of records
_FEW = 8  # sets of one family, or parts of one set, that are each looked into
_MOST_CUT = 3  # a cut shard's twin may be so many times as long, on no other evidence


class Keys(NamedTuple):
    """The feature keys of a shard's first records."""

    always: frozenset[str]
    ever: frozenset[str]


class Position(NamedTuple):
    paths: list[str]
    written: int | None  # how many records each had, if any of them tells
    # Those after whose end no pair can shift, and that may never have been as long as the others.
    short: Collection[str]


class Positions:
    def __init__(
        self,
        verdicts: Verdicts,
        sets: Mapping[str, list[str]],
        keys_of: Callable[[Row], Keys | None],
    ) -> None:
        """`sets` has the paths, even missing ones, of those that have records and may be twins."""
        self._verdicts, self._catalog, self._keys_of = verdicts, verdicts.catalog, keys_of
        self.undecided: set[str] = set()  # those that must not be pending, or twins may be missed
        self._twins = self._find(sets)
        groups = {id(each): each for each in self._twins.values()}.values()
        members = [each for group in groups for each in group.sets]
        self._seats = {path: (each, n) for each in members for n, path in enumerate(each.paths)}
        self._downloaded = {each.name: self._up_to_the_last_seen(each) for each in members}

    def of(self, path: str) -> Position | None:
        """None unless it has twins."""
        if not (seat := self._seats.get(path)):
            return None
        group, at = self._twins[seat[0].name], seat[1]
        short = {each.paths[at] for each in group.sets if self._is_short(each, at, group)}
        return Position([each.paths[at] for each in group.sets], group.counts[at].known, short)

    def twins_of(self, path: str) -> Iterator[str]:
        """The labels of the sets that are in step with its own."""
        own = self._seats.get(path, (None, 0))[0]
        others = (each for each in self._twins[own.name].sets if each is not own) if own else ()
        return (label_of(each.name, each.paths) for each in others)

    def _is_short(self, twin: Counted, at: int, group: twins.Twins) -> bool:
        if len(twin.paths) > 1:
            return at >= self._downloaded[twin.name]
        (own,), (shared,) = twin.counts, group.counts
        folders = {split(each.name)[0] for each in (twin, group.sets[0], group.sets[-1])}
        plausible = _MOST_CUT * own.likely if len(folders) == 1 else own.most
        return own.is_cut and shared.likely > plausible

    def _up_to_the_last_seen(self, twin: Counted) -> int:
        known = self._catalog.rows, self._catalog.failures, self._catalog.former
        return max(n for n, path in enumerate(twin.paths, 1) if any(path in e for e in known))

    def _find(self, sets: Mapping[str, list[str]]) -> dict[str, twins.Twins]:
        """In a large family of sets only the first is read, and it speaks for all."""
        families = Counter(map(family_of, sets))
        if len(families) == 1 and len(sets) > _FEW:
            return {}
        parts = dict(part for each in sets.items() for part in self._parted(*each).items())
        rivals = defaultdict[int, list[str]](list)
        for name, paths in parts.items():
            rivals[len(paths)].append(name)
        firsts: dict[str, list[str]] = {}  # by family: the shards of its first set
        speakers: dict[str, list[str]] = {}  # by set: the shards that show what it holds
        for name in (name for name, paths in parts.items() if len(rivals[len(paths)]) > 1):
            family = family_of(name) if families[family_of(name)] > _FEW else name
            speakers[name] = firsts.setdefault(family, parts[name])

        @cache
        def first(name: str) -> Row | None:
            return self._first_with_records(speakers[name])

        def differ(one: Counted, other: Counted) -> bool:
            return self._differ(first(one.name), first(other.name))

        waiting = {name for name in speakers if any(map(self._is_pending, parts[name]))}
        for size in {len(parts[name]) for name in waiting}:
            for names in twins.of_one_split(rivals[size]):
                if names[1:] and not waiting.isdisjoint(names):
                    self._doubt([parts[name] for name in names], [*map(first, names)])
        ready = (name for name in speakers if name not in waiting)
        return twins.find([counted(name, parts[name], self._verdicts) for name in ready], differ)

    def _doubt(self, sets: list[list[str]], firsts: list[Row | None]) -> None:
        """Sets are known to have no twins if they are of one kind, or differ in their first count.

        Any others have to be scanned whole.
        """
        rows = sorted(filter(None, firsts), key=lambda row: row.kept / row.records)
        if len(rows) == len(sets) and any(self._differ(rows[0], row) for row in rows):
            starts = [min(paths, key=in_order) for paths in sets]
            self.undecided.update(starts)
            counts = [counted("", [path], self._verdicts).counts[0] for path in starts]
            known = [None if each.has_gaps else each.known for each in counts]
            seen = Counter(known)
            for paths, own in zip(sets, known, strict=True):
                if (seen[None] or seen[own] > 1) and not any(map(self._is_pending, starts)):
                    self.undecided.update(paths)

    def _parted(self, name: str, paths: list[str]) -> Mapping[str, list[str]]:
        """Sets such as `size64` and `size256` have one name, and their records tell them apart."""
        is_worth_a_look = paths[1:] and any(parted_by_name([*sorted(paths)[:2], max(paths)]))
        for parts in parted_by_name(paths) if is_worth_a_look else ():
            if len(parts) <= _FEW and len(set(map(len, parts.values()))) == 1:
                rows = [*map(self._first_with_records, parts.values())]
                if all(rows) and any(self._differ(rows[0], e) for e in rows):
                    return parts
        return {name: paths}

    def _first_with_records(self, paths: list[str]) -> Row | None:
        for row in filter(None, map(self._catalog.rows.get, paths)):
            if row.records:
                return row
            if row.pending:
                self.undecided.add(row.path)
                break
        return None

    def _is_pending(self, path: str) -> bool:
        return bool((row := self._catalog.rows.get(path)) and row.pending)

    def _differ(self, one: Row | None, other: Row | None) -> bool:
        """Whether two shards hold different kinds of record. In doubt they do, which is safe."""
        if one is other or not (one and other):
            return False
        small, large = sorted(row.kept / row.records - OVERHEAD for row in (one, other))
        if large > _ANOTHER_ORDER * small:
            return True
        ours, theirs = self._keys_of(one), self._keys_of(other)
        return not (ours and theirs and ours.always <= theirs.ever and theirs.always <= ours.ever)
