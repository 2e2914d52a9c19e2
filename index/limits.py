"""When a loss is too much: the rule behind --max-loss, for a folder and for a stream alike."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .base.errors import LossError
from .base.text import some_names
from .records.segments import Reason, Skip

CONTENT_REASONS = {Reason.BAD_EXAMPLE, Reason.MISSING_FEATURE, Reason.BAD_IMAGE}
_HARMLESS = {Reason.BAD_STREAM_HEADER, Reason.BAD_TRAILER}


class Loss(NamedTuple):
    path: str
    size: int
    uncounted: bool


def is_uncounted(skips: Iterable[Skip]) -> bool:
    """Whether records may have been lost, with no telling how many."""
    return any(skip.reason not in CONTENT_REASONS | _HARMLESS for skip in skips)


def require_within(
    limit: float | None, source: str | None, size: int, losses: Sequence[Loss]
) -> None:
    """Raise LossError if the losses are more than `limit` percent of `size`, the shards' bytes.

    Nobody knows how much is missing from a shard that was cut short. So that adds nothing to the
    percentage, but it does fail a limit of 0.
    """
    advice = "Replace the damaged files, or raise --max-loss."
    worst = sorted((loss for loss in losses if loss.size), key=lambda loss: -loss.size)
    percent = 100 * sum(loss.size for loss in worst) / max(size, 1)
    if limit is not None and percent > limit:
        where = some_names([loss.path for loss in worst])
        cause = f"{percent:.3g}% of the shard bytes are lost, in {where}"
        raise LossError(source, f"{cause}, and --max-loss is {limit:g}%", advice)
    if limit == 0 and (cut := [loss.path for loss in losses if loss.uncounted]):
        cause = f"records may be missing from the end of {some_names(cut)}"
        raise LossError(source, f"{cause}, and --max-loss is 0%", advice)
