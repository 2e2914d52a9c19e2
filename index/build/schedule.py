"""Shares jobs among a runner's workers, and stores their results as they come. One thread.

A *task* is what a worker is given: one job, one span of a large plain shard (see `spans`), or a
*bundle* of small files, because handing one of those over costs more than scanning it. A scan that
leaves questions open is followed by more tasks for its file (see `patching` and `examine`).
"""

import errno
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.helper import HelperDied
from tfrecordfs.index.base.paths import split
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.content.checks import Checks
from tfrecordfs.index.content.filtering import check_shard
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.sources.downloads import Downloads
from tfrecordfs.index.sources.file import SUSPECT_MACHINE
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.map_blocks import BlockReader, MapBlock, patches_of
from tfrecordfs.index.storage.rows import Checkpoint, CheckResult, Row, block_names, now
from tfrecordfs.index.storage.stores import Store
from tfrecordfs.index.storage.turns import Turn

from .examine import examine, needs_examining
from .identify import scan_file
from .jobs import CheckJob, ExamineJob, Job, ScanJob, is_small
from .memory import known_before, with_memory
from .patching import is_of_use, may_have_rotted, may_need_patches, patch
from .runners import Done, Runner, bundle
from .spans import Changed, Span, Stitcher, scan_span

log = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]  # what is being done, bytes done, bytes in all
Result = Row | CheckResult | Failure

_COMMIT_SECONDS = 1.0
_COMMIT_BYTES = 16 << 20
_BUNDLE_FILES, _BUNDLE_BYTES = 64, 256 << 10
_TRIAL = 0.3  # the share of a run's patience after which its speed is taken to be known


class Run(NamedTuple):
    """What differs between a command's own indexing and that of a mount which is serving."""

    commit: Callable[[], None]
    progress: Progress | None = None
    deadline: float | None = None  # for optional jobs
    scheduler: str | None = None
    turn: Turn | None = None
    workers: int | None = None  # in place of --jobs
    patience: float | None = None  # seconds; jobs that would take longer are left with no result
    downloads: Downloads | None = None  # it is told of each file that is about to be read


class _File:
    """A job that has been started."""

    def __init__(self, job: Job) -> None:
        self.job = job
        # A scan must come after the last one even if the clock has gone back, or a suspect mark
        # would outlast it.
        before = job.before if isinstance(job, ScanJob) else None
        self.started = max(now(), before.verified + 1 if before else 0)
        self.counted = 0  # the bytes that the progress bar has been told of
        self.stitcher: Stitcher | None = None  # while it is being scanned in spans
        self.healed = False
        self.examinations = 0
        self.may_be_patched = True  # until that has been tried for this scan


class _Task(NamedTuple):
    file: _File
    start: int | None = None  # for a span: the offset that it was asked to start from
    guess: bool = False


