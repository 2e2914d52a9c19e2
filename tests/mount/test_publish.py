"""Index once and mount everywhere: `publish`, `--frozen` and `--scheduler`."""

import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import stalefs
from driver import COMMAND, cli, log_of, report, status
from kit import (
    MIB,
    compress,
    examples,
    holds_open,
    parse,
    raises_eio,
    replace,
    rot,
    shard,
    spoil,
    wait_for,
    without,
    write,
)

PAYLOADS = examples(50, 50)
CLEAN = shard(without(PAYLOADS, 3))
FILES = {
    "a-0": spoil(PAYLOADS, 3),
    "a-1": shard(PAYLOADS),
    "z/b.gz": compress(CLEAN, "gzip"),
    "labels": b"x",
}


@pytest.fixture
def frozen(data, tmp_path):
    cli("publish", write(data, FILES), tmp_path / "published")
    return ["--index", tmp_path / "published", "--frozen"]


@pytest.mark.usefixtures("no_parity")
def test_another_host_gets_the_same_bytes_and_fingerprint(data, tmp_path, frozen, mount):
    elsewhere = write(tmp_path / "elsewhere", FILES)
    before = {path: path.stat() for path in frozen[1].iterdir()}
    points = [mount(data), mount(data, *frozen), mount(elsewhere, *frozen)]
    assert len({status(point)["fingerprint"] for point in points}) == 1
    assert (
        status(mount(data, *frozen, "--encoding", "none"))["fingerprint"]
        != status(points[0])["fingerprint"]
    )
    for name in FILES:
        assert {(point / name).read_bytes() for point in points} == {
            CLEAN if name == "a-0" else FILES[name]
        }
    rot(elsewhere / "a-1", 20)
    served = parse((mount(elsewhere, *frozen) / "a-1").read_bytes())
    assert served[0] != PAYLOADS[0] and served[1:] == PAYLOADS[1:]
    assert [s.st_mtime_ns for s in before.values()] == [
        p.stat().st_mtime_ns for p in frozen[1].iterdir()
    ]


def test_frozen_reads_no_shard_to_mount(faulty, frozen, mount):
    source, inject = faulty
    inject({"fault": "EIO"})
    assert sorted(os.listdir(mount(source, *frozen))) == ["a-0", "a-1", "labels", "z"]
    assert "148 records" in mount.result.stdout


def test_shards_that_differ_are_reported_and_never_served_raw(data, frozen, mount):
    early, published = mount(data, *frozen), (data / "a-1").read_bytes()
    write(data, {"a-1": shard(PAYLOADS) + b"junk", "a-2": spoil(PAYLOADS, 0), "labels": b"edited"})
    (data / "z/b.gz").unlink()
    point = mount(data, *frozen)
    assert sorted(os.listdir(point)) == ["a-0", "z"] and not (point / "a-2").exists()
    assert not (point / "labels").exists()
    for line in (
        "a-1: not served: the index has it at",
        "a-2: not served: not in the index",
        "not in the source",
    ):
        assert line in mount.result.stdout
    assert status(point)["fingerprint"] != status(early)["fingerprint"]
    mount(data, *frozen, "-q")
    assert "Not served: a-1, a-2, labels" in mount.result.stderr and not mount.result.stdout
    mount(data, *frozen, "--max-loss", 30, code=3)
    assert (early / "a-1").read_bytes() == published


def test_a_folder_where_the_index_has_a_shard(data, frozen, mount):
    (data / "a-1").unlink()
    point = mount(write(data, {"a-1/inner": CLEAN}), *frozen)
    assert os.listdir(point / "a-1") == [] and (point / "a-0").read_bytes() == CLEAN
    found = report(data, *frozen)
    assert found["sets"][0]["shards"] == 1 and found["totals"]["lost_records"] >= 50


def test_other_records_of_the_same_size_are_not_served(data, frozen, mount):
    write(data, {"a-1": shard(examples(50, 50, first=1))})
    with raises_eio():
        (mount(data, *frozen) / "a-1").read_bytes()


def test_publishing_again_disturbs_no_mount(data, frozen, mount):
    point = mount(data, *frozen)
    replace(data / "a-1", CLEAN)
    write(data, {"a-2": CLEAN})
    cli("publish", data, frozen[1], "--exclude", "a-0")
    assert (point / "a-0").read_bytes() == CLEAN and not (point / "a-2").exists()
    cli("reload", point)
    assert (point / "a-1").read_bytes() == (point / "a-2").read_bytes() == CLEAN


