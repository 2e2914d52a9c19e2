"""Finds a shard in a replica, which is another copy of the source."""

import os

from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree


def open_replica(tree: Tree, replica: str, path: str) -> SourceFile:
    """`replica` is a real path, and `tree` knows the way round our own mount.

    A replica that is one file is the copy of a source that is one shard.
    """
    is_one_file = os.path.isfile(tree.reach(replica))
    return SourceFile(tree.reach(replica if is_one_file else tree.resolve(f"{replica}/{path}")))
