"""Finds the offset indexes that no longer fit their shards.

A wrong guess would spoil an index that is right, so any doubt leaves it as it is.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, pairwise

from tfrecordfs.index.base.table import Table
from tfrecordfs.index.classify.names import split
from tfrecordfs.index.dataset import Catalog, Dataset
from tfrecordfs.index.storage import map_blocks as page
from tfrecordfs.index.storage.rows import Entry

_SAMPLE = 50  # records


def outdated(
    dataset: Dataset, catalog: Catalog, indexes: list[Entry]
) -> Iterator[tuple[Entry, Entry]]:
    """Each such index, with its shard. One that lists only part of a whole shard still fits."""
    for index, shard in _pair(indexes, catalog.entries) if indexes else ():
        if shard.skips or index.kept > shard.kept:
            beside = split(index.path)[0] == split(shard.path)[0]
            if beside or not shard.records or _describes(dataset, catalog, index, shard):
                yield index, shard


def _describes(dataset: Dataset, catalog: Catalog, index: Entry, shard: Entry) -> bool:
    """Whether the sizes of the shard's first records are among those that the index starts with."""
    try:
        lines = dataset.read_sidecar(index.path, catalog.listing.files[index.path], 1 << 14).split()
    except OSError:
        return False
    with dataset.store.decoding():
        segments = (each for data in dataset.store.pages(shard) for each in page.segments(data))
        records = list(islice((record for each in segments for record in each.records()), _SAMPLE))
    sizes = [b"%d" % size for _, size, _ in records]
    if len(sizes) == 1:
        return sizes[0] in lines[1::2]
    listed = set(pairwise(lines[1::2]))  # in pairs: single sizes agree by chance
    agreeing = sum(pair in listed for pair in pairwise(sizes))
    return agreeing > min(len(sizes), index.records) // 3


def _pair(indexes: list[Entry], entries: Table[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Each offset index with its shard: the nearest whose name it has, less an ending or two."""
    by_stem: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries.every():
        if entry.is_shard:
            for stem in _stems(split(entry.path)[1]):
                by_stem[stem].append(entry)
    for index in indexes:
        folder, name = split(index.path)
        stem = os.path.splitext(name)[0]
        ranked = sorted(
            ((_closeness(folder, stem, index, shard), shard) for shard in by_stem.get(stem, ())),
            reverse=True,
        )
        if ranked and (len(ranked) == 1 or ranked[0][0] > ranked[1][0]):
            yield index, ranked[0][1]


def _stems(name: str) -> set[str]:
    shorter = os.path.splitext(name)[0]
    return {name, shorter, os.path.splitext(shorter)[0], name.replace(".tfrecord", "")}


def _closeness(folder: str, stem: str, index: Entry, shard: Entry) -> tuple[int, ...]:
    shard_folder, shard_name = split(shard.path)
    ours, theirs = folder.split("/"), shard_folder.split("/")
    return (
        folder == shard_folder,
        len(os.path.commonprefix([ours, theirs]))
        + len(os.path.commonprefix([ours[::-1], theirs[::-1]])),
        os.path.basename(shard_folder) in os.path.basename(folder),  # train_idx is for train
        index.kept in (shard.size, shard.kept),
        shard_name == stem,
        -abs(index.kept - shard.size),
    )
