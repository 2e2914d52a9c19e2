"""The preloaded reader as a guest: in a C program that does everything to its descriptors."""

import subprocess
from functools import cache

import fuzz_plan
import hosts
import pytest
from driver import status
from kit import MIB, examples, rot, shard, spoil, start_of, wait_for, without, write

PAYLOADS = [*examples(25, 100_000), *examples(1, MIB + 5000, first=50), *examples(300, first=100)]
CONCURRENT = ["forking", "threads", "signals"]
SERIAL = ["seeking", "manners", "reuse", "after_a_pipe", "sweeping", "full_table", "many_opens"]
SCENARIOS = {
    "TSan": CONCURRENT,
    "ASan and UBSan": [*CONCURRENT, *SERIAL, "many_files"],
    # ASan itself trips over the stack of any thread that was cancelled.
    "installed": [*CONCURRENT, *SERIAL, "many_files", "cancelling"],
}


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    return cache(lambda kind: hosts.build(kind, tmp_path_factory.mktemp("host")))


@pytest.mark.parametrize("kind", hosts.SANITIZERS)
@pytest.mark.usefixtures("no_parity")
def test_whatever_the_program_does(host, kind, data, tmp_path, mount):
    """One segment has rotted, and a replica heals it, so the daemon has a part in every case."""
    files = {"train-0": spoil(PAYLOADS, 3)}
    point = mount(write(data, files), "--replica", write(tmp_path / "replica", files))
    write(tmp_path, {"expected": shard(without(PAYLOADS, 3)), "other": b"x" * 200})
    rot(data / "train-0", start_of(PAYLOADS, 15) + 20)
    paths, before = [point / "train-0", tmp_path / "expected", tmp_path / "other"], 0
    for scenario in SCENARIOS[kind]:
        result = subprocess.run([*host(kind), scenario, *paths], capture_output=True, timeout=60)
        assert (result.returncode, result.stdout + result.stderr) == (0, b""), scenario
        state = status(point)
        assert state["bytes_in_process"] > before and not state["failed_reads"], scenario
        before = state["bytes_in_process"]
    assert state["healed_reads"]
    wait_for(lambda: not status(point)["open_files"])


def test_a_plan_may_say_anything(host, tmp_path):
    whole, early = fuzz_plan.fuzz(host("ASan and UBSan"), tmp_path, lambda done: done < 800)
    assert whole > 400 and early > 5
