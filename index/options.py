"""How a source is indexed, and how much loss is accepted."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .base.errors import Malformed
from .content.checks import Checks
from .judge.kinds.kinds import Tie
from .judge.limits import Limits
from .storage.rows import Terms

_TERMS = ("exclude", "allow_loss", "allow_empty", "max_loss")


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
    allow_loss: Sequence[str] = ()
    allow_empty: bool = False
    published_max_loss: float | None = None
    all_ordinary: bool = False  # for commands that are about single files, or about the raw ones
    on_damage: str = "substitute"  # this and the next are the view's, and hold for stored stand-ins
    max_stand_ins: float = 1.0
    accept_changes: bool = False
    # If the scan would take more seconds than this, the shards that can wait are left pending.
    patience: float | None = None
    awaited: Collection[str] = ()  # those that must not be, whatever the judge says of them
    is_one_of_several: bool = False  # sources of a job
    ties: Mapping[str, Tie] = {}  # by path: what those others make of its shards
    # When a job last made or rewrote a file, in milliseconds of Unix time, or 0 if none has.
    made_at: Callable[[str], int] = _never

    @property
    def limits(self) -> Limits:
        return Limits(*(getattr(self, name) for name in Limits._fields))

    @property
    def terms(self) -> Terms:
        """What a published index remembers of these."""
        return Terms("", json.dumps({name: getattr(self, name) for name in _TERMS}))

    def under(self, terms: Terms | None) -> "IndexOptions":
        """With all that the publisher of a frozen index allowed."""
        if terms is None:
            return self
        try:
            exclude, allow_loss, allow_empty, most = map(json.loads(terms.options).get, _TERMS)
            return self._replace(
                exclude=[*self.exclude, *map(str, exclude)],
                allow_loss=[*self.allow_loss, *map(str, allow_loss)],
                allow_empty=self.allow_empty or bool(allow_empty),
                published_max_loss=None if most is None else float(most),
            )
        except (ValueError, TypeError, AttributeError):
            raise Malformed("its publisher's options can't be read") from None

    @property
    def how_to_accept(self) -> str:
        """What to do about a shard that was meant to shrink."""
        if self.frozen:
            return "run `tfrecordfs publish --accept-changes`"
        return "pass --accept-changes once"
