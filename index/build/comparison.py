"""How a listing differs from an index, and the jobs that follow from that."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from tfrecordfs.index.base.paths import is_inside
from tfrecordfs.index.judge.roles import leftovers_in, temporary_folders_in
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.index.sources.attributes import Signature
from tfrecordfs.index.sources.listing import Listing
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.schema import Stored

from .examine import needs_examining
from .jobs import ExamineJob, ScanJob


class Comparison(NamedTuple):
    listing: Listing
    stored: Stored
    unscanned: dict[str, Row]  # files that their name or type is enough to tell apart from shards
    changed: set[str]  # the other files that have no row, or one for another version
    absent: set[str]  # paths that have a row and are not in the listing


def compare(listing: Listing, stored: Stored, fields: Sequence[str]) -> Comparison:
    """`fields` are those of a `Signature` that must agree for a row to describe a file."""
    files, temporary = listing.files, temporary_folders_in(listing)
    contents = leftovers_in(listing) | dict.fromkeys(listing.special_files(), "special")
    unscanned = {
        path: Row(path=path, size=found.size, mtime=found.mtime, kind="other", content=content)
        for path, content in contents.items()
        if (found := files[path])
    }
    if unseen := [path for path in listing.failures if is_inside(path, temporary)]:
        failures = {path: why for path, why in listing.failures.items() if path not in unseen}
        listing = listing._replace(failures=failures)
    compared = attrgetter(*fields)
    changed = {
        path
        for path, found in files.items()
        if (row := stored.rows.get(path)) is None or compared(row) != compared(found)
    }
    absent = stored.rows.keys() - files.keys() - listing.failures.keys()
    return Comparison(listing, stored, unscanned, changed - unscanned.keys(), absent)


def scan_jobs(compared: Comparison, options: IndexOptions) -> list[ScanJob]:
    """New, changed and suspect files by path. A rescan adds the rest, oldest scan first."""
    files, stored, accept = compared.listing.files, compared.stored, options.accept_changes
    doubted = {p for p, row in stored.rows.items() if row.retry or (accept and row.known_size)}
    doubted |= stored.suspects.keys()
    needed = compared.changed | ({p for p in doubted if p in files} - compared.unscanned.keys())
    jobs = []
    for path in sorted(needed):
        found, resume = files[path], stored.checkpoints.get(path)
        if resume and not found.signature.matches(Signature(resume.size, resume.mtime)):
            resume = resume._replace(scanned=0)  # all that holds is what it knew of earlier sizes
        fresh = path not in compared.changed
        old = stored.rows.get(path)
        if old and (mark := stored.suspects.get(path)) and mark.patches:
            old = old._replace(patches=mark.patches)
        is_meant = accept or bool(old and options.made_at(path) > old.verified)
        job = ScanJob(path, found.size, old, resume, fresh, accept=is_meant)
        jobs.append(job._replace(is_asked_for=options.rescan))
    if options.rescan:
        rest = map(stored.rows.__getitem__, set(files) - needed - compared.unscanned.keys())
        for row in sorted(rest, key=lambda row: (row.verified, row.path)):
            jobs.append(
                ScanJob(row.path, row.size, row, fresh=True, optional=True, is_asked_for=True)
            )
    return jobs


def examine_jobs(compared: Comparison, scanned: Collection[str]) -> list[ExamineJob]:
    """For the rows that were stored before they were examined."""
    files, skipped = compared.listing.files, {*scanned, *compared.unscanned}
    due = (row for row in compared.stored.rows.values() if needs_examining(row))
    found = sorted(row for row in due if row.path in files and row.path not in skipped)
    return [ExamineJob(row.path, row.size, row) for row in found]
