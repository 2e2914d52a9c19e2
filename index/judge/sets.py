"""Which shards belong together, going by their names, and which of a series are missing."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from tfrecordfs.index.base.paths import join, split

from .leftovers import finished_names
from .names import backed_up, is_partial_download

# The text before and after the numbers of some members, and those numbers with their spelling.
_Part = tuple[tuple[str, str], dict[int, str]]

_MOST_MISSING = 1000  # of one series
_SERIES = re.compile(r"(.*[-_])([0-9]{1,9})([-_]of[-_]([0-9]{1,9})(?![0-9]).*)", re.I | re.S)
_DIGITS = re.compile(r"[0-9]+")
_HEXADECIMAL = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4})*", re.I)
_PURPOSE = re.compile(r"train|trn|test|tst|eval|val|dev|holdout|tune")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_EVALUATION = re.compile(
    r"(mini)?(val|valid|validation|eval|evaluation|test|testing|dev)(set)?|holdout"
)
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9)


def set_of(path: str) -> str:
    """The set that a shard belongs to: its path, with # for each number in its name."""
    cut = path.rfind("/") + 1
    return path[:cut] + _DIGITS.sub("#", path[cut:])


def without_hashes(path: str) -> str:
    """With # for each hash or UUID in the name. Digits alone may be a date, and stay."""
    folder, name = split(path)
    return join(folder, _HEXADECIMAL.sub(lambda m: m[0] if m[0].isdigit() else "#", name))


def family_of(path: str) -> str:
    """As `set_of`, but the same for shards whose names differ by a hash or a UUID too."""
    return set_of(without_hashes(path))


def purposes_of(path: str) -> frozenset[str]:
    """The words of a path that name training, validation or test data."""
    words = (word.lower() for word in _WORD.findall(path))
    return frozenset(word for word in words if "train" in word or _EVALUATION.fullmatch(word))


def gap_fillers(candidates: Collection[str], shards: Iterable[str]) -> set[str]:
    """The candidates with a number that lies between those of two shards of their set.

    It must be padded as theirs are, and no shard or other candidate may have it, with any ending.
    Otherwise it is from another run of a writer. A series is left out, because its total says which
    members it has.
    """
    claims = defaultdict[tuple[str, int], list[tuple[str, str]]](list)
    for path in (each for each in candidates if not place_in_series(each)):
        for before, digits in _numbers(path):
            claims[before, int(digits)].append((path, digits))
    known = defaultdict[tuple[str, str], list[str]](list)  # by set, and the text before them
    for path in (each for each in shards if not _originals(each)) if claims else ():
        for before, digits in _numbers(path):
            claims.pop((before, int(digits)), None)
            known[set_of(path), before].append(digits)
    ends = {key: (min(each, key=int), max(each, key=int)) for key, each in known.items()}
    found = set()
    for (before, number), [(path, digits), *rivals] in claims.items():
        low, high = ends.get((set_of(path), before), ("0", "0"))
        if not rivals and int(low) < number < int(high) and digits == str(number).zfill(len(low)):
            found.add(path)
    return found


def _numbers(path: str) -> Iterator[tuple[str, str]]:
    """Each number in its name, after all the text that comes before it."""
    return ((path[: e.start()], e[0]) for e in _DIGITS.finditer(path, path.rfind("/") + 1))


def seat_of(path: str) -> tuple[str, int] | None:
    """The same for all the names that one missing member of a series may have had.

    Its hash and its folder can't be known, nor always whether the numbers start at 0 or at 1.
    """
    if not (place := place_in_series(split(path)[1])):
        return None
    stem, number, ending, total = place
    return f"{stem}{int(total)}{family_of(ending)}", int(number) % max(1, int(total))


class Kin(NamedTuple):
    """The same for shards that a job reads together, though they differ by letters or a UUID."""

    folder: str
    purposes: frozenset[str]  # words such as `train` and `test`, which tell a folder's sets apart
    extension: str
    length: int


def kin_of(path: str) -> Kin:
    folder, name = split(path)
    shape = _DIGITS.sub("#", _HEXADECIMAL.sub("#", name))
    purposes = frozenset(_PURPOSE.findall(name.lower()))
    return Kin(folder, purposes, os.path.splitext(shape)[1], len(shape))


