"""Gathers all the findings of `check` about a source that has just been read."""

import os
from contextlib import closing
from itertools import chain

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.dataset import Dataset, Snapshot
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.stores import PublishedStore

from . import layout, losses, series
from .findings import Code, Finding
from .sidecars import unfit_sidecars

_SPARE = (Code.STALE_SERIES, Code.IDENTICAL_SHARDS)
_MENDING = (Code.MISSING_SHARD, Code.MIXED_ENCODINGS, Code.STRAY)


def published_rows(folder: str) -> dict[str, Row]:
    try:
        with closing(PublishedStore(os.path.realpath(folder), b"")) as store:
            return {row.path: row for row in store.load(lambda: None)[0].rows.every()}
    except Error as error:
        error.advice = (
            "Give --against the folder DEST that `tfrecordfs publish SOURCE DEST` writes."
        )
        raise


def findings_of(
    dataset: Dataset, found: Snapshot, published: dict[str, Row] | None, records: int | None
) -> list[Finding]:
    """`published` and `records` are what --against and --expect-records say should be there."""
    catalog, _, report = found
    shards = [row for row in catalog.unchecked.every() if row.is_shard]
    every = [
        *chain(
            losses.of_report(report, catalog, dataset.options.allow_empty),
            series.stale_series(shards),
            layout.of_shards(shards),
            layout.strays(dataset.tree, report, catalog, shards),
            unfit_sidecars(dataset, found),
            losses.against(published, catalog, dataset.tree) if published is not None else (),
            losses.of_count(sum(row.records for row in shards), records),
        )
    ]
    spare = {each.path for each in every if each.code in _SPARE}
    is_unwanted = series.unwanted(spare, shards)
    distinct: dict[tuple[int, str], Finding] = {}
    failed = {each.path for each in every if each.code in (Code.DAMAGED, Code.UNFIT_SIDECAR)}
    stale = {each.path for each in every if each.code == Code.STALE_SERIES}
    for each in every:
        # Nobody is told to mend what is to be thrown away, or to move what has to be fetched again.
        is_moot = (
            (each.code in _MENDING and is_unwanted(each.path))
            or (each.code == Code.DAMAGED and each.path in stale)
            or (each.code == Code.STRAY and each.path in failed)
        )
        if not is_moot:
            distinct.setdefault((list(Code).index(each.code), each.path), each)
    return [distinct[key] for key in sorted(distinct)]
