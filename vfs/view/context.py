"""What all the open files of one view share."""

import os
import threading
from collections.abc import Callable
from typing import IO

from tfrecordfs.index.dataset import Catalog, Dataset
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.vfs.read.cache import Cache
from tfrecordfs.vfs.stats import Stats

from .access import no_more_private
from .options import ViewOptions


class Spool:
    """An unnamed file that keeps stand-ins, so that they stay the same whatever their donors do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def append(self, data: bytes) -> int:
        import tempfile

        with self._lock:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)  # if this falls short, the check on reading it back says so
        return offset

    def read(self, offset: int, size: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        if self._file:
            self._file.close()


class Context:
    def __init__(self, dataset: Dataset, catalog: Catalog, options: ViewOptions) -> None:
        self.dataset = dataset
        self.options = options
        self.catalog = catalog  # never changed, only replaced
        self.lock = threading.Lock()  # for brief changes to shared state, never for I/O
        self.stats = Stats()
        self.cache = Cache()
        self.spool = Spool()
        # Told the path of a file whose bytes have changed under the same layout.
        self.on_substitution: Callable[[str], None] = lambda path: None

    def may_borrow(self, lender: SourceFile, borrower: SourceFile | None) -> bool:
        """Whether the readers of one file may be given bytes from another."""
        if not self.options.allow_other:
            return True
        return borrower is not None and no_more_private(self.dataset.tree, lender.fd, borrower.fd)

    def close(self) -> None:
        self.cache.close()
        self.spool.close()
