"""Thousands of damaged shards: what is restored is the writer's, and nothing is made up."""

import random
from collections import Counter

import pytest
from damage import like_one_flip
from inprocess import read, view_of
from kit import (
    compress,
    examples,
    flip,
    inflate,
    overwrite,
    parse,
    rot,
    shard,
    start_of,
    texts,
    write,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pauses")]

ANYTHING_GOES = {"allow_loss": ["*"], "allow_empty": True, "max_stand_ins": 100}
ENCODINGS = ["none", "gzip", "zlib"]
TEXTS = texts(2000)


def some_records(rng):
    first = rng.randrange(len(TEXTS) - 200)
    if rng.random() < 0.5:
        return TEXTS[first : first + rng.randint(100, 200)]
    return examples(rng.randint(12, 40), rng.choice([300, (100, 1500)]), first)


def shards(count, seed, encodings=ENCODINGS, levels=(0, 1, 6, 9)):
    """By name: its records, its encoding and its bytes. The encoding is part of the set's name."""
    rng, found = random.Random(seed), {}
    for number in range(count):
        payloads, encoding = some_records(rng), rng.choice(encodings)
        content = compress(shard(payloads), encoding, rng.choice(levels))
        found[f"{encoding}/part-{number}.tfrecord"] = payloads, encoding, content
    return found, rng


def a_run(content, rng, longest):
    size = rng.choice([1, longest, rng.randint(1, longest)])
    at = rng.choice(
        [0, len(content) - size, *(rng.randint(0, len(content) - size) for _ in "123456")]
    )
    return overwrite(content, at, rng.choice([bytes(size), rng.randbytes(size), b"\xff" * size]))


def served(view, name, encoding):
    """None if its reader gets EIO."""
    try:
        content = read(view, name)
    except OSError:
        return None
    return parse(inflate(content, encoding)) if content else []


def assert_nothing_is_made_up(view, written):
    outcomes = Counter()
    for name, (payloads, encoding, _) in written.items():
        row = view.contents.catalog.rows[name]
        found = served(view, name, row.outward_encoding if row.records else encoding)
        outcomes["whole" if found == payloads else "harmed"] += 1
        stand_ins = view.stats.substituted_in(name)
        for number, payload in enumerate(found or ()):
            # A stand-in is a record of the shard with some padding after it.
            assert payload in payloads or (
                number in stand_ins and payload.startswith(tuple(payloads))
            ), name
    return outcomes


def test_framing_from_before_the_scan(data):
    written, rng = shards(600, 1)
    for name, (payloads, encoding, _) in written.items():
        content = shard(payloads)
        for number in rng.sample(range(0, len(payloads), 2), rng.randint(1, 4)):
            header, footer = start_of(payloads, number), start_of(payloads, number + 1) - 4
            content = rng.choice(
                [
                    flip(content, header + rng.randrange(12), rng.randrange(8)),
                    overwrite(content, header, rng.choice([bytes(12), rng.randbytes(12)])),
                    flip(content, footer + rng.randrange(4), rng.randrange(8)),
                ]
            )
        write(data, {name: compress(content, encoding)})
    with view_of(data) as view:
        for name, (payloads, encoding, _) in written.items():
            assert inflate(read(view, name), encoding) == shard(payloads), name
            assert 1 <= view.stats.restored_by_shard[name] <= 4


def test_one_flipped_bit_from_before_the_scan(data):
    written, rng = shards(500, 2, ["gzip", "zlib"])
    for name, (_, _, content) in written.items():
        write(data, {name: flip(content, rng.randrange(len(content)), rng.randrange(8))})
    with view_of(data, **ANYTHING_GOES) as view:
        assert assert_nothing_is_made_up(view, written)["whole"] >= 0.99 * len(written)


@pytest.mark.parametrize("found_by", ["a read", "a rescan"])
def test_one_run_since_the_scan(data, tmp_path, found_by):
    written, rng = shards(600, found_by)
    write(data, {name: content for name, (_, _, content) in written.items()})
    options = {"folder": tmp_path / "index", "exact": ["*"], "on_damage": "fail"}
    with view_of(data, **options) as view:
        for name, (_, _, content) in written.items():
            rot(data / name, 0, a_run(content, rng, (len(content) // 100 - 8) // 2))
        for name, (_, _, content) in written.items() if found_by == "a read" else ():
            assert read(view, name) == content, name
    with view_of(data, rescan=True, **options) as view:
        for name, (payloads, encoding, content) in written.items():
            # Rot in the time of a gzip header leaves a valid file, which a scan takes as it is.
            assert read(view, name)[10:] == content[10:], name
            assert served(view, name, encoding) == payloads
        assert len(view.stats.restored_by_shard) > 0.9 * len(written)


def too_much(content, rng):
    for _ in range(rng.randint(2, 4)):
        content = a_run(content, rng, rng.choice([1, 4, 30, len(content) // 10]))
    return content


def deceiving(written, rng):
    """Deflate's level 0 leaves the records in the stream as they are."""
    for name, (payloads, _, content) in written.items():
        start = content.index(payload := rng.choice(payloads[:12]))
        yield name, like_one_flip(content, range(start, start + len(payload)), rng)


@pytest.mark.parametrize("when", ["before the scan", "under a reader", "before a rescan"])
@pytest.mark.parametrize("damage", ["too much", "like one flip"])
def test_no_record_is_made_up(data, tmp_path, damage, when):
    if damage == "too much":
        written, rng = shards(250, when)
        damaged = {name: too_much(content, rng) for name, (_, _, content) in written.items()}
    else:
        written, rng = shards(340, when, ["none", *ENCODINGS], [0])
        damaged = dict(deceiving(written, rng))
    is_late = when != "before the scan"
    write(data, {name: each[2] for name, each in written.items()} if is_late else damaged)
    with view_of(data, tmp_path / "index", **ANYTHING_GOES) as view:
        for name, content in damaged.items() if is_late else ():
            rot(data / name, 0, content)
        if when != "before a rescan":
            outcomes = assert_nothing_is_made_up(view, written)
    if when == "before a rescan":
        with view_of(data, tmp_path / "index", rescan=True, **ANYTHING_GOES) as view:
            outcomes = assert_nothing_is_made_up(view, written)
    assert outcomes["harmed"] > len(written) / 4
