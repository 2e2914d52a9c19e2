"""The index survives damage, kills, full disks and company."""

import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from driver import COMMAND, cli, log_of, report, status
from inprocess import helpers_of, indexed
from kit import examples, flip, needs_root, replace, rot, shard, spoil, without, write

import tfrecordfs
from tfrecordfs.index.base.cachedir import cache_folder
from tfrecordfs.index.base.errors import IndexDamaged

PAYLOADS = examples(50)


@pytest.fixture
def source(data):
    return write(data, {f"{n}.tfrecord": spoil(examples(50, first=n), n) for n in range(40)})


def described(source, folder, **options):
    found = indexed(source, folder, **options)
    return found.catalog.scanned, found.report.files


def test_any_damage_to_the_index_is_noticed_or_harmless(source, tmp_path, caplog):
    _, truth = described(source, index := tmp_path / "index")
    good = (index / "data.mdb").read_bytes()
    rng = random.Random(0)
    used = [at for at in range(8192, len(good)) if good[at]]
    ruins = [good[:cut] for cut in (100, 4096, 8192, 12288, len(good) - 4096)] + [bytes(len(good))]
    ruins += [good[:at] + bytes(4096) + good[at + 4096 :] for at in range(8192, len(good), 4096)]
    ruins += [flip(good, rng.choice(used), rng.randrange(8)) for _ in range(20)]
    ruins += [flip(good, at + rng.randrange(8, 40), 3) for at in range(0, len(good), 4096)]
    ruins += [flip(good, at, 6) for at in range(4096 + 120, 4096 + 152)]  # the last page and txn
    rebuilt = 0
    for ruin in ruins:
        (index / "data.mdb").write_bytes(ruin)
        caplog.clear()
        scanned, files = described(source, index)
        assert files == truth
        assert ("is damaged" in caplog.text) == bool(scanned)
        rebuilt += bool(scanned)
    assert rebuilt > len(ruins) / 2


@pytest.mark.parametrize(
    "ruin", [lambda file: os.truncate(file, 8192), lambda file: shutil.rmtree(file.parent)]
)
def test_a_mount_outlives_its_index(source, cache, mount, ruin):
    point = mount(source)
    ruin(next(cache.glob("*/data.mdb")))
    for number in (3, 4):
        expected = shard(without(examples(50, first=number), number))
        assert (point / f"{number}.tfrecord").read_bytes() == expected
    cli("reload", point)
    assert status(point)["failed_reads"] == 0 and report(source)["totals"]["scanned_files"] == 0


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_newer_format_and_a_strangers_folder_are_left_alone(source, tmp_path):
    cli("index", source, "--index", newer := tmp_path / "newer")
    (newer / "tfrecordfs-index-3").rename(newer / "tfrecordfs-index-4")
    stranger = write(tmp_path / "stranger", {"data.mdb": b"someone else's"})
    for folder, message in ((newer, "has format 4"), (stranger, "something other than")):
        before = snapshot(folder)
        assert message in cli("index", source, "--index", folder, code=1).stderr
        assert snapshot(folder) == before
    assert "inside the source" in cli("index", source, "--index", source / "i", code=2).stderr


def test_kill_9_at_any_moment(data, tmp_path):
    write(data, {f"{n}.tfrecord": shard(PAYLOADS) for n in range(1500)})
    started = time.monotonic()
    cli("index", data, "--index", tmp_path / "timing")
    whole = time.monotonic() - started
    for step in range(10):
        with subprocess.Popen([COMMAND, "index", "-q", data, "--rescan"]) as indexer:
            time.sleep(whole * (0.2 + step / 10))
            indexer.kill()
    result = cli("index", data)
    assert "75,000 records" in result.stdout and "damaged" not in result.stderr


