"""Loads the records of a compressed shard, by inflating the checked bytes of its file."""

import threading

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.inflate import Inflated, StreamDamaged
from tfrecordfs.index.records.window import WINDOW, Blocks, read
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import Extents

from .readers import Loader, Unservable


class InflatingLoader(Loader):
    sequential = True

    def __init__(self, compressed: Loader, row: Row, extents: Extents) -> None:
        """`compressed` loads the file a MiB at a time, and `extents` count inflated bytes."""
        self.starts = extents.starts
        self._compressed = compressed
        self._row = row
        self._extents = extents
        self._lock = threading.Lock()  # the stream has one position
        self._stream: Inflated | None = None  # making it reads the source, so `open` doesn't

    def load(self, number: int) -> Bytes:
        row, extent = self._row, self._extents[number]
        with self._lock:
            if self._stream is None:
                file = Blocks(row.size, lambda offset: self._compressed.load(offset // WINDOW))
                self._stream = Inflated(file, row.encoding, careful=not row.members)
            try:
                data = read(self._stream, extent.offset, extent.size)
            except StreamDamaged:  # the fast engine has given up, and the careful one takes over
                data = read(self._stream, extent.offset, extent.size)
        if not extent.matches(data):
            raise Unservable(f"a checksum mismatch after inflating, at byte {extent.offset:,}")
        return data

    def close(self) -> None:
        self._stream = None  # it refers back to this object, so its buffers would linger
        self._compressed.close()
