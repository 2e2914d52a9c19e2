"""When a source is refused with no option, and the words that would let it through.

`limits` has the rules that the user asks for.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import floor
from typing import NamedTuple

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.base.text import count, quote

from .findings import Code, Finding
from .kinds import Kind, Kinds
from .limits import Limits, lack_of_records
from .losses import total
from .sets import glob_for_set, is_for_evaluation, set_of
from .verdicts import Verdicts

MOST_PERCENT, MOST_RECORDS = 10, 1000  # a set may lose whichever is more
_MOST_TOLD = 3


class Refusal(NamedTuple):
    cause: str
    words: str  # the option that lifts it
    to_leave_out: str = ""  # the option for a job that does not read the set


class Refusals(NamedTuple):
    verdicts: Verdicts
    kinds: Kinds
    limits: Limits
    troubles: Mapping[str, str]  # the shards whose records can't keep their places, and why

    def error(self, with_limit: bool = True) -> LossError | None:
        """The limit on a set's loss is for before a job starts. The rest always holds."""
        found = list(self._each(with_limit))
        if not found:
            return None
        cause = "; ".join(each.cause for each in found[:_MOST_TOLD])
        if more := len(found[_MOST_TOLD:]):
            cause += f"; and there {'is' if more == 1 else 'are'} {count(more, 'more such set')}"
        is_starved = not self.limits.allow_empty and lack_of_records(self.verdicts)

        def typed(words: Iterator[str]) -> str:
            return " ".join(dict.fromkeys([*words, *["--allow-empty"] * bool(is_starved)]))

        advice = "Restore the data, as with `tfrecordfs repair`."
        if any(each.to_leave_out for each in found):
            without = typed(each.to_leave_out or each.words for each in found)
            advice += f" If the job does not read the evaluation data, add `{without}`."
        advice += f" To go on with the loss, add `{typed(each.words for each in found)}`."
        return LossError(self.verdicts.source, cause, advice)

    def _each(self, with_limit: bool) -> Iterator[Refusal]:
        by_set = defaultdict[str, list[Finding]](list)
        for each in filter(self._counts, self.verdicts.of_data):
            by_set[set_of(each.path)].append(each)
        troubled = {
            set_of(path): path
            for path in sorted(self.troubles, reverse=True)
            if not (path in self.kinds.named and path in self.verdicts.losses)
        }
        records = {each.name: each.records for each in self.verdicts.roles.sets} if by_set else {}
        for name in sorted(by_set.keys() | troubled.keys()):
            path = troubled.get(name) or by_set[name][0].path
            (kind, reason), label = self.kinds.of(path), quote(self.kinds.label(name))
            loss, glob = total(each.loss for each in by_set[name]), quote(glob_for_set(path))
            allow = f"--allow-loss={glob}" if glob.startswith("-") else f"--allow-loss {glob}"
            lost = f"{label} has lost {loss.in_words}"
            if kind == Kind.EXACT and by_set[name]:
                yield self._of_exact(name, f"{lost}, and {reason}", allow)
            elif name in troubled:
                harm = "shift its pairs" if self.kinds.position_of(path) else "move TFDS's slices"
                cause = f"{quote(path)} {self.troubles[path]}, so serving it would {harm}"
                yield Refusal(cause, allow)
            elif with_limit and self._has_default_limit() and self.kinds.is_limited(path):
                withheld = sum(e.loss.records for e in by_set[name] if e.code == Code.OUT_OF_STEP)
                written = records.get(name, 0) + loss.records - withheld
                if loss.records > max(MOST_RECORDS, written * MOST_PERCENT / 100):
                    cause = f"{lost} of {written:,}, and a set may lose {MOST_PERCENT}%"
                    cause += f" or {MOST_RECORDS:,} records"
                    # --allow-loss would also give up the places of the records.
                    yield Refusal(cause, allow if kind == Kind.ORDINARY else self._max_loss())

    def _of_exact(self, name: str, lost: str, allow: str) -> Refusal:
        if name in self.kinds.arrays.of_sets:
            return Refusal(f"{lost}, so that array would no longer fit", allow)
        leave_out = allow.replace("--allow-loss", "--exclude", 1) * is_for_evaluation(name)
        harm = "so the job would measure other data, or put predictions on the wrong lines"
        return Refusal(f"{lost}, {harm}", allow, leave_out)

    def _counts(self, finding: Finding) -> bool:
        """Writers leave shards empty, and people download only a part of a series on purpose."""
        path = finding.path
        if path in self.kinds.named:  # `Limits` refuses that
            return False
        if finding.code == Code.MISSING_SHARD:
            return bool(path in self.verdicts.catalog.former or self.kinds.split_of(path))
        is_of_a_shard = self.verdicts.roles.is_data(path)
        return is_of_a_shard and finding.loss.may_be_records and finding.code != Code.EMPTY_SHARD

    def _has_default_limit(self) -> bool:
        granted = self.limits.published_max_loss
        return self.limits.max_loss is None and (granted is None or self._percent() > granted)

    def _max_loss(self) -> str:
        """One that is enough, even if the evaluation data is left out."""
        shards = self.verdicts.roles.shards()
        percent = self._percent(sum(row.size for row in shards if is_for_evaluation(row.path)))
        return f"--max-loss {min(100, floor(percent or 100) + 1)}"

    def _percent(self, bytes_left_out: int = 0) -> float:
        loss = total(each.loss for each in self.verdicts.of_data)
        return loss.percent_of(self.verdicts.shard_bytes - bytes_left_out)
