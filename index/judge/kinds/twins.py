"""Finds the sets that a job may read in step, such as images and their labels.

Such *twins* have as many shards, and as many records in each as far as is known, but their records
differ in kind. They are looked for in the same folder first. Only a set that has none there is
compared with those further away, so the pairs of many like folders stay apart.
"""

import re
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from math import inf
from operator import eq
from typing import NamedTuple

from tfrecordfs.index.base.paths import split, with_folders_above
from tfrecordfs.index.judge.sets import split_named_by

from .counts import Count, Counted

LEAST_RECORDS = 20  # fewer agree by chance
_SEPARATORS = re.compile(r"[\W_]+")
_MOST_TRIED = 32  # other counts, on either side of that of a set whose own is not known

# Whether the records of two sets differ in kind.
Differ = Callable[[Counted, Counted], bool]


class Twins(NamedTuple):
    sets: list[Counted]
    counts: Sequence[Count]  # of the shards at each position, going by all the sets
    has_kinds: bool = True  # else they are only alike, so far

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
        if all(each.name in found for each in members) or not members[1:]:
            continue
        for alike in _by_counts(members, differ):
            is_new = any(each.name not in found for each in alike.sets)
            for part in _by_subject(alike.sets, differ) if is_new else ():
                known = {id(old): old.sets for one in part if (old := found.get(one.name))}
                every = {each.name: each for each in chain(part, *known.values())}
                found |= dict.fromkeys(every, Twins([*every.values()], alike.counts))
    return found


def _by_subject(sets: list[Counted], differ: Differ) -> Iterable[list[Counted]]:
    """Where one word names many subjects that each have their own twins, those stay apart.

    That is `images/cats` with `labels/cats`. Two subjects may be `left` and `right`, and don't.
    """
    words = [_SEPARATORS.split(each.name) for each in sets]
    shortest = min(map(len, words))
    for at in range(-shortest, shortest):
        parts = defaultdict(list)
        for each, own in zip(sets, words, strict=True):
            parts[own[at]].append(each)
        if len(parts) > 2 and all(_has_kinds(part, differ) for part in parts.values()):
            return parts.values()
    return [sets]


def _has_kinds(sets: list[Counted], differ: Differ) -> bool:
    return any(differ(sets[0], other) for other in sets[1:])


def of_one_split(names: Sequence[str]) -> Iterator[list[str]]:
    """The groups within which sets may be twins. A set that names no split is in all of them."""
    parts = defaultdict[str, list[str]](list)
    for name in names:
        parts[split_named_by(name)].append(name)
    unnamed = parts.pop("", [])
    return (own + unnamed for own in [*parts.values()] or [[]])


def _by_split(sets: list[Counted]) -> Iterable[list[Counted]]:
    """Different splits are never in step. A set that names none may belong to the only one."""
    parts = defaultdict(list)
    for each in sets:
        parts[split_named_by(each.name)].append(each)
    return [sets] if sum(map(bool, parts)) < 2 else parts.values()


def _by_counts(sets: list[Counted], differ: Differ) -> Iterator[Twins]:
    """Groups whose counts agree. A damaged set joins the likeliest that would fit."""
    whole = defaultdict[tuple[int | None, ...], list[Counted]](list)
    for each in sets:
        whole[tuple(None if count.has_gaps else count.known for count in each.counts)].append(each)
    sound = [part for key, some in whole.items() if None not in key for part in _by_split(some)]
    groups = [Twins(some, some[0].counts, _has_kinds(some, differ)) for some in sound]
    splits = [max(split_named_by(each.name) for each in some) for some in sound]
    ordered = sorted((each.records, number) for number, each in enumerate(groups))
    for each in (each for key, some in whole.items() if None in key for each in some):
        own = Twins([each], each.counts, has_kinds=False)
        named = split_named_by(each.name)
        at = bisect_left(ordered, (records := own.records,))
        near = ordered[max(0, at - _MOST_TRIED) : at + _MOST_TRIED]
        for _, number in sorted(near, key=lambda other: abs(other[0] - records)):
            others = groups[number].sets
            if named and splits[number] not in ("", named):
                continue
            # They have the same folder, or the same name.
            is_near = any(map(eq, split(each.name), split(others[0].name)))
            counts = _meet(each.counts, groups[number].counts, is_near)
            if counts and (groups[number].has_kinds or differ(each, others[0])):
                others.append(each)
                groups[number], splits[number] = Twins(others, counts), named or splits[number]
                break
        else:
            insort(ordered, (records, len(groups)))
            groups.append(own)
            splits.append(named)
    return (each for each in groups if each.has_kinds and each.records >= LEAST_RECORDS)


def _meet(ours: Sequence[Count], theirs: Sequence[Count], is_near: bool) -> list[Count] | None:
    """The more else speaks for two sets, the less the count of a damaged shard has to agree."""
    pairs = list(zip(ours, theirs, strict=True))
    agreeing = sum(one.least for one, other in pairs if one.known and one.known == other.known)

    def meet(one: Count, other: Count) -> Count | None:
        met = one.uncut().meet(other.uncut()) if is_near else one.meet(other)
        if met or agreeing < LEAST_RECORDS:
            return met
        sound = [each for each in (one, other) if each.known is not None and not each.has_gaps]
        return None if sound[1:] else sound[0] if sound else Count(0, one.likely, inf, True, True)

    met = [count for pair in pairs if (count := meet(*pair))]
    return met if len(met) == len(pairs) else None
