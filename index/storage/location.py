"""The index folder: where it is, and whether a folder may be used for one.

A marker file's *name* says that a folder is ours and in which format, so no damage to the content
of a file can make a newer index or a stranger's folder look like something to rebuild. The marker
holds the path of the source that the index was made for.
"""

import fcntl
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.errors import Error, UsageError, cause_of
from tfrecordfs.index.base.mounts import remote_type
from tfrecordfs.index.base.paths import open_private, within
from tfrecordfs.index.base.text import quote

from .database import DATA, FORMAT, LOCK

log = logging.getLogger(__name__)

WORKING, PUBLISHED = "index", "published"  # the roles, as a marker's name has them
DRAFT = ".draft-"  # the start of the name of a file that is still being written

_MARKER = re.compile(r"tfrecordfs-(index|published)-(\d+)")
_PREVIOUS = f"{DATA}.previous", "source.previous"  # an index of another source, and its path


class Marker(NamedTuple):
    format: int
    role: str
    path: str

    def source(self) -> str:
        with open(self.path, "rb") as file:
            return os.fsdecode(file.read(1 << 16))


def marker_path(folder: str, role: str, number: int = FORMAT) -> str:
    return os.path.join(folder, f"tfrecordfs-{role}-{number}")


def find_marker(folder: str) -> Marker | None:
    """None for a folder that is missing or empty. Raises Error for one that we must not touch.

    An upgrade that was interrupted leaves two markers, and then the older one counts.
    """
    advice = "It was left alone. Choose a new or empty folder."
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(("lost+found", DRAFT))]
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Error(folder, f"can't use it for an index: {cause_of(error)}", advice) from None
    matches = filter(None, map(_MARKER.fullmatch, names))
    markers = [Marker(int(each[2]), each[1], os.path.join(folder, each[0])) for each in matches]
    if names and not markers:
        raise Error(folder, "this folder holds something other than a tfrecordfs index", advice)
    if markers and (newest := max(markers).format) > FORMAT:
        cause = f"this index has format {newest}, and this tfrecordfs reads up to {FORMAT}"
        advice = "It was left alone. Upgrade tfrecordfs, or choose another folder with --index."
        raise Error(folder, cause, advice)
    return min(markers, default=None)


def working_folder(source: str, index: str | None, mountpoint: str | None) -> str:
    """Where the working index of a source goes. `source` is its real path."""
    if index is None:
        return os.path.join(cache_folder(source, mountpoint or source), name_for(source))
    folder = os.path.realpath(index)
    refuse_inside(source, folder, "the index")
    if remote := remote_type(folder):
        log.warning(
            "%s is on %s, where LMDB's locks may not work. Use it from one host only, "
            "or share an index with `tfrecordfs publish`.",
            quote(folder),
            remote,
        )
    return folder


def prepare_working(folder: str, source: str) -> str:
    """Make the folder a working index if it is new or empty. Returns the path of its marker."""
    marker = find_marker(folder)
    if marker and marker.role == PUBLISHED:
        raise never_changes(folder)
    with refusals(folder, "can't make an index here"):
        if marker is None:
            os.makedirs(folder, 0o700, exist_ok=True)
            _write_marker(marker_path(folder, WORKING), source)
        else:
            with suppress(FileNotFoundError):  # another process has just upgraded it
                _claim(folder, marker, source)
    return marker_path(folder, WORKING)


def _claim(folder: str, marker: Marker, source: str) -> None:
    """Files of two sources can agree in name, size and mtime, so rows never pass between them.

    The first source may only be unmounted. So its file is kept aside, and is put back when that
    source is given again.
    """
    if marker.source() == source:
        return
    with locked(folder):
        if (owner := marker.source()) not in ("", source):  # a full disk leaves a marker empty
            _change_source(folder, owner, source)
        _write_marker(marker.path, source)


def _change_source(folder: str, owner: str, source: str) -> None:
    data, previous, note = (Path(folder, name) for name in (DATA, *_PREVIOUS))
    if previous.exists() and note.exists() and note.read_bytes() == os.fsencode(source):
        returning = previous.rename(Path(folder, f"{DRAFT}previous"))
        set_aside(folder, "previous")
        returning.rename(data)
    elif not _is_gone(owner):
        cause = f"this is the index of another source, {quote(owner)}"
        raise Error(folder, cause, "It was left alone. Give each source its own --index.")
    else:
        log.warning(
            "The index in %s was made for a path that is gone; rebuilding it. It is kept as %s.",
            quote(folder),
            quote(set_aside(folder, "previous")),
        )
    _write_marker(str(note), owner)


def _is_gone(path: str) -> bool:
    """A path that only can't be looked at may well be there."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _write_marker(path: str, source: str) -> None:
    with open(path, "wb", opener=open_private) as marker:
        marker.write(os.fsencode(source))


def require_published(folder: str) -> None:
    marker = find_marker(folder)
    if marker and marker.role == PUBLISHED:
        with refusals(folder), suppress(FileNotFoundError):
            os.stat(os.path.join(folder, DATA))
            return
    advice = (
        "Check that its storage is mounted, or make one with `tfrecordfs publish SOURCE DEST` "
        "and pass DEST to --index."
    )
    raise Error(folder, "this is not a published index", advice)


def never_changes(folder: str) -> Error:
    advice = "Add --frozen to use it, or `tfrecordfs publish` to bring it up to date."
    return Error(folder, "this index is published, and never changes", advice)


def set_aside(folder: str, why: str) -> str:
    """Rename the file, over any that was set aside for the same reason. Returns its new path.

    Processes that have it open keep what they have.
    """
    kept = os.path.join(folder, f"{DATA}.{why}")
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, LOCK))
    with suppress(FileNotFoundError):
        os.replace(os.path.join(folder, DATA), kept)
    return kept


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Held while the file or the marker of a working index is being replaced."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


@contextmanager
def refusals(folder: str, what: str = "can't use the index") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Check its space and permissions, or choose another folder with --index."
        raise Error(folder, f"{what}: {cause_of(error)}", advice) from None


def refuse_inside(source: str, path: str, what: str) -> None:
    if within(path, source):
        cause = f"{what} can't be inside the source, which is never written to"
        raise UsageError(path, cause, "Choose a place outside it.")
