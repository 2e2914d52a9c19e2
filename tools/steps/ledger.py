"""Remembers which files `export` made from one source, so that it touches no others.

The record is kept outside the export: TensorFlow's globs match dot files too, so a file of ours
among the exported shards would be read as one.
"""

import json
import os
from contextlib import suppress

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.paths import DRAFT, open_private


def ledger_path(source: str, dest: str) -> str:
    name = f"{name_for(source)}.{name_for(dest)}.export"
    return os.path.join(cache_folder(source, dest, quiet=True), name)


class Ledger:
    def __init__(self, path: str, dest: str) -> None:
        self._dest = dest
        self._file = open(path, "a+", buffering=1, opener=open_private)  # noqa: SIM115
        self._file.seek(0)
        self._made: dict[str, dict[str, str]] = {}  # by path, then by identity: what it holds
        for line in self._file:
            with suppress(ValueError):  # a kill can cut the last line
                name, identity, content = json.loads(line)
                self._made.setdefault(name, {})[identity] = content
        self._file.write("\n")

    def close(self) -> None:
        self._file.close()

    def paths(self) -> list[str]:
        return list(self._made)

    def content(self, path: str) -> str | None:
        """What we put at a path, or None if the file there now is not ours, or was edited."""
        try:
            return self._made.get(path, {}).get(_identity(os.path.join(self._dest, path)))
        except OSError:
            return None

    def note(self, path: str, draft: str, content: str) -> None:
        """Before the rename, so that no kill can leave a file of ours unrecorded."""
        self._file.write(json.dumps([path, _identity(draft), content]) + "\n")

    def remove_all(self) -> None:
        """Remove the files that are ours, and the folders below the top that are then empty."""
        for path in self._made:
            if self.content(path) is not None:
                os.unlink(os.path.join(self._dest, path))
        for folder, _, names in os.walk(self._dest, topdown=False):
            if DRAFT in names:
                os.unlink(os.path.join(folder, DRAFT))
            if folder != self._dest and not os.listdir(folder):
                os.rmdir(folder)


def _identity(path: str) -> str:
    found = os.lstat(path)
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"
