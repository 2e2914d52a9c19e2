"""Pairs a set with a NumPy array beside it that has a row for each of its records.

A job takes labels or offsets from such an array by a record's position. We can't correct it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.judge import names
from tfrecordfs.index.judge.roles import Roles
from tfrecordfs.index.storage.rows import Row

from .counts import Count, Counted, together

_Lengths = list[tuple[int, str]]  # sorted; each is a number of rows, and the path of its array


class Arrays(NamedTuple):
    of_sets: dict[str, str]  # by the name of each set that has any, the path of one
    paths: set[str]  # all that belong to a set
    short: set[str]  # the sets that have fewer records than their array has rows


def beside_shards(roles: Roles) -> list[Row]:
    found = roles.catalog.diagnosed("npy", "zip")
    arrays = (row for row in found if row.content == "npy" or names.is_npz(row.path))
    return [r for r in arrays if not r.is_shard and split(r.path)[0] in roles.shard_folders]


def pair(
    arrays: Iterable[Row], lengths_of: Callable[[Row], Sequence[int]], sets: Iterable[Counted]
) -> Arrays:
    # By folder, and again by folder and the name up to its first dot.
    lengths = defaultdict[tuple[str, str | None], _Lengths](list)
    for rows, path in sorted((n, row.path) for row in arrays for n in lengths_of(row) if n):
        lengths[split(path)[0], None].append((rows, path))
        lengths[_stem(path)].append((rows, path))
    found = Arrays({}, set(), set())
    spans: set[tuple[tuple[str, str | None], int, int]] = set()
    for each in sets:
        records = sum(count.least for count in each.counts)
        for key, count in _wanted(each):
            some = lengths.get(key, [])
            start, stop = (bisect_left(some, (n,)) for n in (count.least, count.most + 1))
            if start < stop:
                found.of_sets.setdefault(each.name, some[start][1])
                if key[1] is None and some[start][0] > records:
                    found.short.add(each.name)
                spans.add((key, start, stop))
    found.paths.update(path for key, start, stop in spans for _, path in lengths[key][start:stop])
    return found


def _wanted(shards: Counted) -> Iterator[tuple[tuple[str, str | None], Count]]:
    """Where to look for how many rows, from the best evidence to the least.

    A shard that has no records, or has lost its end, could match any length. So it takes only an
    array of its own name, and in the whole set it counts for no more than twice the largest.
    """
    folder = split(shards.name)[0], None
    for path, count in zip(shards.paths, shards.counts, strict=True):
        yield _stem(path), count._replace(most=count.uncut().most + 1)  # offsets may have the end
    if largest := max(each.known or 0 for each in shards.counts):
        every = (
            n._replace(most=min(n.uncut().most, n.likely + 2 * largest)) for n in shards.counts
        )
        yield folder, together(every)
    elif any(each.least for each in shards.counts):
        yield folder, together(each.uncut() for each in shards.counts)
    yield from (
        (folder, each) for each in shards.counts if each.known or (each.least and not largest)
    )


def _stem(path: str) -> tuple[str, str]:
    folder, name = split(path)
    return folder, name.partition(".")[0]
