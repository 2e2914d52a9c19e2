"""Damage that appears after indexing, injected below a real mount."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from driver import cli, digests, log_of, read_preloaded, report, status
from kit import (
    MIB,
    compress,
    examples,
    masked,
    parse,
    raises_eio,
    rot,
    shard,
    start_of,
    uncache,
    without,
    write,
)

from tfrecordfs.vfs.daemon import logs

pytestmark = pytest.mark.usefixtures("no_parity")

PAYLOADS = examples(20_000)
CLEAN = shard(PAYLOADS)
NAME = "train-0.tfrecord"


@pytest.mark.parametrize(
    ("fault", "stored", "served"),
    [
        *((fault, "none", "keep") for fault in ("flip", "short", "EIO", "ESTALE", "ERANGE")),
        ("flip", "gzip", "keep"),
        ("ESTALE", "gzip", "none"),
    ],
)
def test_a_bad_read_is_read_again(data, faulty, mount, read, fault, stored, served):
    source, inject = faulty
    write(data, {NAME: (content := compress(CLEAN, stored, level=1))})
    point = mount(source, "--encoding", served)
    inject({"fault": fault, "at": MIB + 500_000, "times": 3})
    assert read(point / NAME) == (content if served == "keep" else CLEAN)
    state = status(point)
    assert (state["healed_reads"], state["substituted_records"], state["failed_reads"]) == (1, 0, 0)
    assert "healed by reading again; this machine's memory" in log_of(point)


def test_tensorflow_dies_of_a_flaky_source_and_not_through_the_mount(tf, data, faulty, mount):
    source, inject = faulty
    write(data, {NAME: shard(PAYLOADS[:200])})
    point = mount(source)
    for folder, error in ((source, "DataLossError"), (point, None)):
        inject({"fault": "flip", "at": 9000, "times": 1})
        records, problem = tf.read(folder / NAME)
        assert (problem and problem.partition(":")[0]) == error
    assert records == digests(PAYLOADS[:200])


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_replicas_heal_exactly(data, tmp_path, mount, read, encoding):
    files = {f"sub/{NAME}": compress(CLEAN, encoding, level=1)}
    write(data, files)
    replicas = [
        write(tmp_path / "wrong", {f"sub/{NAME}": CLEAN[::-1]}),
        write(tmp_path / "right", files),
    ]
    point = mount(data, "--replica", replicas[0], "--replica", replicas[1])
    rot(data / "sub" / NAME, 5000, bytes(4096))
    assert read(point / "sub" / NAME) == files[f"sub/{NAME}"]
    assert (status(point)["healed_reads"], status(point)["substituted_records"]) == (1, 0)
    point = mount(data, "--replica", replicas[1])
    (data / "sub" / NAME).unlink()
    assert read(point / "sub" / NAME) == files[f"sub/{NAME}"]
    assert (
        "can't use the replica"
        in cli("mount", data, tmp_path / "m", "--replica", "absent", code=2).stderr
    )


def test_two_damaged_copies_make_one_good_one(data, tmp_path, mount, read):
    replica = write(tmp_path / "replica", {NAME: CLEAN})
    point = mount(write(data, {NAME: CLEAN}), "--replica", replica)
    rot(data / NAME, 100)
    rot(replica / NAME, 90_000)
    assert read(point / NAME) == CLEAN


def stand_in_case(which):
    """The payloads, where to damage them, and with what."""
    payloads = examples(600, (20, 60))
    if which == "large":
        payloads[7:10] = examples(3, (2 * MIB, 3 * MIB), first=7)
        victim = max((7, 8, 9), key=lambda number: len(payloads[number]))
        return payloads, start_of(payloads, victim + 1) - 10, None
    payloads[300], payloads[500] = examples(1, 9, first=300)[0], examples(1, 5, first=500)[0]
    if which == "page":
        return payloads, 8192, bytes(4096)
    victim = {"first": 0, "last": 599, "all but the smallest": 300}[which]
    return payloads, start_of(payloads, victim) + 14, None


@pytest.mark.parametrize("which", ["first", "last", "all but the smallest", "page", "large"])
def test_stand_ins_keep_tensorflow_running(tf1, tf2, data, mount, which):
    payloads, at, ruin = stand_in_case(which)
    write(data, {NAME: shard(payloads), "train-1.tfrecord": shard(examples(9, 1, first=1000))})
    write(data, {"val-0.tfrecord": shard(examples(9, 0, first=2000))})
    point = mount(data)
    rot(data / NAME, at, ruin)
    ends = [start_of(payloads, number) for number in range(601)]
    hit = [n for n in range(600) if ends[n] < at + len(ruin or b"1") and at < ends[n + 1]]
    epochs = []
    for tf in (tf1, tf2):
        assert "DataLossError" in tf.read(data / NAME)[1]
        uncache(point / NAME)
        ids, error = tf.read(point / NAME, parse=True)
        assert error is None and len(ids) == 600
        assert without(ids, *hit) == without(range(600), *hit)
        assert all(ids[number] not in hit and ids[number] < 600 for number in hit)
        epochs.append(ids)
    assert read_preloaded(point / NAME) == (point / NAME).read_bytes()
    assert epochs[0] == epochs[1] and len({ids[number] for number in hit}) > len(hit) * 0.5
    state = status(point)
    assert (state["substituted_records"], state["failed_reads"]) == (len(hit), 0)
    assert [(each["shard"], each["record"]) for each in state["substitutions"]] == [
        (NAME, n) for n in hit
    ]
    assert f"{NAME} record {hit[0]}, replaced by" in cli("status", point).stdout


def test_several_readers_see_the_same_stand_ins(data, mount, read, binding):
    point = mount(write(data, {NAME: CLEAN}))
    for number in (10, 9000, 19_990):
        rot(data / NAME, start_of(PAYLOADS, number) + 20)

    def epoch(_):
        uncache(point / NAME)
        return read(point / NAME)

    with ThreadPoolExecutor(8) as pool:
        (content,) = set(pool.map(epoch, range(16)))
    assert without(parse(content), 10, 9000, 19_990) == without(PAYLOADS, 10, 9000, 19_990)
    assert status(point)["substituted_records"] == 3


def test_a_stand_in_lasts_when_its_record_heals_and_more_damage_comes(data, mount, read):
    point = mount(write(data, {NAME: CLEAN}))
    rot(data / NAME, 20)
    first = parse(read(point / NAME))
    rot(data / NAME, 20)
    for number in (50, 15_000):
        rot(data / NAME, start_of(PAYLOADS, number) + 20)
    uncache(point / NAME)
    second = parse(read(point / NAME))
    assert second[0] == first[0] != PAYLOADS[0] and second[15_000] != PAYLOADS[15_000]
    assert without(second, 0, 15_000) == without(PAYLOADS, 0, 15_000)


def test_a_sector_that_always_fails_gets_stand_ins_and_keeps_them(data, faulty, mount, read):
    source, inject = faulty
    payloads = examples(100, 1000)
    write(data, {NAME: shard(payloads)})
    point = mount(source)
    inject({"fault": "EIO", "at": 9000})
    served = parse(read(point / NAME))
    hit = [each["record"] for each in status(point)["substitutions"]]
    assert len(served) == 100 and len(hit) == 5 and without(served, *hit) == without(payloads, *hit)
    cli("reload", point)
    assert without(parse(read(point / NAME)), *hit) == without(payloads, *hit)
    assert status(point)["substituted_records"] == 5


def test_a_shard_is_still_suspect_after_a_refused_reload(data, mount):
    point = mount(write(data, {NAME: CLEAN}), "--max-loss", 0)
    rot(data / NAME, start_of(PAYLOADS, 77) + 20)
    served = (point / NAME).read_bytes()
    assert NAME in cli("reload", point, code=3).stderr
    assert status(point)["shards"]["suspect"] == 1 and (point / NAME).read_bytes() == served


@pytest.mark.parametrize("then", ["reload", "mount"])
@pytest.mark.parametrize("policy", ["substitute", "fail"])
def test_the_shard_is_scanned_again_next_time(data, mount, then, policy):
    point = mount(write(data, {NAME: CLEAN}), "--on-damage", policy)
    before = status(point)["fingerprint"]
    rot(data / NAME, start_of(PAYLOADS, 77) + 20)
    with raises_eio() if policy == "fail" else nullcontext():
        served = (point / NAME).read_bytes()
    assert status(point)["shards"]["suspect"] == 1
    if then == "mount":
        point = mount(data, "--on-damage", policy)
    else:
        cli("reload", point)
    served = shard(without(PAYLOADS, 77)) if policy == "fail" else served
    assert (point / NAME).read_bytes() == served
    assert (status(point)["fingerprint"] != before) == (policy == "fail")
    assert report(data)["totals"]["scanned_files"] == 0


@pytest.mark.parametrize(
    ("payloads", "ruin"),
    [
        (PAYLOADS, bytes(300_000)),
        (PAYLOADS[:10], bytes(1200)),
        (examples(1, 1) + examples(9, 99), None),
    ],
    ids=["past the limit", "small and past the limit", "only another shard fits"],
)
def test_with_no_stand_in_it_is_eio_and_the_next_open_gets_what_is_left(
    data, mount, read, payloads, ruin
):
    point = mount(write(data, {NAME: shard(payloads), "train-1.tfrecord": shard(payloads)}))
    with open(point / NAME, "rb") as file, raises_eio():
        rot(data / NAME, 13, ruin)
        file.read()
    left, state = parse(read(point / NAME)), status(point)
    assert left == payloads[state["dropped_records"] :] and 0 < len(left) < len(payloads)
    assert state["substituted_records"] == 0


def test_records_that_are_no_protobuf_get_stand_ins_of_equal_length(data, mount, read):
    payloads = [b"\0raw %03d" % number for number in range(20)]
    point = mount(write(data, {NAME: shard(payloads)}))
    rot(data / NAME, 14)
    assert parse(read(point / NAME)) == [payloads[1], *payloads[1:]]


@pytest.mark.parametrize("call", ["open", "read"])
def test_a_call_that_hangs_blocks_no_other_shard(data, faulty, mount, binding, call):
    source, inject = faulty
    write(data, {NAME: CLEAN, "stuck-0": CLEAN * 14})
    point = mount(source)
    opened = [(point / "stuck-0").open("rb") for _ in range(14 if call == "read" else 0)]
    inject({"name": "stuck-0", "fault": "stall", "seconds": 600})
    dd = ["dd", "bs=2M", "of=/dev/null", *([] if opened else [f"if={point}/stuck-0"])]
    stuck = [
        subprocess.Popen([*dd, f"skip={n}"], stdin=opened[n] if opened else None) for n in range(14)
    ]
    try:
        for file in opened:
            file.close()
        time.sleep(0.5)
        assert status(point)["open_files"] == len(opened)
        stuck.append(subprocess.Popen(["cmp", point / NAME, data / NAME]))
        assert stuck[-1].wait(30) == 0
        stuck.pop()
        assert all(reader.poll() is None for reader in stuck)
    finally:
        for reader in stuck:
            reader.kill()
        inject.stop()
        for reader in stuck:
            reader.wait(60)


def test_logs_are_rate_limited(data, faulty, mount):
    source, inject = faulty
    write(data, {f"part-{n}": shard(PAYLOADS[:9]) for n in range(50)})
    point = mount(source)
    inject(*({"name": f"part-{n}", "fault": "flip", "at": 30, "times": 1} for n in range(50)))
    assert {path.read_bytes() for path in point.iterdir()} == {shard(PAYLOADS[:9])}
    assert status(point)["healed_reads"] == 50
    assert log_of(point).count("healed by") == logs.BURST


@pytest.mark.parametrize("size", [100_000, 3 * MIB])
def test_an_earlier_reader_does_not_put_the_old_record_back_in_the_cache(data, mount, size):
    payloads = examples(8, size)
    point = mount(write(data, {NAME: shard(payloads)}), "--read-ahead", 0)
    at = start_of(payloads, 5)
    with open(point / NAME, "rb", buffering=0) as first, open(point / NAME, "rb") as second:
        os.pread(first.fileno(), 4096, 0 if size < MIB else at + size // 2)
        rot(data / NAME, at + 20)
        os.pread(second.fileno(), 4096, at)
        time.sleep(0.5)
        content = first.readall()
    assert without(parse(content), 5) == without(payloads, 5)
    assert (point / NAME).read_bytes() == content


def test_a_record_of_a_rewritten_file_never_stands_in(data, mount):
    old = examples(4, 2 * MIB)
    others = (b"%04d" % number + old[1][4:] for number in range(9999))
    twin = next(other for other in others if masked(other)[0] == masked(old[1])[0])
    point = mount(write(data, {NAME: shard(old)}))
    with open(point / NAME, "rb") as before:
        (data / NAME).write_bytes(shard([twin] * 4))
        with raises_eio():
            before.read(4096)


def test_a_segment_gets_all_its_stand_ins_or_none(data, mount):
    payloads = [*examples(20, 5000), b"tiny"]
    point = mount(write(data, {NAME: shard(payloads)}))
    with open(point / NAME, "rb", buffering=0) as file:
        for number in (0, 20):
            rot(data / NAME, start_of(payloads, number) + 14)
        for _ in range(5):
            with raises_eio():
                os.pread(file.fileno(), 100, 0)
    assert status(point)["substituted_records"] == 0