def test_kill_9_in_the_middle_of_a_write(source, tmp_path):
    """The helper is killed with a transaction open, which has already changed some values."""
    _, truth = described(source, index := tmp_path / "index")
    program = """
import os, sys
from tfrecordfs.index.storage.database import FILES, Database
def work(txn):
    txn.write((key, None) for key in txn.keys(FILES)[:20])
    print(txn.count(FILES), flush=True)
    os.kill(os.getpid(), 9)
Database(*sys.argv[1:]).transact(work, write=True)
"""
    command = [sys.executable, "-c", program, index / "data.mdb", index / "tfrecordfs-index-3"]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout) == (-9, b"20\n")
    assert described(source, index, rescan=False) == (0, truth)
    assert described(source, index, rescan=True) == (40, truth)


def test_no_memory_limit_costs_the_index(data, tmp_path):
    write(data, {f"{n}.tfrecord": shard([b"%d" % n]) for n in range(5000)})
    cli("index", data, *(index := ["--index", tmp_path / "index"]))
    before, codes = (tmp_path / "index/data.mdb").read_bytes(), set()
    for megabytes in [*range(20, 64, 4), 1000]:
        command = ["prlimit", f"--as={megabytes << 20}", COMMAND, "index", data, *index]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert "is damaged" not in result.stderr
        assert (tmp_path / "index/data.mdb").read_bytes() == before
        codes.add(result.returncode)
    assert {0, 1} <= codes


def test_an_empty_mount_point_costs_the_index_nothing(source, tmp_path):
    cli("index", source)
    source.rename(tmp_path / "unmounted")
    source.mkdir()
    cli("index", source, code=3)
    (tmp_path / "unmounted").rename(source)
    assert report(source)["totals"]["scanned_files"] == 0


def test_many_indexers_at_once(source):
    command = [COMMAND, "index", source, "--rescan"]
    indexers = [subprocess.Popen(command, stdout=-1, stderr=-2, text=True) for _ in range(6)]
    for indexer in indexers:
        output = indexer.communicate(timeout=100)[0]
        assert "1,960 records in 40 shards" in output and "rebuilding" not in output
    assert report(source)["totals"]["scanned_files"] == 0


@pytest.mark.usefixtures("no_parity")
def test_a_mount_keeps_its_view_when_another_process_indexes(data, mount):
    point = mount(write(data, {"a.tfrecord": shard(PAYLOADS)}))
    rot(data / "a.tfrecord", 20)
    assert [report(data, "--rescan")["totals"]["records"] for _ in "12"] == [49, 49]
    rot(data / "a.tfrecord", 20)
    assert (point / "a.tfrecord").read_bytes() == shard(PAYLOADS)
    with open(status(point)["log"]) as log:
        assert "indexed again" not in log.read()


def fill(disk):
    with open(disk / "filler", "wb", buffering=0) as filler, pytest.raises(OSError, match="space"):
        while True:
            filler.write(bytes(4096))


@needs_root
@pytest.mark.parametrize("indexed_before", [False, True])
def test_a_full_disk_leaves_a_usable_index(source, small_disk, indexed_before):
    index = ["--index", small_disk / "index"]
    if indexed_before:
        cli("index", source, *index)
    fill(small_disk)
    write(source, {"new": shard(os.urandom(2) for _ in range(50_000))})
    assert "No space left" in cli("index", source, *index, code=1).stderr
    (small_disk / "filler").unlink()
    assert report(source, *index)["totals"]["scanned_files"] == (1 if indexed_before else 41)


@needs_root
def test_a_mount_goes_on_when_the_disk_of_its_index_fills(source, small_disk, mount):
    point = mount(source, "--index", small_disk / "index")
    fill(small_disk)
    replace(source / "1.tfrecord", new := shard(os.urandom(2) for _ in range(50_000)))
    assert (point / "1.tfrecord").read_bytes() == new


@needs_root
@pytest.mark.parametrize("why", ["read-only", "network", "can't be made", "inside the source"])
def test_an_unfit_cache_folder_gets_a_fallback(source, tmp_path, small_disk, faulty, why):
    (small_disk / "tfrecordfs").mkdir()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    home = {"read-only": small_disk, "network": faulty[0], "can't be made": "/dev/null/x"}
    (fallback := tmp_path / "tmp").mkdir()
    env = {"XDG_CACHE_HOME": str(home.get(why, source / "cache")), "TMPDIR": str(fallback)}
    if why == "network":
        source = write(tmp_path / "elsewhere", {"a": shard(PAYLOADS)})
    message = cli("index", source, env=env).stderr
    assert why in message and f"using {fallback}/tfrecordfs-0" in message
    assert report(source, env=env)["totals"]["scanned_files"] == 0


