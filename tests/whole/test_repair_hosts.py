"""`repair` among other processes: a second repair, on any host, and the writer of a shard."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
import threading

import pytest
from driver import cli, report
from kit import examples, flip, shard, wait_for, write
from repairs import NAMES, WHOLE, files_in, make_old, repair, repair_at_once, two_hosts

from tfrecordfs.index.repair import writers

NAME = NAMES[1]
CUT = WHOLE[NAME][:3000]
# Runs the command, and stops it just before its first rename.
STOPPER = """
import os, signal
from tfrecordfs.tools.cli import main
def replace(*names, real=os.replace):
    if "train" in str(names[1]):
        os.replace = real
        os.kill(os.getpid(), signal.SIGSTOP)
    real(*names)
os.replace = replace
main()
"""


@pytest.fixture
def backup(tmp_path):
    return write(tmp_path / "backup", WHOLE)


@contextlib.contextmanager
def stopped_repair(source, copy):
    """Yields a function that lets it go on, and returns its exit code and output."""
    command = [sys.executable, "-c", STOPPER, "repair", source, "--from", copy]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:

        def finish():
            job.send_signal(signal.SIGCONT)
            output = job.communicate(timeout=60)[0]
            return job.returncode, output

        try:
            wait_for(lambda: os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WNOHANG))
            yield finish
        finally:
            job.kill()


@pytest.mark.parametrize("second", ["set", "", "set/t-00007-of-00030"])
def test_two_hosts_at_once(tmp_path, data, second):
    whole = {f"set/t-{n:05}-of-00030": shard(examples(20, 9000, 100 * n)) for n in range(30)}
    backup = write(tmp_path / "backup", whole)
    make_old(write(data, damaged := {name: flip(each, 99) for name, each in whole.items()}))
    with two_hosts(data, tmp_path) as hosts:
        parts = zip(hosts, ["set", second], strict=True)
        codes = repair_at_once(*([host / part, "--from", backup / part] for host, part in parts))
    assert all((data / name).read_bytes() in (whole[name], damaged[name]) for name in whole)
    assert 0 in codes
    repair(data, backup)
    wait_for(lambda: files_in(data / "set") == files_in(backup / "set"))


def test_a_repair_that_lost_its_lock_while_it_was_paused_undoes_nothing(tmp_path, data, backup):
    make_old(write(data, WHOLE | {NAME: flip(flip(WHOLE[NAME], 99), 3000)}))
    poor = write(tmp_path / "poor", {NAME: flip(WHOLE[NAME], 99)})
    with two_hosts(data, tmp_path) as hosts, stopped_repair(hosts[0], poor) as finish:
        repair(hosts[1], backup)
        assert finish()[0] == 1
    wait_for(lambda: files_in(data) == WHOLE)


def test_a_lock_of_another_host_holds_only_while_it_is_touched(data, backup):
    left = {".tfrecordfs-draft-lock": b"elsewhere 1 0", ".tfrecordfs-draft-0123": WHOLE[NAME]}
    before, done = WHOLE | {NAME: CUT} | left, threading.Event()
    found = report(write(data, before))
    assert found["totals"]["shards"] == 6 and found["leftovers"] == sorted(left)

    def touch():
        while not done.wait(0.2):
            os.utime(data / ".tfrecordfs-draft-lock")

    (holder := threading.Thread(target=touch)).start()
    try:
        assert "another repair" in cli("repair", data, "--from", backup, code=1).stderr
    finally:
        done.set()
        holder.join()
    assert files_in(data) == before
    assert repair(data, write(backup, {".tfrecordfs-draft-4567": CUT}))["doubts"] == {}
    assert files_in(data) == WHOLE


@pytest.mark.parametrize("how", ["open", "mapped", "by a link"])
def test_a_shard_that_a_paused_writer_has_open_is_left_alone(tmp_path, data, backup, how):
    path = write(data, WHOLE | {NAME: CUT, NAMES[2]: flip(WHOLE[NAMES[2]], 99)}) / NAME
    if how == "by a link":
        path.symlink_to(path.rename(tmp_path / "blob"))
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) if how == "mapped" else file:
        if how == "mapped":
            file.close()
        for flags in (["--dry-run"], []):
            found = repair(data, backup, flags=flags, code=1)["by_path"][NAME]
            assert found["state"] == "failed" and "open for writing" in found["problem"]
    assert files_in(data) == WHOLE | {NAME: CUT}
    repair(data, backup)
    assert files_in(data) == WHOLE


def test_a_writer_is_found_where_there_are_no_leases(data):
    path = write(data, {NAME: CUT}) / NAME
    with open(path, "rb") as reader:
        assert not writers._has_visible_writer(reader.fileno())
        with open(path, "ab"):
            assert writers._has_visible_writer(reader.fileno())


@pytest.mark.parametrize("stays", [True, False])
def test_a_writer_that_comes_at_the_last_moment_keeps_its_file(data, backup, stays):
    write(data, WHOLE | {NAME: CUT})
    with stopped_repair(data, backup) as finish, open(data / NAME, "ab") as writer:
        writer.write(b"more")  # which stays in its buffer until it closes the file
        if not stays:
            writer.close()
        code, output = finish()
    assert code == 1 and "wait until its writer" in output
    assert files_in(data) == WHOLE | {NAME: CUT + b"more"}


def test_a_slow_writer_on_another_host_shows_by_its_writing(tmp_path, data, backup):
    write(data, WHOLE | {NAME: CUT})
    with two_hosts(data, tmp_path) as hosts, open(hosts[1] / NAME, "ab", buffering=0) as writer:

        def write_after_the_scan():
            wait_for(lambda: list(data.glob(".tfrecordfs-draft-" + "?" * 32)))
            writer.write(b"more")

        (thread := threading.Thread(target=write_after_the_scan)).start()
        found = repair(hosts[0], backup, code=1)
        thread.join(60)
    assert "changed during the repair" in found["by_path"][NAME]["problem"]
    wait_for(lambda: files_in(data) == WHOLE | {NAME: CUT + b"more"})
