"""Shards that are numbered as `train-00003-of-00010` is: which are missing, and which are stale."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.storage.rows import Row

from . import names
from .sets import numbers_in, set_of, without_hashes

LONGEST = 1_000_000
# Past these, missing shards are counted and not named.
_MOST_NAMED_OF_ONE, _MOST_NAMED = 1000, 5000
_SERIES = re.compile(r"(.*[-_])([0-9]+)([-_]of[-_]([0-9]+)(.*))", re.I | re.S)

# For the text before and after the numbers of some members: those numbers, with their spelling.
_Parts = dict[tuple[str, str], dict[int, str]]


class Place(NamedTuple):
    """`train-00003-of-00010.gz` is `train-`, `00003` and `-of-00010.gz`, and then 10 and `.gz`."""

    before: str
    digits: str
    after: str
    total: int
    ending: str

    @property
    def series(self) -> tuple[str, str]:
        return self.before, self.after


def place_of(path: str) -> Place | None:
    folder, name = split(path)
    if not (match := _SERIES.fullmatch(name)) or names.is_partial_download(name):
        return None
    return Place(join(folder, match[1]), match[2], match[3], int(match[4]), match[5])


def ends_with_place(path: str) -> bool:
    """Whether no extension follows its numbers that could name a format."""
    return (place := place_of(path)) is not None and not place.ending


class Gaps(NamedTuple):
    """The paths that a series promises and lacks."""

    first: list[str]
    more: int  # how many follow those
    rest: Iterator[str]  # the ones that follow, which may be too many to keep


def gaps(source: str, sets: Sequence[list[str]]) -> Iterator[Gaps]:
    """Those of each series that has any.

    The members of a series may have endings of their own, such as a hash, or be in several folders.
    So those with one stem and total are taken together, unless a number would then occur twice.
    """
    found = defaultdict[tuple[str, int], _Parts](dict)
    set_names = cache(lambda: {set_of(members[0]) for members in sets})
    for members in sets:
        first, last = place_of(min(members)), place_of(max(members))
        if not first or (last and first.series == last.series and len(members) == first.total):
            continue
        if any(set_of(name) in set_names() for name in _originals(members[0])):
            continue  # a spare copy of a member can't stand for it
        for path in members:
            if place := _within_limit(source, path):
                parts = found[split(place.before)[1], place.total]
                parts.setdefault(place.series, {})[int(place.digits)] = place.digits
    room = _MOST_NAMED
    for (_, total), parts in found.items():
        for series, present in _joined(parts).items():
            absent = _absent(series, total, present)
            if paths := list(islice(absent, max(1, min(room, _MOST_NAMED_OF_ONE)))):
                room -= len(paths)
                yield Gaps(paths, max(0, total - len(present) - len(paths)), absent)


def _absent(series: tuple[str, str], total: int, present: dict[int, str]) -> Iterator[str]:
    (before, after), width = series, min(map(len, present.values()))
    low = 1 if total in present and 0 not in present else 0
    return (f"{before}{n:0{width}}{after}" for n in range(low, low + total) if n not in present)


def _within_limit(source: str, path: str) -> Place | None:
    if (place := place_of(path)) and place.total > LONGEST:
        cause = f"its name gives a series of {place.total:,} shards, and the limit is {LONGEST:,}"
        raise Error(join(source, path), cause, "Rename it, or name it with --exclude.")
    return place


def _joined(parts: _Parts) -> _Parts:
    """All the parts as one if their numbers differ, or else those of each folder, or else none."""
    together = {n: digits for part in parts.values() for n, digits in part.items()}
    if len(together) == sum(map(len, parts.values())):
        return {min(parts): together}
    by_folder = defaultdict[str, _Parts](dict)
    for key, part in parts.items():
        by_folder[key[0]][key] = part
    if len(by_folder) == 1:
        return parts
    return {key: part for each in by_folder.values() for key, part in _joined(each).items()}


def _originals(path: str) -> list[str]:
    """The files of which it is named as a backup or an unfinished download."""
    return [name for name in (*names.finished_names(path), names.backed_up(path)) if name]


class Stale:
    """The shards that a writer left behind when it was run again and did not write over them."""

    def __init__(self, shards: Iterable[Row]) -> None:
        self.why: dict[str, str] = {}  # by path
        self._abandoned: set[tuple[str, str]] = set()
        groups = defaultdict[tuple[str, str], list[tuple[Place, Row]]](list)
        for row in shards:
            if place := place_of(row.path):
                groups[place.before, without_hashes(place.ending)].append((place, row))
        for members in groups.values():
            self._compare(sorted(members, key=lambda each: each[1].mtime, reverse=True))

    def __contains__(self, path: str) -> bool:
        """It also has the missing members of a series that has only stale ones."""
        place = place_of(path)
        return path in self.why or bool(place and place.series in self._abandoned)

    def _compare(self, members: list[tuple[Place, Row]]) -> None:
        times = defaultdict(list)
        for place, row in members:
            times[place.total].append(row.mtime)
        # By the middle mtime, so that one old shard which was fetched again does not decide.
        newest = max(times, key=lambda total: (median_low(times[total]), total))
        from_zero = any(place.total == newest and not int(place.digits) for place, _ in members)
        taken: dict[int, str] = {}
        for place, row in members:
            number, path = int(place.digits), row.path
            if place.total != newest:
                self.why[path] = f"of a series of {place.total:,}, beside a newer one of {newest:,}"
            elif number > newest - from_zero:
                self.why[path] = f"numbered past the end of its series of {newest:,}"
            elif taken.setdefault(number, path) != path:
                self.why[path] = f"in the same place of its series as {quote(taken[number])}"
        wanted = {place.series for place, row in members if row.path not in self.why}
        self._abandoned |= {place.series for place, _ in members} - wanted


# These two help `repair` to find, in a copy, a shard whose name the source does not give.


def seat_of(path: str) -> tuple[str, int] | None:
    """The same for all the names that one missing member of a series may have had.

    Its hash and its folder can't be known, nor always whether the numbers start at 0 or at 1.
    """
    if not (place := place_of(split(path)[1])):
        return None
    series = f"{place.before}{place.total}{set_of(place.after)}"
    return series, int(place.digits) % max(1, place.total)


def gap_fillers(candidates: Collection[str], shards: Iterable[str]) -> set[str]:
    """The candidates with a number that lies between those of two shards of their set.

    It must be padded as theirs are, and no shard or other candidate may have it, with any ending.
    Otherwise it is from another run of a writer. A series is left out, because its total says which
    members it has.
    """
    claims = defaultdict[tuple[str, int], list[tuple[str, str]]](list)
    for path in (each for each in candidates if not place_of(each)):
        for before, digits in numbers_in(path):
            claims[before, int(digits)].append((path, digits))
    known = defaultdict[tuple[str, str], list[str]](list)  # by set, and the text before them
    for path in (each for each in shards if not _originals(each)) if claims else ():
        for before, digits in numbers_in(path):
            claims.pop((before, int(digits)), None)
            known[set_of(path), before].append(digits)
    ends = {key: (min(each, key=int), max(each, key=int)) for key, each in known.items()}
    found = set()
    for (before, number), [(path, digits), *rivals] in claims.items():
        low, high = ends.get((set_of(path), before), ("0", "0"))
        if not rivals and int(low) < number < int(high) and digits == str(number).zfill(len(low)):
            found.add(path)
    return found