def test_a_fallback_that_others_could_have_made_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "link").symlink_to("theirs")
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    candidates = ["/dev/null/x", *(str(tmp_path / name) for name in ("link", "open", "safe"))]
    monkeypatch.setattr("tfrecordfs.index.base.cachedir.cache_candidates", lambda: iter(candidates))
    assert cache_folder() == candidates[-1]


def test_index_and_log_are_private(source, cache, mount):
    mount(source, umask=0)
    paths = [cache, *cache.rglob("*")]
    assert len(paths) > 4 and not [path for path in paths if path.stat().st_mode & 0o077]


def test_cache_lists_and_removes(source, tmp_path, mount):
    env = {"TMPDIR": str(tmp_path)}
    cli("index", gone := write(tmp_path / "gone", {"a": shard(PAYLOADS)}))
    shutil.rmtree(gone)
    point = mount(source)
    assert f"{gone}  (the source is gone)" in cli("cache", env=env).stdout
    assert "in use" in cli("cache", "remove", source, code=1).stderr
    cli("unmount", point)
    with open(next(tmp_path.glob("cache/*/data-*/tfrecordfs-index-3"))) as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)  # until the daemon's helper has gone
    cli("cache", "remove", source, gone)
    assert str(tmp_path) not in cli("cache", "--json").stdout
    assert "no cached index" in cli("cache", "remove", source, code=1).stderr


@pytest.mark.parametrize("sealed", [True, False])
def test_any_damage_to_a_published_index_is_an_error_or_harmless(source, tmp_path, sealed):
    cli("publish", source, index := tmp_path / "index")
    _, truth = described(source, index, frozen=True)
    good = (index / "data.mdb").read_bytes()
    rng, refused = random.Random(0), 0
    for at in rng.sample([at for at in range(len(good) - 4096) if good[at]], 40):
        replace(index / "data.mdb", flip(good if sealed else good[:-4096], at, rng.randrange(8)))
        try:
            assert described(source, index, frozen=True)[1] == truth
        except IndexDamaged:
            refused += 1
    assert refused == 40 if sealed else refused > 20


def test_an_index_never_vouches_for_another_source(tmp_path):
    for name, content in (("good", shard(PAYLOADS)), ("bad", spoil(PAYLOADS, 0))):
        os.utime(write(tmp_path / name, {"a": content}) / "a", (0, 0))
    cli("index", tmp_path / "good", *(index := ["--index", tmp_path / "index"]))
    assert "another source" in cli("index", tmp_path / "bad", *index, code=1).stderr
    shutil.rmtree(tmp_path / "good")
    assert report(tmp_path / "bad", *index)["totals"]["records"] == 49


def test_a_killed_helper_costs_nothing(source, mount):
    point = mount(source)
    (helper,) = helpers_of(status(point)["index"])
    os.kill(helper, signal.SIGKILL)
    assert (point / "3.tfrecord").read_bytes() == shard(without(examples(50, first=3), 3))
    assert report(source)["totals"]["scanned_files"] == 0


def test_a_mount_whose_helper_cannot_start_again_goes_on_and_keeps_the_index(
    source, tmp_path, mount
):
    """As when the package is upgraded under it."""
    shutil.copytree(Path(tfrecordfs.__file__).parent, package := tmp_path / "site/tfrecordfs")
    point = mount(source, env={"PYTHONPATH": str(package.parent)})
    index = Path(status(point)["index"])
    (package / "index/storage/database.py").unlink()
    os.kill(*helpers_of(index), signal.SIGKILL)
    replace(source / "3.tfrecord", (source / "3.tfrecord").read_bytes())  # so its open asks
    assert (point / "3.tfrecord").read_bytes() == shard(without(examples(50, first=3), 3))
    assert "ended with exit code 1" in log_of(point) and not list(index.glob("data.mdb.*"))
    assert report(source)["totals"]["scanned_files"] == 1
