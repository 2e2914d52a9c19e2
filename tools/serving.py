"""What `mount` and `run` both do before there is a daemon."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tfrecordfs.vfs import binding, mountpoint
from tfrecordfs.vfs.daemon import READ_AHEAD_KB, MountOptions
from tfrecordfs.vfs.view import View

from .common import indexed, summarise, view_options


@contextmanager
def prepared(args: Namespace, path: str, stream: IO[str]) -> Iterator[tuple[View, MountOptions]]:
    """What can fail at once is tried first, so that nobody waits for a scan to learn of it."""
    fuse = binding.prepare(args.binding, bool(args.allow_other))
    point = mountpoint.prepare(path, args.source)
    read_ahead = READ_AHEAD_KB if args.read_ahead is None else args.read_ahead
    with indexed(args, point) as found:
        view = View(found.dataset, found.catalog, view_options(args))
        summarise(found.report, args, stream)
        yield view, MountOptions(point, fuse, args.metrics, read_ahead, args.log)
