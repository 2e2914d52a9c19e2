"""Reads ranges of one source file that match the index, or fails. Any thread may call.

These are the exact steps of recovery: read again past the page cache, then try the replicas.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.sources.file import PAUSES, SUSPECT_MACHINE, SourceFile
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.vfs.view.context import Context

log = logging.getLogger(__name__)


class Unservable(OSError):
    """Bytes that can't be had. The message says why, and the reader gets EIO."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EIO, message)


class StandIn(NamedTuple):
    pieces: list[tuple[int, int, int]]  # offset in the spool, size and CRC; cut as the record is
    donor: tuple[str, int]


class Wounds:
    """What has gone wrong with one version of a file since it was indexed."""

    def __init__(self, keep: Callable[["Wounds"], None]) -> None:
        """`keep` is for when they must outlast the file's readers, which is seldom."""
        self._keep = keep
        self.lock = threading.Lock()  # held while choosing stand-ins
        self.lasting: set[int] = set()  # offsets of ranges that a whole back-off did not heal
        self.stand_ins: dict[int, StandIn] = {}  # by record number
        self.patched: set[int] = set()  # the segments that those are in
        self.hopeless: set[int] = set()  # segments for which no stand-ins were to be found
        self.rewritten = False  # it holds other records now, whatever its size and mtime say

    def reader_left(self) -> None:
        if self.lasting or self.stand_ins or self.hopeless or self.rewritten:
            self._keep(self)


class Verified:
    def __init__(self, context: Context, entry: Entry, file: SourceFile | None, wounds: Wounds):
        """`file` is None when the source is gone, which leaves the replicas."""
        self.context = context
        self.entry = entry
        self.file = file
        self.wounds = wounds

    def close(self) -> None:
        self.wounds.reader_left()
        if self.file:
            self.file.close()

    def fetch(self, offset: int, size: int, crc: int) -> bytes:
        cause = "the source file is gone, or is not the one that was indexed"
        if file := self.file:
            try:
                data = os.pread(file.fd, size, offset)
                if crc32c(data) == crc and len(data) == size:
                    return data
                cause = "a checksum mismatch" if len(data) == size else "a short read"
            except OSError as error:
                cause = cause_of(error)
            for pause in PAUSES[:1] if offset in self.wounds.lasting else PAUSES:
                time.sleep(pause)
                try:
                    data = file.read_fresh(offset, size)
                except OSError:
                    file.reopen()
                    continue
                if crc32c(data) == crc and len(data) == size:
                    file.forget(offset, size)
                    self.healed(offset, cause, f"reading again; {SUSPECT_MACHINE}")
                    return data
            self.wounds.lasting.add(offset)
        for data in self.replica_copies(offset, size):
            if crc32c(data) == crc and len(data) == size:
                self.healed(offset, cause, "a replica; the source's copy needs mending")
                return data
        raise Unservable(f"{cause} in bytes {offset:,} to {offset + size:,}")

    def replica_copies(self, offset: int, size: int) -> Iterator[bytes]:
        """Unverified."""
        tree = self.context.dataset.tree
        for replica in self.context.options.replicas:
            data = b""
            with suppress(OSError):
                single = os.path.isfile(tree.reach(replica))
                real = replica if single else tree.resolve(f"{replica}/{self.entry.path}")
                with SourceFile(tree.reach(real)) as copy:
                    if self.context.may_borrow(copy, self.file):
                        data = copy.read_around_holes(offset, size)[0]
            if data:
                yield data

    def healed(self, offset: int, cause: str, cure: str) -> None:
        self.context.stats.healed()
        log.warning("%s at byte %d: %s, healed by %s.", quote(self.entry.path), offset, cause, cure)

    def condemn(self) -> None:
        """Have the next mount or reload scan the file again."""
        self.context.dataset.mark_suspect(self.entry.path)
