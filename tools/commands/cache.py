"""The command `cache`: lists and removes the indexes in the cache folder and its fallbacks."""

import fcntl
import json
import os
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from tfrecordfs.index.base.cachedir import cache_candidates, is_ours
from tfrecordfs.index.base.errors import Error, UsageError
from tfrecordfs.index.base.text import amount, quote
from tfrecordfs.index.storage.location import WORKING, find_marker
from tfrecordfs.tools.options.settings import Settings


class _Cached(NamedTuple):
    source: str
    folder: str
    size: int
    modified: int


def _cached() -> Iterator[tuple[_Cached, str]]:
    """Each index, with its marker."""
    for folder in filter(is_ours, cache_candidates()):
        for name in sorted(os.listdir(folder)):
            index = os.path.join(folder, name)
            with suppress(OSError, Error):
                if (marker := find_marker(index)) and marker.role == WORKING:
                    files = [os.stat(os.path.join(index, file)) for file in os.listdir(index)]
                    size, modified = sum(f.st_size for f in files), max(f.st_mtime for f in files)
                    yield _Cached(marker.source(), index, size, int(modified)), marker.path


def cache(args: Namespace, settings: Settings) -> None:
    found = dict(_cached())
    if args.choice == "remove":
        _remove(found, args, settings.quiet)
    elif args.source or args.all or args.gone:
        raise UsageError(None, "only `cache remove` takes that", "See `tfrecordfs cache --help`.")
    elif args.json:
        print(json.dumps({"format": 1, "indexes": [each._asdict() for each in found]}))
    else:
        for each in found:
            gone = "" if os.path.exists(each.source) else "  (the source is gone)"
            day = datetime.fromtimestamp(each.modified).date()
            print(f"{amount(each.size):>9}  {day}  {quote(each.source)}{gone}")
        if not found and not settings.quiet:
            print("There are no cached indexes.")


def _remove(found: dict[_Cached, str], args: Namespace, quiet: bool) -> None:
    if not (args.source or args.all or args.gone):
        raise UsageError(None, "nothing to remove was named", "Give a source, --gone or --all.")
    named = {os.path.realpath(source) for source in args.source}
    for source in named - {os.path.realpath(each.source) for each in found}:
        raise Error(source, "it has no cached index", "`tfrecordfs cache` lists those that do.")
    for each in found:
        is_named = os.path.realpath(each.source) in named
        if not (is_named or args.all or (args.gone and not os.path.exists(each.source))):
            continue
        with open(found[each], "rb") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(each.folder)
                outcome = f"Removed {amount(each.size)}"
            except BlockingIOError:
                if is_named:
                    raise Error(each.source, "its index is in use", "Unmount it first.") from None
                outcome = "In use, so kept"
        if not quiet:
            print(f"{outcome}: the index of {quote(each.source)}")
