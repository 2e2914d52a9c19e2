"""Paths as text. Inside a source they are relative, and the top folder is ""."""

import fcntl
import os
import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import translate

from .errors import Error

DRAFT = ".tfrecordfs-draft"  # starts the name of every temporary file of `export` and `repair`
ORIGINALS = ".tfrecordfs-originals"  # the folder in which `repair` keeps what it has replaced

# fsspec chains schemes with "::", and pathlib leaves only one of the two slashes.
_URL = re.compile(r"((?:[a-z0-9]+::)*([a-z][a-z0-9+.-]*):)/(/?)", re.I)


def split(path: str) -> tuple[str, str]:
    """The folder and name of a relative path."""
    folder, _, name = path.rpartition("/")
    return folder, name


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_inside(path: str, folders: Collection[str]) -> bool:
    """Whether the path is one of the folders, or is below one."""
    while path and path not in folders:
        path = split(path)[0]
    return bool(path)


def with_folders_above(folders: Iterable[str]) -> set[str]:
    found = {""}
    for first in folders:
        folder = first
        while folder not in found:
            found.add(folder)
            folder = split(folder)[0]
    return found


class Globs:
    """The patterns of an option such as --exclude. `path in globs` asks whether one matches."""

    def __init__(self, globs: Iterable[str]) -> None:
        every = [glob.removeprefix("./").rstrip("/") for glob in globs]
        self._match = _matcher([glob.removeprefix("/") for glob in every])
        self._match_name = _matcher([glob for glob in every if not glob.startswith("/")])

    def __bool__(self) -> bool:
        return self._match is not None

    def __contains__(self, path: str) -> bool:
        """It may match the path or the name, of the file or of a folder above it.

        One that starts with a slash matches only a path.
        """
        while path and self._match:
            folder, name = split(path)
            if self._match(path) or (self._match_name and self._match_name(name)):
                return True
            path = folder
        return False


def _matcher(globs: list[str]) -> Callable[[str], object] | None:
    return re.compile("|".join(map(translate, globs))).match if globs else None


def open_private(path: str, flags: int) -> int:
    """An `opener` for files that only their owner may read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def claim_folder(fd: int) -> bool:
    """Lock an open folder until it is closed. Returns False if another process has the lock."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some network filesystems have no locks
    return True


def refuse_url(path: str) -> None:
    """A URL would be taken for a relative path, in a folder with a name such as `s3:`."""
    url = _URL.match(path)
    if not url or (not url[3] and os.path.lexists(url[1])):
        return
    advice = (
        "Mount the bucket or server first, for example with `rclone mount`, and give a path in "
        "that mount. See docs/guides/object-storage.md."
    )
    if url[2].lower() == "file":
        advice = "Give the path alone."
    elif url[2].lower() in ("http", "https"):
        advice += " For one shard: `curl -fsSL URL | tfrecordfs cat - > clean.tfrecord`."
    raise Error(path, "this is a URL, and tfrecordfs takes only paths", advice)