def is_for_evaluation(path: str) -> bool:
    """Whether a shard is named like validation or test data. The nearest name that tells counts."""
    for name in reversed(path.split("/")):
        words = [word.lower() for word in _WORD.findall(name)]
        if any(map(_EVALUATION.fullmatch, words)) or any("train" in word for word in words):
            return not any("train" in word for word in words)
    return False


def glob_for_set(path: str) -> str:
    """A pattern that matches the shards of this one's set."""
    folder, name = split(glob.escape(path))
    return join(folder, re.sub(r"[0-9*#]+", "*", _HEXADECIMAL.sub("*", name)))


def group_into_sets(paths: Sequence[str]) -> dict[tuple[str, str], list[slice]]:
    """Each key is a set's folder and name. Its value is the slices of `paths` with its members."""
    sets: dict[tuple[str, str], list[slice]] = defaultdict(list)
    end = 0
    for run in _runs(paths):
        start, end = end, end + len(run)
        sets[split(run[0])[0], set_of(run[0])].append(slice(start, end))
    return sets


def _runs(paths: Sequence[str]) -> Iterator[list[str]]:
    """Cut `paths` into runs that are certain to be of one set.

    Calling `set_of` for each of 100,000 paths is slow. So all digits are turned to zeros in one
    pass, and neighbours that then look alike, and are in one folder, form a run.
    """
    rest = iter(paths)
    for shape, alike in groupby("\0".join(paths).translate(_ZERO_DIGITS).split("\0")):
        folder = itemgetter(slice(shape.rfind("/") + 1))
        yield from (list(run) for _, run in groupby(islice(rest, len(list(alike))), folder))


def missing_from_series(sets: Sequence[list[str]]) -> Iterator[tuple[list[str], int]]:
    """For each series with gaps: the paths that names such as `-00003-of-00010` promise.

    A name may promise any number, so past a limit they are only counted. That count comes second.
    The members of a series may have endings of their own, such as a hash, or be in several folders.
    So those with one stem and total are taken together, unless a number would then occur twice.
    """
    found = defaultdict[tuple[str, int], dict[tuple[str, str], dict[int, str]]](dict)
    names = cache(lambda: {set_of(members[0]) for members in sets})
    for members in sets:
        first, last = place_in_series(min(members)), place_in_series(max(members))
        if first and not (last and first[::2] == last[::2] and len(members) == int(first[3])):
            if any(set_of(name) in names() for name in _originals(members[0])):
                continue  # a spare copy of a member can't stand for it
            for stem, number, ending, total in filter(None, map(place_in_series, members)):
                parts = found[split(stem)[1], int(total)]
                parts.setdefault((stem, ending), {})[int(number)] = number
    for (_, count), parts in found.items():
        for (stem, ending), present in _joined(parts):
            low = 1 if count in present and 0 not in present else 0
            width = min(map(len, present.values()))
            absent = islice((n for n in range(low, low + count) if n not in present), _MOST_MISSING)
            if paths := [f"{stem}{n:0{width}}{ending}" for n in absent]:
                yield paths, max(0, count - len(present) - len(paths))


def _originals(path: str) -> list[str]:
    """The files of which it is named as a backup or an unfinished download."""
    return [name for name in (*finished_names(path), backed_up(path)) if name]


def _joined(parts: dict[tuple[str, str], dict[int, str]]) -> Iterable[_Part]:
    """All the parts as one if their numbers differ, or else those of each folder, or else none."""
    together = {n: text for part in parts.values() for n, text in part.items()}
    if len(together) == sum(map(len, parts.values())):
        return [(min(parts), together)]
    by_folder = defaultdict[str, dict[tuple[str, str], dict[int, str]]](dict)
    for key, part in parts.items():
        by_folder[key[0]][key] = part
    if len(by_folder) == 1:
        return parts.items()
    return [part for each in by_folder.values() for part in _joined(each)]


def place_in_series(path: str) -> tuple[str, ...] | None:
    """For `train-00003-of-00010.gz`: ("train-", "00003", "-of-00010.gz", "00010")."""
    match = _SERIES.fullmatch(path)
    return match.groups() if match and not is_partial_download(path) else None
