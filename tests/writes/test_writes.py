"""`--writes`: the job's own files in the view."""

import errno
import mmap
import os
import random
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from driver import cli, status
from kit import MIB, examples, offset_lines, outcome, replace, shard, spoil, tree, without, write

PAYLOADS = examples(20)
CLEAN, RAW = shard(without(PAYLOADS, 3)), spoil(PAYLOADS, 3)
FILES = {"train-0": RAW, "train.txt": b"stray", "labels.txt": b"cat", "sub/train-1": RAW}


@pytest.fixture(params=["the source", "another folder"])
def kept(request, data, tmp_path):
    write(data, FILES)
    return data if request.param == "the source" else tmp_path / "kept"


def test_random_changes_do_what_they_do_in_a_plain_folder(data, kept, mount, binding, tmp_path):
    def append(path, _):
        with open(path, "ab") as file:
            file.write(b"more")

    def overwrite(path, _):
        with open(path, "r+b") as file:
            file.seek(70_000)
            file.write(b"far")
            os.fsync(file.fileno())

    actions = [
        lambda path, _: path.write_bytes(os.fsencode(path.name) * 3000),
        lambda path, _: open(path, "x").close(),
        append,
        overwrite,
        lambda path, _: os.truncate(path, 5),
        lambda path, _: path.chmod(0o750),
        lambda path, _: path.mkdir(),
        lambda path, _: path.mkdir(),
        lambda path, _: path.rmdir(),
        lambda path, _: path.unlink(),
        lambda path, _: path.symlink_to("nowhere"),
        lambda one, other: os.link(one, other, follow_symlinks=False),
        os.rename,
    ]
    view, plain = mount(data, "--writes", kept) / "out", tmp_path / "plain"
    names, rng, succeeded = ["a", "b", "ü \udcff", "a/a", "a/b", "b/a"], random.Random(1), 0
    view.mkdir()
    plain.mkdir()
    for _ in range(1000):
        action, pair = rng.choice(actions), rng.sample(names, 2)
        expected = outcome(action, *(plain / name for name in pair))
        assert outcome(action, *(view / name for name in pair)) == expected, (action, pair)
        succeeded += expected is None
    assert succeeded > 100 and tree(view) == tree(plain) == tree(kept / "out")
    shutil.rmtree(view)
    assert not (kept / "out").exists() and status(view.parent)["open_files"] == 0


def test_the_dataset_cannot_be_changed(data, kept, mount, binding):
    write(data, {"train-0.idx": offset_lines(PAYLOADS)})
    before, view = tree(data), mount(data, "--writes", kept)
    (own := view / "own").write_bytes(b"mine")
    changes = [
        lambda path: open(path, "r+b"),  # noqa: SIM115
        lambda path: os.open(path, os.O_RDONLY | os.O_TRUNC),
        lambda path: os.truncate(path, 0),
        lambda path: path.chmod(0o600),
        lambda path: os.utime(path, (1, 1)),
        lambda path: path.rename(view / "moved"),
        lambda path: os.link(path, view / "linked"),
        own.replace,
        Path.unlink,
    ]
    for name in ("train-0", "sub/train-1", "train-0.idx"):
        assert {outcome(change, view / name) for change in changes} == {errno.EROFS}, name
    with open(view / "train-0", "rb") as file:
        assert outcome(os.fchmod, file.fileno(), 0o600) == errno.EROFS
    assert outcome(os.rename, view / "sub", view / "moved") == errno.EROFS
    own.unlink()
    assert tree(data) == before and (view / "train-0").read_bytes() == CLEAN
    assert status(view)["refused_write"] == {"path": "train-0", "protected": True, "hidden": False}


def test_what_jobs_do_beside_the_shards(data, kept, mount, binding):
    view, big = mount(data, "--writes", kept), os.urandom(3 * MIB)
    with open(view / "labels.txt", "ab") as labels:
        labels.write(b" dog")
    assert (view / "labels.txt").read_bytes() == (kept / "labels.txt").read_bytes() == b"cat dog"
    assert (data / "labels.txt").read_bytes() == (b"cat dog" if kept == data else b"cat")
    (view / "sub/model.ckpt").write_bytes(b"old")
    with open(view / "sub/model.ckpt", "rb") as reader:
        replace(view / "sub/model.ckpt", big)
        assert reader.read() == b"old"
    with open(view / "sub/model.ckpt", "r+b") as file:
        assert outcome(mmap.mmap, file.fileno(), 0) == errno.ENODEV  # with no preloaded reader
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as private:
            assert private[:] == big
        file.write(b"new")
    assert (kept / "sub/model.ckpt").read_bytes() == b"new" + big[3:]
    os.utime(view / "labels.txt", ns=(1, 2_000_000_123))
    assert (kept / "labels.txt").stat().st_mtime_ns == 2_000_000_123
    with closing(sqlite3.connect(view / "runs.db")) as database, database:
        database.execute("create table runs as select 1")
    (kept / "sub/model.ckpt").write_bytes(b"by another process")
    assert (view / "sub/model.ckpt").read_bytes() == b"by another process"
    assert sorted(os.listdir(view)) == ["labels.txt", "runs.db", "sub", "train-0"]
    assert sorted(os.listdir(view / "sub")) == ["model.ckpt", "train-1"]
    assert (view / "train.txt").read_bytes() == b"stray" and shutil.disk_usage(view).free > 0
    write(data, {"train-0": shard(PAYLOADS[:5])})
    cli("reload", view)
    assert (view / "train-0").read_bytes() == shard(PAYLOADS[:5])


