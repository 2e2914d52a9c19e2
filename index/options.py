"""How a source is indexed, and how much loss is accepted."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .content.checks import Checks
from .judge.limits import Limits


def _never(path: str) -> int:
    return 0


class IndexOptions(NamedTuple):
    folder: str | None = None
    jobs: int | None = None
    rescan: bool = False
    time_budget: float | None = None
    exclude: Sequence[str] = ()
    checks: Checks = Checks()
    frozen: bool = False
    scheduler: str | None = None
    max_loss: float | None = None
    exact: Sequence[str] = ()
    allow_empty: bool = False
    accept_changes: bool = False
    # When a job last made or rewrote a file, in milliseconds of Unix time, or 0 if none has.
    made_at: Callable[[str], int] = _never

    @property
    def limits(self) -> Limits:
        return Limits(self.max_loss, self.exact, self.allow_empty, self.how_to_accept)

    @property
    def how_to_accept(self) -> str:
        """What to do about a shard that was meant to shrink."""
        if self.frozen:
            return "run `tfrecordfs publish --accept-changes`"
        return "pass --accept-changes once"
