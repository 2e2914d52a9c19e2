"""Keeps the layouts of shards, so that most opens need not ask the index. Any thread may call.

An open that asks the index finds out if that is damaged, while the shard can still be scanned
again. An open of a kept layout would not, so the layout's map blocks are kept with it.
"""

import resource
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.layout.layout import Layout, layout_of
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.vfs.recovery.probe import place_to_probe

_BUDGET = 32 << 20  # bytes
_AHEAD = 1024  # shards; a job that has more is not helped much by these few


class _Kept(NamedTuple):
    layout: Layout
    blocks: dict[str, bytes]


class Layouts:
    def __init__(self, dataset: Dataset, encoding_of: Callable[[Row], Encoding]) -> None:
        self._dataset = dataset
        self._encoding_of = encoding_of
        self._kept = OrderedDict[str, _Kept]()  # by path, the least recently used first
        self._size = 0
        self._lock = threading.Lock()
        # A large table of records holds a descriptor, once a preloaded reader has had it.
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 8

    def of(self, row: Row) -> Layout:
        with self._lock:
            if (kept := self._kept.get(row.path)) and kept.layout.row == row:
                self._kept.move_to_end(row.path)
                return kept.layout
        encoding, read = self._encoding_of(row), self._dataset.reader_for(row)
        if _size_of(row) > _BUDGET:
            return layout_of(row, encoding, read)
        blocks = {name: read(row, name) for name in block_names(row.map_blocks)}
        layout = layout_of(row, encoding, lambda _, name: blocks.get(name) or read(row, name))
        with self._lock:
            self._drop(row.path)
            self._size += _size_of(row)
            self._kept[row.path] = _Kept(layout, blocks)
            while self._size > _BUDGET or len(self._kept) > self._most:
                self._drop(next(iter(self._kept)))
        return layout

    def forget(self, paths: Iterable[str]) -> None:
        with self._lock:
            for path in paths:
                self._drop(path)

    def make_ahead(self, rows: Iterable[Row]) -> None:
        """A job takes seconds to start, in which these can be made at no cost to it."""
        for row in islice((row for row in rows if row.records), _AHEAD):
            if self._size + _size_of(row) > _BUDGET:
                return
            with suppress(Error):  # its open will deal with that
                if records := self.of(row).record_map:
                    place_to_probe(records)

    def _drop(self, path: str) -> None:
        if kept := self._kept.pop(path, None):
            self._size -= _size_of(kept.layout.row)
            kept.blocks.clear()  # or a file that is still open would hold them


def _size_of(row: Row) -> int:
    """Roughly, and with its map blocks and its table of records."""
    return 4096 + 24 * row.records + (row.kept >> 15)
