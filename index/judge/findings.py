"""What is wrong with a file, as a value.

Findings are the only result of judging. The report prints them, the limits add up their losses,
`check` fails on them, and `repair` chooses among them. Code goes by their `code`, never by words.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from tfrecordfs.index.base.text import count, shorten
from tfrecordfs.index.classify.diagnoses import DIAGNOSES, diagnosis_of
from tfrecordfs.index.records.segments import CONTENT_REASONS, Reason, Skip
from tfrecordfs.index.storage.rows import Row

from .losses import Loss
from .names import is_partial_download, names_weights

RESTORE = "Run `tfrecordfs repair` with another copy, or fetch it again."


class Code(str, Enum):
    """The values are public, and never change. `check` lists findings in this order."""

    NO_RECORDS = "no_records"
    UNREADABLE = "unreadable"
    DAMAGED = "damaged"
    MISSING_SHARD = "missing_shard"
    MISSING_RECORDS = "missing_records"
    EMPTY_SHARD = "empty_shard"
    SEVERAL_MEMBERS = "several_members"
    BAD_CONTENT = "bad_content"
    OUT_OF_STEP = "out_of_step"  # only a view has these, and `check` is about the raw files
    STALE_SERIES = "stale_series"
    IDENTICAL_SHARDS = "identical_shards"
    MIXED_ENCODINGS = "mixed_encodings"
    STRAY = "stray"
    UNFIT_SIDECAR = "unfit_sidecar"
    DIFFERS_FROM_INDEX = "differs_from_index"
    NOT_IN_INDEX = "not_in_index"
    WRONG_COUNT = "wrong_count"


class Finding(NamedTuple):
    code: Code
    path: str  # in the source, which is itself "."
    problem: str  # these two are whole sentences
    fix: str
    loss: Loss = Loss()
    is_doubt: bool = False  # it may be meant, so `check` only warns of it


class Explanation(NamedTuple):
    """What a file is, or what has happened to it as a whole. The words are clauses."""

    content: str = ""  # a key of `DIAGNOSES`
    diagnosis: str = ""
    advice: str = ""

    @classmethod
    def of(cls, content: str) -> "Explanation":
        found = diagnosis_of(content)
        return cls(content, found.name, found.advice)


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}." if clause else ""


def explain(row: Row, loss: Loss, accept: str) -> Explanation:
    """`accept` says what to do about a shard that was meant to shrink."""
    content, diagnosis, advice = _explain(row, loss)
    if loss.witness == "index":
        was = count(row.known_records, "record") if row.known_records else "more records"
        diagnosis = "; ".join(filter(None, [diagnosis, f"it had {was} before it shrank"]))
        advice = f"{advice or 'restore it'}, or if that was meant, {accept}"
    return Explanation(content, diagnosis, advice)


def _explain(row: Row, loss: Loss) -> Explanation:
    if row.inner:
        inner = diagnosis_of(row.inner)
        return Explanation(row.content, f"{inner.name}, compressed", inner.advice)
    if row.content == "unknown" and names_weights(row.path):
        return Explanation(row.content, "a checkpoint's weights", "they are passed through")
    if row.content:
        return Explanation.of(row.content)
    if loss.witness == "metadata":
        listed = count(row.records + loss.records, "record")
        return Explanation("", f"the dataset's metadata gives it {listed}", "copy it again")
    if is_partial_download(row.path):
        return Explanation.of("partial_download")._replace(content="")
    if row.repeated:
        return Explanation("", "its download began again", "the repeated records are served once")
    if row.skips and row.saved:
        diagnosis = "of a saved dataset only whole elements are served"
        return Explanation("", diagnosis, "save it again for the rest")
    if row.patches and not row.skips:
        return Explanation("", "its damage is undone as it is read", _how_to_mend(row))
    if row.members > 1:
        return Explanation("", f"{row.members:,} compressed members", "they are served as one")
    return Explanation()


def _how_to_mend(row: Row) -> str:
    if row.patched_inside:
        return "it was damaged before it was compressed, so put the view's file in its place"
    return "run `tfrecordfs repair`, which needs no other copy"


def explain_rejected(skips: Sequence[Skip], keys_seen: str) -> Explanation:
    """For a shard of which the content checks leave nothing."""
    reasons = {skip.reason for skip in skips}
    keys = f"their keys are {shorten(keys_seen, 1000)}" if keys_seen else "none has any key"
    advice = f"check the key that you gave: {keys}"
    if Reason.REJECTED in reasons:
        advice = "check that your function is meant for this shard; --rescan calls it again"
    elif Reason.OFF_SCHEMA in reasons:
        advice = "write it again like the other shards of its set"
        advice += ", or if it is meant to differ, move it to a folder of its own"
    elif not keys_seen and Reason.BAD_EXAMPLE in reasons:
        return Explanation("other_message", *DIAGNOSES["other_message"][:2])
    return Explanation("", "every record fails the content checks", advice)


def in_shard(row: Row, skips: Sequence[Skip], loss: Loss, why: Explanation) -> Iterator[Finding]:
    """For a file that has valid records. The losses of its findings add up to `loss`."""
    failed = [skip for skip in skips if skip.reason in CONTENT_REASONS]
    ranges = [skip for skip in skips if skip.reason not in CONTENT_REASONS]
    restored = f", which restores {count(row.restored, 'record')}" * bool(row.restored)
    if ranges or loss.absent:
        damage, loss = loss._replace(records=loss.records - len(failed)), Loss(len(failed))
        lost = damage.in_words if damage.may_be_records else "no record"
        code, problem = Code.MISSING_RECORDS, f"It lacks {lost}."
        if ranges:
            where = f"{'decompressed ' * ranges[0].decompressed}byte {ranges[0].offset}"
            code, places = Code.DAMAGED, count(len(ranges), "place")
            problem = f"It is damaged in {places} from {where}, and has lost {lost}."
            problem += " Its end is cut off, so more may be missing." * damage.cut
        problem += f" Other damage is undone{restored}." * bool(row.patches)
        fix = sentence(why.advice) if why.content or damage.witness == "index" else RESTORE
        yield Finding(code, row.path, f"{problem} {sentence(why.diagnosis)}".rstrip(), fix, damage)
    elif row.patches:
        problem = f"It is damaged. A view undoes that{restored}, but other readers may fail on it."
        yield Finding(Code.DAMAGED, row.path, problem, sentence(_how_to_mend(row)))
    if failed:
        problem = f"The content checks drop {count(len(failed), 'record')} of it, "
        problem += f"starting with record {failed[0].record} ({failed[0].detail})."
        fix = "Write it again without them, or train through `tfrecordfs run` with these checks."
        yield Finding(Code.BAD_CONTENT, row.path, problem, fix, loss)
