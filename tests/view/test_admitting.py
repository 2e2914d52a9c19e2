"""What an open serves when it finds a shard damaged or changed, and what it refuses."""

import gc
import json
import os
import resource
from contextlib import closing

import pytest
from inprocess import indexed, published, read, read_all, view_of
from kit import (
    MIB,
    compress,
    examples,
    inflate,
    offset_lines,
    parse,
    raises_eio,
    replace,
    rot,
    shard,
    spoil,
    start_of,
    without,
    write,
)

from tfrecordfs.index.base.errors import IndexDamaged, LossError
from tfrecordfs.vfs.view import opener

pytestmark = pytest.mark.usefixtures("no_parity", "pauses")

SET = [examples(1, 50, 999) + examples(49, (100, 300), 1000 * n + 1000) for n in range(4)]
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
def test_its_reader_gets_what_is_left(data, tmp_path, stored, served):
    with view_of(write_set(data, stored), tmp_path / "index", encoding=served) as view:
        rot_record(data / NAME, 10)
        for _ in range(2):
            assert parse(inflate(read(view, NAME), served)) == without(PAYLOADS, 10)
        assert (view.stats.dropped_records, view.stats.failed_reads) == (1, 0)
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
def test_a_shard_that_can_have_stand_ins_is_not_read_whole_when_it_is_opened(
    data, monkeypatch, payloads, is_checked
):
    with view_of(write(data, {"a": shard(payloads)})) as view:
        reads, real = [], os.pread
        monkeypatch.setattr(os, "pread", lambda *args: reads.append(args) or real(*args))
        view.open("a").close()
        assert (sum(size for _, size, _ in reads) > len(payloads[0]) + 28) == is_checked


def test_rot_after_the_open_is_eio_once(data):
    payloads = examples(30, 100_000)
    with view_of(write(data, {"a": compress(shard(payloads), "gzip", level=0)})) as view:
        with closing(view.open("a")) as file, raises_eio():
            rot(data / "a", 2 * MIB + 5000)
            read_all(file)
        assert len(set(found := parse(inflate(read(view, "a"), "gzip")))) == 29
        assert len(found) == 30, "its reader may have a checkpoint, so the offsets stay"


def test_a_frozen_view_scans_in_memory_and_takes_no_other_records(data, tmp_path):
    index = published(write_set(data), tmp_path / "published")
    before = (index / "data.mdb").read_bytes()
    with view_of(data, index, frozen=True) as view:
        rot_record(data / NAME, 10)
        assert without(parse(inflate(read(view, NAME), "gzip")), 10) == without(PAYLOADS, 10)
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
@pytest.mark.parametrize("how", ["a record", "shifted", "cut"])
def test_a_count_or_offsets_that_may_have_been_served_stay_true(
    data, tmp_path, served, sidecar, how
):
    path = write_sidecars(write_set(data)) / NAME
    with view_of(data, tmp_path / "index", encoding=served, max_stand_ins=25) as view:
        told = read(view, sidecar)
        if how == "a record":
            rot_record(path, 10)
        elif how == "shifted":  # as when ruined deflate data gives too few bytes
            plain = shard(PAYLOADS)
            rot(path, 0, compress(plain[:3000] + plain[3007:], "gzip", level=0))
        elif how == "cut":
            rot_record(path, 10)
            os.truncate(path, start_of(PAYLOADS, 45) + 60)
        found = parse(inflate(first := read(view, NAME), served))
        assert list(map(len, found)) == list(map(len, PAYLOADS)) and read(view, sidecar) == told
        listed = {each.record: each for each in view.stats.substitutions}
        assert without(found, *listed) == without(PAYLOADS, *listed)
        assert len(listed) in {"cut": [6]}.get(how, [1])
        for number, each in listed.items():
            assert found[number].startswith(PAYLOADS[each.donor_record])
        assert read(view, NAME) == first and not view.stats.dropped_records
        view.reload()
        assert len(parse(inflate(read(view, NAME), served))) == 50
        assert read(view, "dataset_info.json") == (data / "dataset_info.json").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["none", "gzip"])
