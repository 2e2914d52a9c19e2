"""The clean tree: lookup, list and open. The mount, `export`, `cat` and the API all read this.

These are all the things that can change which bytes an open returns:

1. **A reload** lists the source again, or under --frozen reads the published index again.
2. **The open itself** scans the file again, if it is gone, if its signature has changed, if a
   reader has found it rewritten, if it fails the check that `opener` makes, or if the index has
   lost its map blocks. If replicas can make up for what it has lost, it stays as it was.
3. **The first scan of a pending shard**, which its open waits for (`backlog`).
4. **A stand-in** is given to a record that a read, or the check at an open, finds lost
   (`recovery.stand_ins`). That moves no byte. The next scan of the shard stores it.

The first three only propose. `index.admit` decides, as it does at the mount, and `View._take` alone
puts its answer into effect. After a refusal the old version still opens, and its reads give EIO
where its bytes can't be had. A file that is open keeps its version in every case. Twins change
together, a corrected sidecar follows its shards, an open log goes on with what its writer adds
(`read.growing`), and `writes` lays a job's own files over all of this.

Two more things can delay an open or make it fail. It waits while the source is out. And for
another user, the source is opened with that user's rights. Those say nothing of a version that has
been replaced, so after a refusal such a user gets EIO.

Paths are relative, and the top folder is "". Looking at names and attributes touches neither the
source nor the index. Any thread may call. docs/architecture.md gives the order of the locks.
"""

import errno
import logging
import os
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from weakref import WeakValueDictionary

from tfrecordfs.index.admit import Readers, Rescan, Served, admit, admit_file, admit_reload
from tfrecordfs.index.base.errors import IndexDamaged, LossError, cause_of
from tfrecordfs.index.base.paths import join
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.kinds.kinds import Kind, Kinds
from tfrecordfs.index.judge.roles import ShardSet
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.layout.allowance import Allowance
from tfrecordfs.index.layout.holding import Change
from tfrecordfs.index.report import Report
from tfrecordfs.index.restore.replicas import real_replicas
from tfrecordfs.index.sources.file import SourceFile, retry
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.recovery.outages import GONE, REFUSED, Outages
from tfrecordfs.vfs.stats import Stats

from .access import Caller, acting_as
from .backlog import Backlog
from .contents import Contents, Item
from .failures import Failures
from .news import News
from .opener import File, Opener, Spoilt
from .options import ViewOptions
from .rescanning import Request, rescan
from .sidecars import Sidecar, plan_sidecars
from .version import Version

log = logging.getLogger(__name__)

# The errors that answer a request, and are no failure of ours. All others become EIO, because a
# reader may take them, as it does ERANGE, for the end of the file, or retry them for ever.
ANSWERS = {errno.ENOENT, errno.EACCES, errno.EISDIR, errno.EROFS, errno.ESTALE}
_MOST_RENEWALS = 3  # in one open
_MOST_TWINS = 8  # that one open checks


