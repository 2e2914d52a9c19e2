"""One open shard, as preloaded readers use it. Any thread may call."""

import threading
from hashlib import blake2b

from tfrecordfs.index.storage.record_table import RecordTable
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.recovery.delivery import Cursors
from tfrecordfs.vfs.view.opener import File

from .protocol import ASK_DAEMON, CONTINUES, Request

_LARGE_RECORD = 32 << 10  # as in file.c


class Lease:
    def __init__(self, file: File, opener: int | None = None, is_new: bool = True) -> None:
        """It takes over `file`. `opener` is the user with whose rights the source was opened.

        One that is not new takes the place of a lease that was ended while its reader was idle.
        """
        self.opener = opener
        self.path = file.version.path
        self.size = file.size
        self._file = file
        self._inside = inside = file.inside  # None if an exported shard has become unusable
        self._guard = inside and Cursors(inside.reader, inside.shard.damage.delivery, is_new)
        row = inside and inside.shard.damage.layout.row
        content = (row.identity, row.stand_ins, row.members) if row else ()
        digest = blake2b(repr((content, file.size)).encode(), digest_size=8).digest()
        self.version = int.from_bytes(digest, "little") | 1  # 0 stands for no version
        self._lock = threading.Lock()
        self._shares = 1
        self._has_given_a_plan = False

    def share(self) -> "Lease":
        """Keep the file open for one more `close`. A reader may die in the middle of a request."""
        with self._lock:
            self._shares += 1
        return self

    def close(self) -> None:
        with self._lock:
            self._shares -= 1
            if self._shares:
                return
        self._file.close()

    def plan(self, request: Request, process: int) -> tuple[int, bytes]:
        """How many segments there are, and their arrays. With none, the reader asks for all."""
        if not (self._inside and self._guard):
            return 0, b""
        layout = self._inside.shard.damage.layout
        extents = layout.extents
        if not (layout.is_plain and 0 < len(extents) <= request.most):
            return 0, b""
        is_another_slot = self._has_given_a_plan and not request.version
        self._guard.note_user(object() if is_another_slot else process)
        self._has_given_a_plan = True
        flags = bytearray(CONTINUES * each for each in layout.continuations())
        for number in layout.segments_with_stand_ins():
            flags[number] |= ASK_DAEMON
        return len(extents), b"".join((extents.starts, extents.offsets, extents.crcs, flags))

    def source(self) -> int | None:
        """The descriptor from which a reader may load the plan's segments itself."""
        if not self._inside or (source := self._inside.source()) is None:
            return None
        self._inside.top.loads_ahead = False  # we will be asked only for the doubtful ones
        return source

    def table(self, request: Request) -> RecordTable | None:
        """For a reader that has the source, if it would go by records."""
        layout = self._inside and self._inside.shard.damage.layout
        records = layout and layout.record_map
        if records and (request.offset or self.size >= _LARGE_RECORD * records.firsts[-1]):
            table = records.table if records.knows_table else errands.call(lambda: records.table)
            if table and table.tags:
                return table
        return None

    def read_into(self, buffer: memoryview, request: Request, process: int) -> tuple[int, bool]:
        """Returns how many bytes were read, and whether any are of an exposed stand-in."""
        offset, is_exposed = min(request.offset, self.size), False
        if not (guard := self._guard):
            return self._file.read_into(buffer, offset), False

        def guarded(buffer: memoryview, offset: int) -> int:
            nonlocal is_exposed
            done, is_exposed = guard.read_into(buffer, offset, (process, request.descriptor))
            return done

        guard.note_user(process, range(request.had_start, request.had_stop))
        return self._file.read_into(buffer, offset, guarded), is_exposed
