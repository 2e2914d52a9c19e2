"""Finds the shards that an earlier run of a writer has left among those of a later one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from statistics import median_low

from tfrecordfs.index.base.text import quote
from tfrecordfs.index.judge.sets import place_in_series, without_hashes
from tfrecordfs.index.storage.rows import Row

from .findings import Code, Finding

_Member = tuple[int, int, Row]  # the total in its name, its number, and the shard


def stale_series(shards: list[Row]) -> Iterator[Finding]:
    """A writer that is run again leaves behind the old shards that it does not write over."""
    series = defaultdict[tuple[str, str], list[_Member]](list)
    for row in shards:
        if place := place_in_series(row.path):
            key = place[0], without_hashes(place[2].partition(place[3])[2])
            series[key].append((int(place[3]), int(place[1]), row))
    fix = "Move the shards that you don't want out of the folder."
    for members in series.values():
        members.sort(key=lambda each: each[2].mtime, reverse=True)
        newest = _newest_total(members)
        first = 0 if any(each[:2] == (newest, 0) for each in members) else 1
        taken: dict[int, Row] = {}
        for total, number, row in members:
            if total != newest:
                why = f"It is of a series of {total:,}, beside a newer one of {newest:,}"
            elif number >= first + total:
                why = f"Its number is past the end of its series of {total:,}"
            elif taken.setdefault(number, row) is not row:
                why = f"It has the same place in its series as {quote(taken[number].path)}"
            else:
                continue
            yield Finding(Code.STALE_SERIES, row.path, f"{why}, and a glob would read it too.", fix)


def _newest_total(members: list[_Member]) -> int:
    """By the middle mtime, so that one old shard which was fetched again does not decide."""
    times = defaultdict(list)
    for total, _, row in members:
        times[total].append(row.mtime)
    return max(times, key=lambda total: (median_low(times[total]), total))


def unwanted(spare: Collection[str], shards: list[Row]) -> Callable[[str], bool]:
    """A test for the paths that are not worth restoring.

    Those are the `spare` shards, and the missing members of a series that has only spare ones.
    """
    kept = {_series_of(row.path) for row in shards if row.path not in spare} if spare else set()
    abandoned = set(map(_series_of, spare)) - kept - {None}
    return lambda path: path in spare or _series_of(path) in abandoned


def _series_of(path: str) -> tuple[str, ...] | None:
    """The text before and after its number."""
    place = place_in_series(path)
    return place and place[::2]
