"""The source at one moment: every file's attributes, and what is known of its content.

A catalog never changes, so any thread may ask it. It holds what was observed, and what that means
is for `judge` to say.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from typing import Literal, NamedTuple, cast

from .sources.attributes import Stat
from .sources.listing import Listing
from .storage.rows import Amendment, CheckResult, Row


class Failure(NamedTuple):
    """A file that is left out of the view. It is never stored, so the next run tries again.

    An "unreadable" one would not give its bytes. The others come from a published index: an
    "unindexed" file is not as the index describes it, and an "absent" shard is only in the index.
    """

    path: str
    size: int
    kind: Literal["unreadable", "unindexed", "absent"]
    cause: str
    is_shard: bool = False  # it was seen to hold records, or the judge takes it for a shard


class History(NamedTuple):
    """How a run found the source, compared with the index."""

    scanned: int = 0  # files that were read
    former: Mapping[str, Row] = {}  # the stored rows of files that are absent or have failed
    gone: Collection[str] = ()  # the absent files that are not merely out of sight
    amendments: Mapping[str, Amendment] = {}  # those of earlier runs, which may no longer fit


class Catalog:
    def __init__(
        self,
        listing: Listing,
        rows: Mapping[str, Row],
        failures: Mapping[str, Failure],
        history: History = History(),  # noqa: B008
        checks: Mapping[str, CheckResult] | None = None,
    ) -> None:
        """Each listed file has either a row or a failure."""
        self.listing = listing
        self.failures = failures
        self.scanned, self.former, self.gone, self.amendments = history
        self.checks = checks or {}
        self.unchecked = rows  # as they are stored
        checked = {path: rows[path] for path in sorted(rows)}
        checked |= {path: each.applied_to(rows[path]) for path, each in self.checks.items()}
        self._checked: Mapping[str, Row] = checked
        self.rows: Mapping[str, Row] = checked  # sorted by path

    def recast(self, rows: Mapping[str, Row], failures: Mapping[str, Failure]) -> "Catalog":
        """The same, as the judge sees it. These rows replace those of any earlier call."""
        twin = copy(self)
        twin._checked = _flat(self._checked)  # the judge goes over them many times
        twin.rows, twin.failures = _flat(_with(twin._checked, rows)), failures
        return twin

    def serving(self, rows: Mapping[str, Row]) -> "Catalog":
        """The same, as a view has it: with these rows in place of those that were scanned."""
        twin = copy(self)
        twin.rows = _with(self.rows, rows)
        return twin

    def replacing(self, *files: tuple[Row, Stat]) -> "Catalog":
        """A catalog with other versions of some files. Their rows have had their content checks."""
        twin, rows = copy(self), {row.path: row for row, _ in files}
        listed = self.listing.files
        if stats := {row.path: found for row, found in files if found != listed[row.path]}:
            twin.listing = self.listing._replace(files=listed | stats)
        twin.checks = {path: each for path, each in self.checks.items() if path not in rows}
        twin.unchecked, twin.rows = _with(self.unchecked, rows), _with(self.rows, rows)
        twin._checked = _with(self._checked, rows)
        return twin

    def pending(self) -> list[Row]:
        """The files that are only presumed to be shards, because a job has not waited for them."""
        return [row for row in self.rows.values() if row.pending]

    def without_records(self) -> Iterator[str]:
        """The paths of the files that hold no shard's records."""
        return (path for path, row in self.rows.items() if row.kind != "shard")

    def lossy(self) -> list[Row]:
        """The shards that have skipped ranges, are unusable, or have shrunk."""
        found = (e for e in self.rows.values() if e.skips or e.known_size or e.kind == "unusable")
        return [row for row in found if row.is_shard]

    def patched(self) -> list[Row]:
        """The shards in which some damage is undone."""
        return [row for row in self.rows.values() if row.patches]

    def diagnosed(self, *contents: str) -> list[Row]:
        """The files with one of these keys of `DIAGNOSES`."""
        return [row for row in self.rows.values() if row.content and row.content in contents]

    @property
    def records(self) -> int:
        return sum(row.records for row in self.rows.values())


def _with(rows: Mapping[str, Row], new: Mapping[str, Row]) -> Mapping[str, Row]:
    """A few rows are laid over the rest, because a job may replace one at each of its opens."""
    if not new:
        return rows
    top, rest = rows.maps if isinstance(rows, ChainMap) else ({}, cast(dict[str, Row], rows))
    both = ChainMap(top := {**top, **new}, rest)
    return both if len(top) ** 2 < len(rest) else _flat(both)


def _flat(rows: Mapping[str, Row]) -> Mapping[str, Row]:
    return {**rows.maps[1], **rows.maps[0]} if isinstance(rows, ChainMap) else rows
