"""The fuzz targets on seeded random input. Whatever the fuzzer finds goes into SEEDS."""

import random

import pytest
from fuzz_targets import SEEDS, TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_random_input(name):
    rng = random.Random(name)
    for data in [*SEEDS, *(rng.randbytes(rng.randrange(200)) for _ in range(500))]:
        TARGETS[name](data)