# It reads one byte of a mapped file for each line of its input.
MAPPER = """
import mmap, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open(sys.argv[1], "rb") as file:
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
for line in sys.stdin:
    print(pages[0], flush=True)
"""


@pytest.mark.parametrize("deleted", [False, True])
def test_files_do_go_stale_on_the_test_filesystem(data, tmp_path, deleted):
    write(data, {"file": b"\1"})
    seen = tmp_path / "nfs/file"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        stalefs.mounted(data, seen.parent) as settle,
        open(seen, "rb", buffering=0) as file,
        subprocess.Popen([sys.executable, "-c", MAPPER, seen], **pipes) as mapper,
    ):
        print(file=mapper.stdin, flush=True)
        assert mapper.stdout.readline() == "1\n" and file.read(1) == b"\1"
        if deleted:
            (data / "file").unlink()
        else:
            replace(data / "file", b"\2")
            assert seen.read_bytes() == b"\2"
        settle()
        with pytest.raises(OSError) as failure:
            os.pread(file.fileno(), 1, 0)
        mapper.communicate("\n", timeout=30)
        assert (failure.value.errno, mapper.returncode) == (errno.ESTALE, -signal.SIGBUS)


SHARDS = {f"s-{n}": shard(examples(20, 50, first=100 * n)) for n in range(5)}


def publish_shards(data, folder, large):
    """LMDB never looks past its last page, so a hole there makes an index large at no cost."""
    cli("publish", write(data, SHARDS), folder)
    if large:
        replace(file := folder / "data.mdb", file.read_bytes())
        os.truncate(file, 256 * MIB)


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_a_mount_keeps_its_view_where_a_replaced_index_goes_stale(data, tmp_path, mount, large):
    publish_shards(data, server := tmp_path / "server", large)
    newer = write(tmp_path / "newer", {"s-0": SHARDS["s-0"], "s-1": CLEAN, "s-2": CLEAN})
    with stalefs.mounted(server, tmp_path / "nfs") as settle:
        point = mount(data, "--index", tmp_path / "nfs", "--frozen")
        for names in (["s-0", "s-1"], ["s-3"], ["s-2"]):  # the same, changed and dropped ones
            cli("publish", newer, server)
            settle()
            for name in names:
                assert (point / name).read_bytes() == SHARDS[name]
        rot(data / "s-4", 20)  # a stand-in takes the map blocks once more
        assert parse((point / "s-4").read_bytes())[1:] == parse(SHARDS["s-4"])[1:]
        replace(data / "s-1", CLEAN)
        cli("reload", point)
        assert (point / "s-1").read_bytes() == CLEAN and not (point / "s-3").exists()
        assert "index is damaged" not in log_of(point)


def test_a_small_index_is_not_needed_once_the_mount_has_started(data, tmp_path, mount):
    publish_shards(data, server := tmp_path / "server", large=False)
    with stalefs.mounted(server, tmp_path / "nfs") as settle:
        point = mount(data, "--index", tmp_path / "nfs", "--frozen")
        settle("EIO")
        assert (point / "s-0").read_bytes() == SHARDS["s-0"]
        assert "Input/output error" in cli("reload", point, code=1).stderr
    assert {name: (point / name).read_bytes() for name in SHARDS} == SHARDS


def test_a_large_index_that_is_out_is_an_error_until_it_is_back(data, tmp_path, mount):
    write(data, {f"a-{n}": SHARDS["s-0"] for n in range(1024)})  # the daemon prepares these ahead
    publish_shards(data, server := tmp_path / "server", large=True)
    with stalefs.mounted(server, tmp_path / "nfs") as settle:
        point = mount(data, "--index", tmp_path / "nfs", "--frozen")
        assert (point / "a-999").read_bytes() == SHARDS["s-0"]
        for name, error in (("s-0", "EIO"), ("s-1", "ESTALE"), ("s-2", "ENOTCONN")):
            settle(error)
            with raises_eio():
                (point / name).read_bytes()
            settle()
            assert (point / name).read_bytes() == SHARDS[name]
        settle("EIO")
    with raises_eio():
        (point / "s-3").read_bytes()
    with stalefs.mounted(server, tmp_path / "nfs"):
        assert (point / "s-3").read_bytes() == SHARDS["s-3"]
    log = log_of(point)
    for code in (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENOENT):
        assert f"can't use the index: {os.strerror(code)}. Check that its storage" in log
    assert "damaged" not in log


