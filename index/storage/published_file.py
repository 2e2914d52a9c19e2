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
        self._copy: int | None = None  # we hold it too, so that it outlives any helper
        self._in_use = self._identity_at_path(folder)  # of the file that the helper reads
        with suppress(OSError):  # the first call will report it
            size = os.path.getsize(self._original)
            wants_copy = wants_copy and size < LARGE
            self._copy = _unnamed_file(size) if wants_copy else None
        super().__init__(folder, None)  # the helper starts up while we copy
        if wants_copy and (problem := self._fill_copy()):
            self._drop_copy()
            log.warning(
                "Can't keep a local copy of the index in %s: %s. A mount will depend on that "
                "folder. Check its storage, and that $TMPDIR is a local folder with room.",
                quote(folder),
                problem,
            )

    def close(self) -> None:
        super().close()
        self._drop_copy()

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

    def _fill_copy(self) -> str | None:
        """Returns what went wrong. It tries twice, because the file may go stale meanwhile."""
        if self._copy is None:
            return "there is no place for it"
        for _ in range(2):
            try:
                with (
                    open(self._original, "rb") as file,
                    open(self._copy, "wb", closefd=False) as copy,
                ):
                    copy.seek(0)
                    copy.writelines(iter(lambda: file.read(1 << 20), b""))
                    copy.truncate()
                return None
            except OSError as error:
                problem = cause_of(error)
        return problem

    def _drop_copy(self) -> None:
        if self._copy is not None:
            os.close(self._copy)
        self._copy = None


def _unnamed_file(size: int) -> int:
    """A new file in a temporary folder that has ample room for `size` bytes."""
    import tempfile

    with tempfile.TemporaryFile(dir=temporary_folder(2 * size)) as file:
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)  # a helper has its own use for 0 to 2
