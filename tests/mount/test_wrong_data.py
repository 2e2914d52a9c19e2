"""Sources from which a real reader gets wrong data with no error, until they are mounted."""

import os
import random
import subprocess

import pytest
from driver import cli, log_of, report, status
from kit import (
    compress,
    examples,
    flip,
    is_subsequence,
    offset_lines,
    overwrite,
    parse,
    raises_eio,
    rot,
    shard,
    spoil,
    start_of,
    texts,
    uncache,
    without,
    write,
)
from tfrecord.reader import tfrecord_iterator
from tfrecord.tools.tfrecord2idx import create_index

PAYLOADS = examples(100)
CLEAN = shard(PAYLOADS)
IDS = list(range(100))


def test_a_ruined_gzip_stream_gives_each_record_once(tf, data, mount):
    whole = compress(shard(texts(600)), "gzip")
    write(data, {f"t-{at}": overwrite(whole, at, bytes(4096)) for at in range(4000, 20_000, 999)})
    replayed = [f for f in report(data)["files"] if "copy" in [s["reason"] for s in f["skipped"]]]
    point = mount(data, "--allow-loss", "t-*")
    assert replayed
    for file in replayed[:3]:
        assert tf.read(data / file["path"], encoding="gzip")[1]
        ids, error = tf.read(point / file["path"], encoding="gzip", parse=True)
        assert not error and len(ids) > 50 and is_subsequence(ids, range(600))


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_a_restarted_download_gives_each_record_once(tf, data, mount, encoding):
    whole = compress(CLEAN, encoding)
    write(data, {"a": whole[:7000] + whole})
    assert tf.read(data / "a", encoding=encoding)[1]
    assert tf.read(mount(data, "--max-loss", 0) / "a", encoding=encoding, parse=True) == (IDS, None)
    assert "No record is lost" in mount.result.stdout and "began again" in mount.result.stdout


