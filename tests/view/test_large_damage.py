"""Shards that lose much or all of their records, and records from elsewhere."""

import os
import random
from collections import Counter
from contextlib import closing

import pytest
from inprocess import published, read, read_all, view_of
from kit import MIB, examples, parse, raises_eio, replace, rot, shard, start_of, without, write

from tfrecordfs.index.layout import allowance
from tfrecordfs.vfs.read import disk_cache

pytestmark = pytest.mark.usefixtures("no_parity", "pauses")

FIRST = 1 << 14  # from here on, every id takes three bytes


def make_set(data, shards, records=40, size=(100, 300)):
    payloads = [examples(records, size, FIRST + n * records) for n in range(shards)]
    write(data, {f"p-{n}": shard(each) for n, each in enumerate(payloads)})
    return payloads


def ruin(path, how):
    if how == "zeroed":
        rot(path, 0, bytes(path.stat().st_size))
    elif how == "zeroed by a writer":
        path.write_bytes(bytes(path.stat().st_size))
    elif how == "cut":
        os.truncate(path, path.stat().st_size // 10)
    else:
        path.unlink()


def check_stand_ins(view, payloads, victim, served):
    """Each record is its own, or the very donor that the view reports. Returns those."""
    listed = {each.record: each for each in view.stats.substitutions if each.shard == f"p-{victim}"}
    assert list(map(len, served)) == list(map(len, payloads[victim]))
    for number, payload in enumerate(served):
        donor = listed[number].donor_record if number in listed else number
        assert payload.startswith(payloads[victim][donor])
    return [each.donor_record for each in listed.values()]


@pytest.mark.parametrize("how", ["zeroed", "zeroed by a writer", "cut", "deleted"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_shard_that_is_ruined_before_its_open_has_what_is_left(data, tmp_path, how, frozen):
    payloads = make_set(data, 3)
    index = published(data, tmp_path / "published") if frozen else None
    with view_of(data, index, frozen=frozen, max_stand_ins=100) as view:
        ruin(data / "p-1", how)
        left = parse(read(view, "p-1"))
        assert left == payloads[1][: len(left)] and bool(left) == (how == "cut")
        assert view.stats.dropped_by_shard == {"p-1": 40 - len(left)}
        assert view.stats.failed_reads == view.stats.substituted_records == 0


def lose_most(view, data, name):
    """Zeroes 30 of a shard's 40 records under its reader."""
    with closing(view.open(name)) as file:
        rot(data / name, file.size // 4, bytes(file.size * 3 // 4))
        return parse(read_all(file))


@pytest.mark.parametrize(("percent", "allowed"), [(1, 0), (7.4, 0), (7.5, 1), (15, 2)])
def test_the_share_is_of_the_whole_set_and_a_reload_frees_it(data, percent, allowed):
    make_set(data, 10, size=100)
    write(data, {"other-0": shard(examples(9999, 1))})
    with view_of(data, max_stand_ins=percent) as view:
        for number in range(1, allowed + 1):
            assert len(lose_most(view, data, f"p-{number}")) == 40
        with raises_eio():
            lose_most(view, data, "p-5")
        assert len(parse(read(view, "p-5"))) == 10  # its next open gets what is left
        rot(data / "p-0", 20)
        assert len(parse(read(view, "p-0"))) == 40  # every shard may always have a few
        if allowed == 2:
            view.reload()
            assert len(lose_most(view, data, "p-9")) == 40


def test_a_mount_has_a_most_in_all(data, monkeypatch):
    monkeypatch.setattr(allowance, "MOST_STAND_INS", 59)
    make_set(data, 3, size=100)
    with view_of(data, max_stand_ins=100) as view:
        lose_most(view, data, "p-0")
        with raises_eio():
            lose_most(view, data, "p-1")


@pytest.mark.parametrize("how", ["past the limit", "replaced", "fail"])
def test_a_shorter_shard_is_served_as_it_is_now(data, how):
    payloads = make_set(data, 3)
    options = {"past the limit": {}, "replaced": {"max_stand_ins": 100}}
    with view_of(data, **options.get(how, {"max_stand_ins": 100, "on_damage": "fail"})) as view:
        if how == "replaced":
            replace(data / "p-1", shard(payloads[1][:4]))
        else:
            os.truncate(data / "p-1", start_of(payloads[1], 4))
        assert parse(read(view, "p-1")) == payloads[1][:4] and not view.stats.substituted_records
        assert view.stats.dropped_records == 36


def test_a_shard_that_is_written_again_without_some_records_is_no_damage(data):
    payloads = make_set(data, 3)
    with view_of(data) as view:
        (data / "p-1").write_bytes(shard(without(payloads[1], 5)))
        assert parse(read(view, "p-1")) == without(payloads[1], 5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [30_000, 1_500_000], ids=["small", "large"])
def test_a_shard_that_is_cut_under_its_reader(data, size):
    payloads = make_set(data, 5, 120 if size < MIB else 3, size)
    with view_of(data, max_stand_ins=20) as view, closing(view.open("p-2")) as file:
        os.truncate(data / "p-2", 2 * MIB)
        assert check_stand_ins(view, payloads, 2, parse(read_all(file)))


def test_a_shard_that_is_written_again_under_its_reader_gets_no_stand_ins(data):
    make_set(data, 3, 30, (50_000, 90_000))
    with view_of(data, max_stand_ins=100) as view, closing(view.open("p-1")) as file:
        (data / "p-1").write_bytes(shard(examples(3)))
        with raises_eio("rewritten"):
            file.read_into(memoryview(bytearray(9)), file.size - 9)


def test_donors_are_used_again_only_when_all_have_been(data):
    make_set(data, 1, size=100)
    with view_of(data, max_stand_ins=100) as view:
        assert set(Counter(lose_most(view, data, "p-0")).values()) == {4}


@pytest.mark.parametrize("size", [100, MIB + 5000], ids=["small", "large"])
def test_with_no_room_on_disk_stand_ins_are_copied_again(data, monkeypatch, size):
    monkeypatch.setattr(disk_cache, "BUDGET", 0)
    payloads = make_set(data, 1, 2, size)
    with view_of(data) as view:
        rot(data / "p-0", start_of(payloads[0], 1) + 30)
        for _ in range(2):
            assert parse(read(view, "p-0")) == [payloads[0][0]] * 2
        with closing(view.open("p-0")) as file, raises_eio():
            rot(data / "p-0", 30)
            read_all(file)


def test_a_long_hole_is_not_waited_for_at_every_segment(data, pauses):
    payloads = make_set(data, 1, 8, 900_000)
    with view_of(data, max_stand_ins=100) as view:
        rot(data / "p-0", start_of(payloads[0], 1), bytes(start_of(payloads[0], 7)))
        pauses += [lambda: None] * 100
        assert parse(read(view, "p-0")) == [payloads[0][0]] * 8 and len(pauses) >= 100 - 9


@pytest.mark.parametrize(("size", "length"), [(200, 4096), (3000, 4096), (3000, 128 << 10)])
def test_foreign_pages_among_records_of_one_size_are_damage(data, size, length):
    payloads, rng = make_set(data, 2, 300, size), random.Random(0)
    clean, foreign = map(shard, payloads)
    for at in [0, *(4096 * rng.randrange((len(clean) - length) // 4096) for _ in range(3))]:
        with view_of(write(data, {"p-0": clean}), max_stand_ins=10) as view:
            rot(data / "p-0", at, foreign[at : at + length])
            donors = check_stand_ins(view, payloads, 0, parse(read(view, "p-0")))
            assert 0 < len(donors) < length // size + 6 and not view.stats.failed_reads


def test_a_foreign_record_with_the_right_tag_is_not_taken_for_ours(data):
    ours = examples(60, 100, FIRST)
    by_tag = {shard([each])[-4]: each for each in examples(3000, 100, 2 * FIRST)}
    theirs = [by_tag[shard([each])[-4] ^ (n % 2)] for n, each in enumerate(ours)]
    with view_of(write(data, {"p-0": shard(ours)})) as view:
        start, stop = start_of(ours, 20), start_of(ours, 29)
        rot(data / "p-0", start, shard(theirs)[start:stop])
        assert len(check_stand_ins(view, [ours], 0, parse(read(view, "p-0")))) == 9
