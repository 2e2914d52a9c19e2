"""The findings about files that describe shards, and are wrong about them."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.paths import join, split, within
from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.dataset import Dataset, Snapshot
from tfrecordfs.index.judge.sets import family_of
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sidecars import pairing, tfds
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from .findings import Code, Finding

_HADOOP_HEADER = 8
_TFDS_SHARD = re.compile(r"\.tfrecord-\d+-of-\d+\Z")


def unfit_sidecars(dataset: Dataset, found: Snapshot) -> Iterator[Finding]:
    """A sidecar that is right about what a damaged shard once was is not at fault."""
    for check in (_orphans, _tfds, _offset_indexes, _hadoop_checksums):
        yield from (Finding(Code.UNFIT_SIDECAR, *each) for each in check(dataset, found))


def _orphans(dataset: Dataset, found: Snapshot) -> Iterator[tuple[str, str, str]]:
    """An offset index or a checksum file that is left can be the only sign of a missing shard."""
    catalog, tree = found.catalog, dataset.tree
    stems = _checksum_files(catalog)
    stems |= {row.path: os.path.splitext(split(row.path)[1])[0] for row in catalog.offset_indexes}
    shards = (
        chain(catalog.rows.passing("kind", "other".__ne__), found.report.missing) if stems else ()
    )
    names = {stem for path in shards for stem in pairing.stems_of(split(path)[1])}
    families = set(map(family_of, names))
    for path, stem in stems.items():
        beside = join(split(path)[0], stem)
        is_there = stem in names or tree.excludes(beside) or beside in catalog.rows
        if not is_there and family_of(stem) in families:
            fix = "Fetch that shard again. If it is meant to be missing, delete this file too."
            yield path, f"It describes the shard {quote(stem)}, which is missing.", fix


def _tfds(dataset: Dataset, found: Snapshot) -> Iterator[tuple[str, str, str]]:
    fix = "Fetch it again, or write it again with `tfds.folder_dataset.write_metadata`."
    for path, why in found.report.unusable_tfds.items():
        yield path, f"TFDS can't use it: {why}.", fix
    catalog = found.catalog
    for folder in catalog.shard_folders:
        info, features = join(folder, tfds.INFO), join(folder, "features.json")
        names = catalog.listing.children[folder] if features in catalog.rows else ()
        shards = [join(folder, name) for name in names if _TFDS_SHARD.search(name)]
        if not shards:
            continue
        if not os.path.lexists(dataset.tree.place(info)):
            yield info, "It is missing, and TFDS needs it.", fix
        try:
            json.loads(Path(dataset.tree.locate(features)).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            yield features, f"TFDS can't read it: {cause_of(error)}.", fix
        if any(row and row.encoding != "none" for row in map(catalog.rows.get, shards)):
            problem = "Its shards are compressed, and TFDS reads them as if they were not."
            yield info, problem, "Decompress the shards, and keep their names."
    for shard, stated in found.corrections.stated.items():
        if (row := found.catalog.unchecked.get(shard)) and row.records > stated:
            above = [p for p in found.corrections.tfds if within(f"/{shard}", f"/{split(p)[0]}")]
            problem = f"It gives {quote(shard)} {count(stated, 'record')}, and not {row.records:,}."
            yield max(above, key=len, default=shard), problem, fix


def _offset_indexes(dataset: Dataset, found: Snapshot) -> Iterator[tuple[str, str, str]]:
    """The report compares only the totals, which stay the same when a shard is shuffled."""
    catalog, unfit = found.catalog, set(found.report.unfit_indexes)
    indexes = pairing.indexes_in(catalog)
    damaged = set(found.report.damaged_paths())
    for index, shard in pairing.pair(indexes, catalog.unchecked.every()) if indexes else ():
        if index.path in unfit if shard.path in damaged else not _lists(dataset, index, shard):
            problem = f"It does not list the offsets of the records in {quote(shard.path)}."
            fix = "Make it again, as with `tfrecord2idx`."
            if index.listed_bytes > max(shard.size, shard.kept):
                problem += (
                    f" It lists {count(index.listed_records, 'record')}, past that shard's end."
                )
                fix = "If the shard was cut short, repair it. Otherwise make this file again."
            yield index.path, problem, fix


def _lists(dataset: Dataset, index: Row, shard: Row) -> bool:
    sizes = SegmentMap(shard, dataset.map_block).sizes()
    wanted = [n for pair in zip(accumulate(sizes, initial=0), sizes, strict=False) for n in pair]
    with suppress(OSError, ValueError):
        text = Path(dataset.tree.locate(index.path)).read_text("utf-8-sig")
        return list(map(int, text.split())) == wanted
    return False


def _hadoop_checksums(dataset: Dataset, found: Snapshot) -> Iterator[tuple[str, str, str]]:
    """Hadoop refuses a file that its `.NAME.crc` does not fit."""
    catalog, damaged = found.catalog, set(found.report.damaged_paths())
    for path, name in _checksum_files(catalog).items():
        shard = catalog.rows.get(join(split(path)[0], name))
        if shard and shard.is_shard and shard.path not in damaged:
            with suppress(OSError):
                if not _sums_fit(*map(dataset.tree.locate, (path, shard.path))):
                    problem = f"It has the checksums of another version of {quote(shard.path)}."
                    yield path, problem, "Delete it, as Hadoop reads the shard without it."


def _checksum_files(catalog: Catalog) -> dict[str, str]:
    """The NAME of each `.NAME.crc`, by its path."""
    paths = catalog.rows.where("content", "hadoop_crc".__eq__)
    return {path: split(path)[1][1:].removesuffix(".crc") for path in paths}


def _sums_fit(sums_at: str, shard_at: str) -> bool:
    """It has a CRC-32 for each chunk. The first, the last and their number tell a stale file."""
    with SourceFile(sums_at) as sums, SourceFile(shard_at) as shard:
        chunk = min(int.from_bytes(read(sums, 4, 4), "big"), shard.size) or 1
        chunks = -(-shard.size // chunk)
        return sums.size == _HADOOP_HEADER + 4 * chunks and all(
            read(sums, _HADOOP_HEADER + 4 * number, 4)
            == zlib.crc32(read(shard, number * chunk, chunk)).to_bytes(4, "big")
            for number in ({0, chunks - 1} if chunks else ())
        )
