"""The report's entry for one file: what it is, what it has lost, and what to do about it."""

from collections.abc import Sequence
from typing import NamedTuple

from .base.text import count, shorten
from .catalog import Failure
from .classify.diagnoses import DIAGNOSES, diagnosis_of
from .judge.losses import Loss
from .judge.names import is_companion, is_partial_download, is_saved_shard
from .records.segments import CONTENT_REASONS, CUT_REASONS, Reason, Skip
from .storage.rows import Row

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
    uncounted_loss: bool  # records may have been lost, and `lost_records` is only an estimate
    content: str
    diagnosis: str
    advice: str
    lost_records: int = 0
    absent_bytes: int = 0
    repeated_bytes: int = 0

    @property
    def damaged(self) -> bool:
        """Whether a better copy of the file would give more."""
        is_short = self.absent_bytes > 0
        return is_short or any(skip.reason not in CONTENT_REASONS for skip in self.skipped)

    @property
    def cut_short(self) -> bool:
        """Whether its end is gone, and with it an unknown number of records."""
        return self.uncounted_loss and any(skip.reason in CUT_REASONS for skip in self.skipped)


def report_row(
    row: Row, skips: Sequence[Skip], loss: Loss, keys_seen: str | None, accept: str
) -> FileReport:
    """`keys_seen` is None unless content checks were made. `accept` is as for `require_within`."""
    if row.kind == "unusable" or (row.kind == "other" and loss.skipped):
        is_packed = diagnosis_of(row.content).container
        skips = [Skip(0, row.size, Reason.OTHER_FORMAT if is_packed else Reason.NO_RECORDS)]
    content, (diagnosis, advice) = row.content, _diagnose(row, loss)
    if keys_seen is not None and skips and not row.records:
        reasons = {skip.reason for skip in skips}
        keys = f"their keys are {shorten(keys_seen, 1000)}" if keys_seen else "none has any key"
        diagnosis = "every record fails the content checks"
        advice = f"check the key that you gave: {keys}"
        if Reason.REJECTED in reasons:
            advice = "check that your function is meant for this shard; --rescan calls it again"
        elif Reason.OFF_SCHEMA in reasons:
            advice = "write it again like the other shards of its set"
            advice += ", or if it is meant to differ, move it to a folder of its own"
        elif not keys_seen and Reason.BAD_EXAMPLE in reasons:
            diagnosis, advice = DIAGNOSES[content := "other_message"][:2]
    if loss.witness == "index":
        was = count(row.known_records, "record") if row.known_records else "more records"
        diagnosis = "; ".join(filter(None, [diagnosis, f"it had {was} before it shrank"]))
        advice = f"{advice or 'restore it'}, or if that was meant, {accept}"
    known = (row.path, row.kind, row.outward_encoding, row.size, row.records, row.kept)
    return _with_loss(FileReport(*known, 0, tuple(skips), False, content, diagnosis, advice), loss)


def report_failure(failure: Failure, loss: Loss) -> FileReport:
    kind, reason, state, advice = _FAILURES[failure.kind]
    skipped = (Skip(0, loss.skipped, reason),) if failure.is_shard else ()
    known = (failure.path, kind, "none", failure.size, 0, 0, 0, skipped, False, "")
    return _with_loss(FileReport(*known, f"{state}: {failure.cause}", advice), loss)


def is_harmless(row: Row) -> bool:
    """Whether a file belongs beside shards, and so needs no advice. An error page does not."""
    is_bad = row.size and diagnosis_of(row.content).failed_copy
    is_metadata = is_companion(row.path) or row.content in ("offset_index", "hadoop_crc")
    return row.kind == "other" and is_metadata and not is_bad


def _with_loss(file: FileReport, loss: Loss) -> FileReport:
    return file._replace(
        lost_bytes=loss.skipped,
        uncounted_loss=not loss.exact,
        lost_records=loss.records,
        absent_bytes=loss.absent,
        repeated_bytes=loss.repeated,
    )


def _diagnose(row: Row, loss: Loss) -> tuple[str, str]:
    """What the file is, and the next step."""
    if row.inner:
        inner = diagnosis_of(row.inner)
        return f"{inner.name}, compressed", inner.advice
    if is_harmless(row):
        return diagnosis_of(row.content).name, ""
    if row.content:
        return diagnosis_of(row.content)[:2]
    if loss.witness == "metadata":
        listed = count(row.records + loss.records, "record")
        return f"the dataset's metadata gives it {listed}", "copy it again"
    if is_partial_download(row.path):
        return DIAGNOSES["partial_download"][:2]
    if row.repeated:
        return "its download began again", "the repeated records are served once"
    if row.skips and is_saved_shard(row.path):
        return "of a saved dataset only whole elements are served", "save it again for the rest"
    if row.members > 1:
        return f"{row.members:,} compressed members", "they are served as one"
    return "", ""
