"""Gathers all the findings of `check` about a source that has just been read."""

import os
from contextlib import closing
from itertools import chain

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.classify.sets import place_in_series
from tfrecordfs.index.dataset import Dataset, Snapshot
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.stores import PublishedStore

from . import layout, losses
from .findings import Code, Finding
from .sidecars import unfit_sidecars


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
            layout.stale_series(shards),
            layout.of_shards(shards),
            layout.strays(dataset.tree, report, catalog, shards),
            unfit_sidecars(dataset, found),
            losses.against(published, catalog, dataset.tree) if published is not None else (),
            losses.of_count(sum(row.records for row in shards), records),
        )
    ]
    # Nobody should be told to complete a series that is only there to be thrown away.
    spare = {each.path for each in every if each.code in (Code.STALE_SERIES, Code.IDENTICAL_SHARDS)}
    unwanted = set(map(_series, spare)) - {_series(r.path) for r in shards if r.path not in spare}
    unwanted.discard(None)
    distinct: dict[tuple[int, str], Finding] = {}
    failed = {each.path for each in every if each.code in (Code.DAMAGED, Code.UNFIT_SIDECAR)}
    for each in every:
        # Nor is anyone told to convert a spare file, or to move one that has to be fetched again.
        is_moot = (
            (each.code == Code.MISSING_SHARD and _series(each.path) in unwanted)
            or (each.code == Code.MIXED_ENCODINGS and each.path in spare)
            or (each.code == Code.STRAY and each.path in failed)
        )
        if not is_moot:
            distinct.setdefault((list(Code).index(each.code), each.path), each)
    return [distinct[key] for key in sorted(distinct)]


def _series(path: str) -> tuple[str, ...] | None:
    """The text before and after its number."""
    place = place_in_series(path)
    return place and place[::2]
