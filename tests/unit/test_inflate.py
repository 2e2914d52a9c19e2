"""Inflating a damaged stream, against zlib fed one byte at a time."""

import random
import zlib

import pytest
from kit import MIB, compress, examples, flip, shard

from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.window import Memory, read

RECORDS = shard(examples(1500, first=1500))
SECOND = compress(RECORDS, "gzip")


def naive_inflate(content):
    """A byte at a time, up to the first error."""
    inflater, output = zlib.decompressobj(31), b""
    try:
        for at in range(len(content)):
            output += inflater.decompress(content[at : at + 1])
    except zlib.error:
        pass
    return output


@pytest.mark.parametrize("seed", range(30))
def test_nothing_before_a_deflate_error_is_lost_and_the_next_member_is_found(seed):
    rng = random.Random(seed)
    first = compress(shard(b"record %d " % n * rng.randint(1, 9) for n in range(400)), "gzip")
    at = rng.randrange(12, len(first))
    ruined = rng.choice([flip(first, at), first[:at], first[:at] + bytes(99) + first[at + 99 :]])
    stream = Inflated(Memory(ruined + SECOND), "gzip", careful=True)
    output = read(stream, 0, 8 * MIB)
    assert output.startswith(naive_inflate(ruined)) and output.endswith(RECORDS)


def test_a_short_read_works_while_a_profiler_holds_its_buffer():
    class Sampled(Memory):
        def read_into(self, buffer, offset):
            self.held = buffer
            return super().read_into(buffer, offset)

    assert read(Sampled(b"abc"), 1, 100) == b"bc"
