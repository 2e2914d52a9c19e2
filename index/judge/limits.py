"""The rules behind --max-loss, --exact and --allow-empty. `kinds.refusals` has the defaults."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.base.paths import Globs
from tfrecordfs.index.base.text import count, quote, some_names

from .findings import Code, Finding
from .losses import total
from .sets import kin_of, label_of
from .verdicts import Verdicts

_IF_IT_WAS_MEANT = {
    "index": "If a shard was meant to shrink, {accept}.",
    "series": "If shards are meant to be missing, name them with --exclude.",
    "metadata": "If a shard was meant to shrink, correct the dataset's metadata.",
}


class Limits(NamedTuple):
    max_loss: float | None  # percent
    exact: Sequence[str]
    allow_empty: bool
    how_to_accept: str  # what to do about a shard that was meant to shrink
    allow_loss: Sequence[str] = ()
    published_max_loss: float | None = None  # up to this, it replaces the default limit
    all_ordinary: bool = False

    def enforce(self, verdicts: Verdicts) -> None:
        """Raises LossError if more is lost than these options allow."""
        self.weigh(verdicts.source, verdicts.of_data, verdicts.shard_bytes)
        if not self.allow_empty and (error := lack_of_records(verdicts)):
            raise error

    def weigh(self, source: str | None, findings: Sequence[Finding], shard_bytes: int) -> None:
        """Raises LossError if the findings add up to more than --exact or --max-loss allows.

        Nobody may know how much is missing from a shard that was cut short. What is not known adds
        nothing to the percentage, but it does fail a limit of 0.
        """
        exact = Globs(self.exact)
        if hit := [each for each in findings if each.loss.may_be_records and each.path in exact]:
            lost = total(each.loss for each in hit).in_words
            cause = f"--exact allows no loss in {_names(hit)} ({lost} lost)"
            raise LossError(source, cause, "Replace the damaged files, or leave out --exact.")
        if self.max_loss is None:
            return
        witnesses = {each.loss.witness for each in findings}
        hints = [text for witness, text in _IF_IT_WAS_MEANT.items() if witness in witnesses]
        advice = " ".join(["Replace the damaged files, or raise --max-loss.", *hints])
        advice = advice.format(accept=self.how_to_accept)
        lossy = [e for e in findings if e.code != Code.EMPTY_SHARD and e.loss.may_be_records]
        percent = total(each.loss for each in findings).percent_of(shard_bytes)
        if percent > self.max_loss:
            worst = sorted((e for e in findings if e.loss.size), key=lambda each: -each.loss.size)
            lost = total(each.loss for each in lossy).in_words
            cause = f"{lost} and {percent:.3g}% of the shard bytes are lost, in {_names(worst)}"
            raise LossError(source, f"{cause}, and --max-loss is {self.max_loss:g}%", advice)
        if lossy and not self.max_loss:
            cause = f"records may be missing from the end of {_names(lossy)}"
            raise LossError(source, f"{cause}, and --max-loss is 0%", advice)


def _names(findings: Sequence[Finding]) -> str:
    return some_names(list(dict.fromkeys(each.path for each in findings)))


def lack_of_records(verdicts: Verdicts) -> LossError | None:
    sets, is_output = verdicts.roles.sets, verdicts.roles.is_output
    # Pipelines write empty side outputs, and a job's own need hold no records at all.
    ruined = {e.path for e in verdicts.of_data if e.code != Code.EMPTY_SHARD}
    bad = {
        label_of(each.name, each.paths): each.paths[0]
        for each in sets
        if not each.has_records and any(p in ruined and not is_output(p) for p in each.paths)
    }
    if empty := starved(bad, [each.paths[0] for each in sets if each.has_records]):
        cause = f"{count(len(empty), 'set')} with no records: {some_names(empty)}"
        first = verdicts[bad[empty[0]]]
    elif not verdicts.has_records:
        cause = "there are no TFRecord records here"
        shards = (verdicts[each.paths[0]] for each in sets)
        if not (found := next(chain(verdicts.faulted.values(), shards, verdicts), None)):
            advice = "Check the path and --exclude, or pass --allow-empty."
            return LossError(verdicts.source, cause, advice)
        first = found
    else:
        return None
    cause += f" ({quote(first.path)}: {first.explanation.diagnosis or 'an empty shard'})"
    advice = "`tfrecordfs report` says more. Replace the data, or pass --exclude or --allow-empty."
    return LossError(verdicts.source, cause, advice)


def starved(bad: Mapping[str, str], good: Sequence[str]) -> list[str]:
    """The sets for which a job would get no data, by their names in `bad`.

    `bad` has a member of each set that has no records and is not merely empty files. `good` has
    one of each other set. Shards whose names differ by letters are sets of one, but a job reads
    them together.
    """
    fed = Counter(map(kin_of, good) if bad else ())
    # Names of another length count too, where there are several: cats, dogs and horses.
    loosely = Counter(kin._replace(length=0) for kin in fed.elements())
    kins = {name: kin_of(path) for name, path in bad.items()}
    return [
        name for name, kin in kins.items() if not fed[kin] and loosely[kin._replace(length=0)] < 2
    ]