@pytest.mark.parametrize(
    "ruin",
    [
        lambda d: d[:8192],
        lambda d: bytes(len(d)),
        lambda d: b"",
        lambda d: d.replace(b"tfrecordfs seal\n", b"tfrecordfs seal\n!")[:-1],
        lambda d: d.replace(b'"path":"a-1"', b'"path":"a-2"'),
    ],
    ids=["cut", "zeroed", "empty", "the checksum", "a row"],
)
def test_a_damaged_published_index_is_a_clear_error(data, frozen, mount, ruin):
    file = frozen[1] / "data.mdb"
    replace(file, ruined := ruin(file.read_bytes()))
    mount(data, *frozen, code=1)
    assert "the index is damaged" in mount.result.stderr and "publish" in mount.result.stderr
    assert file.read_bytes() == ruined


def test_published_and_working_indexes_are_not_mixed_up(data, tmp_path, frozen):
    assert "Add --frozen" in cli("index", data, *frozen[:2], code=1).stderr
    cli("index", data, "--index", working := tmp_path / "working")
    assert (
        "not a published index" in cli("index", data, "--index", working, "--frozen", code=1).stderr
    )
    assert "working index" in cli("publish", data, working, code=1).stderr
    assert "same checks" in cli("index", data, *frozen, "--check-example", code=1).stderr
    cli("publish", data, data / "index", code=2)


def test_a_cluster_gives_the_local_index_though_a_worker_is_killed(
    data, tmp_path, faulty, cluster, mount
):
    (address, workers), (source, inject) = cluster, faulty
    write(data, {**FILES, **{f"many-{n}": spoil(PAYLOADS, n % 50) for n in range(200)}})
    write(
        data,
        {"large": spoil([b"%d" % n + bytes(MIB // 2) for n in range(300)], 130), "slow": CLEAN},
    )
    inject({"name": "slow", "fault": "stall", "seconds": 3, "times": 1})
    remote = ["--index", tmp_path / "remote"]
    with subprocess.Popen(
        [COMMAND, "index", "-q", source, *remote, "--scheduler", address]
    ) as indexer:
        wait_for(
            lambda: [worker.kill() for worker in workers if holds_open(worker.pid, "slow")], 90
        )
        assert indexer.wait(90) == 0
    found = report(source, *remote)
    assert found["totals"]["scanned_files"] == 0 and found["files"] == report(source)["files"]
    assert status(mount(source, *remote))["fingerprint"] == status(mount(source))["fingerprint"]
    shutil.rmtree(data)


def test_a_scheduler_address_that_is_wrong(data):
    message = cli("index", write(data, FILES), "--scheduler", "nonsense://x", code=1).stderr
    assert "no Dask scheduler answers" in message


def test_a_refused_reload_keeps_the_old_index_in_use(data, tmp_path, frozen, mount):
    point = mount(data, *frozen, "--max-loss", 5)
    newer = write(tmp_path / "newer", {**FILES, "a-1": CLEAN + CLEAN})
    for _ in range(4):
        cli("publish", newer, frozen[1])
        message = cli("reload", point, code=3).stderr
        assert "lost, in a-1, a-0" in message and "Nothing has changed" in message
        os.utime(data / "a-0")
        assert (point / "a-0").read_bytes() == CLEAN
    assert (point / "a-1").read_bytes() == FILES["a-1"]


def test_a_mount_outlives_a_reload_that_finds_no_index(data, tmp_path, frozen, mount):
    point = mount(data, *frozen)
    frozen[1].rename(tmp_path / "moved")
    assert "not a published index" in cli("reload", point, code=1).stderr
    assert (point / "a-1").read_bytes() == FILES["a-1"]


def test_publish_guards_its_destination(data, tmp_path, frozen):
    same = tmp_path / "same"
    assert "working index" in cli("publish", data, same, "--index", same, code=1).stderr
    assert not same.exists() and not cli("publish", data, frozen[1]).stderr
    other = write(tmp_path / "other", FILES)
    assert f"Replacing the index of {data}" in cli("publish", other, frozen[1]).stderr


def test_advice_fits_a_frozen_index(data, frozen, mount):
    (data / "z/b.gz").unlink()
    point = mount(data, *frozen, "--exclude=-x y")
    assert "not in the source; restore the file" in mount.result.stdout
    hint = shlex.split(mount.result.stdout.partition("For details: tfrecordfs ")[2].split("\n")[0])
    assert hint[-1] == "--exclude=-x y" and "not in the source" in cli(*hint).stdout
    assert "publish --rescan" in cli(*hint).stdout and "left out" in cli("status", point).stdout
