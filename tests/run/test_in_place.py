"""`run --in-place`: the command line that failed, with a few words in front of it."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from driver import COMMAND, READERS, cli, digests, started, status
from kit import (
    example,
    examples,
    is_running,
    rot,
    shard,
    spoil,
    start_of,
    wait_for,
    without,
    write,
)

PAYLOADS = examples(20, 50)
CLEAN, RAW = shard(without(PAYLOADS, 3)), spoil(PAYLOADS, 3)
WAIT_AND_COUNT = ["sh", "-c", "echo ready; read line; wc -c < data/train-0"]


@pytest.fixture
def source(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    (tmp_path / "tmp").mkdir()
    return write(data, {"train-0": RAW, "train.txt": b"a stray file"})


def mounts_under(folder):
    return [line for line in Path("/proc/mounts").read_text().splitlines() if str(folder) in line]


def test_a_legacy_script_trains_resumes_and_rotates(tf1, data, tmp_path):
    payloads = [example(x=number % 10, y=3 * (number % 10)) for number in range(100)]
    write(data, {"train-0": spoil(payloads, 0, 50), "train-1": shard(payloads)[:-3]})
    write(data, {"train_test_split.txt": b"0001 train\n0002 test\n"})
    shutil.copy(READERS / "train.py", tmp_path)
    command = [
        tf1.python,
        "train.py",
        "--tfrecords",
        *sorted(f"data/{p.name}" for p in data.iterdir()),
    ]
    raw = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert raw.returncode == 1 and "DataLossError" in raw.stderr
    for steps in (2 * 197, 4 * 197):
        result = cli(
            "run", "--in-place", "data", "--", *command, "--logdir", "data/ckpt", cwd=tmp_path
        )
        assert result.stdout == f"steps={steps} weight=3.00\n", result
        assert "Took 1 stray out of the arguments: data/train_test_split" in result.stderr
        assert result.stderr.endswith("tfrecordfs: at least 3 records dropped.\n")
        saved = sorted(path.name for path in data.glob("ckpt/model*"))
        ends = ("data-00000-of-00001", "index", "meta")
        assert saved == [f"model.ckpt-{steps}.{end}" for end in ends]
    assert len(list(data.glob("ckpt/events.out.tfevents.*"))) == 2
    assert (data / "train-0").read_bytes() == spoil(payloads, 0, 50)


def test_a_published_index_keeps_an_iterator_in_its_place_across_damage(tf1, data, tmp_path):
    payloads = examples(200, 50)
    write(data, {"train-0": spoil(payloads, 3)})
    served = digests(without(payloads, 3))
    (tmp_path / "out").mkdir()
    cli("publish", data, index := tmp_path / "data.index")
    command = [tf1.python, READERS / "resume.py", data, tmp_path / "out", 80]

    def records():
        result = cli("run", "--in-place", data, "--index", index, "--frozen", "--", *command)
        return list(map(int, result.stdout.splitlines()[-1].split())), result.stderr

    assert records()[0] == served[:80]
    for number in (10, 101):  # before the saved place, and after it
        rot(data / "train-0", start_of(payloads, number) + 20)
    found, said = records()
    assert without(found, 20) == without(served[80:160], 20) and found[20] in served
    assert "2 records substituted" in said and "checkpoint" not in said
    # With no published index, the next scan drops those records and moves all that follow.
    assert "checkpoint" in cli("run", "--in-place", data, "--rescan", "--", "true").stderr


def test_at_gives_the_same_path_each_time(source, tmp_path):
    for _ in range(2):
        script = 'echo {}; wc -c < "$TFRECORDFS_MOUNT/train-0"'
        result = cli("run", source, "--at", "clean", "--", "sh", "-c", script)
        assert result.stdout == f"{tmp_path}/clean\n{len(CLEAN)}\n"
        assert mounts_under(tmp_path) == [] and os.listdir("clean") == []
    assert "Choose one" in cli("run", source, "--at=x", "--in-place", "--", "true", code=2).stderr


@pytest.mark.parametrize(("cwd", "name"), [("data", "."), ("data/sub", ".."), (".", "link")])
def test_from_inside_the_source_or_through_a_link(source, cwd, name):
    write(source, {"sub/train-1": RAW})
    Path("link").symlink_to("data")
    command = ["cat", f"{name}/train-0", f"{name}/sub/train-1", f"{source}/train-0"]
    assert cli("run", "--in-place", name, "--", *command, cwd=cwd, text=False).stdout == CLEAN * 3


def test_one_file_in_place(source):
    command = ["cat", "data/train-0", "data/train.txt"]
    result = cli("run", "--in-place", "data/train-0", "--", *command, text=False)
    assert result.stdout == CLEAN + b"a stray file"


def test_braces_are_left_alone_and_modules_beside_shards_import(source):
    write(source, {"train.py": b"import helper, pkg.part; print(helper.x, pkg.part.y, '{}')"})
    write(source, {"helper.py": b"x = 1", "pkg/__init__.py": b"", "pkg/part.py": b"y = 2"})
    for writes in ([], ["--writes", "../out"]):
        command = ["sh", "-c", f"{sys.executable} train.py; echo {{}}"]
        result = cli("run", "--in-place", ".", *writes, "--", *command, cwd=source)
        assert result.stdout == "1 2 {}\n{}\n"


def test_two_jobs_at_once_have_their_own_views_and_nobody_else_has_one(source, tmp_path):
    with (
        started("run", "--in-place", "data", "--", *WAIT_AND_COUNT) as one,
        started("run", "--in-place", "data", "--encoding=gzip", "--", *WAIT_AND_COUNT) as two,
    ):
        assert one.stdout.readline() == two.stdout.readline() == "ready\n"
        assert (source / "train-0").read_bytes() == RAW
        assert mounts_under(tmp_path) == [] and os.listdir("tmp") == []
        listed = json.loads(cli("status", "--json").stdout)["mounts"]
        assert [each["private"] for each in listed if each["source"] == str(source)] == [True] * 2
        assert "2 commands are running" in cli("status", source, code=1).stderr
        assert one.communicate("\n", timeout=30)[0] == f"{len(CLEAN)}\n"
        assert status(source)["options"]["encoding"] == "gzip"
        assert int(two.communicate("\n", timeout=30)[0]) > len(CLEAN)


@pytest.mark.parametrize("victim", ["the whole job", "everything"])
def test_nothing_is_left_after_kill_9(source, tmp_path, victim):
    with started("run", "--in-place", "data", "--", *WAIT_AND_COUNT) as job:
        job.stdout.readline()
        daemon = status(source)["pid"]
        if victim == "everything":
            os.kill(daemon, signal.SIGKILL)
        os.killpg(job.pid, signal.SIGKILL)
        wait_for(lambda: not is_running(daemon))
    assert mounts_under(tmp_path) == [] and os.listdir("tmp") == []
    assert (source / "train-0").read_bytes() == RAW


def test_a_later_run_clears_the_mount_and_folder_of_one_that_was_killed(source, tmp_path):
    waiting = ["sh", "-c", "echo {}; read line"]
    with started("run", "data", "--", *waiting) as job, started("run", "data", "--", *waiting) as b:
        point, living = job.stdout.readline().strip(), b.stdout.readline().strip()
        daemon = status(point)["pid"]
        os.killpg(job.pid, signal.SIGSTOP)
        os.kill(daemon, signal.SIGKILL)
        os.killpg(job.pid, signal.SIGKILL)
        wait_for(lambda: not is_running(daemon) and job.poll())
        assert len(mounts_under(point)) == 1
        cli("run", "data", "--", "true")
        assert Path(living, "train-0").read_bytes() == CLEAN
        b.communicate("\n", timeout=30)
    assert mounts_under(tmp_path) == [] and os.listdir("tmp") == []


def test_ctrl_c_reaches_the_command_once_and_it_can_still_save(source, tmp_path):
    program = """
