"""Pairs a source with its index."""

import os

from .base.errors import Error, UsageError
from .dataset import Dataset
from .frozen import FrozenDataset
from .live import LiveDataset
from .options import IndexOptions
from .sources.tree import Cover, Tree
from .storage import location
from .storage.stores import PublishedStore, WorkingStore


def open_dataset(source: str, options: IndexOptions, cover: Cover | None = None) -> Dataset:
    """The source with the index that `options` name. Nothing is read yet."""
    tree = Tree(source, options.exclude, cover)
    try:
        if not options.frozen:
            folder = location.working_folder(tree.source, options.folder, tree.cover)
        elif options.folder is None:
            advice = "Pass the folder that `tfrecordfs publish` wrote to --index."
            raise UsageError(None, "--frozen needs a published index", advice)
        else:
            folder = os.path.realpath(options.folder)
    except Error:
        tree.close()
        raise
    tree.hidden.add(folder)
    if options.frozen:
        return FrozenDataset(tree, PublishedStore(folder, options.checks.key), options)
    return LiveDataset(tree, WorkingStore(folder, options.checks.key, tree.source), options)
