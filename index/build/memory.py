"""Carries what the index knew of a shard over to its new row, if it has since been cut or damaged.

A cut at a record boundary leaves an intact file, so the old row is the only evidence of the loss.
It stays on the row until the shard is whole again, holds other records, or the change is accepted.
So does the identity of the whole shard, by which `repair` knows the true copy.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.index.storage.stores import Store

from .jobs import ScanJob

_COMPARED = 4  # records at the start of the two files


class Known(NamedTuple):
    known_records: int = 0
    known_size: int = 0


def known_before(job: ScanJob) -> Known:
    """What the file had when it was larger, if it ever was."""
    found, before = Known(), job.before
    if (earlier := job.resume or before) and earlier.known_size:
        found = Known(earlier.known_records, earlier.known_size)
    elif before and before.records:
        found = Known(before.written_records, before.size - before.repeated)
    return found if job.size < found.known_size and not job.accept else Known()


def with_memory(row: Row, job: ScanJob, store: Store) -> Row:
    row, before = _with_former_size(row, job, store), job.before
    if not before or job.accept or (row.records and not (row.lost or row.known_size)):
        return row
    # With another mtime it may have been written anew, unless it is known to have been cut.
    is_the_same_file = row.known_size or (row.size, row.mtime) == (before.size, before.mtime)
    return row._replace(was=before.whole_identity) if is_the_same_file else row


def _with_former_size(row: Row, job: ScanJob, store: Store) -> Row:
    known, before = known_before(job), job.before
    if not (known.known_size or row.known_size):
        return row
    row = row._replace(**Known()._asdict())
    # Rewriting a shard without its damage makes it smaller, and loses nothing more.
    had = before.records if before and not before.known_size else known.known_records
    # Nor can the sizes of two encodings be compared.
    if before and before.records and row.records and before.encoding != row.encoding:
        return row
    if row.size >= known.known_size or 0 < had <= row.records:
        return row
    if before and not _start_alike(before, row, store):
        return row
    return row._replace(**known._asdict())


def _start_alike(old: Row, new: Row, store: Store) -> bool:
    """Whether the files agree in the sizes and tags of their first records, or it can't be told."""

    def blocks(row: Row) -> Iterator[bytes]:
        return filter(None, map(store.map_block, block_names(row.map_blocks)))

    before, after = (map_blocks.first_records(blocks(row), _COMPARED) for row in (old, new))
    skips = (skip for data in islice(blocks(new), 1) for skip in map_blocks.skips(data))
    if not (before and after) or any(skip.offset == 0 for skip in skips):
        return True
    if old.skips or new.skips:  # some of them may be lost, and the later ones have then moved up
        return before[0] == after[0] or len({*before} & {*after}) > 1
    return all(a == b for a, b in zip(before, after, strict=False))
