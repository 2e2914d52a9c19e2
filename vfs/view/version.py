"""One version of one file or folder in the view.

A node's size and layout never change. When its source does, the view makes a new node, and those
who have the old one open keep it. So a node's identity is its version.

There may be a node for every file, so it holds little. It looks its attributes up in the view's
catalog for as long as that describes it, and keeps what its readers share only while they need it.
"""

import os
import weakref
from collections.abc import Callable
from hashlib import blake2b

from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.vfs.read import readers
from tfrecordfs.vfs.read.cache import Reader
from tfrecordfs.vfs.read.extents import Extents
from tfrecordfs.vfs.read.gzip_wrap import Checksums, encoded_size
from tfrecordfs.vfs.recovery.chain import Verified, Wounds

from .context import Context
from .options import served_encoding, unchanged
from .sidecars import Sidecar


def _nothing() -> None:
    pass


class Node:
    __slots__ = (
        "_checksums",
        "_context",
        "_extents",
        "_pinned",
        "_wounds",
        "path",
        "sidecar",
        "size",
    )

    def __init__(
        self, context: Context, path: str, entry: Entry | None, sidecar: Sidecar | None
    ) -> None:
        self.path = path
        self.sidecar = sidecar
        self._context = context
        self._pinned: tuple[Stat, Entry | None] | None = None
        self._wounds: Callable[[], Wounds | None] = _nothing
        self._extents: Callable[[], Extents | None] = _nothing
        self._checksums: Checksums | None = None
        if sidecar is not None:
            self.size = sidecar.size
        elif entry is None or unchanged(entry, context.options):
            self.size = self.stat.size
        elif entry.kind == "shard":
            self.size = encoded_size(entry.kept, served_encoding(entry, context.options))
        else:
            self.size = 0  # the one empty shard that reads in every encoding

    def pin(self) -> None:
        """The view must call this before it takes a catalog that has another version."""
        self._pinned = self.stat, self.entry

    @property
    def stat(self) -> Stat:
        listing = self._context.catalog.listing  # first, in case `pin` is being called
        if self._pinned:
            return self._pinned[0]
        return listing.folders.get(self.path) or listing.files[self.path]

    @property
    def entry(self) -> Entry | None:
        """A folder has none."""
        catalog = self._context.catalog  # likewise
        if self._pinned:
            return self._pinned[1]
        return None if self.path in catalog.listing.folders else catalog.entries[self.path]

    @property
    def inode(self) -> int:
        """The same for a path in every mount, on every host."""
        digest = blake2b(os.fsencode(self.path), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1 | 2 if self.path else 1

    @property
    def unchanged(self) -> bool:
        entry = self.entry
        return (
            entry is not None and self.sidecar is None and unchanged(entry, self._context.options)
        )

    @property
    def wounds(self) -> Wounds | None:
        return self._wounds()

    def extents(self) -> Extents:
        """Shared among the readers that are open at once, and freed after the last."""
        if (extents := self._extents()) is None:
            assert self.entry
            extents = Extents(self._context.dataset.store, self.entry)
            self._extents = weakref.ref(extents)
        return extents

    def open(self, file: SourceFile | None) -> Reader:
        """The caller still closes `file`. A reader that needs it keeps a duplicate."""
        entry = self.entry
        assert entry
        if self.sidecar is not None:
            return self.sidecar.open()
        if entry.kind == "unusable":
            return readers.Constant(b"")
        if entry.kind == "other":
            return readers.PassThrough(file and file.duplicate(), self.size)
        with self._context.lock:
            if (wounds := self._wounds()) is None:
                self._wounds = weakref.ref(wounds := Wounds(self._keep))
            encoding = served_encoding(entry, self._context.options)
            if encoding != "none" and not self._checksums and not self.unchanged:
                self._checksums = Checksums(encoding)
        source = Verified(self._context, entry, file and file.duplicate(), wounds)
        try:
            if entry.encoding != "none" and self.unchanged:
                return readers.verbatim(source)
            return readers.records(source, self.extents(), self._checksums)
        except BaseException:
            source.close()
            raise

    def _keep(self, wounds: Wounds) -> None:
        self._wounds = lambda: wounds
