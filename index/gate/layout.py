"""The findings that mean a stock reader would fail or be misled, though no record is lost."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.judge.names import (
    backed_up,
    first_word,
    is_partial_download,
    is_saved_shard,
    resembles_shards,
    without_compression,
)
from tfrecordfs.index.judge.sets import (
    family_of,
    kin_of,
    purposes_of,
)
from tfrecordfs.index.report import Report
from tfrecordfs.index.sidecars import tfds
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Row

from .findings import Code, Finding

_ANY_WRAPPER = 32 + zlib.MAX_WBITS  # gzip or zlib
_ENCODINGS = {"none": "not compressed", "gzip": "gzip", "zlib": "zlib"}


def of_shards(shards: list[Row]) -> Iterator[Finding]:
    filled = [row for row in shards if row.records]
    paths = {row.path for row in shards}
    yield from _identical(filled)
    yield from _mixed_encodings([row for row in shards if row.records or row.is_empty_stream])
    for row in filled:
        if row.members > 1:
            problem = (
                f"It is {row.members:,} compressed streams end to end, and TensorFlow may silently "
                "read only the first."
            )
            fix = "Write it again as one, with `tfrecordfs cat SHARD > NEW`."
            yield Finding(Code.SEVERAL_MEMBERS, row.path, problem, fix)
        if is_partial_download(row.path):
            problem = "It is named like an unfinished download."
            yield Finding(Code.STRAY, row.path, problem, "Finish the download, or delete it.")
        elif backed_up(row.path) in paths:
            problem = "It is named like a backup of a shard, and a glob would read it too."
            yield Finding(Code.STRAY, row.path, problem, "Move it out of the folder.")


def _identical(shards: list[Row]) -> Iterator[Finding]:
    """Not only within a set, since a glob also matches `train (1).tfrecord` or a backup."""

    def likeness(row: Row) -> Hashable:
        return row.map_blocks, split(row.path)[0], purposes_of(row.path)

    for group in _grouped((row for row in shards if not is_saved_shard(row.path)), likeness):
        first, *rest = sorted((row.path for row in group), key=lambda path: (len(path), path))
        problem = f"It has the same records as {quote(first)}, so they would be read twice."
        fix = "If it is a spare copy, delete it. If not, one of the two is wrong: fetch both again."
        yield from (Finding(Code.IDENTICAL_SHARDS, path, problem, fix) for path in rest)


def _mixed_encodings(shards: list[Row]) -> Iterator[Finding]:
    # A compressed shard that has lost its start can look plain, and it has its own finding.
    known = [row for row in shards if not row.headless]
    if len({row.outward_encoding for row in known}) < 2:
        return
    families = _grouped(known, lambda row: family_of(without_compression(row.path)))
    # Two names of one length are alike by chance, but more are a set whose names differ by letters.
    lettered = (group for group in _grouped(known, lambda row: kin_of(row.path)) if group[2:])
    for group in chain(families, lettered):
        voters = [row for row in group if row.records] or group
        usual = Counter(row.outward_encoding for row in voters).most_common(1)[0][0]
        others = count(sum(row.outward_encoding == usual for row in group), "other shard")
        for row in (row for row in group if row.outward_encoding != usual):
            problem = (
                f"It is {_ENCODINGS[row.outward_encoding]}, unlike {others} of its set "
                f"({_ENCODINGS[usual]}), and a reader takes only one encoding."
            )
            fix = f"Write it again with `tfrecordfs cat --encoding {usual} SHARD > NEW`."
            yield Finding(Code.MIXED_ENCODINGS, row.path, problem, fix)


def strays(tree: Tree, report: Report, catalog: Catalog, shards: list[Row]) -> Iterator[Finding]:
    """What is no shard, and would be matched by `train*` or `*.tfrecord*` beside the shards."""
    words = defaultdict[str, Counter[str]](Counter)  # by folder
    for folder, name in (split(row.path) for row in shards):
        # TFDS finds its shards by their exact names, and names its other files as it likes.
        if join(folder, tfds.INFO) not in catalog.rows:
            words[folder][first_word(name)] += 1
    fix = "Move it out of the folder. If no glob of yours matches it, name it with --exclude."
    for file in report.strays if shards else ():
        folder, name = split(file.path)
        if not resembles_shards(name, words[folder]):
            continue
        if is_partial_download(name) or not _reads_as_empty(tree, file.path, file.size):
            problem = (
                f"It is not a shard, but {file.diagnosis}. A glob for the shards would match it."
            )
            yield Finding(Code.STRAY, file.path, problem, fix)
    for path in report.leftovers:
        folder, name = split(path)
        is_folder = path in catalog.temporary_folders
        if is_folder or resembles_shards(name, words[folder]):
            what = "a writer's temporary folder" if is_folder else "an unfinished download"
            problem = f"It is {what}, and a glob for the shards would match it."
            yield Finding(Code.STRAY, path, problem, "Delete it, once its writer has stopped.")
    for path in catalog.listing.folders.keys() - catalog.temporary_folders - {""}:
        folder, name = split(path)
        several = [word for word, number in words[folder].items() if number > 1]
        if folder in catalog.shard_folders and resembles_shards(name, several):
            problem = "It is a folder, and a glob for the shards beside it would match it."
            yield Finding(Code.STRAY, path, problem, fix)


def _reads_as_empty(tree: Tree, path: str, size: int) -> bool:
    """Whether a reader finds no record and no error in it, as in a partition that got no data."""
    with suppress(OSError, zlib.error):
        return not size or (
            size < 100 and not zlib.decompress(Path(tree.locate(path)).read_bytes(), _ANY_WRAPPER)
        )
    return False


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> Iterable[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups.values()
