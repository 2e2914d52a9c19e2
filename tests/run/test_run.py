"""The command `run`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from driver import COMMAND, cli, status
from kit import (
    SUPPORT,
    examples,
    is_mounted,
    is_running,
    needs_root,
    shard,
    spoil,
    wait_for,
    without,
    write,
)

PAYLOADS = examples(20)
CLEAN = shard(without(PAYLOADS, 3))
WAITING = [
    "sh",
    "-c",
    'trap "exit 7" TERM INT USR1 HUP; echo "$TFRECORDFS_MOUNT"; while sleep 0.05; do :; done',
]


@pytest.fixture
def source(data):
    return write(data, {"train-0": spoil(PAYLOADS, 3), "train.txt": b"a stray file"})


def test_arguments_environment_streams_and_exit_code(source):
    program = (
        "import os, sys; print(sys.argv[1:], os.environ['TFRECORDFS_MOUNT'], input()); exit(5)"
    )
    command = [sys.executable, "-c", program, "--dir={}/x", "$HOME *", "--", "-q"]
    result = cli("run", source, "--", *command, input="typed\n", code=5)
    point = result.stdout.split()[-2]
    assert result.stdout == f"{[f'--dir={point}/x', '$HOME *', '--', '-q']} {point} typed\n"
    assert result.stderr.endswith("\ntfrecordfs: 1 record dropped.\n")
    assert not is_mounted(point) and not os.path.exists(point)


def test_the_documented_form_for_a_glob(source):
    result = cli(
        "run", "-q", source, "--", "sh", "-c", 'cat "$TFRECORDFS_MOUNT"/train*', text=False
    )
    assert result.stdout == CLEAN and result.stderr.count(b"\n") == 1


@pytest.mark.usefixtures("no_parity")
def test_the_last_line_tells_of_stand_ins_even_when_quiet(data):
    write(data, {"a": shard(examples(20, 50))})
    program = f"import kit, sys; kit.rot(kit.Path(r'{data}/a'), 20); open(sys.argv[1], 'rb').read()"
    command = [sys.executable, "-c", program, "{}/a"]
    line = cli("run", "-q", data, "--", *command, cwd=SUPPORT).stderr
    assert "1 record substituted" in line and "stand-ins" in Path(line.split()[-1]).read_text()


def test_commands_that_cannot_run_or_are_killed(source):
    assert "can't run it" in cli("run", source, "--", "no-such-command", code=127).stderr
    cli("run", source, "--", source / "train.txt", code=126)
    cli("run", source, "--", "sh", "-c", "kill -9 $$", code=137)
    for rest in ([], ["--"], ["python", "train.py", "--data_dir", "{}"]):
        assert "no command after --" in cli("run", source, *rest, code=2).stderr
    assert "--bogus" in cli("run", source, "--bogus", code=2).stderr
    assert cli("run", source, "--max-loss", 0, "--", "echo", "ran", code=3).stdout == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_signals_are_forwarded(source, number):
    command = [COMMAND, "run", "-q", source, "--", *WAITING]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True, start_new_session=True
    ) as job:
        point = job.stdout.readline().strip()
        assert is_mounted(point)
        job.send_signal(number)
        assert job.wait(30) == 7
    assert not is_mounted(point)


def test_it_unmounts_when_killed_or_when_the_command_leaves_a_holder(source, tmp_path):
    command = [
        COMMAND,
        "run",
        "-q",
        source,
        "--",
        "sh",
        "-c",
        "cd {}; sleep 60 >&- 2>&- & echo $! {}; read x",
    ]
    for ending in ("kill", "finish"):
        with subprocess.Popen(
            command, stdout=-1, stdin=-1, text=True, env={**os.environ, "TMPDIR": str(tmp_path)}
        ) as job:
            holder, point = job.stdout.readline().split()
            daemon = status(point)["pid"]
            job.kill() if ending == "kill" else job.stdin.close()
            wait_for(lambda: not is_mounted(point) and not is_running(daemon))  # noqa: B023
        os.kill(int(holder), signal.SIGKILL)


@needs_root
def test_as_pid_1_it_reaps_orphans_and_forwards_signals(source):
    script = """
trap 'exit 7' TERM
(sleep 0.1 &); sleep 0.5
grep -l '^State:.Z' /proc/[0-9]*/status
wc -c < {}/train-0
kill -TERM 1; sleep 20 >&- 2>&- & wait
"""
    prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert (
        cli("run", source, "--", "sh", "-c", script, prefix=prefix, code=7).stdout
        == f"{len(CLEAN)}\n"
    )


def test_many_at_once(source):
    command = [COMMAND, "run", "-q", source, "--", "sh", "-c", "sleep 0.5; cat {}/train-0"]
    jobs = [subprocess.Popen(command, stdout=-1, stderr=-1) for _ in range(8)]
    outputs = [job.communicate(timeout=100) for job in jobs]
    assert [(out, said.count(b"\n")) for out, said in outputs] == [(CLEAN, 1)] * 8


def test_the_mount_outlasts_signals_to_the_whole_job(source):
    command = [COMMAND, "run", "-q", source, "--", "sh", "-c", "echo {}; read x; cat {}/train-0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        daemon = status(job.stdout.readline().decode().strip())["pid"]
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            os.kill(daemon, number)
        time.sleep(0.3)
        assert job.communicate(b"go\n", timeout=30)[0] == CLEAN


def test_odd_inherited_state(source, mount):
    cli("run", source, "--", "true", prefix=["env", "--ignore-signal=CHLD"])
    mount(source, at=source, prefix=["sh", "-c", '"$@" <&- >&- 2>&-', "sh"])
    assert (source / "train-0").read_bytes() == CLEAN
