"""What was kept and lost, as plain values. Text and JSON are both made from these."""

from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

from .base.errors import LossError
from .base.paths import split
from .base.text import count, some_names
from .catalog import Catalog, Failure
from .classify.diagnoses import DIAGNOSES, Diagnosis
from .classify.names import is_partial_download
from .classify.sets import missing_from_series
from .limits import CONTENT_REASONS, Loss, is_uncounted, require_within
from .options import IndexOptions
from .records.segments import Reason, Skip
from .sidecars.corrections import Corrections
from .sources.tree import Tree
from .storage import map_blocks
from .storage.map_blocks import BlockReader
from .storage.rows import Row, block_names

_REPUBLISH = "restore the file, or run `tfrecordfs publish` again"
# For each kind of failure: the report's kind and reason, how the diagnosis starts, and the advice.
_FAILURES = {
    "unreadable": (
        "unreadable",
        Reason.UNREADABLE,
        "unreadable",
        "check its permissions and its storage; it is left out",
    ),
    "absent": ("unreadable", Reason.UNREADABLE, "unreadable", _REPUBLISH),
    "unindexed": ("unindexed", Reason.NOT_INDEXED, "not served", _REPUBLISH),
}


class FileReport(NamedTuple):
    path: str
    kind: str
    encoding: str
    size: int
    records: int
    kept_bytes: int  # of the records with their framing, after inflating
    lost_bytes: int
    skipped: tuple[Skip, ...]
    uncounted_loss: bool  # records may have been lost, and there is no telling how many
    content: str
    diagnosis: str
    advice: str

    @property
    def damaged(self) -> bool:
        """Whether a better copy of the file would give more."""
        return any(skip.reason not in CONTENT_REASONS for skip in self.skipped)

    @property
    def cut_short(self) -> bool:
        """Whether its end is gone, and with it an unknown number of bytes."""
        ends = (Reason.TRUNCATED, Reason.UNCLOSED_STREAM)
        return any(skip.reason in ends for skip in self.skipped)


class SetReport(NamedTuple):
    name: str
    shards: int
    records: int
    encodings: tuple[str, ...]
    changed: bool  # it has fewer records than was intended, or may have


class ReportTotals(NamedTuple):
    files: int
    shards: int
    damaged_shards: int
    unusable_files: int
    unreadable_files: int
    unindexed_files: int
    other_files: int
    missing_shards: int
    records: int
    shard_bytes: int
    lost_bytes: int
    skipped_ranges: int
    loss_percent: float
    scanned_files: int


