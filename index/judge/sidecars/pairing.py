"""Finds the shard that an offset index describes.

A wrong guess would spoil an index that is right, so any doubt leaves the index unpaired.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.classify.diagnoses import DIAGNOSES
from tfrecordfs.index.judge import names
from tfrecordfs.index.storage.rows import Row

_MOST_RIVALS = 50  # among more shards of one name that are equally near, none is chosen
_COMPARED = 4  # the last names of two folders

# The start and the end of a folder's path. Another folder is near if it shares long ones.
_Place = tuple[tuple[str, ...], tuple[str, ...]]


def indexes_in(catalog: Catalog) -> list[Row]:
    """With the failed copies of them, and the empty files of a tool that failed at record 0."""
    failed = (key for key, each in DIAGNOSES.items() if each.failed_copy)
    found = catalog.diagnosed("offset_index", *failed)
    return [row for row in found if names.is_offset_index(row.path) and not row.is_shard]


def pair(indexes: list[Row], shards: Iterable[Row]) -> Iterator[tuple[Row, Row]]:
    """Each offset index with its shard: the nearest whose name it has, less an ending or two."""
    wanted = set(map(stem_of, indexes))
    # By stem and place, and then by the last name of their folder.
    near = defaultdict[tuple[str, _Place], dict[str, list[Row]]](dict)
    for row in shards if indexes else ():
        folder, name = split(row.path)
        for stem in names.stems_of(name) & wanted:
            for place in _places(folder):
                near[stem, place].setdefault(split(folder)[1], []).append(row)
    for index in indexes:
        folder, stem = split(index.path)[0], stem_of(index)
        keys = [(stem, place) for place in _places(folder) if (stem, place) in near]
        nearest = max((_length(place) for _, place in keys), default=0)
        groups = [near[key] for key in keys if _length(key[1]) == nearest]
        rivals = {row for group in groups for row in _rivals(group, split(folder)[1])}
        ranked = sorted(((_closeness(index, row), row) for row in rivals), reverse=True)
        if ranked and (len(ranked) == 1 or ranked[0][0] > ranked[1][0]):
            yield index, ranked[0][1]


def stem_of(index: Row) -> str:
    return os.path.splitext(split(index.path)[1])[0]


def sizes_agree(index: Row, head: bytes, sizes: list[int]) -> bool:
    """Whether the `sizes` of a shard's first records are among those in the `head` of an index."""
    listed, words = head.split()[1::2], [b"%d" % size for size in sizes]
    if len(words) == 1:
        return words[0] in listed
    neighbours = set(pairwise(listed))  # single sizes would agree by chance
    agreeing = sum(each in neighbours for each in pairwise(words))
    return agreeing > min(len(words), index.listed_records) // 3


def _places(folder: str) -> Iterator[_Place]:
    parts = tuple(folder.split("/"))
    ends = [parts[len(parts) - n :] for n in range(min(len(parts), _COMPARED) + 1)]
    return ((parts[:n], end) for n in range(len(parts) + 1) for end in ends)


def _length(place: _Place) -> int:
    return len(place[0]) + len(place[1])


def _rivals(by_folder: dict[str, list[Row]], ours: str) -> Iterator[Row]:
    """Of very many folders, only those count whose name is in `ours`, as train is in train_idx."""
    folders: Iterable[str] = by_folder
    if len(by_folder) > _MOST_RIVALS:
        parts = {ours[start:stop] for stop in range(len(ours) + 1) for start in range(stop)}
        folders = (part for part in parts if part in by_folder)
    for shards in (by_folder[folder] for folder in folders):
        yield from shards if len(shards) <= _MOST_RIVALS else ()


def _closeness(index: Row, shard: Row) -> tuple[int, ...]:
    """Signs that an index belongs to a shard, from the strongest to the weakest."""
    (ours, _), (theirs, name) = split(index.path), split(shard.path)
    return (
        ours == theirs,
        split(theirs)[1] in split(ours)[1],
        index.listed_bytes in (shard.size, shard.kept),
        name == stem_of(index),
        -abs(index.listed_bytes - shard.size),
    )