def test_a_copy_in_another_folder_keeps_what_it_can(data, tmp_path, mount):
    write(data, {**FILES, "logs/a": b"a"})
    (data / "logs").chmod(0o700), os.utime(data / "logs/a", (5, 5))
    view = mount(data, "--writes", tmp_path / "kept")
    (view / "new").mkdir()
    assert outcome(os.rename, view / "new", view / "logs") == errno.ENOTEMPTY
    (view / "logs/a").chmod(0o600)
    assert ((view / "logs/a").stat().st_mtime, (view / "logs").stat().st_mode) == (5, 0o40700)


def test_excluded_files_are_the_jobs_unless_a_shard_leads_to_them(data, mount):
    write(data, {"raw/a": RAW, "raw/notes": b"", "job.log": b"1"})
    (data / "train-0").symlink_to("raw/a")
    view = mount(data, "--writes", data, "--exclude=raw", "--exclude=*.log")
    assert outcome((view / "raw/a").write_bytes, b"") == errno.EROFS
    assert outcome((view / "raw/a").unlink) == errno.EROFS
    (view / "raw/notes").unlink()
    with open(view / "job.log", "a") as log:
        log.write("2")
    assert (data / "job.log").read_text() == "12" and (data / "raw/a").read_bytes() == RAW


def test_the_jobs_umask_counts_and_what_it_leaves_running_can_still_write(data):
    late = "(sleep 0.5; echo late > model.ckpt-5-00000-of-00001) >/dev/null 2>&1 &"
    command = ["run", "--in-place", ".", "--", "sh", "-c"]
    cli(*command, f"umask 002; mkdir out; {late}", cwd=write(data, FILES), umask=0o022)
    assert (data / "out").stat().st_mode & 0o777 == 0o775
    assert cli(*command, "cat model*; stat -c %a model*", cwd=data).stdout == "late\n664\n"


def test_a_shard_that_arrives_in_the_source_is_not_served_unchecked(data, mount):
    view = mount(write(data, FILES), "--writes", data)
    write(data, {"train-9.tfrecord": RAW, "train-10": RAW})
    assert sorted(os.listdir(view)) == ["labels.txt", "sub", "train-0"]
    assert not (view / "train-9.tfrecord").exists()
    cli("reload", view)
    assert (view / "train-9.tfrecord").read_bytes() == (view / "train-10").read_bytes() == CLEAN


def test_a_full_disk_is_the_jobs_error_and_no_fault_of_the_dataset(data, small_disk, mount):
    view = mount(write(data, FILES), "--writes", small_disk)
    assert outcome((view / "big").write_bytes, bytes(MIB)) == errno.ENOSPC
    assert (view / "train-0").read_bytes() == CLEAN and status(view)["failed_reads"] == 0


def test_tf_data_caches_beside_the_shards_and_a_second_run_finds_it(data):
    program = """
import sys, tensorflow as tf
records = tf.data.TFRecordDataset(tf.io.gfile.glob("train*") if sys.argv[1:] else [])
print(len(list(records.cache("cache"))))
with tf.summary.create_file_writer(".").as_default():
    tf.summary.write("loss", 1.0, step=1)
state = tf.train.Checkpoint(step=tf.Variable(0))
manager = tf.train.CheckpointManager(state, ".", max_to_keep=1)
manager.restore_or_initialize()
manager.save()
"""
    command = ["run", "--in-place", ".", "--", sys.executable, "-c", program]
    for arguments in (["read"], []):
        assert cli(*command, *arguments, cwd=write(data, FILES)).stdout == "19\n"
    assert [path.name for path in data.glob("ckpt-*.index")] == ["ckpt-2.index"]
    assert (data / "cache.index").exists() and len(list(data.glob("events.out.*"))) == 2


def test_without_the_option_or_with_a_wrong_folder(data, mount, tmp_path):
    assert outcome((mount(write(data, FILES)) / "new").touch) == errno.EROFS
    for arguments, complaint in [
        ([tmp_path / "kept", "--allow-other"], "can't be used with --allow-other"),
        ([data / "sub"], "inside or above the source"),
        ([tmp_path], "inside or above the source"),
    ]:
        mount(data, "--writes", *arguments, code=2)
        assert complaint in mount.result.stderr
    mount(data, "--writes", "/proc/none", code=1)
    assert "/proc/none: can't keep files here" in mount.result.stderr
    refused = cli("run", "--in-place", data, "--", "rm", data / "train-0", code=1).stderr
    assert "A write to train-0 was refused. It belongs to the dataset" in refused
    assert (data / "train-0").read_bytes() == RAW
