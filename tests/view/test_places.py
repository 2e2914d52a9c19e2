"""Sets in step and TFDS under seeded random damage: no record may leave its place or its shard."""

import json
import os
import random
from collections import Counter
from contextlib import closing, suppress
from itertools import accumulate
from operator import eq

import pytest
from driver import cli
from inprocess import indexed, published, read, read_all, view_of
from kit import (
    MIB,
    compress,
    example,
    examples,
    flip,
    labels,
    masked,
    offset_lines,
    overwrite,
    parse,
    raises_eio,
    replace,
    rot,
    shard,
    spoil,
    start_of,
    tfds_info,
    without,
    write,
)

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.content.checks import Checks

pytestmark = pytest.mark.usefixtures("no_parity", "pauses")

SEEDS = int(os.environ.get("PLACES_SEEDS", "15"))
IMAGES, LABELS = examples(100, (100, 300)), labels(100)
PAIR = {"x": shard(IMAGES), "y": shard(LABELS)}


def harmed(content, rng):
    """One fault or two. None begins between two records, where it might leave no trace."""
    for _ in range(rng.choice([1, 1, 1, 2])):
        at, size = rng.randrange(len(content) or 1), rng.choice([1, 13, 101, 509])
        at += content[at + 8 : at + 12] == masked(content[at : at + 8])
        content = content.ljust(at + 1)
        content = rng.choice(
            [
                flip(content, at, rng.randrange(8)),
                flip(content, at, rng.randrange(8)),
                overwrite(content, at, bytes(size)),
                overwrite(content, at, rng.randbytes(size)),
                content[:at] + content[at + size :],
                content[:at] + rng.randbytes(size) + content[at:],
                content[: -size or None],
                content[:at],
                content[:at] + content,
            ]
        )
    return content


def histories(data, tmp_path, files, shards, rng):
    """Yields a function that reads a shard: after damage, after more, and from the next mount."""

    def harm():
        path = data / rng.choice(shards)
        content = path.read_bytes()
        if rng.random() < 0.5:
            rot(path, rng.randrange(len(content) or 1), rng.choice([b"?", bytes(99)]))
        else:
            replace(path, harmed(content, rng))

    write(data, files)
    if rng.random() < 0.5:
        indexed(data, tmp_path / "index")
    for _ in range(rng.randint(1, 2)):
        harm()
    for is_later in (False, True):
        with suppress(LossError), view_of(data, tmp_path / "index", encoding="none") as view:
            yield view
            if not is_later:
                harm()
                yield view
                view.reload()
                harm()
                yield view


def served(view, path):
    """None if its reader gets an error."""
    with suppress(OSError):
        return parse(read(view, path))
    return None


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_no_pair_is_wrong(tmp_path, encoding):
    seen = Counter()
    for seed in range(SEEDS):
        rng, sizes = random.Random(seed), [40, 75, 60][: 1 + seed % 3]
        written = {}
        for number, size in enumerate(sizes):
            written[f"x-{number}.tfrecord"] = examples(size, (50, 200), 1000 * number + 1000)
            written[f"y-{number}.tfrecord"] = labels(size, 1000 * number + 1000)
        files = {k: compress(shard(v), encoding, rng.choice([0, 6])) for k, v in written.items()}
        (folder := tmp_path / str(seed)).mkdir()
        for view in histories(folder / "data", folder, files, [*files], rng):
            for number in range(len(sizes)):
                names = rng.sample([f"x-{number}.tfrecord", f"y-{number}.tfrecord"], 2)
                found = {name: served(view, name) for name in names}
                if None in found.values():
                    seen["refused"] += 1
                    continue
                if not all(each.records for each in view.contents.roles.sets):
                    continue  # there are no pairs
                one, other = ([*map(written[k].index, v)] for k, v in found.items())
                assert all(map(eq, one, other)) and one == sorted(set(one)), seed
                assert one == other or len(sizes) == 1, seed
                seen["dropped"] += 0 < len(one) < sizes[number]
    assert seen["dropped"] > SEEDS and seen["refused"], seen


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[130, 70, 100], [700, 501, 333]], ids=["tenths", "percents"])
def test_no_example_changes_its_slice_or_its_shard(tmp_path, sizes):
    total, starts, seen = sum(sizes), list(accumulate(sizes, initial=0)), Counter()
    edges = [round(n * total / 100) for n in range(0, 101, 1 if total >= 1000 else 10)]
    names = [f"toy-train.tfrecord-{n:05}-of-00003" for n in range(3)]
    every = examples(total, (50, 150), 1000)
    files = {name: shard(every[starts[n] : starts[n + 1]]) for n, name in enumerate(names)}
    files["dataset_info.json"] = tfds_info(train=sizes)
    numbers = {payload[3:17]: number for number, payload in enumerate(every)}
    for seed in range(SEEDS):
        (folder := tmp_path / str(seed)).mkdir()
        for view in histories(folder / "data", folder, files, names, random.Random(seed)):
            assert read(view, "dataset_info.json") == files["dataset_info.json"]
            for name, start, size in zip(names, starts, sizes, strict=False):
                found = served(view, name)
                assert found is None or len(found) == size, seed
                told = view.stats.substituted_in(name)
                for place, payload in enumerate(found or (), start):
                    assert (payload == every[place]) == (place - start not in told), seed
                    donor = numbers.get(payload[3:17]) or next(
                        n for n, each in enumerate(every) if payload.startswith(each)
                    )
                    low, high = sorted([place, donor])
                    assert start <= donor < start + size, seed
                    assert not any(low < edge <= high for edge in edges), seed
                seen["stand-in"] += bool(found and told)
    assert seen["stand-in"] > SEEDS, seen


