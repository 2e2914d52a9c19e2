"""Decides what a view serves. Only `admit` changes that, and a refusal changes nothing.

It is asked at a mount, at a reload, and by an open that finds a file changed, cut, ruined or gone.
Such an open scans the file again, and `admit_file` proposes one of these:

| the file                           | what is proposed                                          |
|------------------------------------|-----------------------------------------------------------|
| has lost records                   | what is left, as if that had been known from the start    |
| the same, but a sidecar counts on  | the old count and offsets, with stand-ins. If there are   |
| the records that would go or move  | too few of those, it is refused.                          |
| has gained records                 | all of them, but only the old ones if a sidecar counts on |
|                                    | those, or the index is frozen                             |
| has other records                  | the new ones, but see `_require_new_version`              |

A log, or a file that the job itself has written again, is always proposed as it is. Readers
matter in one way only: the stand-ins that they were given count toward the limit on those. Any
thread may call.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .base.errors import IndexDamaged, LossError
from .catalog import Catalog
from .dataset import Blocks, Dataset, Snapshot
from .judge.roles import Roles
from .judge.sidecars.corrections import Corrections
from .layout.holding import Change
from .layout.layout import may_have_stand_ins
from .records.window import Memory
from .sources.attributes import Stat
from .sources.file import SourceFile
from .storage.rows import CheckResult, Row

# Raises unless a shard may have so many stand-ins.
RequireRoom = Callable[[Row, int], None]


class Hold(NamedTuple):
    """Until the next reload, a file may be served only with the records of an earlier row."""

    row: Row
    blocks: Blocks  # keeps the map blocks of what is served, which the index may not have


class Served(NamedTuple):
    """The verdicts that were admitted."""

    catalog: Catalog
    roles: Roles
    corrections: Corrections
    # Those of the last mount or reload. A shard that changes is held to the schemas that they give.
    checks: Mapping[str, CheckResult]
    holds: Mapping[str, Hold]
    dropped: Mapping[str, int]  # by path: the records that were served before this, and are lost

    def promised(self, path: str) -> Row:
        """The row that a new scan of a file is compared with."""
        return hold.row if (hold := self.holds.get(path)) else self.catalog.rows[path]


class Rescan(NamedTuple):
    """What a new scan has found in one file."""

    row: Row
    blocks: Blocks
    stat: Stat  # what the view is to show for it
    file: SourceFile | None  # the file that the row describes, unless it is gone
    was_written: bool  # else it has the signature that it had


def admit(old: Served | None, new: Snapshot) -> Served:
    """Raises LossError if the new verdicts pass the limits that their report was made with."""
    new.report.enforce()
    dropped = _dropped(old.catalog, new) if old else {}
    return Served(new.catalog, new.roles, new.corrections, new.catalog.checks, {}, dropped)


def admit_file(dataset: Dataset, old: Served, found: Rescan, require_room: RequireRoom) -> Served:
    """`admit`, where only one file has been scanned again."""
    path, row, blocks = found.row.path, found.row, [*found.blocks]
    served = old.catalog.rows[path]
    catalog = old.catalog.replacing(row, found.stat)
    if served.is_shard and served.same_content(row._replace(mtime=served.mtime)):
        return old._replace(catalog=catalog, dropped={})  # it was only touched
    new = dataset.snapshot(catalog)
    if held := _held(dataset, old, new, found._replace(blocks=blocks), require_room):
        new = dataset.snapshot(old.catalog.replacing(held, found.stat))
    holds = {other: hold for other, hold in old.holds.items() if other != path}
    if held or dataset.is_frozen:
        holds[path] = Hold(old.promised(path), blocks)
    admitted = admit(old, new)
    return admitted._replace(
        checks=old.checks, holds=holds, dropped={} if held else admitted.dropped
    )


def _held(
    dataset: Dataset, old: Served, new: Snapshot, found: Rescan, require_room: RequireRoom
) -> Row | None:
    """A row that keeps a file's old records and offsets, or None if it may be served as it is."""
    promised, row = old.promised(found.row.path), new.catalog.rows[found.row.path]
    if row.path in new.roles.logs or dataset.is_rewritten_by_job(promised):
        return None
    try:
        change = Change(promised, row, dataset.map_block)
    except IndexDamaged:  # the old records are forgotten, so nothing can be held to them
        if dataset.is_frozen:
            raise
        return None
    is_counted_on = promised.is_shard and _would_mislead(old, new, promised, change)
    emit = dataset.keeper(found.blocks)
    if change.is_gain and (is_counted_on or dataset.is_frozen):
        return change.without_gains(emit)
    if not change.is_loss:
        _require_new_version(dataset, found, is_counted_on)
    elif is_counted_on:
        require_room(promised, promised.records - row.records)
        if may_have_stand_ins(row) and (
            held := change.with_stand_ins(found.file or Memory(b""), emit)
        ):
            return held
        raise _refusal(dataset, "a sidecar counts on its lost records, and no stand-in fits")
    return None


def _would_mislead(old: Served, new: Snapshot, promised: Row, change: Change) -> bool:
    """Whether a reader who has TFDS's counts, or the shard's offset index, would go wrong."""
    if old.corrections.tfds != new.corrections.tfds:
        return True
    indexes = (*old.corrections.indexes, *new.corrections.indexes)
    return not change.moves_no_record and any(each[1].path == promised.path for each in indexes)


def _require_new_version(dataset: Dataset, found: Rescan, is_counted_on: bool) -> None:
    """Records that were not indexed are served only where someone has plainly put them there."""
    if dataset.is_frozen:
        raise _refusal(dataset, "it differs from the frozen index")
    if found.row.skips and not found.was_written:
        raise _refusal(dataset, "it has records that were not indexed, which may be another file's")
    if is_counted_on and not found.row.is_whole:
        raise _refusal(dataset, "it is damaged, and has other records than a sidecar counts on")


def _refusal(dataset: Dataset, cause: str) -> LossError:
    return LossError(dataset.tree.source, cause, "Restore the file, or reload.")


def _dropped(before: Catalog, new: Snapshot) -> dict[str, int]:
    """A file that is whole has lost nothing, even if it has fewer records than it had."""
    dropped = {}
    for row in new.catalog.lossy():
        if (old := before.rows.get(row.path)) and (row.lost or row.known_size):
            counted = row.lost_records - old.lost_records if row.exact else 0
            dropped[row.path] = max(0, old.records - row.records, counted)
    for old in filter(None, map(before.rows.get, (*new.report.missing, *new.catalog.failures))):
        dropped[old.path] = old.records
    return {path: records for path, records in dropped.items() if path not in new.roles.logs}
