"""Ranks that start together: one scan, one receipt, and workers that the view does not reach."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from driver import cli, started
from inprocess import dataset_of, indexed
from kit import examples, rot, shard, spoil, start_of, wait_for, write

from tfrecordfs.index.storage import turns

PAYLOADS = {f"train-{n}": examples(50, 100, 1000 * n + 1000) for n in range(8)}
# It notes each call, and the first waits for the file `go`.
CHECK = """
import os, time
def check(record):
    with open("calls", "a") as calls:
        calls.write(".")
    while not os.path.exists("go"):
        time.sleep(0.01)
    return True
"""
CHECKED = ["--check-with", "check.py:check", "--jobs", "1", "--", "sh", "-c", "cat data/* | wc -c"]
SIZE = sum(len(shard(each)) for each in PAYLOADS.values())


@pytest.fixture(autouse=True)
def source(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("check.py").write_text(CHECK)
    return write(data, {name: shard(payloads) for name, payloads in PAYLOADS.items()})


def is_waiting(job):
    links = Path(f"/proc/{job.pid}/fd").iterdir()
    return any(os.path.realpath(link).endswith("scan.lock") for link in links)


def ranks_behind_a_first(stack, count, *words):
    first = stack.enter_context(started("run", "--in-place", "data", *words))
    wait_for(Path("calls").exists)
    rest = [stack.enter_context(started("run", "--in-place", "data", *words)) for _ in range(count)]
    wait_for(lambda: all(map(is_waiting, rest)))
    return first, rest


@pytest.mark.parametrize("flags", [[], ["--rescan"]])
def test_ranks_share_one_scan_and_its_content_checks(flags):
    if flags:
        cli("index", "data")
    with ExitStack() as stack:
        first, rest = ranks_behind_a_first(stack, 3, *flags, *CHECKED)
        Path("go").touch()
        assert [int(job.communicate(timeout=60)[0]) for job in (first, *rest)] == [SIZE] * 4
    assert len(Path("calls").read_text()) == 400


def test_the_others_finish_the_part_of_a_rank_that_dies():
    with ExitStack() as stack:
        first, rest = ranks_behind_a_first(stack, 2, *CHECKED)
        os.killpg(first.pid, signal.SIGKILL)
        Path("go").touch()
        assert [int(job.communicate(timeout=60)[0]) for job in rest] == [SIZE] * 2
    assert len(Path("calls").read_text()) <= 1.3 * 400


def test_a_rank_that_is_suspended_holds_up_no_other(source, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", 0.5)
    holder = f"import time; from {turns.__name__} import Turn; t = Turn('index', False, b'', ())"
    indexed(source, tmp_path / "index")
    write(source, {"train-8": shard(examples(1))})
    program = f"{holder}; t.take(int); print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            waits = []
            with dataset_of(source, tmp_path / "index") as dataset:
                assert dataset.update(lambda label, *_: waits.append(label)).catalog.records == 401
            assert "waiting for another scan" in waits
        finally:
            other.kill()


def receipt():
    return json.loads(Path("receipt").read_text())


@pytest.mark.usefixtures("no_parity")
def test_ranks_add_to_one_receipt_and_a_later_job_replaces_it(source):
    write(source, {"train-7": spoil(PAYLOADS["train-7"], 0)})
    with ExitStack() as stack:
        jobs = []
        for name, code in (("train-0", 0), ("train-1", 7), ("train-2", 0)):
            script = f"echo; read line; cat data/{name} > /dev/null; exit {code}"
            words = ["--in-place", "data", "--receipt", "receipt", "--", "sh", "-c", script]
            jobs.append(stack.enter_context(started("run", *words)))
        for job in jobs:
            job.stdout.readline()
        for name in ("train-0", "train-1"):
            rot(source / name, start_of(PAYLOADS[name], 10) + 20)
        for job in jobs:
            assert receipt()["ended"] is None and not receipt()["complete"]
            job.communicate("\n", timeout=60)
    found = receipt()
    assert [(e["shard"], e["record"]) for e in found["substitutions"]] == [
        ("train-0", 10),
        ("train-1", 10),
    ]
    assert (found["substituted_records"], found["dropped_records"], found["exit_code"]) == (2, 1, 7)
    assert found["complete"] and found["ended"]
    assert sorted(each["substituted_records"] for each in found["ranks"]) == [0, 1, 1]
    cli("run", "data", "--receipt", "receipt", "--", "true")
    assert "ranks" not in receipt() and receipt()["exit_code"] == 0


@pytest.mark.parametrize(
    ("script", "code", "said"),
    [
        ("true", 0, "The command opened nothing in the view. "),
        ("exit 127", 127, "The command failed, and opened nothing in the view. "),
        ("kill -9 $$", 137, "The command failed, and opened nothing in the view. "),
        ("cat data/notes.txt", 0, "opened nothing in the view but files that are no shards. "),
        ("wc -c < data/train-0", 0, None),
    ],
)
def test_a_command_that_read_no_shard_is_told_so(source, script, code, said):
    write(source, {"notes.txt": b"Read me."})
    told = cli("run", "-q", "--in-place", "data", "--", "sh", "-c", script, code=code).stderr
    assert (said in told and "tf.data service" in told) if said else not told


def test_a_command_that_cannot_start_is_told_only_that():
    told = cli("run", "-q", "--in-place", "data", "--", "./absent", code=127).stderr
    assert "can't run it" in told and "opened nothing" not in told


def waiting_rank(stack, source, name, then):
    words = [source, "--receipt", name, "--", "sh", "-c", f"echo; read line; {then}"]
    (job := stack.enter_context(started("run", *words))).stdout.readline()
    return job


def test_a_failed_rank_stays_in_a_receipt_whose_folder_it_has_cleared():
    os.mkdir("out")
    with ExitStack() as stack:
        for job in [waiting_rank(stack, "data", "out/r", e) for e in ("rm -r out; exit 7", "true")]:
            job.communicate("\n", timeout=60)
    found = json.loads(Path("out/r").read_text())
    assert (found["exit_code"], len(found["ranks"])) == (7, 2)


def test_a_job_has_no_exit_code_until_all_ranks_end_and_adds_up_its_sources(source):
    write(source, {"train-7": spoil(PAYLOADS["train-7"], 0)})
    Path("more").mkdir()
    write(Path("more"), {"train-7": spoil(PAYLOADS["train-7"], 1, 2)})
    with ExitStack() as stack:
        first, second = (waiting_rank(stack, e, "receipt", "true") for e in ("data", "more"))
        first.communicate("\n", timeout=60)
        assert receipt()["exit_code"] is None is receipt()["command_exit_code"]
        second.communicate("\n", timeout=60)
    assert (receipt()["exit_code"], receipt()["dropped_records"]) == (0, 3)


def test_a_numbered_rank_that_starts_after_another_has_failed_keeps_its_receipt():
    def codes_after(number, count, code):
        env = {"SLURM_PROCID": str(number), "SLURM_NTASKS": str(count)}
        words = ["data", "--receipt", "receipt", "--", "sh", "-c", f"exit {code}"]
        cli("run", *words, env=env, code=code)
        return {e["rank_number"]: e["exit_code"] for e in receipt().get("ranks", [receipt()])}

    codes_after(0, 2, 7)
    assert codes_after(1, 2, 0) == {0: 7, 1: 0} and receipt()["exit_code"] == 7
    assert codes_after(1, 2, 0) == {1: 0}  # the same job again
    assert codes_after(0, 4, 0) == {0: 0}  # another job


def test_quiet_keeps_the_warning_about_a_test_set_that_is_alone(tmp_path):
    (folder := tmp_path / "test").mkdir()
    write(folder, {"part-0": spoil(PAYLOADS["train-7"], 0)})
    assert "named like validation or test data" in cli("run", "-q", folder, "--", "true").stderr
