"""From settings to an indexed source: the first half of most commands."""

import logging
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from itertools import chain
from typing import IO

from tfrecordfs.index import opening
from tfrecordfs.index.base.errors import Error, LossError
from tfrecordfs.index.base.mounts import in_place_over
from tfrecordfs.index.base.paths import Globs
from tfrecordfs.index.base.text import quote, some_names
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.index.sources.tree import Cover
from tfrecordfs.tools.options.declared import ContentChecks, options_of
from tfrecordfs.tools.options.option import as_flags
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output import notes, render
from tfrecordfs.tools.output.progress import Meter
from tfrecordfs.tools.output.terminal import Terminal, tell

log = logging.getLogger(__name__)

_SHAPE_THE_REPORT = (
    "index",
    "frozen",
    "exclude",
    "exact",
    "allow_loss",
    "max_loss",
    *options_of(ContentChecks),
)


def open_dataset(
    source: str,
    settings: Settings,
    mountpoint: str | None = None,
    options: IndexOptions | None = None,
) -> closing[Dataset]:
    """Where a mount lies in place over the source, its daemon shows the way beneath."""
    options = options or settings.index_options()
    cover = Cover(mountpoint, mountpoint) if mountpoint else None
    if (mount := in_place_over(source)) and mount.point != mountpoint:
        from tfrecordfs.vfs.daemon import control

        answer = control.ask(mount, "beneath")
        cover = Cover(mount.point, answer["path"], answer["others"])
        if not os.path.isdir(cover.beneath):
            cause = "this is the view of `run --in-place`, and its files are out of reach from here"
            raise Error(source, cause, "Read them as they are, or run this outside that command.")
    return closing(opening.open_dataset(source, options, cover))


def update(opened: Dataset, settings: Settings, only: Collection[str] | None = None) -> Snapshot:
    if opened.store.folder:
        log.debug("The index is in %s.", quote(opened.store.folder))
    with closing(Meter(settings.quiet)) as meter:
        found = opened.update(None if settings.quiet else meter, only)
    if only is None and not opened.tree.only:
        require_matches(opened.options.exact, opened.tree.source, [found.catalog])
    return found


def require_matches(exact: Iterable[str], source: str, catalogs: Sequence[Catalog]) -> None:
    for glob in exact:
        paths = (path for each in catalogs for path in chain(each.rows, each.failures))
        if not any(map(Globs([glob]).__contains__, paths)):
            advice = "It is compared with names, and with paths from the top of the source."
            raise LossError(source, f"--exact {quote(glob)} matches no file", advice)


def command_for(name: str, source: str, settings: Settings, *words: str) -> str:
    """Another command on the same source, with the options that make it see the same."""
    flags = as_flags({name: settings.given.get(name) for name in _SHAPE_THE_REPORT})
    return " ".join(["tfrecordfs", name, quote(source), *flags, *words])


def repair_command(source: str, settings: Settings) -> str:
    """The repair from the copies that --replica names."""
    flags = as_flags({"from": settings.view.replicas, "exclude": settings.given.get("exclude")})
    return " ".join(["tfrecordfs repair", quote(source), *flags])


def say_age(found: Snapshot, options: IndexOptions, out: Terminal) -> None:
    if line := notes.age(found, options.frozen, always=options.time_budget is not None):
        out.say(line)


def _left_out(found: Snapshot) -> list[str]:
    """What a job may miss. A file that a published index does not describe may be a shard too."""
    failures = found.catalog.failures.values()
    return sorted(each.path for each in failures if each.is_shard or each.kind == "unindexed")


def summarise(opened: Dataset, found: Snapshot, settings: Settings, stream: IO[str]) -> None:
    """Print the short report, then raise LossError unless the source may be served."""
    if not settings.quiet:
        describe(opened, found, settings, stream)
    found.report.enforce()
    if settings.quiet:  # a refusal has named the loss itself
        describe(opened, found, settings, stream)


def describe(opened: Dataset, found: Snapshot, settings: Settings, stream: IO[str]) -> None:
    if not settings.quiet:
        out = Terminal(stream)
        render.summary(found.report, out, settings.view.encoding, settings.verbose)
        if not found.catalog.pending():
            say_age(found, opened.options, out)
        if found.report.problems:
            out.offer("For details", command_for("report", found.report.source, settings), "dim")
        if settings.view.replicas and found.report.damaged_paths():
            command = repair_command(found.report.source, settings)
            out.offer("To see what a repair would bring back", f"{command} --dry-run", "dim")
    else:
        for line in warnings_of_loss(found, settings):
            tell(line)


def warnings_of_loss(found: Snapshot, settings: Settings) -> list[str]:
    """For those who get no report."""
    report, left_out = found.report, _left_out(found)
    parts = [f"Not served: {some_names(left_out)}."] if left_out else []
    sure = (each for each in report.verdicts.of_data if not each.is_doubt)
    if lossy := [each.path for each in sure if each.loss.may_be_records]:
        names = some_names(list(dict.fromkeys(lossy)))
        parts.append(f"Lost: {render.loss_in_words(report)}, in {names}.")
    details = f"To see why: {command_for('report', report.source, settings)}"
    return [" ".join([*parts, details]), *notes.about_losses_in_evaluation(report)] if parts else []


def enforce_given_limits(found: Snapshot) -> None:
    """For commands that serve nothing. They only say that the source would be refused."""
    if refusal := found.report.refusal:
        tell(f"`run` and `mount` will refuse this source: {refusal.cause}. {refusal.advice}")
    found.report.limits.enforce(found.report.verdicts)
