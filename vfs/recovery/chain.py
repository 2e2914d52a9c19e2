"""Reads the extents of a plan, checks each, and passes a bad one along the chain of steps.

A step is tried only if all before it have given up. `view.opener` lists them in their order. When
none is left, the reader gets EIO. Any thread may load.
"""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.vfs.read.plan import ReadPlan
from tfrecordfs.vfs.read.readers import Loader, Unservable
from tfrecordfs.vfs.stats import Stats

from .damage import DamageState, Place

log = logging.getLogger(__name__)


class BadRead:
    """A segment that failed its check. Each step may add to what the next one knows of it."""

    def __init__(
        self, plan: ReadPlan, file: SourceFile | None, damage: DamageState, number: int
    ) -> None:
        self.plan = plan
        self.file = file  # None if the source file is gone
        self.damage = damage
        self.number = number
        self.extent = plan.extents[number]
        # `JoinCopies` fills these in for `StandIns`: the records that are bad in every copy, by
        # number, and the segment without them. For a large record, the loader sets `missing`.
        self.missing: dict[int, Place] = {}
        self.rest: Bytes = b""


class Recovered(NamedTuple):
    data: Bytes
    cure: str = ""  # if these are the exact bytes: how they were got, for the log


class Step(Protocol):
    def recover(self, bad: BadRead) -> Recovered | None:
        """None leaves it to the next step. Raising `Unservable` ends the chain."""


class CheckedLoader(Loader):
    def __init__(
        self,
        plan: ReadPlan,
        file: SourceFile | None,
        damage: DamageState,
        steps: Sequence[Step],
        stats: Stats,
        on_close: Callable[[], None],
    ) -> None:
        self.starts = plan.extents.starts
        self._plan = plan
        self._file = file
        self._damage = damage
        self._steps = steps
        self._stats = stats
        self._on_close = on_close
        self._lock = threading.Lock()  # held while a large record is checked
        self._promised: set[int] = set()  # large records that this reader may have a part of

    def load(self, number: int) -> Bytes:
        records = self._plan.record_map
        if records is not None and len(whole := records.segments_with(number)) > 1:
            return self._part_of_large_record(number, whole, records.firsts[whole.start])
        return self._damage.with_stand_ins(self._fetch(number), number)

    def would_wait(self, number: int) -> bool:
        offset, size, _ = self._plan.extents[number]
        return not (self._file and self._file.is_cached(offset + size - 1))

    def generation(self) -> int:
        return self._damage.delivery.generation

    def close(self) -> None:
        self._on_close()
        if self._file:
            self._file.close()

    def _part_of_large_record(self, number: int, whole: range, record: int) -> Bytes:
        """A record can't be replaced once part of it is out, so all of it is checked first."""
        first, damage = whole.start, self._damage
        place = Place(0, self.starts[whole.stop] - self.starts[first], 0)
        with self._lock:
            for each in () if record in self._promised else whole:
                if first not in damage.stand_ins:
                    self._fetch(each, {record: place})
            self._promised.add(record)
        if first not in damage.stand_ins:
            return self._fetch(number)
        return damage.with_stand_ins(b"", first, number - first)

    def _fetch(self, number: int, replaceable: dict[int, Place] | None = None) -> Bytes:
        """Read and check one segment.

        For a part of a large record, `replaceable` holds that record if it may still get a
        stand-in, which is so until this reader has been given any of it.
        """
        extent = self._plan.extents[number]
        cause = "the source file is gone, or is not the one that was indexed"
        if self._file:
            try:
                if extent.matches(data := os.pread(self._file.fd, extent.size, extent.offset)):
                    return data
                cause = "a checksum mismatch" if len(data) == extent.size else "a short read"
            except OSError as error:
                cause = cause_of(error)
        bad = BadRead(self._plan, self._file, self._damage, number)
        bad.missing = replaceable or {}
        for step in self._steps:
            if recovered := step.recover(bad):
                if recovered.cure:
                    self._stats.healed()
                    where = f"{quote(self._plan.row.path)} at byte {extent.offset}"
                    log.warning("%s: %s, healed by %s.", where, cause, recovered.cure)
                return recovered.data
        raise Unservable(f"{cause} in bytes {extent.offset:,} to {extent.offset + extent.size:,}")
