"""Which shards belong together, going by their names, and which of a series are missing."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter

from tfrecordfs.index.base.paths import split

from .names import is_partial_download

_MOST_MISSING = 1000  # of one series
_SERIES = re.compile(r"(.*-)([0-9]{1,9})(-of-([0-9]{1,9})(?![0-9]).*)", re.I | re.S)
_DIGITS = re.compile(r"[0-9]+")
_HEXADECIMAL = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4})*", re.I)
_PURPOSE = re.compile(r"train|test|eval|val|dev|holdout|tune")
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9)


def set_of(path: str) -> str:
    """The set that a shard belongs to: its path, with # for each number in its name."""
    cut = path.rfind("/") + 1
    return path[:cut] + _DIGITS.sub("#", path[cut:])


def kin_of(path: str) -> tuple[str, int, frozenset[str]]:
    """The same for shards that a job would read together, though they differ by letters or a UUID.

    Such names are equally long. Words like `train` and `test` tell the sets of a folder apart.
    """
    folder, name = split(path)
    shape = _DIGITS.sub("#", _HEXADECIMAL.sub("#", name))
    return folder, len(shape), frozenset(_PURPOSE.findall(name.lower()))


def group_into_sets(paths: Sequence[str], apart: set[str]) -> dict[tuple[str, str], list[slice]]:
    """Group paths into sets, leaving out those in `apart`.

    Each key is a set's folder and name. Its value is the slices of `paths` that hold its members.
    """
    sets: dict[tuple[str, str], list[slice]] = defaultdict(list)
    end = 0
    for run in _runs(paths):
        for outside, flags in groupby(map(apart.__contains__, run)):
            start, end = end, end + len(list(flags))
            if not outside:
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


def missing_from_series(members: list[str]) -> tuple[list[str], int]:
    """The paths that names such as `-00003-of-00010` promise, given one set's paths in order.

    A name may promise any number, so past a limit they are only counted. That count comes second.
    """
    missing: list[str] = []
    more = 0
    first, last = _place_in_series(members[0]), _place_in_series(members[-1])
    if not first or (last and first[::2] == last[::2] and len(members) == int(first[3])):
        return missing, more
    series: dict[tuple[str, int, str, int], set[int]] = defaultdict(set)
    for place in filter(None, map(_place_in_series, members)):
        series[place[0], len(place[1]), place[2], int(place[3])].add(int(place[1]))
    for (stem, width, ending, total), present in series.items():
        low = 1 if total in present and 0 not in present else 0
        absent = (number for number in range(low, low + total) if number not in present)
        missing += (f"{stem}{number:0{width}}{ending}" for number in islice(absent, _MOST_MISSING))
        more += max(0, total - len(present) - _MOST_MISSING)
    return missing, more


def _place_in_series(path: str) -> tuple[str, ...] | None:
    """For `train-00003-of-00010.gz`: ("train-", "00003", "-of-00010.gz", "00010")."""
    match = _SERIES.fullmatch(path)
    return match.groups() if match and not is_partial_download(path) else None
