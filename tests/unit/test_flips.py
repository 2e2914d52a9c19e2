"""The search for one flipped bit: how often it succeeds, and what hostile input can cost it."""

import random
import tracemalloc
import zlib

import pytest
from kit import (
    MIB,
    SAMPLES,
    compress,
    example,
    examples,
    flip,
    header,
    inflate,
    needs_samples,
    overwrite,
    shard,
    texts,
)

from tfrecordfs.index.records.window import Memory
from tfrecordfs.index.restore import flips
from tfrecordfs.index.restore.proofs import ValidRecords


def is_recovered(content, at, bit):
    damaged = flip(content, at, bit)
    patch = flips.find_flip(Memory(damaged), "gzip")
    try:  # a flip in the time or the name in the header does no harm
        found = inflate(overwrite(damaged, *patch) if patch else damaged, "gzip")
    except (zlib.error, AssertionError):
        assert not patch
        return False
    assert found == inflate(content, "gzip")
    return True


@needs_samples
@pytest.mark.slow
def test_nearly_every_flip_in_the_samples_is_found():
    rng, paths = random.Random(0), sorted(SAMPLES.rglob("*.gz"))
    assert paths
    for content in (path.read_bytes() for path in paths):
        places = [(rng.randrange(len(content)), rng.randrange(8)) for _ in range(100)]
        assert sum(is_recovered(content, *place) for place in places) >= 95


@pytest.mark.parametrize("level", [0, 6])
def test_the_crc_points_to_a_flip_in_a_large_image(level, monkeypatch):
    monkeypatch.setattr(flips, "MOST_WORK", flips.MOST_WORK // 10)
    rng, weights = random.Random(0), [4] + [2] * 60 + [1] * 195
    images = [example(image=bytes(rng.choices(range(256), weights, k=100_000))) for _ in "abc"]
    content = compress(shard(images), "gzip", level)
    assert sum(is_recovered(content, rng.randrange(len(content)), 3) for _ in range(10)) >= 8


def test_a_flip_in_a_later_member():
    first, second = (compress(shard(texts(count)), "gzip") for count in (40, 60))
    for at in (0, 3, 200):
        patch = flips.find_flip(Memory(first + flip(second, at, 2)), "gzip")
        assert overwrite(first + flip(second, at, 2), *patch) == first + second


@pytest.fixture
def work(monkeypatch):
    """The work of every proof that is made."""
    real, done = ValidRecords.take, []

    def take(proof, data):
        before = proof.work
        result = real(proof, data)
        done.append(proof.work - before)
        return result

    monkeypatch.setattr(ValidRecords, "take", take)
    return done


NOISE = random.Random(0).randbytes(2 * MIB)
HOSTILE = {
    "a bomb in one record": lambda: (
        compress(header(1 << 31) + bytes(50 * MIB), "gzip")[:-30] + NOISE
    ),
    "a large bad record": lambda: compress(header(len(NOISE)) + NOISE + b"oops", "gzip", 0),
    "empty members": lambda: compress(header(99), "gzip") + compress(b"", "gzip") * 20_000 + b"xx",
    "empty blocks": lambda: compress(b"", "gzip")[:10] + b"\0\0\0\xff\xff" * 400_000 + b"\7",
    "an endless name": lambda: b"\x1f\x8b\x08\x08" + b"x" * MIB,
    "equal records": lambda: flip(flip(compress(shard([b"x"] * 99_999), "gzip"), 99), 3000),
    "a zeroed page": lambda: overwrite(
        compress(shard(examples(9, 99_999)), "gzip"), 4096, bytes(4096)
    ),
}


@pytest.mark.parametrize("kind", HOSTILE)
@pytest.mark.slow
def test_work_and_memory_are_bounded(kind, work, monkeypatch):
    monkeypatch.setattr(flips, "MOST_WORK", most := flips.MOST_WORK // 20)
    source = Memory(HOSTILE[kind]())
    tracemalloc.start()
    try:
        assert flips.find_flip(source, "gzip") is None
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()
    total = sum(work)
    work.clear()
    proof = ValidRecords("gzip")
    all(proof.take(source._data[at : at + 65536].tobytes()) for at in range(0, source.size, 65536))
    assert total <= most + 3 * proof.work


def test_a_stream_that_is_only_cut_is_not_searched_far(work):
    content = compress(shard(examples(5, 20_000)), "gzip")[:-5000]
    assert flips.find_flip(Memory(content), "gzip") is None and sum(work) < flips.MOST_WORK / 20
