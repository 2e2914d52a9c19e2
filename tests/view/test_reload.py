"""A view whose source or index changes: versions, `reload`, and suspect marks."""

import os
import shutil
import threading
from concurrent import futures
from contextlib import closing

import pytest
from inprocess import indexed, published, read, read_all, view_of
from kit import examples, parse, raises_eio, replace, rot, shard, spoil, without, write

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.vfs.view import layouts

pytestmark = pytest.mark.usefixtures("pauses")

PAYLOADS = examples(50, 100)
OLD, NEW = shard(PAYLOADS), shard(examples(70, first=9))


class Recorder:
    def __init__(self, view):
        self.replaced, self.changed = [], []
        self.versions_replaced, self.bytes_changed = self.replaced.extend, self.changed.append
        view.news.listeners.append(self)


@pytest.mark.parametrize("found_by", ["open", "reload"])
def test_a_replaced_file_gets_a_new_version_and_its_readers_keep_the_old(data, found_by):
    with view_of(write(data, {"a": OLD, "b": OLD})) as view, closing(view.open("a")) as before:
        heard, other = Recorder(view), view.lookup("b")
        replace(data / "a", NEW)
        assert view.lookup("a") is before.version
        view.reload() if found_by == "reload" else view.open("a").close()
        assert view.lookup("a").size == len(NEW) and read(view, "a") == NEW
        assert before.version.size == len(OLD) and read_all(before) == OLD
        assert heard.replaced == ["a"] and view.lookup("b") is other


@pytest.mark.parametrize(
    ("change", "is_new"),
    [
        (lambda path: None, False),
        (lambda path: os.utime(path, ns=(1, path.stat().st_mtime_ns)), False),
        (lambda path: os.utime(path, (5, 5)), True),
        (lambda path: path.chmod(0o600), True),
    ],
    ids=["nothing", "atime", "mtime", "mode"],
)
def test_what_makes_a_new_version(data, change, is_new):
    with view_of(write(data, {"a": OLD})) as view:
        before = view.lookup("a")
        change(data / "a")
        view.reload()
        assert (view.lookup("a") is not before) == is_new


def test_reload_adds_and_removes(data, tmp_path):
    with view_of(write(data, {"a": OLD, "sub/b": OLD}), tmp_path / "index") as view:
        view.lookup("sub/b")
        shutil.rmtree(data / "sub")
        write(data, {"c": NEW})
        assert view.contents.names("") == ["a", "sub"]
        assert view.reload().totals.scanned_files == 1
        assert view.contents.names("") == ["a", "c"]
        with pytest.raises(FileNotFoundError):
            view.lookup("sub/b")


def test_a_refused_reload_changes_nothing_and_forgets_nothing(data, tmp_path):
    with view_of(write(data, {"a": OLD, "b": OLD}), tmp_path / "index", max_loss=1) as view:
        before = view.contents
        (data / "b").rename(tmp_path / "b")
        write(data, {"c": NEW + bytes(9999)})
        with pytest.raises(LossError):
            view.reload()
        assert view.contents is before
        (tmp_path / "b").rename(data / "b")
        (data / "c").unlink()
        assert view.reload().totals.scanned_files == 0


def test_of_two_reloads_at_once_the_later_wins(data, monkeypatch):
    with (
        view_of(write(data, {"a": OLD, "slow": OLD})) as view,
        futures.ThreadPoolExecutor(2) as pool,
    ):
        listed, go_on, real = threading.Event(), threading.Event(), view.dataset.reload

        def first_is_slow():
            snapshot, is_first = real(), not listed.is_set()
            listed.set()
            assert not is_first or go_on.wait(30)
            return snapshot

        monkeypatch.setattr(view.dataset, "reload", first_is_slow)
        first = pool.submit(view.reload)
        assert listed.wait(30)
        (data / "slow").rename(data / "new")
        second = pool.submit(view.reload)
        with pytest.raises(futures.TimeoutError):  # with no lock, it would overtake the first
            second.result(0.5)
        go_on.set()
        first.result(30), second.result(30)
        assert view.contents.names("") == ["a", "new"]


