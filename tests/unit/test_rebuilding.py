"""What `repair` would write, for many sorts of damage in every copy. It is planned in process."""

import random
from contextlib import closing

import pytest
from kit import (
    compress,
    examples,
    flip,
    is_subsequence,
    overwrite,
    parse,
    shard,
    spoil,
    start_of,
    texts,
    without,
    write,
)

from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.index.records.window import read
from tfrecordfs.index.repair.copies import Replica
from tfrecordfs.index.repair.planning import Planner
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.stores import MemoryStore

NAME = "train.tfrecord"
IN_PLACE = {
    "bit": lambda data, at, rng: flip(data, at, rng.randrange(8)),
    "zeros": lambda data, at, rng: overwrite(data, at, bytes(rng.randint(20, 600))),
    "garbage": lambda data, at, rng: overwrite(data, at, rng.randbytes(rng.randint(20, 600))),
}
MOVING = {
    "insertion": lambda data, at, rng: data[:at] + rng.randbytes(rng.randint(1, 99)) + data[at:],
    "deletion": lambda data, at, rng: data[:at] + data[at + rng.randint(1, 99) :],
}
AT_THE_END = {
    "cut": lambda data, at, rng: data[:at],
    "zeroed tail": lambda data, at, rng: data[:at].ljust(len(data), b"\0"),
    "junk after": lambda data, at, rng: data + rng.randbytes(50),
    "download again": lambda data, at, rng: data[:at] + data,
}
PAYLOADS = {
    "varied": examples(120),
    "one size": examples(120, 100, first=1000),
    "texts": texts(300),
    "mostly equal": [b"%d" % (n * n % 3) * 50 for n in range(200)],
}


def planned(folder, ours, *copies):
    """The plan for one shard, and the bytes that it would write."""
    folders = [write(folder / f"{n}", {NAME: data}) for n, data in enumerate((ours, *copies))]
    with closing(LiveDataset(Tree(str(folders[0])), MemoryStore(), IndexOptions(jobs=1))) as source:
        replicas = [Replica(str(each), "--from", 1) for each in folders[1:]]
        planner = Planner(source, source.update(), replicas)
        if not planner.targets.damaged:
            return None, ours
        with planner.plan(NAME) as plan:
            return plan, plan.result and bytes(read(plan.result.data, 0, plan.result.data.size))


