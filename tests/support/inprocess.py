"""The product's own objects, for tests that need neither the command nor a mount."""

import os
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tfrecordfs.index.build.identify import scan_file
from tfrecordfs.index.build.jobs import ScanJob
from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.opening import open_dataset
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.stores import MemoryStore
from tfrecordfs.vfs.view.options import ViewOptions
from tfrecordfs.vfs.view.view import View


def dataset_of(source, folder=None, **options):
    return closing(open_dataset(str(source), IndexOptions(folder and str(folder), **options)))


def indexed(source, folder=None, **options):
    """The snapshot of one run."""
    with dataset_of(source, folder, **options) as dataset:
        return dataset.update()


def published(source, folder):
    with dataset_of(source) as dataset:
        dataset.publish(dataset.update().catalog, str(folder))
    return folder


def scanned_alone(path, name="", emit=lambda _: None):
    """The row that one task gives, with no scheduler and no index."""
    return scan_file(emit, str(path), ScanJob(name, 0), split=False)[0]


@contextmanager
def view_of(source, folder=None, **options):
    """With no folder the index is in memory, which is quicker."""
    serving = {name: options.pop(name) for name in ViewOptions._fields if name in options}
    options |= {name: serving[name] for name in IndexOptions._fields if name in serving}
    serving.setdefault("wait", 0)
    serving["replicas"] = tuple(map(str, serving.get("replicas", ())))
    in_memory = closing(LiveDataset(Tree(str(source)), MemoryStore(), IndexOptions(**options)))
    with (
        dataset_of(source, folder, **options) if folder else in_memory as dataset,
        closing(View(dataset, dataset.update(), ViewOptions(**serving))) as view,
    ):
        yield view


def read_all(file):
    return b"".join(bytes(chunk) for chunk in file.chunks())


def read(view, path):
    with closing(view.open(path)) as file:
        return read_all(file)


def helpers_of(folder):
    """The processes that have the index in this folder open."""
    found = []
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            if os.fsencode(f"{folder}/data.mdb") in maps.read_bytes():
                found.append(int(maps.parent.name))
    return found