@pytest.mark.usefixtures("no_parity")
def test_a_reload_keeps_a_stand_in_and_a_rescan_drops_it(data, tmp_path):
    with view_of(write(data, {"a": OLD}), tmp_path / "index") as view:
        heard = Recorder(view)
        rot(data / "a", 20)
        assert len(parse(served := read(view, "a"))) == 50 and heard.changed == ["a"]
        view.reload()
        assert read(view, "a") == served and not view.news.suspects
        assert (view.stats.substituted_records, view.stats.dropped_records) == (1, 0)
    with view_of(data, tmp_path / "index", rescan=True) as view:
        assert parse(read(view, "a")) == PAYLOADS[1:]


@pytest.mark.slow
@pytest.mark.usefixtures("no_parity")
def test_damage_that_is_found_during_a_reload_stays_marked(data, tmp_path, monkeypatch):
    content = shard(examples(50, 30_000))  # two segments
    with view_of(write(data, {"a": content}), tmp_path / "index") as view:
        rot(data / "a", 20)
        read(view, "a")
        real = view.dataset.store.put

        def damage_before_the_row_is_stored(value):
            if getattr(value, "kind", None) == "shard":
                monkeypatch.undo()
                rot(data / "a", len(content) - 20)
                read(view, "a")
            real(value)

        monkeypatch.setattr(view.dataset.store, "put", damage_before_the_row_is_stored)
        assert view.reload().totals.records == 49 and list(view.news.suspects) == ["a"]
        assert view.reload().totals.records == 48 and not view.news.suspects


def test_a_shard_that_becomes_junk_is_served_empty(data):
    with view_of(write(data, {"a-0": OLD, "a-1": OLD})) as view:
        replace(data / "a-0", b"<html>")
        assert read(view, "a-0") == b"" and view.stats.dropped_by_shard == {"a-0": 50}


def test_a_frozen_view_takes_a_touched_file_and_refuses_a_resized_one(data, tmp_path):
    index = published(write(data, {"a": OLD, "b": OLD}), tmp_path / "published")
    with view_of(data, index, frozen=True) as view:
        replace(data / "a", OLD)
        replace(data / "b", NEW)
        assert read(view, "a") == OLD
        with raises_eio("not the one that was indexed"):
            read(view, "b")
        published(data, index)
        view.reload()
        assert read(view, "b") == NEW


MANY = examples(20_000, (100, 200))  # their map block is too large for an open file to hold


def test_a_kept_layout_needs_no_index_to_cover_rot(data, tmp_path):
    with view_of(write(data, {"a": shard(MANY)}), index := tmp_path / "index") as view:
        view.open("a").close()
        os.truncate(index / "data.mdb", 8192)
        rot(data / "a", 2_000_000, bytes(10_000))
        served = parse(read(view, "a"))
        assert (
            len(served) == len(MANY) > len({*served}) and len({*served} & {*MANY}) > len(MANY) - 100
        )


def test_a_random_read_needs_no_index(data, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "_BUDGET", 0)
    with view_of(write(data, {"a": (whole := shard(MANY))}), index := tmp_path / "index") as view:
        with closing(view.open("a")) as file:
            os.truncate(index / "data.mdb", 8192)
            replace(data / "a", NEW)
            file.read_into(memoryview(got := bytearray(100)), 3_300_000)
        assert got == whole[3_300_000:3_300_100]


@pytest.mark.parametrize("meanwhile", ["nothing", "rot", "replaced"])
def test_a_view_outlives_damage_to_its_index(data, tmp_path, meanwhile):
    with view_of(write(data, {"a": spoil(PAYLOADS, 7)}), index := tmp_path / "index") as view:
        os.truncate(index / "data.mdb", 8192)
        expected = shard(without(PAYLOADS, 7))
        if meanwhile == "rot":
            rot(data / "a", 20)
            expected = shard(without(PAYLOADS, 0, 7))
        elif meanwhile == "replaced":
            replace(data / "a", expected := NEW)
        assert read(view, "a") == expected and view.stats.failed_reads == 0
    assert (index / "data.mdb.damaged").exists() and indexed(data, index).catalog.scanned == 0
