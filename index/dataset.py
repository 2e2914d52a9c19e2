"""A source and its index together: brings the one up to date with the other.

Calls for different files may overlap.
"""

import errno
import os
import stat
import time
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from tfrecordfs.index.base.allocator import bulk
from tfrecordfs.index.base.errors import Error, IndexDamaged
from tfrecordfs.index.base.table import Table
from tfrecordfs.index.build.runners import Cluster, Local, Runner, allowed_cores
from tfrecordfs.index.build.schedule import Progress, Schedule, Work
from tfrecordfs.index.classify.names import download_copies
from tfrecordfs.index.content.checks import Checks, basis_of
from tfrecordfs.index.records.loops import NATIVE
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.listing import Listing, walk
from tfrecordfs.index.sources.tree import Cover, Tree
from tfrecordfs.index.storage.location import locate
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.index.storage.stores import Rows, Store

ABSENT = "it is in the index, but not in the source"

_WORTH_A_PROCESS = 500  # small files take as long to scan as a helper takes to start


class IndexOptions(NamedTuple):
    folder: str | None = None
    jobs: int | None = None
    rescan: bool = False
    time_budget: float | None = None
    exclude: tuple[str, ...] = ()
    checks: Checks = Checks()
    frozen: bool = False
    scheduler: str | None = None
    max_loss: float | None = None
    allow_empty: bool = False
    stored: bool = True  # else the index lives in memory


class Catalog(NamedTuple):
    """The source at one moment."""

    listing: Listing
    entries: Table[Entry]  # for every file and failure in the listing
    scanned: int  # how many files this run read
    unchecked: Table[Entry]  # the same before content checks

    def replacing(self, entry: Entry, found: Stat) -> "Catalog":
        """A copy with another version of one file."""
        files, entries = self.listing.files.without(), self.entries.without()
        files[entry.path], entries[entry.path] = found, entry
        return self._replace(listing=self.listing._replace(files=files), entries=entries)


