"""Recognises the parts of a shard that was cut up with `split`, and never joined again."""

from bisect import bisect_right
from collections.abc import Iterator

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.storage.rows import Row

_MOST_DIFFERING = 3  # characters at the end of the names, as in `.aa` or `.001`


def split_parts(catalog: Catalog) -> set[str]:
    """The first part is a shard that starts well and is cut, and the others don't start as one."""
    found = set()
    for row in catalog.lossy():
        if row.skips and not (row.headless or row.exact) and (rest := [*_after(row, catalog)]):
            found.update([row.path, *rest])
    return found


def _after(first: Row, catalog: Catalog) -> Iterator[str]:
    folder, name = split(first.path)
    names = catalog.listing.children.get(folder, ())
    for at in range(bisect_right(names, name), len(names)):
        is_alike = len(names[at]) == len(name) and names[at].startswith(name[:-_MOST_DIFFERING])
        row = catalog.rows.get(join(folder, names[at])) if is_alike else None
        if not (row and (row.headless or row.content == "unknown") and row.size <= first.size):
            return
        yield row.path
        if row.size < first.size:  # only the last part is smaller
            return
