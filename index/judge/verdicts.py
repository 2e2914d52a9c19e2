"""The verdict on every file of a source: its role, its set, what is served of it, and its findings.

This stage does no I/O and never changes, so any thread may ask. A verdict is made when it is asked
for, because most files are whole, and nobody asks about those.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tfrecordfs.index.base.text import count
from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.records.segments import Reason, Skip
from tfrecordfs.index.storage.rows import Amendment, Row

from . import series
from .findings import (
    RESTORE,
    Code,
    Explanation,
    Finding,
    explain,
    explain_rejected,
    in_shard,
    sentence,
)
from .losses import Loss, Scales, total
from .names import is_of_hadoop, is_web_page
from .parts import split_parts
from .roles import Role, Roles
from .sets import purposes_of, set_of
from .sidecars.corrections import Corrections

IF_MEANT = "If it is meant to be missing, name it with --exclude."
_REPUBLISH = "restore the file, or run `tfrecordfs publish` again"


class Verdict(NamedTuple):
    path: str
    role: Role
    row: Row | Failure  # a failure is left out of the view
    skips: Sequence[Skip]
    explanation: Explanation
    findings: Sequence[Finding]
    amendment: Amendment | None = None

    @property
    def set(self) -> str:
        return set_of(self.path) if self.role in (Role.SHARD, Role.LOST_SHARD) else ""

    @property
    def records(self) -> int:
        """The valid ones that are served."""
        withheld = self.amendment.withheld if self.amendment else 0
        return 0 if isinstance(self.row, Failure) else self.row.records - withheld

    @property
    def restored(self) -> int:
        return 0 if isinstance(self.row, Failure) else self.row.restored

    @property
    def stand_ins(self) -> int:
        return self.amendment.records - self.records if self.amendment else 0

    @property
    def is_damaged(self) -> bool:
        """Whether the file is at fault, and not only the content or the twins of its records."""
        return any(e.code not in (Code.BAD_CONTENT, Code.OUT_OF_STEP) for e in self.findings)

    @property
    def loss(self) -> Loss:
        return total(each.loss for each in self.findings)


class Context(NamedTuple):
    """What the judge is told of the run."""

    source: str
    is_excluded: Callable[[str], bool]
    how_to_accept: str  # what to do about a shard that was meant to shrink


class Amended(NamedTuple):
    """What the kinds of the sets make of the losses. A first round of verdicts decides that."""

    amendments: Mapping[str, Amendment] = {}
    skips: Mapping[str, Sequence[Skip]] = {}  # all those of the amended rows
    written: Mapping[str, int] = {}  # how many records shards had, by their twins or earlier rows


class Verdicts:
    def __init__(
        self,
        roles: Roles,
        corrections: Corrections,
        skips: Mapping[str, Sequence[Skip]],
        context: Context,
        amended: Amended = Amended(),  # noqa: B008
    ) -> None:
        """`skips` has those of every shard that has any."""
        self.roles, self.catalog, self.corrections = roles, roles.catalog, corrections
        self.source = context.source
        self._skips, self.context, self.amended = skips, context, amended
        self._scales = Scales(roles, corrections.stated)
        catalog = self.catalog
        failed = catalog.diagnosed("lfs_pointer", "html", "xml_error")
        doubted = {*(row.path for row in (*catalog.lossy(), *failed)), *catalog.failures}
        doubted.update(amended.amendments, (row.path for row in catalog.patched()))
        doubted.update(path for path in corrections.stated if path in catalog.rows)
        # The files that have findings, by path.
        self.faulted = {v.path: v for v in map(self._judge, sorted(doubted)) if v.findings}
        self.missing: list[str] = []  # the shards that a series or TFDS promises in vain
        self.unnamed = 0  # how many more of those there are than can be named
        self.findings = [each for found in self.faulted.values() for each in found.findings]
        self.findings += self._missing_shards() if catalog.listing.is_whole else []
        self.shortfalls = list(self._shortfalls())
        self.findings += self.shortfalls

    def __getitem__(self, path: str) -> Verdict:
        return self.faulted.get(path) or self._judge(path)

    def __iter__(self) -> Iterator[Verdict]:
        """By path."""
        return map(self.__getitem__, sorted([*self.catalog.rows, *self.catalog.failures]))

    @cached_property
    def of_data(self) -> list[Finding]:
        """The findings that count toward the limits, which are all but those of logs."""
        return [each for each in self.findings if each.path not in self.roles.logs]

    @property
    def has_records(self) -> bool:
        """Those of logs count only in a source that has no shard, not even an empty one."""
        sets = self.roles.sets
        return any(each.has_records for each in sets) if sets else bool(self.catalog.records)

    @cached_property
    def shard_bytes(self) -> int:
        """The size of the shards that are there, even if lost or left out, but not if pending."""
        files: list[Row | Failure] = [*self.catalog.rows.values(), *self.catalog.failures.values()]
        shards = (each for each in files if each.is_shard and each.path not in self.roles.logs)
        return sum(each.size for each in shards) - sum(row.size for row in self.catalog.pending())

    def written_records(self, path: str) -> int | None:
        """How many records a shard that has lost some should have, if that is known exactly."""
        row, lost = self.catalog.rows.get(path), self.losses.get(path)
        return lost.records + (row.records if row else 0) if lost and lost.exact else None

    @cached_property
    def losses(self) -> dict[str, Loss]:
        """What each file itself has lost, whatever the kind of its set."""
        found = {each.path: each.loss for each in self.findings}
        found |= {path: each.loss for path, each in self.faulted.items()}
        amended = self.faulted.keys() & {*self.amended.amendments, *self.amended.written}
        return found | {path: self._judge_alone(path).loss for path in amended}

    def _judge(self, path: str) -> Verdict:
        verdict = self._judge_alone(path)
        findings = [*verdict.findings]
        if findings and (written := self.amended.written.get(path)) and not verdict.loss.exact:
            lacking = written - verdict.records - sum(each.loss.records for each in findings[1:])
            counted = findings[0].loss._replace(records=lacking, exact=True, cut=0)
            findings[0] = findings[0]._replace(loss=counted)
        amendment, skips = self.amended.amendments.get(path), verdict.skips
        if amendment and amendment.withheld and isinstance(row := verdict.row, Row):
            skips = self.amended.skips[path]
            size = sum(skip.length for skip in skips if skip.reason == Reason.OUT_OF_STEP)
            loss = Loss(amendment.withheld, skipped=row.lost_if_keeping(row.kept - size) - row.lost)
            problem = f"{count(loss.records, 'valid record')} of it would be out of step."
            findings.append(Finding(Code.OUT_OF_STEP, path, problem, RESTORE, loss))
        return verdict._replace(skips=skips, findings=findings, amendment=amendment)

    def _judge_alone(self, path: str) -> Verdict:
        role = self.roles.of(path)
        if failure := self.catalog.failures.get(path):
            return self._judge_failure(failure, role)
        row, skips = self.catalog.rows[path], self._skips.get(path, ())
        loss = self._scales.of_row(row, skips) if row.is_shard else Loss()
        why = explain(row, loss, self.context.how_to_accept)
        if path in self._split_parts:
            why = Explanation.of("split_part")
        elif skips and not row.records and (checked := self.catalog.checks.get(path)):
            why = explain_rejected(skips, checked.keys_seen)
        if row.kind == "other":
            findings = _failed_download(row, role, why)
            if not findings and (role in (Role.SIDECAR, Role.LOG) or is_of_hadoop(path)):
                why = why._replace(advice="")  # it belongs where it is
            return Verdict(path, role, row, (), why, findings)
        if row.kind == "shard":
            return Verdict(path, role, row, skips, why, [*in_shard(row, skips, loss, why)])
        reason = Reason.OTHER_FORMAT if diagnosis_of(row.content).container else Reason.NO_RECORDS
        skips = [Skip(0, row.size, reason)]
        return Verdict(path, role, row, skips, why, [*self._in_lost_shard(row, loss, why)])

    def _in_lost_shard(self, row: Row, loss: Loss, why: Explanation) -> Iterator[Finding]:
        if loss.size or loss.records:
            problem = f"It has no valid record: {why.diagnosis}."
            yield Finding(Code.DAMAGED, row.path, problem, sentence(why.advice), loss)
        elif not loss.exact:
            # Pipelines write empty side outputs, but under names that say nothing of training.
            is_doubt = not (self.roles.has_fellows(row.path) or purposes_of(row.path))
            fix = f"{RESTORE} If its writer left it empty, pass --allow-empty."
            problem = "It is empty, as a failed copy is."
            yield Finding(Code.EMPTY_SHARD, row.path, problem, fix, loss, is_doubt)

    def _judge_failure(self, failure: Failure, role: Role) -> Verdict:
        path, is_unindexed = failure.path, failure.kind == "unindexed"
        state = "not served" if is_unindexed else "unreadable"
        advice = "check its permissions and its storage, or name it with --exclude"
        advice = advice if failure.kind == "unreadable" else _REPUBLISH
        why = Explanation("", f"{state}: {failure.cause}", advice)
        loss = self._scales.of_absent(path, failure.size) if failure.is_shard else Loss()
        reason = Reason.NOT_INDEXED if is_unindexed else Reason.UNREADABLE
        skips = [Skip(0, loss.skipped, reason)] if failure.is_shard else []
        finding = Finding(Code.UNREADABLE, path, f"It is {why.diagnosis}.", sentence(advice), loss)
        return Verdict(path, role, failure, skips, why, [finding])

    def _missing_shards(self) -> list[Finding]:
        is_excluded, listed = self.context.is_excluded, set(self.corrections.missing)
        promised, found = listed.copy(), []
        for paths, unnamed, rest in series.gaps(self.source, [e.paths for e in self.roles.sets]):
            promised.update(paths)
            # The rest are worth going through only if --exclude has reached this far.
            more = sum(not is_excluded(e) for e in rest) if is_excluded(paths[-1]) else unnamed
            if more and paths[-1] not in listed:
                one = self._scales.of_absent(name := set_of(paths[-1]))
                loss = one._replace(records=one.records * more, absent=one.absent * more)
                problem = f"This series lacks {count(more, 'more shard')} than are named here."
                found.append(Finding(Code.MISSING_SHARD, name, problem, RESTORE, loss))
                self.unnamed += more
        for path in sorted(promised - self.catalog.failures.keys()):
            row = self.catalog.rows.get(path)
            if not ((row and row.is_shard) or is_excluded(path)):
                loss, fix = self._scales.of_absent(path), f"{RESTORE} {IF_MEANT}"
                found.append(Finding(Code.MISSING_SHARD, path, "It is missing.", fix, loss))
                self.missing.append(path)
        return found

    def _shortfalls(self) -> Iterator[Finding]:
        """What metadata counts for several shards together, beyond the losses that they show."""
        for path, (written, shards) in self.corrections.shortfalls.items():
            rows = [row for row in map(self.catalog.rows.get, shards) if row]
            own = (each for each in self.findings if each.code != Code.OUT_OF_STEP)
            lost = (each.loss.records for each in own if each.path in shards)
            if (records := written - sum(row.readable_records for row in rows) - sum(lost)) > 0:
                problem = (
                    f"The dataset lacks {count(records, 'record')} that its metadata counts, "
                    "from shards that are cut or missing."
                )
                loss = self._scales.of_records(records, like=rows[0].path)
                yield Finding(Code.MISSING_RECORDS, path, problem, "Copy all of it again.", loss)

    @cached_property
    def _split_parts(self) -> set[str]:
        return split_parts(self.catalog)


def _failed_download(row: Row, role: Role, why: Explanation) -> list[Finding]:
    """Under any name, these mean that data is missing, though it is not a shard's."""
    is_page = row.content == "html" and not is_web_page(row.path)
    if not (is_page or row.content in ("lfs_pointer", "xml_error")):
        return []
    code = Code.UNFIT_SIDECAR if role == Role.SIDECAR else Code.DAMAGED
    return [Finding(code, row.path, f"It is {why.diagnosis}.", sentence(why.advice))]