def test_leftovers_are_not_data(tf2, data, mount, tmp_path):
    ends = ("_.gstmp", "._COPYING_", ".6eF3a9Bc", ".a1b2c3d4.partial", ".tmp")
    folders = ("_temporary", ".spark-staging-1", "beam-temp-p-ab12", "1.0.0.incompleteX7Y2Z9")
    leftovers = [*(f"part-0{end}" for end in ends), ".part-0.Xy12Zq"]
    write(data, dict.fromkeys(["part-0", *leftovers, *(f"{f}/0/part-1" for f in folders)], CLEAN))
    assert len(tf2.read(data / "part*")[0]) == 600 and tf2.read(data / "*")[1]
    assert tf2.read(mount(data) / "*", parse=True) == (IDS, None)
    assert "Left behind" in mount.result.stdout
    found = report(data)
    assert (
        found["leftovers"] == sorted([*leftovers, *folders]) and found["totals"]["records"] == 100
    )
    cli("export", data, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["part-0"]


def test_an_empty_side_output_and_one_bad_sibling_do_not_block_a_job(tf, data, mount):
    write(
        data,
        {"trainaa.tfrecord": CLEAN, "traindq.tfrecord": b"<html>Try again", "rest-0-of-1": b""},
    )
    assert "DataLossError" in tf.read(data / "*")[1]
    assert tf.read(mount(data) / "*", parse=True) == (IDS, None)


def test_other_formats_pass_through_and_are_listed(data, mount):
    import pyarrow.parquet

    riegeli = bytes.fromhex("83af70d10d884a3f") + bytes(56)
    files = {"toy-train.array_record-00000-of-00001": riegeli, "other/r-00000-of-00001": riegeli}
    write(data, {"toy-train.tfrecord-00000-of-00001": CLEAN, **files})
    name = "toy-train.parquet-00000-of-00001"
    pyarrow.parquet.write_table(table := pyarrow.table({"record": [CLEAN]}), data / name)
    point = mount(data, "--max-loss", 0)
    assert sorted(os.listdir(point)) == sorted(os.listdir(data))
    assert {path: (point / path).read_bytes() for path in files} == files
    assert pyarrow.parquet.read_table(point / name) == table


def test_another_format_is_a_stray_unless_its_own_reader_would_look_for_it(data, mount):
    write(data, {"train.tfrecord": CLEAN, "train_0_of_1": b"PAR1" + bytes(20) + b"PAR1"})
    assert os.listdir(mount(data)) == ["train.tfrecord"]


@pytest.mark.parametrize(("encoding", "members"), [("gzip", 4), ("gzip", 1), ("zlib", 1)])
def test_a_shard_that_lost_its_head_keeps_the_encoding_of_its_set(
    tf, data, mount, encoding, members
):
    payloads, each = examples(20, 5000), 20 // members
    level = 6 if members > 1 else 0  # a single stream survives only where it is stored
    parts = [compress(shard(payloads[n : n + each]), encoding, level) for n in range(0, 20, each)]
    whole = b"".join(parts)
    write(data, {"t-0.tfrecord": whole, "t-1.tfrecord": overwrite(whole, 0, bytes(4096))})
    assert tf.read(data / "t-1.tfrecord", encoding=encoding)[1]
    ids, error = tf.read(mount(data) / "t-1.tfrecord", encoding=encoding, parse=True)
    assert not error and len(ids) >= 15 and is_subsequence(ids, range(20))


def test_an_index_that_stopped_at_damage_or_is_empty_lists_every_record(data, mount):
    write(
        data,
        {"a": flip(spoil(PAYLOADS, 10), start_of(PAYLOADS, 10) + 5), "b": CLEAN, "idx/b.idx": b""},
    )
    create_index(data / "b", data / "a.idx")
    os.truncate(data / "a.idx", len(offset_lines(PAYLOADS[:10])))
    point = mount(data)
    for name, index, kept in (("a", "a.idx", without(PAYLOADS, 10)), ("b", "idx/b.idx", PAYLOADS)):
        assert f"{index} does not fit its shard" in mount.result.stdout
        assert (point / index).read_bytes() == offset_lines(kept)
        records = tfrecord_iterator(str(point / name), str(point / index), shard=(0, 1))
        assert list(map(bytes, records)) == kept


def saved_shard(tf2, data, compression=None):
    tf2.ask("save_pairs", folder=data, count=1000, compression=compression)
    (path,) = data.glob("*/*.shard/*.snapshot")
    return path, path.read_bytes()


def pairs(numbers):
    return [[n, n + 1000, n % 2] for n in numbers]


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda raw: flip(raw, 31 * 30 + 20), without(range(1000), 10)),
        (
            lambda raw: flip(flip(flip(raw, 30 * 30), 30 * 30 + 20), 95 * 30 + 20),
            without(range(1000), 10, 31),
        ),
        (lambda raw: overwrite(raw, 31 * 30 + 20, bytes(100)), without(range(1000), 10, 11)),
        (lambda raw: raw[: 31 * 30] + raw[32 * 30 + 5 :], without(range(1000), 10)),
        (lambda raw: raw[: 31 * 30], range(10)),
        (lambda raw: raw[: 31 * 30 + 20] + raw[32 * 30 + 20 : -45], range(10)),
        (lambda raw: raw[: 31 * 30 + 20] + raw[34 * 30 + 20 :], range(10)),
        (lambda raw: raw[: 31 * 30] + raw, range(1000)),
        (lambda raw: raw[: 31 * 30 + 20] + raw, range(1000)),
    ],
    ids=[
        "a payload",
        "a header and a payload",
        "zeros",
        "lost bytes",
        "cut",
        "a hidden hole, and cut",
        "a hidden hole of whole elements",
        "began again at a boundary",
        "began again",
    ],
)
def test_a_saved_dataset_gives_only_whole_elements(tf2, data, mount, damage, kept):
    path, raw = saved_shard(tf2, data)
    path.write_bytes(damage(raw))
    assert tf2.ask("load_pairs", folder=data)[0] != pairs(range(1000))
    point = mount(data, "--allow-loss", "*")
    assert tf2.ask("load_pairs", folder=point) == [pairs(kept), None, len(kept)]
    totals = report(data, "--check-example")["totals"]
    assert (totals["lost_records"], totals["lost_records_exact"]) == (3000 - 3 * len(kept), True)


def test_a_saved_dataset_of_several_shards_blames_none_for_a_cut_that_does_not_show(tf2, data):
    tf2.ask("save_pairs", folder=data, count=1000, shards=2)
    os.truncate(min(data.glob("*/*.shard/*.snapshot")), 300 * 30)
    text = cli("index", data, "--max-loss", 10, code=3).stdout
    assert "Lost: 1,200 records (40.00%)" in text and ".snapshot" not in text


