"""Finds the files with no records that stand where a shard should be.

The report counts such a file as lost only if it is sure. A gate goes further, by the names of the
shards that do have records.
"""

import os
from collections.abc import Iterator

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.judge.names import is_companion, may_be_shard_name, without_compression
from tfrecordfs.index.judge.sets import family_of, purposes_of
from tfrecordfs.index.report import Report
from tfrecordfs.index.storage.rows import Row

from .findings import RESTORE, Code, Finding, sentence


class ShardNames:
    """Those of the shards that have records, apart from TensorBoard's logs."""

    def __init__(self, catalog: Catalog) -> None:
        paths = (path for path in catalog.rows.where("records") if ".tfevents." not in path)
        self._families = set(map(family_of, paths))
        self._names = {split(family)[1] for family in self._families}
        self._extensions = set(map(_extension, self._names)) - {""}

    def has_fellows(self, path: str) -> bool:
        return family_of(path) in self._families

    def resemble(self, path: str) -> bool:
        """Whether it is named as a shard is, in any folder."""
        name = split(family_of(path))[1]
        return (
            may_be_shard_name(path) or name in self._names or _extension(name) in self._extensions
        )


def failed_downloads(catalog: Catalog) -> Iterator[Finding]:
    """Under any name, these mean that data is missing, though it may not be a shard's."""
    for row in catalog.spoilt:
        is_page = row.content == "html" and ".htm" not in row.path.lower()
        if is_page or row.content in ("lfs_pointer", "xml_error"):
            yield _diagnosed(row, Code.UNFIT_SIDECAR if is_companion(row.path) else Code.DAMAGED)


def failed_shards(report: Report, catalog: Catalog, allow_empty: bool) -> Iterator[Finding]:
    names = ShardNames(catalog)
    for row in (row for row in catalog.spoilt if row.size and not row.is_shard):
        name = split(row.path)[1]
        if names.resemble(row.path) or (purposes_of(name) and not _extension(name)):
            yield _diagnosed(row, Code.DAMAGED)
    missing = set(report.missing)
    for file in report.strays:
        if file.size and (file.path in missing or names.has_fellows(file.path)):
            problem = f"It has no valid record: {file.diagnosis}."
            yield Finding(Code.DAMAGED, file.path, problem, RESTORE)
    fix = f"{RESTORE} If its writer left it empty, pass --allow-empty."
    for path in () if allow_empty else catalog.rows.where("content", "empty".__eq__):
        row = catalog.rows[path]
        is_counted = row.known_size or report.written_records(path) is not None
        if not is_counted and _should_have_records(row, names):
            yield Finding(Code.EMPTY_SHARD, path, "It is empty, as a failed copy is.", fix)


def _diagnosed(row: Row, code: Code) -> Finding:
    name, advice = diagnosis_of(row.content)[:2]
    return Finding(code, row.path, f"It is {name}.", sentence(advice))


def _should_have_records(empty: Row, names: ShardNames) -> bool:
    """Pipelines write empty side outputs, but under names that say nothing of training."""
    is_shard = empty.is_shard or names.resemble(empty.path)
    return names.has_fellows(empty.path) or (is_shard and bool(purposes_of(empty.path)))


def _extension(name: str) -> str:
    return os.path.splitext(without_compression(name))[1]
