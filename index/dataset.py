"""A source and its index together. Start here to learn how indexing works.

`update` lists the source, compares it with the index, and returns a `Snapshot`. A `LiveDataset`
scans whatever differs. A `FrozenDataset` has a published index, and leaves such files out.

Nothing here knows what a view serves: that is for `admit`. Any thread may call, but `update` and
`reload` must not overlap with each other.
"""

import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from weakref import WeakValueDictionary

from .base.errors import Error, IndexDamaged, LossError, UsageError
from .base.paths import Globs
from .base.text import quote
from .build.checking import Checking
from .build.comparison import Comparison, compare, examine_jobs, scan_jobs
from .build.jobs import Job, ScanJob
from .build.runners import runner_for
from .build.schedule import Progress, Result, Run, Schedule
from .catalog import Catalog, Failure, History
from .content.schema import learn
from .judging import Judging, Snapshot
from .layout.amending import HasRoom, MapBlocks
from .options import IndexOptions
from .records.patches import Patches
from .sources.attributes import Signature, Stat
from .sources.listing import Listing, list_source
from .sources.tree import Cover, Tree
from .storage import location
from .storage.map_blocks import BlockReader, MapBlock, pack_patches, patches_of
from .storage.publish import publish
from .storage.rows import (
    Amendment,
    CheckResult,
    Row,
    SuspectMark,
    Terms,
    Value,
    blocks_named_by,
    now,
)
from .storage.stores import MemoryStore, PublishedStore, Store, WorkingStore
from .storage.turns import Turn

log = logging.getLogger(__name__)

_REPUBLISH = "run `tfrecordfs publish --rescan`, and then reload"
_TOGETHER = 60_000  # milliseconds; a rescan that began so much earlier does for one that waited

# Map blocks that no store has. Each can be read for as long as such a list holds it.
Blocks = list[memoryview]


