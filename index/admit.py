"""Decides what a view serves. Only `admit` changes that, and a refusal changes nothing.

It is asked at a mount, at a reload, when a pending shard has been scanned, and by an open that
finds a file changed, cut, ruined or gone. Such an open scans the file again, and `admit_file`
proposes one of these:

| the file                 | what is proposed                                                   |
|--------------------------|--------------------------------------------------------------------|
| has lost records         | what its set's kind makes of that, as if it had been known from    |
|                          | the start. If a reader may hold its offsets, stand-ins keep those. |
| has gained records       | all of them, but only the old ones if the index is frozen, or if   |
|                          | the new ones would mislead a reader                                |
| has other records        | the new ones, but see `_require_new_version`                       |

Whatever would mislead a reader is refused; `_why_misleading` says what does. A log, or a file that
the job itself has written again, is proposed as it is. Any thread may call.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import eq
from typing import NamedTuple

from .base.errors import IndexDamaged, LossError
from .base.text import quote
from .catalog import Catalog
from .dataset import Blocks, Dataset
from .judge.kinds.kinds import Kind, Kinds
from .judge.roles import Roles
from .judge.sidecars.corrections import Corrections
from .judging import Snapshot
from .layout.amending import HasRoom
from .layout.holding import Change, without_gains
from .sources.attributes import Stat
from .sources.file import SourceFile
from .storage.rows import CheckResult, Row
from .storage.segment_map import SegmentMap


class Hold(NamedTuple):
    """Until the next reload, a file may be served only with the records of an earlier row."""

    row: Row
    blocks: Blocks  # keeps the map blocks of what is served, which the index may not have
    without_gains: Row | None = None  # what is served, if the file has more than that row


class Served(NamedTuple):
    """The verdicts that were admitted."""

    scanned: Catalog
    altered: Mapping[str, Row]  # the rows that are served in place of some of those
    catalog: Catalog  # the two together
    roles: Roles
    kinds: Kinds
    corrections: Corrections
    # Those of the last mount or reload. A shard that changes is held to the schemas that they give.
    checks: Mapping[str, CheckResult]
    holds: Mapping[str, Hold]

    @classmethod
    def of(
        cls, new: Snapshot, checks: Mapping[str, CheckResult], holds: Mapping[str, Hold]
    ) -> "Served":
        held = {path: hold.without_gains for path, hold in holds.items() if hold.without_gains}
        altered = {**new.amended, **held}
        verdicts = new.roles, new.report.kinds, new.corrections
        return cls(new.catalog, altered, new.catalog.serving(altered), *verdicts, checks, holds)

    def promised(self, path: str) -> Row:
        """The row that a new scan of a file is compared with."""
        return hold.row if (hold := self.holds.get(path)) else self.scanned.rows[path]

    def dropped_since(self, old: "Served") -> dict[str, int]:
        """By path: the records that `old` served, and that are lost.

        A file that is whole has lost nothing, even if it has fewer records than it had.
        """
        before, dropped = old.catalog.rows, {}
        for row in self.catalog.lossy():
            if row.path in before and before[row.path].pending:
                continue  # it was never served
            if (was := before.get(row.path)) and row.path in self.altered:
                dropped[row.path] = max(0, was.records - row.records)
            elif was and (row.lost or row.known_size):
                counted = row.lost_records - was.lost_records if row.exact else 0
                dropped[row.path] = max(0, was.records - row.records, counted)
        for was in filter(None, map(before.get, (*self.kinds.missing, *self.catalog.failures))):
            dropped[was.path] = was.records
        return {path: records for path, records in dropped.items() if path not in self.roles.logs}


class Rescan(NamedTuple):
    """What a new scan has found in one file."""

    row: Row
    blocks: Blocks
    stat: Stat  # what the view is to show for it
    file: SourceFile | None  # the file that the row describes, unless it is gone
    was_written: bool  # else it has the signature that it had


class Readers(NamedTuple):
    """All that matters of those who read a view."""

    has_seen: Callable[[str], bool]  # whether one may be counting on a shard's present records
    has_room: HasRoom


def admit(new: Snapshot) -> Served:
    """Raises LossError if the new verdicts pass the limits that their report was made with."""
    new.report.enforce()
    return Served.of(new, new.catalog.checks, {})


def admit_reload(old: Served, new: Snapshot, is_open: Callable[[str], bool]) -> Served:
    if cause := _would_part_twins(old, served := admit(new), is_open):
        raise LossError(new.report.source, cause, "Reload when no job is reading it.")
    return served


def admit_scans(
    dataset: Dataset, old: Served, found: Sequence[tuple[Row, Stat]], is_due: bool
) -> tuple[Served, Snapshot | None]:
    """For the first scans of pending shards. No reader has had them, so none can be misled.

    Whole shards change no verdict, so the source is judged again only for others, or if that
    `is_due`. The caller holds those verdicts to the limits.
    """

    def is_as_presumed(row: Row) -> bool:
        listed = old.kinds.split_of(row.path)
        is_counted = not listed or listed.length_of(row.path) == row.records
        return row.is_whole and is_counted and not row.patches

    scanned = old.scanned.replacing(*found)
    if not is_due and all(is_as_presumed(row) for row, _ in found):
        return old._replace(scanned=scanned, catalog=scanned.serving(old.altered)), None
    dataset.remember(new := dataset.snapshot(scanned))
    return Served.of(new, old.checks, old.holds), new


def admit_file(dataset: Dataset, old: Served, found: Rescan, readers: Readers) -> Served:
    """`admit`, for one file. The job has begun, so the default limit on loss no longer holds."""
    path, row = found.row.path, found.row
    before = old.scanned.rows[path]
    is_touched = before.is_shard and before.same_content(row._replace(mtime=before.mtime))
    if is_touched and path not in old.altered:
        scanned = old.scanned.replacing((row, found.stat))
        return old._replace(scanned=scanned, catalog=scanned.serving(old.altered))
    proposal = _Proposal(dataset, old, found, readers)
    new, served = proposal.choose()
    new.report.limits.enforce(new.report.verdicts)
    dataset.remember(new)
    return served


class _Proposal:
    def __init__(self, dataset: Dataset, old: Served, found: Rescan, readers: Readers) -> None:
        self._dataset, self._old, self._found, self._readers = dataset, old, found, readers
        self._path = found.row.path
        self._promised = old.promised(self._path)
        self._blocks = [*found.blocks]

    def choose(self) -> tuple[Snapshot, Served]:
        dataset, old, row = self._dataset, self._old, self._found.row
        if row.path in old.roles.logs or dataset.is_rewritten_by_job(self._promised):
            return self._as_it_is()
        change = None
        try:
            change = Change(self._promised, row, dataset.map_block)
        except IndexDamaged:  # the old records are forgotten, so nothing can be held to them
            if dataset.is_frozen:
                raise
        keeps_all = change is not None and change.keeps_all
        if keeps_all and dataset.is_frozen and row.records > self._promised.records:
            proposed = self._without_gains()
        else:
            if change and not (keeps_all or change.is_loss):
                self._require_new_version()
            proposed = self._as_it_is(keep_offsets=self._may_hold_offsets())
            if keeps_all and self._why_misleading(*proposed):
                proposed = self._without_gains()
        is_whole_anew = change and row.is_whole and not (keeps_all or change.is_loss)
        if cause := self._why_misleading(*proposed, is_meant=bool(is_whole_anew)):
            raise self._refusal(cause)
        return proposed

    def _may_hold_offsets(self) -> bool:
        """Whether a sidecar has them, or a checkpoint may. That does not outlast a write."""
        old, path = self._old, self._path
        was_read = self._readers.has_seen(path) or self._promised.verified < self._dataset.began
        is_described = old.kinds.split_of(path) or path in old.corrections.indexed
        return bool(is_described or (was_read and not self._found.was_written))

    def _as_it_is(self, keep_offsets: bool = False) -> tuple[Snapshot, Served]:
        earlier = [self._old.catalog.rows[self._path]] if keep_offsets else []
        catalog = self._old.scanned.replacing((self._found.row, self._found.stat))
        new = self._dataset.snapshot(catalog, earlier, self._readers.has_room)
        return self._with(
            new, Hold(self._promised, self._blocks) if self._dataset.is_frozen else None
        )

    def _without_gains(self) -> tuple[Snapshot, Served]:
        """The verdicts stay those of the promised row, and only its offsets in the file change."""
        dataset, (row, _, stat, _, _) = self._dataset, self._found
        new = dataset.snapshot(self._old.scanned.replacing((self._promised, stat)))
        served = new.amended.get(row.path, self._promised)
        held = without_gains(served, row, dataset.map_block, dataset.keeper(self._blocks))
        if held is None:
            raise self._refusal("it no longer has the records that were served")
        return self._with(new, Hold(self._promised, self._blocks, held))

    def _with(self, new: Snapshot, hold: Hold | None) -> tuple[Snapshot, Served]:
        holds = {path: each for path, each in self._old.holds.items() if path != self._path}
        return new, Served.of(new, self._old.checks, holds | ({self._path: hold} if hold else {}))

    def _why_misleading(self, new: Snapshot, served: Served, is_meant: bool = False) -> str:
        """A file that `is_meant` to have other records may differ from what its sidecars said."""
        old, path = self._old, self._path
        if error := new.report.refusals.error(with_limit=False):
            return error.cause
        for other, hold in served.holds.items():
            now = new.amended.get(other, hold.row)
            if hold.without_gains and now.offsets != hold.without_gains.offsets:
                return f"{quote(other)} has changed too"
        if cause := _would_part_twins(old, served, self._readers.has_seen):
            return cause
        if is_meant or not self._promised.is_shard:
            return ""
        if old.kinds.of(path).kind not in (Kind.ORDINARY, served.kinds.of(path).kind):
            return f"it would no longer fit, and {old.kinds.of(path).reason}"
        if old.corrections.tfds != served.corrections.tfds:
            return "TFDS's metadata counts its records, and stand-ins can't keep that count"
        indexes = (*old.corrections.indexes, *served.corrections.indexes)
        described = {shard.path for _, shard, _ in indexes}
        for other in described.intersection([path, *_altered(old, served)]):
            if not self._moves_no_record(old.catalog.rows[other], served.catalog.rows[other]):
                return f"the records of {quote(other)} would move under its offset index"
        return ""

    def _moves_no_record(self, *rows: Row) -> bool:
        with suppress(IndexDamaged):
            return all(map(eq, *(SegmentMap(row, self._dataset.map_block).sizes() for row in rows)))
        return True

    def _require_new_version(self) -> None:
        """Records that were not indexed are served only where someone has plainly put them."""
        if self._dataset.is_frozen:
            raise self._refusal("it differs from the frozen index")
        if self._found.row.skips and not self._found.was_written:
            raise self._refusal("it has records that were not indexed, which may be another file's")

    def _refusal(self, cause: str) -> LossError:
        return LossError(self._dataset.tree.source, cause, "Restore the file, or reload.")


def _altered(old: Served, new: Served) -> Iterator[str]:
    """The shards that are amended or held, before or after, and whose records differ."""
    for path in old.altered.keys() | new.altered.keys():
        before, after = old.catalog.rows.get(path), new.catalog.rows.get(path)
        if before and after and before.offsets != after.offsets:
            yield path


def _would_part_twins(old: Served, new: Served, is_read: Callable[[str], bool]) -> str:
    """A reader of one twin can't be told that the places of another have changed."""
    for path in sorted(_altered(old, new)):
        position = old.kinds.position_of(path)
        for twin in filter(is_read, position.paths if position else ()):
            return f"{quote(twin)} is being read in step with other shards, and would change"
    return ""
