"""Sidecars follow the view, judged by the real TFDS and the real `tfrecord` package."""

import json
import os
import shutil

import pytest
from driver import cli, report
from kit import (
    MIB,
    SAMPLES,
    compress,
    examples,
    needs_samples,
    offset_lines,
    parse,
    replace,
    shard,
    spoil,
    without,
    write,
)
from tfrecord.reader import tfrecord_iterator
from tfrecord.tools.tfrecord2idx import create_index

PAYLOADS = examples(100)
VERSION = "things/1.0.0"
NAMES = [f"{VERSION}/things-train.tfrecord-{n:05}-of-00002" for n in range(2)]
INFO = f"{VERSION}/dataset_info.json"


@pytest.fixture
def tfds(tf2, data):
    write(data, {NAMES[0]: shard(PAYLOADS[:50]), NAMES[1]: shard(PAYLOADS[50:])})
    tf2.ask("tfds_describe", folder=data / VERSION)
    return data


@pytest.mark.parametrize(
    ("content", "lost", "complaint"),
    [
        (spoil(PAYLOADS[:50], 5, 6), [5, 6], "DataLossError"),
        (shard(PAYLOADS[:45]), range(45, 50), "FailedPreconditionError"),
        (None, range(50), "NotFoundError"),
    ],
    ids=["damaged", "cut between records", "missing"],
)
def test_tfds_gets_corrected_counts_where_the_loss_is_allowed(
    tf2, tfds, mount, content, lost, complaint
):
    write(tfds, {NAMES[0]: content}) if content else (tfds / NAMES[0]).unlink()
    assert complaint in tf2.ask("tfds_read", split="train", folder=tfds / VERSION)[1]
    point = mount(tfds, "--allow-loss", "things-train*")
    assert "slices such as train[:80%] move" in mount.result.stdout
    kept = without(range(100), *lost)
    for where in ({"folder": point / VERSION}, {"name": "things", "data_dir": point}):
        assert tf2.ask("tfds_read", split="train", **where) == [kept, None]
        part = kept[: round(len(kept) * 0.8)]
        assert tf2.ask("tfds_read", split="train[:80%]", **where) == [part, None]
    (split,) = json.loads((point / INFO).read_bytes())["splits"]
    assert split["numBytes"] == str(sum(len(PAYLOADS[number]) for number in kept))
    assert report(tfds)["missing"] == ([] if content else [NAMES[0]])


def test_tfds_lists_a_missing_shard_though_its_metadata_differs_from_a_frozen_index(tfds, tmp_path):
    for name in NAMES:
        (tfds / name).unlink()
    cli("publish", tfds, tmp_path / "published", "--allow-empty", "--allow-loss=*")
    write(tfds, {INFO: (tfds / INFO).read_bytes() + b" "})
    found = report(tfds, "--index", tmp_path / "published", "--frozen", "--allow-empty")
    assert found["missing"] == NAMES


@pytest.mark.usefixtures("no_parity")
def test_even_then_its_metadata_is_untouched_until_a_shard_changes(tfds, mount):
    point = mount(tfds, "--allow-loss=*")
    assert (point / INFO).read_bytes() == (tfds / INFO).read_bytes()
    replace(tfds / NAMES[1], spoil(PAYLOADS[50:], 0))
    cli("reload", point)
    assert json.loads((point / INFO).read_bytes())["splits"][0]["shardLengths"] == ["50", "49"]


