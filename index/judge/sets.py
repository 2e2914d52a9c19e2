"""Which files belong together, going by their names. `series` is for those that give a total."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from tfrecordfs.index.base.paths import join, split

_DIGITS = re.compile(r"[0-9]+")
_HASH = re.compile(r"(?<![0-9a-z])[0-9a-f]{8,}(?:-[0-9a-f]{4,})*(?![0-9a-z])", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = (
    r"(mini)?(train|training|val|valid|validate|validation|eval|evaluate|evaluation|test|testing"
    r"|dev)(set)?|holdout|heldout"
)
_PREDICTION = re.compile(r"preds?|predict|predictions?|infer|inference|submission", re.I)
_PURPOSE = re.compile(f"{_SPLIT}|{_PREDICTION.pattern}", re.I)
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9)


def set_of(path: str) -> str:
    """The set that a shard belongs to: its path, with # for each number or hash in its name."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + _name_of_set(name.translate(_ZERO_DIGITS))


@lru_cache(1024)
def _name_of_set(name: str) -> str:
    """Its digits are all zeros, so that one call serves for a whole set."""
    return _DIGITS.sub("#", without_hashes(name))


def label_of(name: str, paths: Sequence[str]) -> str:
    """What users are shown for a set: its name, or if it has one shard, the path of that."""
    return paths[0] if len(paths) == 1 else name


def sets_by_number(path: str) -> Iterator[tuple[int, str]]:
    """Each number in its name, with the name of the set of the shards that share that number."""
    folder, name = split(without_hashes(path))
    for found in _DIGITS.finditer(name):
        before, after = (_DIGITS.sub("#", e) for e in (name[: found.start()], name[found.end() :]))
        yield int(found[0]), join(folder, before + found[0] + after)


def parted_by_name(paths: Sequence[str]) -> Iterator[dict[str, list[str]]]:
    """The ways to part a set by a number that counts no shards, as in `seq128` and `seq512`."""
    for choices in zip(*map(sets_by_number, paths), strict=False):
        numbers = sorted({number for number, _ in choices})
        if numbers[1:] and all(high - low > 1 for low, high in pairwise(numbers)):
            parts = defaultdict[str, list[str]](list)
            for (_, name), path in zip(choices, paths, strict=True):
                parts[name].append(path)
            yield parts


def without_hashes(path: str) -> str:
    """With # for each hash or UUID in the name. Digits alone may be a date, and stay."""
    folder, name = split(path)
    return join(folder, _HASH.sub(lambda m: "#" if m[0].strip("0123456789-") else m[0], name))


def shape_of(path: str) -> str:
    """The same for `train/part-1` and `day2/part-0`, or for `train.tfr` and `val.tfr`."""
    name = split(set_of(path))[1]
    return _WORD.sub(lambda word: "@" if _PURPOSE.fullmatch(word[0]) else word[0], name)


def purposes_of(path: str) -> frozenset[str]:
    """The words of a path that name a split. Any word with "train" in it counts as that."""
    return _purposes_in(path.translate(_ZERO_DIGITS))


@lru_cache(1024)
def _purposes_in(path: str) -> frozenset[str]:
    words = ("train" if "train" in word else word for word in map(str.lower, _WORD.findall(path)))
    return frozenset(filter(_PURPOSE.fullmatch, words))


def split_named_by(path: str) -> str:
    """The start of the nearest word such as "train" or "val". A split may have predictions too."""
    words = [word for name in reversed(path.split("/")) for word in sorted(purposes_of(name))]
    found = next((word for word in words if not _PREDICTION.fullmatch(word)), "pre" * bool(words))
    return found.removeprefix("mini")[:3]


def is_for_evaluation(path: str) -> bool:
    """Whether a shard is named for evaluation or prediction. The nearest name that tells counts."""
    nearest = next(filter(None, map(purposes_of, reversed(path.split("/")))), None)
    return nearest is not None and "train" not in nearest


def family_of(name: str) -> str:
    """The same for sets whose folders differ only in their numbers, as `day1` and `day2` do."""
    return _DIGITS.sub("#", name)


class Kin(NamedTuple):
    """The same for shards that a job reads together though they differ by letters: `xaa`, `xab`."""

    folder: str
    purposes: frozenset[str]
    extension: str
    length: int


def kin_of(path: str) -> Kin:
    folder, name = split(set_of(path))
    return Kin(folder, purposes_of(name), os.path.splitext(name)[1], len(name))


def glob_for_set(path: str, number: str = "*") -> str:
    """A pattern that matches the shards of this one's set, and perhaps others."""
    folder, name = split(set_of(glob.escape(path)))
    return join(folder, re.sub(r"#+", number, name))


def in_order(path: str) -> str:
    """A key by which `part-9` comes before `part-10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), path)


def numbers_in(path: str) -> Iterator[tuple[str, str]]:
    """Each number in its name, after all the text that comes before it."""
    return ((path[: e.start()], e[0]) for e in _DIGITS.finditer(path, path.rfind("/") + 1))
