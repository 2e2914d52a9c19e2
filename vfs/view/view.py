"""The clean tree: lookup, list and open. The mount, `export`, `cat` and the API all read this.

Paths are relative, and the top folder is "". Names and attributes are those of the last update, and
looking at them touches neither the source nor the index. Opening a file does, and indexes it again
if it has changed. Any thread may call. docs/architecture.md gives the order of the locks.
"""

import errno
import logging
import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Protocol

from tfrecordfs.index.base.errors import IndexDamaged, UsageError, cause_of
from tfrecordfs.index.base.paths import join
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.dataset import Dataset, Snapshot
from tfrecordfs.index.report import Report
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import SourceFile, retry
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.recovery.outages import GONE, REFUSED, Outages
from tfrecordfs.vfs.stats import Stats

from .access import Caller, acting_as
from .contents import Contents, Item
from .failures import Failures
from .opener import File, Opener, Spoilt
from .options import ViewOptions
from .renewal import Renewal, Request, newly_lost
from .sidecars import ServedSidecars, Sidecar, plan_sidecars
from .version import Version

log = logging.getLogger(__name__)

# The errors that answer a request, and are no failure of ours. All others become EIO, because a
# reader may take them, as it does ERANGE, for the end of the file, or retry them for ever.
ANSWERS = {errno.ENOENT, errno.EACCES, errno.EISDIR, errno.EROFS, errno.ESTALE}


class Listener(Protocol):
    """Whoever caches what the view has answered. Only `forget` may block."""

    def versions_replaced(self, paths: list[str]) -> None:
        """These paths have another version now, or none."""

    def bytes_changed(self, path: str) -> None:
        """A file has new stand-ins. Its version, and so its size and layout, stay."""

    def forget(self, version: Version, start: int, stop: int) -> bool:
        """Drop a range of a version's bytes before returning. False means that it may be left."""


