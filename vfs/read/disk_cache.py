"""Keeps segments in one unnamed temporary file, under one budget for a whole view.

Bytes are pinned for as long as someone holds their `Kept`. Those that were given a key stay after
that, until their room is needed. Whoever keeps something here must be able to do without it, since
there may be no room, and the bytes may not come back as they were. Any thread may call.
"""

import os
import threading
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from itertools import count
from typing import IO

from tfrecordfs.index.base.cachedir import temporary_folder
from tfrecordfs.index.base.process import punch_hole
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.segments import SEGMENT

BUDGET = 2 << 30  # bytes, or half of what is free on the file's disk if that is less
_PIECE = 1 << 14  # each has its own CRC, so that a part of a segment can be read alone


class Kept:
    """Up to a segment of bytes. Its cell of the file is free again when nothing refers to it."""

    __slots__ = ("_crcs", "_disk", "_offset", "_size")

    def __init__(self, disk: "DiskCache", offset: int, size: int, crcs: "array[int]") -> None:
        self._disk = disk
        self._offset = offset
        self._size = size
        self._crcs = crcs

    def __del__(self) -> None:
        self._disk._release(self._offset, self._size)

    def read(self, start: int = 0, stop: int = SEGMENT) -> memoryview | None:
        stop = min(stop, self._size)
        first, last = start // _PIECE, -(-stop // _PIECE)
        size = min(last * _PIECE, self._size) - first * _PIECE
        try:
            data = os.pread(self._disk._fd(), size, self._offset + first * _PIECE)
        except (OSError, ValueError):
            return None
        if len(data) < size or _crcs_of(data) != self._crcs[first:last]:
            return None
        return memoryview(data)[start - first * _PIECE : stop - first * _PIECE]


def _crcs_of(data: Bytes) -> "array[int]":
    view = memoryview(data)
    return array("I", [crc32c(view[at : at + _PIECE]) for at in range(0, len(view), _PIECE)])


class DiskCache:
    """The file is sparse. It has a cell of SEGMENT bytes for each thing, and holes for the rest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # dropping a `Kept` takes it too
        self._file: IO[bytes] | None = None  # it is made when it is first needed
        self._by_key = OrderedDict[Hashable, Kept]()  # the least recently used first
        self._size = 0  # of all that is kept
        self._free_cells: list[int] = []
        self._new_cells = count()

    def keep(self, data: Bytes, key: Hashable = None) -> Kept | None:
        """None if what is pinned leaves no room."""
        crcs = _crcs_of(data)
        with self._lock:
            if not self.make_room(len(data), share=1):
                return None
            cell = self._free_cells.pop() if self._free_cells else next(self._new_cells)
            kept = Kept(self, cell * SEGMENT, len(data), crcs)
            self._size += len(data)
        with suppress(OSError, ValueError):
            if os.pwrite(self._fd(), data, cell * SEGMENT) == len(data):
                if key is not None:
                    with self._lock:
                        self._by_key[key] = kept
                return kept
        return None

    def find(self, key: Hashable) -> Kept | None:
        with self._lock:
            if kept := self._by_key.get(key):
                self._by_key.move_to_end(key)
            return kept

    def make_room(self, size: int, share: float) -> bool:
        """Whether `size` more bytes fit in a share of the budget, once keys have been given up."""
        with self._lock, suppress(OSError, ValueError):
            disk = os.fstatvfs(self._fd())
            budget = min(BUDGET, (disk.f_bavail * disk.f_frsize + self._size) // 2)
            while self._size + size > share * budget and self._by_key:
                self._by_key.popitem(last=False)
            return self._size + size <= share * budget
        return False

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._by_key.clear()

    def _fd(self) -> int:
        """Raises ValueError once it is closed."""
        if self._file is None:
            import tempfile

            self._file = tempfile.TemporaryFile(buffering=0, dir=temporary_folder())  # noqa: SIM115
        return self._file.fileno()

    def _release(self, offset: int, size: int) -> None:
        with self._lock:
            with suppress(OSError, ValueError):
                punch_hole(self._fd(), offset, SEGMENT)
            self._free_cells.append(offset // SEGMENT)
            self._size -= size
