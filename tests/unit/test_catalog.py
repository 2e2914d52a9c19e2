"""Columns give what an object for each file would: tables, listings and sets."""

import os
import stat
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrecordfs.index.base import columns as packing
from tfrecordfs.index.base import table as tables
from tfrecordfs.index.base.columns import Texts, compact
from tfrecordfs.index.base.table import Table
from tfrecordfs.index.judge.sets import group_into_sets, set_of
from tfrecordfs.index.sources import listing as listings
from tfrecordfs.index.sources.attributes import Signature, Stat
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Row

paths = st.text("a01/\n\udcff", min_size=1, max_size=4)
numbers = st.sampled_from([0, 1, -1, 1 << 62, 1 << 63, -(1 << 70)])
rows = st.tuples(paths, numbers, numbers, st.sampled_from(["shard", "other"]))
models = st.lists(rows, max_size=8).map(lambda found: {row[0]: Row(*row) for row in found})


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    """With these, a few paths are enough to fill several."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_CHUNK", 3)
        patch.setattr(tables, "_AT_ONCE", 2)
        yield


@given(st.lists(paths, unique=True).map(sorted), st.integers(0, 9), paths)
@settings(max_examples=40)
def test_texts_are_a_sorted_list(model, start, other):
    texts = Texts(model[:start])
    texts.extend(model[start:])
    assert texts == Texts(model) and list(texts) == model and len(texts) == len(model)
    assert [(texts[at], texts.place(path)) for at, path in enumerate(model)] == [
        (path, at) for at, path in enumerate(model)
    ]
    assert (other in texts) == (other in model) and "\0".join([*model[:2], ""]) not in texts


def table_of(stored, later):
    columns = [compact(column) for column in zip(*stored.values(), strict=True)]
    return Table(Row, list(stored), columns).changed(later), stored | later


def assert_same(table, model):
    assert dict(table) == model and len(table) == len(model)
    assert list(table.every()) == [model[path] for path in table]
    assert list(table.column("size")) == [model[path].size for path in table]
    assert list(table.in_order("size")) == sorted(row[:2] for row in model.values())


@settings(max_examples=60)
@given(models, models, models, st.sets(paths), st.booleans())
def test_a_table_is_a_dict(stored, later, theirs, dropped, same_paths):
    table, model = table_of(stored, later)
    assert_same(table, model)
    assert {path for path in dropped if path in table} == dropped & model.keys()
    assert list(table.passing("size")) == sorted(path for path, row in model.items() if row.size)
    if same_paths:
        theirs = {path: row._replace(size=1) for path, row in stored.items()}
    other, theirs = table_of(theirs, later if same_paths else {})
    assert table.not_in(other) == model.keys() - theirs.keys()
    assert table.unlike(other, "size") == {
        path for path in model if path not in theirs or theirs[path].size != model[path].size
    }
    rest = {path: row for path, row in (model | theirs).items() if path not in dropped}
    assert_same(table.changed(theirs, dropped), rest)
    assert_same(table, model)


@pytest.mark.parametrize(
    ("other", "same"),
    [
        (Signature(1, 2, 3), True),
        (Signature(1, 2), True),
        (Signature(1), True),
        (Signature(0, 2, 3), False),
        (Signature(1, 0, 3), False),
        (Signature(1, 2, 0), False),
    ],
)
def test_signatures_agree_in_what_both_know(other, same):
    assert Signature(1, 2, 3).matches(other) == other.matches(Signature(1, 2, 3)) == same


@given(st.lists(paths, unique=True))
def test_sets_are_those_of_each_path(found):
    sets = group_into_sets(found)
    grouped = [(p, name) for name, runs in sets.items() for run in runs for p in found[run]]
    assert sorted(grouped) == sorted((path, set_of(path)) for path in found)


def test_the_listing_gives_what_stat_does(crowd):
    with closing(Tree(str(crowd))) as tree:
        listing = listings.list_source(tree)
    names = sorted({*os.listdir(crowd)} - {"1500.nowhere"})
    assert listing.children == {"": Texts(names), "0500.d": Texts(["inner"])}
    expected = {path: Stat.of(os.stat(crowd / path)) for path in [*names, "0500.d/inner"]}
    assert dict(listing.files) == {p: s for p, s in expected.items() if not stat.S_ISDIR(s.mode)}
    assert list(listing.failures) == ["1500.nowhere"]
