"""The one search for right bytes among damaged copies, with an extent's CRC as its proof."""

import random

import pytest
from crc32c import crc32c
from kit import flip, overwrite

from tfrecordfs.index.records.segments import Extent
from tfrecordfs.index.records.window import Memory
from tfrecordfs.index.restore.proofs import AsIndexed
from tfrecordfs.index.restore.restoring import restore

PAGE = 4096


def restored(original, copies):
    proof = AsIndexed(Extent(0, len(original), crc32c(original)))
    choices = restore(proof, [Memory(each) for each in copies])
    return choices and b"".join(copies[copy][start:stop] for copy, start, stop in choices)


def sparse(rng, size):
    """A page of zeros differs from such bytes in many short runs."""
    return b"".join(rng.randbytes(12) + bytes(20) for _ in range(size // 32))


@pytest.mark.parametrize("make", [random.Random.randbytes, sparse])
@pytest.mark.parametrize(("number", "places"), [(2, 8), (3, 6)])
@pytest.mark.parametrize("seed", range(8))
def test_copies_that_are_damaged_in_other_pages_give_the_original(seed, number, places, make):
    rng = random.Random(seed)
    copies = [original := make(rng, 64 * PAGE)] * number
    for turn, page in enumerate(rng.sample(range(0, 64, 2), places)):
        copy, at = copies[turn % number], page * PAGE
        harms = flip(copy, at + 5), overwrite(copy, at, bytes(PAGE))
        copies[turn % number] = rng.choice(harms)
    assert original not in copies and restored(original, copies) == original


def test_damage_that_stands_side_by_side_is_split_at_a_sector():
    original = random.Random(0).randbytes(4 * PAGE)
    copies = [overwrite(original, at, bytes(PAGE)) for at in (PAGE, 2 * PAGE)]
    assert restored(original, copies) == original


def test_a_byte_that_no_copy_has_gives_nothing():
    original = random.Random(0).randbytes(4 * PAGE)
    copies = [flip(flip(original, 99), at) for at in (PAGE, 2 * PAGE)]
    assert [restored(original, each) for each in ([], copies, [original[:-1]])] == [None] * 3
