"""Files that describe shards, made to describe the view instead."""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tfrecordfs.index.classify.names import join, split
from tfrecordfs.index.dataset import Catalog
from tfrecordfs.index.records.scanner import END
from tfrecordfs.index.sidecars.corrections import Corrections
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.vfs.read.cache import Pieces, Reader
from tfrecordfs.vfs.read.extents import Extents
from tfrecordfs.vfs.read.readers import Constant

from .context import Context
from .options import unchanged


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

    def __init__(self, context: Context, shard: Entry, end: int) -> None:
        """Only records that start before `end` in the source are listed."""
        self._end = end
        self._context = context
        self._shard = shard

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OffsetIndex) and (other._shard.pages, other._end) == (
            self._shard.pages,
            self._end,
        )

    def __hash__(self) -> int:
        return hash(self._shard.pages)

    @property
    def size(self) -> int:
        return self._plan[1][-1]

    def open(self) -> Reader:
        extents = Extents(self._context.dataset.store, self._shard)
        numbers, starts = self._plan
        return Pieces(
            self._context.cache, starts, lambda at: _lines(extents, numbers[at], self._end)
        )

    @cached_property
    def _plan(self) -> tuple[list[int], list[int]]:
        """The segments in which records start, and where each one's lines do."""
        extents = Extents(self._context.dataset.store, self._shard)
        numbers = [
            n
            for n in range(len(extents))
            if extents.firsts[n] < extents.firsts[n + 1] and extents.offsets[n] < self._end
        ]
        return numbers, list(
            accumulate((len(_lines(extents, n, self._end)) for n in numbers), initial=0)
        )


def _lines(extents: Extents, number: int, end: int) -> bytes:
    shift = extents.starts[number] - extents.offsets[number]
    records = extents.segment(number).records()
    return b"".join(
        b"%d %d\n" % (offset + shift, size) for offset, size, _ in records if offset < end
    )


Sidecar = Corrected | OffsetIndex


def plan(context: Context, catalog: Catalog, corrections: Corrections) -> dict[str, Sidecar | None]:
    """The files to serve differently, by path. None hides one."""
    entries = catalog.entries
    changes: dict[str, Sidecar | None] = {
        path: Corrected(data) for path, data in corrections.tfds.items()
    }
    for index, shard in corrections.indexes:
        # With fewer lines than there are records it was meant to list only a part, and still does.
        end = index.kept if index.records < shard.records else END
        changes[index.path] = OffsetIndex(context, shard, end)
    for path in sorted(entries.where("kind", lambda kind: kind == "other")):
        folder, name = split(path)
        if name.startswith(".") and name.endswith(".crc"):
            covered = entries.get(join(folder, name[1:-4]))
            if covered and (covered.path in changes or not unchanged(covered, context.options)):
                changes[path] = None
    return changes