@pytest.mark.parametrize("size", [20_000, MIB + 9], ids=["small", "large"])
def test_offsets_are_kept_over_many_segments_when_bytes_are_lost(data, stored, size):
    payloads = examples(6 * MIB // size + 1, size, first=1000)
    content, at = shard(payloads), start_of(payloads, 2) + 99
    write(data, {"a": compress(content, stored, 0), "a.idx": offset_lines(payloads)})
    with view_of(data, encoding="none", max_stand_ins=100) as view:
        replace(data / "a", compress(content[:at] + content[at + MIB : -99], stored, 0))
        found, listed = parse(read(view, "a")), view.stats.substituted_in("a")
        assert without(found, *listed) == without(payloads, *listed) and set(found) < set(payloads)
        assert len(found) == len(payloads) and len(listed) <= MIB // size + 3


@pytest.mark.parametrize("why", ["past the limit", "gone", "fail", "other damage"])
def test_a_corrected_count_that_cant_be_kept_is_refused_until_a_reload(data, why):
    path = write_sidecars(write_set(data)) / NAME
    with view_of(
        data, allow_loss=["*"], on_damage="fail" if why == "fail" else "substitute"
    ) as view:
        told, version = read(view, "dataset_info.json"), view.lookup(NAME)
        if why == "other damage":
            replace(path, compress(spoil(SET[2], 7), "gzip"))
        else:
            path.unlink() if why == "gone" else os.truncate(path, 11_000 if why == "fail" else 2000)
        with raises_eio():
            read(view, NAME)
        assert read(view, "dataset_info.json") == told and view.lookup(NAME) is version
        assert not (view.stats.dropped_records or view.stats.substituted_records)
        lost = view.reload().totals.lost_records
        lengths = json.loads(read(view, "dataset_info.json"))["splits"][0]["shardLengths"]
        assert int(lengths[1]) == 50 - lost == 50 - view.stats.dropped_records < 50


def test_a_layout_with_stand_ins_is_the_same_from_a_published_index(data, tmp_path):
    with view_of(write_sidecars(write_set(data)), tmp_path / "index") as view:
        rot_record(data / NAME, 10)
        served = read(view, NAME)
        view.dataset.publish(view.dataset.update().catalog, str(tmp_path / "published"))
    with view_of(data, tmp_path / "published", frozen=True) as view:
        assert read(view, NAME) == served and len(parse(inflate(served, "gzip"))) == 50


def test_records_of_another_file_are_not_served(data):
    own, other = (shard(examples(200, 100, first)) for first in (1000, 2000))
    with view_of(write(data, {"a-0": own, "a-1": other}), encoding="gzip") as view:
        rot(data / "a-0", 4096, other[4096:12288])
        with raises_eio():
            read(view, "a-0")


def test_records_never_move_under_an_offset_index(data):
    files = {"a": shard(NOT_PROTOBUF), "a.idx": offset_lines(NOT_PROTOBUF)}
    with view_of(write(data, files)) as view:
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


@pytest.mark.parametrize("stored", ["none", "gzip"])
@pytest.mark.parametrize("how", ["in place", "by rename"])
def test_max_loss_holds_for_a_cut_shard(data, stored, how):
    content = (write_set(data, stored) / NAME).read_bytes()
    with view_of(data, max_loss=0) as view:
        version = view.lookup(NAME)
        os.truncate(data / NAME, 2000) if how == "in place" else replace(
            data / NAME, content[:2000]
        )
        with raises_eio():
            read(view, NAME)
        assert view.lookup(NAME) is version and not view.stats.dropped_records
        replace(data / NAME, content)
        assert read(view, NAME) == content


def test_a_refused_reload_of_a_frozen_view_does_not_let_the_new_version_in(data, tmp_path):
    index = published(write_set(data, "none"), tmp_path / "published")
    with view_of(data, index, frozen=True, max_loss=0) as view:
        replace(data / NAME, spoil(SET[2], 7))
        published(data, index)
        with pytest.raises(LossError):
            view.reload()
        with raises_eio():
            read(view, NAME)


def test_an_open_adds_its_loss_to_that_of_a_shard_that_only_the_index_remembers(data, tmp_path):
    large = write_set(data) / NAME.replace("1-", "0-")
    large.write_bytes(compress(shard(examples(2000)), "gzip", level=0))
    known = indexed(data, tmp_path / "index").report.totals.shard_bytes
    percent = 100 * (large.stat().st_size + 1000) / known
    large.unlink()
    with view_of(data, tmp_path / "index", max_loss=percent, rescan=True) as view:
        rot_record(data / NAME, 10)
        assert parse(inflate(read(view, NAME), "gzip")) == without(PAYLOADS, 10)
        os.truncate(data / NAME, 2000)
        with raises_eio():
            read(view, NAME)


def test_running_out_of_descriptors_says_nothing_about_a_shard(data):
    with view_of(write_set(data), exact=[NAME]) as view:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            with raises_eio():
                view.open(NAME)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert view.stats.failed_reads == 1 and not (
            view.news.suspects or view.stats.exact_failures
        )
        assert read(view, NAME) == (data / NAME).read_bytes()


def test_map_blocks_stay_in_memory_only_while_they_are_served_or_open(data, tmp_path):
    index = published(write_set(data, "none"), tmp_path / "published")
    with view_of(data, index, frozen=True) as view:
        os.truncate(data / NAME, start_of(PAYLOADS, 20))
        with closing(view.open(NAME)) as file:
            row = view.contents.catalog.rows[NAME]
            replace(data / NAME, shard(PAYLOADS))
            view.reload()
            assert view.dataset.map_block(row, row.blocks[0])
            assert parse(read_all(file)) == PAYLOADS[:20]
        del file
        gc.collect()
        with pytest.raises(IndexDamaged):
            view.dataset.map_block(row, row.blocks[0])


@pytest.mark.parametrize("how", ["rot", "zeroed by a writer", "deleted"])
def test_a_frozen_view_serves_a_shard_again_once_it_is_mended(data, tmp_path, how):
    content = (write_set(data) / NAME).read_bytes()
    with view_of(data, published(data, tmp_path / "published"), frozen=True) as view:
        if how == "rot":
            rot_record(data / NAME, 10)
        else:
            (data / NAME).unlink() if how == "deleted" else write(data, {NAME: bytes(len(content))})
        found = read(view, NAME)
        assert PAYLOADS[10] not in parse(inflate(found, "gzip")) if how == "rot" else not found
        write(data, {NAME: content})
        assert read(view, NAME) == content


@pytest.mark.parametrize("late", [b"junk", shard(SET[3])], ids=["junk", "valid"])
def test_a_missing_shard_counts_until_a_reload_serves_it(data, late):
    missing = write_set(data, "none") / NAME.replace("1-", "3-")
    missing.unlink()
    with view_of(data, max_loss=30) as view:
        missing.write_bytes(late)
        os.truncate(data / NAME, start_of(PAYLOADS, 10))
        with raises_eio():
            read(view, NAME)


@pytest.mark.parametrize("limits", [{"max_loss": 0}, {"exact": ["*"]}], ids=["max_loss", "exact"])
@pytest.mark.parametrize("frozen", [False, True])
def test_records_that_are_gained_and_withheld_are_no_loss(data, tmp_path, frozen, limits):
    index = published(write_sidecars(write_set(data, "none")), tmp_path / "published")
    with view_of(data, index if frozen else None, frozen=frozen, **limits) as view:
        (data / NAME).write_bytes(shard(PAYLOADS + SET[0][:5]))
        assert parse(read(view, NAME)) == PAYLOADS


def test_a_loss_still_counts_while_its_repair_is_withheld(data):
    write(write_sidecars(write_set(data, "none")), {NAME: spoil(PAYLOADS, *range(10, 30))})
    (data / f"{NAME}.idx").unlink()
    other = NAME.replace("1-", "2-")
    with view_of(data, allow_loss=["*"], max_loss=14, max_stand_ins=100) as view:
        replace(data / NAME, shard(PAYLOADS))
        assert parse(read(view, NAME)) == without(PAYLOADS, *range(10, 30))
        replace(data / other, spoil(SET[2], *range(10, 30)))
        with raises_eio():
            read(view, other)
        view.reload()
        assert parse(read(view, other)) == without(SET[2], *range(10, 30))


def test_what_a_log_loses_is_not_counted_as_dropped(data):
    log = "events.out.tfevents.1.host"
    with view_of(write(write_set(data), {log: shard(PAYLOADS)}), max_loss=0) as view:
        os.truncate(data / log, start_of(PAYLOADS, 10) + 20)
        assert parse(read(view, log)) == PAYLOADS[:10] and not view.stats.dropped_records


def test_an_ordinary_shard_whose_donors_cant_be_read_drops_its_record(data, monkeypatch):
    def fail(*_):
        raise OSError("it no longer matches the index")

    monkeypatch.setattr("tfrecordfs.index.layout.vacancies.Vacancies.fill", fail)
    with view_of(write_set(data)) as view:
        read(view, NAME)
        rot_record(data / NAME, 10)
        assert parse(inflate(read(view, NAME), "gzip")) == without(PAYLOADS, 10)
