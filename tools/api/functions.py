"""The public Python API, which the package `tfrecordfs` hands out. docs/api.md describes it.

Its keywords are the command line's options, and are checked as those are. None means the default.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, Literal, NamedTuple, overload

from tfrecordfs.index import report
from tfrecordfs.index.base.errors import Error, UsageError
from tfrecordfs.index.base.paths import refuse_urls
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.judge.leftovers import finished_names
from tfrecordfs.index.judge.sets import family_of
from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.sources.listing import list_source
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.tools.options import groups as options
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output import render
from tfrecordfs.tools.output.terminal import Terminal
from tfrecordfs.tools.steps.indexing import open_dataset
from tfrecordfs.vfs.view.failures import ReadFailed
from tfrecordfs.vfs.view.opener import File
from tfrecordfs.vfs.view.options import OnDamage, OtherFiles, ServedEncoding
from tfrecordfs.vfs.view.view import View

from .mount import Mount

StrPath = str | os.PathLike[str]
Strings = str | Iterable[str]
Paths = StrPath | Iterable[StrPath]


class Report(report.Report):
    """The state of a source when it was indexed. It prints as its summary."""

    def __init__(self, found: report.Report) -> None:
        vars(self).update(vars(found))

    def __repr__(self) -> str:
        render.summary(self, Terminal(text := io.StringIO()), "keep", everything=False)
        return text.getvalue().rstrip("\n")


def build_index(
    source: StrPath,
    *,
    index: StrPath | None = None,
    jobs: int | None = None,
    exclude: Strings | None = None,
    rescan: bool | None = None,
    time_budget: float | str | None = None,
    accept_changes: bool | None = None,
    scheduler: str | None = None,
    frozen: bool | None = None,
    max_loss: float | str | None = None,
    exact: Strings | None = None,
    allow_empty: bool | None = None,
    check_schema: bool | None = None,
    check_with: str | None = None,
    check_timeout: float | str | None = None,
    check_example: bool | None = None,
    require_feature: Strings | None = None,
    check_image: Strings | None = None,
) -> Report:
    """Bring the index up to date, as `tfrecordfs index` does, and return the report.

    Loss raises nothing here. `Report.enforce()` applies `max_loss` and `allow_empty`.
    """
    with open_dataset(os.fspath(source), _settings(locals())) as dataset:
        return Report(dataset.update().report)


class Shard(Sequence[bytes]):
    """The payloads of a shard's verified records. Made by `open_shard`; close it after use."""

    def __init__(
        self, file: File, segments: SegmentMap, resources: ExitStack, recipe: "_Recipe"
    ) -> None:
        self._recipe = recipe
        self._file = file
        self._segments = segments
        self._resources = resources
        self._records: tuple[int, list[tuple[int, int, int]]] = (-1, [])  # of the last segment

    def __reduce__(self) -> tuple[Callable[["_Recipe"], "Shard"], tuple["_Recipe"]]:
        return _open, (self._recipe,)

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
        if self._records[0] != number:
            self._records = number, list(segments.segment(number).records())
        if not (records := self._records[1][which]):
            return []
        first = records[0][0]
        data = memoryview(bytearray(sum(size for _, size, _ in records)))
        self._file.read_into(data, segments.starts[number] + first - segments.offsets[number])
        return [
            bytes(data[at - first + HEADER : at - first + size - FOOTER]) for at, size, _ in records
        ]


class _Recipe(NamedTuple):
    """How to open a shard, in any process."""

    source: str
    path: str | None
    settings: Settings
    map_blocks: str | None = None  # which it must still have, once it has been opened


class _ViewOfOneShard(View):
    def donor_catalog(self) -> Catalog:
        """The rest of the folder is looked at only when the shard itself has no donor."""
        return self.dataset.reload().catalog


class _ViewOfACopy(_ViewOfOneShard):
    def stand_ins_assigned(self, row: Row) -> None:
        """The shard is not marked, or the next worker to unpickle it would find it changed."""


