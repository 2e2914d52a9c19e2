"""When a source is refused: the rules behind --max-loss, --exact and --allow-empty."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.base.paths import Globs
from tfrecordfs.index.base.text import count, some_names

from .losses import Loss, percent_lost
from .sets import kin_of

_IF_IT_WAS_MEANT = {
    "index": "If a shard was meant to shrink, {accept}.",
    "series": "If shards are meant to be missing, name them with --exclude.",
    "metadata": "If a shard was meant to shrink, correct the dataset's metadata.",
}


def how_many(records: int, exact: bool, at_least: bool = False) -> str:
    """A number of lost records, in words. `at_least` is for a shard whose end is cut off."""
    if exact or records:
        return ("" if exact else "at least " if at_least else "about ") + count(records, "record")
    return "an unknown number of records"


def require_within(
    limit: float | None, source: str | None, size: int, losses: Sequence[Loss], accept: str = ""
) -> None:
    """Raise LossError if the losses are more than `limit` percent. `size` is the shards' bytes.

    Nobody may know how much is missing from a shard that was cut short. What is not known adds
    nothing to the percentage, but it does fail a limit of 0. `accept` says how to accept a change.
    """
    if limit is None:
        return
    witnesses = {loss.witness for loss in losses}
    hints = [text.format(accept=accept) for by, text in _IF_IT_WAS_MEANT.items() if by in witnesses]
    advice = " ".join(["Replace the damaged files, or raise --max-loss.", *hints])
    if (percent := percent_lost(losses, size)) > limit:
        worst = sorted((loss for loss in losses if loss.size), key=lambda loss: -loss.size)
        records = how_many(sum(loss.records for loss in worst), all(loss.exact for loss in worst))
        where = some_names([loss.path for loss in worst])
        cause = f"{records} and {percent:.3g}% of the shard bytes are lost, in {where}"
        raise LossError(source, f"{cause}, and --max-loss is {limit:g}%", advice)
    if limit == 0 and (cut := [loss.path for loss in losses if loss.is_uncounted]):
        cause = f"records may be missing from the end of {some_names(cut)}"
        raise LossError(source, f"{cause}, and --max-loss is 0%", advice)


def require_exact(globs: Sequence[str], source: str | None, losses: Sequence[Loss]) -> None:
    """Raise LossError if a shard that --exact names has lost a record, or may have."""
    exact = Globs(globs)
    if hit := [e for e in losses if (e.records or not e.exact) and e.path in exact]:
        records = how_many(sum(loss.records for loss in hit), all(loss.exact for loss in hit))
        cause = f"--exact allows no loss in {some_names([e.path for e in hit])} ({records} lost)"
        raise LossError(source, cause, "Replace the damaged files, or leave out --exact.")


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
