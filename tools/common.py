"""From parsed arguments to an indexed source: the first half of most commands."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, NamedTuple

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.mounts import in_place_over
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.content.checks import Checks
from tfrecordfs.index.dataset import Catalog, Dataset, IndexOptions
from tfrecordfs.index.report import Report
from tfrecordfs.index.sidecars.corrections import Corrections, find_corrections
from tfrecordfs.index.sources.tree import Cover
from tfrecordfs.tools.output.progress import Meter
from tfrecordfs.vfs.view.options import ViewOptions

from .options import CHECKS, as_flags
from .output import render

log = logging.getLogger(__name__)

_SHAPE_THE_REPORT = ("index", "frozen", "exclude", *(option.name for option in CHECKS.options))


class Indexed(NamedTuple):
    dataset: Dataset
    catalog: Catalog
    corrections: Corrections
    report: Report


def index_options(args: Namespace) -> IndexOptions:
    if args.time_budget is not None and not args.rescan:
        raise UsageError(None, "--time-budget only limits a rescan", "Add --rescan.")
    if args.frozen and (args.rescan or args.scheduler):
        raise UsageError(None, "--frozen never scans", "Leave out --rescan and --scheduler.")
    return IndexOptions(
        folder=args.index,
        jobs=args.jobs,
        rescan=bool(args.rescan),
        time_budget=args.time_budget,
        exclude=tuple(args.exclude or ()),
        checks=Checks.of(
            bool(args.check_example), args.require_feature or (), args.check_image or ()
        ),
        frozen=bool(args.frozen),
        scheduler=args.scheduler,
        max_loss=args.max_loss,
        allow_empty=bool(args.allow_empty),
    )


def view_options(args: Namespace) -> ViewOptions:
    return ViewOptions(
        other_files=args.other_files or "unlisted",
        encoding=args.encoding or "keep",
        replicas=tuple(args.replica or ()),
        on_damage=args.on_damage or "substitute",
        allow_other=bool(args.allow_other),
    )


def open_dataset(source: str, options: IndexOptions, mountpoint: str | None = None) -> Dataset:
    """Where a mount lies in place over the source, its daemon shows the way beneath."""
    cover = Cover(mountpoint, mountpoint) if mountpoint else None
    if (mount := in_place_over(source)) and mount.point != mountpoint:
        from tfrecordfs.vfs.daemon import control

        cover = Cover(mount.point, control.ask(mount, "beneath")["path"])
    return Dataset(source, options, cover)


def update(dataset: Dataset, quiet: bool) -> Indexed:
    if dataset.store.location:
        log.debug("The index is in %s.", quote(dataset.store.location.folder))
    with closing(Meter(sys.stderr)) as meter:
        catalog = dataset.update(None if quiet else meter)
    corrections = find_corrections(dataset, catalog)
    return Indexed(dataset, catalog, corrections, Report(dataset, catalog, corrections))


@contextmanager
def indexed(args: Namespace, mountpoint: str | None = None) -> Iterator[Indexed]:
    with closing(open_dataset(args.source, index_options(args), mountpoint)) as dataset:
        yield update(dataset, args.quiet)


def summarise(found: Indexed, args: Namespace, stream: IO[str]) -> None:
    """Print the short report, then raise LossError if the limits say so."""
    if not args.quiet:
        out = render.Terminal(stream)
        render.summary(found.report, out, args.encoding or "keep", args.verbose)
        if args.time_budget is not None:
            render.scrub(found.catalog, out)
        if found.report.problems:
            flags = as_flags({name: getattr(args, name) for name in _SHAPE_THE_REPORT})
            command = ["tfrecordfs report", quote(found.report.source), *flags]
            out.say(f"For details: {' '.join(command)}", style="dim")
    found.report.enforce()
