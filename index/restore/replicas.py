"""Finds a shard in a replica, which is another copy of the source."""

import os
from collections.abc import Iterable

from tfrecordfs.index.base.errors import UsageError, cause_of
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree


def real_replicas(tree: Tree, folders: Iterable[str]) -> tuple[str, ...]:
    """The real paths of what --replica names."""

    def real(folder: str) -> str:
        try:
            return tree.resolve(os.path.abspath(folder))
        except OSError as error:
            advice = "Give --replica a folder with the same tree as the source."
            raise UsageError(folder, f"can't use the replica: {cause_of(error)}", advice) from None

    return tuple(map(real, folders))


def open_replica(tree: Tree, replica: str, path: str) -> SourceFile:
    """`replica` is a real path, and `tree` knows the way round our own mount.

    A replica that is one file is the copy of a source that is one shard.
    """
    is_one_file = os.path.isfile(tree.reach(replica))
    return SourceFile(tree.reach(replica if is_one_file else tree.resolve(f"{replica}/{path}")))
