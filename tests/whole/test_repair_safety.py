"""What a repair must not harm: owners, the data under a kill or a full disk, and running mounts."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import faultfs
import namespace
import pytest
from driver import cli, rclone_mount, read_preloaded, report, status
from kit import (
    compress,
    examples,
    flip,
    needs_root,
    offset_lines,
    parse,
    shard,
    spoil,
    start_of,
    without,
    write,
)
from repairs import files_in

PAYLOADS = examples(200)
WHOLE, DAMAGED = shard(PAYLOADS), spoil(PAYLOADS, 5)
# Runs the command, and kills it at the Nth call that could change, or make last, a file of the
# source or of the folder of originals.
KILLER = """
import os, signal, sys
from tfrecordfs.tools.cli import main
left, folders = int(sys.argv.pop(1)), (sys.argv[2], sys.argv[-1])
def fatal(function):
    def call(file, *args, **options):
        global left
        path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
        if path.startswith(folders) and (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(file, *args, **options)
    return call
for name in "fsync link replace unlink makedirs utime".split():
    setattr(os, name, fatal(getattr(os, name)))
main()
"""


@pytest.fixture
def backup(tmp_path):
    return write(tmp_path / "backup", {"a.tfrecord": WHOLE})


@needs_root
def test_owner_mode_and_acl_are_kept_and_a_missing_shard_gets_those_of_its_set(data, backup):
    files = {"t-0-of-3": DAMAGED, "t-1-of-3": shard(PAYLOADS[:9])}
    write(backup, {**files, "t-0-of-3": WHOLE, "t-2-of-3": shard(PAYLOADS[9:])})
    for path in write(data, files).iterdir():
        os.chown(path, 1234, 5678)
        path.chmod(0o440)
    subprocess.run(["setfacl", "-m", "u:99:r", data / "t-0-of-3"], check=True)
    acl, before = (
        os.getxattr(data / "t-0-of-3", "system.posix_acl_access"),
        (data / "t-0-of-3").stat(),
    )
    cli("repair", data, "--from", backup)
    found = [path.stat() for path in sorted(data.iterdir())]
    assert [(each.st_uid, each.st_gid, each.st_mode) for each in found] == [
        (1234, 5678, 0o100440)
    ] * 3
    assert os.getxattr(data / "t-0-of-3", "system.posix_acl_access") == acl
    assert found[0].st_ino != before.st_ino


def test_a_kill_at_any_step_leaves_the_old_shard_or_the_new(tmp_path, data, backup):
    seen = set()
    for step in range(50):
        (data / "a.tfrecord").unlink(missing_ok=True)
        write(data, {"a.tfrecord": DAMAGED})
        keep = tmp_path / f"kept{step}"
        words = [step, "repair", data, "--from", backup, "--keep", keep]
        code = subprocess.run(
            [sys.executable, "-c", KILLER, *map(str, words)], timeout=60
        ).returncode
        now = (data / "a.tfrecord").read_bytes()
        assert now == DAMAGED or [p.read_bytes() for p in keep.rglob("a.*")] == [DAMAGED]
        assert report(data)["totals"]["records"] == {DAMAGED: 199, WHOLE: 200}[now]
        cli("repair", data, "--from", backup)
        assert files_in(data) == {"a.tfrecord": WHOLE}
        seen.add((code, now == WHOLE))
        if not code:
            break
    assert seen == {(-signal.SIGKILL, False), (-signal.SIGKILL, True), (0, True)}


@needs_root
def test_a_full_disk_loses_nothing(tmp_path, data, small_disk):
    whole = shard(examples(300, 1000))
    backup = write(tmp_path / "backup", {"a.tfrecord": whole})
    source = write(small_disk / "data", {"a.tfrecord": flip(whole, 99)})
    result = cli("repair", source, "--from", backup, code=1)
    assert "a.tfrecord can't be written (No space left on device)" in result.stderr
    write(data, {"a.tfrecord": flip(whole, 99)})
    assert "--keep" in cli("repair", data, "--from", backup, "--keep", small_disk, code=1).stderr
    for folder in (source, data):
        assert [path.read_bytes() for path in folder.iterdir()] == [flip(whole, 99)]
    assert [path for path in small_disk.rglob("*") if path.is_file()] == [source / "a.tfrecord"]


@needs_root
def test_a_source_that_is_a_disk_of_its_own_and_one_that_is_read_only(small_disk, backup):
    write(small_disk, {"a.tfrecord": DAMAGED})
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    for flags in ([], ["--dry-run"]):
        assert "is read-only" in cli("repair", small_disk, "--from", backup, *flags, code=1).stderr
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    (found,) = json.loads(cli("repair", small_disk, "--from", backup, "--json").stdout)["shards"]
    assert os.listdir(small_disk) == ["a.tfrecord"]
    with open(found["original"], "rb") as original:
        assert (original.read(), (small_disk / "a.tfrecord").read_bytes()) == (DAMAGED, WHOLE)


@needs_root
def test_an_ordinary_user_repairs_their_own_shards_and_no_others(open_folder):
    backup = write(open_folder / "backup", {"a.tfrecord": WHOLE, "b.tfrecord": WHOLE})
    source = write(open_folder / "data", {"a.tfrecord": DAMAGED, "b.tfrecord": DAMAGED})
    for path in (source, mine := source / "a.tfrecord"):
        os.chown(path, namespace.NOBODY, namespace.NOBODY)
    mine.chmod(0o400)
    with namespace.entered(False, open_folder) as as_user:
        result = cli("repair", source, "--from", backup, prefix=as_user(), code=1)
    assert "b.tfrecord: can't be written: its owner and group can't be kept" in result.stdout
    assert [path.read_bytes() for path in sorted(source.iterdir())] == [WHOLE, DAMAGED]
    assert (mine.stat().st_uid, mine.stat().st_mode) == (namespace.NOBODY, 0o100400)


def test_a_bucket_that_has_no_links_and_no_unnamed_files(tmp_path, data):
    whole = {"t-0-of-3": WHOLE, "t-1-of-3": shard(PAYLOADS[:9]), "t-2-of-3": shard(PAYLOADS[9:])}
    backup, keep = write(tmp_path / "backup", whole), tmp_path / "kept"
    write(data, {"t-0-of-3": DAMAGED, "t-1-of-3": whole["t-1-of-3"], ".tfrecordfs-draft": b"old"})
    with rclone_mount(data, bucket := tmp_path / "bucket"):
        cli("repair", bucket, "--from", backup, "--keep", keep)
    assert {path.name: path.read_bytes() for path in data.iterdir()} == whole
    assert [path.read_bytes() for path in keep.rglob("t-*")] == [DAMAGED]


def test_a_copy_with_a_bad_sector_still_lends_the_rest(tmp_path, data, backup):
    write(data, {"a.tfrecord": DAMAGED})
    with faultfs.mounted(backup, tmp_path / "faulty") as inject:
        inject({"name": "a.tfrecord", "fault": "EIO", "at": 20_000})
        assert report(tmp_path / "faulty")["totals"]["records"] < 200
        cli("repair", data, "--from", tmp_path / "faulty")
    assert (data / "a.tfrecord").read_bytes() == WHOLE


def test_one_repair_at_a_time(data, backup):
    held = os.open(write(data, {"a.tfrecord": DAMAGED}), os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert "another repair" in cli("repair", data, "--from", backup, code=1).stderr
    os.close(held)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_running_mount_goes_on(data, backup, mount, in_place):
    point = mount(write(data, {"a.tfrecord": DAMAGED}), at=data if in_place else None)
    with open(point / "a.tfrecord", "rb", buffering=0) as reader:
        start = reader.read(100)
        cli("repair", data, "--from", backup)
        assert parse(start + reader.read()) == without(PAYLOADS, 5)
    assert (point / "a.tfrecord").read_bytes() == WHOLE
    assert status(point)["failed_reads"] == status(point)["substituted_records"] == 0


HARMS = {
    "bit": lambda data: flip(data, len(data) // 2),
    "cut": lambda data: data[: len(data) // 2],
    "junk": lambda data: (
        data[: start_of(PAYLOADS, 9)] + b"junk" + flip(data[start_of(PAYLOADS, 9) :], 3000)
    ),
    "error page": lambda data: b"<html>404</html>",
}


@pytest.mark.parametrize(
    ("harm", "encoding", "read"),
    [
        ("bit", "none", read_preloaded),
        ("bit", "gzip", Path.read_bytes),
        ("cut", "gzip", read_preloaded),
        ("junk", "none", Path.read_bytes),
        ("junk", "none", read_preloaded),
        ("error page", "none", Path.read_bytes),
    ],
)
def test_a_frozen_mount_keeps_the_published_records(tmp_path, data, mount, read, encoding, harm):
    files = {
        "t-0.tfrecord": compress(WHOLE, encoding),
        "t-1.tfrecord": compress(shard(examples(9, first=500)), encoding),
    }
    backup, index = write(tmp_path / "copy", files), tmp_path / "index"
    cli(
        "publish", write(data, {**files, "t-0.tfrecord": HARMS[harm](files["t-0.tfrecord"])}), index
    )
    point = mount(data, "--frozen", "--index", index)
    before = cli("cat", data / "t-0.tfrecord", "--allow-empty", text=False).stdout
    cli("repair", data, "--from", backup)
    assert read(point / "t-0.tfrecord") == before
    assert status(point)["failed_reads"] == status(point)["substituted_records"] == 0
    cli("publish", data, index)
    cli("reload", point)
    assert read(point / "t-0.tfrecord") == files["t-0.tfrecord"]


def test_a_reader_that_has_the_offsets_keeps_them_until_a_reload(data, backup, mount):
    point = mount(write(data, {"a.tfrecord": DAMAGED, "a.idx": offset_lines(PAYLOADS)}))
    assert (point / "a.idx").read_bytes() == offset_lines(without(PAYLOADS, 5))
    cli("repair", data, "--from", backup)
    assert parse((point / "a.tfrecord").read_bytes()) == without(PAYLOADS, 5)
    assert (point / "a.idx").read_bytes() == offset_lines(without(PAYLOADS, 5))
    cli("reload", point)
    assert (point / "a.tfrecord").read_bytes() == WHOLE
    assert (point / "a.idx").read_bytes() == offset_lines(PAYLOADS)
