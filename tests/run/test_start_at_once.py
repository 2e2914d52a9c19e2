"""A job that starts before its source has been scanned."""

import json
import os
import random
import signal
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from driver import cli, rclone_mount, report, started, status
from kit import (
    compress,
    examples,
    flip,
    frame,
    labels,
    npy,
    offset_lines,
    replace,
    shard,
    spoil,
    wait_for,
    without,
    write,
)

from tfrecordfs.index.storage.turns import Turn

PAYLOADS = {f"train-{n}": examples(50, 100, 1000 * n + 1000) for n in range(6)}
WHOLE = {name: shard(payloads) for name, payloads in PAYLOADS.items()}
SOME = PAYLOADS["train-0"]
SIZE = len(WHOLE["train-0"])
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 900000\n"
COUNT = """
import tensorflow as tf
print(sum(1 for _ in tf.data.TFRecordDataset(tf.io.gfile.glob("data/train*"))))
"""


@pytest.fixture(autouse=True)
def beside_the_data(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def receipt():
    return json.loads(Path("receipt").read_text())


@contextmanager
def shell(source="data", *options, index="index"):
    """Yields a job that is a shell. Its `ask` runs a line, and returns the first line of output."""
    words = ["--in-place", source, "--index", index, "--receipt", "receipt", *options]
    with started("run", *words, "--", "bash") as job:

        def ask(line):
            print(f"({line}) 2>&1 | head -1; echo", file=job.stdin, flush=True)
            answer = job.stdout.readline().strip()
            return answer and (job.stdout.readline(), answer)[1]

        job.ask = ask
        assert ask("echo up") == "up"
        yield job


@contextmanager
def held_back(name="train-0"):
    """The scan behind the job gets no further than this shard, as if a rank were at work on it."""
    cli("index", write(Path("data"), {}), "--index", "index", "--exclude", "*", "--allow-empty")
    with closing(Turn("index", name, is_for_a_file=True)) as turn:
        turn.take(int)
        yield turn


def large(count, megabytes):
    records = [random.Random(n).randbytes(100_000) for n in range(10 * megabytes)]
    return records, {f"train-{n:02}": shard(records) for n in range(count)}


def test_a_slow_bucket_is_not_waited_for_and_what_was_scanned_is_kept(data, tmp_path):
    records, files = large(40, 1)
    write(data, files | {"train-39": spoil(records, 3)})
    with rclone_mount(data, tmp_path / "bucket", "--bwlimit", "2M"):
        words = ["--in-place", "bucket", "--receipt", "receipt", "--", "cat", "bucket/train-39"]
        result = cli("run", *words, text=False)
        left, told = receipt()["unscanned_shards"], result.stderr.decode()
        assert result.stdout == shard(without(records, 3)) and 20 < left < 40
        assert "will be scanned while the command runs" in told and "Nothing is lost" not in told
        assert "Found damaged after the start: train-39." in told
        assert (
            f"1 record dropped in what was scanned. {left} shards ({left}.0 MB) were never" in told
        )
        assert receipt()["unscanned_bytes"] == left * len(files["train-00"])
        assert (receipt()["totals"]["shards"], receipt()["fingerprint"]) == (40 - left, None)
    Path("bucket").rmdir()
    data.rename("bucket")
    assert report("bucket")["totals"]["scanned_files"] <= left


@pytest.mark.usefixtures("impatient")
def test_tensorflow_gets_what_it_would_after_a_whole_scan(data, tf2):
    write(data, WHOLE | {"train-2": spoil(SOME, 0, 9), "train-4": bytes(SIZE), "train.txt": b"x"})
    assert "DataLoss" in tf2.read(data / "train-*")[1]
    words = ["--in-place", "data", "--receipt", "receipt", "--", sys.executable, "-c", COUNT]
    result = cli("run", *words)
    assert int(result.stdout) == 248 and "6 shards" in result.stderr.splitlines()[0]
    late = receipt()
    cli("run", "--in-place", "data", "--receipt", "receipt", "--", "true")
    assert receipt()["totals"]["scanned_files"] == 0 and late["totals"]["scanned_files"] == 7
    for name in ("fingerprint", "layout", "losses", "dropped_records", "dropped_by_shard", "log"):
        assert late[name] == receipt()[name]


@pytest.mark.usefixtures("impatient")
def test_an_open_waits_for_its_own_shard_alone_and_a_kill_loses_no_scan(data):
    write(data, WHOLE | {"train-3": spoil(SOME, 7)})
    with held_back() as turn, shell() as job:
        assert job.ask("wc -c < data/train-3") == str(len(shard(without(SOME, 7))))
        assert job.ask("stat -c %s data/train-3") == str(len(shard(without(SOME, 7))))
        assert job.ask("cat data/train-5 | wc -c") == str(SIZE)
        assert "4 shards" in cli("status", "data").stdout.partition("not scanned")[2]
        turn.close()
        wait_for(lambda: not status("data")["unscanned_shards"])
        os.killpg(job.pid, signal.SIGKILL)
    assert report("data", "--index", "index")["totals"]["scanned_files"] == 0


def tfds(*shards):
    split = {"name": "train", "shardLengths": ["50"] * 2, "numBytes": 2 * sum(map(len, SOME))}
    files = {f"toy-train.tfrecord-{n:05}-of-00002": each for n, each in enumerate(shards)}
    return files | {"dataset_info.json": json.dumps({"name": "toy", "splits": [split]}).encode()}


BAD, MANY = spoil(SOME, 7), shard(examples(900, 20))
REFUSED = {
    "evaluation": ({**WHOLE, "val-0": WHOLE["train-0"], "val-1": BAD}, []),
    "--exact": ({**WHOLE, "train-5": BAD}, ["--exact", "train-5"]),
    "--max-loss": ({**WHOLE, "train-5": BAD}, ["--max-loss", "0"]),
    "an array": ({**WHOLE, "train-5": BAD, "labels.npy": npy(300)}, []),
    "pointers": (
        {"train-0": MANY} | {f"train-{n}": POINTER for n in (1, 2, 3)} | {"train-4": MANY},
        [],
    ),
    "TFDS": (tfds(WHOLE["train-0"], WHOLE["train-0"][:2000]), []),
}


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("case", REFUSED)
def test_what_can_refuse_a_job_comes_first(data, case):
    write(data, REFUSED[case][0])
    assert not cli("run", "data", *REFUSED[case][1], "--", "echo", "started", code=3).stdout


TWINS = {f"labels-{n}": shard(labels(50, 1000 * n + 1000)) for n in range(6)}
LEFT = {
    "twins": ({**WHOLE, **TWINS}, [], 0),
    "other counts": ({**WHOLE, **TWINS, "labels-0": shard(labels(51))}, [], 10),
    "the same kind": ({**WHOLE, **{f"more/{name}": WHOLE[name] for name in WHOLE}}, [], 10),
    "another split": ({**WHOLE, **{f"val-{n}": TWINS["labels-0"] for n in range(6)}}, [], 6),
    "an offset index": ({**WHOLE, "train-1.idx": offset_lines(PAYLOADS["train-1"])}, [], 5),
    "no shards": ({**WHOLE, "part-0": b"text\n" * 999, "part-1": b"text\n" * 999}, [], 6),
    "TFDS": (tfds(WHOLE["train-0"], BAD), [], 2),
    "a content check": (WHOLE, ["--check-schema"], 0),
    "--rescan": (WHOLE, ["--rescan"], 0),
}


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("case", LEFT)
def test_which_shards_are_left_for_later(data, case):
    files, options, left = LEFT[case]
    words = [write(data, files), *options, "--receipt", "receipt", "--", "cat", "receipt"]
    assert json.loads(cli("run", *words).stdout)["unscanned_shards"] == left


@pytest.mark.usefixtures("impatient")
def test_mount_still_scans_first(data, mount):
    assert status(mount(write(data, WHOLE)))["records"] == 300


@pytest.mark.usefixtures("impatient")
def test_a_loss_past_the_default_limit_is_told_at_once_and_fails_the_job(data):
    many = examples(2000, 20)
    ruined = shard(many[:100]) + bytes(len(shard(many[100:])))
    files = {"train-0": shard(many), "train-1": spoil(many, 5), "train-2": ruined}
    write(data, files | dict.fromkeys(("train-3", "train-4", "train-5"), shard(many)))
    with held_back() as turn, shell("data", "-q") as job:
        assert job.ask("wc -c < data/train-1") == str(len(shard(without(many, 5))))
        assert "Input/output error" in job.ask("true < data/train-2")
        told = job.stderr.readline()
        assert (
            "'train-#' has lost" in told and "a set may lose 10%" in told and "--allow-loss" in told
        )
        assert "Input/output error" in job.ask("true < data/train-1")
        assert job.ask("wc -c < data/train-3") == str(len(shard(many)))
        # A reader that tries for ever gets its open in the end, and then fails to read.
        again = "until { exec 3< data/train-1; } 2> /dev/null; do :; done; cat <&3"
        assert "Input/output error" in job.ask(again)
        assert not cli("run", "data", "--index", "index", "--", "echo", "up", code=3).stdout
        replace(data / "train-2", shard(many))
        turn.close()
        cli("reload", "data")
        assert job.ask("cat data/train-[12] | wc -c") == str(len(shard(many + without(many, 5))))
        job.communicate("exit 0\n", timeout=60)
    assert job.returncode == 3 == receipt()["exit_code"] and "may lose" in receipt()["error"]
    assert receipt()["dropped_records"] == 1


@pytest.mark.usefixtures("impatient")
def test_one_unusual_shard_is_not_taken_for_the_whole_set(data):
    """It has most of the bytes, and few of the records."""
    long, short = examples(1500, 400), [b"x"] * 5000
    damaged = b"".join(frame(e) if n >= 1100 else flip(frame(e), 20) for n, e in enumerate(long))
    write(data, {"train-0": damaged} | {f"train-{n}": shard(short) for n in range(1, 9)})
    write(data, {f"more-{n}": WHOLE[f"train-{n}"] for n in range(5)})  # these hold the scan back
    with held_back("more-0"), shell() as job:
        assert job.ask("wc -c < data/train-0") == str(len(shard(long[1100:])))
        job.communicate("exit\n", timeout=60)
    assert job.returncode == 0 and receipt()["unscanned_shards"] == 5 + 7


@pytest.mark.usefixtures("impatient")
def test_a_shard_that_changes_or_goes_before_its_scan(data):
    write(data, WHOLE)
    with held_back(), shell() as job:
        replace(data / "train-1", shard(SOME[:20]))
        (data / "train-2").unlink()
        assert job.ask("cat data/train-1 | wc -c") == str(len(shard(SOME[:20])))
        assert job.ask("cat data/train-2 | wc -c") == "0"
        told = job.communicate("exit\n", timeout=60)[1]
    assert "about 50 records dropped" in told or "about 49 records dropped" in told


@pytest.mark.usefixtures("impatient")
def test_ranks_share_the_scan_behind_them_and_finish_that_of_one_that_dies(data):
    write(data, WHOLE | {"train-4": BAD})
    with ExitStack() as stack:
        turn = stack.enter_context(held_back())
        jobs = [stack.enter_context(shell()) for _ in range(3)]
        assert jobs[0].ask("wc -c < data/train-4") == str(len(shard(without(SOME, 7))))
        turn.close()
        for job in jobs:
            assert job.ask("cat data/* | wc -c") == str(6 * SIZE - len(shard([SOME[7]])))
        for job in jobs:
            job.communicate("exit\n", timeout=60)
    assert sum(each["totals"]["scanned_files"] for each in receipt()["ranks"]) == 6
    assert (receipt()["dropped_records"], receipt()["unscanned_shards"]) == (1, 0)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("is_ahead", [False, True], ids=["at the open", "ahead of the job"])
def test_an_epoch_downloads_each_shard_about_once(data, faulty, encoding, is_ahead):
    """This storage has no page cache, so every read is a download."""
    (source, inject), (records, files) = faulty, large(4, 8)
    files = {name: compress(each, encoding, level=0) for name, each in files.items()}
    write(data, files | {"train-02": compress(spoil(records, 3), encoding, level=0)})
    with shell(source, "--encoding", "none") as job:
        if is_ahead:
            wait_for(lambda: not status(source)["unscanned_shards"])
        expected = 4 * len(shard(records)) - len(shard(records[:1]))
        assert job.ask(f"cat $(ls -r {source}/*) | wc -c") == str(expected)
    assert 1 <= inject.fetched() / sum(map(len, files.values())) < 1.3


@pytest.mark.usefixtures("impatient")
def test_ranks_download_nothing_ahead_but_count_what_the_others_find(data, faulty):
    (source, inject), (records, files) = faulty, large(4, 2)
    write(data, files | {"train-01": spoil(records, 1), "train-02": spoil(records, 2)})
    inject({"name": "train-00", "fault": "stall", "at": 100_000, "seconds": 3, "times": 1})
    with shell(source) as first, shell(source) as second:
        first.ask(f"cat {source}/train-01 > /dev/null")
        second.ask(f"cat {source}/train-02 > /dev/null")
        for job in (first, second):
            job.communicate("exit\n", timeout=60)
    assert (receipt()["dropped_records"], receipt()["unscanned_shards"]) == (2, 2)


@pytest.mark.usefixtures("impatient")
def test_the_receipt_adds_up_what_ranks_on_two_hosts_have_found(data):
    write(data, WHOLE | {"train-4": spoil(SOME, 1, 2, 3), "train-5": spoil(SOME, 1, 2)})
    cli("index", "data", "--index", "other", "--exclude", "*", "--allow-empty")
    with held_back(), closing(Turn("other", "train-0", is_for_a_file=True)) as turn:
        turn.take(int)
        with shell() as first, shell(index="other") as second:
            for job, name in ((first, "train-4"), (second, "train-5")):
                job.communicate(f"cat data/{name} > /dev/null\n", timeout=60)
    assert sorted(each["dropped_records"] for each in receipt()["ranks"]) == [2, 3]
    assert receipt()["dropped_records"] == 5 == receipt()["totals"]["lost_records"]
    assert len(receipt()["losses"]) == 2


@pytest.mark.usefixtures("impatient")
def test_what_had_to_be_scanned_first_is_downloaded_once_too(data, faulty):
    (source, inject), (records, _) = faulty, large(1, 1)
    write(data, {f"val-{n:03}": shard(records[:2]) for n in range(300)})
    write(data, {"train.rec": shard(records)})
    size = sum(each.stat().st_size for each in data.iterdir())
    assert int(cli("run", source, "--", "sh", "-c", "cat {}/* | wc -c").stdout) == size
    assert inject.fetched() < 1.1 * size


@pytest.mark.usefixtures("impatient")
def test_several_sources_download_nothing_ahead(data, faulty):
    (source, inject), (_, files) = faulty, large(3, 1)
    for name in ("wiki", "books"):
        write(data / name, {path: files[path] for path in [*files][name == "wiki" :]})
    cli("run", "--in-place", source / "wiki", source / "books", "--", "sleep", "1")
    assert inject.fetched() < 100_000
