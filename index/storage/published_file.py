"""A published `data.mdb`, which may be replaced or out of reach at any moment.

On NFS and on mounts of object stores, a file that is replaced goes stale for those who have it
open. So a small file is copied to local storage as it is loaded, and is not needed again. A large
one is opened anew when it fails. Its successor then serves as well, because a map block is named
by its content and `publish` drops none from a large index.

One thread at a time may use a `PublishedFile`.
"""

import fcntl
import logging
import os
from collections.abc import Hashable
from contextlib import suppress

from tfrecordfs.index.base.cachedir import temporary_folder
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.helper import Helper
from tfrecordfs.index.base.text import quote

from .database import DATA, LARGE
from .index_file import IndexFile

log = logging.getLogger(__name__)


class PublishedFile(IndexFile):
    def __init__(self, folder: str, wants_copy: bool = False) -> None:
        self._original = os.path.join(folder, DATA)
        self._in_use = first = self._identity_at_path(folder)  # of the file that the helper reads
        # We hold the copy too, so that it outlives any helper.
        self._copy = _local_copy(self._original) if wants_copy else None
        super().__init__(folder, None)
        self._identity = first  # another file may have come during the copying

    def close(self) -> None:
        super().close()
        if self._copy is not None:
            os.close(self._copy)
        self._copy = None

    def damaged(self, cause: str) -> Error:
        """What was read is proof only if the same file was at the path before and after."""
        self.close()  # the flaw may be the copy's alone
        if self._in_use and self._in_use == self._identity_at_path(self._folder):
            return super().damaged(cause)
        cause = "the index was replaced or out of reach while it was read"
        return Error(self._folder, cause, "Try again.")

    def _path_for_helper(self) -> str:
        return self._original if self._copy is None else f"/proc/self/fd/{self._copy}"

    def _new_helper(self) -> Helper:
        if self._copy is not None:
            return Helper(inherits=[self._copy])
        self._in_use = self._identity_at_path(self._folder)
        return Helper()

    @staticmethod
    def _identity_at_path(folder: str) -> Hashable:
        """The inode number is not enough: once the file is closed, its successor may get it."""
        with suppress(OSError):
            found = os.stat(os.path.join(folder, DATA))
            return found.st_ino, found.st_size, found.st_mtime_ns
        return None


def _local_copy(path: str) -> int | None:
    """The descriptor of an unnamed copy, unless the file is large or the copy can't be made."""
    import shutil
    import tempfile

    for _ in range(2):  # the file may go stale as it is read
        try:
            if (size := os.path.getsize(path)) >= LARGE:
                return None
            with tempfile.TemporaryFile(dir=temporary_folder(room=2 * size)) as copy:
                shutil.copyfile(path, f"/proc/self/fd/{copy.fileno()}")
                return fcntl.fcntl(copy, fcntl.F_DUPFD_CLOEXEC, 3)  # a helper has uses for 0 to 2
        except OSError as error:
            problem = cause_of(error)
    log.warning(
        "Can't keep a local copy of the index in %s: %s. A mount will depend on that "
        "folder. Check its storage, and that $TMPDIR is a local folder with room.",
        quote(os.path.dirname(path)),
        problem,
    )
    return None
