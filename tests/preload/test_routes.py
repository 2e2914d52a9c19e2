"""What a job gets through the preloaded reader, with a mount and with an export."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import namespace
import pytest
from driver import PRELOAD, cli, digests, read_preloaded, started, status
from kit import (
    MIB,
    compress,
    examples,
    needs_root,
    offset_lines,
    parse,
    replace,
    rot,
    shard,
    spoil,
    start_of,
    wait_for,
    without,
    write,
)

pytestmark = pytest.mark.usefixtures("no_parity")

PAYLOADS = examples(40, 100_000)
CLEAN = shard(PAYLOADS)
# Reads as it is told. Each line has a descriptor, a size and an offset, and the bytes go to a file.
READER = """
import os, sys
fd = os.open(sys.argv[1], os.O_RDONLY)
twin, many = os.dup(fd), []
print(flush=True)
for line in sys.stdin:
    try:
        data, error = os.pread(*eval(line)), 0
    except OSError as failure:
        data, error = b"", failure.errno
    open(sys.argv[2], "wb").write(data)
    print(error, flush=True)
"""
# A descriptor for READER, once it has opened its file and read from it a number of times more.
CROWD = """[
    many.append(os.open(sys.argv[1], os.O_RDONLY)) or os.read(many[-1], 1) for _ in range({})
] and many[-1]""".replace("\n", "")


@pytest.fixture
def tmp_path(open_folder):
    return open_folder


@pytest.fixture(params=["mount", pytest.param("export", marks=needs_root)])
def job(request, data, tmp_path):
    """`job(NAME)` runs READER, and yields a `pread`. Its receipt is then in `job.receipt`."""

    @contextmanager
    def job(name, *options, before=()):
        command = [sys.executable, "-c", READER, f"{{}}/{name}", tmp_path / "got"]
        arguments = ["run", data, *options, "--receipt", tmp_path / "receipt", "--", *command]
        with started(*arguments, prefix=[*(as_user(0) if as_user else ()), *before]) as running:

            def pread(offset=0, size=64 * MIB, fd="fd"):
                print(f"{fd}, {size}, {offset}", file=running.stdin, flush=True)
                return int(running.stdout.readline()) or (tmp_path / "got").read_bytes()

            assert running.stdout.readline() == "\n"
            job.process = running
            yield pread
            running.communicate(timeout=30)
        job.receipt = json.loads((tmp_path / "receipt").read_text())
        assert job.receipt["served_by"] == request.param and job.receipt["complete"]

    is_export = request.param == "export"
    with namespace.entered(False, tmp_path) if is_export else nullcontext() as as_user:
        yield job


@pytest.mark.parametrize("size", [100_000, 2_900_000])
def test_rot_between_epochs_gets_a_stand_in(data, job, size):
    payloads = examples(12_000_000 // size, size)
    write(data, {"train-0": shard(payloads)})
    with job("train-0") as pread:

        def epoch():
            starts = range(0, start_of(payloads, 999), 262_144)
            return parse(b"".join(pread(at, 262_144) for at in starts))

        assert epoch() == payloads
        rot(data / "train-0", start_of(payloads, 2) - 30)
        second = epoch()
        rot(data / "train-0", start_of(payloads, 2) - 30)  # it heals, and the stand-in lasts
        assert epoch() == second
    (stand_in,) = job.receipt["substitutions"]
    assert second == [*payloads[:1], payloads[stand_in["donor_record"]], *payloads[2:]]
    assert job.receipt["bytes_served"] > job.receipt["bytes_in_process"] > 24_000_000
    assert job.receipt["preloaded"] and not job.receipt["failed_reads"]


@pytest.mark.parametrize("size", [100_000, 2_900_000])
def test_a_reader_that_has_part_of_a_record_never_gets_the_rest_of_its_stand_in(data, job, size):
    payloads = examples(12_000_000 // size, size)
    write(data, {"train-0": (content := shard(payloads))})
    start, stop = start_of(payloads, 1), start_of(payloads, 2)
    with job("train-0") as pread:
        assert pread(start, 1000) == content[start : start + 1000]
        assert pread(len(content) - 5) == content[-5:]  # so that it has to load the segment again
        rot(data / "train-0", stop - 30)
        assert pread(stop - 1000, 1000) == 5
        for fd in ("fd", "twin"):  # nor once a read at another place has had the stand-in
            assert parse(pread(start, stop - start, fd))[0] in without(payloads, 1)
            assert pread(start + 1000, 1000) == 5


def test_a_reader_may_skip_through_a_stand_in_of_which_it_had_nothing(data, job):
    write(data, {"train-0": CLEAN})
    with job("train-0") as pread:
        rot(data / "train-0", start_of(PAYLOADS, 15) + 50)
        last_byte = pread(start_of(PAYLOADS, 16) - 1, 1)  # as tf.data's `shard` and `skip` do
        assert last_byte == pread()[start_of(PAYLOADS, 16) - 1 :][:1]
    assert job.receipt["substituted_records"] == 1


def test_large_records_rot_one_after_another_under_a_reader_that_rewinds(data, job):
    payloads = examples(6, 2_900_000)
    write(data, {"train-0": shard(payloads)})
    with job("train-0") as pread:
        for epoch in range(1, 4):
            rot(data / "train-0", start_of(payloads, epoch + 1) - 30)
            records = parse(pread())
            assert sum(a != b for a, b in zip(records, payloads, strict=True)) == epoch


def test_a_daemon_with_few_descriptors_outlasts_many_opens(data, job):
    write(data, {"train-0": CLEAN})
    with job("train-0", before=["prlimit", "--nofile=1024"]) as pread:
        again = "[os.read(f := os.open(sys.argv[1], 0), 1) and os.close(f) for _ in range(1100)]"
        assert pread(fd=f"{again} and twin") == CLEAN
    assert not job.receipt["failed_reads"]


def test_a_reader_with_no_slot_never_gets_two_versions(data, job):
    write(data, {"train-0": CLEAN})
    with job("train-0", before=["prlimit", "--nofile=4096"]) as pread:
        assert pread(len(CLEAN) - 5, fd=CROWD.format(1030)) == CLEAN[-5:]
        write(data, {"train-0": shard(PAYLOADS[:20:-1])})
        assert pread(0, 1000, "many[-1]") in (5, CLEAN[:1000])


def test_a_shard_that_is_zeroed_and_touched_before_its_open_is_empty(data, job):
    write(data, {"train-0": CLEAN, "train-1": CLEAN})
    with job("train-0") as pread:
        write(data, {"train-1": bytes(len(CLEAN))})
        got = pread(fd="os.open(sys.argv[1][:-1] + '1', os.O_RDONLY)")
        assert got == b"" and pread() == CLEAN
    assert job.receipt["dropped_records"] == len(PAYLOADS)


@needs_root
@pytest.mark.parametrize("job", ["export"], indirect=True)
def test_an_exported_copy_outlasts_its_source(data, job):
    write(data, {"train-0": spoil(PAYLOADS, 3)})
    with job("train-0") as pread:
        os.unlink(data / "train-0")
        assert pread() == shard(without(PAYLOADS, 3))


def test_salvaged_and_compressed_shards(data, job):
    packed = compress(CLEAN, "gzip", level=0)
    write(data, {"train-0": spoil(PAYLOADS, 3, 20), "more-0.gz": packed})
    with job("train-0") as pread:
        assert pread() == shard(without(PAYLOADS, 3, 20))
    assert job.receipt["bytes_in_process"] == job.receipt["bytes_served"] > 0
    with job("more-0.gz") as pread:
        assert pread() == packed
    assert job.receipt["bytes_in_process"] == len(packed)
    with job("more-0.gz", "--encoding", "none") as pread:
        assert pread() == CLEAN and pread(77, 5) == CLEAN[77:82]
    assert job.receipt["bytes_in_process"] == 0 < job.receipt["bytes_served"]


def test_an_open_file_keeps_its_version_and_exact_shards_fail(data, job):
    write(data, {"train-0": CLEAN, "val-0": CLEAN})
    with job("train-0") as pread:
        assert pread(0, 10) == CLEAN[:10]
        replace(data / "train-0", shard(PAYLOADS[::-1]))
        assert pread(10) == CLEAN[10:]
    with job("val-0", "--exact", "val*") as pread:
        rot(data / "val-0", 20)
        assert pread() == 5
    assert (job.receipt["exit_code"], job.receipt["exact_failures"]) == (3, ["val-0"])


def test_a_reader_waits_out_an_outage_and_can_be_killed_in_one(data, faulty, tmp_path):
    source, inject = faulty
    write(data, {"train-0": CLEAN, "train-1": CLEAN})
    command = [sys.executable, "-c", READER, source / "train-0", tmp_path / "got"]
    with started("run", "--in-place", source, "--receipt", tmp_path / "r", "--", *command) as job:
        job.stdout.readline()
        for offset in (0, 3 * MIB):
            inject({"fault": "ESTALE", "out": 60})
            print(f"fd, 100, {offset}", file=job.stdin, flush=True)
            wait_for(
                lambda: any(
                    each["waiting_since"] and each["source"] == str(source)
                    for each in json.loads(cli("status", "--json").stdout)["mounts"]
                )
            )
            if not offset:
                inject()
                assert job.stdout.readline() == "0\n"
                assert (tmp_path / "got").read_bytes() == CLEAN[:100]
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(children[-1]), signal.SIGKILL)
        assert job.wait(20) == 137
    receipt = json.loads((tmp_path / "r").read_text())
    assert (receipt["failed_reads"], receipt["substituted_records"]) == (0, 0)


def test_stand_ins_are_the_same_on_both_routes(data, mount, binding):
    point = mount(write(data, {"train-0": CLEAN, "train-1": CLEAN, "labels": b"cat"}))
    assert f"export LD_PRELOAD={PRELOAD['LD_PRELOAD']}" in mount.result.stdout
    routes = [read_preloaded, Path.read_bytes]
    for name, order in (("train-0", routes), ("train-1", routes[::-1])):
        rot(data / name, 2 * MIB)
        first, second = (read(point / name) for read in order)
        assert first == second != CLEAN and len(parse(first)) == len(PAYLOADS)
    assert read_preloaded(point / "labels") == b"cat" and status(point)["substituted_records"] == 2
    said = cli("status", point).stdout
    assert "of it in the readers' own processes" in said and "export LD_PRELOAD=" in said


def test_tensorflow_reads_in_its_own_process_and_is_checked_in_every_epoch(
    preloaded_tf, data, mount
):
    tf, point = preloaded_tf, mount(write(data, {"train-0": CLEAN}))
    assert tf.read(point / "train-0") == (digests(PAYLOADS), None)
    assert status(point)["bytes_in_process"] == status(point)["bytes_served"] == len(CLEAN)
    rot(data / "train-0", start_of(PAYLOADS, 7) + 50)
    assert "DataLossError" in tf.read(data / "train-0")[1]
    records, error = tf.read(point / "train-0")
    assert error is None and without(records, 7) == digests(without(PAYLOADS, 7))
    assert status(point)["substituted_records"] == 1


def test_the_tfrecord_package_with_forked_workers(data, tmp_path):
    program = """