@needs_samples
def test_the_public_tfds_sample(tf2, data, mount):
    shutil.copytree(
        SAMPLES / "tfds/para_crawl/ende/1.2.0",
        data,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    data.chmod(0o755)
    (path,) = data.glob("*.tfrecord-*")
    path.write_bytes(spoil(parse(path.read_bytes()), 4))
    assert "DataLossError" in tf2.ask("tfds_read", split="train", folder=data)[1]
    mount(data, code=3)  # each of its ten records is a slice, so none can stand in for another
    point = mount(data, "--allow-loss=*")
    assert tf2.ask("tfds_read", split="train", folder=point) == [[-1] * 9, None]


@pytest.mark.parametrize(
    "content",
    [
        b"{",
        b'{"name": "x", "splits": [{"name": "a", "shardLengths": [1e999]}]}',
        b'{"name": "x", "splits": [{"name": "a", "shardLengths": ["z"]}]}',
        b"[" * 150,
    ],
    ids=range(4),
)
def test_a_dataset_info_that_is_not_tfdss_passes_through(data, mount, content):
    write(data, {NAMES[0]: spoil(PAYLOADS, 0), INFO: content})
    assert (mount(data) / INFO).read_bytes() == content


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
def test_tfds_metadata_in_its_other_spellings(data, mount, codec):
    split = {
        "name": "train",
        "shard_lengths": [9, 100],
        "filepath_template": "{SPLIT}/{SHARD_INDEX}",
    }
    info = json.dumps({"name": "x", "splits": [split]}).encode(codec)
    write(data, {"train/00000": shard(PAYLOADS[:9]), "train/00001": spoil(PAYLOADS, 0)})
    point = mount(write(data, {"dataset_info.json": info}), "--allow-loss=*")
    (served,) = json.loads((point / "dataset_info.json").read_bytes())["splits"]
    assert served["shard_lengths"] == ["9", "99"] and "shardLengths" not in served


def in_three_parts(shard_path, index_path):
    """As three PyTorch workers would read it."""
    parts = (tfrecord_iterator(str(shard_path), str(index_path), (n, 3)) for n in range(3))
    return [bytes(record) for part in parts for record in part]


@pytest.mark.parametrize(
    "index",
    [
        "train/a.tfindex",
        "train/a.tfrecord.idx",
        "train/a.index",
        "train_idx/a.idx",
        "idx/train/a.tfrecord.idx",
    ],
)
def test_offset_indexes(data, mount, index):
    payloads = PAYLOADS + examples(1, 2 * MIB) + examples(12_000)
    clean = shard(payloads)
    write(data, {"train/a.tfrecord": clean, "more/a.tfrecord": spoil(PAYLOADS, 1), index: b""})
    create_index(str(data / "train/a.tfrecord"), str(data / index))
    write(data, {"train/a.tfrecord": spoil(payloads, 3)})
    assert in_three_parts(data / "train/a.tfrecord", data / index) != without(payloads, 3)
    point = mount(data)
    assert in_three_parts(point / "train/a.tfrecord", point / index) == without(payloads, 3)
    create_index(str(point / "train/a.tfrecord"), str(data.parent / "expected"))
    assert (point / index).read_bytes() == (data.parent / "expected").read_bytes()


def test_which_offset_indexes_change(data, mount):
    same = {
        "whole.idx": offset_lines(PAYLOADS, "\r\n"),
        "bad.index": b"\0\x01 a checkpoint's",
        "bad.idx": b"1 2\n",
    }
    write(data, {"whole": shard(PAYLOADS), "bad": spoil(PAYLOADS, 0), **same})
    write(data, {"cut": shard(PAYLOADS[:7]), "cut.idx": offset_lines(PAYLOADS)})
    write(
        data,
        {
            "z.tfrecord.gz": compress(spoil(PAYLOADS, 0), "gzip"),
            "z.tfindex": offset_lines(PAYLOADS, "\r\n"),
        },
    )
    point = mount(data)
    assert {name: (point / name).read_bytes() for name in same} == same
    assert (point / "cut.idx").read_bytes() == offset_lines(PAYLOADS[:7])
    assert (point / "z.tfindex").read_bytes() == offset_lines(PAYLOADS[1:])


def test_hadoop_checksums_of_changed_shards_are_hidden(data, mount):
    write(data, {"part-0": shard(PAYLOADS), "part-1": spoil(PAYLOADS, 0), "_SUCCESS": b""})
    write(data, dict.fromkeys([".part-0.crc", ".part-1.crc"], b"crc\0\0\0\x02\0abcd"))
    point = mount(data, "--other-files", "show")
    assert sorted(path.name for path in point.iterdir()) == [
        ".part-0.crc",
        "_SUCCESS",
        "part-0",
        "part-1",
    ]
    assert not (point / ".part-1.crc").exists()
    assert not (mount(data, "--encoding", "gzip") / ".part-0.crc").exists()


def test_an_index_of_another_shard_or_of_a_part_is_not_spoilt(data, mount):
    same = {
        "dogs/train.idx": offset_lines(examples(130, first=7)),
        "whole.idx": offset_lines(PAYLOADS[:80]),
    }
    write(data, {"cats/train.tfrecord": spoil(PAYLOADS, 0), "whole": shard(PAYLOADS), **same})
    write(data, {"part": spoil(PAYLOADS, 5), "part.idx": offset_lines(PAYLOADS[:80])})
    point = mount(data)
    assert {name: (point / name).read_bytes() for name in same} == same
    assert (point / "part.idx").read_bytes() == offset_lines(without(PAYLOADS[:80], 5))
    assert report(data)["corrected_indexes"] == ["part.idx"]
    assert "part.idx is served with the offsets of the view" in mount.result.stdout


def test_offset_indexes_outlive_damage_to_the_index(data, cache, mount):
    point = mount(write(data, {"a": spoil(PAYLOADS, 0), "idx/a.idx": offset_lines(PAYLOADS)}))
    os.truncate(next(cache.glob("*/data.mdb")), 8192)
    assert os.listdir(point / "idx") == ["a.idx"]
    assert (point / "idx/a.idx").read_bytes() == offset_lines(PAYLOADS[1:])
