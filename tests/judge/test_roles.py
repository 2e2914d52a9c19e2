"""The role of a file with no records, and the limits on what names and metadata may claim."""

import json
import random

import pytest
from driver import cli, report
from inprocess import indexed
from kit import compress, examples, offset_lines, rot, shard, spoil, write

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.judge.sidecars import pairing, tfds

PAYLOADS = examples(20)
CLEAN = shard(PAYLOADS)
RANDOM, ZEROS, PNG = random.Random(1).randbytes(999), bytes(999), b"\x89PNG\r\n\x1a\n\0"
HASHES = ["0a" * 20, "1b" * 20]


def role_of(data, path, **options):
    return indexed(data, **options).report.verdicts[path].role.value


@pytest.mark.parametrize(
    ("good", "path", "content", "role"),
    [
        ("train/part-0", "val/part-0", RANDOM, "lost_shard"),
        ("train.tfr", "val.tfr", RANDOM, "lost_shard"),
        ("train.tfr", "extra.tfr", ZEROS, "lost_shard"),
        ("part-0", "part-1", b'{"error": 403}', "lost_shard"),
        (*HASHES, RANDOM, "lost_shard"),
        ("a-0.tfr", "a-1.tfr", compress(b"", "zlib"), "shard"),
        ("train.bin", "pretrained.bin", RANDOM, "other"),
        ("train.bin", "model.bin", RANDOM, "other"),
        ("train/part-0", "text/part-0", b"some text", "other"),
        ("shards/0", "zarr/0", RANDOM, "other"),
        (*HASHES, b'{"name": "toy"}', "other"),
        ("part-0", "part-1", PNG, "stray"),
        ("train.tfr", "done.tfr", b"", "other"),
        ("train.tfr", "notes.txt.gz", compress(b"", "gzip"), "other"),
        ("train", "chapter_1_of_3", b"some text", "other"),
        ("train", "model.data-00000-of-00001", ZEROS, "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_no_records(data, good, path, content, role):
    assert role_of(write(data, {good: CLEAN, path: content}), path) == role


def test_a_shard_of_any_name_that_rots_away_is_lost(data):
    indexed(write(data, {"cats": CLEAN, "horses": shard(PAYLOADS[:2])}))
    rot(data / "horses", 0, RANDOM[: len(shard(PAYLOADS[:2]))])
    assert role_of(data, "horses", rescan=True) == "lost_shard"


@pytest.mark.parametrize(
    ("shard_name", "stray", "code"),
    [
        ("make_images_0.tfrecords", "make_images.summary.json", 0),
        ("train_0.tfrecords", "train.summary.json", 3),
        ("make_images_0.tfrecords", "make_images.tfrecords.md5", 3),
        ("part-0", "part_list.txt", 3),
    ],
)
def test_check_only_warns_of_a_stray_that_the_likelier_glob_would_miss(
    data, shard_name, stray, code
):
    result = cli("check", write(data, {shard_name: CLEAN, stray: b"{}"}), code=code)
    assert stray in (result.stdout if code else result.stderr)


@pytest.mark.parametrize("name", ["chunk_2024_11_15", "chunks/chunk_1_2_3", "00000000.snapshot"])
def test_a_name_alone_makes_no_saved_dataset(tmp_path, data, name):
    write(data, {name: spoil(PAYLOADS, 3)})
    (tmp_path / "rules.py").write_text("def none(record):\n    return False\n")
    assert report(data)["totals"]["records"] == 19
    rejecting = "--check-with", f"{tmp_path}/rules.py:none", "--allow-empty"
    assert report(data, *rejecting)["totals"]["records"] == 0


def test_the_chunks_of_a_distributed_snapshot_end_at_their_damage(data):
    write(data, {"chunks/chunk_0_0_10": spoil(PAYLOADS, 3), "dataset_spec.pb": b""})
    assert report(data)["totals"]["records"] == 3


def test_tfds_reads_a_dataset_whose_metadata_has_another_total(tf2, data, mount):
    folder = data / "toy/1.0.0"
    shards = [shard(examples(10, first=10 * n)) for n in range(3)]
    write(folder, {f"toy-train.tfrecord-0000{n}-of-00003": shards[n] for n in range(3)})
    tf2.ask("tfds_describe", folder=folder)
    for old, new in enumerate((0, 2, 3)):
        name = "toy-train.tfrecord-0000{}-of-0000{}".format
        (folder / name(old, 3)).rename(folder / name(new, 5))
    assert tf2.ask("tfds_read", split="train", folder=folder)[1]
    found = report(folder)
    assert (found["missing"], found["unusable_tfds"]) == (
        [name(1, 5), name(4, 5)],
        ["dataset_info.json"],
    )
    view = mount(data, "--allow-loss", "toy-train*") / "toy/1.0.0"
    assert tf2.ask("tfds_read", split="train", folder=view) == [list(range(30)), None]


def info(lengths, **more):
    splits = [{"name": "train", "shardLengths": lengths}]
    return json.dumps({"name": "toy", "splits": splits, **more}).encode()


def test_what_such_metadata_counts_is_still_a_loss(data):
    names = [f"toy-train.tfrecord-0000{n}-of-00002" for n in range(2)]
    write(data, {"dataset_info.json": info([20, 20, 20]), **dict.fromkeys(names, CLEAN)})
    assert indexed(data).report.totals.lost_records == 20


def nested(levels):
    return b'{"a":' * levels + b"1" + b"}" * levels


@pytest.mark.parametrize(
    "content",
    [
        lambda: nested(tfds.DEEPEST + 2),
        lambda: nested(100_000),
        lambda: info([1] * (tfds.MOST_SHARDS + 1)),
        lambda: info([20], notes=" " * tfds.LARGEST),
    ],
    ids=["deep", "deeper than Python goes", "long", "large"],
)
def test_metadata_past_a_limit_is_refused_by_name(data, content):
    write(data, {"toy/a": CLEAN, "toy/dataset_info.json": content()})
    with pytest.raises(Error) as refusal:
        indexed(data)
    assert refusal.value.path == str(data / "toy/dataset_info.json")
    assert indexed(data, exclude=["dataset_info.json"]).report.totals.records == 20
    (data / "toy/a").rename(data / "a")  # it now describes no shards of ours
    assert indexed(data).report.totals.records == 20


def test_deep_metadata_does_not_grow_when_it_is_corrected(data):
    content = info([21], extra=json.loads(nested(tfds.DEEPEST - 2)))
    write(data, {"toy-train.tfrecord-00000-of-00001": CLEAN, "dataset_info.json": content})
    assert (
        len(indexed(data, allow_loss=["*"]).corrections.tfds["dataset_info.json"])
        < len(content) + 50
    )


@pytest.mark.parametrize("total", [1_000_001, 10**30])
def test_a_series_past_the_limit_is_refused_by_name(data, total):
    with pytest.raises(Error) as refusal:
        indexed(write(data, {(name := f"a-0-of-{total}"): CLEAN}))
    assert refusal.value.path == str(data / name)


def test_many_long_series_are_counted_and_few_of_their_shards_named(data):
    write(data, {f"{letter}-0-of-1000000": CLEAN for letter in "abcdefghijklmnopqrst"})
    found = indexed(data).report
    assert found.totals.missing_shards == 20 * 999_999 and len(found.missing) < 6000


def test_a_long_series_that_tfds_lists_is_counted_once_and_repair_names_few(tmp_path, data):
    files = {"toy-train.tfrecord-00000-of-01500": CLEAN, "dataset_info.json": info([20] * 1500)}
    totals = indexed(write(data, files)).report.totals
    assert (totals.missing_shards, totals.lost_records) == (1499, 1499 * 20)
    planned = cli("repair", data, "--from", write(tmp_path / "copy", files), "--dry-run", code=3)
    assert len(planned.stdout.splitlines()) < 50 and "1,479 more" in planned.stdout


@pytest.mark.parametrize(
    ("shard_at", "index_at"),
    [
        ("{}/a", "{}/a.idx"),
        ("{}/x/a", "{}/y/a.idx"),
        ("x/{}/a", "y/{}/a.idx"),
        ("{}/a", "{}_i/a.idx"),
    ],
)
def test_offset_indexes_of_one_name_are_paired_in_linear_time(
    data, monkeypatch, shard_at, index_at
):
    folders = [f"f{n:03}" for n in range(120)]
    write(data, {shard_at.format(each): spoil(PAYLOADS, 3) for each in folders})
    write(data, {index_at.format(each): offset_lines(PAYLOADS) for each in folders})
    compared, closeness = [], pairing._closeness
    monkeypatch.setattr(pairing, "_closeness", lambda *a: compared.append(a) or closeness(*a))
    pairs = [(index.path, shard.path) for index, shard, _ in indexed(data).corrections.indexes]
    assert pairs == [(index_at.format(each), shard_at.format(each)) for each in folders]
    assert len(compared) <= 2 * len(folders)


@pytest.mark.parametrize(
    ("excluded", "missing"), [("t-01999*", 1999), ("t-01*", 1000), ("t-0[12]*", 0)]
)
def test_excluding_some_missing_shards_leaves_the_rest_counted(data, excluded, missing):
    write(data, {f"t-{n:05}-of-03000": shard(PAYLOADS[:1]) for n in range(1000)})
    assert indexed(data, exclude=[excluded]).report.totals.missing_shards == missing


def test_a_log_does_not_make_up_for_empty_shards(data):
    write(data, {"train.tfrecord": b"", "events.out.tfevents.1.host": CLEAN})
    assert "no TFRecord records here (train.tfrecord" in cli("index", data, code=3).stderr