class View:
    def __init__(
        self, dataset: Dataset, snapshot: Snapshot, options: ViewOptions, prefetch: bool = True
    ) -> None:
        self.dataset = dataset
        self.tree = dataset.tree
        self.options = options._replace(replicas=tuple(map(self._replica, options.replicas)))
        self.stats = Stats()
        self.contents = self._contents_of(snapshot, {})
        # Shards that are served with damage. A value is new with each mark; see `_take`.
        self.suspects: dict[str, object] = {}
        self.failures = Failures(self.stats, self._mark_suspect)
        self.outages = Outages(dataset.tree, self._catalog, options.wait, self.stats)
        self._opener = Opener(self, prefetch)
        self._served = ServedSidecars(self._catalog)
        self._renewal = Renewal(self, self._opener, self._served)
        self._listeners: list[Listener] = []
        self._versions: dict[str, Version] = {}  # the current one of each path that was looked up
        self._reloading = threading.Lock()
        self._changing = threading.Lock()  # from reading `contents` to replacing it
        self._lock = threading.RLock()  # keeps `contents` and `_versions` in step; never for I/O
        dataset.store.keep_open()

    def close(self) -> None:
        self._opener.close()

    def add_listener(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def lookup(self, path: str) -> Version:
        return self._versions.get(path) or self.current(path)[0]

    def is_current(self, version: Version) -> bool:
        return self._versions.get(version.path) is version

    def check_listing(self, folder: str, caller: Caller | None) -> None:
        """Raise unless the caller could list the folder in the source."""

        def attempt() -> None:
            with acting_as(caller):
                os.close(os.open(self.tree.locate(folder), os.O_RDONLY | os.O_DIRECTORY))

        if caller:
            errands.call(partial(self.outages.persist, join(folder, "."), attempt))

    def open(self, path: str, caller: Caller | None = None) -> File:
        """The file's `version` is newer than `lookup` gave, if the source has changed."""
        try:
            return errands.call(partial(self._open, path, caller), discard=File.close)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in ANSWERS:
                raise
            raise self.failures.report("open", path, error) from error

    def _open(self, path: str, caller: Caller | None) -> File:
        version, item = self.current(path)
        if item.row is None:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._served.note(item.row)
        with ExitStack() as opened:
            open_source = partial(self._open_source, path, caller, opened)
            request = Request(version, file := open_source(), open_source, caller is not None)
            if file is None or version.describes(file.stat):
                try:
                    return self._opener.open(version, item, file)
                except Spoilt as error:
                    request = request._replace(spoilt=str(error))
                except IndexDamaged:  # its map blocks are lost, and it has rotted since
                    if file is None:
                        raise
            return self._renewal.open(request)

    def reload(self) -> Report:
        """Take in added, changed and removed files, unless too much would then be lost."""
        with self._reloading:
            marks = self.suspects.copy()
            catalog, _, report = found = self.dataset.reload()
            report.enforce()
            self.dataset.store.keep_open()
            with self._changing:
                for path in (row.path for row in catalog.lossy()):
                    if old := self.contents.catalog.rows.get(path):
                        self.stats.dropped(path, newly_lost(old, catalog.rows[path]))
                self._take(self._contents_of(found, self.contents.sidecars), marks)
            return report

    # For open files

    def donor_catalog(self) -> Catalog:
        return self._catalog()

    def stand_ins_assigned(self, row: Row) -> None:
        self._mark_suspect(row.path)
        for listener in self._listeners:
            listener.bytes_changed(row.path)

    def forget(self, version: Version, start: int, stop: int) -> bool:
        return all(listener.forget(version, start, stop) for listener in self._listeners)

    def _catalog(self) -> Catalog:
        return self.contents.catalog

    def _mark_suspect(self, path: str) -> None:
        row = self.contents.catalog.rows.get(path)
        if row and row.is_shard and self.options.is_exact(path):
            self.stats.exact_failures.add(path)
        if row and row.is_shard and self.dataset.mark_suspect(row):
            self.suspects[path] = object()

    # Changing what is served

    def current(self, path: str) -> tuple[Version, Item]:
        with self._lock:
            item = self.contents.item(path)
            if path not in self._versions:
                self._versions[path] = Version(item)
            return self._versions[path], item

    def replace(
        self, row: Row, found: Stat, marks: dict[str, object], enforce: bool = False
    ) -> tuple[Version, Item]:
        """Serve another version of one file. With `enforce`, too much loss raises LossError."""
        with self._changing:
            contents = self.contents
            catalog = contents.catalog.replacing(row, found)
            served = contents.catalog.rows.get(row.path)
            if served and served.is_shard and served.same_content(row._replace(mtime=served.mtime)):
                contents = contents.with_catalog(catalog)  # it was only touched
            else:
                snapshot = self.dataset.snapshot(catalog)
                if enforce:
                    snapshot.report.enforce()
                contents = self._contents_of(snapshot, contents.sidecars)
            self._take(contents, marks, row.path)
            return self.current(row.path)

    def _contents_of(self, found: Snapshot, earlier: dict[str, Sidecar]) -> Contents:
        sidecars = plan_sidecars(
            found.catalog, found.corrections, self.options, self.dataset.map_block, earlier
        )
        return Contents(found.roles, sidecars, self.options)

    def _take(self, new: Contents, marks: dict[str, object], changed: str | None = None) -> None:
        """Serve new contents, in which all may differ, or only one `changed` file and sidecars.

        A version that they leave as it was stays, and so the kernel keeps its cached pages. `marks`
        are the suspects from before the scan. One that was marked again since is still suspect.
        """
        old = self.contents
        sidecars = {*old.sidecars, *new.sidecars} if old.sidecars is not new.sidecars else ()

        def outdated_among(paths: Iterable[str]) -> list[str]:
            versions = filter(None, map(self._versions.get, paths))
            return [each.path for each in versions if _is_outdated(each, old, new)]

        # The slow part holds up no `open`. Meanwhile versions can only be added, at the end.
        known = [] if changed else [*self._versions]
        outdated = outdated_among(known)
        with self._lock:
            rest = {changed, *sidecars} if changed else islice(self._versions, len(known), None)
            outdated += outdated_among(rest)
            for path in outdated:
                del self._versions[path]
            self.contents = new
            for path, mark in marks.items():
                if self.suspects.get(path) is mark:
                    del self.suspects[path]
            for listener in self._listeners:
                listener.versions_replaced(outdated)
        self._opener.versions_replaced(outdated, new.catalog)

    def _open_source(
        self, path: str, caller: Caller | None, opened: ExitStack
    ) -> SourceFile | None:
        """None if it can't be opened. Our own open must still succeed, or readers spin on it."""

        def attempt() -> SourceFile:
            with acting_as(caller):
                return opened.enter_context(SourceFile(self.tree.locate(path)))

        try:
            # Replicas come before waiting, and it is the reads that try them.
            if self.options.replicas and not caller:
                return retry(attempt, is_final=lambda error: error.errno in GONE | REFUSED)
            return self.outages.persist(path, attempt)
        except OSError as error:
            if caller or error.errno in REFUSED:
                raise
            log.error("%s: can't open the source: %s", quote(path), cause_of(error))
            return None

    def _replica(self, folder: str) -> str:
        try:
            return self.tree.resolve(os.path.abspath(folder))
        except OSError as error:
            advice = "Give --replica a folder with the same tree as the source."
            raise UsageError(folder, f"can't use the replica: {cause_of(error)}", advice) from None


def _is_outdated(version: Version, old: Contents, new: Contents) -> bool:
    if (damage := version.damage) and (damage.rewritten or damage.stand_ins):
        return True
    try:
        return not old.item(version.path).is_same_as(new.item(version.path))
    except FileNotFoundError:
        return True
