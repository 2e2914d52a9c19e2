"""Stored values can gain fields, in both directions, and nonsense is refused."""

from typing import NamedTuple

import pytest

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.storage import rows, schema
from tfrecordfs.index.storage.rows import Checkpoint, CheckResult, Row, SuspectMark

ROW = Row("a\udcff\n", 1 << 70, -2, "shard", records=3, retry=True)


class LaterRow(NamedTuple):
    path: str
    size: int
    mtime: int
    kind: str
    records: int = 0
    added: str = "default"


def decoded(kind, *values):
    return list(rows.decode(kind, schema.parse(values)).values())


@pytest.mark.parametrize(
    "value", [ROW, Checkpoint("a", 9, 2, 5), CheckResult("a", "f0", skips=1), SuspectMark("a", 7)]
)
def test_a_value_comes_back_as_it_was(value):
    assert decoded(type(value), rows.encode(value)) == [value]


def test_defaults_take_no_room():
    assert rows.encode(Row("a", 0, 2, "other")) == b'{"path":"a","size":0,"mtime":2,"kind":"other"}'


def test_a_later_release_reads_our_rows_and_we_read_its():
    assert decoded(LaterRow, rows.encode(ROW)) == [LaterRow(*ROW[:4], 3, "default")]
    later = rows.encode(LaterRow("a", 1, 2, "shard", 3, "new"))
    assert b"new" in later and decoded(Row, later) == [Row("a", 1, 2, "shard", records=3)]


def test_many_rows_are_parsed_in_groups():
    many = [Row(f"{n:04}", n, n << 70 if n > 2000 else n, "shard") for n in range(2500)]
    assert decoded(Row, *map(rows.encode, many)) == many


@pytest.mark.parametrize(
    "values",
    [
        [b"7"],
        [b"[]"],
        [b"{"],
        [b'{"path":"a","size":1,"kind":"shard"}'],
        [b'{"path":"a","size":"1","mtime":2,"kind":"shard"}'],
        [b'{"path":["a"],"size":1,"mtime":2,"kind":"shard"}'],
        [rows.encode(ROW)] * 2,
        [b"[" * 99_999],
    ],
    ids=range(8),
)
def test_nonsense_is_malformed(values):
    with pytest.raises(Malformed):
        decoded(Row, *values)
