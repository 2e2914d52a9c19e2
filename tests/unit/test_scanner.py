"""The scanner alone, on bytes in memory."""

import os
import random
import subprocess
import sys

import pytest
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import MIB, examples, flip, frame, header, masked, shard, spoil, start_of, without

from tfrecordfs.index.records import _native, framing, loops_py
from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import SEGMENT, Segment, Skip
from tfrecordfs.index.records.window import Memory, RangeCrc, Window

PAYLOADS = examples(10)
CLEAN = shard(PAYLOADS)
AT = [start_of(PAYLOADS, number) for number in range(11)]


class Stream(Memory):
    """Bytes of unknown length, which counts how many are read."""

    def __init__(self, data, sized=False):
        super().__init__(data)
        self.size = len(data) if sized else None
        self.bytes_read = 0

    def read_into(self, buffer, offset):
        done = super().read_into(buffer, offset)
        self.bytes_read += done
        return done


def scan(data):
    """What is served, and the skips. Every byte must be in exactly one, however it is fed."""
    items = list(Scanner(Memory(data)).scan())
    assert items == list(Scanner(Stream(data)).scan())
    ends = [0, *(item[0] + item[1] for item in items)]
    assert [item.offset for item in items] == ends[:-1] and ends[-1] == len(data)
    segments = [item for item in items if isinstance(item, Segment)]
    pieces = [data[each.offset : each.offset + each.size] for each in segments]
    assert [crc32c(piece) for piece in pieces] == [each.crc for each in segments]
    assert all(0 < len(piece) <= SEGMENT for piece in pieces)
    skips = [(item.offset, item.length, item.reason) for item in items if isinstance(item, Skip)]
    return b"".join(pieces), skips


def test_known_vectors():
    assert framing.masked(framing.crc32c(b"123456789")) == bytes.fromhex("e5b08ac7")
    assert framing.frame(b"") == bytes.fromhex("000000000000000029039807d8ea82a2")