def test_a_twin_sizes_a_gap_and_what_lies_between_two_is_dropped(data):
    def holed(*numbers):
        content = PAIR["x"]
        for number in numbers:
            start, stop = (start_of(IMAGES, n) for n in (number, number + 3))
            content = overwrite(content, start, bytes(stop - start))
        return {**PAIR, "x": content}

    for files, lost in ((holed(10), range(10, 13)), (holed(10, 50), range(10, 53))):
        with view_of(write(data, files)) as view:
            assert parse(read(view, "x")) == without(IMAGES, *lost)
            assert parse(read(view, "y")) == without(LABELS, *lost)
        found = indexed(data).report
        assert (found.totals.lost_records, found.totals.lost_records_exact) == (2 * len(lost), True)
        assert found.totals.records == 200 - 2 * len(lost) and found.damaged_paths() == ["x"]


def test_a_shard_that_is_missing_empties_its_twin(data):
    files = {f"{name}-{n:05}-of-00002": each for name, each in PAIR.items() for n in range(2)}
    del files["x-00000-of-00002"]
    with view_of(write(data, files)) as view:
        assert [read(view, f"y-{n:05}-of-00002") for n in range(2)] == [b"", PAIR["y"]]


def test_content_checks_offset_indexes_and_large_records_follow(data):
    images = [example(id=n, data=bytes(2 * MIB if n == 7 else 200 + n)) for n in range(100)]
    odd = [example(id=n) if n in (7, 30) else each for n, each in enumerate(LABELS)]
    write(data, {"x": shard(images), "x.idx": offset_lines(images), "y": shard(odd)})
    with view_of(data, checks=Checks(schema=True)) as view:
        assert parse(read(view, "x")) == (kept := without(images, 7, 30))
        assert read(view, "x.idx") == offset_lines(kept)


def test_an_open_drops_from_both_twins_until_one_has_been_opened(data):
    with view_of(write(data, PAIR)) as view:
        rot(data / "y", start_of(LABELS, 5) + 20)
        assert parse(read(view, "x")) == without(IMAGES, 5)
        assert parse(read(view, "y")) == without(LABELS, 5)
        assert view.stats.dropped_by_shard == {"x": 1, "y": 1}
        rot(data / "x", start_of(IMAGES, 9) + 20)
        with raises_eio():
            read(view, "x")
        assert view.stats.exact_failures == {"x"} and not view.stats.substituted_records
        with closing(view.open("y")), pytest.raises(LossError, match="being read in step"):
            view.reload()
        view.reload()
        assert parse(read(view, "y")) == without(LABELS, 5, 9)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("new", [IMAGES, without(IMAGES, 5)], ids=["repaired", "cleaned"])
def test_a_new_version_of_one_twin_does_not_part_it_from_the_other(data, tmp_path, frozen, new):
    index = published(write(data, {**PAIR, "x": spoil(IMAGES, 5)}), tmp_path / "published")
    with view_of(data, index if frozen else None, frozen=frozen) as view:
        assert parse(read(view, "y")) == without(LABELS, 5)
        replace(data / "x", shard(new))
        assert parse(read(view, "x")) == without(IMAGES, 5)
        assert parse(read(view, "y")) == without(LABELS, 5)


def test_a_twin_that_has_rotted_unseen_is_scanned_again(data, tmp_path):
    indexed(write(data, PAIR), tmp_path / "index")
    rot(data / "y", start_of(LABELS, 70) + 14)
    replace(data / "x", spoil(IMAGES, 5))
    with view_of(data, tmp_path / "index") as view:
        assert parse(read(view, "x")) == without(IMAGES, 5, 70)


TOY = "toy-train.tfrecord-00000-of-00001"


