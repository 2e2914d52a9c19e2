"""Shares the scan of many files among a runner's workers, and stores the results as they come.

A large plain shard is cut into spans. Each span but the first starts at a guess, the first valid
record in it. A guess counts only if the span before ends exactly there; otherwise that span is
scanned again from the true place. So the result is always that of one scan from the start.

Small files go in bundles, because handing one over costs more than scanning it.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.helper import ChildDied
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.classify.names import split
from tfrecordfs.index.content.checks import Checks, check_shard
from tfrecordfs.index.sources.file import SUSPECT_MACHINE
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.map_blocks import Page
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.index.storage.stores import Store

from . import spans
from .identify import Surveyed, extended, survey
from .runners import Done, Runner, bundle
from .spans import Changed, Span, scan_span

log = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]  # what is being done, bytes done, bytes in all

_COMMIT_SECONDS = 1.0
_COMMIT_BYTES = 16 << 20
_SMALL, _BUNDLE_FILES, _BUNDLE_BYTES = 64 << 10, 64, 256 << 10


class Work(NamedTuple):
    entry: Entry  # "partial" to scan it, from `scanned` on; "shard" to check its content
    fresh: bool = False  # read past the page cache
    optional: bool = False  # not to be started once time is up

    @property
    def small(self) -> bool:
        """Whether it is a whole scan, whose time goes to Python and not to the C loops."""
        return self.entry.kind == "partial" and not self.entry.scanned and self.entry.size < _SMALL


class _File:
    def __init__(self, work: Work) -> None:
        self.entry = work.entry
        self.fresh = work.fresh
        self.counted = 0
        self.next_guess = 0
        self.guesses: dict[int, Span | None] = {}  # by span number; None while it runs
        self.split = False
        self.healed = False


class _Task(NamedTuple):
    file: _File
    span: int | None = None
    guess: bool = False


class Schedule:
    def __init__(
        self, tree: Tree, store: Store, runner: Runner, checks: Checks, progress: Progress | None
    ) -> None:
        self._tree = tree
        self._store = store
        self._runner = runner
        self._checks = checks
        self._progress = progress
        self._results: dict[str, Entry] = {}
        self._splitting: deque[_File] = deque()
        self._folders: dict[str, str] = {}  # their real paths
        self._running = 0
        self._done = 0
        self._unsaved = 0

    def run(self, label: str, work: Iterable[Work], deadline: float | None) -> dict[str, Entry]:
        waiting = deque(work)
        total = sum(item.entry.size for item in waiting)
        saved = time.monotonic()
        try:
            while self._fill(waiting, deadline):
                if self._progress:
                    self._progress(label, self._done, total)
                with suppress(Empty):
                    self._receive(*self._runner.events.get(timeout=_COMMIT_SECONDS / 2))
                if time.monotonic() - saved > _COMMIT_SECONDS or self._unsaved > _COMMIT_BYTES:
                    self._store.commit()
                    saved, self._unsaved = time.monotonic(), 0
        except KeyboardInterrupt:
            self._store.commit()
            raise
        self._store.commit()
        if self._progress:
            self._progress(label, total, total)
        return self._results

    def _fill(self, waiting: deque[Work], deadline: float | None) -> bool:
        """Start what there is room for. Returns whether anything is running."""
        while self._running < self._runner.capacity:
            if self._splitting:
                file = self._splitting[0]
                file.next_guess = max(file.next_guess, file.entry.scanned // spans.SPAN + 1)
                if not file.split or file.next_guess * spans.SPAN >= file.entry.size:
                    self._splitting.popleft()
                else:
                    self._submit_span(file, file.next_guess * spans.SPAN, guess=True)
                    file.next_guess += 1
            elif not waiting:
                break
            elif deadline is None or not waiting[0].optional:
                self._begin_some(waiting)
            elif self._running >= self._runner.workers:
                break  # what waits in the runner's queue would start after the deadline
            elif time.monotonic() < deadline or not (self._results or self._running):
                self._begin(_File(waiting.popleft()))
            else:
                waiting.clear()
        return self._running > 0

    def _begin_some(self, waiting: deque[Work]) -> None:
        files = [_File(first := waiting.popleft())]
        # Bundles shrink towards the end, so that no worker is left with all that remains.
        most, room = min(_BUNDLE_FILES, len(waiting) // self._runner.capacity), _BUNDLE_BYTES
        while first.small and len(files) < most and room > 0:
            if not waiting[0].small or waiting[0].optional != first.optional:
                break
            room -= waiting[0].entry.size
            files.append(_File(waiting.popleft()))
        if len(files) > 1:
            with suppress(OSError):  # else they go one by one, and the error finds its file
                calls = [(self._locate(f), f.entry.path, f.fresh, True) for f in files]
                self._runner.submit(files, bundle, survey, calls)
                self._running += 1
                return
        for file in files:
            self._begin(file)

    def _begin(self, file: _File) -> None:
        if file.entry.kind == "shard":
            pages = list(self._store.pages(file.entry))
            self._submit(_Task(file), check_shard, file.entry, pages, self._checks)
        elif file.entry.scanned:
            self._count(file, file.entry.scanned)
            self._split(file)
        else:
            self._submit(_Task(file), survey, file.entry.path, file.fresh, True)

    def _split(self, file: _File) -> None:
        file.split = True
        self._splitting.append(file)
        self._submit_span(file, file.entry.scanned, guess=False)

    def _submit_span(self, file: _File, start: int, guess: bool) -> None:
        file.guesses[start // spans.SPAN] = None
        self._submit(_Task(file, start // spans.SPAN, guess), scan_span, file.entry, start, guess)

    def _submit(self, task: _Task, job: Callable[..., object], *args: object) -> None:
        self._running += 1
        try:
            location = self._locate(task.file)
        except OSError as error:
            self._runner.events.put((task, Done(error=error)))
        else:
            self._runner.submit(task, job, location, *args)

    def _locate(self, file: _File) -> str:
        folder, name = split(file.entry.path)
        if folder not in self._folders:
            self._folders[folder] = self._tree.real(folder)
        real = self._tree.resolve(name, self._folders[folder])
        return real if self._runner.remote else self._tree.reach(real)

    def _receive(self, task: _Task | list[_File], item: Any) -> None:
        if isinstance(task, _Task):
            self._handle(task, item)
            return
        self._running -= 1
        for number, file in enumerate(task):
            if isinstance(item.error, ChildDied):  # alone, only the file that killed it is lost
                self._begin(file)
                continue
            self._running += 1
            for each in [item] if item.error else item.result[number]:
                self._handle(_Task(file), each)

    def _handle(self, task: _Task, item: Page | int | Done) -> None:
        file = task.file
        if isinstance(item, Page):
            self._store.put_page(item)
            self._unsaved += len(item.data)
        elif isinstance(item, int):
            self._count(file, item)
        else:
            self._running -= 1
            if task.span is not None and not file.split:
                return  # the file's spans were given up
            if item.error and task.guess and isinstance(item.error, OSError):
                self._take_span(task, Span.nothing())  # it may have been past a bad stretch
            elif item.error:
                self._fail(file, item.error)
            elif isinstance(item.result, Surveyed):
                file.entry, file.healed = item.result
                self._split(file) if file.entry.kind == "partial" else self._finish(file)
            else:
                self._take_span(task, item.result)

    def _take_span(self, task: _Task, span: Span) -> None:
        file = task.file
        assert task.span is not None
        file.guesses[task.span] = span
        while file.entry.kind == "partial":
            start = file.entry.scanned
            if start // spans.SPAN in file.guesses and file.guesses[start // spans.SPAN] is None:
                return
            ready = file.guesses.pop(start // spans.SPAN, None)
            if ready is None or ready.start != start:
                self._submit_span(file, start, guess=False)
                return
            file.entry = extended(file.entry, ready)
            file.healed |= ready.healed
            self._count(file, ready.end - file.counted)
            self._store.put(file.entry)
        self._finish(file)

    def _fail(self, file: _File, error: BaseException) -> None:
        file.split = False
        if isinstance(error, Changed):
            self._submit(_Task(file), survey, file.entry.path, False, False)
        elif isinstance(error, OSError | ChildDied):
            lost = file.entry.size if file.entry.records else 0  # it is known to be a shard
            file.entry = Entry(*file.entry[:3], "unreadable", lost=lost, note=cause_of(error))
            self._finish(file)
        else:
            raise error

    def _finish(self, file: _File) -> None:
        file.split = False
        self._count(file, file.entry.size)
        self._results[file.entry.path] = file.entry
        if file.entry.kind != "unreadable":
            self._store.put(file.entry)
        if file.healed:
            path = quote(file.entry.path)
            log.warning("%s read badly, and then well: %s.", path, SUSPECT_MACHINE)

    def _count(self, file: _File, size: int) -> None:
        size = max(0, min(size, file.entry.size - file.counted))
        file.counted += size
        self._done += size
