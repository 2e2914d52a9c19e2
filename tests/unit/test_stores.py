"""The three stores, on real LMDB files, and what it takes for an index to be discarded."""

import os
import resource
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
from inprocess import helpers_of
from kit import flip, replace, write

from tfrecordfs.index.base.errors import Error, IndexDamaged
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage import publish, schema
from tfrecordfs.index.storage.database import find_flaw
from tfrecordfs.index.storage.map_blocks import MapBlock
from tfrecordfs.index.storage.rows import Checkpoint, CheckResult, Row, SuspectMark, encode
from tfrecordfs.index.storage.stores import MemoryStore, PublishedStore, WorkingStore

BLOCK, OTHER_BLOCK = MapBlock.of(b"one block"), MapBlock.of(b"another block")
ROW = Row("a", 1, 2, "shard", map_blocks=BLOCK.name, verified=100)
CHECKS = b"12345678"


def publish_in(folder, store, rows):
    with closing(Tree(str(write(folder / "source", {ROW.path: b""})))) as tree:
        return publish.publish(str(folder / "published"), tree, store, rows, None, None)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "index"


def opened(folder, checks=CHECKS):
    return closing(WorkingStore(str(folder), checks, "/"))


def save(store, *values):
    for value in values:
        store.put(value)
    store.commit()


def load(store, only=None):
    return store.load(lambda: None, only)[0]


@pytest.fixture
def store(folder):
    with opened(folder) as working:
        save(working, BLOCK, ROW)
        yield working


@pytest.mark.parametrize("kind", ["memory", "working", "published"])
def test_every_store_answers_the_same_calls(store, tmp_path, kind):
    if kind == "memory":
        save(store := MemoryStore(), BLOCK, ROW)
    elif kind == "published":
        publish_in(tmp_path, store, [ROW])
        store = PublishedStore(str(tmp_path / "published"), b"")
        with pytest.raises(Error):
            store.put(ROW)
    with closing(store):
        stored, other = store.load(lambda: "meanwhile")
        assert (list(stored.rows.values()), other) == ([ROW] * (kind != "memory"), "meanwhile")
        store.keep_open()
        assert store.map_block(BLOCK.name) == BLOCK.data and store.is_as_loaded()
        assert store.map_block(OTHER_BLOCK.name) is None


def test_each_kind_of_value_has_its_own_place(store, folder):
    checkpoint, result = Checkpoint("b", 9, 2, 5), CheckResult("a", "f0")
    save(store, checkpoint, result)
    stored = load(store)
    assert (dict(stored.checkpoints), dict(stored.checks)) == ({"b": checkpoint}, {"a": result})
    save(store, Row("b", 9, 2, "shard"))
    with opened(folder, b"87654321") as other:
        stored = load(other)
    assert list(stored.rows) == ["a", "b"] and not stored.checkpoints and not stored.checks
    assert list(load(store, ["b", "absent"]).rows) == ["b"]


@pytest.mark.parametrize("committed", [True, False])
def test_a_mark_holds_until_a_scan_that_began_after_it(store, committed):
    store.put(SuspectMark("a", 200))
    if committed:
        store.commit()
    assert [*load(store).suspects] == ["a"]
    save(store, ROW._replace(verified=150))
    assert [*load(store).suspects] == ["a"]
    save(store, ROW._replace(verified=250))
    assert not load(store).suspects


def test_map_blocks_are_swept_only_when_nobody_else_has_the_index_open(store, folder):
    save(store, CheckResult("a", "f0", OTHER_BLOCK.name), OTHER_BLOCK)
    store.prune([], sweep=True)
    assert store.map_block(OTHER_BLOCK.name) and not load(store).has_garbage
    with opened(folder) as other:
        load(other)
        store.prune(["a"], sweep=True)
        assert other.map_block(BLOCK.name) and load(store).has_garbage
    store.prune([], sweep=True)
    assert not store.map_block(BLOCK.name) and not store.map_block(OTHER_BLOCK.name)


@pytest.mark.parametrize("kept", [True, False])
def test_a_deleted_index_is_made_again_and_a_view_keeps_the_old(store, folder, kept):
    load(store)
    if kept:
        store.keep_open()
    shutil.rmtree(folder)
    save(store, OTHER_BLOCK)
    assert not store.is_as_loaded() and not load(store).rows
    assert store.map_block(OTHER_BLOCK.name) and bool(store.map_block(BLOCK.name)) == kept