@pytest.mark.parametrize(
    ("data", "lost", "skip"),
    [
        (flip(CLEAN, 0), [0], (0, AT[1], "bad_header")),
        (flip(CLEAN, AT[3] + 9), [3], (AT[3], AT[4] - AT[3], "bad_header")),
        (flip(CLEAN, 20), [0], (0, AT[1], "bad_payload")),
        (flip(CLEAN, -1), [9], (AT[9], AT[10] - AT[9], "bad_payload")),
        (CLEAN[30:], [0], (0, AT[1] - 30, "bad_header")),
        (CLEAN[:-1], [9], (AT[9], AT[10] - AT[9] - 1, "truncated")),
        (CLEAN[: AT[9] + 5], [9], (AT[9], 5, "truncated")),
        (CLEAN + bytes(5000), [], (AT[10], 5000, "zeroed_header")),
        (CLEAN[: AT[4]] + b"junk" + CLEAN[AT[4] :], [], (AT[4], 4, "bad_header")),
        (CLEAN[: AT[4] + 20] + CLEAN[AT[5] :], [4], (AT[4], 20, "bad_payload")),
        (CLEAN[: AT[2]] + header(1 << 40) + CLEAN[AT[2] :], [], (AT[2], 12, "truncated")),
        (header(2**64 - 1) + CLEAN, [], (0, 12, "truncated")),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_each_fault_has_its_range_and_reason(data, lost, skip):
    assert scan(data) == (shard(without(PAYLOADS, *lost)), [skip])


def test_every_single_bit_costs_exactly_its_record():
    payloads = [bytes([number]) * 16 for number in range(4)] + [b"", b"", b"last"]
    clean = shard(payloads)
    for at in range(len(clean)):
        hit = max(n for n in range(len(payloads)) if start_of(payloads, n) <= at)
        for bit in range(8):
            assert scan(flip(clean, at, bit))[0] == shard(without(payloads, hit))


def test_a_cut_at_every_position_followed_by_more_records():
    more = shard([b"", b"a", b"bb", b"", b"dddd" * 5] * 3)  # a cut often lines up with these
    for cut in range(AT[2]):
        whole = AT[1] if cut >= AT[1] else 0
        assert scan(CLEAN[:cut])[0] == CLEAN[:whole]
        assert scan(CLEAN[:cut] + more)[0] == CLEAN[:whole] + more


NESTING = [b"before", b"<" + shard([b"a", b"b"]) + b"--" + shard([b"c"]), b"after"]


@pytest.mark.parametrize("last", [False, True])
def test_nested_records_are_never_served_after_one_flip(last):
    payloads = NESTING[:2] if last else NESTING
    assert scan(shard(payloads))[0] == shard(payloads)
    for at in range(start_of(payloads, 1), start_of(payloads, 2)):
        assert scan(flip(shard(payloads), at))[0] == shard(without(payloads, 1)), at


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("ruin", [bytes(12), b"\xff" * 12])
def test_the_footer_shows_the_end_when_the_header_is_destroyed(ruin, last):
    payloads = NESTING[:2] if last else NESTING
    data, at = shard(payloads), start_of(payloads, 1)
    assert scan(data[:at] + ruin + data[at + 12 :])[0] == shard(without(payloads, 1))


@pytest.mark.parametrize("at", [1, 9])
def test_half_a_header_shows_the_end_of_a_huge_nesting_record(at):
    outer = frame(shard([b"x" * 100_000] * 200))
    items = list(Scanner(Memory(flip(outer, at) + CLEAN)).scan())
    assert [item[:2] for item in items] == [(0, len(outer)), (len(outer), len(CLEAN))]


def test_a_nesting_record_is_skipped_whole_when_found_after_other_damage():
    assert scan(b"junk" * 9 + spoil(NESTING[1:], 0))[0] == frame(b"after")


@pytest.mark.parametrize("extra", [-17, -16, -15, -14, -13, -12, 0, MIB + 5])
def test_records_around_and_past_the_segment_size(extra):
    payloads = [b"first", random.Random(1).randbytes(SEGMENT + extra), b"last"]
    assert scan(shard(payloads)) == (shard(payloads), [])
    assert scan(flip(shard(payloads), SEGMENT - 100))[0] == shard(without(payloads, 1))
    assert scan(shard(payloads)[:-22])[0] == frame(b"first")


@pytest.mark.parametrize(
    "junk",
    [
        bytes,
        lambda size: random.Random(0).randbytes(size),
        lambda size: (header(size // 2 + 1) + bytes(8180)) * (size // 8192),
        lambda size: (header(size // 2 + 1) + frame(bytes(65500))) * (size // 65536),
        lambda size: (b"?" * 12 + frame(bytes(16000))) * (size // 16384),
    ],
    ids=["zeros", "random", "false claims", "claims among records", "bad headers"],
)
def test_the_work_of_searching_is_linear(junk):
    def work(size):
        source = Stream(junk(size) + CLEAN, sized=True)
        *_, last = Scanner(source).scan()
        assert last.offset + last.size == source.size
        return source.bytes_read

    assert work(32 * MIB) < 6 * work(8 * MIB)  # quadratic would be 16 times


def test_crcs_of_ranges():
    rng = random.Random(2)
    data = rng.randbytes(3 * MIB)
    crc = RangeCrc(Window(Memory(data)))
    for _ in range(200):
        start, stop = sorted(rng.randrange(len(data) + 1) for _ in range(2))
        assert crc(start, stop) == crc32c(data[start:stop])


@given(st.integers(0, 2**32 - 1))
def test_a_length_is_recovered_from_its_crc(length):
    assert framing.surviving_lengths(b"garbage!" + header(length)[8:])[1] == length


fragments = st.one_of(
    st.binary(max_size=2000).map(frame),
    st.builds(flip, st.binary(min_size=8, max_size=40).map(frame), st.integers(0, 23)),
    st.binary(max_size=40).map(lambda payload: bytes(12) + frame(payload)[12:]),
    st.binary(max_size=100),
    st.integers(0, 200).map(bytes),
    st.integers(0, 2**33).map(header),
    st.just(bytes.fromhex("0000000000000000") + masked(bytes(8))[:3]),
)


@settings(max_examples=400)
@given(st.lists(fragments).map(b"".join), st.integers(0, 3000))
@pytest.mark.slow
def test_c_and_python_loops_agree(data, limit):
    assert _native.crc32c(data, limit) == crc32c(data, limit)
    for view in (data, memoryview(data)[limit % 70 :]):
        assert _native.walk_records(view, limit) == loops_py.walk_records(view, limit)
        assert _native.find_header(view) == loops_py.find_header(view)


@pytest.mark.parametrize("mode", ["force", "narrow", "the best"])
def test_each_engine_gives_the_right_crc(mode):
    program = """
import os, random, crc32c
from tfrecordfs.index.records import _native
assert (_native.CRC_ENGINE == "software") == (os.environ["CRC32C_SW_MODE"] == "force")
for size in range(0, 5000, 7):
    data = random.Random(size).randbytes(size)
    assert _native.crc32c(data, size) == crc32c.crc32c(data, size)
"""
    env = {**os.environ, "CRC32C_SW_MODE": mode}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=60)
