"""Tells of damage under a view: in its counts and its log, to its listeners, and to the index.

Any thread may call.
"""

import logging
from collections.abc import Callable, Iterable
from heapq import nsmallest
from typing import Protocol

from tfrecordfs.index.admit import Served
from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.kinds.kinds import Kind
from tfrecordfs.index.layout.layout import StandIns, stand_ins_of
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.stats import Stats

from .version import Version

log = logging.getLogger(__name__)

_MOST_LOGGED = 20  # stand-ins in one line


class Listener(Protocol):
    """Whoever caches what the view has answered. Only `forget` may block."""

    def versions_replaced(self, paths: list[str]) -> None:
        """These paths have another version now, or none."""

    def bytes_changed(self, path: str) -> None:
        """A file has new stand-ins. Its version, and so its size and offsets, stay."""

    def forget(self, version: Version, start: int, stop: int) -> bool:
        """Drop a range of a version's bytes before returning. False means that it may be left."""


class News:
    def __init__(self, dataset: Dataset, stats: Stats, served: Callable[[], Served]) -> None:
        self._dataset, self._stats, self._served = dataset, stats, served
        self.listeners: list[Listener] = []
        # Shards that are served with damage. A value is new with each mark, so that a scan clears
        # only the marks from before it.
        self.suspects: dict[str, object] = {}
        self.marks_stand_ins = True

    def of_stand_ins(self, row: Row, stand_ins: StandIns) -> None:
        """A reader has needed these."""
        if self.marks_stand_ins:
            self._tell_of(row, stand_ins)
            self._mark_suspect(row.path)

    def of_patches(self, path: str, patches: Patches, records: int) -> None:
        """The mark has the next scan store the patches, and make the parity anew."""
        self._stats.restored(path, records)
        if row := self._served().catalog.rows.get(path):
            self._dataset.note_patches(row, patches)
        log.warning(
            "%s: damaged since it was indexed, and restored from the index. The file itself needs "
            "`tfrecordfs repair`.",
            quote(path),
        )
        self._mark_suspect(path)

    def of_failure(self, path: str) -> None:
        """A job that ignores the error loses the rest of the shard, so its places shift."""
        served = self._served()
        if served.roles.is_data(path) and served.kinds.of(path).kind != Kind.ORDINARY:
            self._stats.exact_failures.add(path)
        self._mark_suspect(path)

    def of_rescan(self, old: Row, new: Row) -> int:
        """Returns how many stand-ins the shard has now."""
        stand_ins = stand_ins_of(new, self._dataset.map_block)
        told = self._stats.substituted_in(new.path) if stand_ins else ()
        if untold := {n: donor for n, donor in stand_ins.items() if n not in told}:
            self._tell_of(new, untold)
        is_new = (new.verified, new.records) != (old.verified, old.records)
        if new.is_shard and is_new and not stand_ins:
            kept, lost = count(new.records, "record"), amount(new.lost)
            log.warning("%s was indexed again: %s, %s skipped.", quote(new.path), kept, lost)
        return len(stand_ins)

    def of_restored(self, rows: Iterable[Row]) -> None:
        """Counts what their scans have restored."""
        for row in rows:
            if row.patches:
                self._stats.restored(row.path, row.restored)

    def start_afresh(self) -> None:
        """At a mount or a reload, only the stored stand-ins remain."""
        rows = (row for row in self._served().altered.values() if row.stand_ins)
        self._stats.start_stand_ins(
            {e.path: stand_ins_of(e, self._dataset.map_block) for e in rows}
        )

    def forget(self, version: Version, start: int, stop: int) -> bool:
        return all(listener.forget(version, start, stop) for listener in self.listeners)

    def _tell_of(self, row: Row, stand_ins: StandIns) -> None:
        self._stats.substituted(row.path, stand_ins)
        first = nsmallest(_MOST_LOGGED, stand_ins.items())
        listed = ", ".join(f"{number} by record {donor}" for number, donor in first)
        log.warning(
            "%s: damaged since it was indexed. Serving stand-ins for %s (%s) until a repair.",
            quote(row.path),
            count(len(stand_ins), "record"),
            listed + ", ..." * (len(stand_ins) > _MOST_LOGGED),
        )
        for listener in self.listeners:
            listener.bytes_changed(row.path)

    def _mark_suspect(self, path: str) -> None:
        row = self._served().catalog.rows.get(path)
        if row and row.is_shard and self._dataset.mark_suspect(row):
            self.suspects[path] = object()