import multiprocessing, sys, tfrecord
def ids(worker):
    records = tfrecord.tfrecord_loader(sys.argv[1], sys.argv[1] + ".idx", shard=(worker, 4))
    return [int(each["id"][0]) for each in records]
first = ids(0)
with multiprocessing.get_context("fork").Pool(3) as pool:
    print(sum(pool.map(ids, [1, 2, 3]), first))
"""
    write(data, {"train-0": spoil(PAYLOADS, 3), "train-0.idx": offset_lines(PAYLOADS)})
    command = ["--receipt", tmp_path / "r", "--", sys.executable, "-c", program, "{}/train-0"]
    assert json.loads(cli("run", data, *command).stdout) == without(range(40), 3)
    receipt = json.loads((tmp_path / "r").read_text())
    assert receipt["bytes_in_process"] >= len(shard(without(PAYLOADS, 3)))


def test_the_users_own_preload_comes_first_and_no_preload_adds_nothing(data, tmp_path):
    write(data, {"train-0": CLEAN})
    command = ["--receipt", tmp_path / "r", "--", "sh", "-c", "echo $LD_PRELOAD; wc -l {}/train-0"]
    for options, ours in (([], f":{PRELOAD['LD_PRELOAD']}"), (["--no-preload"], "")):
        result = cli("run", data, *options, *command, env={"LD_PRELOAD": "libm.so.6"})
        assert result.stdout.splitlines()[0] == f"libm.so.6{ours}"
        receipt = json.loads((tmp_path / "r").read_text())
        assert receipt["bytes_in_process"] == len(CLEAN) * bool(ours)
        assert receipt["bytes_served"] == len(CLEAN)


@needs_root
def test_another_user_gets_the_source_only_with_their_own_rights(data, tmp_path, mount):
    write(data, {"open-0": CLEAN, "closed-0": CLEAN})
    (data / "closed-0").chmod(0o600)
    point = mount(data, "--allow-other")
    with namespace.entered(True, tmp_path) as as_user:

        def dd(*operands, **options):
            command = [*as_user(), f"LD_PRELOAD={PRELOAD['LD_PRELOAD']}", "dd", "bs=1M", *operands]
            return subprocess.run(command, capture_output=True, timeout=30, **options).stdout

        assert dd(f"if={point}/closed-0") == b""
        with open(point / "closed-0") as handed_over:  # the mount serves whoever has it open
            assert dd(stdin=handed_over) == CLEAN and status(point)["bytes_in_process"] == 0
        assert dd(f"if={point}/open-0") == CLEAN
        assert status(point)["bytes_in_process"] == len(CLEAN)


@needs_root
def test_an_ordinary_user_in_place_and_a_reader_that_cannot_reach_the_daemon(data, tmp_path):
    write(data, {"train-0": CLEAN})
    with namespace.entered(True, tmp_path) as as_user:
        for user, before, in_process in (
            (namespace.NOBODY, [], True),
            (0, ["unshare", "-n"], False),
        ):
            receipt, command = tmp_path / f"receipt{user}", [*before, "dd", f"if={data}/train-0"]
            options = {"prefix": as_user(user), "text": False}
            result = cli("run", "--in-place", data, "--receipt", receipt, "--", *command, **options)
            assert result.stdout == CLEAN
            assert json.loads(receipt.read_text())["bytes_in_process"] == len(CLEAN) * in_process