@pytest.mark.slow
@pytest.mark.parametrize(
    "ruin",
    [lambda data: data[:8192], lambda data: bytes(len(data)), lambda d: flip(d, d.index(b'"path'))],
    ids=["cut", "zeroed", "a value"],
)
def test_a_damaged_file_is_set_aside_once(store, folder, caplog, ruin):
    for _ in range(2):
        store.close()
        replace(folder / "data.mdb", ruined := ruin((folder / "data.mdb").read_bytes()))
        with pytest.raises(IndexDamaged):
            load(store)
        assert not load(store).rows
        save(store, BLOCK, ROW)
    assert [path.read_bytes() for path in folder.glob("data.mdb.*")] == [ruined]
    assert f"{folder}/data.mdb.damaged" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("import os; os._exit(1)", "ended with exit code 1"),
        ("import os; os.abort()", "ended with signal 6"),
        ("import os; os.kill(os.getpid(), 7)", "ended with signal 7"),
        ("import os; os.kill(os.getpid(), 9)", "ended with signal 9"),
        ("raise MemoryError", "out of memory"),
        ("raise ValueError('a bug')", "a bug"),
        ("import lmdb; raise lmdb.ReadersFullError('x: too many readers')", "too many readers"),
    ],
)
def test_a_failure_that_proves_nothing_leaves_the_index(
    store, folder, monkeypatch, sabotage, cause
):
    """The helper has the file open when it fails, and the structure checker still works."""
    before = (folder / "data.mdb").read_bytes()
    (folder.parent / "saboteur.py").write_text(
        f"def fail(txn):\n    {sabotage}\ndef read(database, *_): database.transact(fail)"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(folder.parent)
        patch.setattr(schema, "read", __import__("saboteur").read)
        with pytest.raises(Error, match=cause) as failure:
            load(store)
    del sys.modules["saboteur"]
    assert not isinstance(failure.value, IndexDamaged)
    assert (folder / "data.mdb").read_bytes() == before and load(store).rows["a"] == ROW


@pytest.mark.parametrize("python", ["/bin/false", "/nonexistent"])
def test_a_helper_that_does_not_start_leaves_the_index(store, folder, monkeypatch, python):
    store.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", python)
        with pytest.raises(Error):
            load(store)
    assert load(store).rows["a"] == ROW and not list(folder.glob("data.mdb.*"))


def test_a_killed_helper_is_replaced(store, folder):
    (helper,) = helpers_of(folder)
    os.kill(helper, signal.SIGKILL)
    assert store.map_block(BLOCK.name) == BLOCK.data


def test_the_index_of_a_source_that_is_gone_is_kept_aside(folder, tmp_path):
    with closing(WorkingStore(str(folder), b"", str(tmp_path / "unmounted"))) as earlier:
        save(earlier, BLOCK, ROW)
    before = (folder / "data.mdb").read_bytes()
    with opened(folder) as store:
        assert not load(store).rows
    assert (folder / "data.mdb.previous").read_bytes() == before
    with closing(WorkingStore(str(folder), b"", str(tmp_path / "unmounted"))) as returned:
        assert load(returned).rows["a"] == ROW


def test_an_empty_marker_goes_to_the_next_source(folder, tmp_path):
    folder.mkdir()
    (folder / "tfrecordfs-index-3").touch()
    with opened(folder) as store:
        save(store, BLOCK, ROW)
    with pytest.raises(Error):
        load(WorkingStore(str(folder), b"", str(tmp_path)))
    assert (folder / "tfrecordfs-index-3").read_text() == "/"


@pytest.mark.parametrize("offset", [44, 92, 4096 + 44, 4096 + 92])
def test_wrong_flags_in_the_header_are_proof_of_damage(store, folder, offset):
    store.close()
    assert find_flaw(str(folder / "data.mdb")) is None
    replace(folder / "data.mdb", flip((folder / "data.mdb").read_bytes(), offset, 2))
    assert find_flaw(str(folder / "data.mdb"))


@pytest.fixture
def republish(store, tmp_path):
    """Publishes ROW at once, and then with each call a row that has only the other map block."""
    save(store, OTHER_BLOCK)
    publish_in(tmp_path, store, [ROW])
    newer = [ROW._replace(map_blocks=OTHER_BLOCK.name)]
    return lambda: publish_in(tmp_path, store, newer)


@pytest.fixture
def frozen(republish, tmp_path):
    with closing(PublishedStore(str(tmp_path / "published"), b"")) as store:
        yield store


def children():
    lists = Path("/proc/self/task").glob("*/children")
    return {int(pid) for each in lists for pid in each.read_text().split()}


def load_with_helper(store):
    """Returns the id of the helper process that the store has started."""
    before = children()
    load(store)
    (helper,) = children() - before
    return helper


def test_the_copy_of_a_published_index_outlives_its_helper(frozen):
    descriptors = len(os.listdir("/proc/self/fd"))
    helper = load_with_helper(frozen)
    shutil.rmtree(frozen.folder)
    os.kill(helper, signal.SIGKILL)
    assert frozen.map_block(BLOCK.name) == BLOCK.data
    frozen.close()
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_with_no_room_for_a_copy_a_lost_block_is_no_damage(frozen, republish, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        helper = load_with_helper(frozen)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert helpers_of(frozen.folder) == [helper] and frozen.map_block(BLOCK.name) == BLOCK.data
    republish()
    os.kill(helper, signal.SIGKILL)
    with pytest.raises(Error) as failure:
        frozen.map_block(BLOCK.name)
    assert type(failure.value) is Error
    load(frozen)
    assert frozen.map_block(OTHER_BLOCK.name) == OTHER_BLOCK.data


def test_a_copy_that_a_publish_has_torn_is_made_again(frozen, republish, monkeypatch):
    def torn(source, target):
        monkeypatch.undo()
        Path(target).write_bytes(bytes(8192))
        republish()

    monkeypatch.setattr(shutil, "copyfile", torn)
    assert load(frozen).rows["a"].map_blocks == OTHER_BLOCK.name


def test_a_published_index_is_tightly_packed(store, tmp_path):
    blocks = [MapBlock.of(b"%0200d" % number) for number in range(5000)]
    rows = [ROW._replace(path=block.name, map_blocks=block.name) for block in blocks]
    save(store, *blocks, *rows)
    size = publish_in(tmp_path, store, rows)
    assert size < 1.25 * sum(200 + len(encode(row)) + 60 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("former", ["small", "large", "large and damaged"])
def test_only_a_large_index_hands_its_map_blocks_on(frozen, republish, monkeypatch, caplog, former):
    file = Path(frozen.folder, "data.mdb")
    if "large" in former:
        monkeypatch.setattr(publish, "LARGE", file.stat().st_size)
    if "damaged" in former:
        replace(file, file.read_bytes().replace(BLOCK.data, BLOCK.data.upper()))
    republish()
    load(frozen)
    assert bool(frozen.map_block(BLOCK.name)) == (former == "large")
    assert bool(caplog.records) == ("damaged" in former)
    assert find_flaw(str(file)) is None