class View:
    def __init__(
        self, dataset: Dataset, snapshot: Snapshot, options: ViewOptions, prefetch: bool = True
    ) -> None:
        """Raises LossError if more is lost than the dataset's options allow."""
        self.dataset = dataset
        self.tree = dataset.tree
        self.options = options._replace(replicas=real_replicas(self.tree, options.replicas))
        self.stats = Stats()
        self.served = admit(snapshot)
        self.contents = self._contents_of(self.served, {})
        self.news = News(dataset, self.stats, lambda: self.served)
        self.failures = Failures(self.stats, self.news.of_failure)
        self.outages = Outages(dataset.tree, self._catalog, options.wait, self.stats)
        self.allowance = Allowance(options.max_stand_ins, self.records_in_set)
        self.backlog = Backlog(self)
        self._opener = Opener(self, prefetch)
        self._versions: dict[str, Version] = {}  # the current one of each path that was looked up
        self._opened: set[str] = set()  # the paths that a reader has had since the last reload
        self._reloading = threading.Lock()
        self._turns = WeakValueDictionary[str, threading.Lock]()  # by path: at scanning it again
        self._changing = threading.Lock()  # from reading `served` to replacing it
        self._lock = threading.RLock()  # keeps `contents` and `_versions` in step; never for I/O
        dataset.store.keep_open()
        self.news.start_afresh()
        self.news.of_restored(self.served.catalog.patched())

    def close(self) -> None:
        self._opener.close()

    def lookup(self, path: str) -> Version:
        return self._versions.get(path) or self._current(path)[0]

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

    def reload(self) -> Report:
        """Take in added, changed and removed files, unless too much would then be lost."""
        with self._reloading:
            marks = self.news.suspects.copy()
            found = self.dataset.reload()
            self.backlog.catch_up()  # what those shards have lost was never served
            with self.backlog.replaced(found.report), self._changing:
                served = admit_reload(self.served, found, self._is_open)
                self.dataset.store.keep_open()
                self._opened = set(filter(self._is_open, self._opened.copy()))
                self._take(served, marks)
                self.news.start_afresh()
            return found.report

    def prepare(self) -> None:
        """For a thread of its own: do what the job's opens would otherwise wait for."""
        self._opener.layouts.make_ahead(self.contents.catalog.rows.values())
        self.backlog.go_through()

    def identity(self) -> dict[str, object]:
        """What tells this view from any other. That is not known while a shard is pending."""
        sizes, contents = [*self.backlog.pending.values()], self.contents
        return {
            "fingerprint": None if sizes else contents.fingerprint,
            "layout": None if sizes else contents.layout.hex(),
            "unscanned_shards": len(sizes),
            "unscanned_bytes": sum(sizes),
        }

    def change(self, propose: Callable[[Served], Served], paths: Collection[str]) -> None:
        """Serve what `propose` has had admitted for some files."""
        with self._changing:
            self._take(propose(self.served), {}, paths)

    # For open files

    @property
    def kinds(self) -> Kinds:
        return self.served.kinds

    def may_drop(self, path: str) -> bool:
        """Whether an open that finds the shard damaged could serve what is left of it."""
        position = self.kinds.position_of(path)
        is_late = position is not None and not self._opened.isdisjoint(position.paths)
        is_exact = self.kinds.of(path).kind == Kind.EXACT
        return not (self.options.on_damage == "fail" or is_exact or is_late)

    def records_in_set(self, name: str) -> int:
        """By the rows as they are now, since not every scan of a pending shard is judged."""
        rows, found = self.served.scanned.rows, ShardSet()
        for each in (each for each in self.served.roles.sets if each.name == name):
            for row in filter(None, map(rows.get, each.paths)):
                found.add(row)
        return found.likely_records

    # Opening

    def _open(self, path: str, caller: Caller | None) -> File:
        """Twins can change only until one is handed out, so all of them are checked before."""
        with ExitStack() as opened:
            self.backlog.scan(path, lambda each: self._open_source(each, caller, opened))
        if self.backlog.refuses(path):
            return self._opener.refuse(self.lookup(path))
        position = self.kinds.position_of(path)
        for twin in position.paths[:_MOST_TWINS] if position and self.may_drop(path) else ():
            with suppress(OSError):
                if twin != path:
                    self._open_current(twin, caller).close()
        while not self._hands_out((file := self._open_current(path, caller)).version):
            file.close()
        self.backlog.handed_out(path)
        return file

    def _open_current(self, path: str, caller: Caller | None) -> File:
        version, item = self._current(path)
        if item.row is None:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        with ExitStack() as opened:
            open_source = partial(self._open_source, path, caller, opened)
            file = open_source()
            was_written = bool(file and not version.describes(file.stat))
            try:
                for _ in range(_MOST_RENEWALS):
                    if not was_written and (found := self._checked(version, item, file)):
                        return found
                    request = Request(path, file, open_source, was_written)
                    version, item, file = self._renew(version, request)
                    was_written = False
            except (LossError, Unservable) as error:
                cause = error.cause if isinstance(error, LossError) else cause_of(error)
                what = "has changed" if was_written else "is damaged"
                log.error("%s %s, and can't be served as it is now: %s.", quote(path), what, cause)
            if was_written and caller:
                raise OSError(errno.EIO, "the file has changed")
            return self._opener.open(version, item, None if was_written else file, check=False)

    def _hands_out(self, version: Version) -> bool:
        """Notes that a reader gets a version. False if its twins have been changed meanwhile."""
        if not self.kinds.position_of(version.path):
            self._opened.add(version.path)
            return True
        with self._changing:
            if is_current := self.is_current(version):
                self._opened.add(version.path)
            return is_current

    def _is_open(self, path: str) -> bool:
        return bool((v := self._versions.get(path)) and (damage := v.damage) and damage.readers)

    def _checked(self, version: Version, item: Item, file: SourceFile | None) -> File | None:
        try:
            return self._opener.open(version, item, file)
        except Spoilt as error:
            log.warning("%s is damaged (%s), so it is scanned again.", quote(item.path), error)
        except IndexDamaged:  # its map blocks are lost, and it has rotted since
            if file is None:
                raise
        return None

    def _renew(self, stale: Version, request: Request) -> tuple[Version, Item, SourceFile | None]:
        """Scan a file again. Returns what to open now, or raises why that is refused."""
        path, file = request.path, request.file
        with self._lock:
            turn = self._turns.setdefault(path, threading.Lock())
        with turn:
            version, item = self._current(path)
            if version is not stale and (not file or version.describes(file.stat)):
                return version, item, file  # another thread was quicker
            marks = {path: self.news.suspects[path]} if path in self.news.suspects else {}
            found = rescan(self.dataset, self.served, self.outages, request)
            if not (request.was_written and self._is_healed_by_replicas(version, item, found)):
                with self._changing:
                    self._current(path)  # a reload may have removed it
                    readers = Readers(self._opened.__contains__, self.allowance.has_room)
                    served = admit_file(self.dataset, self.served, found, readers)
                    self._take(served, marks, [path])
                    version, new = self._current(path)
                assert item.row and new.row
                if stand_ins := self.news.of_rescan(item.row, new.row):
                    self.allowance.note(new.row, stand_ins)
                item = new
            return version, item, found.file

    def _is_healed_by_replicas(self, version: Version, item: Item, found: Rescan) -> bool:
        """A shard that was cut or zeroed in place keeps its version, if that can still be read."""
        old, file = item.row, found.file
        if not (self.options.replicas and old and file and file.stat.inode == version.stat.inode):
            return False
        with suppress(OSError, Spoilt, IndexDamaged):
            if (
                found.row.records < old.records
                and Change(old, found.row, self.dataset.map_block).is_loss
            ):
                self._opener.open(version, item, file, check=True).close()
                version.accepted = file.stat.signature
                return True
        return False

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

    # What is served

    def _catalog(self) -> Catalog:
        return self.contents.catalog

    def _current(self, path: str) -> tuple[Version, Item]:
        with self._lock:
            item = self.contents.item(path)
            if path not in self._versions:
                self._versions[path] = Version(item)
            return self._versions[path], item

    def _contents_of(self, served: Served, earlier: dict[str, Sidecar]) -> Contents:
        sidecars = plan_sidecars(
            served.catalog, served.corrections, self.options, self.dataset.map_block, earlier
        )
        return Contents(served.roles, served.catalog, sidecars, self.options)

    def _take(
        self, served: Served, marks: dict[str, object], changed: Collection[str] | None = None
    ) -> None:
        """Serve what was admitted, in which all may differ, or some `changed` files, their twins
        and sidecars.

        A version that it leaves as it was stays, and so the kernel keeps its cached pages. `marks`
        are the suspects from before the scan. One that was marked again since is still suspect.
        """
        old, before = self.contents, self.served
        if served.roles is self.served.roles:
            new, others = old.with_catalog(served.catalog), set[str]()
        else:
            new = self._contents_of(served, old.sidecars)
            altered = {*before.altered, *served.altered}
            others = {*old.sidecars, *new.sidecars}
            others.update(p for p in altered if old.catalog.rows.get(p) != new.catalog.rows.get(p))

        def outdated_among(paths: Iterable[str]) -> list[str]:
            versions = filter(None, map(self._versions.get, paths))
            return [each.path for each in versions if _is_outdated(each, old, new)]

        # The slow part holds up no `open`. Meanwhile versions can only be added, at the end.
        known = [*self._versions] if changed is None else []
        outdated = outdated_among(known)
        with self._lock:
            added = islice(self._versions, len(known), None)
            outdated += outdated_among(added if changed is None else {*changed, *others})
            for path in outdated:
                del self._versions[path]
            self.allowance.forget(outdated)
            self._opener.layouts.forget(outdated)
            self.served, self.contents = served, new
            for path, mark in marks.items():
                if self.news.suspects.get(path) is mark:
                    del self.news.suspects[path]
            for listener in self.news.listeners:
                listener.versions_replaced(outdated)
        rows = new.catalog.rows
        self.news.of_restored(filter(None, map(rows.get, rows if changed is None else changed)))
        if served.roles is not before.roles:
            self.stats.dropped(served.dropped_since(before))


def _is_outdated(version: Version, old: Contents, new: Contents) -> bool:
    if (damage := version.damage) and (damage.rewritten or damage.layout.count_new_stand_ins()):
        return True
    try:
        return not old.item(version.path).is_same_as(new.item(version.path))
    except FileNotFoundError:
        return True
