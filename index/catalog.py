"""The source at one moment: every file's attributes, and what is known of its content.

A catalog never changes, so any thread may ask it. Its rows are kept as columns (see `table`), and
its named queries go over those without making an object for each file.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from operator import add, countOf
from typing import Any, Literal, NamedTuple

from .base.paths import split
from .base.table import Table
from .classify.diagnoses import diagnosis_of
from .judge.leftovers import temporary_folders
from .judge.names import containing, is_shard_name
from .judge.sets import group_into_sets, kin_of, set_of
from .records.inflate import Encoding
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
    filled: int  # how many shards have records
    size: int  # the bytes that those take in their files


class History(NamedTuple):
    """How a run found the source, compared with the index."""

    scanned: int = 0  # files that were read
    former: Mapping[str, Row] = {}  # the stored rows of files that are absent or have failed
    gone: Collection[str] = ()  # the absent files that are not merely out of sight


class _NonShards:
    """The rows of unusable and other files, by path. There may be too many to hold as objects."""

    def __init__(self, rows: Table[Row]) -> None:
        self._rows = rows
        self._count = len(rows) - countOf(rows.column("kind"), "shard")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return map(self._rows.__getitem__, self._rows.passing("kind", "shard".__ne__))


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
        self.rows = rows.changed({p: each.applied_to(rows[p]) for p, each in self.checks.items()})
        self.rows = self.rows.changed(self._in_the_encodings_of_their_sets())

    def replacing(self, row: Row, found: Stat) -> "Catalog":
        """A catalog with another version of one file. `row` has had its content checks."""
        listing = self.listing._replace(files=self.listing.files.changed({row.path: found}))
        history = History(self.scanned, self.former, self.gone)
        checks = {path: each for path, each in self.checks.items() if path != row.path}
        rows = self.unchecked.changed({row.path: row})
        return Catalog(listing, rows, self.failures, history, checks)

    @cached_property
    def non_shards(self) -> _NonShards:
        return _NonShards(self.rows)

    @cached_property
    def spoilt(self) -> list[Row]:
        """Those of `non_shards` that may stand where a shard or a sidecar should be, by path."""
        paths = self.rows.where("kind", "unusable".__eq__) | self.rows.where("lost")
        paths |= self.rows.where("content", lambda key: diagnosis_of(key).failed_copy)
        return [row for row in self._rows_of(paths) if row.kind != "shard"]

    @cached_property
    def offset_indexes(self) -> list[Row]:
        return self._rows_of(self.rows.where("content", "offset_index".__eq__))

    @cached_property
    def shard_folders(self) -> set[str]:
        """The folders in which readers meet a shard, even an empty one."""
        return {split(path)[0] for path in self.rows.passing("kind", "other".__ne__)}

    @cached_property
    def folders_above_shards(self) -> set[str]:
        """The top folder, and all that have a shard below them, even one that is left out."""
        failed = (split(path)[0] for path, each in self.failures.items() if each.is_shard)
        return with_folders_above({*self.shard_folders, *failed})

    def non_shards_named(self, pattern: re.Pattern[str]) -> list[Row]:
        """Those in whose paths a match starts, as for `containing`. By path."""
        return self._rows_of(containing(pattern, self.rows.passing("kind", "shard".__ne__)))

    def other_files(self) -> tuple[int, int]:
        """How many files are of the kind "other", and their size."""
        are_other = list(map("other".__eq__, self.rows.column("kind")))
        return sum(are_other), sum(compress(self.rows.column("size"), are_other))

    @cached_property
    def salvaged(self) -> list[Row]:
        """The shards that lost something, by path."""
        return self._rows_of(self.rows.where("skips"))

    @property
    def shrunk(self) -> set[str]:
        """The shards that were larger when they were indexed before."""
        return self.rows.where("known_size")

    @cached_property
    def temporary_folders(self) -> set[str]:
        return set(temporary_folders(self.listing.folders))

    @cached_property
    def leftovers(self) -> set[str]:
        """The files that were never scanned, because a download or a writer left them behind."""
        kinds = ("partial_download", "leftover")
        rows = self._rows_of(self.rows.where("content", kinds.__contains__))
        return {row.path for row in rows if row.kind != "shard" and not row.verified}

    def total(self, field: Literal["size", "records", "lost"]) -> int:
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

    def sets(self) -> Iterator[ShardSet]:
        """By folder and name. A shard that is left out is still a member, if it is there."""
        files, folders = self.listing.files, self.listing.folders
        failed = [path for path, each in self.failures.items() if each.is_shard]
        are_shards = list(map("other".__ne__, self.rows.column("kind")))
        fields = ("path", "records", "size", "lost", "encoding", "expected")
        columns = [list(compress(self.rows.column(field), are_shards)) for field in fields]
        columns[0] += (path for path in sorted(failed) if path in files or path in folders)
        for (folder, name), runs in sorted(group_into_sets(columns[0]).items()):
            # The failures come last, where the rows' columns have already ended.
            members, records, sizes, lost, *both = (_gather(each, runs) for each in columns)
            used = set(compress(zip(*both, strict=True), records))
            encodings = {expected if own == "none" else own for own, expected in used}
            filled, size = len(records) - records.count(0), sum(sizes) - sum(lost)
            yield ShardSet(folder, name, members, sum(records), encodings, filled, size)

    def _in_the_encodings_of_their_sets(self) -> dict[str, Row]:
        """Plain records after a destroyed start may be the stored blocks of a compressed stream.

        Such a shard's readers expect the encoding of its fellows, if those all have the same.
        """
        if not (headless := self.rows.where("headless")):
            return {}
        folders = {os.path.dirname(path) for path in headless}
        encodings = defaultdict[object, set[Encoding]](set)
        columns = zip(self.rows, *map(self.rows.column, ("records", "encoding")), strict=True)
        # Names are slow to parse, and where everything is plain there is nothing to change.
        if {*self.rows.column("encoding"), *self.rows.column("expected")} != {"none"}:
            for path, records, encoding in columns:
                if records and path not in headless and os.path.dirname(path) in folders:
                    encodings[set_of(path)].add(encoding)
                    encodings[kin_of(path)].add(encoding)
        changes = {}
        for path in headless:
            if len(theirs := encodings[set_of(path)] or encodings[kin_of(path)]) == 1:
                changes[path] = self.rows[path]._replace(expected=min(theirs))
        return changes

    def _rows_of(self, paths: set[str]) -> list[Row]:
        return [self.rows[path] for path in sorted(paths)]


def with_folders_above(folders: Iterable[str]) -> set[str]:
    found = {""}
    for first in folders:
        folder = first
        while folder not in found:
            found.add(folder)
            folder = split(folder)[0]
    return found


def _gather(column: Sequence[Any], runs: list[slice]) -> list[Any]:
    values: list[Any] = []
    for run in runs:
        values += column[run]
    return values
