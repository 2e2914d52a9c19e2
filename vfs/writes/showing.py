"""What a job is shown of a source that it may change, where it meets the files as they are now.

Paths are those of the source, with no aliases. Any thread may call.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.judge.names import is_shard_name
from tfrecordfs.index.judge.strays import is_found_by_listing
from tfrecordfs.vfs.view.view import View

from .outputs import Outputs


class Showing:
    def __init__(self, view: View, outputs: Outputs) -> None:
        self._view = view
        self._tree = view.tree
        self._outputs = outputs

    def is_hidden(self, path: str) -> bool:
        """Whether what is there is kept from the job, even by name."""
        return self._hides_name(path) and not (self._outputs.has_now(path) or self._is_folder(path))

    def unlisted(self, paths: Iterable[str]) -> set[str]:
        """Those that a listing leaves out."""
        found = {path for path in paths if self._withholds_name(path) and path not in self._outputs}
        if found:
            self._outputs.refresh()  # another rank may just have made some
        others = (path for path in found if path not in self._outputs)
        return {path for path in others if not self._is_folder(path) or self._unlists_folder(path)}

    def _withholds_name(self, path: str) -> bool:
        """Whether a file or folder with this name might be left out of a listing."""
        contents = self._view.contents
        if split(path)[0] not in contents.catalog.folders_above_shards:
            return self._hides_name(path)
        is_shown = contents.shows(path, listed=True) and not self._unlists_folder(path)
        return not is_shown or self._hides_name(path)

    def _hides_name(self, path: str) -> bool:
        """An excluded folder is all the job's. A shard that is not indexed would go unchecked."""
        contents, (folder, name) = self._view.contents, split(path)
        if is_found_by_listing(name) or self._tree.excludes(folder):
            return False
        if self._tree.excludes(path) or not contents.shows(path, listed=False):
            return True
        row = contents.catalog.rows.get(path)
        return is_shard_name(name) and not (row and row.kind == "other")

    def _unlists_folder(self, path: str) -> bool:
        catalog, (folder, name) = self._view.contents.catalog, split(path)
        if folder not in catalog.folders_above_shards or is_found_by_listing(name):
            return False
        return self._tree.excludes(path) or path in catalog.temporary_folders

    def _is_folder(self, path: str) -> bool:
        """The kernel must not follow a link here, which could lead into our own mount."""
        with suppress(OSError):
            return os.path.isdir(self._tree.locate(path))
        return False