class Dataset:
    # Which fields of a `Signature` must agree for a row to describe a file.
    _COMPARED: tuple[str, ...]
    is_frozen: bool  # whether only the records that the index already has may be served
    to_get_new_version: str  # what the user can do about a shard that was rewritten under a mount

    def __init__(self, tree: Tree, store: Store, options: IndexOptions) -> None:
        self.tree = tree
        self.store = store
        self.options = options
        self.began = now()
        self._judging = Judging(
            tree, MapBlocks(self.map_block, self._hold_block, self._holds_blocks_of)
        )
        self._terms: Terms | None = None
        self._in_memory = WeakValueDictionary[str, memoryview]()  # map blocks, by name
        self._kept: dict[str, memoryview] = {}  # those that stay there for good
        self._patches: dict[tuple[str, int], MapBlock] = {}  # by a row's path and `verified`

    def update(
        self, progress: Progress | None = None, only: Collection[str] | None = None
    ) -> Snapshot:
        """A command's own run, over the whole source or `only` some of its files."""
        raise NotImplementedError

    def reload(self) -> Snapshot:
        """A later run, by a mount that is serving."""
        raise NotImplementedError

    def scan_again(
        self, old: Row, found: Stat, checks: Mapping[str, CheckResult], blocks: Blocks, trust: bool
    ) -> Row | Failure:
        """The row of a file that has turned out not to be as `old` describes it.

        `checks` give the schemas that it is held to. Map blocks that can't be stored are added to
        `blocks`. With `trust`, nothing but the file's signature has put it in doubt.
        """
        raise NotImplementedError

    def snapshot(
        self, scanned: Catalog, earlier: Iterable[Row] = (), has_room: HasRoom | None = None
    ) -> Snapshot:
        """Shards that were served as the `earlier` rows keep those offsets, if stand-ins can."""
        return self._judging.snapshot(scanned, self.options.under(self._terms), earlier, has_room)

    def as_indexed(self, paths: Collection[str]) -> dict[str, Row]:
        """The stored rows of some files, after their content checks. Nothing is scanned."""
        stored = self.store.load(lambda: None, set(paths))[0]._replace(amendments={})
        return {path: stored.as_served(path) for path in stored.rows}

    def remember(self, found: Snapshot) -> None:
        """Store what `snapshot` has had to read for, if the index can be written to."""

    def _hold_block(self, block: MapBlock) -> None:
        """No scan can bring back the map blocks of an amendment, so they stay in memory."""
        if block.name not in self._kept:
            self._kept[block.name] = self._in_memory.setdefault(block.name, memoryview(block.data))

    def _holds_blocks_of(self, amendment: Amendment) -> bool:
        for name in set(blocks_named_by(amendment._asdict())) - self._kept.keys():
            if not (data := self.store.map_block(name)):
                return False
            self._hold_block(MapBlock(name, data))
        return True

    def is_rewritten_by_job(self, old: Row) -> bool:
        """Whether a file is a job's own, and is newer than its row. Any change was then meant."""
        return self.options.made_at(old.path) > old.verified

    def note_patches(self, row: Row, patches: Patches) -> None:
        """Readers have needed these. The shard's next scan starts from them."""
        every = Patches([*patches_of(row, self.map_block), *patches])
        self._patches[row.path, row.verified] = pack_patches(every)

    def _with_patches(self, row: Row, store: Store) -> Row:
        if block := self._patches.get((row.path, row.verified)):
            store.put(block)
            return row._replace(patches=block.name)
        return row

    def mark_suspect(self, row: Row) -> bool:
        """Have the next run scan a shard, although it looks unchanged. Returns whether it will."""
        return False

    def signature(self, row: Row) -> Signature:
        return Signature(*(getattr(row, field) for field in self._COMPARED))

    def map_block(self, row: Row, name: str) -> bytes:
        """The `BlockReader` that everything else is given."""
        if held := self._in_memory.get(name):
            return held.tobytes()
        if data := self.store.map_block(name):
            return data
        cause = f"the index is damaged (it lacks the records of {quote(row.path)})"
        advice = "Run the command again, or with --frozen, run `tfrecordfs publish` again."
        raise IndexDamaged(self.store.folder, cause, advice)

    def reader_for(self, row: Row) -> BlockReader:
        """As `map_block`, for an open file. It holds on to those that are only in memory."""
        names = row.blocks if self._in_memory else ()
        held = {name: data for name in names if (data := self._in_memory.get(name))}
        return lambda _, name: held[name].tobytes() if name in held else self.map_block(row, name)

    def keeper(self, blocks: Blocks) -> Callable[[MapBlock], None]:
        """A function that adds a map block to `blocks`."""
        return lambda new: blocks.append(self._in_memory.setdefault(new.name, memoryview(new.data)))

    def keep_only(self, row: Row) -> None:
        """Hold one shard's map blocks in memory, so that reading it needs no helper process."""
        for name in row.blocks:
            self._hold_block(MapBlock(name, self.map_block(row, name)))
        self.store.close()

    def give_to(self, pid: int) -> None:
        """Both sides of a fork call this, with the process that is to use the index."""
        self.store.give_to(pid)

    def close(self) -> None:
        self.store.close()
        self.tree.close()

    def _compare(self, only: Collection[str] | None) -> Comparison:
        stored, listing = self.store.load(lambda: list_source(self.tree, only), only)
        self._judging.recall(stored)
        return compare(listing, stored, self._COMPARED)

    def _catalog(
        self,
        compared: Comparison,
        results: Mapping[str, Result],
        checks: Mapping[str, CheckResult] | None = None,
        scanned: int = 0,
        gone: Collection[str] = (),
    ) -> Catalog:
        """The stored rows that still hold, with `results` in place of the rest."""
        unlisted, stored = compared.listing.failures, compared.stored.rows
        failures = {path: Failure(path, 0, "unreadable", cause) for path, cause in unlisted.items()}
        failures |= {path: each for path, each in results.items() if isinstance(each, Failure)}
        new = {path: each for path, each in results.items() if isinstance(each, Row)}
        rows, lacking = {**stored, **compared.unscanned, **new}, {*compared.absent, *failures}
        rows = {path: row for path, row in rows.items() if path not in lacking}
        former = {path: stored[path] for path in lacking if path in stored}
        history = History(scanned, former, gone, compared.stored.amendments)
        return Catalog(compared.listing, rows, failures, history, checks)

    def _checking(self, compared: Comparison, results: Mapping[str, Result]) -> Checking:
        rows = self._catalog(compared, results).unchecked.values() if self.options.checks else ()
        return Checking(rows, compared.stored.checks)


