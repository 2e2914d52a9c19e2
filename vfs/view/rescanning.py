"""Scans a file for an open, when it is not as its version describes it. Any thread may call."""

from collections.abc import Callable
from typing import NamedTuple

from tfrecordfs.index.admit import Rescan, Served
from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.dataset import Blocks, Dataset
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import SECTOR, SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.recovery.outages import Outages

_SCANS_TO_CATCH_UP = 4


class Request(NamedTuple):
    """An `open` that has got as far as the source file."""

    path: str
    file: SourceFile | None  # None if it is gone
    open_source: Callable[[], SourceFile | None]  # opens it again, with the same rights
    was_written: bool = False  # else its signature is unchanged, and it has failed a check


def rescan(dataset: Dataset, served: Served, outages: Outages, request: Request) -> Rescan:
    """Raises `Unservable` if the file has been written to, and can't be scanned."""
    old, blocks = served.promised(request.path), Blocks()
    may_trust = request.was_written and request.path not in served.holds

    def scan(file: SourceFile) -> Row | Failure:
        blocks.clear()
        row = dataset.scan_again(old, file.stat, served.checks, blocks, may_trust)
        if isinstance(row, Row) and old.is_shard and not row.is_shard:
            return row._replace(kind="unusable", lost=row.size)  # its reader is expecting records
        return row

    row, found, file = scan_steadily(scan, served, outages, request)
    return Rescan(row, blocks, found, file, request.was_written)


def scan_steadily(
    scan: Callable[[SourceFile], Row | Failure], served: Served, outages: Outages, request: Request
) -> tuple[Row, Stat, SourceFile | None]:
    """The file's row, what the view is to show for it, and the file that the row describes.

    The scan opens the file by name, and it may be replaced or written to at any moment. So it is
    opened once before the scan and once after, and the result counts if both are the same inode.
    The first stays open meanwhile, so its inode number can't have gone to another file.
    """
    path, file, open_source, was_written = request
    old, failure = served.promised(path), None
    for _ in range(_SCANS_TO_CATCH_UP):
        if not (before := file or open_source()):
            break
        row, file = scan(before), open_source()
        if isinstance(row, Failure):  # it counts only if no outage can have been the cause
            was_out = outages.outlast(path, 0, SECTOR)
            if failure and not was_out:
                break
            failure = None if was_out else row
        elif file and (found := _stat_for(row, old, before.stat, file.stat)):
            return row, found, file
    if was_written or (file and not failure):
        raise Unservable(failure.cause if failure else "it won't hold still")
    if not file and outages.outlast(path, 0, SECTOR):
        return scan_steadily(scan, served, outages, request._replace(file=None))
    # With a size of 0, the next open that finds a file here takes it for changed, and scans it.
    return old.with_nothing_left(), served.catalog.listing.files[path]._replace(size=0), file


def _stat_for(row: Row, old: Row, before: Stat, after: Stat) -> Stat | None:
    """The attributes of the file that a scan has read, or None if it is no longer at its path.

    A shard may have grown since, because the records that were found are still there.
    """
    scanned = before._replace(size=row.size, mtime=row.mtime)
    found = after._replace(size=row.size, mtime=row.mtime)
    may_have_grown = after.size >= row.size and (row.is_shard or old.is_shard)
    return (
        found if scanned.signature.matches((found if may_have_grown else after).signature) else None
    )
