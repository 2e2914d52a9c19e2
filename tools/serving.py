"""What `mount`, `run` and the API all do around a daemon."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tfrecordfs.vfs.daemon import logs, mountpoint
from tfrecordfs.vfs.daemon.control import Reply
from tfrecordfs.vfs.daemon.daemon import READ_AHEAD_KB, MountOptions
from tfrecordfs.vfs.fuse import requirements as binding
from tfrecordfs.vfs.view.view import View

from .common import indexed, summarise, view_options


@contextmanager
def prepared(args: Namespace, path: str, stream: IO[str]) -> Iterator[tuple[View, MountOptions]]:
    """What can fail at once is tried first, so that nobody waits for a scan to learn of it."""
    fuse = binding.prepare(args.binding, bool(args.allow_other))
    if args.metrics:
        from tfrecordfs.vfs.daemon import metrics

        metrics.check(args.metrics)
    if args.log:
        logs.check_place(args.log, args.source, path)
    point = mountpoint.prepare(path, args.source)
    read_ahead = READ_AHEAD_KB if args.read_ahead is None else args.read_ahead
    with indexed(args, point) as found:
        view = View(found.dataset, found.catalog, view_options(args), found.corrections)
        summarise(found, args, stream)
        del found  # else the daemon would hold its first catalog for ever
        yield view, MountOptions(point, fuse, args.metrics, read_ahead, args.log)


def is_uneventful(status: Reply) -> bool:
    return not (status["healed_reads"] or status["substituted_records"] or status["failed_reads"])
