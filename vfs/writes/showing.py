"""What a job is shown of a source that it may change, where it meets the files as they are now.

Paths are those of the source, with no aliases. Any thread may call.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.build.no_records import at_a_glance
from tfrecordfs.index.judge.names import is_found_by_listing, may_be_saved
from tfrecordfs.vfs.view.view import View

from .outputs import Outputs


class Showing:
    def __init__(self, view: View, outputs: Outputs) -> None:
        self._view = view
        self._tree = view.tree
        self._outputs = outputs

    def is_hidden(self, path: str) -> bool:
        """Whether what is there is kept from the job, even by name."""
        if path in self._outputs or not self._hides_name(path):
            return False
        return not (self._outputs.has_now(path) or self._is_folder(path))

    def is_unchecked_shard(self, path: str) -> bool:
        """Whether a file has arrived since the last scan, and would be judged to be a shard."""
        roles = self._view.contents.roles
        if ((row := roles.catalog.rows.get(path)) and not row.is_shard) or may_be_saved(path):
            return False
        return roles.should_be_shard(at_a_glance(self._tree, path))

    def unlisted(self, paths: Iterable[str]) -> set[str]:
        """Those that a listing leaves out."""
        found = {path for path in paths if path not in self._outputs and self._withholds_name(path)}
        if found:
            self._outputs.refresh()  # another rank may just have made some
        others = (path for path in found if path not in self._outputs)
        return {path for path in others if not self._is_folder(path) or self._unlists_folder(path)}

    def _withholds_name(self, path: str) -> bool:
        """Whether a file or folder with this name might be left out of a listing."""
        contents = self._view.contents
        if split(path)[0] not in contents.roles.folders_above_shards:
            return self._hides_name(path)
        is_shown = contents.shows(path, listed=True) and not self._unlists_folder(path)
        return not is_shown or self._hides_name(path)

    def _hides_name(self, path: str) -> bool:
        """An excluded folder is all the job's."""
        contents, (folder, name) = self._view.contents, split(path)
        if is_found_by_listing(name) or self._tree.excludes(folder):
            return False
        is_shown = not self._tree.excludes(path) and contents.shows(path, listed=False)
        return not is_shown or self.is_unchecked_shard(path)

    def _unlists_folder(self, path: str) -> bool:
        roles, (folder, name) = self._view.contents.roles, split(path)
        if folder not in roles.folders_above_shards or is_found_by_listing(name):
            return False
        return self._tree.excludes(path) or path in roles.temporary_folders

    def _is_folder(self, path: str) -> bool:
        """The kernel must not follow a link here, which could lead into our own mount."""
        with suppress(OSError):
            return os.path.isdir(self._tree.locate(path))
        return False
