"""Files that describe shards, made to describe the view instead."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tfrecordfs.index import tfds
from tfrecordfs.index.entry import Entry
from tfrecordfs.index.names import join, split

from .context import Context
from .extents import Extents
from .pieces import Pieces, Reader
from .readers import Constant


class Corrected(NamedTuple):
    """TFDS's dataset_info.json."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def open(self) -> Reader:
        return Constant(self.data)


class OffsetIndex:
    """A line "start size" for each record of a shard as it is served, made a segment at a time."""

    def __init__(self, context: Context, shard: Entry) -> None:
        self._context = context
        self._shard = shard

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OffsetIndex) and other._shard.pages == self._shard.pages

    def __hash__(self) -> int:
        return hash(self._shard.pages)

    @property
    def size(self) -> int:
        return self._plan[1][-1]

    def open(self) -> Reader:
        extents = Extents(self._context.dataset.store, self._shard)
        numbers, starts = self._plan
        return Pieces(self._context.cache, starts, lambda at: _lines(extents, numbers[at]))

    @cached_property
    def _plan(self) -> tuple[list[int], list[int]]:
        """The segments in which records start, and where each one's lines do."""
        extents = Extents(self._context.dataset.store, self._shard)
        numbers = [n for n in range(len(extents)) if extents.firsts[n] < extents.firsts[n + 1]]
        return numbers, list(accumulate((len(_lines(extents, n)) for n in numbers), initial=0))


def _lines(extents: Extents, number: int) -> bytes:
    shift = extents.starts[number] - extents.offsets[number]
    records = extents.segment(number).records()
    return b"".join(b"%d %d\n" % (offset + shift, size) for offset, size, _ in records)


Sidecar = Corrected | OffsetIndex


def plan(context: Context, unchanged: Callable[[Entry], bool]) -> dict[str, Sidecar | None]:
    """The files to serve differently, by path. None hides one."""
    entries = context.entries
    others = [entry for entry in entries.values() if entry.kind == "other"]
    changes: dict[str, Sidecar | None] = {}
    for entry in others:
        if tfds.is_info(entry.path):
            if corrected := tfds.audit(context.dataset.tree, entry.path, entries).corrected:
                changes[entry.path] = Corrected(corrected)
    indexes = [entry for entry in others if entry.content == "offset_index"]
    for index, shard in _pair(indexes, entries) if indexes else ():
        if shard.skips or index.kept != shard.kept:
            changes[index.path] = OffsetIndex(context, shard)
    for entry in others:
        folder, name = split(entry.path)
        if name.startswith(".") and name.endswith(".crc"):
            covered = entries.get(join(folder, name[1:-4]))
            if covered and (covered.path in changes or not unchanged(covered)):
                changes[entry.path] = None
    return changes


def _pair(indexes: list[Entry], entries: Mapping[str, Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Each offset index with its shard: the nearest whose name it has, less an ending or two."""
    by_stem: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries.values():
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
        # With two equally likely shards, a wrong guess would spoil an index that is right.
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
