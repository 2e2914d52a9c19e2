"""What parity costs the indexer, and how often and how quickly damage is undone."""

import gzip
import logging
import os
import random
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

from rig import Rig, Row, times

from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.opening import open_dataset
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.index.records import parity
from tfrecordfs.index.records.window import Memory
from tfrecordfs.index.restore.flips import find_flip
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.stores import MemoryStore
from tfrecordfs.vfs.view.options import ViewOptions
from tfrecordfs.vfs.view.view import View

_FLIPS = 100


def parity_cost(rig: Rig) -> Iterator[Row]:
    """In this process, so Python's start does not water the share down."""

    def index(folder: Path, narrowest: int) -> float:
        shutil.rmtree(index := rig.scratch / "index", ignore_errors=True)
        with mock.patch.object(parity, "_NARROWEST", narrowest):
            started = time.perf_counter()
            with closing(open_dataset(str(folder), IndexOptions(str(index), jobs=1))) as dataset:
                dataset.update()
            return time.perf_counter() - started

    for name in ("110 kB", "1 kB", "100 B", "gzip"):
        folder = rig.corpus(name).folder
        took = rig.medians({n: partial(index, folder, n) for n in (2, parity.GROUP)})
        detail = f"{took[2]:.2f} and {took[parity.GROUP]:.2f} s"
        yield Row(
            f"indexing with parity against none, {name}",
            times(took[parity.GROUP] / took[2]),
            detail,
        )


def flips(rig: Rig) -> Iterator[Row]:
    """The times include inflating the whole shard once."""
    for name in ("gzip", "JPEG"):
        content, rng = Path(rig.corpus(name).files()[0]).read_bytes(), random.Random(0)
        content = content if name == "gzip" else gzip.compress(content, 6)
        found, seconds = 0, []
        for _ in range(_FLIPS):
            damaged = bytearray(content)
            damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
            started = time.perf_counter()
            patch = find_flip(Memory(damaged), "gzip")
            seconds.append(time.perf_counter() - started)
            if patch:
                damaged[patch.offset : patch.stop] = patch.data
                found += gzip.decompress(damaged) == gzip.decompress(content)
        detail = f"{statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s"
        what = f"flips that are undone, {name}, in {len(content) / 1e6:.0f} MB of gzip"
        yield Row(what, f"{found} of {_FLIPS}", detail)
    spoilt = Memory(content[:50_000] + bytes(100) + content[50_100:])
    took = rig.medians({0: partial(_seconds, partial(find_flip, spoilt, "gzip"))})[0]
    yield Row("a search that has to give up, JPEG", f"{took:.1f} s")


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def rot(rig: Rig) -> Iterator[Row]:
    logging.disable(logging.WARNING)
    (folder := rig.scratch / "rot").mkdir()
    with open(rig.corpus("one shard").files()[0], "rb") as large:
        (shard := folder / "shard").write_bytes(content := large.read(parity.GROUP))

    def read(is_rotten: bool) -> float:
        shard.write_bytes(content)
        with closing(LiveDataset(Tree(str(folder)), MemoryStore(), IndexOptions())) as dataset:
            view = View(dataset, dataset.update(), ViewOptions())
            with closing(view), closing(view.open("shard")) as file, open(shard, "r+b") as source:
                os.pwrite(source.fileno(), bytes(4096 * is_rotten), 10 << 20)
                os.fsync(source.fileno())
                started = time.perf_counter()
                sum(map(len, file.chunks()))
                if bool(view.stats.restored_records) != is_rotten:
                    raise AssertionError("the page was not restored")
                return time.perf_counter() - started

    took = rig.medians({each: partial(read, each) for each in (True, False)})
    yield Row("a reader's wait for a page to be restored", f"{took[True] - took[False]:.2f} s")