class Report:
    """The state of a source when it was indexed. It holds nothing open."""

    def __init__(
        self,
        tree: Tree,
        catalog: Catalog,
        corrections: Corrections,
        options: IndexOptions,
        read_block: BlockReader,
    ) -> None:
        self.source = tree.source
        self._catalog = catalog
        self._options = options
        self._skips = {row.path: _skips_of(row, read_block) for row in catalog.salvaged}
        self.corrected_tfds = list(corrections.tfds)
        self.corrected_indexes = [index.path for index, _ in corrections.indexes]
        self.sets: list[SetReport] = []
        self._shard_folders: set[str] = set()
        missing, troubled = set(corrections.missing), {file.path for file in self.problems}
        for folder, name, paths, records, encodings in catalog.sets():
            missing.update(gaps := list(missing_from_series(sorted(paths))))
            changed = bool(gaps or (troubled and troubled.intersection(paths)))
            shown = name if paths[1:] else paths[0]
            self.sets.append(
                SetReport(shown, len(paths), records, tuple(sorted(encodings)), changed)
            )
            self._shard_folders.add(folder)
        missing -= catalog.failures.keys()
        self.missing = sorted(p for p in missing if p not in catalog.rows and not tree.excludes(p))
        self.totals = self._add_up()

    @cached_property
    def files(self) -> list[FileReport]:
        """Every file, by path."""
        failed = map(_report_failure, self._catalog.failures.values())
        return sorted([*map(self._report_row, self._catalog.rows.every()), *failed])

    @cached_property
    def problems(self) -> list[FileReport]:
        """The files that lost something or are left out, worst first."""
        rows = [*self._catalog.salvaged, *(r for r in self._catalog.non_shards if r.is_shard)]
        found = [
            *map(self._report_row, rows),
            *map(_report_failure, self._catalog.failures.values()),
        ]
        return sorted(found, key=lambda file: (-file.lost_bytes / max(file.size, 1), file.path))

    @cached_property
    def strays(self) -> list[FileReport]:
        """Files beside shards that a glob could mistake for one."""
        others = (row for row in self._catalog.non_shards if not row.is_shard)
        return [self._report_row(r) for r in others if split(r.path)[0] in self._shard_folders]

    def to_json(self) -> dict[str, Any]:
        files = [
            {**file._asdict(), "skipped": [_skip_json(skip) for skip in file.skipped]}
            for file in self.files
        ]
        return {
            "format": 1,
            "source": self.source,
            "files": files,
            "sets": [{**each._asdict(), "encodings": list(each.encodings)} for each in self.sets],
            "missing": self.missing,
            "corrected_tfds": self.corrected_tfds,
            "corrected_indexes": self.corrected_indexes,
            "totals": self.totals._asdict(),
        }

    def enforce(self) -> None:
        """Raise LossError if more is lost than the options allow."""
        losses = [Loss(file.path, file.lost_bytes, file.uncounted_loss) for file in self.problems]
        require_within(self._options.max_loss, self.source, self.totals.shard_bytes, losses)
        if self._options.allow_empty:
            return
        if empty := [each.name for each in self.sets if not each.records]:
            cause = f"{count(len(empty), 'set')} with no records: {some_names(empty)}"
            advice = "`tfrecordfs report` says why. Mend it, or pass --exclude or --allow-empty."
            raise LossError(self.source, cause, advice)
        if not self.totals.records:
            advice = "Check the path and --exclude, or pass --allow-empty."
            raise LossError(self.source, "there are no TFRecord records here", advice)

    def _add_up(self) -> ReportTotals:
        catalog = self._catalog
        kinds = Counter(file.kind for file in self.problems)
        others = [row.size for row in catalog.non_shards if not row.is_shard]
        left_out = sum(each.size for each in catalog.failures.values() if each.is_shard)
        size = catalog.total("size") - sum(others) + left_out
        lost = sum(file.lost_bytes for file in self.problems)
        return ReportTotals(
            files=len(catalog.rows) + len(catalog.failures),
            shards=len(catalog.rows) - len(catalog.non_shards),
            damaged_shards=kinds["shard"],
            unusable_files=kinds["unusable"],
            unreadable_files=kinds["unreadable"],
            unindexed_files=kinds["unindexed"],
            other_files=len(others),
            missing_shards=len(self.missing),
            records=catalog.total("records"),
            shard_bytes=size,
            lost_bytes=lost,
            skipped_ranges=sum(len(file.skipped) for file in self.problems),
            loss_percent=100 * lost / size if size else 0.0,
            scanned_files=catalog.scanned,
        )

    def _report_row(self, row: Row) -> FileReport:
        skipped = self._skips.get(row.path, ())
        if row.kind == "unusable":
            reason = Reason.OTHER_FORMAT if _diagnosis(row).container else Reason.NO_RECORDS
            skipped = (Skip(0, row.size, reason),)
        known = (
            row.path,
            row.kind,
            row.outward_encoding,
            row.size,
            row.records,
            row.kept,
            row.lost,
        )
        return FileReport(*known, skipped, is_uncounted(skipped), row.content, *self._diagnose(row))

    def _diagnose(self, row: Row) -> tuple[str, str]:
        """What the file is, and the next step."""
        if row.kind != "shard":
            return _diagnosis(row)[:2]
        if row.skips and not row.records and (result := self._catalog.checks.get(row.path)):
            keys = f"their keys are {result.keys_seen}" if result.keys_seen else "none has any key"
            return "every record fails the content checks", f"check the key that you gave: {keys}"
        if is_partial_download(row.path):
            return DIAGNOSES["partial_download"][:2]
        if row.members > 1:
            return f"{row.members:,} compressed members", "they are served as one"
        return "", ""


def _diagnosis(row: Row) -> Diagnosis:
    """A later release may have stored a key that this one does not know."""
    return DIAGNOSES.get(row.content, DIAGNOSES["unknown"])


def _report_failure(failure: Failure) -> FileReport:
    kind, reason, state, advice = _FAILURES[failure.kind]
    lost = failure.size if failure.is_shard else 0
    skipped = (Skip(0, lost, reason),) if failure.is_shard else ()
    known = (failure.path, kind, "none", failure.size, 0, 0, lost)
    return FileReport(*known, skipped, failure.is_shard, "", f"{state}: {failure.cause}", advice)


def _skips_of(row: Row, read_block: BlockReader) -> tuple[Skip, ...]:
    blocks = (read_block(row, name) for name in block_names(row.map_blocks))
    skips = (skip for data in blocks for skip in map_blocks.skips(data))
    return tuple(sorted(skips, key=lambda skip: (skip.decompressed, skip.offset)))


def _skip_json(skip: Skip) -> dict[str, Any]:
    return {**skip._asdict(), "reason": skip.reason.value}
