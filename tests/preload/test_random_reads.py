"""A read at a random place checks only the records that it touches, on every route."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from driver import PRELOAD, cli, status
from kit import examples, flip, frame, parse, rot, shard, start_of, without, write

import tfrecordfs

PAYLOADS = examples(4000, (2500, 3500))
FRAMES = [*map(frame, PAYLOADS)]
CONTENT = b"".join(FRAMES)
# Each line on stdin has the offsets and sizes to read. It prints their bytes, and then how many
# bytes the process has read for them. A failed read gives its errno and what is in its buffer.
READER = """
import json, os, sys
def spent():
    return int(open("/proc/self/io").read().split()[1])
def read(offset, size):
    file.seek(offset)
    buffer = bytearray(size)
    try:
        return buffer[: file.readinto(buffer)].hex()
    except OSError as error:
        return [error.errno, buffer.hex()]
file = open(sys.argv[1], "rb", buffering=0)
for line in sys.stdin:
    before = spent()
    print(json.dumps([[read(*each) for each in json.loads(line)], spent() - before]), flush=True)
"""


def bytes_read(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def place(number):
    return start_of(PAYLOADS, number), len(FRAMES[number])


@pytest.fixture
def reader():
    def start(path, env):
        command, pipes = [sys.executable, "-c", READER, path], dict(stdin=-1, stdout=-1)  # noqa: C408
        jobs.append(job := subprocess.Popen(command, env={**os.environ, **env}, text=True, **pipes))

        def read(*places):
            print(json.dumps(places), file=job.stdin, flush=True)
            found, read.spent = json.loads(job.stdout.readline())
            return [bytes.fromhex(each) if isinstance(each, str) else each for each in found]

        return read

    jobs = []
    yield start
    for job in jobs:
        job.communicate(timeout=30)


@pytest.mark.parametrize(("env", "most"), [(PRELOAD, 1.2), ({}, 8)], ids=["preloaded", "FUSE"])
def test_shuffled_records_cost_little_more_than_their_bytes(data, mount, reader, env, most):
    point = mount(write(data, {"train-0": CONTENT}))
    read, pid = reader(point / "train-0", env), status(point)["pid"]
    read(place(1))
    numbers, before = random.Random(0).sample(range(4000), 200), bytes_read(pid)
    assert read(*map(place, numbers)) == [FRAMES[n] for n in numbers]
    spent = bytes_read(pid) - before + (read.spent if env else 0)
    assert 0.9 < spent / sum(len(FRAMES[n]) for n in numbers) < most


def test_open_shard_reads_just_the_record(data):
    with tfrecordfs.open_shard(write(data, {"train-0": CONTENT}) / "train-0") as records:
        numbers, before = random.Random(0).sample(range(4000), 200), bytes_read(os.getpid())
        assert [records[n] for n in numbers] == [PAYLOADS[n] for n in numbers]
        assert bytes_read(os.getpid()) - before < 1.1 * sum(len(FRAMES[n]) for n in numbers)
        assert [*records] == PAYLOADS


@pytest.mark.parametrize("env", [PRELOAD, {}], ids=["preloaded", "FUSE"])
@pytest.mark.parametrize("size", [(0, 40), (30_000, 400_000)], ids=["tiny", "large"])
def test_any_range_is_right(data, mount, reader, env, size):
    rng = random.Random(1)
    payloads = [rng.randbytes(rng.randint(*size)) for _ in range(3_000_000 // (size[1] + 16))]
    content = shard(payloads)
    point = mount(write(data, {"train-0": b"junk" + content[:-3]}))
    content = shard(payloads[:-1])
    edges = [start_of(payloads, n) for n in rng.choices(range(min(len(payloads), 2000)), k=50)]
    starts = [at + rng.choice([0, 1, 11, 12, 13, rng.randrange(1 << 20)]) for at in edges]
    places = [(at, rng.choice([1, 8, 12, 13, 5000, 200_000])) for at in starts]
    assert reader(point / "train-0", env)(*places) == [content[at:][:n] for at, n in places]


@pytest.mark.usefixtures("no_parity")
@pytest.mark.parametrize("env", [PRELOAD, {}], ids=["preloaded", "FUSE"])
def test_another_valid_record_of_the_same_length_does_not_pass(data, mount, reader, env):
    """Even if the first bytes of their CRCs agree."""
    point = mount(write(data, {"train-0": CONTENT}), "--on-damage", "fail")
    others = (frame(flip(PAYLOADS[2000], at // 8, at % 8)) for at in range(400, 20_000))
    foreign = next(each for each in others if each[-4] == FRAMES[2000][-4])
    read = reader(point / "train-0", env)
    assert read(place(9)) == [FRAMES[9]]
    rot(data / "train-0", place(2000)[0], foreign)
    assert read(place(2000)) == [[5, "00" * len(foreign)]], "no wrong byte is left in the buffer"


@pytest.mark.usefixtures("no_parity")
def test_a_header_is_followed_by_the_rest_of_a_stand_in(data, mount, reader):
    """TensorFlow's queue reader reads the two apart."""
    read = reader(mount(write(data, {"train-0": CONTENT})) / "train-0", PRELOAD)
    at, size = place(2000)
    assert b"".join(read((at, 12), (at + 12, size - 12), place(9))) == FRAMES[2000] + FRAMES[9]
    rot(data / "train-0", at + 50)
    (found,) = parse(b"".join(read((at, 12), (at + 12, size - 12))))
    assert any(found.startswith(each) for each in without(PAYLOADS, 2000))


def test_an_index_with_short_tags_checks_whole_segments(data, tmp_path, mount, reader):
    (write(data, {"train-0": CONTENT}) / "train-0").chmod(0o600)
    (tmp_path / "published").mkdir(0o755)
    cli("publish", data, tmp_path / "published")
    point = mount(data, "--frozen", "--index", tmp_path / "published")
    read = reader(point / "train-0", PRELOAD)
    assert read(place(2000)) == [FRAMES[2000]] and read.spent > 500_000
