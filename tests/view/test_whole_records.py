"""A reader gets a whole record or an error, and every error is heard of."""

import errno
import os
import random
from contextlib import closing

import pytest
from inprocess import read, view_of
from kit import MIB, compress, examples, parse, raises_eio, rot, shard, start_of, write

from tfrecordfs.vfs.fuse.adapter import Filesystem
from tfrecordfs.vfs.read.cache import SegmentReader
from tfrecordfs.vfs.recovery import delivery

pytestmark = pytest.mark.usefixtures("no_parity", "pauses")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(delivery, "_PATIENCE", 0.01)


def pread(file, start, stop):
    buffer = memoryview(bytearray(stop - start))
    return bytes(buffer[: file.read_into(buffer, start)])


@pytest.mark.parametrize("size", [110_000, 2 * MIB])
def test_the_rest_of_a_record_that_has_gone_bad_is_refused(data, size):
    payloads = examples(6, size)
    start, stop = start_of(payloads, 3), start_of(payloads, 4)
    with view_of(write(data, {"a": shard(payloads)})) as view:
        with closing(view.open("a")) as file:
            pread(file, start, start + 5000)
        rot(data / "a", stop - 100)
        with closing(view.open("a")) as file:
            with raises_eio("may have had part"):
                pread(file, start + 5000, stop)
            assert parse(pread(file, start, stop))[0] in payloads[:3] + payloads[4:]
            assert pread(file, start + 5000, stop)
        assert view.stats.failed_reads == 1


def test_a_record_that_nobody_has_had_is_replaced_from_any_place(data):
    payloads = examples(6, 110_000)
    start, stop = start_of(payloads, 3), start_of(payloads, 4)
    with view_of(write(data, {"a": shard(payloads)})) as view:
        with closing(view.open("a")) as file:
            pread(file, 0, 5000)
        rot(data / "a", stop - 100)
        with closing(view.open("a")) as file:
            rest = pread(file, start + 5000, stop)
            assert parse(pread(file, start, start + 5000) + rest)[0] in payloads


def test_no_stand_in_goes_out_while_another_reader_is_inside_the_record(data):
    payloads = examples(6, 110_000)
    start, stop = start_of(payloads, 3), start_of(payloads, 4)
    with view_of(write(data, {"a": shard(payloads)})) as view:
        with closing(view.open("a")) as first:
            pread(first, 0, start + 5000)
            rot(data / "a", stop - 100)
            with raises_eio():
                read(view, "a")
        assert len(parse(read(view, "a"))) == 6


@pytest.mark.parametrize("error", [RuntimeError("a bug"), OSError(errno.EIO, "x"), MemoryError()])
@pytest.mark.parametrize("method", ["__init__", "read_into"])
def test_any_failure_is_logged_counted_and_marked_once(data, monkeypatch, caplog, method, error):
    def fail(*_):
        raise error

    with view_of(write(data, {"a": shard(examples(5))})) as view:
        monkeypatch.setattr(SegmentReader, method, fail)
        with pytest.raises(OSError) as failure:
            read(view, "a")
        assert Filesystem(view).errno_for("read", failure.value) == errno.EIO
        assert view.stats.failed_reads == caplog.text.count("failed (EIO)") == 1
        assert list(view.news.suspects) == ["a"]


def test_an_eio_from_outside_the_view_is_heard_of_too(data, caplog):
    with view_of(write(data, {"a": shard(examples(5))})) as view:
        Filesystem(view).errno_for("opendir", OSError(errno.EIO, os.strerror(errno.EIO)))
        assert view.stats.failed_reads == 1 and "opendir failed (EIO)" in caplog.text


def test_rot_at_the_start_of_a_gzip_shard_is_heard_of(data, caplog):
    write(data, {"a": compress(shard(examples(500)), "gzip")})
    with view_of(data, encoding="none", on_damage="fail") as view:
        rot(data / "a", 1000)
        with raises_eio():
            read(view, "a")
        assert (
            view.stats.failed_reads == 1 and "a" in view.news.suspects and "a: read" in caplog.text
        )


@pytest.mark.parametrize("seed", range(20))
def test_a_stand_in_is_exposed_by_just_those_bytes_that_went_out_before_it(seed):
    rng, shared, had = random.Random(seed), delivery.Delivery(400), set()
    for _ in range(12):
        start = rng.randrange(380)
        shared.to_kernel.add(span := range(start, start + rng.randrange(20)))
        had.update(span)
    shared = delivery.Delivery(400, shared.kept())  # as after the last reader has left
    records = [range(at, at + 7) for at in range(0, 400, 8)]
    shared.replace(records, lambda: None)
    expected = [not had.isdisjoint(record) for record in records]
    assert [shared.to_kernel.exposes(run) for run in shared.runs] == expected
    shared.to_kernel.add(range(400))
    assert [shared.to_kernel.exposes(run) for run in shared.runs] == expected


def test_only_a_range_that_gets_a_stand_in_goes_out_of_date():
    shared, seen = delivery.Delivery(300), []
    for record in (range(110, 120), range(90, 110), range(200, 300)):
        shared.replace([record], lambda: None)
        seen.append([shared.generation_in(range(at, at + 100)) for at in (0, 100, 200)])
    assert seen == [[0, 1, 0], [2, 2, 0], [2, 2, 3]]
