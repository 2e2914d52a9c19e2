"""Keeps the layouts of shards, so that most opens need not ask the index. Any thread may call."""

import resource
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.layout.layout import Layout
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.recovery.probe import place_to_probe

_BUDGET = 32 << 20  # bytes
_AHEAD = 1024  # shards; a job that has more is not helped much by these few


class Layouts:
    def __init__(self, make: Callable[[Row], Layout]) -> None:
        self._make = make
        self._kept = OrderedDict[Row, Layout]()  # the least recently used first
        self._size = 0
        self._lock = threading.Lock()
        # A large table of records holds a descriptor, once a preloaded reader has had it.
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 8

    def of(self, row: Row) -> Layout:
        with self._lock:
            if layout := self._kept.get(row):
                self._kept.move_to_end(row)
                return layout
        layout = self._make(row)
        with self._lock:
            self._size += _size_of(row) * (row not in self._kept)
            self._kept[row] = layout
            while self._size > _BUDGET or len(self._kept) > self._most:
                self._size -= _size_of(self._kept.popitem(last=False)[0])
        return layout

    def make_ahead(self, rows: Iterable[Row]) -> None:
        """A job takes seconds to start, in which these can be made at no cost to it."""
        for row in islice((row for row in rows if row.records), _AHEAD):
            if self._size + _size_of(row) > _BUDGET:
                return
            with suppress(Error):  # its open will deal with that
                if records := self.of(row).record_map:
                    place_to_probe(records)


def _size_of(row: Row) -> int:
    """Roughly, and with its table of records."""
    return 4096 + 16 * row.records + (row.kept >> 15)
