"""Stand-ins: where they come from, how long they last, and their limits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from inprocess import read, read_all, view_of
from kit import MIB, examples, parse, raises_eio, rot, shard, start_of, without, write

from tfrecordfs.index.layout import padding
from tfrecordfs.index.records.protobuf import is_message
from tfrecordfs.vfs.read import disk_cache

pytestmark = pytest.mark.usefixtures("no_parity", "pauses")

PAYLOADS = examples(100, 100)


def spoil_on_disk(path, payloads, *numbers):
    for number in numbers:
        rot(path, start_of(payloads, number) + 14)


def donors(view):
    return {each.record: (each.donor_shard, each.donor_record) for each in view.stats.substitutions}


@pytest.mark.parametrize("bad", [(0,), (99,), (10, 11, 12), tuple(range(0, 100, 7))])
def test_only_the_bad_records_are_replaced_each_by_its_own_donor(data, bad):
    with view_of(write(data, {"a": shard(PAYLOADS)})) as view:
        spoil_on_disk(data / "a", PAYLOADS, *bad)
        served = parse(read(view, "a"))
        assert without(served, *bad) == without(PAYLOADS, *bad)
        assert [served[n] for n in bad] == [PAYLOADS[donors(view)[n][1]] for n in bad]
        assert len({number for _, number in donors(view).values()} - set(bad)) == len(bad)
        assert list(view.news.suspects) == ["a"] and view.stats.failed_reads == 0


@pytest.mark.parametrize("gap", [2, 6, 7, 200, 20_000])
def test_a_shorter_donor_is_padded(data, gap):
    (donor,) = examples(1, 10)
    payloads = [b"\0" * (len(donor) + gap), donor]
    with view_of(write(data, {"a": shard(payloads)})) as view:
        spoil_on_disk(data / "a", payloads, 0)
        served = parse(read(view, "a"))[0]
    assert served == donor + padding.field_start(gap).ljust(gap, b"\0")


def test_another_shard_never_gives_a_donor(data):
    payloads = examples(1, 5) + PAYLOADS
    write(data, {"part-0": shard(payloads), "part-1": shard(examples(3, 1))})
    with view_of(data) as view:
        with closing(view.open("part-0")) as file, raises_eio():
            spoil_on_disk(data / "part-0", payloads, 0)
            read_all(file)
        assert parse(read(view, "part-0")) == PAYLOADS and not donors(view)


@pytest.mark.parametrize("smallest", [0, 37, 100])
def test_an_open_drops_the_one_record_that_no_other_fits(data, smallest):
    payloads = [*PAYLOADS[:smallest], *examples(1, 5), *PAYLOADS[smallest:]]
    with view_of(write(data, {"a": shard(payloads)})) as view:
        spoil_on_disk(data / "a", payloads, smallest)
        assert parse(read(view, "a")) == PAYLOADS and view.stats.dropped_by_shard == {"a": 1}


def test_donors_are_near_and_the_same_in_whatever_order_the_shard_is_read(data):
    payloads = examples(400, (9000, 10_000))
    bad, found = [5, 108, 109, 110, 111, 112, 113, 250, 399], []
    for step in (1, -1):
        write(data, {"a": shard(payloads)})
        with view_of(data) as view, closing(view.open("a")) as file:
            spoil_on_disk(data / "a", payloads, *bad)
            for offset in range(0, file.size, MIB // 2)[::step]:
                file.read_into(memoryview(bytearray(MIB // 2)), offset)
            found.append(donors(view))
    assert found[0] == found[1] and sorted(found[0]) == bad
    for record, (_, donor) in found[0].items():
        fitting = [
            n for n in range(400) if n not in bad and len(payloads[n]) < len(payloads[record]) - 1
        ]
        assert sum(abs(n - record) < abs(donor - record) for n in fitting) < 12


@pytest.mark.parametrize(
    ("count", "size", "allowed"),
    [(40, 5000, 16), (2500, 3000, 25), (1000, 1000, 62), (10, 100, 5), (2, 100, 1)],
    ids=["16 records", "1%", "64 KiB", "half", "one"],
)
def test_the_limit(data, count, size, allowed):
    payloads = examples(count, size)
    with view_of(write(data, {"a": shard(payloads)})) as view:
        with closing(view.open("a")) as file, raises_eio():
            spoil_on_disk(data / "a", payloads, *range(allowed + 1))
            read_all(file)
        assert not view.stats.substituted_records
        spoil_on_disk(data / "a", payloads, allowed)  # which mends it
        assert parse(read(view, "a"))[allowed:] == payloads[allowed:]
        assert view.stats.substituted_records == allowed


def test_a_stand_in_outlasts_its_donor_and_the_healing_of_its_record(data):
    with view_of(write(data, {"a": shard(PAYLOADS)})) as view:
        spoil_on_disk(data / "a", PAYLOADS, 5)
        first = parse(read(view, "a"))
        spoil_on_disk(data / "a", PAYLOADS, 5)
        assert parse(read(view, "a")) == first != PAYLOADS
        spoil_on_disk(data / "a", PAYLOADS, donor := donors(view)[5][1])
        assert without(parse(read(view, "a")), donor) == without(first, donor)


def test_a_passing_fault_beside_a_stand_in_costs_no_record(data, pauses, monkeypatch):
    monkeypatch.setattr(disk_cache, "BUDGET", 0)
    with view_of(write(data, {"a": shard(PAYLOADS)})) as view:
        spoil_on_disk(data / "a", PAYLOADS, 5)
        first = read(view, "a")
        spoil_on_disk(data / "a", PAYLOADS, 50)
        pauses.append(lambda: spoil_on_disk(data / "a", PAYLOADS, 50))
        assert read(view, "a") == first and not pauses and list(donors(view)) == [5]


def test_readers_at_once_get_the_same_stand_ins(data):
    with view_of(write(data, {"a": shard(PAYLOADS)})) as view, ThreadPoolExecutor(8) as pool:
        spoil_on_disk(data / "a", PAYLOADS, 5, 50)
        assert len(set(pool.map(lambda _: read(view, "a"), range(16)))) == 1
        assert view.stats.substituted_records == 2


@pytest.mark.parametrize("at", [20, MIB + 20, 2 * MIB + 20])
def test_a_large_record_is_replaced_whole_wherever_it_is_hit(data, at):
    payloads = examples(2, 2 * MIB + 999)
    with view_of(write(data, {"a": shard(payloads)})) as view:
        rot(data / "a", at)
        assert parse(read(view, "a")) == [payloads[1], payloads[1]]


def test_a_large_record_that_is_partly_delivered_is_not_replaced(data):
    payloads = examples(2, 3 * MIB)
    with view_of(write(data, {"a": shard(payloads)})) as view, closing(view.open("a")) as file:
        file.read_into(memoryview(bytearray(100)), 0)
        rot(data / "a", 2 * MIB + 20)
        with raises_eio():
            read_all(file)
        assert parse(read(view, "a")) == [payloads[1], payloads[1]]


def test_a_reload_forgets_the_list_of_stand_ins_but_not_their_number(data):
    with view_of(write(data, {"a": shard(PAYLOADS)})) as view:
        spoil_on_disk(data / "a", PAYLOADS, 5)
        read(view, "a")
        view.reload()
        assert not donors(view) and view.stats.substituted_records == 1


def test_there_are_none_under_the_policy_fail(data):
    with view_of(write(data, {"a": shard(PAYLOADS)}), on_damage="fail") as view:
        spoil_on_disk(data / "a", PAYLOADS, 5)
        with raises_eio("checksum mismatch"):
            read(view, "a")
        assert view.stats.substituted_records == 0


def test_padding_fills_every_gap_exactly():
    for gap in [*range(2, 300), *range(16_380, 16_400), 1 << 21, (1 << 21) + 8]:
        message = PAYLOADS[0] + padding.field_start(gap).ljust(gap, b"\0")
        assert len(message) == len(PAYLOADS[0]) + gap
        assert is_message(lambda at, size, m=message: m[at : at + size], 0, len(message))