class Dataset:
    def __init__(self, source: str, options: IndexOptions, cover: Cover | None = None) -> None:
        self.options = options
        self.tree = Tree(source, options.exclude, cover)
        self.suspects: set[str] = set()  # those that this process knows of, saved or not
        self._first_run = True
        self._sidecars: dict[str, tuple[tuple[int, int, int], bytes]] = {}
        try:
            location = None
            if options.stored:
                location = locate(self.tree.source, options.folder, options.frozen, self.tree.cover)
                self.tree.hidden.add(location.folder)
        except Error:
            self.tree.close()
            raise
        self.store = Store(location, options.checks.key)

    def close(self, wait: bool = True) -> None:
        self.store.close(wait)
        self.tree.close()

    def update(self, progress: Progress | None = None) -> Catalog:
        """Scan what is new, changed or suspect, and forget what is gone."""
        try:
            catalog = self._update(progress)
        except IndexDamaged:
            if self.options.frozen:
                raise
            catalog = self._update(progress)
        self._first_run = False
        return catalog

    def refresh(self, path: str, found: Stat) -> Entry:
        """Index one file again, whatever the index says of it."""
        work = [Work(Entry(path, found.size, found.mtime, "partial"))]
        entries = Table(Entry)
        entries.update(self._run("scanning", work, None))
        self.suspects.discard(path)
        return self._check(entries, {}, None)[path]

    def read_sidecar(self, path: str, listed: Stat, most: int) -> bytes:
        """The start of a file, read once for each version, and only if it is the one listed."""
        version, data = self._sidecars.get(path, (None, b""))
        if version != listed.version:
            with SourceFile(self.tree.locate(path)) as file:
                data = bytes(read(file, 0, min(file.size, most)))
                if file.stat.version != listed.version or file.changed():
                    raise OSError(errno.ESTALE, "it has changed since it was listed")
            self._sidecars[path] = listed.version, data
        return data

    def mark_suspect(self, path: str) -> None:
        if path not in self.suspects and not self.options.frozen:
            self.suspects.add(path)
            self.store.mark_suspect(path)

    def _update(self, progress: Progress | None) -> Catalog:
        started = time.monotonic()
        self.store.start_loading()
        with bulk():
            listing = walk(self.tree)
            rows = self.store.load()
            absent = rows.scanned.not_in(listing.files) - listing.failures.keys()
            entries = rows.scanned.without(absent)
            stale = self._compare(listing, rows, entries)
        if self.options.frozen:
            return self._frozen(listing, rows, entries, stale, absent)
        gone = [path for path in absent if self._gone(path, listing)]
        for path in gone:
            self.store.forget(path)
        work = [self._work_for(entries[path]) for path in stale]
        if self.options.rescan and self._first_run:
            known = entries.rows(entries.where("verified").difference(stale))
            known.sort(key=lambda entry: entry.verified)
            work += [Work(Entry(*entry[:3], "partial"), True, True) for entry in known]
        budget = self.options.time_budget
        deadline = None if budget is None else started + budget
        scanned = self._run("scanning", work, progress, deadline)
        self.suspects.difference_update(scanned)
        entries.update(scanned)
        checked = self._check(entries, rows.checked, progress)
        self.store.commit()
        if self._first_run and (
            rows.has_garbage or gone or any(p in rows.scanned for p in scanned)
        ):
            self.store.sweep()
        return Catalog(listing, checked, len(scanned), entries)

    def _compare(self, listing: Listing, rows: Rows, entries: Table[Entry]) -> list[str]:
        """Make stored entries fit the listing. Returns the files that have none that holds."""
        files, known = listing.files, rows.scanned
        changed, again = files.unlike(known, "size"), set[str]()
        if not self.options.frozen:
            changed |= files.unlike(known, "mtime")
            again = known.where("kind", lambda kind: kind == "partial") | known.where("retry")
            again = {path for path in again | rows.suspects | self.suspects if path in files}
        special = files.where("mode", lambda mode: not stat.S_ISREG(mode))
        copies = download_copies(files)  # their records must not be read twice
        for path in sorted(changed | copies):
            kind = ("other", "partial_download") if path in copies else ("unindexed",)
            entries[path] = Entry(path, *files[path][:2], *kind)
        for path in special:
            entries[path] = Entry(path, 0, 0, "other", "special")
        for path, cause in listing.failures.items():
            entries[path] = Entry(path, 0, 0, "unreadable", note=cause)
        return sorted((changed | again) - special - copies)

    def _gone(self, path: str, listing: Listing) -> bool:
        """Not merely out of sight: another mount may share this index, with other options."""
        if self.tree.excludes(path):
            return False
        while path := os.path.dirname(path):
            if path in listing.failures:
                return False
        return True

    def _work_for(self, entry: Entry) -> Work:
        if entry.kind == "partial":
            return Work(entry)
        return Work(Entry(*entry[:3], "partial"), fresh=entry.kind != "unindexed")

    def _frozen(
        self,
        listing: Listing,
        rows: Rows,
        entries: Table[Entry],
        stale: list[str],
        absent: set[str],
    ) -> Catalog:
        for path in stale:
            known, entry = rows.scanned.get(path), entries[path]
            note = f"the index has it at {known.size:,} bytes" if known else "not in the index"
            entries[path] = entry._replace(
                note=note, lost=entry.size if known and known.is_shard else 0
            )
        for known in rows.scanned.rows(absent):
            if known.is_shard and not self.tree.excludes(known.path):
                entries[known.path] = Entry(*known[:3], "unreadable", lost=known.size, note=ABSENT)
        return Catalog(listing, self._check(entries, rows.checked, None), 0, entries)

    def _check(
        self, entries: Table[Entry], stored: Mapping[str, Entry], progress: Progress | None
    ) -> Table[Entry]:
        """The entries as they are after content checks."""
        if not self.options.checks.example:
            return entries
        checked, work = entries.without(), []
        for entry in entries.rows(entries.where("kind", lambda kind: kind == "shard")):
            if (result := stored.get(entry.path)) and result.basis == basis_of(entry):
                checked[entry.path] = result
            else:
                work.append(Work(entry))
        if work and self.options.frozen:
            cause = "this index was not published with these content checks"
            raise Error(self.options.folder, cause, "Give `tfrecordfs publish` the same checks.")
        if work and not self.options.scheduler:
            _require_tensorflow()
        checked.update(results := self._run("checking", work, progress))
        # A check is the first to read a shard since its scan, and may be the first to meet rot.
        failed = [Work(Entry(*e[:3], "partial"), True) for e in results.values() if not e.is_shard]
        entries.update(again := self._run("scanning", failed, progress))
        work = [Work(entry) for entry in again.values() if entry.kind == "shard"]
        checked.update(again | self._run("checking", work, progress))
        return checked

    def _run(
        self,
        label: str,
        work: list[Work],
        progress: Progress | None,
        deadline: float | None = None,
    ) -> dict[str, Entry]:
        if not work:
            return {}
        with closing(self._runner(work)) as runner:
            schedule = Schedule(self.tree, self.store, runner, self.options.checks, progress)
            return schedule.run(label, work, deadline)

    def _runner(self, work: list[Work]) -> Runner:
        if self.options.scheduler and self._first_run:
            return Cluster(self.options.scheduler)
        jobs = self.options.jobs or allowed_cores()
        tensorflow = work[0].entry.kind == "shard"
        holds_gil = not NATIVE or sum(each.small for each in work) > _WORTH_A_PROCESS * jobs
        return Local(jobs, processes=tensorflow or (jobs > 1 and holds_gil))


def _require_tensorflow() -> None:
    from importlib.util import find_spec

    if find_spec("tensorflow") is None:
        advice = "Install the extra: pip install '.[tf]' in the tfrecordfs checkout."
        raise Error(None, "content checks need TensorFlow, which is not installed", advice)
