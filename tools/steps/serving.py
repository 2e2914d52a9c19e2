"""What `mount`, `run` and the API all do around a daemon."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from tfrecordfs.index.base import allocator
from tfrecordfs.index.base.errors import Error, UsageError, cause_of
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.dataset import Snapshot
from tfrecordfs.index.judge.strays import LOGS
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.vfs.daemon import logs, mountpoint
from tfrecordfs.vfs.daemon.daemon import MountOptions
from tfrecordfs.vfs.fuse import requirements
from tfrecordfs.vfs.fuse.libfuse import loading
from tfrecordfs.vfs.view.view import View
from tfrecordfs.vfs.writes.outputs import Outputs

from .indexing import open_dataset, summarise, update
from .layout import note_layout

_MANY_FILES = 50_000


@contextmanager
def prepared(
    source: str,
    path: str,
    settings: Settings,
    stream: IO[str],
    on_indexed: Callable[[Snapshot], None] = lambda found: None,
) -> Iterator[tuple[View, MountOptions]]:
    """What can fail at once is tried first, so that nobody waits for a scan to learn of it."""
    if settings.writes and settings.allow_other:
        cause = "--writes can't be used with --allow-other, as others would write as you"
        raise UsageError(None, cause, "Leave one of them out.")
    binding = loading.load(settings.binding)
    requirements.check(settings.allow_other)
    if settings.metrics:
        from tfrecordfs.vfs.daemon import metrics

        metrics.check(settings.metrics)
    if settings.log:
        logs.check_place(settings.log, source, path)
    point = mountpoint.prepare(path, source)
    settings = indexed_as = settings._replace(writes=_writes_folder(source, point, settings))
    if settings.writes == os.path.realpath(source):
        # TensorBoard's files are made of records too, but they are the job's, and no training data.
        indexed_as = settings._replace(exclude=(*settings.exclude, LOGS))
    with open_dataset(source, indexed_as, point) as dataset:
        if settings.writes == dataset.tree.source:
            dataset.options = dataset.options._replace(made_at=Outputs(settings.writes).made_at)
        on_indexed(found := update(dataset, settings))
        view = View(dataset, found, settings.view_options())
        summarise(dataset, found, settings, stream)
        note_layout(view, point)
        scanned = found.report.totals.scanned_files
        del found  # else the daemon would hold its first catalog for ever
        if scanned > _MANY_FILES:
            # What a scan leaves in use is scattered over the memory that it took, which therefore
            # can't be given back. The same catalog, read from the index, is compact.
            view.close()
            del view
            allocator.trim()
            view = View(dataset, dataset.reload(), settings.view_options())
        allocator.trim()
        rest = settings.metrics, settings.read_ahead, settings.log, settings.noexec
        yield view, MountOptions(point, binding, *rest)


def _writes_folder(source: str, point: str, settings: Settings) -> str | None:
    """The real path of --writes, which is made if need be."""
    if not (path := settings.writes):
        return None
    folder, source = os.path.realpath(path), os.path.realpath(source)
    if folder == source and os.path.isdir(source):
        return folder
    if any(within(folder, each) or within(each, folder) for each in (source, point)):
        cause = "--writes can't be inside or above the source or the mount point"
        raise UsageError(path, cause, "Give the source itself, or a folder apart from both.")
    try:
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("you can't write to it")
    except OSError as error:
        cause = f"can't keep files here: {cause_of(error)}"
        raise Error(path, cause, "Give --writes a folder of your own.") from None
    return folder
