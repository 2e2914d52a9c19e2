"""Finds the sets that a job may read in step, such as images and their labels.

Such *twins* have as many shards, and as many records in each as far as is known, but their records
differ in kind. They are looked for in the same folder first. Only a set that has none there is
compared with those further away, so the pairs of many like folders stay apart.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from tfrecordfs.index.base.paths import split, with_folders_above

from .counts import Count, Counted
from .sets import family_of, splits_of

LEAST_RECORDS = 20  # fewer agree by chance
_MOST_TRIED = 32  # other counts, on either side of that of a set whose own is not known

# Whether the records of two sets differ in kind.
Differ = Callable[[Counted, Counted], bool]


class Twins(NamedTuple):
    sets: list[Counted]
    counts: Sequence[Count]  # of the shards at each position, going by all the sets

    @property
    def records(self) -> int:
        return sum(each.likely for each in self.counts)


def find(sets: Iterable[Counted], differ: Differ) -> dict[str, Twins]:
    """By the name of each set that has any."""
    scopes = defaultdict[tuple[str, int], list[Counted]](list)
    for each in sets:
        for folder in with_folders_above([split(each.name)[0]]):
            scopes[folder, len(each.paths)].append(each)
    found: dict[str, Twins] = {}
    for folder, size in sorted(scopes, key=lambda scope: -len(scope[0])):
        members = scopes[folder, size]
        if not members[1:] or len({family_of(each.name) for each in members}) < 2:
            continue
        for alike in (a for part in _by_split(members) for a in _by_counts(part, folder, differ)):
            is_new = any(each.name not in found for each in alike.sets)
            if is_new and alike.records >= LEAST_RECORDS and _has_kinds(alike.sets, differ):
                known = {id(old): old for one in alike.sets if (old := found.get(one.name))}
                every = {e.name: e for twins in (alike, *known.values()) for e in twins.sets}
                found |= dict.fromkeys(every, Twins([*every.values()], alike.counts))
    return found


def _has_kinds(sets: list[Counted], differ: Differ) -> bool:
    return any(differ(sets[0], other) for other in sets[1:])


def _by_split(sets: list[Counted]) -> Iterable[list[Counted]]:
    """Different splits are never in step. A set that names none may belong to the only one."""
    parts = defaultdict(list)
    for each in sets:
        parts[splits_of(each.name)].append(each)
    return [sets] if sum(map(bool, parts)) < 2 else parts.values()


def _by_counts(sets: list[Counted], folder: str, differ: Differ) -> Iterator[Twins]:
    """Groups whose counts agree. A damaged set joins the likeliest that would fit."""
    whole = defaultdict[tuple[int | None, ...], list[Counted]](list)
    for each in sets:
        whole[tuple(None if count.has_gaps else count.known for count in each.counts)].append(each)
    groups = [Twins(each, each[0].counts) for key, each in whole.items() if None not in key]
    ordered = sorted((each.records, number) for number, each in enumerate(groups))
    for each in (each for key, some in whole.items() if None in key for each in some):
        own = Twins([each], each.counts)
        at = bisect_left(ordered, (records := own.records,))
        near = ordered[max(0, at - _MOST_TRIED) : at + _MOST_TRIED]
        for _, number in sorted(near, key=lambda other: abs(other[0] - records)):
            others = groups[number].sets
            is_beside = split(each.name)[0] == split(others[0].name)[0] == folder
            counts = _meet(each.counts, groups[number].counts, is_beside)
            if counts and _has_kinds([each, *others], differ):
                groups[number] = Twins([*others, each], counts)
                break
        else:
            insort(ordered, (records, len(groups)))
            groups.append(own)
    return (each for each in groups if each.sets[1:])


def _meet(ours: Sequence[Count], theirs: Sequence[Count], is_beside: bool) -> list[Count] | None:
    """The more else speaks for two sets, the less the count of a damaged shard has to agree."""
    pairs = list(zip(ours, theirs, strict=True))
    agreeing = sum(one.least for one, other in pairs if one.known and one.known == other.known)

    def meet(one: Count, other: Count) -> Count | None:
        may_be_longer = is_beside and (one.known or other.known)
        met = one.uncut().meet(other.uncut()) if may_be_longer else one.meet(other)
        if met or agreeing < LEAST_RECORDS:
            return met
        sound = [each for each in (one, other) if each.known is not None and not each.has_gaps]
        return None if sound[1:] else sound[0] if sound else Count(0, one.likely, inf, True, True)

    met = [count for pair in pairs if (count := meet(*pair))]
    return met if len(met) == len(pairs) else None
