"""The findings that mean data is not there: the report's losses, and what a copy lacks."""

from collections.abc import Iterator

from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.file_report import FileReport
from tfrecordfs.index.judge.limits import how_many
from tfrecordfs.index.records.segments import CONTENT_REASONS
from tfrecordfs.index.report import Report
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Row

from .failed_copies import failed_downloads, failed_shards
from .findings import RESTORE, Code, Finding, sentence

_IF_MEANT = "If it is meant to be missing, name it with --exclude."


def of_report(report: Report, catalog: Catalog, allow_empty: bool) -> Iterator[Finding]:
    for file in report.problems:
        if (
            file.size
            or file.absent_bytes
            or file.kind == "unreadable"
            or report.written_records(file.path)
        ):
            yield from _of_file(file)
    yield from failed_downloads(catalog)
    yield from failed_shards(report, catalog, allow_empty)
    for path in report.missing:
        if path not in catalog.rows:  # else it is a failed copy
            yield Finding(Code.MISSING_SHARD, path, "It is missing.", f"{RESTORE} {_IF_MEANT}")
    if more := report.totals.missing_shards - len(report.missing):
        problem = f"It lacks {count(more, 'more shard')}, beyond those that are listed."
        yield Finding(Code.MISSING_SHARD, ".", problem, "Fetch the dataset again.")
    for folder, records in report.short_datasets.items():
        problem = f"This saved dataset lacks {count(records, 'record')} that its metadata counts."
        yield Finding(Code.MISSING_RECORDS, folder, problem, "Copy all of it again.")
    if not (report.totals.records or report.totals.lost_bytes or allow_empty):
        problem, fix = "There are no TFRecord records here.", "Check the path and --exclude."
        if largest := max(report.strays, key=lambda each: each.size, default=None):
            problem += f" The largest file, {quote(largest.path)}, is {largest.diagnosis}."
        yield Finding(Code.NO_RECORDS, ".", problem, fix)


def _of_file(file: FileReport) -> Iterator[Finding]:
    failed = [skip for skip in file.skipped if skip.reason in CONTENT_REASONS]
    lost = how_many(file.lost_records - len(failed), not file.uncounted_loss)
    lost = "no record" if lost == "0 records" else lost
    what = sentence(file.diagnosis) if file.diagnosis else ""
    if file.kind == "unreadable":
        fix = "Check its permissions and its storage, or name it with --exclude."
        yield Finding(Code.UNREADABLE, file.path, f"It is {file.diagnosis}.", fix)
    elif file.kind != "shard":
        problem = f"It has no valid record: {file.diagnosis}."
        yield Finding(Code.DAMAGED, file.path, problem, sentence(file.advice))
    elif ranges := [skip for skip in file.skipped if skip.reason not in CONTENT_REASONS]:
        where = f"{'decompressed ' * ranges[0].decompressed}byte {ranges[0].offset}"
        problem = (
            f"It is damaged in {count(len(ranges), 'place')} from {where}, and has lost {lost}."
        )
        problem += " Its end is cut off, so more may be missing." * file.cut_short
        fix = sentence(file.advice) if file.content else RESTORE
        yield Finding(Code.DAMAGED, file.path, f"{problem} {what}".rstrip(), fix)
    elif file.damaged:
        fix = RESTORE + (" If that was meant, pass --accept-changes." * ("shrank" in what))
        yield Finding(Code.MISSING_RECORDS, file.path, f"It lacks {lost}. {what}".rstrip(), fix)
    if failed:
        problem = f"The content checks drop {count(len(failed), 'record')} of it, "
        problem += f"starting with record {failed[0].record} ({failed[0].detail})."
        fix = "Write it again without them, or train through `tfrecordfs run` with these checks."
        yield Finding(Code.BAD_CONTENT, file.path, problem, fix)


def of_count(found: int, expected: int | None) -> Iterator[Finding]:
    if expected not in (None, found):
        problem = f"It has {count(found, 'valid record')}, and --expect-records is {expected:,}."
        fix = "Compare its shards with those of a good copy. `tfrecordfs report` counts each set."
        yield Finding(Code.WRONG_COUNT, ".", problem, fix)


def against(published: dict[str, Row], catalog: Catalog, tree: Tree) -> Iterator[Finding]:
    """`published` has the rows of the index, by path."""
    ours = {row.path: row for row in catalog.unchecked.every()}
    for path in sorted(published.keys() | ours.keys()):
        mine, theirs = ours.get(path), published.get(path)
        if not (theirs and theirs.is_shard):
            if mine and mine.is_shard:
                fix = "Remove it, or publish the index again if it belongs here."
                yield Finding(Code.NOT_IN_INDEX, path, "The index has no such shard.", fix)
        elif mine and (mine.size, mine.identity) != (theirs.size, theirs.identity):
            sizes = (f"{count(r.records, 'record')} in {amount(r.size)}" for r in (mine, theirs))
            problem = "It has other bytes than the index describes: {} here, and {} there."
            fix = "Copy it again from the dataset that the index was made of."
            yield Finding(Code.DIFFERS_FROM_INDEX, path, problem.format(*sizes), fix)
        elif not (mine or path in catalog.failures or tree.excludes(path) or tree.only):
            problem = "It is in the index, and is missing here."
            yield Finding(Code.MISSING_SHARD, path, problem, f"Copy it again. {_IF_MEANT}")