def open_shard(
    source: StrPath,
    path: StrPath | None = None,
    *,
    index: StrPath | None = None,
    jobs: int | None = None,
    exclude: Strings | None = None,
    rescan: bool | None = None,
    time_budget: float | str | None = None,
    accept_changes: bool | None = None,
    scheduler: str | None = None,
    frozen: bool | None = None,
    check_schema: bool | None = None,
    check_with: str | None = None,
    check_timeout: float | str | None = None,
    check_example: bool | None = None,
    require_feature: Strings | None = None,
    check_image: Strings | None = None,
    replica: Paths | None = None,
    on_damage: OnDamage | None = None,
    wait: float | str | None = None,
    max_stand_ins: float | str | None = None,
) -> Shard:
    """Open the shard `source`, or the shard at `path` in the folder `source`. Needs no FUSE.

    Only that one file is looked at and indexed, however many the folder has, unless a stand-in
    has to come from another shard, or `check_schema` needs the rest of its set.
    """
    settings = _settings(locals() | {"encoding": "none", "on_damage": on_damage or "fail"})
    return _open(_Recipe(os.fspath(source), None if path is None else os.fspath(path), settings))


def _open(recipe: _Recipe) -> Shard:
    source, path, settings, map_blocks = recipe
    name = os.path.normpath(os.path.basename(source) if path is None else path)
    with ExitStack() as resources:
        dataset = resources.enter_context(open_dataset(source, settings))
        if path is None and dataset.tree.only is None:
            advice = "Pass the path of a shard in it as well."
            raise UsageError(source, "this is a folder", advice)
        # A partial download is no shard once the finished file is beside it.
        only = [name, *finished_names(name)]
        if settings.check_schema and path is not None:  # a schema is learned from the whole set
            family = family_of(name)
            only += (each for each in list_source(dataset.tree).files if family_of(each) == family)
        found = dataset.update(only=set(only))
        if not ((row := found.catalog.rows.get(name)) and row.is_shard):
            why = next((f.diagnosis for f in found.report.files if f.path == name), "no such file")
            advice = "Give a shard, or a folder and a shard's path in it."
            raise Error(os.path.join(dataset.tree.root, name), f"not a shard: {why}", advice)
        kind = _ViewOfOneShard if map_blocks is None else _ViewOfACopy
        view = kind(dataset, found, settings.view_options(), prefetch=False)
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
        again = settings._replace(
            index=settings.index and dataset.store.folder,
            replica=view.options.replicas,
            check_with=function.reference if function else None,
            rescan=False,
            time_budget=None,
            accept_changes=False,
        )
        recipe = _Recipe(dataset.tree.source, path, again, row.map_blocks)
        return Shard(file, SegmentMap(row, dataset.map_block), resources.pop_all(), recipe)


def mount(
    source: StrPath,
    mountpoint: StrPath | None = None,
    *,
    index: StrPath | None = None,
    jobs: int | None = None,
    exclude: Strings | None = None,
    rescan: bool | None = None,
    time_budget: float | str | None = None,
    accept_changes: bool | None = None,
    scheduler: str | None = None,
    frozen: bool | None = None,
    max_loss: float | str | None = None,
    exact: Strings | None = None,
    allow_empty: bool | None = None,
    check_schema: bool | None = None,
    check_with: str | None = None,
    check_timeout: float | str | None = None,
    check_example: bool | None = None,
    require_feature: Strings | None = None,
    check_image: Strings | None = None,
    encoding: ServedEncoding | None = None,
    other_files: OtherFiles | None = None,
    replica: Paths | None = None,
    on_damage: OnDamage | None = None,
    wait: float | str | None = None,
    max_stand_ins: float | str | None = None,
    writes: StrPath | None = None,
    noexec: bool | None = None,
    allow_other: bool | None = None,
    binding: Literal["fusepy", "mfusepy"] | None = None,
    metrics: str | None = None,
    log: StrPath | None = None,
    read_ahead: int | None = None,
) -> Mount:
    """Mount, by default in a temporary folder, until `close()` or the end of a `with` block.

    The daemon is another process, which unmounts by itself if this one dies.
    """
    settings = _settings(locals())
    point = None if mountpoint is None else os.fspath(mountpoint)
    refuse_urls({"mountpoint": point, **settings._asdict()})
    return Mount(os.fspath(source), point, settings)


def _settings(keywords: dict[str, Any]) -> Settings:
    values = {each.name: each.from_keyword(keywords.get(each.name)) for each in options.ALL}
    return Settings.of({**values, "quiet": True})
