"""A source with a working index, which is brought up to date by scanning."""

import logging
import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from .base.errors import Error, IndexDamaged, LossError
from .base.text import quote
from .build.checking import Checking
from .build.comparison import Comparison, compare, examine_jobs, scan_jobs
from .build.jobs import Job, ScanJob
from .build.presuming import presumed_among
from .build.runners import runner_for
from .build.schedule import Progress, Result, Run, Schedule
from .catalog import Catalog, Failure
from .content.schema import learn
from .dataset import Blocks, Dataset
from .judging import Snapshot
from .options import IndexOptions
from .sources.attributes import Stat
from .sources.listing import Listing
from .storage.map_blocks import MapBlock
from .storage.publish import publish
from .storage.rows import (
    CheckResult,
    Row,
    SuspectMark,
    Value,
    blocks_named_by,
    now,
)
from .storage.stores import WorkingStore
from .storage.turns import Turn

log = logging.getLogger(__name__)

_TOGETHER = 60_000  # milliseconds; a rescan that began so much earlier does for one that waited


class LiveDataset(Dataset):
    _COMPARED = ("size", "mtime")
    is_frozen = False
    to_get_new_version = "open it again"
    _was_slow = False  # whether a scan has passed its patience
    scanned_later = 0  # how many pending shards this process has scanned

    def update(
        self, progress: Progress | None = None, only: Collection[str] | None = None
    ) -> Snapshot:
        budget = self.options.time_budget
        deadline = None if budget is None else time.monotonic() + budget
        options = self.options
        # A scan of a few files, or one against the clock, waits for no other.
        folder = self.store.folder if only is None and budget is None else None
        turn = Turn(folder, options.rescan, options.checks.key, options.exclude)

        def commit() -> None:
            self.store.commit()
            turn.show_life()

        with closing(turn):
            run = Run(commit, progress, deadline, options.scheduler, turn)
            if options.patience is not None:
                run = run._replace(patience=options.patience, downloads=self.downloads)
            found = self._update(run, only, options, sweep=only is None)
            if found.catalog.pending():
                turn.leave_the_rest()
            if not self._was_slow:
                self.downloads.clear()
            return found

    def reload(self) -> Snapshot:
        # Open files may still need the map blocks of their old versions, so there is no sweep.
        options = self.options._replace(rescan=False, accept_changes=False)
        return self._update(Run(self._commit_or_warn), None, options, sweep=False)

    def scan_again(
        self, old: Row, found: Stat, checks: Mapping[str, CheckResult], blocks: Blocks, trust: bool
    ) -> Row | Failure:
        return self._index_again(self._with_patches(old, self.store), found.size, checks)

    def scan_pending(self, files: dict[str, Stat], workers: int | None) -> dict[str, Row | Failure]:
        """The rows of pending shards. Whatever else is scanning one of them is waited for."""
        with ExitStack() as stack:
            turns = [Turn(self.store.folder, path, is_for_a_file=True) for path in sorted(files)]

            def show_life() -> None:
                for turn in turns:
                    turn.show_life()

            def commit() -> None:
                self._commit_or_warn()
                show_life()

            for turn in turns:
                stack.enter_context(closing(turn)).take(lambda: None)
            compared = self._compare_with_index(files)
            jobs = scan_jobs(compared, self.options)
            results = self._run("scanning", jobs, Run(commit, workers=workers))
            self.scanned_later += len(results)
            found = {**compared.stored.rows, **results}
            return {path: each for path, each in found.items() if isinstance(each, Row | Failure)}

    def scanned_by_others(self, files: dict[str, Stat]) -> list[Row]:
        """The rows that the index has for pending shards by now."""
        compared = self._compare_with_index(files)
        left = {job.path for job in scan_jobs(compared, self.options)}
        return [row for path, row in compared.stored.rows.items() if path not in left]

    def _compare_with_index(self, files: dict[str, Stat]) -> Comparison:
        listing = Listing(files, {}, {}, {}, {}, is_whole=False)
        return compare(listing, self.store.look_up([*files]), self._COMPARED)

    def mark_suspect(self, row: Row) -> bool:
        when = max(now(), row.verified + 1)  # clocks can go back
        self.store.put(SuspectMark(row.path, when, self._with_patches(row, self.store).patches))
        self._commit_or_warn()
        return True

    def remember(self, found: Snapshot) -> None:
        for value in (values := self._judging.take_unsaved(found.catalog)):
            for name in filter(self._kept.__contains__, blocks_named_by(value._asdict())):
                self.store.put(MapBlock(name, self._kept[name].tobytes()))
            self.store.put(value)
        if values:
            self._commit_or_warn()

    def publish(self, catalog: Catalog, folder: str) -> int:
        """Write a catalog's index to a folder, for frozen mounts. Returns its size."""
        assert isinstance(self.store, WorkingStore)
        rows = catalog.unchecked
        values: list[Value] = [*rows.values(), *catalog.checks.values(), self.options.terms]
        values += self._judging.learned(catalog)

        def index_again(path: str) -> Row | Failure:
            return self._index_again(rows[path], rows[path].size, catalog.checks)

        return publish(folder, self.tree, self.store, values, self.map_block, index_again)

    def map_block(self, row: Row, name: str) -> bytes:
        """A block that the index has lost comes back by scanning, unless the file has changed."""
        with suppress(Error):
            return super().map_block(row, name)
        log.warning("The index lacks the records of %s; scanning it again.", quote(row.path))
        self._index_again(row, row.size, {})
        try:
            return super().map_block(row, name)
        except Error as error:  # to the caller it is all the same why the store lacks it
            raise IndexDamaged(error.path, error.cause, error.advice) from None

    def _update(
        self, run: Run, only: Collection[str] | None, options: IndexOptions, sweep: bool
    ) -> Snapshot:
        """One pass, and a second if the index was damaged, deleted or wrong during the first."""
        with suppress(IndexDamaged):
            snapshot = self._pass(run, only, options, sweep)
            for path in snapshot.unread:
                self.mark_suspect(snapshot.catalog.rows[path])
            if self.store.is_as_loaded() and not snapshot.unread:
                return snapshot
        return self._pass(run, only, options, sweep)

    def _pass(
        self, run: Run, only: Collection[str] | None, options: IndexOptions, sweep: bool
    ) -> Snapshot:
        compared, jobs = self._jobs(run, only, options)
        stored, listing = compared.stored, compared.listing
        results, presumed = self._scan_or_presume(jobs, listing, run)
        run = run._replace(patience=None)
        scanned = len(results)
        results |= self._run("examining", examine_jobs(compared, {*results, *presumed}), run)
        checking = self._checking(compared, results)
        if options.rescan and options.checks.function:  # what it reads or imports may have changed
            checking.forget(results)
        checking.finish(partial(self._run, run=run))
        results |= checking.rescanned
        gone = [path for path in compared.absent if self._is_gone(path, listing)]
        rotted = () if options.rescan else sorted(results.keys() - compared.changed)
        while True:
            catalog = self._catalog(compared, presumed | results, checking.results, scanned, gone)
            snapshot = self.snapshot(catalog, map(stored.as_served, rotted))
            if not (awaited := snapshot.awaited):
                break
            results |= self._run("scanning", [job for job in jobs if job.path in awaited], run)
            scanned += len(awaited)
        self.remember(snapshot)
        try:
            snapshot.report.limits.enforce(snapshot.report.verdicts)
        except LossError:  # the storage may simply not be mounted, so nothing is forgotten
            return snapshot
        # The row of a shard that is missing from its series stays, as the evidence of what it held.
        unfinished = stored.checkpoints.keys() - listing.files.keys()
        gone = snapshot.report.gone + [path for path in unfinished if self._is_gone(path, listing)]
        replaced = any(path in stored.rows for path in results)
        try:
            self.store.prune(gone, sweep and bool(stored.has_garbage or gone or replaced))
        except Error as error:
            log.warning("%s Its old rows are kept.", error)
        return snapshot

    def _scan_or_presume(
        self, jobs: list[ScanJob], listing: Listing, run: Run
    ) -> tuple[dict[str, Result], dict[str, Result]]:
        """What was scanned, and the pending rows of what would have taken too long."""
        is_hopeless = run.patience is not None and run.turn and run.turn.was_left_the_rest
        results = {} if is_hopeless or run.patience == 0 else self._run("scanning", jobs, run)
        left = [job for job in jobs if job.path not in results and not job.optional]
        self._was_slow |= bool(left)
        may_wait = (job for job in left if job.path not in self.options.awaited)
        rows = presumed_among(may_wait, listing, self.tree)
        presumed: dict[str, Result] = {row.path: row for row in rows}
        needed = [job for job in left if job.path not in presumed]
        return results | self._run("scanning", needed, run._replace(patience=None)), presumed

    def _jobs(
        self, run: Run, only: Collection[str] | None, options: IndexOptions
    ) -> tuple[Comparison, list[ScanJob]]:
        """What is left to scan, once any process that has begun the same work has done it."""
        first = self._compare(only)
        jobs = scan_jobs(first, options)
        if not (run.turn and (jobs or self._checking(first, {}).unchecked())):
            return first, jobs
        size, progress = sum(job.size for job in jobs), run.progress
        if not run.turn.take(lambda: progress and progress("waiting for another scan", 0, size)):
            return first, jobs
        latest = self._compare(only)
        recent = self.began - _TOGETHER
        jobs = scan_jobs(latest, options)
        return latest, [
            e for e in jobs if not (e.optional and e.before and e.before.verified > recent)
        ]

    def _index_again(self, old: Row, size: int, checks: Mapping[str, CheckResult]) -> Row | Failure:
        run, path = Run(self._commit_or_warn), old.path
        found = self._run(
            "scanning", [ScanJob(path, size, old, accept=self.is_rewritten_by_job(old))], run
        )[path]
        checking = Checking([found] if isinstance(found, Row) and self.options.checks else [], {})
        if rows := checking.unchecked():
            checking.check(rows, learn(checks.values()), partial(self._run, run=run))
        found, result = checking.rescanned.get(path, found), checking.results.get(path)
        assert not isinstance(found, CheckResult)
        return result.applied_to(found) if result and isinstance(found, Row) else found

    def _run(self, label: str, jobs: Sequence[Job], run: Run) -> dict[str, Result]:
        if not jobs:
            return {}
        checks = self.options.checks
        runner = runner_for(jobs, run.workers or self.options.jobs, run.scheduler, checks)
        with closing(runner):
            schedule = Schedule(self.tree, self.store, runner, checks, self.map_block)
            results = schedule.run(label, jobs, run)
        runner.join()  # some may have been left in the middle of a task, and the caller may fork
        return results

    def _is_gone(self, path: str, listing: Listing) -> bool:
        """Whether a file that was not listed is really gone, and not merely out of sight.

        It may be excluded only from this run. It or the nearest folder above it may be unreadable.
        That folder may be empty, which is how a mount point looks before its filesystem is mounted.
        """
        folder = os.path.dirname(path)
        while folder not in listing.children and folder not in listing.failures:
            folder = os.path.dirname(folder)
        hidden = path in listing.failures or self.tree.excludes(path)
        return bool(listing.children.get(folder)) and not hidden

    def _commit_or_warn(self) -> None:
        """Readers must not fail because the index can't be written."""
        try:
            with suppress(IndexDamaged):  # the file is then set aside, so a second try will do
                self.store.commit()
            self.store.commit()
        except Error as error:
            log.warning("%s The change is kept in memory.", error)