@pytest.mark.parametrize("encoding", ["none", "gzip", "zlib"])
@pytest.mark.parametrize("harm", [*IN_PLACE, *MOVING, *AT_THE_END])
def test_one_whole_copy_gives_the_original_bytes(tmp_path, encoding, harm):
    rng = random.Random(harm + encoding)
    for payloads in PAYLOADS.values():
        original = compress(shard(payloads), encoding)
        for _ in range(3):
            at = rng.randrange(len(original) // 4, len(original) - 20)
            damaged = {**IN_PLACE, **MOVING, **AT_THE_END}[harm](original, at, rng)
            plan, result = planned(tmp_path, damaged, original)
            assert result == original or (plan is None and original.startswith(damaged)), (at, plan)


@pytest.mark.parametrize("encoding", ["none", "gzip", "zlib"])
@pytest.mark.parametrize("seed", range(12))
def test_copies_that_are_damaged_in_other_places_give_the_original_bytes(tmp_path, encoding, seed):
    rng = random.Random(seed)
    original = compress(shard(PAYLOADS[rng.choice(["varied", "one size"])]), encoding)
    harms = [*IN_PLACE.values(), *(MOVING.values() if encoding == "none" else ())]
    places = rng.sample(range(100, len(original) - 1000, 1500), 6)
    copies = [original] * rng.choice([2, 3])
    for number, at in sorted(enumerate(places), key=lambda each: -each[1]):
        copies[number % len(copies)] = rng.choice(harms)(copies[number % len(copies)], at, rng)
    assert original not in copies
    plan, result = planned(tmp_path, *copies)
    assert result == original and plan.result.is_whole, plan


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("size", [300, 3 << 20])
def test_one_record_that_is_damaged_in_other_bytes_of_each_copy(tmp_path, encoding, size):
    for payloads in (examples(1, size), examples(3, size)):
        original = compress(shard(payloads), encoding, 1)
        middle = len(original) // 2
        ours = overwrite(flip(original, middle - 90), middle + 40, bytes(30))
        assert planned(tmp_path, ours, flip(original, middle))[1] == original


@pytest.mark.parametrize("seed", range(60))
def test_whatever_the_damage_no_record_is_lost_or_made_up(tmp_path, seed):
    rng = random.Random(seed)
    payloads = PAYLOADS[rng.choice(["varied", "one size"])][:30]
    copies = [original := shard(payloads)] * 3
    for number in [0, 1, 2] * 3:
        harm = rng.choice([*IN_PLACE.values(), *IN_PLACE.values(), *MOVING.values()])
        copies[number] = harm(copies[number], rng.randrange(len(copies[number])), rng)
    plan, result = planned(tmp_path, *copies)
    if result and plan.result.is_whole:
        assert result == original
    elif result:
        before, after = (
            [p for p in payloads if shard([p]) in data] for data in (copies[0], result)
        )
        assert is_subsequence(before, after) and len(after) > len(before)
        assert sorted(after, key=result.index) == after
        with pytest.raises(Exception, match=r"bad record|unpack"):  # the loss still shows
            parse(result)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("kind", PAYLOADS)
def test_a_download_that_began_again_early_or_after_damage(tmp_path, kind, encoding):
    original = compress(shard(PAYLOADS[kind]), encoding)
    attempts = [original[:size] for size in (1, 5, 11, 12, 13, 40)]
    if kind != "mostly equal":
        attempts += [original[:30] + original[:20], flip(original[:2500], 1200)]
    for attempt in attempts:
        assert planned(tmp_path, attempt + original, original)[1] == original, len(attempt)


@pytest.mark.parametrize("back", [0, 3, 30])
def test_a_download_that_went_on_from_the_start_of_a_record_or_just_before(tmp_path, back):
    original, at = shard(PAYLOADS["varied"]), start_of(PAYLOADS["varied"], 9)
    ours = flip(original[: at + 25] + original[at - back :], 9000)
    assert planned(tmp_path, ours, original)[1] == original


def test_what_is_left_of_a_lost_record_may_look_like_the_start_of_the_next(tmp_path):
    payloads = PAYLOADS["one size"]
    original = shard(payloads)
    ours = original[: start_of(payloads, 9) + 13] + original[start_of(payloads, 10) :]
    assert planned(tmp_path, ours, original)[1] == original


def test_a_block_of_another_shard_is_taken_out(tmp_path):
    original, other = shard(PAYLOADS["varied"]), shard(examples(120, first=7000))
    plan, result = planned(tmp_path, ours := overwrite(original, 4096, other[4096:8192]), original)
    assert result == original
    assert plan.gain == sum(shard([each]) not in ours for each in PAYLOADS["varied"])


def other_versions(payloads):
    changed = examples(1, 100, first=5000)[0]
    yield "one record changed", [*payloads[:70], changed, *payloads[71:]]
    yield "shuffled", random.Random(0).sample(payloads, len(payloads))
    yield "longer", [*payloads, changed]
    yield "one more at the start", [changed, *payloads]
    yield "one fewer", payloads[:70] + payloads[71:]
    yield "only the damaged record changed", [*payloads[:90], changed, *payloads[91:]]
    yield "cleaned of the damaged record", payloads[:90] + payloads[91:]
    yield "unrelated", examples(120, 100, first=2000)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("how", dict(other_versions(PAYLOADS["one size"])))
def test_another_version_is_passed_over_and_does_not_spoil_a_true_copy(tmp_path, encoding, how):
    payloads = PAYLOADS["one size"]
    original = shard(payloads)
    ours = compress(flip(original, len(original) // 120 * 90 + 50), encoding)
    other = compress(shard(dict(other_versions(payloads))[how]), encoding)
    plan, result = planned(tmp_path, ours, other)
    assert result is None and "another version" in str(plan.passed_over)
    original = compress(original, encoding)
    assert planned(tmp_path, ours, other, original)[1] == original


def test_another_version_of_a_compressed_shard_of_which_only_the_start_survives(tmp_path):
    original = compress(shard(texts(3000)), "gzip")
    other = compress(shard(texts(3000)[:2000] + texts(1500)), "gzip")
    plan, result = planned(tmp_path, overwrite(original, 3000, bytes(4096)), other)
    assert plan.records and result is None


def test_a_copy_that_was_cleaned_of_a_zeroed_page_is_passed_over(tmp_path):
    payloads = PAYLOADS["varied"]
    for at in (0, 4096):
        ours = overwrite(shard(payloads), at, bytes(4096))
        cleaned = shard([each for each in payloads if shard([each]) in ours])
        assert planned(tmp_path, ours, cleaned)[1] is None


def test_a_short_copy_does_not_hide_the_rest_of_a_zeroed_tail(tmp_path):
    payloads = PAYLOADS["one size"]
    original = shard(payloads)
    for at in (start_of(payloads, 50), start_of(payloads, 50) + 30):
        ours = original[:at].ljust(len(original), b"\0")
        assert planned(tmp_path, ours, shard(payloads[:50]))[1] is None
        plan, result = planned(tmp_path, ours, shard(payloads[:55]))
        assert result == shard(payloads[:55]).ljust(len(original), b"\0")
        assert not plan.result.is_whole
    assert (
        planned(tmp_path, original[: start_of(payloads, 50) + 5], shard(payloads[:50]))[1] is None
    )
    assert planned(tmp_path, bytes(len(original)), shard(payloads[:50]))[1] is None


def test_a_cleaned_copy_of_a_compressed_shard_or_of_part_of_a_gap_is_not_taken(tmp_path):
    original = compress(shard(payloads := PAYLOADS["texts"]), "gzip")
    ours = original[:3000].ljust(len(original), b"\0")
    survivors = planned(tmp_path, ours, original)[0].records
    assert planned(tmp_path, ours, compress(shard(payloads[:survivors]), "gzip"))[1] is None
    assert (
        planned(tmp_path, spoil(payloads, 50, 51, 52), spoil(without(payloads, 51), 51))[1] is None
    )


def test_the_crcs_of_damaged_records_tell_the_true_copy(tmp_path):
    payloads = PAYLOADS["one size"]
    original, other = (
        shard(payloads),
        shard([*payloads[:50], *examples(3, 100, 5000), *payloads[53:]]),
    )
    assert planned(tmp_path, spoil(payloads, 50, 51, 52), other)[1] is None
    stored = compress(spoil(payloads, 50, 70), "gzip", 0)[:-8] + compress(original, "gzip", 0)[-8:]
    other = shard([*payloads[:50], *examples(1, 100, 5000), *payloads[51:]])
    assert planned(tmp_path, stored, compress(other, "gzip", 0))[1] is None
    bad_footer = overwrite(original, start_of(payloads, 51) - 4, b"oops")
    assert planned(tmp_path, bad_footer, original)[1] == original
    assert planned(tmp_path, spoil(payloads, 9), bad_footer, original)[1] == original


def test_copies_that_have_gained_as_many_bytes_in_other_places(tmp_path):
    original = shard(PAYLOADS["varied"])
    copies = [original[:at] + b"junk" + original[at:] for at in (1000, 15_000)]
    assert planned(tmp_path, *copies)[1] == original
