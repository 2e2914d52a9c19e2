"""`export` and `cat`."""

import os
import random
import shutil
import subprocess

import pytest
from driver import COMMAND, cli
from kit import (
    MIB,
    compress,
    examples,
    flip,
    header,
    inflate,
    needs_root,
    shard,
    spoil,
    wait_for,
    without,
    write,
)

PAYLOADS = examples(2000)
CLEAN = shard(without(PAYLOADS, 3))
SHARDS = {
    "train-0": shard(PAYLOADS),
    "train-1": spoil(PAYLOADS, 3),
    "sub/whole.gz": compress(shard(PAYLOADS), "gzip"),
    "sub/bad.z": compress(spoil(PAYLOADS, 3), "zlib")[:-2],
}


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if not p.is_dir()}


@pytest.mark.parametrize("encoding", ["keep", "none", "gzip", "zlib"])
def test_mount_export_and_cat_give_identical_bytes(data, tmp_path, mount, encoding):
    option = ["--encoding", encoding]
    mounted = contents(mount(write(data, SHARDS), *option))
    cli("export", data, tmp_path / "out", *option)
    assert contents(tmp_path / "out") == mounted and len(mounted) == 4
    for name in SHARDS:
        assert cli("cat", data / name, *option, text=False).stdout == mounted[name]
    for name in ("train-1", "sub/bad.z"):
        assert cli("cat", "-", *option, input=SHARDS[name], text=False).stdout == mounted[name]


def test_links_and_copies(data, tmp_path):
    write(data, SHARDS)
    (data / "train-1").chmod(0o640)
    message = cli("export", data, out := tmp_path / "out").stdout
    assert (
        "can't hold unlisted files" in message and "Nothing checks these files on read" in message
    )
    assert (out / "train-0").readlink() == data / "train-0" and not (out / "train-1").is_symlink()
    for name in ("st_mode", "st_mtime_ns"):
        assert getattr((out / "train-1").stat(), name) == getattr((data / "train-1").stat(), name)
    linked, inode = contents(out), (out / "train-1").stat().st_ino
    cli("export", data, out, "--copy")
    assert contents(data) == SHARDS and (out / "train-1").stat().st_ino == inode
    shutil.rmtree(data)
    assert contents(out) == linked


@pytest.mark.parametrize(
    ("policy", "others"),
    [
        ("unlisted", ["labels.txt", "train-1.idx"]),
        ("show", ["_SUCCESS", "labels.txt", "train-1.idx", "train_test_split.txt"]),
        ("hide", []),
    ],
)
def test_stray_files(data, tmp_path, policy, others):
    strays = {
        "labels.txt": b"a",
        "train_test_split.txt": b"b",
        "_SUCCESS": b"",
        "train-1.idx": b"0 16\n",
    }
    cli(
        "export",
        write(data, {"train-1": CLEAN, **strays}),
        tmp_path / "out",
        "--other-files",
        policy,
    )
    assert sorted(os.listdir(tmp_path / "out")) == sorted(["train-1", *others])


@pytest.mark.usefixtures("no_parity")
def test_running_again_follows_the_source_and_keeps_other_peoples_files(data, tmp_path, cache):
    cli("export", write(data, SHARDS), out := tmp_path / "out")
    write(out, {"mine": b"mine"})
    write(data, {"train-0": spoil(PAYLOADS, 3)})
    (data / "sub/bad.z").unlink()
    cli("export", data, out)
    expected = {
        "mine": b"mine",
        "train-0": CLEAN,
        "train-1": CLEAN,
        "sub/whole.gz": SHARDS["sub/whole.gz"],
    }
    assert contents(out) == expected and (data / "train-0").read_bytes() == spoil(PAYLOADS, 3)
    shutil.rmtree(cache)  # as in a container that is started again
    cli("export", data, out)
    write(out, {"train-1": b"edited"})
    assert "in the way" in cli("export", data, out, code=1).stderr
    assert contents(out) == {**expected, "train-1": b"edited"}


def test_the_source_is_never_the_target(data, tmp_path):
    write(data, SHARDS)
    (tmp_path / "alias").symlink_to(data)
    for dest in (data, data / "new", tmp_path / "alias"):
        assert "inside the source" in cli("export", data, dest, code=2).stderr
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sub").symlink_to(data / "sub")
    assert "in the way" in cli("export", data, tmp_path / "out", code=1).stderr
    assert "in the way" in cli("export", data / "train-1", data, code=1).stderr
    assert contents(data) == SHARDS


