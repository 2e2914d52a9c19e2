"""Finds the shard that an offset index describes.

A wrong guess would spoil an index that is right, so any doubt leaves the index unpaired.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.judge.names import OFFSET_INDEX_SUFFIXES
from tfrecordfs.index.storage.rows import Row


def is_index(row: Row) -> bool:
    """It may be a failed copy of one, or the empty file of a tool that failed at record 0."""
    is_named = row.path.lower().endswith(OFFSET_INDEX_SUFFIXES)
    return row.content == "offset_index" or (is_named and diagnosis_of(row.content).failed_copy)


def indexes_in(catalog: Catalog) -> list[Row]:
    return sorted(filter(is_index, {*catalog.offset_indexes, *catalog.spoilt}))


def pair(indexes: list[Row], rows: Iterable[Row]) -> Iterator[tuple[Row, Row]]:
    """Each offset index with its shard: the nearest whose name it has, less an ending or two."""
    by_stem: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        for stem in stems_of(split(row.path)[1]) if row.is_shard else ():
            by_stem[stem].append(row)
    for index in indexes:
        folder, name = split(index.path)
        stem = os.path.splitext(name)[0]
        ranked = sorted(
            ((_closeness(folder, stem, index, shard), shard) for shard in by_stem.get(stem, ())),
            reverse=True,
        )
        if ranked and (len(ranked) == 1 or ranked[0][0] > ranked[1][0]):
            yield index, ranked[0][1]


def sizes_agree(index: Row, head: bytes, sizes: list[int]) -> bool:
    """Whether the `sizes` of a shard's first records are among those in the `head` of an index."""
    listed, words = head.split()[1::2], [b"%d" % size for size in sizes]
    if len(words) == 1:
        return words[0] in listed
    neighbours = set(pairwise(listed))  # single sizes would agree by chance
    agreeing = sum(each in neighbours for each in pairwise(words))
    return agreeing > min(len(words), index.listed_records) // 3


def stems_of(name: str) -> set[str]:
    """What the offset index of a shard may be called, without its ending."""
    shorter = os.path.splitext(name)[0]
    return {name, shorter, os.path.splitext(shorter)[0], name.replace(".tfrecord", "")}


def _closeness(folder: str, stem: str, index: Row, shard: Row) -> tuple[int, ...]:
    """Signs that an index belongs to a shard, from the strongest to the weakest."""
    shard_folder, shard_name = split(shard.path)
    ours, theirs = folder.split("/"), shard_folder.split("/")
    return (
        folder == shard_folder,
        len(os.path.commonprefix([ours, theirs]))
        + len(os.path.commonprefix([ours[::-1], theirs[::-1]])),
        os.path.basename(shard_folder) in os.path.basename(folder),  # train_idx is for train
        index.listed_bytes in (shard.size, shard.kept),
        shard_name == stem,
        -abs(index.listed_bytes - shard.size),
    )
