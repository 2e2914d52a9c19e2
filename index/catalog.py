"""The source at one moment: every file's attributes, and what is known of its content.

A catalog never changes, so any thread may ask it. Its rows are kept as columns (see `table`), and
its named queries go over those without making an object for each file. It holds what was observed.
What that means is for `judge` to say.
"""

from collections.abc import Collection, Iterator, Mapping
from copy import copy
from itertools import compress
from operator import add
from typing import Literal, NamedTuple

from .base.table import Table
from .sources.attributes import Stat
from .sources.listing import Listing
from .storage.rows import CheckResult, Row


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


class Catalog:
    def __init__(
        self,
        listing: Listing,
        rows: Table[Row],
        failures: Mapping[str, Failure],
        history: History = History(),  # noqa: B008
        checks: Mapping[str, CheckResult] | None = None,
    ) -> None:
        """Each listed file has either a row or a failure."""
        self.listing = listing
        self.failures = failures
        self.scanned, self.former, self.gone = history
        self.checks = checks or {}
        self.unchecked = rows  # as they are stored
        self._checked = rows.changed({p: e.applied_to(rows[p]) for p, e in self.checks.items()})
        self._recast: Mapping[str, Row] = {}
        self.rows = self._checked

    def recast(self, rows: Mapping[str, Row], failures: Mapping[str, Failure]) -> "Catalog":
        """The same, as the judge sees it. These rows replace those of any earlier call."""
        twin = copy(self)
        twin.rows, twin._recast, twin.failures = self._checked.changed(rows), rows, failures
        return twin

    def replacing(self, row: Row, found: Stat) -> "Catalog":
        """A catalog with another version of one file. `row` has had its content checks."""
        listing = self.listing._replace(files=self.listing.files.changed({row.path: found}))
        history = History(self.scanned, self.former, self.gone)
        checks = {path: each for path, each in self.checks.items() if path != row.path}
        rows = self.unchecked.changed({row.path: row})
        recast = {path: each for path, each in self._recast.items() if path != row.path}
        return Catalog(listing, rows, {}, history, checks).recast(recast, self.failures)

    def without_records(self) -> Iterator[str]:
        """The paths of the files that hold no shard's records. Sorted."""
        return self.rows.passing("kind", "shard".__ne__)

    def lossy(self) -> list[Row]:
        """The files that have skipped ranges, are unusable, or have shrunk. By path."""
        rows = self.rows
        paths = rows.where("skips") | rows.where("kind", "unusable".__eq__)
        found = (rows[path] for path in sorted(paths | rows.where("known_size")))
        return [row for row in found if row.is_shard]

    def diagnosed(self, *contents: str) -> list[Row]:
        """The files with one of these keys of `DIAGNOSES`. By path."""
        return [self.rows[path] for path in self.rows.passing("content", contents.__contains__)]

    def other_files(self) -> tuple[int, int]:
        """How many files are of the kind "other", and their size."""
        are_other = list(map("other".__eq__, self.rows.column("kind")))
        return sum(are_other), sum(compress(self.rows.column("size"), are_other))

    def total(self, field: Literal["size", "records"]) -> int:
        """The sum over all rows."""
        return sum(self.rows.column(field))

    def scan_times(self) -> list[int]:
        return list(filter(None, self.rows.column("verified")))

    def identities(self) -> Iterator[tuple[str, str, str, str, int]]:
        """For a fingerprint: each row's path, kind, map blocks and size. Sorted."""
        return self.rows.in_order("kind", "map_blocks", "file_crcs", "size")

    def shard_maps(self) -> list[str]:
        """For each shard, its path and the names of its map blocks as one text. Sorted."""
        maps = list(self.rows.column("map_blocks"))
        return sorted(compress(map(add, self.rows, maps), maps))
