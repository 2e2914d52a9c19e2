"""Chooses the folders for temporary files, and for indexes and logs that were given no place."""

import errno
import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b

from .errors import Error, cause_of
from .mounts import holding, remote_type
from .paths import within
from .text import quote

log = logging.getLogger(__name__)

# fusermount refuses mount points on filesystems that it has not heard of. It knows all of these.
_USUAL_TYPES = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def temporary_folder(room: int = 0) -> str:
    """The first that is writable and has `room` bytes free. Local filesystems come first."""

    def is_unusual(folder: str) -> bool:
        return not ((mount := holding(folder)) and mount.type in _USUAL_TYPES)

    folders = filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"))
    for folder in sorted(map(os.path.realpath, folders), key=is_unusual):
        with suppress(OSError):
            disk = os.statvfs(f"{folder}/")
            if os.access(folder, os.W_OK) and disk.f_bavail * disk.f_frsize >= room:
                return folder
    raise OSError(errno.ENOSPC, "no temporary folder is writable and has room")


def name_for(path: str) -> str:
    """A short file name that is particular to a path, and reminds people of it."""
    digest = blake2b(os.fsencode(path), digest_size=8).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', os.path.basename(path))[:40]}-{digest}"


def cache_candidates() -> Iterator[str]:
    """The user's cache folder, then the local fallbacks."""
    from platformdirs import user_cache_dir

    try:
        yield os.path.realpath(user_cache_dir("tfrecordfs"))
    except RuntimeError:  # no home folder at all
        yield "~/.cache/tfrecordfs"
    shared = (os.environ.get("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm")
    for parent in dict.fromkeys(os.path.realpath(folder) for folder in shared if folder):
        yield os.path.join(parent, f"tfrecordfs-{os.geteuid()}")


def cache_folder(*avoid: str, quiet: bool = False) -> str:
    """A private, local, writable folder that is not inside any path in `avoid`."""
    usual, *fallbacks = cache_candidates()
    if not (problem := _unsuitable(usual, avoid)):
        return usual
    for folder in fallbacks:
        if not _unsuitable(folder, avoid):
            if not quiet:
                log.warning(
                    "The cache folder %s %s; using %s.", quote(usual), problem, quote(folder)
                )
            return folder
    advice = "Set XDG_CACHE_HOME or --index to a writable local folder."
    raise Error(usual, f"the cache folder {problem}, and no fallback will do", advice)


def is_ours(folder: str) -> bool:
    """In a shared folder, someone else may have made ours first, or put a link there."""
    try:
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o22


def _unsuitable(folder: str, avoid: tuple[str, ...]) -> str | None:
    if not os.path.isabs(folder):
        return "is missing, as there is no home folder"
    if any(within(folder, path) for path in avoid):
        return "is inside the source or the mount point"
    if remote := remote_type(folder):
        return f"is on a filesystem that may be shared over a network ({remote})"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        return f"can't be made ({cause_of(error)})"
    if not os.access(folder, os.W_OK):
        return "is read-only"
    return None if is_ours(folder) else "is not private to this user"
