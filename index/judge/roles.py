"""The one place that decides what a file is.

A scan says only what is in a file. Its role comes from that, from its name, and from the shards
around it. Nothing here does I/O or changes, so any thread may ask.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from enum import Enum
from functools import cached_property
from itertools import chain

from tfrecordfs.index.base.paths import is_inside, join, split, with_folders_above
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.sources.listing import Listing
from tfrecordfs.index.storage.rows import Row

from . import names
from .series import ends_with_place
from .sets import kin_of, purposes_of, set_of, shape_of


class Role(str, Enum):
    """The values are public, as `role` in the JSON report."""

    SHARD = "shard"
    LOST_SHARD = "lost_shard"  # it should be a shard, and has no record that can be served
    LOG = "log"  # an event file, which has records that are no training data
    SIDECAR = "sidecar"  # it describes shards
    STRAY = "stray"  # a reader of the shards beside it would take it for one
    LEFTOVER = "leftover"  # unfinished work of a download or a writer
    OTHER = "other"


class ShardSet:
    def __init__(self) -> None:
        self.paths: list[str] = []
        self.pending = 0  # the bytes of the members that have yet to be scanned
        self.scanned = 0  # how many others there are
        # The rest is about the members that have records.
        self.encodings: set[str] = set()  # those that readers meet
        self.records = 0
        self.filled = 0  # how many members those are
        self.size = 0  # the bytes that their records take in the files

    @property
    def name(self) -> str:
        return set_of(self.paths[0])

    @property
    def has_records(self) -> bool:
        return bool(self.records or self.pending)

    @property
    def likely_records(self) -> int:
        """With those of its pending shards, if they are like the rest."""
        return self.records + (self.pending * self.records // self.size if self.size else 0)

    def add(self, row: Row) -> None:
        self.paths.append(row.path)
        self.pending += row.size * row.pending
        self.scanned += not row.pending
        if row.records:
            self.encodings.add(row.outward_encoding)
            self.records += row.records
            self.filled += 1
            self.size += row.size - row.lost


def leftovers_in(listing: Listing) -> dict[str, str]:
    """Each leftover file, with its diagnosis. Names decide, so that none need be scanned."""
    found = dict.fromkeys(names.unfinished_among(listing.files), "partial_download")
    temporary = temporary_folders_in(listing)
    for folder, children in listing.children.items() if temporary else ():
        inside = (join(folder, name) for name in children if is_inside(folder, temporary))
        found |= {path: "leftover" for path in inside if path in listing.files}
    return found


def temporary_folders_in(listing: Listing) -> set[str]:
    """The outermost ones."""
    found = set(filter(names.is_temporary_folder, listing.folders))
    return {folder for folder in found if not is_inside(split(folder)[0], found)}


class Roles:
    def __init__(self, scanned: Catalog, is_output: Callable[[str], object]) -> None:
        """`is_output` says whether a job has made a file, through a view."""
        self.is_output = is_output
        self.arrays: Collection[str] = ()  # those with a row for each record; `Kinds` finds them
        self._scanned = scanned = scanned.recast({}, scanned.failures)
        rows, failures = scanned.rows, scanned.failures
        maybe_left = scanned.diagnosed("partial_download", "leftover")
        self.leftovers = {row.path for row in maybe_left if not row.verified}
        self.temporary_folders = temporary_folders_in(scanned.listing)
        self.logs = set(filter(names.is_log, chain(rows, failures))) - self.leftovers
        # In this catalog, each file's kind agrees with its role. A lost shard is "unusable".
        self.catalog = scanned.recast(
            {row.path: row for row in chain(self._recast(), self._in_encodings_of_sets())},
            {p: each._replace(is_shard=self._was_shard(p)) for p, each in failures.items()},
        )

    def of(self, path: str) -> Role:
        """For a file that is not in the catalog, this goes by its name alone."""
        (folder, name), row = split(path), self.catalog.rows.get(path)
        if path in self.leftovers or path in self.temporary_folders:
            return Role.LEFTOVER
        if names.is_log(path):
            return Role.LOG
        if (known := row or self.catalog.failures.get(path)) and known.is_shard:
            return Role.SHARD if row and row.kind == "shard" else Role.LOST_SHARD
        if names.is_litter(name):
            return Role.STRAY if folder in self.shard_folders else Role.OTHER
        if names.is_metadata(name) or names.is_offset_index(name) or path in self.arrays:
            return Role.SIDECAR
        is_matched = folder in self.shard_folders and self.matches_glob(path)
        is_needed = is_matched and (names.is_found_by_listing(name) or self.is_other_data(path))
        return Role.STRAY if is_matched and not is_needed else Role.OTHER

    def is_data(self, path: str) -> bool:
        """Whether it is a shard or a lost shard."""
        known = self.catalog.rows.get(path) or self.catalog.failures.get(path)
        return bool(known and known.is_shard) and path not in self.logs

    def matches_glob(self, path: str) -> bool:
        """Whether the shortest usual glob for the shards beside it would match it too."""
        folder, name = split(path)
        return names.matches_glob(name, self.first_words.get(folder, ()))

    def is_doubtful_stray(self, path: str) -> bool:
        """Whether only a glob such as `wiki*` matches it, where `*.tfrecord*` is as likely."""
        folder, name = split(path)
        is_sure = names.matches_glob(name, ()) or purposes_of(names.first_word(name))
        return not (is_sure or folder in self._folders_without_extensions)

    def has_fellows(self, path: str) -> bool:
        """Whether its set has records."""
        return set_of(path) in self._filled_sets

    def is_other_data(self, path: str) -> bool:
        """A shard of ArrayRecord, Parquet or Riegeli. Its own reader has to find it."""
        row = self.catalog.rows.get(path)
        is_one = row and diagnosis_of(row.content).dataset and names.is_shard_name(path)
        return bool(is_one) or names.names_other_format(path)

    def should_be_shard(self, row: Row) -> bool:
        """For a file with no records. A job's own need hold none, whatever it calls them."""
        return self._looks_lost(row) and bool(
            row.known_size or row.was or not self.is_output(row.path)
        )

    def _looks_lost(self, row: Row) -> bool:
        """The less that its name tells, the more its content must."""
        path, content = row.path, diagnosis_of(row.content)
        if path in self.leftovers or row.content in ("special", "apple_double"):
            return False
        if names.is_shard_name(path):
            return not content.dataset or names.says_tfrecord(path)
        if row.lost:  # it starts with a valid header
            return True
        has_fellows = self.has_fellows(path)
        if has_fellows and shape_of(path) != "#":  # a number or a hash alone may name anything
            return not (content.foreign or content.dataset)
        is_empty = not row.size or row.is_empty_stream
        if not (content.failed_copy or row.content == "unknown" or is_empty):
            return False
        if has_fellows or row.known_size or row.was:
            return True
        if names.is_log(path):
            return not is_empty
        if not row.size and not purposes_of(path):  # pipelines write empty markers of any name
            return False
        if names.may_be_saved(path) and names.is_in_saved_folder(path):
            return True
        return shape_of(path) in self._shapes or (row.content != "unknown" and self.resembles(path))

    def resembles(self, path: str) -> bool:
        """Whether its name has anything in common with a shard's, in any folder."""
        if names.names_weights(path) or names.names_other_format(path):
            return False
        is_alike = shape_of(path) in self._shapes or names.extension_of(path) in self._extensions
        return is_alike or names.is_shard_name(path) or ends_with_place(path)

    def shards(self) -> Iterator[Row]:
        """The rows of shards and lost shards, before any content checks."""
        catalog = self.catalog
        for row in catalog.rows.values():
            if row.is_shard and row.path not in self.logs:
                yield catalog.unchecked[row.path] if row.path in catalog.checks else row

    @cached_property
    def sets(self) -> list[ShardSet]:
        """By folder and name. A shard that is left out is still a member, if it is there."""
        catalog, found = self.catalog, defaultdict[str, ShardSet](ShardSet)
        for row in catalog.rows.values():
            if row.is_shard and row.path not in self.logs:
                found[set_of(row.path)].add(row)
        for path in sorted(catalog.failures.keys() & catalog.listing.files.keys()):
            if self.is_data(path):
                found[set_of(path)].paths.append(path)
        return [found[name] for name in sorted(found, key=split)]

    @cached_property
    def shard_folders(self) -> set[str]:
        """The folders in which readers meet a shard, even an empty one."""
        return {split(each.name)[0] for each in self.sets}

    @cached_property
    def folders_above_shards(self) -> set[str]:
        """The top folder, and all that have a shard below them, even one that is left out."""
        failed = (split(path)[0] for path in self.catalog.failures if self.is_data(path))
        return with_folders_above({*self.shard_folders, *failed})

    @cached_property
    def first_words(self) -> dict[str, Counter[str]]:
        """For each folder, the words with which the globs for its shards would start."""
        found = defaultdict[str, Counter[str]](Counter)
        for each in self.sets:
            # TFDS finds its shards by their exact names, and names its other files as it likes.
            if join(folder := split(each.name)[0], names.TFDS_INFO) not in self.catalog.rows:
                found[folder].update(names.first_word(split(path)[1]) for path in each.paths)
        return dict(found)

    def _recast(self) -> Iterator[Row]:
        """The files with no records whose kind, as the scan gave it, is not that of their role."""
        for row in (row for row in self._scanned.rows.values() if not row.records):
            if row.kind == "shard":  # any program may compress nothing
                if row.is_empty_stream and not self.should_be_shard(row):
                    yield row._replace(kind="other", content="compressed", inner="empty")
            elif self.should_be_shard(row):
                yield row._replace(kind="unusable", lost=row.size)
            elif row.lost or row.is_shard:
                yield row._replace(kind="other", lost=0)

    def _was_shard(self, path: str) -> bool:
        """For a file that could not be scanned."""
        is_known = self._scanned.failures[path].is_shard
        return is_known or names.is_shard_name(path) or self.has_fellows(path)

    def _in_encodings_of_sets(self) -> Iterator[Row]:
        """Plain records after a destroyed start may be the stored blocks of a compressed stream.

        Such a shard's readers expect the encoding of its fellows, if those all have the same.
        """
        rows, encodings = self._scanned.rows.values(), defaultdict[object, set[Encoding]](set)
        headless = [row for row in rows if row.headless]
        folders = {split(row.path)[0] for row in headless}
        for row in rows if headless else ():
            if row.records and not row.headless and split(row.path)[0] in folders:
                encodings[set_of(row.path)].add(row.encoding)
                encodings[kin_of(row.path)].add(row.encoding)
        for row in headless:
            if len(theirs := encodings[set_of(row.path)] or encodings[kin_of(row.path)]) == 1:
                yield row._replace(expected=min(theirs))

    @cached_property
    def _filled_sets(self) -> set[str]:
        """The names of the sets that have records."""
        rows = (row for row in self._scanned.rows.values() if row.has_records)
        return {set_of(row.path) for row in rows if row.path not in self.logs}

    @cached_property
    def _folders_without_extensions(self) -> set[str]:
        return {split(name)[0] for name in self._filled_sets if not names.says_tfrecord(name)}

    @cached_property
    def _shapes(self) -> set[str]:
        return set(map(shape_of, self._filled_sets)) - {"#"}

    @cached_property
    def _extensions(self) -> set[str]:
        return set(map(names.extension_of, self._filled_sets)) - {""}
