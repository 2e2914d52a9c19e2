"""Telling an outage from damage, and errands that are abandoned."""

import errno
import os
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from inprocess import read, read_all, view_of
from kit import compress, examples, raises_eio, shard, wait_for, write

from tfrecordfs.vfs import errands
from tfrecordfs.vfs.read import inflating
from tfrecordfs.vfs.recovery import outages
from tfrecordfs.vfs.view.opener import Opener

pytestmark = pytest.mark.usefixtures("pauses")

CLEAN = shard(examples(200))
FILES = {"p-0": CLEAN, "p-1": CLEAN, "p-2": CLEAN, "z-0": compress(CLEAN, "gzip"), "labels": b"cat"}


@pytest.fixture
def waits(monkeypatch):
    """Each pause of a wait for the source takes a function off the list and calls it."""
    actions = []
    monkeypatch.setattr(errands, "pause", lambda _: actions.pop(0)())
    return actions


@pytest.fixture
def storage(monkeypatch):
    """Every read of a file asks `error` for an errno to fail with."""
    state = SimpleNamespace(error=lambda: None)

    def failing(real):
        def call(*args):
            if number := state.error():
                raise OSError(number, os.strerror(number))
            return real(*args)

        return call

    for name in ("pread", "preadv"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    return state


def is_unharmed(view):
    stats = view.stats
    return not (stats.substituted_records or stats.dropped_records or view.news.suspects)


@pytest.mark.parametrize("name", ["p-1", "z-0", "labels"])
@pytest.mark.parametrize("how", ["gone", "empty"])
def test_an_open_waits_for_a_source_that_is_not_mounted(data, waits, name, how):
    with view_of(write(data, FILES), wait=60) as view:
        away = data.rename(data.with_name("away"))
        if how == "empty":
            data.mkdir()
        waits += [lambda: waits.append(view.stats.waiting_since), lambda: away.rename(data)]
        assert read(view, name) == FILES[name] and is_unharmed(view)
        assert waits[0] and (view.stats.outages, view.stats.waiting_since) == (1, None)


@pytest.mark.slow
def test_a_remote_shard_is_not_taken_for_local_if_an_outage_begins_in_its_open(
    data, faulty, monkeypatch
):
    """It would be read twice and out of order, which a bucket answers with many downloads."""
    source, inject = faulty
    write(data, FILES)
    usual = Opener.open

    def open_in_an_outage(*args):
        inject({"fault": "ETIMEDOUT", "out": 60})
        return usual(*args)

    monkeypatch.setattr(Opener, "open", open_in_an_outage)
    with view_of(source) as view, closing(view.open("p-1")) as file:
        inject()
        assert not file.inside.is_local
        assert read_all(file) == CLEAN


@pytest.mark.slow
@pytest.mark.parametrize("number", [errno.EIO, errno.ETIMEDOUT])
def test_an_outage_is_no_damage_whenever_it_begins_or_ends(data, waits, storage, number):
    """The source is out for a range of reads, so that every step meets both of its ends."""
    waits += [lambda: None] * 10_000
    with view_of(write(data, FILES), wait=60) as view:
        for length in [*range(1, 60), 600]:
            errors = iter([number] * length)
            storage.error = lambda errors=errors: next(errors, None)
            assert read(view, "p-1") == CLEAN and is_unharmed(view), length
        assert view.stats.outages and not view.stats.failed_reads


@pytest.mark.parametrize("name", ["p-1", "z-0", "labels"])
def test_when_the_wait_runs_out_it_is_eio_and_nothing_is_marked(data, storage, caplog, name):
    with view_of(write(data, FILES), wait=0.02) as view:
        storage.error = lambda: errno.EIO
        with closing(view.open(name)) as file:
            with raises_eio("the source is out .* for longer than --wait"):
                read_all(file)
            storage.error = lambda: None
            assert read_all(file) == FILES[name]
        assert is_unharmed(view) and view.stats.failed_reads == view.stats.outages == 1
    assert "Reads are waiting for it" in caplog.text


@pytest.mark.parametrize("name", ["p-1", "labels"])
def test_a_file_that_was_absent_when_it_was_opened_is_found_later(data, name):
    with view_of(write(data, FILES), wait=60, on_damage="fail") as view:
        (data / name).rename(data / "away")
        with closing(view.open(name)) as file:
            with raises_eio():
                read_all(file)
            (data / "away").rename(data / name)
            assert read_all(file) == FILES[name] and not view.stats.outages


def test_a_replica_comes_before_waiting(data, tmp_path, waits):
    replica = write(tmp_path / "replica", FILES)
    with view_of(write(data, FILES), wait=60, replicas=[replica]) as view:
        data.rename(data.with_name("away"))
        assert [read(view, name) for name in ("p-1", "z-0")] == [FILES["p-1"], FILES["z-0"]]
        assert is_unharmed(view) and not view.stats.outages


def test_deleted_shards_are_no_outage_while_any_other_is_there(data, waits):
    write(data, {f"p-{n}": CLEAN for n in range(20)})
    with view_of(data, wait=60) as view:
        for number in range(19):
            (data / f"p-{number}").unlink()
        assert read(view, "p-3") == b"" and not view.stats.outages


def take_away(data, *names):
    """For each file, a function that brings it back."""
    moved = {name: (data / name).rename(data.with_name(name)) for name in names}
    return {name: partial(path.rename, data / name) for name, path in moved.items()}


@pytest.mark.parametrize("called", [256, 1])
def test_files_that_return_one_by_one_are_each_waited_for(data, waits, monkeypatch, called):
    monkeypatch.setattr(outages, "_MOST_CALLED", called)
    with view_of(write(data, FILES), wait=60) as view:
        back = take_away(data, *FILES)
        waits += [back["p-1"], back["p-0"]]
        assert read(view, "p-0") == CLEAN and not waits
        for name in ("p-2", "z-0", "labels"):
            waits += [lambda: None, back[name]]
            assert read(view, name) == FILES[name] and not waits
        assert is_unharmed(view) and not view.stats.failed_reads


def test_a_shard_that_is_deleted_before_or_after_an_outage_is_not_waited_for(
    data, waits, monkeypatch
):
    with view_of(write(data, FILES | {"z-1": FILES["z-0"]}), wait=60) as view:
        (data / "z-0").unlink()
        assert read(view, "z-0") == b""
        back = take_away(data, "p-0", "p-1", "p-2", "z-1", "labels")
        waits.append(back["p-0"])
        assert read(view, "p-0") == CLEAN
        opened, real = [], os.open
        monkeypatch.setattr(os, "open", lambda p, *a, **k: opened.append(p) or real(p, *a, **k))
        back["p-1"]()  # no reader asks for it, and p-2 is still away
        wait_for(lambda: str(data / "p-1") in opened)
        back["labels"]()  # the daemon asks in turn, so once it has found this, it has done with p-1
        wait_for(lambda: str(data / "labels") in opened[opened.index(str(data / "p-1")) :])
        (data / "p-1").unlink()
        assert read(view, "z-0") == read(view, "p-1") == b""  # with no wait, as `waits` is empty
        waits.append(back["p-2"])
        assert read(view, "p-2") == CLEAN and not waits
        back["z-1"]()


@pytest.mark.parametrize(("wait", "quiet"), [(60, 0.2), (0.2, 60)])
def test_a_shard_that_never_returns_is_damage_in_the_end(data, monkeypatch, wait, quiet):
    monkeypatch.setattr(outages, "_QUIET_SECONDS", quiet)
    with view_of(write(data, FILES), wait=wait) as view:
        back = take_away(data, *FILES)
        assert view.outages.why_out("z-0", 0, 1)
        back["p-0"]()
        assert read(view, "z-0") == b"" and view.stats.dropped_records == 200


def test_reads_that_are_all_refused_are_an_outage(data, waits, storage):
    with view_of(write(data, FILES), wait=60) as view:
        storage.error = lambda: errno.EACCES
        waits.append(lambda: setattr(storage, "error", lambda: None))
        assert read(view, "z-0") == FILES["z-0"] and is_unharmed(view) and view.stats.outages


def test_a_shard_that_was_unreadable_is_tried_again(data, monkeypatch, storage):
    with view_of(write(data, FILES | {"z-1": FILES["z-0"]})) as view:
        monkeypatch.setattr(view.outages, "why_out", lambda *_: "")  # the others read well
        storage.error = lambda: errno.EIO
        assert read(view, "z-0") == b"" and view.stats.dropped_records == 200
        storage.error = lambda: None
        assert read(view, "z-0") == FILES["z-0"]


def test_a_descriptor_stays_open_for_as_long_as_a_read_hangs_on_it(data, monkeypatch):
    def hang(fd, *args, real=os.preadv):
        file.close()  # as when its reader is killed
        return real(fd, *args)

    with view_of(write(data, FILES)) as view:
        before, file = os.listdir("/proc/self/fd"), view.open("labels")
        monkeypatch.setattr(os, "preadv", hang)
        assert read_all(file) == b"cat" and os.listdir("/proc/self/fd") == before


def test_loads_that_hang_lose_their_turns_at_inflating(monkeypatch):
    monkeypatch.setattr(inflating, "_TURN_SECONDS", 0.05)
    turns, waits = inflating._Turns(1), []
    real = turns._freed.wait
    monkeypatch.setattr(turns._freed, "wait", lambda seconds: waits.append(real(seconds)))
    with turns.take():
        for _ in range(5):
            with turns.take():
                pass
    assert len(waits) <= 1


def test_an_answering_thread_walks_away_from_an_errand_that_hangs(monkeypatch):
    monkeypatch.setattr(errands, "_GLANCE", 0.01)
    hang, outcome, discarded = threading.Event(), [], []

    def answer():
        errands.answer_while(lambda: False)
        try:
            errands.call(lambda: hang.wait(30) and "late", discarded.append)
        except errands.Abandoned:
            outcome.append("abandoned")

    (thread := threading.Thread(target=answer)).start()
    thread.join(30)
    assert outcome == ["abandoned"] and not discarded
    hang.set()
    assert wait_for(lambda: discarded) == ["late"]
