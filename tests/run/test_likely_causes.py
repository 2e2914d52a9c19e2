"""What `run` says of a command that fails although no record is damaged."""

import re
import sys

import pytest
from driver import cli
from kit import compress, example, rot, shard, write

READ = """
import sys, tensorflow as tf
records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob("data/*")), sys.argv[1])
spec = {"ids": tf.io.FixedLenFeature([3], tf.int64)}
sys.tracebacklimit = 0
print(sum(1 for _ in records.map(lambda record: tf.io.parse_single_example(record, spec))))
"""


def records(count, padding=100):
    return [example(ids=[n, 2, 3], text=[b"x" * padding]) for n in range(count)]


def shards(encoding="none", count=4, padding=100):
    data = shard(records(50, padding))
    data = data if encoding == "none" else compress(data, encoding)
    return {f"train-{n}": data for n in range(count)}


@pytest.fixture(autouse=True)
def beside_the_data(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def causes(*command, code=1):
    """The lines that `run` has added, which `-q` keeps."""
    told = cli("run", "-q", "--in-place", "data", "--", *command, code=code).stderr
    return [line for line in told.splitlines() if line.startswith("tfrecordfs: ")]


def assert_cured(compression, named, number=200):
    """The first option that is offered, for the file that is named, makes the job succeed."""
    job = [sys.executable, "-c", READ, compression]
    lines = causes(*job)
    assert 1 <= len(lines) <= 3 and named in lines[0]
    flags = re.search(r"add (--[^.]*)\.$", lines[0])[1].split()
    cured = cli("run", "--in-place", "data", *flags, "--", *job)
    assert int(cured.stdout) == number
    return lines[0]


def test_a_glob_that_takes_in_another_file(data):
    write(data, {**shards(), "labels.txt": b"cat\ndog\nhorse\nzebra\n"})
    assert "--other-files unlisted" in assert_cured("", "labels.txt")


@pytest.mark.parametrize(
    ("encoding", "compression", "said"),
    [
        ("gzip", "", "is compressed with gzip"),
        ("none", "GZIP", "is not compressed"),
        ("zlib", "GZIP", "is compressed with zlib"),
    ],
)
def test_a_script_that_expects_another_compression(data, encoding, compression, said):
    write(data, shards(encoding, count=10))
    assert said in assert_cured(compression, "train-", 500)  # tf.data reads ahead past an error


@pytest.mark.parametrize("padding", [100, 100_000])
def test_a_record_that_differs_from_its_set(data, padding):
    payloads = records(50, padding)
    payloads[30] = example(ids=[1, 2], text=[b"x" * padding])
    write(data, {**shards(padding=padding), "train-2": shard(payloads)})
    line = assert_cured("", "train-2, whose record 30", number=199)
    assert "ids" in line and "--check-schema" in line


def test_records_that_are_all_alike_are_shown(data):
    write(data, shards(padding=100_000))
    (line,) = causes(
        "sh", "-c", "cat data/train-0 >/dev/null; head -c 3000000 data/train-1 | wc; false"
    )
    assert "train-1" in line and "ids (3 int64 values)" in line and "--check-with" in line


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("cat data/* | wc; false", 1),
        ("head -c 12 data/train-0 | wc; kill -9 $$", 137),
        ("head -c 12 data/train-0 | wc; timeout 0.1 sleep 9", 124),
        (
            "head -c1 data/train-0|wc; trap 'exit 1' TERM; kill $PPID; while sleep 0.1; do :; done",
            1,
        ),
        ("head -c 12 data/train-0 | wc", 0),
    ],
)
def test_no_cause_is_offered_where_the_data_is_not_to_blame(data, script, code):
    write(data, shards())
    assert not causes("sh", "-c", script, code=code)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_the_report_shows_what_each_set_holds(data, encoding):
    write(data, {**shards(encoding), "raw-0": shard([b"\xff no Example"] * 3)})
    said = " ".join(cli("report", "data").stdout.split())
    assert "Its first 50 records: ids (3 int64 values), text (1 bytes value" in said
    assert "Its first 3 records: no Example" in said


def test_lists_that_grow_through_a_shard_are_not_called_odd(data):
    payloads = [example(ids=[1] * (5 + n // 200), text=[b"x" * 10_000]) for n in range(600)]
    write(data, {"train-0": shard(payloads)})
    (line,) = causes("sh", "-c", "head -c 3000000 data/train-0 | wc; false")
    assert "--check-with" in line


def test_a_failure_before_any_shard_is_told_both_things(data):
    write(data, {**shards(), "labels.txt": b"cat\n"})
    nothing, stray = causes("sh", "-c", "cat data/labels.txt; false")
    assert "opened nothing" in nothing and "labels.txt" in stray


def test_the_report_tells_of_damage_that_its_sample_meets(data):
    cli("index", write(data, shards()))
    rot(data / "train-0", 100)
    assert "can't be read as they were scanned" in " ".join(cli("report", "data").stdout.split())
