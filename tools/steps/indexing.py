"""From settings to an indexed source: the first half of most commands."""

import logging
import os
import sys
from collections.abc import Collection
from contextlib import closing
from itertools import chain
from typing import IO

from tfrecordfs.index import dataset
from tfrecordfs.index.base.errors import Error, LossError
from tfrecordfs.index.base.mounts import in_place_over
from tfrecordfs.index.base.paths import Globs, refuse_urls
from tfrecordfs.index.base.text import quote, some_names
from tfrecordfs.index.dataset import Dataset, Snapshot
from tfrecordfs.index.sources.tree import Cover
from tfrecordfs.tools.options.groups import CHECKS, as_flags
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output import notes, render
from tfrecordfs.tools.output.progress import Meter
from tfrecordfs.tools.output.terminal import Terminal, tell

from .outlook import outlook_for

log = logging.getLogger(__name__)

_SHAPE_THE_REPORT = (
    "index",
    "frozen",
    "exclude",
    "exact",
    "max_loss",
    *(option.name for option in CHECKS.options),
)


def open_dataset(
    source: str, settings: Settings, mountpoint: str | None = None
) -> closing[Dataset]:
    """Where a mount lies in place over the source, its daemon shows the way beneath."""
    refuse_urls({"source": source, **settings._asdict()})
    options = settings.index_options()
    cover = Cover(mountpoint, mountpoint) if mountpoint else None
    if (mount := in_place_over(source)) and mount.point != mountpoint:
        from tfrecordfs.vfs.daemon import control

        answer = control.ask(mount, "beneath")
        cover = Cover(mount.point, answer["path"], answer["others"])
        if not os.path.isdir(cover.beneath):
            cause = "this is the view of `run --in-place`, and its files are out of reach from here"
            raise Error(source, cause, "Read them as they are, or run this outside that command.")
    return closing(dataset.open_dataset(source, options, cover))


def update(opened: Dataset, settings: Settings, only: Collection[str] | None = None) -> Snapshot:
    if opened.store.folder:
        log.debug("The index is in %s.", quote(opened.store.folder))
    with closing(Meter(sys.stderr)) as meter:
        found = opened.update(None if settings.quiet else meter, only)
    paths = found.catalog.rows, found.catalog.failures
    for glob in settings.exact if only is None and not opened.tree.only else ():
        if not any(map(Globs([glob]).__contains__, chain(*paths))):
            advice = "It is compared with names, and with paths from the top of the source."
            raise LossError(opened.tree.source, f"--exact {quote(glob)} matches no file", advice)
    return found


def command_for(name: str, source: str, settings: Settings, *words: str) -> str:
    """Another command on the same source, with the options that make it see the same."""
    given = {name: getattr(settings, name) for name in _SHAPE_THE_REPORT}
    flags = as_flags({k: v for k, v in given.items() if v != Settings._field_defaults[k]})
    return " ".join(["tfrecordfs", name, quote(source), *flags, *words])


def say_age(found: Snapshot, settings: Settings, out: Terminal) -> None:
    if line := notes.age(found, settings.frozen, always=settings.time_budget is not None):
        out.say(line)


def _left_out(found: Snapshot) -> list[str]:
    """What a job may miss. A file that a published index does not describe may be a shard too."""
    failures = found.catalog.failures.values()
    return sorted(each.path for each in failures if each.is_shard or each.kind == "unindexed")


def summarise(opened: Dataset, found: Snapshot, settings: Settings, stream: IO[str]) -> None:
    """Print the short report, then raise LossError if the limits say so."""
    if not settings.quiet:
        out = Terminal(stream)
        render.summary(found.report, out, settings.encoding, settings.verbose)
        say_age(found, settings, out)
        if found.report.problems:
            out.offer("For details", command_for("report", found.report.source, settings), "dim")
        outlook_for(opened, found, settings, is_brief=True).say(found.report.source, settings, out)
    elif left_out := _left_out(found):
        details = command_for("report", found.report.source, settings)
        tell(f"Not served: {some_names(left_out)}. To see why: {details}")
    found.report.enforce()