class FrozenDataset(Dataset):
    _COMPARED = ("size",)  # copies of the data on other hosts have other mtimes
    to_get_new_version = _REPUBLISH
    is_frozen = True

    def update(
        self, progress: Progress | None = None, only: Collection[str] | None = None
    ) -> Snapshot:
        compared = self._compare(only)
        exclude = self.options.under(self._terms).exclude
        self._terms = compared.stored.terms
        if set(exclude) != set(wanted := self.options.under(self._terms).exclude):
            self.tree.excluded = Globs(wanted)
            compared = compare(list_source(self.tree, only), compared.stored, self._COMPARED)
        known, failures = compared.stored.rows, {}
        for path in compared.changed:
            row, size = known.get(path), compared.listing.files[path].size
            cause = f"the index has it at {row.size:,} bytes" if row else "not in the index"
            failures[path] = Failure(path, size, "unindexed", cause, bool(row and row.is_shard))
        for row in map(known.__getitem__, compared.absent):
            if row.is_shard and not self.tree.excludes(row.path):
                cause = "it is in the index, but not in the source"
                failures[row.path] = Failure(row.path, row.size, "absent", cause, True)
        if (checking := self._checking(compared, failures)).unchecked():
            cause = "this index was not published with these content checks"
            if function := self.options.checks.function:
                cause += f", or with this version of {quote(function.path)}"
            raise Error(self.options.folder, cause, "Give `tfrecordfs publish` the same checks.")
        return self.snapshot(self._catalog(compared, failures, checking.results))

    def reload(self) -> Snapshot:
        return self.update()

    def scan_again(
        self, old: Row, found: Stat, checks: Mapping[str, CheckResult], blocks: Blocks, trust: bool
    ) -> Row | Failure:
        if trust and self.signature(old).matches(found.signature):
            return old._replace(mtime=found.mtime)
        scratch = LiveDataset(self.tree, MemoryStore(), self.options)
        with suppress(Error):  # with these, the scan can undo rot
            for name in old.blocks:
                scratch.store.put(MapBlock(name, self.map_block(old, name)))
        row = scratch.scan_again(
            self._with_patches(old, scratch.store), found, checks, blocks, trust
        )
        for name in row.blocks if isinstance(row, Row) else ():
            self.keeper(blocks)(MapBlock(name, scratch.map_block(old, name)))
        return row


class LiveDataset(Dataset):
    _COMPARED = ("size", "mtime")
    is_frozen = False
    to_get_new_version = "open it again"

    def update(
        self, progress: Progress | None = None, only: Collection[str] | None = None
    ) -> Snapshot:
        budget = self.options.time_budget
        deadline = None if budget is None else time.monotonic() + budget
        options = self.options
        # A scan of a few files, or one against the clock, waits for no other.
        folder = self.store.folder if only is None and budget is None else None
        with closing(Turn(folder, options.rescan, options.checks.key, options.exclude)) as turn:

            def commit() -> None:
                self.store.commit()
                turn.show_life()

            run = Run(commit, progress, deadline, options.scheduler, turn)
            return self._update(run, only, options, sweep=only is None)

    def reload(self) -> Snapshot:
        # Open files may still need the map blocks of their old versions, so there is no sweep.
        options = self.options._replace(rescan=False, accept_changes=False)
        return self._update(Run(self._commit_or_warn), None, options, sweep=False)

    def scan_again(
        self, old: Row, found: Stat, checks: Mapping[str, CheckResult], blocks: Blocks, trust: bool
    ) -> Row | Failure:
        return self._index_again(self._with_patches(old, self.store), found.size, checks)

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
        results = self._run("scanning", jobs, run)
        scanned = len(results)
        results |= self._run("examining", examine_jobs(compared, results.keys()), run)
        checking = self._checking(compared, results)
        if options.rescan and options.checks.function:  # what it reads or imports may have changed
            checking.forget(results)
        checking.finish(partial(self._run, run=run))
        results |= checking.rescanned
        gone = [path for path in compared.absent if self._is_gone(path, listing)]
        catalog = self._catalog(compared, results, checking.results, scanned, gone)
        rotted = () if options.rescan else sorted(results.keys() - compared.changed)
        self.remember(snapshot := self.snapshot(catalog, map(stored.as_served, rotted)))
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
        with closing(runner_for(jobs, self.options.jobs, run.scheduler, checks)) as runner:
            schedule = Schedule(self.tree, self.store, runner, checks, self.map_block)
            return schedule.run(label, jobs, run)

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


def open_dataset(source: str, options: IndexOptions, cover: Cover | None = None) -> Dataset:
    """The source with the index that `options` name. Nothing is read yet."""
    tree = Tree(source, options.exclude, cover)
    try:
        if not options.frozen:
            folder = location.working_folder(tree.source, options.folder, tree.cover)
        elif options.folder is None:
            advice = "Pass the folder that `tfrecordfs publish` wrote to --index."
            raise UsageError(None, "--frozen needs a published index", advice)
        else:
            folder = os.path.realpath(options.folder)
    except Error:
        tree.close()
        raise
    tree.hidden.add(folder)
    if options.frozen:
        return FrozenDataset(tree, PublishedStore(folder, options.checks.key), options)
    return LiveDataset(tree, WorkingStore(folder, options.checks.key, tree.source), options)