import pathlib, time
try:
    print("ready", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.3)
    pathlib.Path("data/model.ckpt").write_bytes(pathlib.Path("data/train-0").read_bytes())
    raise
"""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", COMMAND, "run", "--in-place", "data", "--receipt=r"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*command, "--", sys.executable, "-c", program], **streams) as job:
        os.close(theirs)
        seen = b""
        while b"ready" not in seen:
            seen += os.read(ours, 4096)
        os.write(ours, b"\x03")
        assert job.wait(30) == 130
    os.close(ours)
    assert (source / "model.ckpt").read_bytes() == CLEAN
    assert json.loads(Path("r").read_text())["command_exit_code"] == 130
    assert mounts_under(tmp_path) == [] and os.listdir("tmp") == []


def test_reload_and_our_own_commands_inside_the_job(source):
    script = f"read line; ls data; {COMMAND} report data --json"
    with started("run", "--in-place", "data", "--", "sh", "-c", f"echo; {script}") as job:
        job.stdout.readline()
        write(source, {"train-0": shard(examples(5, first=900)), "train-1": RAW})
        assert "24 records in 2 shards" in cli("reload", source).stdout
        *names, report = job.communicate("\n", timeout=60)[0].splitlines()
    assert names == ["train-0", "train-1"] and json.loads(report)["totals"]["lost_records"] == 1