class Schedule:
    def __init__(
        self, tree: Tree, store: Store, runner: Runner, checks: Checks, read_block: BlockReader
    ) -> None:
        self._tree = tree
        self._store = store
        self._runner = runner
        self._checks = checks
        self._read_block = read_block
        self._results: dict[str, Result] = {}
        self._in_spans: deque[_File] = deque()  # files that may have spans left to guess at
        self._real_folders: dict[str, str] = {}
        self._running = 0  # tasks that were submitted and are not yet done
        self._done_bytes = 0
        self._unsaved_bytes = 0
        self._downloads: Downloads | None = None

    def run(self, label: str, jobs: Iterable[Job], run: Run) -> dict[str, Result]:
        waiting = deque(jobs)
        total = sum(job.size for job in waiting)
        began = saved = time.monotonic()
        self._downloads = run.downloads
        try:
            while self._fill(waiting, run.deadline):
                if _is_too_slow(run.patience, time.monotonic() - began, self._done_bytes, total):
                    break
                if run.progress:
                    run.progress(label, self._done_bytes, total)
                with suppress(Empty):
                    self._receive(*self._runner.events.get(timeout=_COMMIT_SECONDS / 4))
                due = time.monotonic() - saved > _COMMIT_SECONDS
                if due or self._unsaved_bytes > _COMMIT_BYTES:
                    run.commit()
                    saved, self._unsaved_bytes = time.monotonic(), 0
        except (KeyboardInterrupt, Error):
            with suppress(Error):  # the first failure is the one to report
                run.commit()
            raise
        run.commit()
        if run.progress:
            run.progress(label, total, total)
        return self._results

    # Starting tasks

    def _fill(self, waiting: deque[Job], deadline: float | None) -> bool:
        """Start as many tasks as the runner has room for. Returns whether any is running.

        The spans of files that have been started come first, so that few files are unfinished at
        once. Under a deadline, an optional job starts only when a worker is free for it right now:
        in the runner's queue it could wait until after the deadline. At least one job always
        starts, so that a nightly rescan gets somewhere however short its budget is.
        """
        while self._running < self._runner.capacity:
            if self._in_spans:
                file = self._in_spans[0]
                if file.stitcher and (start := file.stitcher.next_guess()) is not None:
                    task = _Task(file, start, guess=True)
                    self._submit(task, scan_span, file.stitcher.begun, start, True)
                else:
                    self._in_spans.popleft()
            elif not waiting:
                break
            elif deadline is None or not waiting[0].optional:
                self._begin_some(waiting)
            elif self._running >= self._runner.workers:
                break
            elif time.monotonic() < deadline or not (self._results or self._running):
                self._begin(_File(waiting.popleft()))
            else:
                waiting.clear()
        return self._running > 0

    def _begin_some(self, waiting: deque[Job]) -> None:
        """Start the next job, in a bundle with those after it if they are small."""
        files = [_File(first := waiting.popleft())]
        # Bundles shrink towards the end, so that no worker is left with all that remains.
        most, room = min(_BUNDLE_FILES, len(waiting) // self._runner.capacity), _BUNDLE_BYTES
        while is_small(first) and len(files) < most and room > 0:
            if not is_small(waiting[0]) or waiting[0].optional != first.optional:
                break
            room -= waiting[0].size
            files.append(_File(waiting.popleft()))
        if len(files) > 1:
            with suppress(OSError):  # then they go one by one, and the error finds its file
                calls = [(self._locate(file), file.job, True) for file in files]
                self._runner.submit(files, bundle, scan_file, calls)
                self._running += 1
                return
        for file in files:
            self._begin(file)

    def _begin(self, file: _File) -> None:
        job = file.job
        if isinstance(job, CheckJob):
            shard = job.row, *self._blocks(job.row)
            self._submit(_Task(file), check_shard, *shard, self._checks, job.rules)
        elif isinstance(job, ExamineJob):
            file.started = job.row.verified
            self._finish(file, job.row)
        elif job.resume and job.resume.scanned:
            self._begin_spans(file, job.resume)
        else:
            self._submit(_Task(file), scan_file, job, True)

    def _begin_spans(self, file: _File, checkpoint: Checkpoint) -> None:
        assert isinstance(file.job, ScanJob)
        # The checkpoint takes the place of the old row, so it has to hold what that one knew.
        known, verified = known_before(file.job)._asdict(), checkpoint.verified or file.started
        file.stitcher = Stitcher(checkpoint._replace(verified=verified, **known))
        self._in_spans.append(file)
        self._count(file, checkpoint.scanned - file.counted)
        self._go_on(file, file.stitcher)

    def _submit(self, task: _Task, function: Callable[..., object], *args: object) -> None:
        self._running += 1
        try:
            location = self._locate(task.file)
        except OSError as error:
            self._runner.events.put((task, Done(error=error)))
        else:
            if self._downloads is not None:
                self._downloads.keep(location)
            self._runner.submit(task, function, location, *args)

    def _blocks(self, row: Row) -> tuple[list[bytes], Patches]:
        blocks = [self._read_block(row, name) for name in block_names(row.map_blocks)]
        return blocks, patches_of(row, self._read_block)

    def _locate(self, file: _File) -> str:
        folder, name = split(file.job.path)
        if folder not in self._real_folders:
            self._real_folders[folder] = self._tree.real(folder)
        real = self._tree.resolve(name, self._real_folders[folder])
        return real if self._runner.remote else self._tree.reach(real)

    # Taking in what they send

    def _receive(self, task: _Task | list[_File], event: Any) -> None:
        self._running -= isinstance(event, Done)
        if isinstance(task, _Task):
            self._handle(task, event)
            return
        for number, file in enumerate(task):
            if isinstance(event.error, HelperDied):
                self._begin(file)  # one by one, only the file that killed the helper is lost
            else:
                for each in [event] if event.error else event.result[number]:
                    self._handle(_Task(file), each)

    def _handle(self, task: _Task, event: MapBlock | int | Done) -> None:
        file = task.file
        if isinstance(event, MapBlock):
            self._store.put(event)
            self._unsaved_bytes += len(event.data)
        elif isinstance(event, int):
            self._count(file, event)
        elif task.start is not None:
            self._take_span(task, task.start, event)
        elif event.error:
            self._fail(file, event.error)
        else:
            found, healed = event.result
            file.healed |= healed
            if isinstance(found, Checkpoint):
                self._begin_spans(file, found)
            else:
                is_row = isinstance(found, Row)
                self._finish(file, found._replace(verified=file.started) if is_row else found)

    def _take_span(self, task: _Task, start: int, done: Done) -> None:
        file, stitcher = task.file, task.file.stitcher
        if stitcher is None:
            return  # the file has been finished or given up meanwhile
        # A guess may have failed on a bad stretch that the true scan will never read.
        if done.error and not (task.guess and isinstance(done.error, OSError)):
            self._fail(file, done.error)
            return
        for span in stitcher.add(start, done.result or Span.nothing()):
            file.healed |= span.healed
            self._count(file, span.end - file.counted)
            for stripe in span.stripes:
                self._store.put(stripe)
            # A checkpoint would take the place of the old row, which may be needed to undo rot.
            before = file.job.before if isinstance(file.job, ScanJob) else None
            is_needed = is_of_use(before, stitcher.begun.size)
            if isinstance(stitcher.result, Checkpoint) and not is_needed:
                self._store.put(stitcher.result)
        self._go_on(file, stitcher)

    def _go_on(self, file: _File, stitcher: Stitcher) -> None:
        if isinstance(stitcher.result, Row):
            file.started = stitcher.result.verified  # earlier, if the scan was resumed
            self._finish(file, stitcher.result)
        elif (start := stitcher.next_certain()) is not None:
            self._submit(_Task(file, start), scan_span, stitcher.begun, start, False)

    def _fail(self, file: _File, error: BaseException) -> None:
        job, stitcher, file.stitcher = file.job, file.stitcher, None
        if isinstance(error, Changed):  # one task then scans all of it, and copes with changes
            self._submit(_Task(file), scan_file, job, False)
        elif isinstance(error, OSError) and file.examinations == 1:  # it has changed or rotted
            if isinstance(job, ExamineJob):
                file.job, file.started = ScanJob(job.path, job.size, job.row, fresh=True), now()
            file.examinations, file.may_be_patched = file.examinations + 1, True
            self._submit(_Task(file), scan_file, file.job, False)
        elif isinstance(error, OSError | HelperDied):
            known = isinstance(job, CheckJob) or bool(stitcher and stitcher.result.records)
            may_be_a_bad_sector = getattr(error, "errno", None) == errno.EIO
            file.may_be_patched &= may_be_a_bad_sector
            self._finish(file, Failure(job.path, job.size, "unreadable", cause_of(error), known))
        else:
            raise error

    def _finish(self, file: _File, result: Result) -> None:
        file.stitcher = None
        if not isinstance(result, CheckResult) and self._begin_patching(file, result):
            return
        if isinstance(result, Row) and needs_examining(result):
            file.examinations += 1
            self._submit(_Task(file), examine, result, *self._blocks(result))
            return
        if isinstance(result, Row) and isinstance(file.job, ScanJob):
            result = with_memory(result, file.job, self._store)
        self._count(file, file.job.size)
        self._results[result.path] = result
        if not isinstance(result, Failure):
            self._store.put(result)
        if file.healed:
            log.warning("%s read badly, and then well: %s.", quote(result.path), SUSPECT_MACHINE)

    def _begin_patching(self, file: _File, found: Row | Failure) -> bool:
        job = file.job
        if not (
            file.may_be_patched and isinstance(job, ScanJob) and may_need_patches(found, job.before)
        ):
            return False
        file.may_be_patched, blocks = False, {}
        if job.before and may_have_rotted(found, job.before):
            with suppress(Error):  # the index may have lost them
                blocks = {name: self._store.map_block(name) for name in job.before.blocks}
        if not (blocks and all(blocks.values())):
            job = job._replace(before=None)
        if isinstance(found, Row):
            blocks |= {name: self._read_block(found, name) for name in found.blocks}
        self._submit(_Task(file), patch, job, found, blocks)
        return True

    def _count(self, file: _File, size: int) -> None:
        size = max(0, min(size, file.job.size - file.counted))
        file.counted += size
        self._done_bytes += size


def _is_too_slow(patience: float | None, spent: float, done: int, total: int) -> bool:
    """Whether the rest would pass the patience, and is not nearly done either."""
    if patience is None or spent < _TRIAL * patience:
        return False
    return spent * (total - done) >= done * max(patience - spent, _TRIAL * patience)
