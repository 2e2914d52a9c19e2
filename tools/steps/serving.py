"""What `mount`, `run` and the API all do around a daemon."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, NamedTuple

from tfrecordfs.index.base.errors import Error, UsageError, cause_of
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.restore.replicas import real_replicas
from tfrecordfs.tools.options.declared import OPTIONS, ContentChecks, Limits, options_of
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.vfs.daemon import logs, mountpoint
from tfrecordfs.vfs.daemon.daemon import MountOptions
from tfrecordfs.vfs.fuse import requirements
from tfrecordfs.vfs.fuse.libfuse import loading
from tfrecordfs.vfs.fuse.libfuse.loading import Binding
from tfrecordfs.vfs.view.view import View
from tfrecordfs.vfs.writes.outputs import Outputs

from .indexing import open_dataset, summarise, update
from .layout import note_layout

# The options that affect what is served, besides those of the view itself.
_IN_THE_STATUS = {"exclude", "frozen", *options_of(Limits, ContentChecks)} - {"check_timeout"}


class Site(NamedTuple):
    """A source that is ready to be indexed and then served."""

    dataset: Dataset
    settings: Settings
    point: str
    binding: Binding | None

    def view(self, found: Snapshot) -> tuple[View, MountOptions]:
        view = View(self.dataset, found, self.settings.view)
        view.backlog.on_judged = partial(note_layout, view, self.point)
        note_layout(view, self.point)
        return view, self.mount_options(found)

    def mount_options(self, found: Snapshot) -> MountOptions:
        given, settings = self.settings.given, self.settings
        shown = {
            name: given.get(name, () if option.repeats else None if option.value else False)
            for name, option in OPTIONS.items()
            if name in _IN_THE_STATUS
        }
        if function := self.dataset.options.checks.function:
            shown["check_with"] = function.reference  # which has the file's full path
        rest = settings.metrics, settings.read_ahead, settings.log, settings.noexec
        return MountOptions(self.point, self.binding, shown, found.report.totals, *rest)


@contextmanager
def prepared(
    source: str,
    path: str,
    settings: Settings,
    stream: IO[str] | None,
    on_indexed: Callable[[Snapshot], None] = lambda found: None,
) -> Iterator[tuple[View, MountOptions]]:
    """With no `stream` for the summary, it is for the caller to tell of any loss."""
    with site_for(source, path, settings) as site:
        on_indexed(found := update(site.dataset, settings))
        if stream:
            summarise(site.dataset, found, settings, stream)
        view, options = site.view(found)
        del found  # else the daemon would hold its first catalog for ever
        yield view, options


@contextmanager
def site_for(source: str, path: str, settings: Settings) -> Iterator[Site]:
    """What can fail at once is tried first, so that nobody waits for a scan to learn of it."""
    if settings.view.writes and settings.view.allow_other:
        cause = "--writes can't be used with --allow-other, as others would write as you"
        raise UsageError(None, cause, "Leave one of them out.")
    binding = loading.load(settings.binding)
    requirements.check(settings.view.allow_other)
    if settings.metrics:
        from tfrecordfs.vfs.daemon import metrics

        metrics.check(settings.metrics)
    if settings.log:
        logs.check_place(settings.log, source, path)
    point = mountpoint.prepare(path, source)
    settings = settings.but(writes=_writes_folder(source, point, settings))
    with open_dataset(source, settings, point) as dataset:
        if settings.view.writes == dataset.tree.source:
            dataset.options = dataset.options._replace(
                made_at=Outputs(settings.view.writes).made_at
            )
        real_replicas(dataset.tree, settings.view.replicas)
        yield Site(dataset, settings, point, binding)


def _writes_folder(source: str, point: str, settings: Settings) -> str | None:
    """The real path of --writes, which is made if need be."""
    if not (path := settings.view.writes):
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
