"""A source and its index together: brings the one up to date with the other.

This is the door to the package for `vfs` and `tools`. Calls for different files may overlap.
"""

import errno
import os
import stat
import time
from contextlib import closing
from typing import NamedTuple

from .checks import Checks, basis_of
from .entry import Entry
from .errors import Error, IndexDamaged
from .heap import bulk
from .kernel import NATIVE
from .location import locate
from .names import is_partial_download
from .runners import Cluster, Local, Runner, allowed_cores
from .schedule import Progress, Schedule, Work
from .source import SourceFile, Stat
from .store import Rows, Store
from .tree import Cover, Listing, Tree
from .window import read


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
    entries: dict[str, Entry]  # for every file and failure in the listing
    scanned: int  # how many files this run read
    unchecked: dict[str, Entry]  # the same before content checks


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
        entries = self._run("scanning", work, None)
        self.suspects.discard(path)
        return {**entries, **self._check(entries, {}, None)}[path]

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
            listing = self.tree.walk()
            rows = self.store.load()
            entries, stale = self._compare(listing, rows)
        if self.options.frozen:
            return self._frozen(listing, rows, entries, stale)
        gone = [path for path in rows.scanned.keys() - entries.keys() if self._gone(path, listing)]
        for path in gone:
            self.store.forget(path)
        work = [self._work_for(path, listing.files[path], rows) for path in stale]
        if self.options.rescan and self._first_run:
            known = (entries[path] for path in rows.scanned.keys() & entries.keys() - set(stale))
            oldest_first = sorted(known, key=lambda entry: (entry.verified, entry.path))
            work += [Work(Entry(*e[:3], "partial"), True, True) for e in oldest_first if e.verified]
        budget = self.options.time_budget
        deadline = None if budget is None else started + budget
        scanned = self._run("scanning", work, progress, deadline)
        self.suspects.difference_update(scanned)
        entries.update(scanned)
        checked = self._check(entries, rows.checked, progress)
        self.store.commit()
        if self._first_run and (rows.has_garbage or gone or scanned.keys() & rows.scanned.keys()):
            self.store.sweep()
        return Catalog(
            listing, {**entries, **checked} if checked else entries, len(scanned), entries
        )

    def _compare(self, listing: Listing, rows: Rows) -> tuple[dict[str, Entry], list[str]]:
        """An entry for every path, and the files for which the index has none that still holds."""
        entries, stale = {}, []
        frozen = self.options.frozen
        suspects = rows.suspects | self.suspects
        for path, (size, mtime, _, mode, _, _, _, _) in listing.files.items():
            known = rows.scanned.get(path)
            if not stat.S_ISREG(mode):
                entries[path] = Entry(path, 0, 0, "other", "special")
            elif is_partial_download(path) and path.rpartition(".")[0] in listing.files:
                # Its records are in the finished file too, and must not be read twice.
                entries[path] = Entry(path, size, mtime, "other", "partial_download")
            elif known and known.size == size and (frozen or known.mtime == mtime):
                entries[path] = known
                if not frozen and (known.kind == "partial" or known.retry or path in suspects):
                    stale.append(path)
            else:
                entries[path] = Entry(path, size, mtime, "unindexed")
                stale.append(path)
        for path, cause in listing.failures.items():
            entries[path] = Entry(path, 0, 0, "unreadable", note=cause)
        return entries, stale

    def _gone(self, path: str, listing: Listing) -> bool:
        """Not merely out of sight: another mount may share this index, with other options."""
        if self.tree.excludes(path):
            return False
        while path := os.path.dirname(path):
            if path in listing.failures:
                return False
        return True

    def _work_for(self, path: str, found: Stat, rows: Rows) -> Work:
        known = rows.scanned.get(path)
        same = known is not None and (known.size, known.mtime) == (found.size, found.mtime)
        if known and same and known.kind == "partial":
            return Work(known)
        return Work(Entry(path, found.size, found.mtime, "partial"), fresh=same)

    def _frozen(
        self, listing: Listing, rows: Rows, entries: dict[str, Entry], stale: list[str]
    ) -> Catalog:
        for path in stale:
            known, entry = rows.scanned.get(path), entries[path]
            note = f"the index has it at {known.size:,} bytes" if known else "not in the index"
            entries[path] = entry._replace(
                note=note, lost=entry.size if known and known.is_shard else 0
            )
        for path in rows.scanned.keys() - entries.keys():
            if (known := rows.scanned[path]).is_shard and not self.tree.excludes(path):
                note = "it is in the index, but not in the source"
                entries[path] = Entry(*known[:3], "unreadable", lost=known.size, note=note)
        if not self.options.checks.example:
            return Catalog(listing, entries, 0, entries)
        checked = self._reusable(entries, rows.checked)
        if any(e.kind == "shard" and e.path not in checked for e in entries.values()):
            cause = "this index was not published with these content checks"
            raise Error(self.options.folder, cause, "Give `tfrecordfs publish` the same checks.")
        return Catalog(listing, {**entries, **checked}, 0, entries)

    def _reusable(self, entries: dict[str, Entry], stored: dict[str, Entry]) -> dict[str, Entry]:
        return {
            path: result
            for path, result in stored.items()
            if path in entries and result.basis == basis_of(entries[path])
        }

    def _check(
        self, entries: dict[str, Entry], stored: dict[str, Entry], progress: Progress | None
    ) -> dict[str, Entry]:
        if not self.options.checks.example:
            return {}
        results = self._reusable(entries, stored)
        work = [Work(e) for e in entries.values() if e.kind == "shard" and e.path not in results]
        if work and not self.options.scheduler:
            _require_tensorflow()
        results.update(self._run("checking", work, progress))
        # A check is the first to read a shard since its scan, and may be the first to meet rot.
        failed = [Work(Entry(*e[:3], "partial"), True) for e in results.values() if not e.is_shard]
        entries.update(again := self._run("scanning", failed, progress))
        work = [Work(entry) for entry in again.values() if entry.kind == "shard"]
        return {**results, **again, **self._run("checking", work, progress)}

    def _run(
        self,
        label: str,
        work: list[Work],
        progress: Progress | None,
        deadline: float | None = None,
    ) -> dict[str, Entry]:
        if not work:
            return {}
        with closing(self._runner(label == "checking")) as runner:
            schedule = Schedule(self.tree, self.store, runner, self.options.checks, progress)
            return schedule.run(label, work, deadline)

    def _runner(self, tensorflow: bool) -> Runner:
        if self.options.scheduler and self._first_run:
            return Cluster(self.options.scheduler)
        jobs = self.options.jobs or allowed_cores()
        return Local(jobs, processes=tensorflow or (jobs > 1 and not NATIVE))


def _require_tensorflow() -> None:
    from importlib.util import find_spec

    if find_spec("tensorflow") is None:
        advice = "Install the extra: pip install '.[tf]' in the tfrecordfs checkout."
        raise Error(None, "content checks need TensorFlow, which is not installed", advice)