@pytest.mark.parametrize("lost", [0, 499, 500, 1199])
def test_a_stand_in_is_the_same_from_a_scan_a_read_and_a_published_index(data, tmp_path, lost):
    payloads = examples(12_000, 30, 1 << 14)
    write(data, {TOY: shard(payloads), "dataset_info.json": tfds_info(train=[12_000])})
    with view_of(data) as view:
        rot(data / TOY, start_of(payloads, lost) + 20)
        found = parse(read(view, TOY))
    assert payloads.index(found[lost]) // 100 == lost // 100, "it has crossed a round number"
    for options in ({}, {"folder": published(data, tmp_path / "published"), "frozen": True}):
        with view_of(data, **options) as view:
            assert parse(read(view, TOY)) == found
            assert (view.stats.substituted_records, view.stats.dropped_records) == (1, 0)


@pytest.mark.parametrize("size", [40, MIB + 5], ids=["small", "large"])
def test_a_tfds_record_for_which_no_donor_fits_takes_another_size(data, size):
    payloads = [example(id=n, data=bytes(size + 9 * (n != 3))) for n in range(20)]
    write(data, {TOY: spoil(payloads, 3), "dataset_info.json": tfds_info(train=[20])})
    with view_of(data) as view:
        assert parse(read(view, TOY)) == [*payloads[:3], payloads[2], *payloads[4:]]


def test_tfds_in_another_format_too_keeps_its_metadata(data):
    info = json.loads(tfds_info(train=[100]))
    info |= {"fileFormat": "array_record", "alternativeFileFormats": ["tfrecord"]}
    write(data, {TOY: spoil(IMAGES, 3), "dataset_info.json": json.dumps(info).encode()})
    with view_of(data) as view:
        assert json.loads(read(view, "dataset_info.json")) == info
        assert len(parse(read(view, TOY))) == 100
    with pytest.raises(LossError, match="may have no stand-ins"), view_of(data, on_damage="fail"):
        pass


@pytest.mark.parametrize("options", [{}, {"allow_loss": ["*"]}], ids=["exact", "allowed"])
def test_a_set_for_evaluation_never_gets_a_stand_in(data, options):
    payloads = examples(30, 100_000)
    with view_of(write(data, {"train": PAIR["y"], "val": shard(payloads)}), **options) as view:
        with closing(view.open("val")) as file, raises_eio():
            rot(data / "val", 2 * MIB + 5000)
            read_all(file)
        assert served(view, "val") == (without(payloads, 21) if options else None)
        assert not view.stats.substituted_records


@pytest.mark.parametrize("stored", ["none", "gzip"])
def test_the_next_mounts_keep_the_offsets_of_a_shard_that_has_rotted(data, tmp_path, stored):
    write(data, {"a": compress(PAIR["x"], stored, level=0)})
    with view_of(data, tmp_path / "index") as view:
        layout = view.contents.layout
        read(view, "a")
    for count, number in enumerate((10, 60), 1):
        rot(data / "a", start_of(IMAGES, number) + 60)
        for _ in range(2):
            with view_of(data, tmp_path / "index", encoding="none") as view:
                assert [*map(len, parse(read(view, "a")))] == [*map(len, IMAGES)]
        totals = indexed(data, tmp_path / "index").report.totals
        assert (totals.records, totals.lost_records, totals.stand_ins) == (
            100 - count,
            count,
            count,
        )
    with view_of(data, tmp_path / "index") as view:
        assert view.contents.layout == layout
    with view_of(data, tmp_path / "index", on_damage="fail", encoding="none") as view:
        assert parse(read(view, "a")) == without(IMAGES, 10, 60)


def test_a_hole_that_stand_ins_cover_is_counted_and_is_not_said_to_be_dropped(data, tmp_path):
    with view_of(write(data, {"a": PAIR["x"]}), tmp_path / "index") as view:
        rot(data / "a", 5000, bytes(2000))
        read(view, "a")
        totals = view.reload().totals
    assert totals.lost_records_exact
    assert totals.lost_records == totals.stand_ins == view.stats.substituted_records > 1


def test_another_shards_records_stay_out_in_the_next_mount_too(data, tmp_path):
    own, other = (examples(200, 100, first) for first in (1000, 2000))
    with view_of(write(data, {"a-0": shard(own), "a-1": shard(other)}), tmp_path / "i") as view:
        rot(data / "a-0", 4096, shard(other)[4096:5120])
        read(view, "a-0")
    assert set(other) & set(parse(cli("cat", data / "a-0", text=False).stdout))
    with view_of(data, tmp_path / "i") as view:
        found, totals = parse(read(view, "a-0")), indexed(data, tmp_path / "i").report.totals
    assert len(found) == 200 and set(found) < set(own)
    assert totals.lost_records == totals.stand_ins == 200 - len(set(found))
