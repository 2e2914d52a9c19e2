"""Shards that can have no stand-ins are checked whole when they are opened."""

import json
import os
from contextlib import closing

import pytest
from inprocess import indexed, published, read, read_all, view_of
from kit import (
    MIB,
    compress,
    examples,
    inflate,
    is_subsequence,
    offset_lines,
    parse,
    raises_eio,
    rot,
    shard,
    start_of,
    without,
    write,
)

from tfrecordfs.vfs.view import opener

pytestmark = pytest.mark.usefixtures("pauses")

SET = [examples(50, (100 if n == 1 else 50, 300), 1000 * n + 1000) for n in range(4)]
PAYLOADS, NAME = SET[1], "toy-train.tfrecord-00001-of-00004"
NOT_PROTOBUF = [b"\0" + bytes(range(size)) for size in range(30, 60)]


def write_set(data, encoding="gzip"):
    """Stored blocks, so that a byte of the file is a byte of a record."""
    names = (f"toy-train.tfrecord-{n:05}-of-00004" for n in range(4))
    contents = (compress(shard(each), encoding, level=0) for each in SET)
    return write(data, dict(zip(names, contents, strict=True)))


def rot_record(path, number):
    rot(path, start_of(PAYLOADS, number) + 60)


@pytest.mark.parametrize(
    ("stored", "served"), [("gzip", "gzip"), ("zlib", "zlib"), ("gzip", "none"), ("none", "gzip")]
)
def test_its_reader_gets_the_salvaged_shard(data, tmp_path, caplog, stored, served):
    with view_of(write_set(data, stored), tmp_path / "index", encoding=served) as view:
        read(view, NAME)
        rot_record(data / NAME, 10)
        for _ in range(2):
            assert parse(inflate(read(view, NAME), served)) == without(PAYLOADS, 10)
        assert (view.stats.dropped_records, view.stats.failed_reads) == (1, 0)
    assert caplog.text.count("so it is salvaged") == 1
    assert indexed(data, tmp_path / "index").catalog.rows[NAME].records == 49


def test_so_does_the_reader_of_records_that_are_no_protobuf(data):
    with view_of(write(data, {"a": shard(NOT_PROTOBUF)})) as view:
        rot(data / "a", start_of(NOT_PROTOBUF, 20) + 15)
        assert parse(read(view, "a")) == without(NOT_PROTOBUF, 20)


def test_stand_ins_that_are_never_served_are_not_counted(data):
    payloads = [b"\0" * size for size in [300_000] * 6 + [400_000]]
    with view_of(write(data, {"a": shard(payloads)})) as view:
        for number in (0, 6):
            rot(data / "a", start_of(payloads, number) + 15)
        assert parse(read(view, "a")) == payloads[1:6]
        assert (view.stats.substituted_records, view.stats.dropped_records) == (0, 2)


@pytest.mark.parametrize("how", ["zeroed", "deleted"])
def test_one_with_nothing_left_is_empty(data, how):
    content = (write_set(data) / NAME).read_bytes()
    with view_of(data) as view:
        rot(data / NAME, 0, bytes(len(content))) if how == "zeroed" else (data / NAME).unlink()
        assert read(view, NAME) == b"" and view.stats.dropped_records == 50
        write(data, {NAME: content})
        assert read(view, NAME) == content


@pytest.mark.parametrize("why", ["max_loss", "the last of its set", "too large", "fail"])
def test_where_it_is_eio_instead(data, monkeypatch, why):
    write_set(data)
    options = {"max_loss": {"max_loss": 1}, "fail": {"on_damage": "fail"}}.get(why, {})
    if why == "too large":
        monkeypatch.setattr(opener, "LARGEST_CHECKED", 1000)
    elif why == "the last of its set":
        for other in set(data.iterdir()) - {data / NAME}:
            other.unlink()
    with view_of(data, **options) as view:
        rot(data / NAME, 0, bytes((data / NAME).stat().st_size))
        with raises_eio("checksum mismatch"):
            read(view, NAME)
        assert not view.stats.dropped_records


@pytest.mark.parametrize(
    ("payloads", "is_checked"),
    [
        (PAYLOADS, False),
        ([bytes(300_000)] * 7, False),
        ([bytes(300_000)] * 6 + [bytes(300_007)], True),
    ],
    ids=["protobuf", "one size", "neither"],
)
def test_a_shard_that_can_have_stand_ins_is_not_read_when_it_is_opened(
    data, monkeypatch, payloads, is_checked
):
    with view_of(write(data, {"a": shard(payloads)})) as view:
        reads, real = [], os.pread
        monkeypatch.setattr(os, "pread", lambda *args: reads.append(args) or real(*args))
        view.open("a").close()
        assert bool(reads) == is_checked


def test_rot_after_the_open_is_eio_once(data):
    payloads = examples(30, 100_000)
    with view_of(write(data, {"a": compress(shard(payloads), "gzip", level=0)})) as view:
        with closing(view.open("a")) as file, raises_eio():
            rot(data / "a", 2 * MIB + 5000)
            read_all(file)
        assert len(parse(inflate(read(view, "a"), "gzip"))) == 29


def test_a_frozen_view_salvages_in_memory_and_takes_no_other_records(data, tmp_path):
    index = published(write_set(data), tmp_path / "published")
    before = (index / "data.mdb").read_bytes()
    with view_of(data, index, frozen=True) as view:
        rot_record(data / NAME, 10)
        assert parse(inflate(read(view, NAME), "gzip")) == without(PAYLOADS, 10)
        other = NAME.replace("1-", "2-")
        rot(data / other, 0, compress(shard(SET[2][::-1]), "gzip", level=0))
        with raises_eio():
            read(view, other)
    assert (index / "data.mdb").read_bytes() == before


