"""The object that the API's `open_shard` returns, and how it is opened in any process."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import NamedTuple, overload

from tfrecordfs.index.base.errors import Error, UsageError
from tfrecordfs.index.judge.names import finished_names
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.sources.listing import list_source
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.steps.indexing import open_dataset
from tfrecordfs.vfs.view.failures import ReadFailed
from tfrecordfs.vfs.view.opener import File
from tfrecordfs.vfs.view.view import View


class Shard(Sequence[bytes]):
    """The payloads of a shard's verified records. Made by `open_shard`; close it after use."""

    def __init__(
        self, file: File, segments: SegmentMap, resources: ExitStack, recipe: "Recipe"
    ) -> None:
        self._recipe = recipe
        self._file = file
        self._segments = segments
        self._resources = resources

    def __reduce__(self) -> tuple[Callable[["Recipe"], "Shard"], tuple["Recipe"]]:
        return open_by, (self._recipe,)

    def __enter__(self) -> "Shard":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def __len__(self) -> int:
        return self._segments.firsts[-1]

    def __iter__(self) -> Iterator[bytes]:
        for number in range(len(self._segments)):
            yield from self._payloads(number, slice(None))

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"record {index} of a shard with {len(self)}")
        number = self._segments.holding(index % len(self))
        position = index % len(self) - self._segments.firsts[number]
        return self._payloads(number, slice(position, position + 1))[0]

    def _payloads(self, number: int, which: slice) -> list[bytes]:
        """Some of the records that start in a segment."""
        segments = self._segments
        if table := segments.table:
            bounds = table.bounds(number)
        else:
            bounds = [0, *(stop for _, _, stop in segments.places(number))]
        low, high, _ = which.indices(len(bounds) - 1)
        data = memoryview(bytearray(bounds[high] - (first := bounds[low])))
        self._file.read_into(data, segments.starts[number] + first)
        return [
            bytes(data[start - first + HEADER : stop - first - FOOTER])
            for start, stop in pairwise(bounds[low : high + 1])
        ]


class Recipe(NamedTuple):
    """How to open a shard, in any process."""

    source: str
    path: str | None
    settings: Settings
    map_blocks: str | None = None  # which it must still have, once it has been opened


class _ViewOfOneShard(View):
    def records_in_set(self, name: str) -> int:
        """The rest of the folder is looked at only if the limit on stand-ins depends on it."""
        return sum(each.records for each in self.dataset.reload().roles.sets if each.name == name)


def open_by(recipe: Recipe) -> Shard:
    source, path, settings, map_blocks = recipe
    name = os.path.normpath(os.path.basename(source) if path is None else path)
    with ExitStack() as resources:
        dataset = resources.enter_context(
            open_dataset(source, settings.as_raw_files().but(allow_empty=True))
        )
        if path is None and dataset.tree.only is None:
            advice = "Pass the path of a shard in it as well."
            raise UsageError(source, "this is a folder", advice)
        # A partial download is no shard once the finished file is beside it.
        only = [name, *finished_names(name)]
        if (
            dataset.options.checks.schema and path is not None
        ):  # a schema is learned from the whole set
            family = set_of(name)
            only += (each for each in list_source(dataset.tree).files if set_of(each) == family)
        found = dataset.update(only=set(only))
        if not ((row := found.catalog.rows.get(name)) and row.is_shard):
            why = next((f.diagnosis for f in found.report.files if f.path == name), "no such file")
            advice = "Give a shard, or a folder and a shard's path in it."
            raise Error(os.path.join(dataset.tree.root, name), f"not a shard: {why}", advice)
        view = _ViewOfOneShard(dataset, found, settings.view, prefetch=False)
        # A worker's mark would have the next one to unpickle the shard find it changed.
        view.news.marks_stand_ins = map_blocks is None
        resources.callback(view.close)
        try:
            file = resources.enter_context(closing(view.open(name)))
        except ReadFailed as error:
            raise error.as_error(dataset.tree.root, "Open it again.") from None
        row = view.contents.catalog.rows[name]  # opening may have found a newer version
        if map_blocks not in (None, row.map_blocks):
            cause = "it has other records than when it was pickled"
            raise Error(os.path.join(dataset.tree.root, name), cause, "Open it again.")
        dataset.keep_only(row)
        function = dataset.options.checks.function
        again = settings.but(
            index=dataset.options.folder and dataset.store.folder,
            replica=view.options.replicas,
            check_with=function.reference if function else None,
            rescan=False,
            time_budget=None,
            accept_changes=False,
        )
        recipe = Recipe(dataset.tree.source, path, again, row.map_blocks)
        records = file.inside and file.inside.shard.damage.layout.records
        segments = records or SegmentMap(row, dataset.map_block)
        return Shard(file, segments, resources.pop_all(), recipe)
