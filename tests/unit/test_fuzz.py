"""The fuzz targets on seeded random input. Whatever the fuzzer finds goes into SEEDS."""

import random

import pytest
from fuzz_targets import SEEDS, TARGETS


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow
def test_random_input(name):
    rng = random.Random(name)
    for data in [*SEEDS, *(rng.randbytes(rng.randrange(200)) for _ in range(500))]:
        TARGETS[name](data)


def test_the_decoder_on_input_that_is_nearly_valid():
    """Random bytes never get past the first check, so these are the seeds with a byte changed."""
    rng, decoded = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(rng.choice(SEEDS[2:]))
        data[rng.randrange(len(data))] = rng.choice(b'0123456789abc",:[]{}\0\1\xff')
        decoded += TARGETS["decoder"](bytes(data))
    assert 100 < decoded < 2000
