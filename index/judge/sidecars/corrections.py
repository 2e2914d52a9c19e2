"""Finds the sidecars that are wrong about the view. The report and the view share the result."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.judge import names
from tfrecordfs.index.judge.roles import Roles
from tfrecordfs.index.records.scanner import END
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.attributes import Signature
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.index.storage.segment_map import SegmentMap

from . import pairing, saved, tfds

_SAMPLE_RECORDS, _SAMPLE_BYTES = 50, 16 << 10


class Corrections(NamedTuple):
    splits: list[tfds.Split]
    indexed: set[str]  # the shards that have an offset index
    missing: list[str]  # shards that TFDS lists, and that are not to be had
    stated: dict[str, int]  # how many records metadata gives the shards that may have lost some
    tfds: dict[str, bytes]  # each dataset_info.json with wrong counts, put right
    saved: dict[str, bytes]  # the same for the metadata of saved datasets
    # Each offset index that is served anew, with its shard, and the offset up to which it lists.
    indexes: list[tuple[Row, Row, int]]
    unfit_indexes: list[str]  # those that are not right about their shards even in the source
    unusable_tfds: dict[str, str]  # each dataset_info.json that is spoilt, and how
    # Where metadata counts several shards together: how many records, and the paths of the shards.
    shortfalls: dict[str, tuple[int, set[str]]]


class Corrector:
    """It remembers what it reads, because a mount asks again whenever any one file changes."""

    def __init__(self, tree: Tree, read_block: BlockReader) -> None:
        self._tree = tree
        self._read_block = read_block
        self._heads: dict[str, tuple[Signature, bytes]] = {}  # by path
        self._first_sizes: dict[str, list[int]] = {}  # by the names of a shard's map blocks
        self._record_starts: dict[tuple[str, int], bool] = {}  # by those, and an offset

    def find(
        self, roles: Roles, catalog: Catalog, keeps_counts: Callable[[tfds.Split], bool]
    ) -> Corrections:
        """`catalog` has the rows that the sidecars are to describe."""
        found = Corrections([], set(), [], {}, {}, {}, [], [], {}, {})
        self._add_indexes(roles, catalog, found)
        for path in sorted({*catalog.without_records(), *catalog.failures} - roles.leftovers):
            if (name := split(path)[1]) == names.TFDS_INFO:
                self._add_tfds(roles, path, self._audit(roles, catalog, path, keeps_counts), found)
            elif name == names.SAVED_METADATA and path in catalog.rows:
                self._add_saved(catalog, path, found)
        return found

    def _audit(
        self, roles: Roles, catalog: Catalog, path: str, keeps_counts: Callable[[tfds.Split], bool]
    ) -> tfds.Audit:
        content = self._head(catalog, path, tfds.LARGEST + 1)
        try:
            return tfds.audit(path, content, catalog, keeps_counts)
        except Error as error:
            if split(path)[0] not in roles.folders_above_shards:
                return tfds.Audit([], [], {}, [])  # other programs use this name too
            raise Error(join(self._tree.root, path), error.cause, error.advice) from None

    def _add_tfds(self, roles: Roles, path: str, audit: tfds.Audit, found: Corrections) -> None:
        found.splits.extend(audit.splits)
        found.missing.extend(audit.missing)
        found.stated.update(audit.stated)
        if audit.renumbered:
            records, shards = zip(*audit.renumbered, strict=True)
            found.shortfalls[path] = sum(records), set(chain(*shards))
        if audit.fault and split(path)[0] in roles.shard_folders:
            found.unusable_tfds[path] = audit.fault
        if audit.corrected and path in roles.catalog.rows:  # else it is not served at all
            found.tfds[path] = audit.corrected

    def _add_saved(self, catalog: Catalog, path: str, found: Corrections) -> None:
        metadata = saved.parse(content := self._head(catalog, path, saved.LARGEST))
        children, run = catalog.listing.children, join(split(path)[0], metadata.run)
        folders = [join(run, name) for name in children.get(run, ())]
        paths = (join(folder, name) for folder in folders for name in children.get(folder, ()))
        rows = filter(None, map(catalog.rows.get, paths))
        shards = [row for row in rows if row.is_shard or row.content == "snappy"]
        is_counted = all(row.is_shard or row.listed_records for row in shards)
        if not (shards and metadata.width and is_counted):
            return
        elements = sum(row.readable_records for row in shards) // metadata.width
        if elements < metadata.elements:
            found.saved[path] = saved.with_count(content, elements)
            written = metadata.elements * metadata.width
            # The count is of all shards together, so it can't say which of several is short.
            if shards[1:] or not shards[0].is_shard:
                found.shortfalls[run] = written, {row.path for row in shards}
            else:
                found.stated[shards[0].path] = written

    def _add_indexes(self, roles: Roles, catalog: Catalog, found: Corrections) -> None:
        for index, unchecked in pairing.pair(pairing.indexes_in(catalog), roles.shards()):
            shard = catalog.rows[unchecked.path]
            found.indexed.add(shard.path)
            listed = index.listed_records, index.listed_bytes
            if not (shard.skips or shard.stand_ins) and listed == (shard.records, shard.kept):
                continue
            is_a_part = self._stops_at_a_record(index, shard)
            if is_a_part and not shard.skips:
                continue
            beside = split(index.path)[0] == split(shard.path)[0]
            can_tell = shard.records and index.listed_records and not beside
            is_its_own = not can_tell or self._describes(catalog, index, shard)
            if is_its_own:
                found.indexes.append((index, shard, index.listed_bytes if is_a_part else END))
            stops_early = not is_a_part and index.listed_records < shard.records
            if shard.records and (stops_early or not shard.skips or not is_its_own):
                found.unfit_indexes.append(index.path)

    def _stops_at_a_record(self, index: Row, shard: Row) -> bool:
        """Then it was meant to list a part. A tool that met damage stops at or just after it."""
        end = index.listed_bytes
        if not 0 < index.listed_records < shard.records:
            return False
        if (key := (shard.map_blocks, end)) not in self._record_starts:
            segments = SegmentMap(shard, self._read_block)
            number = bisect_right(segments.offsets, end) - 1
            records = segments.segment(number).records() if number >= 0 else ()
            before = sum(segments[number - 1][:2]) if number > 0 else 0
            follows_a_skip = number >= 0 and before < segments.offsets[number] == end
            self._record_starts[key] = not follows_a_skip and any(at == end for at, _, _ in records)
        return self._record_starts[key]

    def _describes(self, catalog: Catalog, index: Row, shard: Row) -> bool:
        if shard.map_blocks not in self._first_sizes:
            blocks = (self._read_block(shard, name) for name in block_names(shard.map_blocks))
            first = map_blocks.first_records(blocks, _SAMPLE_RECORDS)
            self._first_sizes[shard.map_blocks] = [size for size, _ in first]
        head = self._head(catalog, index.path, _SAMPLE_BYTES)
        return pairing.sizes_agree(index, head, self._first_sizes[shard.map_blocks])

    def _head(self, catalog: Catalog, path: str, most: int) -> bytes:
        """The start of a file. It is empty if the file is no longer the one that was listed."""
        if (listed := catalog.listing.files.get(path)) is None:
            return b""
        if (known := self._heads.get(path)) and known[0].matches(listed.signature):
            return known[1]
        with suppress(OSError), SourceFile(self._tree.locate(path)) as file:
            data = bytes(read(file, 0, min(file.size, most)))
            if file.stat.signature.matches(listed.signature) and not file.changed():
                self._heads[path] = listed.signature, data
                return data
        return b""
