"""Remembers what jobs have made in a source. Those files and folders are *outputs*.

One with records is indexed by the next run, but never becomes a part of the dataset that can't be
changed. One that is named like a stray or a shard is not hidden. A path that ends with a slash
stands for all that is below it.

Each output has a marker in the user's state folder: a link that is named by a digest of its path,
and holds that path. So ranks share them with no lock. Any thread may call.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import now

log = logging.getLogger(__name__)

_IN_THE_MAKING = 60_000  # milliseconds, for which a marker is kept though its file is not there


class Outputs:
    def __init__(self, source: str) -> None:
        """`source` is a real path. `in` knows of other runs' outputs only after a `refresh`."""
        self._folder = _folder_for(source)
        self._lock = threading.Lock()
        self._paths: dict[str, str] = {}  # by marker
        self.whole_folders: tuple[str, ...] = ()
        self._unsaved: set[str] = set()  # the markers that could not be written

    def __contains__(self, path: str) -> bool:
        return _marker(path) in self._paths or path.startswith(self.whole_folders)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._paths.values()])

    def has_now(self, path: str) -> bool:
        """As `in`, for a file that another rank may just have made."""
        return path in self or bool(self.made_at(path))

    def made_at(self, path: str) -> int:
        """When a job last made or rewrote it, in milliseconds of Unix time, or 0 if none has."""
        with suppress(OSError):
            return os.lstat(os.path.join(self._folder, _marker(path))).st_mtime_ns // 1_000_000
        return 0

    def add(self, path: str) -> None:
        with self._lock:
            self._paths[marker := _marker(path)] = path
            try:
                os.makedirs(self._folder, 0o700, exist_ok=True)
                try:
                    os.symlink(path, link := os.path.join(self._folder, marker))
                except FileExistsError:
                    os.utime(link, follow_symlinks=False)
            except OSError as error:
                if not self._unsaved:
                    said = "Can't note outputs in %s (%s), so a later run may not change them."
                    log.warning(said, quote(self._folder), cause_of(error))
                self._unsaved.add(marker)

    def discard(self, path: str) -> None:
        with self._lock, suppress(OSError):
            self._paths.pop(marker := _marker(path), None)
            os.unlink(os.path.join(self._folder, marker))

    def refresh(self) -> None:
        """Take in what other ranks have made and removed."""
        with self._lock, suppress(OSError):
            markers = {*os.listdir(self._folder), *self._unsaved}
            paths = {marker: path for marker, path in self._paths.items() if marker in markers}
            for marker in markers - paths.keys():
                with suppress(OSError):
                    paths[marker] = os.readlink(os.path.join(self._folder, marker))
            self._paths = paths
            self.whole_folders = tuple(path for path in paths.values() if path.endswith("/"))

    def sweep(self, tree: Tree) -> None:
        """Forget the outputs that are gone. The source must be in place."""
        self.refresh()
        for path in self:
            is_old = self.made_at(path) < now() - _IN_THE_MAKING
            if is_old and not os.path.lexists(tree.place(path)):
                self.discard(path)


def _marker(path: str) -> str:
    return blake2b(os.fsencode(path), digest_size=12).hexdigest()


def _folder_for(source: str) -> str:
    """The state folder may be shared by many hosts. The cache folder is for a user with no home."""
    from platformdirs import user_state_dir

    with suppress(OSError, RuntimeError):
        parent = os.path.realpath(user_state_dir("tfrecordfs"))
        if not within(parent, source):
            os.makedirs(parent, 0o700, exist_ok=True)
            if os.access(parent, os.W_OK):
                return os.path.join(parent, "outputs", name_for(source))
    with suppress(Error):
        return os.path.join(cache_folder(source, quiet=True), "outputs", name_for(source))
    return ""