def test_one_damaged_snappy_shard_costs_only_its_own_elements(tf2, data, mount):
    tf2.ask("save_pairs", folder=data, count=1000, shards=2, compression="SNAPPY")
    path = min(data.glob("*/*.shard/*.snapshot"))
    path.write_bytes(flip(path.read_bytes(), 999))
    assert tf2.ask("load_pairs", folder=data, compression="SNAPPY")[1]
    assert report(data, code=3)["totals"]["lost_records"] == 1500
    loaded = tf2.ask("load_pairs", folder=mount(data, "--allow-empty"), compression="SNAPPY")
    assert loaded == [pairs(range(1, 1000, 2)), None, 500]


def test_a_ruined_saved_dataset_gives_what_precedes_the_damage(tf2, data, mount):
    path, raw = saved_shard(tf2, data, "GZIP")
    path.write_bytes(overwrite(raw, len(raw) // 2, bytes(512)))
    found, error, _ = tf2.ask(
        "load_pairs", folder=mount(data, "--max-loss", 99), compression="GZIP"
    )
    assert not error and len(found) > 300 and found == pairs(range(len(found)))


@pytest.mark.usefixtures("no_parity")
def test_a_saved_dataset_gets_no_stand_ins(tf2, data, mount):
    path, _ = saved_shard(tf2, data)
    point = mount(data)
    rot(path, 31 * 30 + 20)
    found, error, _ = tf2.ask("load_pairs", folder=point)
    assert not error and found == pairs(without(range(1000), 10))
    assert (status(point)["substituted_records"], status(point)["dropped_records"]) == (0, 3)


@pytest.mark.parametrize("cached", ["the start", "the end", "nothing"])
@pytest.mark.usefixtures("binding")
@pytest.mark.usefixtures("no_parity")
def test_a_record_is_never_spliced_with_its_stand_in(data, mount, cached):
    payloads = examples(40, 110_000)
    start, stop = start_of(payloads, 20), start_of(payloads, 21)
    path = mount(write(data, {"a": shard(payloads)})) / "a"

    def record_at(offset):
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            file.seek(offset)
            found = b""
            while len(found) < stop - start:
                found += file.read(stop - start - len(found))
            return parse(found)[0]

    record_at(stop if cached == "the end" else start_of(payloads, 19))
    if cached == "nothing":
        uncache(path)
    rot(data / "a", start + 50_000)
    if cached == "the start":
        with raises_eio():
            record_at(start)
        assert status(path.parent)["failed_reads"] and "had part of it" in log_of(path.parent)
    assert record_at(start) in without(payloads, 20)


@pytest.mark.parametrize("seed", range(3))
def test_a_second_epoch_outlives_rot_once_the_cache_has_let_go(tf2, data, mount, seed):
    payloads = examples(100, 110_000)
    path = mount(write(data, {"a": shard(payloads)})) / "a"
    assert tf2.read(path, parse=True) == (IDS, None)
    uncache(path)
    for number in (bad := random.Random(seed).sample(IDS, 5)):
        rot(data / "a", start_of(payloads, number) + 999)
    ids, error = tf2.read(path, parse=True)
    assert not error and without(ids, *bad) == without(IDS, *bad)


@pytest.mark.usefixtures("no_parity")
def test_a_mount_says_when_the_layout_has_changed(data, mount, tmp_path):
    def says_so(*options):
        subprocess.run(["fusermount3", "-u", mount(data, *options)], check=True, timeout=30)
        return "checkpoint" in mount.result.stderr

    write(data, {"a": CLEAN})
    assert not says_so() and not says_so()
    write(data, {"notes.txt": b"not a shard"})
    assert not says_so()
    write(data, {"saved": CLEAN, "new-and-damaged": spoil(examples(3), 1)})
    assert not says_so()
    write(data, {"saved": shard(examples(5))})
    assert not says_so()
    rot(data / "a", 50)
    assert says_so("--rescan") and not says_so()
    write(data, {"a": CLEAN})  # as a repair does
    assert says_so() and says_so("--encoding", "gzip")


@pytest.mark.usefixtures("no_parity")
def test_an_export_that_meets_rot_blames_the_source_and_then_succeeds(data, tmp_path):
    cli("index", write(data, {"a": compress(CLEAN, "gzip")}))
    rot(data / "a", 5000)
    args = "export", data, tmp_path / "out", "--encoding", "none"
    assert f"tfrecordfs: {data}/a: can't read it" in cli(*args, code=1).stderr
    assert "Lost: 1 record" in cli(*args).stdout
