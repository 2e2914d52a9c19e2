"""Finds the files with no records that stand where a shard should be.

The report counts such a file as lost only if it is sure. A gate goes further, by the names of the
shards that do have records.
"""

import os
from collections.abc import Iterator

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.classify.names import ends_with_series, is_companion, without_compression
from tfrecordfs.index.classify.sets import family_of, purposes_of
from tfrecordfs.index.report import Report
from tfrecordfs.index.storage.rows import Row

from .findings import RESTORE, Code, Finding, sentence


class _Names:
    """Those of the shards that have records."""

    def __init__(self, catalog: Catalog) -> None:
        self._families = set(map(family_of, catalog.rows.where("records")))
        self._names = {split(family)[1] for family in self._families}
        self._extensions = set(map(_extension, self._names))

    def has_fellows(self, path: str) -> bool:
        return family_of(path) in self._families

    def resemble(self, path: str, by_no_extension: bool) -> bool:
        """Whether it is named as a shard is, in any folder."""
        name = split(family_of(path))[1]
        extension = _extension(name)
        by_extension = extension in self._extensions and bool(extension or by_no_extension)
        return name in self._names or ends_with_series(path) or by_extension


def failed_copies(report: Report, catalog: Catalog, allow_empty: bool) -> Iterator[Finding]:
    names = _Names(catalog)
    for row in catalog.spoilt:
        is_page = row.content == "html" and ".htm" not in row.path.lower()
        is_blank = row.content == "zeros" and names.resemble(row.path, by_no_extension=True)
        if is_page or is_blank or row.content in ("lfs_pointer", "xml_error"):
            name, advice = diagnosis_of(row.content)[:2]
            code = Code.UNFIT_SIDECAR if is_companion(row.path) else Code.DAMAGED
            yield Finding(code, row.path, f"It is {name}.", sentence(advice))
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


def _should_have_records(empty: Row, names: _Names) -> bool:
    """Pipelines write empty side outputs, but under names that say nothing of training."""
    is_shard = empty.is_shard or names.resemble(empty.path, by_no_extension=False)
    return names.has_fellows(empty.path) or (is_shard and bool(purposes_of(empty.path)))


def _extension(name: str) -> str:
    return os.path.splitext(without_compression(name))[1]
