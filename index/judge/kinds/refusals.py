"""When a source is refused with no option, and the words that would let it through.

`limits` has the rules that the user asks for.
"""

import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from math import floor
from typing import NamedTuple

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.base.paths import Globs
from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.judge.findings import Code, Finding
from tfrecordfs.index.judge.limits import Limits, lack_of_records
from tfrecordfs.index.judge.losses import total
from tfrecordfs.index.judge.roles import ShardSet
from tfrecordfs.index.judge.sets import glob_for_set, is_for_evaluation, label_of, set_of
from tfrecordfs.index.judge.verdicts import Verdicts

from .kinds import Kind, Kinds

MOST_PERCENT, MOST_RECORDS = 10, 1000  # a set may lose whichever is more
LEAST_SCANNED = 4  # shards of a set, before its pending ones are taken to be like them
_MOST_TOLD = 3
_MOST_GLOBS = 12


class _Refusal(NamedTuple):
    path: str  # of a shard of the set
    cause: str
    keeps_kind: bool = False  # it has only lost much, and --allow-loss would give up its places
    may_be_unread: bool = False
    is_a_guess: bool = False


class Refusals:
    def __init__(
        self, verdicts: Verdicts, kinds: Kinds, limits: Limits, troubles: Mapping[str, str]
    ) -> None:
        """`troubles` has the shards whose records can't keep their places, and says why."""
        self.verdicts, self.kinds, self.limits, self.troubles = verdicts, kinds, limits, troubles

    def error(self, with_limit: bool = True) -> LossError | None:
        """The limit on a set's loss is for before a job starts. The rest always holds."""
        every = self._each(with_limit and self._has_default_limit())
        found = [each for each in every if not each.is_a_guess]
        if not found:
            return None
        cause = "; ".join(each.cause for each in found[:_MOST_TOLD])
        if more := len(found[_MOST_TOLD:]):
            cause += f"; and there {'is' if more == 1 else 'are'} {count(more, 'more such set')}"
        advice = "Restore the data, as with `tfrecordfs repair`."
        unread = [each.path for each in found if each.may_be_unread]
        if 0 < len(unread) <= _MOST_GLOBS:
            words = [_option("--exclude", self._glob_for(path)) for path in unread]
            words += self._words([each for each in found if not each.may_be_unread])
            advice += f" If the job does not read the evaluation data, add `{' '.join(words)}`."
        if twins := {e for e in found if e.keeps_kind and self.kinds.position_of(e.path)}:
            words = self._words([e._replace(keeps_kind=False) if e in twins else e for e in found])
            advice += f" If the job does not read them in step, add `{' '.join(words)}`."
        advice += f" To go on with the loss, add `{' '.join(self._words(found))}`."
        return LossError(self.verdicts.source, cause, advice)

    def guessed_sets(self) -> set[str]:
        """Those that seem to pass the limit, going by too few shards to refuse them."""
        return {set_of(e.path) for e in self._each(self._has_default_limit()) if e.is_a_guess}

    def _each(self, with_limit: bool) -> Iterator[_Refusal]:
        kinds, by_set = self.kinds, defaultdict[str, list[Finding]](list)
        for each in filter(self._counts, self.verdicts.of_data):
            by_set[set_of(each.path)].append(each)
        troubles = (
            p for p in self.troubles if not (p in kinds.named and p in self.verdicts.losses)
        )
        troubled = {set_of(path): path for path in sorted(troubles, reverse=True)}
        sets = {each.name: each for each in self.verdicts.roles.sets} if by_set or troubled else {}
        for name in sorted(by_set.keys() | troubled.keys()):
            path, findings = troubled.get(name) or by_set[name][0].path, by_set[name]
            (kind, reason), loss = kinds.of(path), total(each.loss for each in findings)
            present = sets.get(name) or ShardSet()
            lost = f"{quote(label_of(name, present.paths))} has lost {loss.in_words}"
            withheld = sum(each.loss.records for each in findings if each.code == Code.OUT_OF_STEP)
            written = present.likely_records + loss.records - withheld
            is_much = loss.records > max(MOST_RECORDS, written * MOST_PERCENT / 100)
            if kind == Kind.EXACT and findings and name in kinds.arrays.of_sets:
                yield _Refusal(path, f"{lost}, and {reason}, so that array would no longer fit")
            elif kind == Kind.EXACT and findings:
                harm = "the job would measure other data, or put predictions on the wrong lines"
                yield _Refusal(path, f"{lost}, and {reason}, so {harm}", may_be_unread=True)
            elif name in troubled:
                harm = "move TFDS's slices" if kinds.split_of(path) else "shift its pairs"
                yield _Refusal(path, f"{quote(path)} {self.troubles[path]}, so it would {harm}")
            elif is_much and with_limit and kinds.is_limited(path):
                why = f" to stay in step, as {reason}" * bool(withheld and kind == Kind.IN_STEP)
                limit = f"a set may lose {MOST_PERCENT}% or {MOST_RECORDS:,} records"
                share = f"{lost} of {'about ' * bool(present.pending)}{written:,}"
                is_a_guess = bool(present.pending) and present.scanned < LEAST_SCANNED
                cause = f"{share}{why}, and {limit}"
                yield _Refusal(path, cause, kind != Kind.ORDINARY, is_a_guess=is_a_guess)

    def _counts(self, finding: Finding) -> bool:
        """Writers leave shards empty, and people download only a part of a series on purpose."""
        path, kinds = finding.path, self.kinds
        if path in kinds.named:  # `Limits` refuses that
            return False
        if finding.code in (Code.EMPTY_SHARD, Code.MISSING_SHARD):
            is_listed = path in self.verdicts.catalog.former or kinds.split_of(path)
            is_missed = finding.code == Code.MISSING_SHARD and is_listed
            return bool(is_missed) or set_of(path) in kinds.arrays.short
        return self.verdicts.roles.is_data(path) and finding.loss.may_be_records

    def _has_default_limit(self) -> bool:
        granted = self.limits.published_max_loss
        return self.limits.max_loss is None and (granted is None or self._percent() > granted)

    def _percent(self, bytes_left_out: int = 0) -> float:
        loss = total(each.loss for each in self.verdicts.of_data)
        return loss.percent_of(self.verdicts.shard_bytes - bytes_left_out)

    def _words(self, found: list[_Refusal]) -> list[str]:
        """The options that lift some refusals."""
        words = [
            _option("--allow-loss", e)
            for e in self._globs(r.path for r in found if not r.keeps_kind)
        ]
        if any(each.keeps_kind for each in found):
            # It has to be enough even if the evaluation data is left out.
            shards = self.verdicts.roles.shards()
            percent = self._percent(sum(row.size for row in shards if is_for_evaluation(row.path)))
            words.append(f"--max-loss {min(100, floor(percent or 100) + 1)}")
        return words + ["--allow-empty"] * self._lacks_records

    @cached_property
    def _lacks_records(self) -> bool:
        return not self.limits.allow_empty and lack_of_records(self.verdicts) is not None

    def _globs(self, shards: Iterable[str]) -> list[str]:
        """For --allow-loss, which needs to match only one shard of a set."""
        paths = list(shards)
        if len(paths) <= _MOST_GLOBS:
            return list(map(self._glob_for, paths))
        names = set(map(set_of, paths))
        others = (each.paths[0] for each in self.verdicts.roles.sets if each.name not in names)
        is_safe = not any(self.kinds.of(path).kind in (Kind.IN_STEP, Kind.TFDS) for path in others)
        return ["*"] if is_safe else [f"/{glob.escape(path)}" for path in paths]

    def _glob_for(self, path: str) -> str:
        """The plainest one that matches the shard's set, and no other."""
        sets, name = self.verdicts.roles.sets, set_of(path)
        others = [other for each in sets if each.name != name for other in each.paths]
        loose, tight = glob_for_set(path), glob_for_set(path, "[0-9]*")
        for each in (loose, tight, f"/{loose}", f"/{tight}"):
            matches = Globs([each]).__contains__
            if matches(path) and not any(map(matches, others)):
                return each
        return f"/{glob.escape(path)}"


def _option(flag: str, value: str) -> str:
    return flag + ("=" if value.startswith("-") else " ") + quote(value)