def test_after_a_kill(data, faulty, tmp_path):
    source, inject = faulty
    payloads = examples(300, 10_000)
    write(data, {"a": CLEAN + b"x", "b": spoil(payloads, 0)})
    cli("index", source)
    inject({"name": "b", "fault": "stall", "at": 2 * MIB, "seconds": 2, "times": 1})
    with subprocess.Popen([COMMAND, "export", "-q", source, out := tmp_path / "out"]) as job:
        wait_for(lambda: (out / "a").exists() and len(os.listdir(out)) == 2)
        job.kill()
    assert not (out / "b").exists()
    cli("export", source, out)
    assert contents(out) == {"a": CLEAN, "b": shard(payloads[1:])}


@needs_root
def test_space_is_checked_first(data, tmp_path, small_disk):
    write(data, {"a": CLEAN, "b": CLEAN})
    assert "is free" in cli("export", data, small_disk, "--copy", code=1).stderr
    assert os.listdir(small_disk) == []
    cli("export", data, small_disk)


def test_cat_joins_shards_and_leaves_out_strays(data):
    write(data, {**SHARDS, "train.txt": b"text"})
    names = [data / "sub/whole.gz", data / "train.txt", "-", data / "train-1"]
    result = cli("cat", *names, input=b"junk" + CLEAN, text=False)
    assert inflate(result.stdout, "gzip") == shard(PAYLOADS) + CLEAN + CLEAN
    assert (
        b"train.txt is left out" in result.stderr and b"-: skipped at byte 0, 4 B" in result.stderr
    )


def test_cat_refuses(data):
    write(data, SHARDS)
    assert cli("cat", data / "train-1", "--max-loss", 0, code=3).stdout == ""
    cli("cat", "-", "--max-loss", 0, input=SHARDS["train-1"], text=False, code=3)
    assert "an HTML page" in cli("cat", "-", input="<html>404", code=3).stderr
    assert (
        "a zip archive"
        in cli("cat", "-", input=b"PK\3\4" + CLEAN, text=False, code=3).stderr.decode()
    )
    assert cli("cat", "-", "--allow-empty", input="").stdout == ""
    assert "No such file" in cli("cat", data / "absent", code=1).stderr
    cli("cat", data, code=2)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_a_pipe_with_damage_and_records_larger_than_its_memory(encoding):
    payloads = [*examples(50), bytes(40 * MIB), *examples(40, MIB // 2)]
    stream = header(1 << 40) + flip(shard(payloads), 30) + header(30 * MIB) + CLEAN
    stream += random.Random(0).randbytes(2 * MIB) + bytes(30 * MIB) + CLEAN
    result = cli("cat", "-", "--encoding", "none", input=compress(stream, encoding, 1), text=False)
    assert result.stdout == shard(payloads[1:]) + CLEAN + CLEAN


def test_a_closed_pipe_ends_cat_quietly(data):
    command = [COMMAND, "cat", write(data, {"a": CLEAN * 20}) / "a"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        assert job.stdout.read(100) == CLEAN[:100]
        job.stdout.close()
        assert (job.wait(30), job.stderr.read()) == (0, b"")


def test_an_export_from_another_source_removes_nothing(data, tmp_path):
    write(data, SHARDS)
    for name in ("train-0", "train-1"):
        cli("export", data / name, out := tmp_path / "out", "--copy")
    cli("export", data / "sub", out / "sub", "--copy")
    before = contents(out)
    cli("export", out / "sub", out, "--encoding", "none")
    assert len(before) == 4 and contents(out).items() > before.items()


def test_the_copy_of_a_shard_that_is_unreadable_for_now_is_kept(data, faulty, tmp_path):
    source, inject = faulty
    write(data, {"a-0": CLEAN, "a-1": CLEAN, "a_label_map.pbtxt": b"item {}"})
    cli("export", source, out := tmp_path / "out", "--copy")
    inject({"name": "a-1", "fault": "EIO"})
    assert (
        "a-1: unreadable"
        in cli("export", source, out, "--copy", "--rescan", "--max-loss=99").stdout
    )
    assert contents(out) == contents(data)


def test_a_closed_stdout_changes_neither_the_work_nor_the_exit_code(data, tmp_path):
    write(data, SHARDS)
    for args, code in (
        (["export", data, tmp_path / "out"], 0),
        (["report", data, "--max-loss", "0"], 3),
    ):
        with subprocess.Popen([COMMAND, *args], stdout=subprocess.PIPE) as job:
            job.stdout.close()
        assert job.returncode == code
    assert len(contents(tmp_path / "out")) == 4
    assert "empty" in cli("cat", "-", prefix=["sh", "-c", '"$@" <&-', "sh"], code=3).stderr
