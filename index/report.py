"""The verdicts as the public report has them. Its text and its JSON are both made from these."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from .base.errors import LossError
from .base.paths import is_inside, split
from .catalog import Failure
from .content.checks import Checks
from .content.schema import Schema, learn
from .judge.findings import Code
from .judge.kinds.refusals import Refusals
from .judge.losses import Loss, total
from .judge.roles import Role
from .judge.sets import label_of, set_of
from .judge.verdicts import Verdict
from .records.segments import Reason, Skip


class FileReport(NamedTuple):
    path: str
    kind: str
    encoding: str
    size: int
    records: int
    kept_bytes: int  # of the records with their framing, after inflating
    lost_bytes: int
    skipped: tuple[Skip, ...]
    uncounted_loss: bool  # records may have been lost, and `lost_records` is only an estimate
    content: str
    diagnosis: str
    advice: str
    lost_records: int
    absent_bytes: int
    repeated_bytes: int
    role: str
    set: str
    stand_ins: int  # those of the lost records that keep their places
    restored_records: int  # those of `records` that the damage would have cost

    @classmethod
    def of(cls, verdict: Verdict) -> "FileReport":
        row, loss = verdict.row, verdict.loss
        withheld = sum(skip.length for skip in verdict.skips if skip.reason == Reason.OUT_OF_STEP)
        return cls(
            path=verdict.path,
            kind="unreadable" if row.kind == "absent" else row.kind,
            encoding="none" if isinstance(row, Failure) else row.outward_encoding,
            size=row.size,
            records=verdict.records,
            kept_bytes=0 if isinstance(row, Failure) else row.kept - withheld,
            lost_bytes=loss.skipped,
            skipped=tuple(verdict.skips),
            uncounted_loss=not loss.exact,
            **verdict.explanation._asdict(),
            lost_records=loss.records,
            absent_bytes=loss.absent,
            repeated_bytes=loss.repeated,
            role=verdict.role.value,
            set=verdict.set,
            stand_ins=verdict.stand_ins,
            restored_records=verdict.restored,
        )


class SetReport(NamedTuple):
    name: str
    shards: int
    records: int
    encodings: tuple[str, ...]
    changed: bool  # it has fewer records than was intended, or may have
    lost_records: int
    kind: str
    reason: str  # why it has that kind, unless it is ordinary


class ReportTotals(NamedTuple):
    """Logs count only in `files`, and in the fields that name them."""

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
    lost_records: int
    lost_records_exact: bool
    absent_bytes: int
    repeated_bytes: int
    cut_shards: int
    logs: int
    log_records: int
    lost_log_records: int
    stand_ins: int
    restored_records: int

    @property
    def dropped_records(self) -> int:
        """The lost records that have no stand-ins."""
        return max(0, self.lost_records - self.stand_ins)


class Report:
    """The state of a source when it was indexed. It holds nothing open."""

    def __init__(self, refusals: Refusals, checks: Checks) -> None:
        self.refusals, verdicts = refusals, refusals.verdicts
        self.kinds, self.limits = refusals.kinds, refusals.limits
        self.verdicts, self.checks = verdicts, checks
        self.source, self.missing = verdicts.source, verdicts.missing
        self.loss = total(each.loss for each in verdicts.of_data)
        # The row of a shard that is missing from its series stays, as evidence of what it held.
        incomplete = set(map(set_of, self.missing))
        self.gone = sorted(p for p in verdicts.catalog.gone if set_of(p) not in incomplete)

    def enforce(self) -> None:
        """Raise LossError unless the source may be served with these options."""
        verdicts = self.verdicts
        self.limits.weigh(self.source, verdicts.of_data, verdicts.shard_bytes)
        if self.refusal:
            raise self.refusal
        self.limits.enforce(verdicts)

    @cached_property
    def refusal(self) -> LossError | None:
        """Why the kinds of its sets or the default limit keep the source from being served."""
        return self.refusals.error()

    @cached_property
    def files(self) -> list[FileReport]:
        """Every file, by path."""
        return list(map(FileReport.of, self.verdicts))

    @cached_property
    def problems(self) -> list[FileReport]:
        """The files that are damaged or are left out, worst first."""
        return list(map(FileReport.of, self.worst))

    @cached_property
    def worst(self) -> list[Verdict]:
        """The verdicts on the `problems`."""
        found = self.verdicts.faulted.values()
        lossy = (each for each in found if each.row.is_shard or isinstance(each.row, Failure))
        return sorted(lossy, key=lambda each: -each.loss.percent_of(each.row.size))

    def others(self) -> Iterator[Verdict]:
        """The files beside shards that don't belong there. With no shards, all other files."""
        verdicts, roles = self.verdicts, self.verdicts.roles
        has_records = self.totals.records or verdicts.catalog.pending()
        for path in verdicts.catalog.without_records():
            if split(path)[0] in roles.shard_folders or not has_records:
                found = verdicts[path]
                is_named_elsewhere = found.row.is_shard or found.role == Role.LEFTOVER
                if found.explanation.advice and not is_named_elsewhere:
                    yield found

    @cached_property
    def leftovers(self) -> list[str]:
        """Temporary folders, and the unfinished files outside them."""
        roles = self.verdicts.roles
        files = (path for path in roles.leftovers if not is_inside(path, roles.temporary_folders))
        return sorted([*roles.temporary_folders, *files])

    @cached_property
    def sets(self) -> list[SetReport]:
        lost, withheld = Counter[str](), Counter[str]()
        for finding in (each for each in self.verdicts.of_data if each.loss != Loss()):
            lost[set_of(finding.path)] += finding.loss.records
            if finding.code == Code.OUT_OF_STEP:
                withheld[set_of(finding.path)] += finding.loss.records
        return [
            SetReport(
                name=label_of(each.name, each.paths),
                shards=len(each.paths),
                records=each.records - withheld[each.name],
                encodings=tuple(sorted(each.encodings)),
                changed=each.name in lost,
                lost_records=lost[each.name],
                kind=kind.value,
                reason=reason,
            )
            for each in self.verdicts.roles.sets
            for kind, reason in [self.kinds.of_set(each.name)]
        ]

    @cached_property
    def schemas(self) -> dict[str, Schema]:
        """What --check-schema has learned, by the name of each set."""
        learned = sorted(learn(self.verdicts.catalog.checks.values()).items())
        return {label_of(name, each.paths): each for name, each in learned}

    @cached_property
    def totals(self) -> ReportTotals:
        verdicts, catalog, loss = self.verdicts, self.verdicts.catalog, self.loss
        data = [each for each in self.worst if each.role != Role.LOG]
        kinds = Counter(each.row.kind for each in data)
        logs = list(map(verdicts.__getitem__, verdicts.roles.logs))
        log_records = sum(each.records for each in logs)
        rows = (row for row in catalog.rows.values() if row.path not in verdicts.roles.logs)
        scanned = Counter(row.kind for row in rows if not row.pending)
        withheld = sum(each.amendment.withheld for each in data if each.amendment)
        return ReportTotals(
            files=len(catalog.rows) + len(catalog.failures),
            shards=scanned["shard"],
            damaged_shards=kinds["shard"],
            unusable_files=kinds["unusable"],
            unreadable_files=kinds["unreadable"] + kinds["absent"],
            unindexed_files=kinds["unindexed"],
            other_files=scanned["other"],
            missing_shards=len(self.missing) + verdicts.unnamed,
            records=catalog.records - log_records - withheld,
            shard_bytes=verdicts.shard_bytes,
            lost_bytes=loss.skipped,
            skipped_ranges=sum(len(each.skips) for each in data),
            loss_percent=loss.percent_of(verdicts.shard_bytes),
            scanned_files=catalog.scanned,
            lost_records=loss.records,
            lost_records_exact=loss.exact,
            absent_bytes=loss.absent,
            repeated_bytes=loss.repeated,
            cut_shards=loss.cut,
            logs=len(logs),
            log_records=log_records,
            lost_log_records=sum(each.loss.records for each in logs),
            stand_ins=sum(each.stand_ins for each in data),
            restored_records=sum(each.restored for each in data),
        )

    def damaged_paths(self) -> list[str]:
        """The files that a repair could make better, missing ones included."""
        found = (e for e in self.worst if e.row.is_shard)
        paths = (each.path for each in found if each.is_damaged)
        return sorted({*paths, *self.missing})

    def in_a_receipt(self) -> dict[str, Any]:
        losses = list(map(file_json, self.problems))
        return {"totals": self.totals._asdict(), "losses": losses, "missing": self.missing}

    def to_json(self, with_files: bool = True) -> dict[str, Any]:
        corrections = self.verdicts.corrections
        return {
            "format": 1,
            "source": self.source,
            "files": list(map(file_json, self.files if with_files else ())),
            "sets": [{**each._asdict(), "encodings": list(each.encodings)} for each in self.sets],
            "missing": self.missing,
            "gone": self.gone,
            "leftovers": self.leftovers,
            "corrected_tfds": list(corrections.tfds),
            "corrected_indexes": [index.path for index, _, _ in corrections.indexes],
            "unfit_indexes": corrections.unfit_indexes,
            "unusable_tfds": list(corrections.unusable_tfds),
            "schemas": [
                {
                    "set": name,
                    "records": each.records,
                    "features": dict(each.features()),
                    "disagreements": [one.in_words for one in each.disagreements],
                }
                for name, each in self.schemas.items()
            ],
            "refusal": self.refusal and f"{self.refusal.cause}. {self.refusal.advice}",
            "totals": self.totals._asdict(),
        }


def file_json(file: FileReport) -> dict[str, Any]:
    skipped = [{**skip._asdict(), "reason": skip.reason.value} for skip in file.skipped]
    return {**file._asdict(), "skipped": skipped}
