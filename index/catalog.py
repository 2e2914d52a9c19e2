"""The source at one moment: every file's attributes, and what is known of its content.

A catalog never changes, so any thread may ask it. Its rows are kept as columns (see `table`), and
its named queries go over those without making an object for each file.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Literal, NamedTuple

from .base.table import Table
from .classify.names import is_shard_name
from .classify.sets import group_into_sets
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
    known_shard: bool = False  # whether it was seen to hold records

    @property
    def lost(self) -> int:
        return self.size if self.known_shard else 0

    @property
    def is_shard(self) -> bool:
        """Whether it was meant to be one."""
        return self.lost > 0 or is_shard_name(self.path)


class ShardSet(NamedTuple):
    folder: str
    name: str
    paths: list[str]
    records: int
    encodings: set[str]  # those that readers meet in the shards that have records


class Catalog:
    def __init__(
        self, listing: Listing, rows: Table[Row], failures: Mapping[str, Failure], scanned: int = 0
    ) -> None:
        """Each listed file has either a row or a failure. `scanned` counts those just read."""
        self.listing = listing
        self.rows = self.unchecked = rows  # after content checks, and before them
        self.failures = failures
        self.scanned = scanned
        self.checks: Mapping[str, CheckResult] = {}

    def with_checks(self, checks: Mapping[str, CheckResult]) -> "Catalog":
        rows = self.rows.changed({p: each.applied_to(self.rows[p]) for p, each in checks.items()})
        checked = Catalog(self.listing, rows, self.failures, self.scanned)
        checked.unchecked, checked.checks = self.rows, checks
        return checked

    def replacing(self, row: Row, found: Stat) -> "Catalog":
        """A catalog with another version of one file. `row` has had its content checks."""
        listing = self.listing._replace(files=self.listing.files.changed({row.path: found}))
        return Catalog(listing, self.rows.changed({row.path: row}), self.failures)

    @cached_property
    def non_shards(self) -> list[Row]:
        """The rows of unusable and other files, by path."""
        return self._rows_of(self.rows.where("kind", lambda kind: kind != "shard"))

    @cached_property
    def salvaged(self) -> list[Row]:
        """The shards that lost something, by path."""
        return self._rows_of(self.rows.where("skips"))

    def total(self, field: Literal["size", "records", "lost"]) -> int:
        """The sum over all rows."""
        return sum(self.rows.column(field))

    def scan_times(self) -> list[int]:
        return list(filter(None, self.rows.column("verified")))

    def identities(self) -> Iterator[tuple[str, str, str, str, int]]:
        """For a fingerprint: each row's path, kind, map blocks and size."""
        fields = ("path", "kind", "map_blocks", "file_crcs", "size")
        return zip(*map(self.rows.column, fields), strict=True)

    def sets(self) -> Iterator[ShardSet]:
        """By folder and name. A shard that is left out is still a member, if it is there."""
        files, folders = self.listing.files, self.listing.folders
        failed = [path for path, each in self.failures.items() if each.is_shard]
        paths = [*self.rows, *(path for path in sorted(failed) if path in files or path in folders)]
        others = {row.path for row in self.non_shards if not row.is_shard}
        columns = [paths, *map(self.rows.column, ("records", "encoding", "expected"))]
        for (folder, name), runs in sorted(group_into_sets(paths, others).items()):
            # The failures come last, where the rows' columns have already ended.
            members, records, *both = (_gather(each, runs) for each in columns)
            used = set(compress(zip(*both, strict=True), records))
            encodings = {expected if own == "none" else own for own, expected in used}
            yield ShardSet(folder, name, members, sum(records), encodings)

    def _rows_of(self, paths: set[str]) -> list[Row]:
        return [self.rows[path] for path in sorted(paths)]


def _gather(column: Sequence[Any], runs: list[slice]) -> list[Any]:
    values: list[Any] = []
    for run in runs:
        values += column[run]
    return values
