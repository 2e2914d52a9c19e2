"""The public Python API, which the package `tfrecordfs` hands out. docs/api.md describes it."""

import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, overload

from tfrecordfs.index.base.errors import Error, UsageError
from tfrecordfs.index.base.helper import Child
from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.report import Report
from tfrecordfs.vfs.view.view import View

from . import options as shared
from .common import index_options, indexed, open_dataset, update, view_options
from .options import CHECKS, INDEXING, LIMITS, MOUNTING, SERVING, Group

StrPath = str | os.PathLike[str]


def build_index(source: StrPath, **options: Any) -> Report:
    """Bring the index up to date, as `tfrecordfs index` does, and return the report.

    Loss raises nothing here. `Report.enforce()` applies `max_loss` and `allow_empty`.
    """
    with indexed(_arguments(source, options, INDEXING, LIMITS, CHECKS)) as found:
        return found.report


class Shard(Sequence[bytes]):
    """The payloads of a shard's verified records. Made by `open_shard`; close it after use."""

    def __init__(self, view: View, path: str, resources: ExitStack) -> None:
        self._file = resources.enter_context(closing(view.open(path)))
        shard = self._file.node.entry is not None and self._file.node.entry.kind == "shard"
        self._extents = self._file.node.extents() if shard else None
        self._records: tuple[int, list[tuple[int, int, int]]] = (-1, [])  # of the last segment
        self._resources = resources.pop_all()

    def __enter__(self) -> "Shard":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def __len__(self) -> int:
        return self._extents.firsts[-1] if self._extents else 0

    def __iter__(self) -> Iterator[bytes]:
        for number in range(len(self._extents or ())):
            yield from self._payloads(number, slice(None))

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not self._extents or not -len(self) <= index < len(self):
            raise IndexError(f"record {index} of a shard with {len(self)}")
        number = self._extents.holding(index % len(self))
        position = index % len(self) - self._extents.firsts[number]
        return self._payloads(number, slice(position, position + 1))[0]

    def _payloads(self, number: int, which: slice) -> list[bytes]:
        assert self._extents
        if self._records[0] != number:
            self._records = number, list(self._extents.segment(number).records())
        records = self._records[1][which]
        if not records:
            return []
        first = records[0][0]
        data = memoryview(bytearray(sum(size for _, size, _ in records)))
        self._file.read_into(
            data, self._extents.starts[number] + first - self._extents.offsets[number]
        )
        return [
            bytes(data[at - first + HEADER : at - first + size - FOOTER]) for at, size, _ in records
        ]


def open_shard(source: StrPath, path: StrPath | None = None, **options: Any) -> Shard:
    """Open the shard `source`, or the shard at `path` in the folder `source`. Needs no FUSE."""
    args = _arguments(
        source, options, INDEXING, CHECKS, SERVING.without("--encoding", "--other-files")
    )
    with ExitStack() as resources:
        dataset = resources.enter_context(closing(open_dataset(args.source, index_options(args))))
        if path is None and dataset.tree.only is None:
            advice = "Pass the path of a shard in it as well."
            raise UsageError(args.source, "this is a folder", advice)
        found = update(dataset, quiet=True)
        name = os.path.normpath(os.path.basename(args.source) if path is None else path)
        entry = found.catalog.entries.get(name)
        if entry is None or not entry.is_shard:
            why = next((f.diagnosis for f in found.report.files if f.path == name), "no such file")
            advice = "Give a shard, or a folder and a shard's path in it."
            raise Error(os.path.join(dataset.tree.root, name), f"not a shard: {why}", advice)
        serving = view_options(args)._replace(encoding="none", on_damage=args.on_damage or "fail")
        view = resources.enter_context(
            closing(View(dataset, found.catalog, serving, found.corrections))
        )
        view.context.cache.may_prefetch = False  # no threads, so that the caller may fork
        return Shard(view, name, resources)


@contextmanager
def mount(source: StrPath, mountpoint: StrPath | None = None, **options: Any) -> Iterator[Path]:
    """Mount for the length of a `with` block, by default in a temporary folder. Yields the folder.

    The daemon is another process, which unmounts by itself if this one dies.
    """
    args = _arguments(source, options, INDEXING, LIMITS, CHECKS, SERVING, MOUNTING)
    with ExitStack() as resources:
        own_log = mountpoint is None and not args.log
        if mountpoint is None:
            mountpoint = tempfile.mkdtemp(prefix="tfrecordfs-mount-")
            resources.callback(os.rmdir, mountpoint)
        point = os.path.realpath(mountpoint)
        parent = resources.enter_context(closing(Child()))
        parent.send(_start, args, point, os.getcwd())
        try:
            pid, log = parent.receive()
        except KeyboardInterrupt:
            parent.kill()
            raise
        try:
            yield Path(point)
        finally:
            parent.send(_stop, pid, point, log if own_log else None)
            parent.receive()


def _start(args: Namespace, point: str, cwd: str) -> tuple[int, str]:
    """In a helper process, because forking the caller's, with its threads, would not be safe."""
    from tfrecordfs.vfs.daemon import background

    from .serving import prepared

    os.chdir(cwd)
    with prepared(args, point, sys.stderr) as (view, options):
        return background.detach(view, options, tethered=True)


def _stop(pid: int, point: str, log: str | None) -> None:
    """The `log` of a temporary folder is of no use unless something happened."""
    from tfrecordfs.vfs.daemon import control, mountpoint

    from .serving import is_uneventful

    with suppress(Error, OSError):
        if log and is_uneventful(control.ask(mountpoint.require(point), "status")):
            os.unlink(log)
    mountpoint.stop(pid, point)


def _arguments(source: StrPath, given: dict[str, Any], *groups: Group) -> Namespace:
    """Keyword arguments are the command line's options, and are checked as those are."""
    known = {option.name: option for group in groups for option in group.options}
    args = Namespace(source=os.fspath(source), quiet=True, verbose=False)
    vars(args).update(dict.fromkeys(option.name for option in shared.ALL))
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; there are {', '.join(known)}")
        option = known[name]
        if value is None or option.value is None:
            setattr(args, name, value)
        elif option.repeats:
            several = isinstance(value, Iterable) and not isinstance(value, str)
            setattr(
                args, name, [option.convert(name, str(v)) for v in (value if several else [value])]
            )
        else:
            setattr(args, name, option.convert(name, str(value)))
    return args
