"""The kind of each set, which decides what a lost record of it becomes.

| kind     | a lost record                                                        |
|----------|----------------------------------------------------------------------|
| ordinary | It is dropped, or gets a stand-in if a reader may hold its offsets.  |
| in step  | Its place is dropped from every twin, or from its whole element.     |
| TFDS     | It gets a stand-in from the same slice, and the metadata stays.      |
| exact    | It is refused.                                                       |

Where several fit, the last wins. Any thread may ask.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol

from tfrecordfs.index.base.paths import Globs, split
from tfrecordfs.index.base.text import count, quote, some_names
from tfrecordfs.index.judge.limits import Limits
from tfrecordfs.index.judge.sets import is_for_evaluation, set_of
from tfrecordfs.index.judge.sidecars.tfds import Slices, Split
from tfrecordfs.index.judge.verdicts import Verdicts
from tfrecordfs.index.storage.rows import Amendment, Row

from . import arrays
from .counts import counted
from .positions import Keys, Position, Positions


class Kind(str, Enum):
    """The values are public, as `kind` in the JSON report's sets."""

    ORDINARY = "ordinary"
    IN_STEP = "in_step"
    TFDS = "tfds"
    EXACT = "exact"


class Ruling(NamedTuple):
    kind: Kind = Kind.ORDINARY
    reason: str = ""  # a clause about the set


class Tie(NamedTuple):
    """What the other sources of a job make of a shard; see `together`."""

    ruling: Ruling
    lined_up: str | None = None  # if it has a twin there: its `map_blocks` when they were compared
    amendment: Amendment | None = None  # the one that keeps it in step
    written: int | None = None  # how many records it had, if a twin tells


class Glimpses(Protocol):
    """What the judge has to know of the content of a few files."""

    def keys(self, shard: Row) -> Keys | None:
        """None if the shard can't be read."""

    def lengths(self, array: Row) -> Sequence[int]:
        """How many rows each NumPy array in a file has."""


class Kinds:
    def __init__(
        self, verdicts: Verdicts, limits: Limits, glimpses: Glimpses, ties: Mapping[str, Tie]
    ) -> None:
        self._verdicts, self._roles, self.ties = verdicts, verdicts.roles, ties
        self._limits, self.missing = limits, verdicts.missing
        self.named = Globs(limits.exact)
        self._splits = {path: each for each in verdicts.corrections.splits for path in each.paths}
        self._missing = defaultdict[str, list[str]](list)
        absent = verdicts.catalog.failures.keys() - verdicts.catalog.listing.files.keys()
        for path in (*verdicts.missing, *filter(self._roles.is_data, absent)):
            self._missing[set_of(path)].append(path)
        self._sets = {each.name: each for each in self._roles.sets}
        self._outputs: dict[str, bool] = {}  # by the name of a set
        found = arrays.beside_shards(self._roles)
        folders = {split(row.path)[0] for row in found}
        near = (name for name in self._sets if split(name)[0] in folders)
        beside = (counted(name, self._members(name), verdicts) for name in near)
        self.arrays = arrays.pair(found, glimpses.lengths, beside)
        self._roles.arrays = self.arrays.paths
        free = () if limits.all_ordinary else filter(self._may_have_twins, self._sets)
        self._positions = Positions(verdicts, {e: self._members(e) for e in free}, glimpses.keys)
        self.undecided = self._positions.undecided  # shards that may be twins, unless scans say no

    def of(self, path: str) -> Ruling:
        """For a shard, even a missing one. --exact may name only some shards of a set."""
        if path in self.named:
            return Ruling(Kind.EXACT, "--exact names it")
        if tie := self.ties.get(path):
            return tie.ruling
        name, row = set_of(path), self._roles.catalog.rows.get(path)
        if self.is_limited(path) and (why := self._why_exact(name)):
            return Ruling(Kind.EXACT, why)
        if self.is_limited(path) and (listed := self._splits.get(path)):
            return Ruling(Kind.TFDS, f"{quote(listed.metadata)} counts its records")
        if row and row.saved:
            return Ruling(Kind.IN_STEP, "it is a saved dataset, with a record for each tensor")
        if others := list(islice(self._positions.twins_of(path), 4)):
            return Ruling(Kind.IN_STEP, f"it has a record for each one of {some_names(others)}")
        return Ruling()

    def of_set(self, name: str) -> Ruling:
        paths = self._sets[name].paths
        named = [path for path in paths if path in self.named] if self.named else []
        if named and len(named) < len(paths):
            return Ruling(Kind.EXACT, f"--exact names {count(len(named), 'shard')} of it")
        return self.of(next((path for path in paths if path in self._splits), paths[0]))

    def is_limited(self, path: str) -> bool:
        """Whether the defaults hold for its set, as they do unless --allow-loss matches that.

        Nor do they hold for a job's own output, which a kill may cut and the next run writes again.
        """
        name = set_of(path)
        return not (self._limits.all_ordinary or name in self._allowed or self._is_output(name))

    def allows_stand_ins(self, path: str) -> bool:
        """Anywhere else a stand-in would be a wrong pair, a wrong event or a wrong measurement."""
        is_free = self.of(path).kind in (Kind.ORDINARY, Kind.TFDS)
        return is_free and not (path in self._roles.logs or is_for_evaluation(path))

    def split_of(self, path: str) -> Split | None:
        """The TFDS split that lists a shard, whatever its kind."""
        return self._splits.get(path)

    def slices_of(self, path: str) -> Slices:
        found = self._splits.get(path)
        return found.slices(path) if found and self.is_limited(path) else Slices()

    def keeps_counts(self, listed: Split) -> bool:
        """Whether the view has as many records in each shard as TFDS counts, or else is refused."""
        is_excluded = self._verdicts.context.is_excluded
        return all(self.is_limited(path) and not is_excluded(path) for path in listed.paths)

    def position_of(self, path: str) -> Position | None:
        return self._positions.of(path)

    @cached_property
    def _allowed(self) -> set[str]:
        globs = Globs(self._limits.allow_loss)
        names = self._sets.keys() | self._missing.keys() if globs else ()
        return {name for name in names if any(path in globs for path in self._members(name))}

    def _members(self, name: str) -> list[str]:
        present = self._sets[name].paths if name in self._sets else ()
        return [*present, *self._missing.get(name, ())]

    def _is_output(self, name: str) -> bool:
        if name in self._sets and name not in self._outputs:
            self._outputs[name] = bool(self._roles.is_output(self._sets[name].paths[0]))
        return self._outputs.get(name, False)

    def _why_exact(self, name: str) -> str:
        if array := self.arrays.of_sets.get(name):
            return f"{quote(array)} has a row for each record"
        if is_for_evaluation(name) and len(self._sets) > (name in self._sets):
            return "it is named for evaluation or prediction"
        return ""

    def _may_have_twins(self, name: str) -> bool:
        """A refusal offers --allow-loss for an exact set, and that must not shift its pairs."""
        row = self._roles.catalog.rows.get(first := self._sets[name].paths[0])
        is_taken = first in self._splits or (row and row.saved) or not self._sets[name].has_records
        is_allowed = name in self._allowed and not self._why_exact(name)
        return not (is_taken or is_allowed or self._is_output(name))
