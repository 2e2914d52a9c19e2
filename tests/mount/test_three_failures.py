"""The three reported failures: each on the raw files first, then with the same code on a mount."""

import pytest
from driver import digests
from kit import examples, flip, shard, spoil, without, write, zipped


def test_a_stray_file_in_the_glob(tf, binding, data, mount):
    payloads = examples(60)
    files = {"train-0.tfrecord": shard(payloads[:30]), "train-1.tfrecord": shard(payloads[30:])}
    write(data, {**files, "train_test_split.txt": b"0001 train\n0002 test\n"})
    assert "corrupted record at 0" in tf.read(data / "train*")[1]
    assert tf.read(mount(data) / "train*") == (digests(payloads), None)
    assert "train_test_split.txt" in mount.result.stdout


def test_a_damaged_first_header(tf, binding, data, mount):
    payloads = examples(30)
    write(data, {"train.tfrecords": flip(shard(payloads), 2)})
    records, error = tf.read(data / "train.tfrecords")
    assert records == [] and "corrupted record at 0" in error
    assert tf.read(mount(data) / "train.tfrecords") == (digests(payloads), None)


@pytest.mark.parametrize(
    ("content", "what", "cure"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\nsize 9\n",
            "Git LFS pointer",
            "git lfs pull",
        ),
        (b"\n<!DOCTYPE html><html><title>403</title></html>", "HTML page", "fetch it again"),
        (zipped("train.tfrecords", shard(examples(5))), "zip archive", "unzip"),
        (bytes(10_000), "nothing but zeros", "copy or write it again"),
    ],
    ids=["lfs", "html", "zip", "zeros"],
)
def test_a_file_with_no_records_is_explained(tf, data, mount, content, what, cure):
    write(data, {"train.tfrecords": content})
    assert "corrupted record at 0" in tf.read(data / "train.tfrecords")[1]
    assert list(mount(data, code=3).iterdir()) == []
    assert what in mount.result.stdout and cure in mount.result.stdout
    assert tf.read(mount(data, "--allow-empty") / "train.tfrecords") == ([], None)


def test_a_bad_first_payload_among_many_shards(tf, binding, data, mount):
    payloads = examples(200)
    for number in range(20):
        own = payloads[10 * number : 10 * number + 10]
        content = spoil(own, 0) if number == 7 else shard(own)
        write(data, {f"flowers_train_{number:05}-of-00020.tfrecord": content})
    records, error = tf.read(data / "flowers_train_*")
    assert len(records) == 70 and "corrupted record at 12" in error
    assert tf.read(mount(data) / "flowers_train_*") == (digests(without(payloads, 70)), None)
