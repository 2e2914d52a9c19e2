"""Finds the sidecars that are wrong about the view. The report and the view share the result."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.attributes import Signature
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Row, block_names

from . import pairing, tfds

_SAMPLE_RECORDS, _SAMPLE_BYTES = 50, 16 << 10


class Corrections(NamedTuple):
    missing: list[str]  # shards that TFDS lists, and that are not to be had
    tfds: dict[str, bytes]  # each dataset_info.json with wrong counts, put right
    indexes: list[tuple[Row, Row]]  # each offset index that no longer fits, with its shard


class Corrector:
    """It remembers what it reads, because a mount asks again whenever any one file changes."""

    def __init__(self, tree: Tree, read_block: BlockReader) -> None:
        self._tree = tree
        self._read_block = read_block
        self._heads: dict[str, tuple[Signature, bytes]] = {}  # by path
        self._first_sizes: dict[str, list[int]] = {}  # by the names of a shard's map blocks

    def find(self, catalog: Catalog) -> Corrections:
        found = Corrections([], {}, list(self._outdated_indexes(catalog)))
        paths = [*(row.path for row in catalog.non_shards), *catalog.failures]
        for path in sorted(filter(tfds.is_info, paths)):
            content = self._head(catalog, path, tfds.LARGEST)
            missing, corrected = tfds.audit(path, content, catalog.rows)
            found.missing.extend(missing)
            if corrected and path in catalog.rows:  # else it is not served at all
                found.tfds[path] = corrected
        return found

    def _outdated_indexes(self, catalog: Catalog) -> Iterator[tuple[Row, Row]]:
        """An index that lists only a part of an intact shard still fits it."""
        indexes = [row for row in catalog.non_shards if row.content == "offset_index"]
        for index, shard in pairing.pair(indexes, catalog.rows.every()) if indexes else ():
            if shard.skips or index.listed_bytes > shard.kept:
                beside = split(index.path)[0] == split(shard.path)[0]
                if beside or not shard.records or self._describes(catalog, index, shard):
                    yield index, shard

    def _describes(self, catalog: Catalog, index: Row, shard: Row) -> bool:
        if shard.map_blocks not in self._first_sizes:
            blocks = (self._read_block(shard, name) for name in block_names(shard.map_blocks))
            segments = (segment for data in blocks for segment in map_blocks.segments(data))
            sizes = (size for segment in segments for _, size, _ in segment.records())
            self._first_sizes[shard.map_blocks] = list(islice(sizes, _SAMPLE_RECORDS))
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
