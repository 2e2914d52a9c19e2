"""Remembers which names in a source were made through a view, by this job or by any other.

Those are *outputs*. An output may hold records, and so be indexed by the next run, but it never
becomes a part of the dataset that can't be changed. Nor is it hidden, whatever its name.

Each output has a marker in the user's state folder: a link that is named by a digest of its path,
and holds that path. So ranks share them with no lock. Any thread may call.
"""

import logging
import os
import time
from contextlib import suppress
from hashlib import blake2b

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import split, within
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.sources.tree import Tree

log = logging.getLogger(__name__)

_IN_THE_MAKING = 60  # seconds, for which a marker is kept though its file is not there


class Outputs:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._markers: set[str] = set()
        self._folder = _folder_for(tree.source)
        self.refresh()
        self._sweep()

    def __contains__(self, path: str) -> bool:
        """All that is in an output is one too."""
        while path and self._markers:
            if _marker(path) in self._markers:
                return True
            path = split(path)[0]
        return False

    def add(self, path: str) -> None:
        """Call this before the file is made, so that no other rank meets it without its marker."""
        if path in self:
            return
        self._markers.add(marker := _marker(path))
        try:
            if self._folder:
                os.makedirs(self._folder, 0o700, exist_ok=True)
                with suppress(FileExistsError):
                    os.symlink(path, os.path.join(self._folder, marker))
        except OSError as error:
            said = "Can't note that the job has made %s (%s), so a later run may not change it."
            log.warning(said, quote(path), cause_of(error))

    def refresh(self) -> None:
        """Take in what other ranks have made."""
        with suppress(OSError):
            self._markers.update(os.listdir(self._folder))

    def _sweep(self) -> None:
        """Forget the outputs that are gone. The source has just been listed, so it is in place."""
        for marker in [*self._markers]:
            with suppress(OSError):
                link = os.path.join(self._folder, marker)
                is_old = os.lstat(link).st_mtime < time.time() - _IN_THE_MAKING
                if is_old and not os.path.lexists(self._tree.place(os.readlink(link))):
                    self._markers.remove(marker)
                    os.unlink(link)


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
