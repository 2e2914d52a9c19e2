"""Tells a source that is out from one that is damaged, and waits for it. Any thread may call.

One failed read can't tell the two apart, so other files are asked. The source is *out* if they fail
too, or if all are gone or refused, as they are when it is not mounted or a ticket has expired. An
error that only a network gives needs no such witness.

Files may return from an outage one by one, and then those that are back prove nothing about the
rest. So a `_RollCall` follows each outage, and a file that has yet to answer it is still out.
"""

import errno
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import duration, quote
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.sources.file import ONCE, PAUSES, SECTOR, Reopens, SourceFile, retry
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.stats import Stats

log = logging.getLogger(__name__)

T = TypeVar("T")

GONE = {errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.ELOOP}
REFUSED = {errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE}
_OF_A_NETWORK = {errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.ECONNABORTED}
_OF_A_NETWORK |= {errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_OF_A_NETWORK |= {errno.ENETDOWN, errno.ENETUNREACH}
_WITNESSES, _CANDIDATES, _SECTORS_EACH = 4, 64, 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
# The kernel asks again at once when a read fails. A read that comes this soon after the last one
# gave up belongs to the same outage, and so is not waited for all over again.
_SAME_OUTAGE_SECONDS = 3.0
_MOST_CALLED = 256  # files in a roll call
_QUIET_SECONDS = 60.0  # when no file has returned for this long, those that still fail are lost


class SourceOut(Unservable):
    """The wait for the source has run out. It says nothing about the file that was being read."""


class _RollCall:
    """Notes which files have come back since an outage, for as long as more keep coming."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline  # by the monotonic clock
        self._last_return = time.monotonic()
        self._returned: set[str] = set()

    def awaits(self, path: str) -> bool:
        end = min(self.deadline, self._last_return + _QUIET_SECONDS)
        return path not in self._returned and time.monotonic() < end

    def note_return(self, path: str) -> None:
        if self.awaits(path):
            self._last_return = time.monotonic()
            self._returned.add(path)

    def run(self, paths: list[str], error_from: Callable[[str], OSError | None]) -> None:
        """This needs its own thread, because it must see a file return when nobody reads it.

        Otherwise a file that came back and was then deleted would be waited for.
        """
        while any(map(self.awaits, paths)):
            for path in filter(self.awaits, paths):
                if not error_from(path):
                    self.note_return(path)
            time.sleep(_LONGEST_PAUSE / 2)


class Outages:
    def __init__(
        self, tree: Tree, catalog: Callable[[], Catalog], patience: float, stats: Stats
    ) -> None:
        self._tree = tree
        self._catalog = catalog
        self._patience = patience
        self._stats = stats
        self._device = self._device_of_root()
        self._lock = threading.Lock()
        self._began: float | None = None  # of the present outage, by the monotonic clock
        self._last_left = 0.0  # when a thread last stopped waiting
        self._waiting: list[float] = []  # for each thread that waits, when its outage began
        self._was_out = False  # at the last look
        self._roll_call = _RollCall(deadline=0)
        self._deleted: set[str] = set()  # found gone while the source was up, so never awaited

    def persist(
        self, path: str, attempt: Callable[[], T], file: Reopens | None = None, offset: int = 0
    ) -> T:
        """Retry a read of a file, through any outage. An error is raised once it is the file's."""

        def is_final(error: OSError) -> bool:
            return isinstance(error, Unservable) or error.errno in GONE | REFUSED

        is_confirming = False  # an outage may have ended just before we looked
        while True:
            try:
                result = retry(attempt, file, ONCE if is_confirming else PAUSES, is_final)
                self._deleted.discard(path)
                return result
            except OSError as error:
                if isinstance(error, Unservable) or error.errno in REFUSED:
                    raise
                was_out = self.outlast(path, offset, SECTOR)
                if is_confirming and not was_out:
                    raise
                is_confirming = not was_out

    def outlast(self, path: str, offset: int, size: int) -> bool:
        """After a read has failed, wait while the source is out. Returns whether it was."""
        if not (cause := self.why_out(path, offset, size)):
            return False
        with self._as_a_waiter(cause) as began:
            pause = _FIRST_PAUSE
            while cause:
                if (left := began + self._patience - time.monotonic()) <= 0:
                    waited = f", for longer than --wait {duration(self._patience)}"
                    raise SourceOut(f"the source is out ({cause}){waited * bool(self._patience)}")
                errands.pause(min(pause, left))
                pause = min(2 * pause, _LONGEST_PAUSE)
                cause = self.why_out(path, offset, size)
            with self._lock:
                is_news = self._began == began
                self._began = None if is_news else self._began
        if is_news:
            log.warning("The source is back, after %s.", duration(time.monotonic() - began))
        return True

    def why_out(self, path: str, offset: int, size: int) -> str:
        """The error that the source gives if it is out, going by a range that failed, or ""."""
        error = self._error_from(path, range(offset, offset + size))
        is_out = error is not None and (error.errno in _OF_A_NETWORK or self._others_fail(path))
        with self._lock:
            if self._was_out and not is_out:
                self._start_roll_call()
            self._was_out = is_out
        if not error:
            self._roll_call.note_return(path)
        elif is_out or (self._roll_call.awaits(path) and path not in self._deleted):
            return cause_of(error)
        elif error.errno in GONE:
            self._deleted.add(path)
        return ""

    def _start_roll_call(self) -> None:
        self._roll_call.deadline = 0  # which ends its thread
        self._roll_call = _RollCall((self._began or time.monotonic()) + self._patience)
        paths = _some([*self._catalog().rows], _MOST_CALLED)
        run = partial(self._roll_call.run, paths, self._error_from)
        threading.Thread(target=run, name="roll call", daemon=True).start()

    def _others_fail(self, path: str) -> bool:
        good = bad = gone = 0
        for witness in (path, *(others := self._witnesses(path))):
            if not (found := self._error_from(witness)):
                good += 1
            elif found.errno in GONE:
                gone += 1
            elif found.errno not in REFUSED:
                bad += 1
            if good + bad >= _WITNESSES:
                break
        if gone and not others:  # the only file is gone, so its folder has to tell
            return self._device_of_root() != self._device
        return bad > good or not good

    def _witnesses(self, path: str) -> list[str]:
        """Some other files, and shards if there are any: from its folder, or else from anywhere."""
        catalog, folder = self._catalog(), split(path)[0]
        beside = [join(folder, name) for name in _some(catalog.listing.children.get(folder, []))]
        for paths in (beside, None):
            found = map(catalog.rows.get, _some([*catalog.rows]) if paths is None else paths)
            if rows := [row for row in found if row and row.size and row.path != path]:
                return [row.path for row in [each for each in rows if each.is_shard] or rows]
        return []

    def _error_from(self, path: str, wanted: range | None = None) -> OSError | None:
        """Read a range from the storage itself, or else any one of a few sectors."""
        problem = None
        try:
            with SourceFile(self._tree.locate(path)) as file:
                starts = _some(range(0, file.size, SECTOR), _SECTORS_EACH)
                for each in [wanted] if wanted else [range(at, at + SECTOR) for at in starts]:
                    try:
                        size = min(each.stop, file.size) - each.start
                        if size <= 0 or len(file.read_fresh(each.start, size)) == size:
                            return None
                        problem = OSError(errno.EIO, "a short read")
                    except OSError as error:
                        problem = error
        except OSError as error:
            return error
        return problem

    def _device_of_root(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._tree.reach(self._tree.root)).st_dev
        return None

    @contextmanager
    def _as_a_waiter(self, cause: str) -> Iterator[float]:
        """Yields when the outage began."""
        with self._lock:
            now = time.monotonic()
            is_forgotten = not self._waiting and now - self._last_left > _SAME_OUTAGE_SECONDS
            began = now if self._began is None or is_forgotten else self._began
            is_news, self._began = began != self._began, began
            self._stats.outages += is_news
            self._waiting.append(began)
            self._show()
        if is_news and self._patience:
            log.warning(
                "The source %s is out (%s). Reads are waiting for it from now, for up to %s.",
                quote(self._tree.source),
                cause,
                duration(self._patience),
            )
        try:
            yield began
        finally:
            with self._lock:
                self._waiting.remove(began)
                self._last_left = time.monotonic()
                self._show()

    def _show(self) -> None:
        to_unix = time.time() - time.monotonic()
        self._stats.waiting_since = min(self._waiting) + to_unix if self._waiting else None


def _some(items: Sequence[T], most: int = _CANDIDATES) -> list[T]:
    return random.sample(items, min(len(items), most))
