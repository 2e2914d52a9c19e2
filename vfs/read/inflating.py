"""Loads the records of a compressed shard, by inflating the checked bytes of its file."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tfrecordfs.index.base.process import allowed_cores
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.inflate import Inflated, StreamDamaged
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.records.window import read
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import Extents

from .readers import Loader, Reader, Unservable

_TURN_SECONDS = 2.0


class _Turns:
    """Each load holds a few MiB while it runs, and more of them at once would be no faster.

    A load may hang in the source, so its turn runs out after a while.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._ends: list[float] = []  # of the turns that are taken
        self._freed = threading.Condition()

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._freed:
            while sum(end > time.monotonic() for end in self._ends) >= self._most:
                self._freed.wait(_TURN_SECONDS)
            self._ends.append(end := time.monotonic() + _TURN_SECONDS)
        try:
            yield
        finally:
            with self._freed:
                self._ends.remove(end)
                self._freed.notify()


_turns = _Turns(min(2 * allowed_cores(), 16))


class InflatingLoader(Loader):
    sequential = True

    def __init__(self, compressed: Reader, row: Row, extents: Extents, patches: Patches) -> None:
        """`extents` count inflated bytes."""
        self.starts = extents.starts
        self._compressed = compressed
        self._row = row
        self._extents = extents
        self._patches = patches
        self._lock = threading.Lock()  # the stream has one position
        self._stream: Inflated | None = None  # it is made by the first load

    def load(self, number: int) -> Bytes:
        extent = self._extents[number]
        with self._lock, _turns.take():
            data = self._inflate(extent.offset, extent.size)
        if not extent.matches(data):
            raise Unservable(f"a checksum mismatch after inflating, at byte {extent.offset:,}")
        return data

    def is_costly(self, number: int) -> bool:
        return True

    def close(self) -> None:
        self._stream = None
        self._compressed.close()

    def _inflate(self, offset: int, size: int) -> Bytes:
        row = self._row
        if self._stream is None:
            is_damaged = not row.members
            self._stream = Inflated(
                self._compressed,
                row.encoding,
                is_damaged,
                lean=not is_damaged,
                patches=self._patches,
            )
        try:
            return read(self._stream, offset, size)
        except StreamDamaged:  # the fast engine has given up, and the careful one takes over
            return read(self._stream, offset, size)
