"""Where an index lives, and whether a folder may be used for one.

A marker file's *name* says that a folder is ours and in which format, so no damage to the content
of a file can make a newer index or a stranger's folder look like something to rebuild.
"""

import logging
import os
import re
from contextlib import suppress
from typing import NamedTuple

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.errors import Error, UsageError, cause_of
from tfrecordfs.index.base.mounts import remote_type, within
from tfrecordfs.index.base.text import quote

from .database import DATA

log = logging.getLogger(__name__)

FORMAT = 1
WRITABLE, PUBLISHED = "index", "published"

_MARKER = re.compile(r"tfrecordfs-(index|published)-(\d+)")


class Location(NamedTuple):
    folder: str
    source: str
    frozen: bool = False

    @property
    def marker(self) -> str:
        return marker_path(self.folder, WRITABLE)

    def prepare(self) -> None:
        """Make the folder an index if it is new or empty, and refuse it if it is not ours."""
        sort = sort_of(self.folder)
        if self.frozen:
            if sort != PUBLISHED or not os.path.exists(os.path.join(self.folder, DATA)):
                advice = "Make one with `tfrecordfs publish SOURCE DEST`, and pass DEST to --index."
                raise Error(self.folder, "this is not a published index", advice)
        elif sort == PUBLISHED:
            advice = "Add --frozen to use it, or `tfrecordfs publish` to bring it up to date."
            raise Error(self.folder, "this index is published, and never changes", advice)
        elif sort is None or not self._is_for_our_source():
            try:
                os.makedirs(self.folder, 0o700, exist_ok=True)
                with open(self.marker, "wb", opener=private) as marker:
                    marker.write(os.fsencode(self.source))
            except OSError as error:
                cause = f"can't make an index here: {cause_of(error)}"
                raise Error(self.folder, cause, "Choose another folder with --index.") from None

    def _is_for_our_source(self) -> bool:
        """Files of two sources can agree in name, size and mtime, so rows never pass between."""
        if (owner := owner_of(self.marker)) in ("", self.source):
            return True
        if os.path.lexists(owner):
            cause = f"this is the index of another source, {quote(owner)}"
            raise Error(self.folder, cause, "It was left alone. Give each source its own --index.")
        log.warning(
            "The index in %s was made for a path that is gone; rebuilding it.", quote(self.folder)
        )
        remove_database(self.folder)
        return False


def remove_database(folder: str) -> None:
    """Processes that have it open keep what they have."""
    for name in (DATA, "lock.mdb"):
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))


def private(path: str, flags: int) -> int:
    """An `opener` for files that only their owner may read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def marker_path(folder: str, sort: str) -> str:
    return os.path.join(folder, f"tfrecordfs-{sort}-{FORMAT}")


def owner_of(marker: str) -> str:
    """The source that an index was made for."""
    with open(marker, "rb") as file:
        return os.fsdecode(file.read(1 << 16))


def sort_of(folder: str) -> str | None:
    """WRITABLE, PUBLISHED, or None for a folder that is missing or empty."""
    advice = "It was left alone. Choose a new or empty folder."
    try:
        names = [name for name in os.listdir(folder) if name != "lost+found"]
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Error(folder, f"can't use it for an index: {cause_of(error)}", advice) from None
    markers = [match for name in names if (match := _MARKER.fullmatch(name))]
    if names and not markers:
        raise Error(folder, "this folder holds something other than a tfrecordfs index", advice)
    for marker in markers:
        if int(marker[2]) > FORMAT:
            cause = f"this index has format {marker[2]}, and this tfrecordfs reads up to {FORMAT}"
            advice = "It was left alone. Upgrade tfrecordfs, or choose another folder with --index."
            raise Error(folder, cause, advice)
    return markers[0][1] if markers else None


def locate(source: str, index: str | None, frozen: bool, mountpoint: str | None) -> Location:
    """The index for a source, given by its real path."""
    if index is None:
        if frozen:
            advice = "Pass the folder that `tfrecordfs publish` wrote to --index."
            raise UsageError(None, "--frozen needs a published index", advice)
        cache = cache_folder(source, mountpoint or source)
        return Location(os.path.join(cache, name_for(source)), source)
    folder = os.path.realpath(index)
    if not frozen:
        refuse_inside(source, folder, "the index")
        if remote := remote_type(folder):
            log.warning(
                "%s is on %s, where LMDB's locks may not work. Use it from one host only, "
                "or share an index with `tfrecordfs publish`.",
                quote(folder),
                remote,
            )
    return Location(folder, source, frozen)


def refuse_inside(source: str, path: str, what: str) -> None:
    if within(path, source):
        cause = f"{what} can't be inside the source, which is never written to"
        raise UsageError(path, cause, "Choose a place outside it.")