def write_sidecars(data):
    split = {"name": "train", "shardLengths": ["50"] * 4, "numBytes": "1"}
    info = {"name": "toy", "fileFormat": "tfrecord", "splits": [split]}
    sidecars = {"dataset_info.json": json.dumps(info).encode()}
    return write(data, sidecars | {f"{NAME}.idx": offset_lines(PAYLOADS)})


@pytest.mark.parametrize("served", ["gzip", "none"])
@pytest.mark.parametrize("sidecar", ["dataset_info.json", f"{NAME}.idx"])
@pytest.mark.parametrize("how", ["a record", "shifted", "cut", "deleted"])
def test_a_count_or_offsets_that_were_served_stay_true(data, served, sidecar, how):
    path = write_sidecars(write_set(data)) / NAME
    with view_of(data, encoding=served, max_stand_ins=25) as view:
        told = read(view, sidecar)
        if how == "a record":
            rot_record(path, 10)
        elif how == "shifted":  # as when ruined deflate data gives too few bytes
            plain = shard(PAYLOADS)
            rot(path, 0, compress(plain[:3000] + plain[3007:], "gzip", level=0))
        else:
            path.unlink() if how == "deleted" else os.truncate(path, 5000)
        found = parse(inflate(first := read(view, NAME), served))
        assert list(map(len, found)) == list(map(len, PAYLOADS)) and read(view, sidecar) == told
        listed = {each.record: each for each in view.stats.substitutions}
        assert without(found, *listed) == without(PAYLOADS, *listed)
        assert len(listed) in {"cut": range(25, 35), "deleted": [50]}.get(how, [1])
        for number, each in listed.items():
            assert found[number].startswith(SET[int(each.donor_shard[-10])][each.donor_record])
        assert read(view, NAME) == first and not view.stats.dropped_records
        if how != "deleted":
            view.reload()
            assert parse(inflate(read(view, NAME), served)) == without(PAYLOADS, *listed)
            assert read(view, sidecar) != told


@pytest.mark.parametrize("why", ["not served", "past the limit"])
def test_otherwise_the_sidecars_follow_the_salvaged_shard(data, why):
    with view_of(write_sidecars(write_set(data))) as view:
        if why == "past the limit":
            read(view, "dataset_info.json")
        os.truncate(data / NAME, 2000 if why == "past the limit" else 11_000)
        found = parse(inflate(read(view, NAME), "gzip"))
        assert is_subsequence(found, PAYLOADS) and view.stats.dropped_records == 50 - len(found) > 0
        lengths = json.loads(read(view, "dataset_info.json"))["splits"][0]["shardLengths"]
        assert lengths[1] == str(len(found))


def test_records_of_another_file_are_not_salvaged(data, caplog):
    own, other = (shard(examples(200, 100, first)) for first in (1000, 2000))
    with view_of(write(data, {"a-0": own, "a-1": other}), encoding="gzip") as view:
        rot(data / "a-0", 4096, other[4096:12288])
        with raises_eio():
            read(view, "a-0")
    assert "records that were not indexed" in caplog.text


def test_records_never_move_under_an_offset_index_that_was_read(data):
    files = {"a": shard(NOT_PROTOBUF), "a.idx": offset_lines(NOT_PROTOBUF)}
    with view_of(write(data, files)) as view:
        read(view, "a.idx")
        rot(data / "a", start_of(NOT_PROTOBUF, 20) + 15)
        with raises_eio():
            read(view, "a")
        view.reload()
        assert parse(read(view, "a")) == without(NOT_PROTOBUF, 20)


@pytest.mark.parametrize("on_damage", ["substitute", "fail"])
@pytest.mark.parametrize("stored", ["none", "gzip"])
def test_a_cut_shard_is_healed_by_a_replica_or_else_counted(data, tmp_path, stored, on_damage):
    content = (write_set(data, stored) / NAME).read_bytes()
    replica = write(tmp_path / "replica", {NAME: content})
    for replicas in ([replica], []):
        with view_of(write(data, {NAME: content}), replicas=replicas, on_damage=on_damage) as view:
            os.truncate(data / NAME, 2000)
            found = parse(inflate(read(view, NAME), stored))
            assert found == PAYLOADS[: 50 - view.stats.dropped_records]
            assert (found == PAYLOADS) == bool(replicas)


def test_max_loss_holds_for_a_cut_shard(data):
    with view_of(write_set(data), max_loss=1) as view, raises_eio():
        os.truncate(data / NAME, 2000)
        read(view, NAME)


@pytest.mark.parametrize("how", ["rot", "zeroed by a writer", "deleted"])
def test_a_frozen_view_serves_a_shard_again_once_it_is_mended(data, tmp_path, how):
    content = (write_set(data) / NAME).read_bytes()
    with view_of(data, published(data, tmp_path / "published"), frozen=True) as view:
        if how == "rot":
            rot_record(data / NAME, 10)
        else:
            (data / NAME).unlink() if how == "deleted" else write(data, {NAME: bytes(len(content))})
        found = read(view, NAME)
        assert parse(inflate(found, "gzip")) == without(PAYLOADS, 10) if how == "rot" else not found
        write(data, {NAME: content})
        assert read(view, NAME) == content
