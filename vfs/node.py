"""One version of one file or folder in the view.

A node's size and layout never change. When its source does, the view makes a new node, and those
who have the old one open keep it. So a node's identity is its version.
"""

import os
import weakref
from hashlib import blake2b

from tfrecordfs.index.attributes import Stat
from tfrecordfs.index.entry import Encoding, Entry
from tfrecordfs.index.source import SourceFile

from . import readers
from .context import Context
from .extents import Extents
from .options import ViewOptions
from .pieces import Reader
from .sidecars import Sidecar
from .stored import Checksums, encoded_size
from .verified import Verified, Wounds


def served_encoding(entry: Entry, options: ViewOptions) -> Encoding:
    return entry.outward_encoding if options.encoding == "keep" else options.encoding


def unchanged(entry: Entry, options: ViewOptions) -> bool:
    """Whether a file is served byte for byte, unless it is a sidecar."""
    if entry.kind == "shard":
        return entry.intact and served_encoding(entry, options) == entry.encoding
    return entry.kind == "other" or not entry.size


class _Lasting:
    """What outlives a shard's open files."""

    def __init__(self, checksums: Checksums | None) -> None:
        self.wounds = Wounds()
        self.checksums = checksums
        self.extents: weakref.ref[Extents] | None = None


class Node:
    __slots__ = ("_context", "_lasting", "entry", "path", "sidecar", "size", "stat")

    def __init__(
        self, context: Context, path: str, stat: Stat, entry: Entry | None, sidecar: Sidecar | None
    ) -> None:
        """A folder has no entry."""
        self.path = path
        self.stat = stat
        self.entry = entry
        self.sidecar = sidecar
        self._context = context
        self._lasting: _Lasting | None = None
        if sidecar is not None:
            self.size = sidecar.size
        elif entry is None or unchanged(entry, context.options):
            self.size = stat.size
        elif entry.kind == "shard":
            self.size = encoded_size(entry.kept, served_encoding(entry, context.options))
        else:
            self.size = 0  # the one empty shard that reads in every encoding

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
        return self._lasting.wounds if self._lasting else None

    def extents(self) -> Extents:
        """Shared among the readers that are open at once, and freed after the last."""
        assert self.entry
        lasting = self._state()
        extents = lasting.extents() if lasting.extents else None
        if extents is None:
            extents = Extents(self._context.dataset.store, self.entry)
            lasting.extents = weakref.ref(extents)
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
        lasting = self._state()
        source = Verified(self._context, entry, file and file.duplicate(), lasting.wounds)
        try:
            if entry.encoding != "none" and self.unchanged:
                return readers.verbatim(source)
            return readers.records(source, self.extents(), lasting.checksums)
        except BaseException:
            source.close()
            raise

    def _state(self) -> _Lasting:
        assert self.entry
        with self._context.lock:
            if self._lasting is None:
                encoding = served_encoding(self.entry, self._context.options)
                self._lasting = _Lasting(None if encoding == "none" else Checksums(encoding))
            return self._lasting
