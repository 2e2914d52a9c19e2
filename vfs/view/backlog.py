"""Scans the pending shards of a view, while a job is already reading it. Any thread may call.

An open scans its own shard. One more thread goes through the rest, as `pacing` lets it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from tfrecordfs.index.admit import Served, admit_scans
from tfrecordfs.index.base.errors import LossError, cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.kinds.awaited import yardsticks
from tfrecordfs.index.layout.layout import stand_ins_of
from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.report import Report, ReportTotals
from tfrecordfs.index.sources.attributes import Signature, Stat
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.recovery.outages import Outages
from tfrecordfs.vfs.stats import Stats

from .pacing import Pacing
from .rescanning import Request, scan_steadily

log = logging.getLogger(__name__)

# An open may have to wait for a whole batch.
_BATCH_SECONDS, _BATCH_BYTES, _MOST_AT_ONCE = 0.25, 4 << 20, 256


class Owner(Protocol):
    """What the backlog needs of its view."""

    dataset: Dataset
    outages: Outages
    stats: Stats
    served: Served

    def change(self, propose: Callable[[Served], Served], paths: Collection[str]) -> None: ...


class Backlog:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.pending = {row.path: row.size for row in owner.served.catalog.pending()}  # the sizes
        self.report: Report | None = None  # the latest, once a scan has led to one
        self.dropped_in_report = 0  # how many of the view's `dropped_records` that one counts too
        self.refusal: LossError | None = None
        self.is_settled = threading.Event()  # there is a refusal, or none can come any more
        self.on_judged: Callable[[], object] = lambda: None
        self._refused: Collection[str] = ()  # the shards that do not open because of it
        self._has_cost_an_open = False
        self._is_judged = True  # else whole shards have been scanned since the last verdicts
        self._yardsticks: set[str] = set()  # the pending shards that those verdicts asked for
        self._admitting = threading.Lock()  # keeps `pending` in step with what is served
        if self.pending:
            self._pacing = Pacing(owner.dataset, owner.stats, lambda path: path in self.pending)
        else:
            self.is_settled.set()

    def scan(self, path: str, open_source: Callable[[str], SourceFile | None]) -> None:
        """Returns when the file can be served as it would be after a scan of everything."""
        if path in self.pending:
            self._scan_now(path, open_source)
        row = self._owner.served.catalog.rows.get(path) if self._yardsticks else None
        while row and not row.is_whole:
            if not (others := [*filter(self.pending.get, self._yardsticks)]):
                break
            self._scan_now(min(others), open_source)

    def handed_out(self, path: str) -> None:
        if self._owner.dataset.downloads:
            with suppress(OSError):
                self._owner.dataset.downloads.spare(self._owner.dataset.tree.locate(path))

    def refuses(self, path: str) -> bool:
        """For an open. Once one has failed, the refusal stays on record even if it is lifted."""
        self._has_cost_an_open |= path in self._refused
        return path in self._refused

    def totals(self, at_the_start: ReportTotals) -> ReportTotals:
        """As they would have been, had the job waited for what has been scanned since."""
        if not self.report:
            return at_the_start
        scanned = at_the_start.scanned_files + self._dataset.scanned_later
        return self.report.totals._replace(scanned_files=scanned)

    def catch_up(self) -> None:
        """Take in what other ranks have scanned, and bring the `report` up to date."""
        if self.pending:
            self._take(self._dataset.scanned_by_others(self._stats_of([*self.pending])), True)

    @contextmanager
    def replaced(self, report: Report) -> Iterator[None]:
        """For a reload, which leaves nothing pending unless it is refused."""
        with self._admitting:
            yield
            self.pending = {}
            if self._refused:  # that loss was never served
                self.report, self.dropped_in_report = report, self._owner.stats.dropped_records
                self._lift_refusal()
        self.is_settled.set()

    @property
    def _dataset(self) -> LiveDataset:
        assert isinstance(self._owner.dataset, LiveDataset)
        return self._owner.dataset

    # For an open

    def _scan_now(self, path: str, open_source: Callable[[str], SourceFile | None]) -> None:
        dataset, served = self._dataset, self._owner.served

        def scan(file: SourceFile) -> Row | Failure:
            dataset.downloads.keep(file.path, is_awaited=True)
            workers = 1 if dataset.downloads.is_costly(file.path) else None  # to read it in order
            return dataset.scan_pending({path: file.stat}, workers)[path]

        with self._pacing.awaiting():
            request = Request(path, None, lambda: open_source(path))
            row, found, _ = scan_steadily(scan, served, self._owner.outages, request)
            listed = served.catalog.listing.files[path]
            is_same = listed._replace(atime=found.atime) == found
            self._admit([(row, listed if is_same else found)], is_due=False)

    # Behind the job

    def go_through(self) -> None:
        """For a thread of its own. What can't be scanned, or has changed, is left for its open."""
        left, most = deque(self.pending), 1
        self._owner.dataset.downloads.spare()
        try:
            while left:
                batch = [left.popleft()]
                size = self.pending.get(batch[0], 0)
                while left and len(batch) < most:
                    if (size := size + self.pending.get(left[0], 0)) > _BATCH_BYTES:
                        break
                    batch.append(left.popleft())
                began = time.monotonic()
                if files := self._stats_of(filter(self._pacing.allows, batch)):
                    results = self._dataset.scan_pending(files, workers=1).values()
                    self._take([each for each in results if isinstance(each, Row)], False)
                is_quick = time.monotonic() - began < _BATCH_SECONDS
                most = min(2 * most, _MOST_AT_ONCE) if is_quick else max(1, most // 2)
        except Exception as error:
            log.exception("Shards are now scanned only when they are opened: %s", cause_of(error))

    # Serving what was scanned

    def _stats_of(self, paths: Iterator[str] | Sequence[str]) -> dict[str, Stat]:
        files = self._owner.served.catalog.listing.files
        return {path: files[path] for path in paths if path in files}

    def _take(self, rows: list[Row], is_due: bool) -> None:
        listed = self._stats_of([row.path for row in rows])
        found = ((row, listed[row.path]) for row in rows if row.path in listed)
        self._admit(
            [(r, e) for r, e in found if e.signature.matches(Signature(r.size, r.mtime))], is_due
        )

    def _admit(self, found: list[tuple[Row, Stat]], is_due: bool) -> None:
        def propose(old: Served) -> Served:
            new = [(row, stat) for row, stat in found if row.path in self.pending]
            is_last = len(new) == len(self.pending)
            self._is_judged &= not new
            is_time = not self._is_judged and any(
                (is_due, is_last, self._yardsticks, self._refused)
            )
            served, snapshot = admit_scans(self._dataset, old, new, is_time)
            if snapshot:
                self._note(snapshot.report, [served.catalog.rows[row.path] for row, _ in new])
            return served

        earlier = self.report
        with self._admitting:
            self._owner.change(propose, [row.path for row, _ in found])
            for row, _ in found:
                self.pending.pop(row.path, None)
        if self.refusal or not self.pending:
            self.is_settled.set()
        if self.report is not earlier:
            self.on_judged()

    def _note(self, report: Report, served: list[Row]) -> None:
        """Count what the scans have found, as if it had been known from the start."""
        stats = self._owner.stats
        self.report, self.dropped_in_report = report, stats.dropped_records
        self._is_judged, self._yardsticks = True, set(yardsticks(report.refusals))
        for row in served:
            if row.stand_ins:
                stats.substituted(row.path, stand_ins_of(row, self._dataset.map_block))
            if not row.is_whole:
                log.warning("%s has been scanned, and is damaged.", quote(row.path))
        try:
            report.enforce()
        except LossError as error:
            if not self._refused:
                log.error("%s", error)
            lossy = (each.path for each in report.verdicts.of_data if each.loss.may_be_records)
            self.refusal, self._refused = error, {*lossy, *report.refusals.troubles}
        else:  # what was scanned before may not have been like the rest
            self._lift_refusal()

    def _lift_refusal(self) -> None:
        self._refused, self.refusal = (), self.refusal if self._has_cost_an_open else None
