"""The source file behind an open file of the view. Any thread may call."""

import errno
import os
import threading

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.attributes import Signature
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree


class Origin:
    """It may have been absent when the view's file was opened, and come back at any time."""

    def __init__(self, tree: Tree, path: str, signature: Signature, file: SourceFile | None):
        """The caller closes `file`, and we keep a duplicate."""
        self.path = path
        self.file = file and file.duplicate()
        self.is_replaced = False  # we have no file, and the path leads to another version
        self._tree = tree
        self._signature = signature
        self._patches = Patches()
        self._lock = threading.Lock()

    def read_with(self, patches: Patches) -> None:
        self._patches = patches
        if self.file:
            self.file.patches = patches

    def require(self) -> SourceFile:
        """The file, which is opened now if it never was. Raises OSError if that can't be done."""
        if self.file:
            return self.file
        with SourceFile(self._tree.locate(self.path), self._patches) as found:
            self.is_replaced = not found.stat.signature.matches(self._signature)
            if self.is_replaced:
                raise OSError(errno.ENOENT, "the source file is not the one that was indexed")
            with self._lock:
                self.file = self.file or found.duplicate()
                return self.file

    def read(self, offset: int, size: int) -> Bytes:
        file = self.require()
        if file.download or (self._patches and self._patches.within(offset, offset + size)):
            return read(file, offset, size)
        return os.pread(file.fd, size, offset)

    def is_downloaded(self, stop: int) -> bool:
        """Whether a scan has left the bytes before an offset on a local disk."""
        return bool(self.file and self.file.download and self.file.download.end >= stop)

    def reopen(self) -> None:
        if self.file:
            self.file.reopen()

    def close(self) -> None:
        if self.file:
            self.file.close()
