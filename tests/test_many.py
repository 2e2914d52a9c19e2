"""Very many files: columns, batches and bundles give what one file at a time would."""

import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from driver import COMMAND, cli, report
from hypothesis import given
from hypothesis import strategies as st
from kit import holds_open, shard, wait_for, write

from tfrecordfs.index.base.table import Table
from tfrecordfs.index.classify.sets import group_into_sets, set_of
from tfrecordfs.index.records import _native
from tfrecordfs.index.records import loops_py as pykernel
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.listing import walk
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage import batch
from tfrecordfs.index.storage.rows import Entry

paths = st.text("a01/\n\udcff", min_size=1, max_size=4)
numbers = st.sampled_from([0, 1, -1, 1 << 62, 1 << 63, -(1 << 70)])
entries = st.builds(
    Entry, paths, numbers, numbers, st.sampled_from(["shard", "other"]), retry=st.booleans()
)
models = st.lists(entries).map(lambda found: {entry.path: entry for entry in found})


def table_of(stored, later):
    table = batch.unpack(batch.pack(list(stored.values())))
    table.update(later)
    return table, stored | later


def assert_same(table, model):
    assert dict(table) == model and len(table) == len(model)
    assert list(table.scan(*Entry._fields)) == [model[path] for path in table]


@given(models, models, models, st.sets(paths), st.booleans())
def test_a_table_is_a_dict(stored, later, theirs, dropped, same_paths):
    table, model = table_of(stored, later)
    assert_same(table, model)
    assert {path for path in dropped if path in table} == dropped & model.keys()
    assert table.where("size") == {path for path, entry in model.items() if entry.size}
    if same_paths:
        theirs = {path: entry._replace(size=1) for path, entry in stored.items()}
    other, theirs = table_of(theirs, later if same_paths else {})
    assert table.not_in(other) == model.keys() - theirs.keys()
    assert table.unlike(other, "size") == {
        path for path in model if path not in theirs or theirs[path].size != model[path].size
    }
    rest = table.without(dropped)
    assert_same(rest, {path: entry for path, entry in model.items() if path not in dropped})
    rest.update(theirs)
    assert_same(table, model)


def test_batches_of_different_forms_join():
    rows = [Entry(f"{n:04}", n // 1500, n if n < 2000 else n << 70, "shard") for n in range(2500)]
    packed = list(batch.pack(rows))
    assert len(packed) == 3 and list(batch.unpack(packed).values()) == rows
    assert list(batch.unpack(batch.repack([row.encode() for row in rows])).values()) == rows
    for wrong in ([packed[0], packed[0]], [packed[0][:-8]], [b"[]"], [b"7"], [rows[0].encode()]):
        with pytest.raises(ValueError):
            batch.unpack(wrong)
    assert not Table(Entry)


@given(st.lists(paths, unique=True), st.data())
def test_sets_are_those_of_each_path(found, data):
    apart = {path for path in found if data.draw(st.booleans())}
    sets = group_into_sets(found, apart)
    grouped = [(p, name) for (_, name), runs in sets.items() for run in runs for p in found[run]]
    assert sorted(grouped) == sorted((path, set_of(path)) for path in found if path not in apart)


@pytest.fixture
def crowd(data):
    """Enough files for several threads, with every sort that the fast path leaves among them."""
    write(data, {f"{n:04}": shard([b"x" * (n % 7)]) for n in range(2500)})
    write(data, {"0500.d/inner": shard([b"x"]), "1000\udcff\n": shard([b"y"])})
    (data / "1500.link").symlink_to("0001")
    (data / "1500.nowhere").symlink_to("absent")
    os.mkfifo(data / "2000.fifo")
    for name, seconds in (("0007", -86400), ("0008", 13_000_000_000)):  # in 1969 and in 2381
        os.utime(data / name, (seconds, seconds))
    return data


def test_the_walk_gives_what_stat_does(crowd):
    with closing(Tree(str(crowd))) as tree:
        listing = walk(tree)
    names = sorted({*os.listdir(crowd)} - {"1500.nowhere"})
    assert listing.children == {"": names, "0500.d": ["inner"]}
    expected = {path: Stat.of(os.stat(crowd / path)) for path in [*names, "0500.d/inner"]}
    assert dict(listing.files) == {p: s for p, s in expected.items() if not stat.S_ISDIR(s.mode)}
    assert list(listing.failures) == ["1500.nowhere"]


def test_c_and_python_stat_alike(crowd):
    names = b"\0".join([*os.listdir(bytes(crowd)), b"absent", b""])
    folder = os.open(crowd, os.O_RDONLY)
    try:
        assert _native.lstat_all(folder, names) == pykernel.lstat_all(folder, names)
    finally:
        os.close(folder)


def test_the_api_works_in_a_thread_that_outlives_the_main_one(crowd):
    script = """
import sys, threading, tfrecordfs
def job():
    threading.main_thread().join()
    print(tfrecordfs.build_index(sys.argv[1], jobs=1).totals.shards)
threading.Thread(target=job).start()
"""
    result = subprocess.run([sys.executable, "-c", script, crowd], capture_output=True, timeout=100)
    assert result.stdout == b"2503\n", result.stderr


def test_thousands_of_files_are_the_same_when_scanned_stored_and_published(crowd, tmp_path):
    first, again = report(crowd), report(crowd)
    cli("publish", crowd, tmp_path / "published")
    frozen = report(crowd, "--index", tmp_path / "published", "--frozen")
    assert [each["totals"]["scanned_files"] for each in (first, again, frozen)] == [2503, 0, 0]
    assert first["files"] == again["files"] == frozen["files"]
    assert first["sets"] == again["sets"] == frozen["sets"]


def test_a_bad_file_or_a_killed_worker_costs_a_bundle_nothing(data, faulty):
    source, inject = faulty
    write(data, {f"{n:04}.tfrecord": shard([b"x"] * (n % 3 + 1)) for n in range(1200)})
    inject(
        {"name": "0100.tfrecord", "fault": "EIO"},
        {"name": "0200.tfrecord", "fault": "stall", "seconds": 3, "times": 1},
    )
    command = [COMMAND, "index", source, "--jobs", "2", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as indexer:

        def stalled():
            lists = Path(f"/proc/{indexer.pid}/task").glob("*/children")
            helpers = [int(pid) for each in lists for pid in each.read_text().split()]
            return [pid for pid in helpers if holds_open(pid, "0200.tfrecord")]

        os.kill(wait_for(stalled)[0], signal.SIGKILL)
        files = json.loads(indexer.communicate(timeout=100)[0])["files"]
    assert [file["records"] for file in files] == [(n % 3 + 1) * (n != 100) for n in range(1200)]
    assert files[100]["kind"] == "unreadable"
