"""Lets the reader of a log go on past the end that it had when it was opened."""

import os
import threading
from functools import partial

from tfrecordfs.index.records.framing import HEADER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.window import WINDOW
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.vfs import errands

from .readers import Reader


class GrowingReader:
    """A `Reader`. After the indexed records, it gives each whole, valid one that has been added.

    So it ends before a record that is half written, and for good before one that is damaged.
    """

    def __init__(self, indexed: Reader, file: SourceFile, resume: int) -> None:
        """`resume` is where the last indexed record ends in the file, which we duplicate."""
        self.size = indexed.size
        self._indexed = indexed
        self._file = open(os.dup(file.fd), "rb", buffering=0)  # noqa: SIM115
        self._shift = resume - indexed.size  # from an offset in the view to one in the file
        self._checked = resume
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        done = self._indexed.read_into(buffer, offset) if offset < self.size else 0
        if done < len(buffer):
            start = offset + done + self._shift
            added = errands.call(partial(self._added, start, len(buffer) - done))
            buffer[done : done + len(added)] = added
            done += len(added)
        return done

    def close(self) -> None:
        self._indexed.close()
        self._file.close()

    def _added(self, start: int, size: int) -> bytes:
        read = partial(os.pread, self._file.fileno())
        with self._lock:
            while self._checked < start + size:
                first = (claimed_length(read(HEADER, self._checked)) or 0) + OVERHEAD
                rest = os.fstat(self._file.fileno()).st_size - self._checked
                data = read(max(first, WINDOW), self._checked) if first <= rest else b""
                if not (valid := walk_records(data, len(data))[0]):
                    break
                self._checked += valid
            return read(max(0, min(size, self._checked - start)), start)
