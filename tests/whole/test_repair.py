"""`repair`, through the installed command."""

import os
import shutil
from pathlib import Path

import pytest
from driver import cli, digests, report
from kit import (
    compress,
    examples,
    flip,
    offset_lines,
    overwrite,
    parse,
    rot,
    shard,
    spoil,
    start_of,
    without,
    write,
)
from repairs import NAMES, PAYLOADS, WHOLE, files_in, pointer, repair


@pytest.fixture
def backup(tmp_path):
    return write(tmp_path / "backup", WHOLE)


def test_every_sort_of_loss_comes_back_and_the_originals_are_kept(
    tf, data, backup, tmp_path_factory
):
    damaged = {
        NAMES[0]: spoil(PAYLOADS[NAMES[0]], 0),
        NAMES[1]: WHOLE[NAMES[1]][:-1000],
        NAMES[2]: pointer(WHOLE[NAMES[2]]),
        NAMES[3]: b"<html>Access denied</html>",
    }
    before = {**damaged, NAMES[5]: WHOLE[NAMES[5]], "label_map.pbtxt": b"item {}"}
    write(data, before)
    untouched = (data / NAMES[5]).stat()
    assert "DataLossError" in tf.read(data / "train*")[1]

    plan = cli("repair", data, "--from", backup, "--dry-run").stdout
    assert f"{NAMES[0]}: would be repaired from {backup / NAMES[0]}" in plan
    assert files_in(data) == before and not (data.parent / ".tfrecordfs-originals").exists()

    output = cli("repair", data, "--from", backup).stdout
    assert files_in(data) == {**WHOLE, "label_map.pbtxt": b"item {}"}
    assert tf.read(data / "train*") == (digests(parse(b"".join(WHOLE.values()))), None)
    kept = Path(output.partition("originals are kept in ")[2].splitlines()[0])
    assert files_in(kept) == damaged and data not in kept.parents
    assert (data / NAMES[5]).stat().st_ctime_ns == untouched.st_ctime_ns
    assert files_in(backup) == WHOLE
    cli("check", data)
    assert "nothing to repair" in cli("repair", data, "--from", backup).stdout
    shutil.rmtree(backup)
    above = report(data.parent, "--exclude", "cache", "--index", tmp_path_factory.mktemp("index"))
    assert above["totals"]["shards"] == 6  # with no originals


def test_damage_since_indexing_is_found_unless_the_index_is_trusted(data, backup):
    cli("index", write(data, WHOLE))
    rot(data / NAMES[2], 500)
    assert repair(data, backup, flags=["--quick"])["shards"] == []
    assert repair(data, backup)["by_path"][NAMES[2]]["records_back"] == 1
    assert files_in(data) == WHOLE and report(data)["totals"]["records"] == 300


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_every_copy_is_damaged_in_another_place(tmp_path, data, encoding):
    original = compress(WHOLE[NAMES[0]], encoding)
    copies = [
        write(tmp_path / "a", {"x.tfrecord": flip(flip(original, 1000), 5000)}),
        write(tmp_path / "b", {"x.tfrecord": flip(original, 3000)[:4000]}),
    ]
    write(data, {"x.tfrecord": flip(flip(original, 1000), 3000)})
    found = repair(data, *copies)["shards"][0]
    assert (found["state"], len(found["used"])) == ("repaired", 2)
    assert files_in(data) == {"x.tfrecord": original}


def test_what_no_copy_has_is_named_and_the_rest_comes_back(data, backup):
    payloads = PAYLOADS[NAMES[1]]
    write(data, {**WHOLE, NAMES[1]: spoil(payloads, 3, 7), NAMES[2]: flip(WHOLE[NAMES[2]], 20)})
    write(backup, {NAMES[1]: spoil(payloads, 7, 9)})
    (backup / NAMES[2]).unlink()
    for flags in (["--dry-run"], []):
        result = cli("repair", data, "--from", backup, *flags, code=3)
        assert f"in {NAMES[1]}, {NAMES[2]}." in result.stderr
        assert "partly repaired" in result.stdout and "it is missing" in result.stdout
    assert (data / NAMES[1]).read_bytes() == spoil(payloads, 7)
    assert parse(cli("cat", data / NAMES[1], text=False).stdout) == without(payloads, 7)


@pytest.mark.parametrize("how", ["damaged", "missing", "pointer", "zeros", "empty"])
def test_another_version_of_the_dataset_is_never_taken(tmp_path, data, backup, how):
    other = {name: shard(examples(50, first=5000 + n)) for n, name in enumerate(NAMES)}
    old, original = write(tmp_path / "old", other), WHOLE[NAMES[1]]
    left = {"damaged": flip(original, 99), "pointer": pointer(original), "zeros": bytes(999)}
    write(data, {**WHOLE, NAMES[1]: left.get(how, b"")})
    if how == "missing":
        (data / NAMES[1]).unlink()
    before = files_in(data)
    (why,) = repair(data, old, code=3)["shards"][0]["passed_over"].values()
    assert "another version" in why and files_in(data) == before
    assert repair(data, old, backup)["shards"][0]["used"] == [str(backup / NAMES[1])]
    assert files_in(data) == WHOLE


@pytest.mark.parametrize(("encoding", "streams"), [("none", 1), ("gzip", 1), ("gzip", 2)])
def test_a_missing_shard_must_be_the_one_that_the_index_knew(tmp_path, data, encoding, streams):
    whole = {name: compress(each, encoding) * streams for name, each in WHOLE.items()}
    cli("index", write(data, whole))
    (data / NAMES[1]).unlink()
    other = write(tmp_path / "other", whole | {NAMES[1]: whole[NAMES[2]]})
    assert "the index knew" in str(repair(data, other, code=3)["shards"][0]["passed_over"])
    repair(data, other, write(tmp_path / "backup", whole))
    assert files_in(data) == whole


def test_what_the_index_knew_of_a_shard_that_has_since_been_damaged_decides(tmp_path, data, backup):
    cli("index", write(data, {NAMES[0]: WHOLE[NAMES[0]]}), *(only := ["--exclude", "*[1-5]-of-*"]))
    rot(data / NAMES[0], 0, bytes(len(WHOLE[NAMES[0]])))
    other = write(tmp_path / "other", {NAMES[0]: shard(examples(90, first=7000))})
    for flags in (["--dry-run"], []):
        found = repair(data, other, flags=only + flags, code=3)
        assert "the index knew" in str(found["shards"][0]["passed_over"])
    assert repair(data, other, backup, flags=only)["shards"][0]["records_back"] == 50


def test_the_index_of_an_earlier_version_does_not_vouch_for_its_backup(tmp_path, data, backup):
    cli("index", write(data, WHOLE))
    later = {name: shard(examples(40, first=5000 + 100 * n)) for n, name in enumerate(NAMES)}
    copy = write(tmp_path / "later", later)
    (write(data, later) / NAMES[1]).unlink()
    why = repair(data, backup, copy, code=3)["shards"][0]["passed_over"]
    assert "beside it has other records" in why[str(backup / NAMES[1])]
    assert "cache remove" in why[str(copy / NAMES[1])]
    cli("cache", "remove", data)
    repair(data, backup, copy)
    assert files_in(data) == later


def test_the_survivors_of_a_damaged_shard_show_a_copys_version(tmp_path, data):
    true, other = (
        {"train.record": WHOLE[NAMES[n]], "val.record": WHOLE[NAMES[n + 1]]} for n in (0, 2)
    )
    write(data, before := {"train.record": flip(true["train.record"], 500), "val.record": b""})
    repair(data, write(tmp_path / "other", other), code=3)
    assert files_in(data) == before
    repair(data, write(tmp_path / "true", true))
    assert files_in(data) == true


@pytest.mark.parametrize("spared", range(5))
def test_zeros_may_end_anywhere_in_a_crc(data, backup, spared):
    start = start_of(PAYLOADS[NAMES[0]], 9) - spared - 20
    write(data, {**WHOLE, NAMES[0]: overwrite(WHOLE[NAMES[0]], start, bytes(20))})
    repair(data, backup)
    assert files_in(data) == WHOLE


def test_a_damaged_shard_beside_a_missing_one_still_shows_another_version(tmp_path, data):
    names = ["t-0-of-2", "t-1-of-2"]
    other = write(
        tmp_path / "other", {names[0]: spoil(PAYLOADS[NAMES[4]], 3), names[1]: WHOLE[NAMES[5]]}
    )
    found = repair(write(data, {names[0]: WHOLE[NAMES[0]]}), other, code=3)
    assert "beside it has other records" in str(found["shards"][0]["passed_over"])


def test_an_offset_index_shows_a_cut(tmp_path, data):
    payloads = PAYLOADS[NAMES[0]]
    write(data, {"a.tfrecord": shard(payloads[:20]), "a.idx": offset_lines(payloads)})
    assert "If the shard was cut short" in cli("check", data, code=3).stdout
    copy = write(tmp_path / "copy", {"a.tfrecord": shard(payloads)})
    assert repair(data, copy)["shards"][0]["records_back"] == 30
    write(data, {"b.tfrecord": shard(payloads)[:999], "b.idx": offset_lines(payloads)})
    repair(data, write(copy, {"b.tfrecord": shard(payloads[:40])}), code=3)


def test_taking_out_junk_is_said_aloud_and_a_copy_is_never_written_to(tmp_path, data, backup):
    write(data, {**WHOLE, NAMES[0]: WHOLE[NAMES[0]] + bytes(4096)})
    assert "only takes out 4.1 kB" in cli("repair", data, "--from", backup, "-q").stderr
    assert files_in(data) == WHOLE
    other = write(tmp_path / "other", {NAMES[0]: (damaged := flip(WHOLE[NAMES[0]], 99))})
    (data / "sub").symlink_to(other)
    write(backup, {f"sub/{NAMES[0]}": WHOLE[NAMES[0]]})
    assert "never written to" in repair(data, other, backup, code=3)["shards"][0]["problem"]
    assert files_in(other) == {NAMES[0]: damaged}


def test_copies_that_disagree_with_each_other_are_both_refused(tmp_path, data):
    copies = [write(tmp_path / n, {"a.tfrecord": WHOLE[n]}) for n in NAMES[:2]]
    found = repair(write(data, {"a.tfrecord": b""}), *copies, code=3)
    assert "differ from each other" in found["shards"][0]["problem"]


def test_a_copy_in_another_encoding_is_passed_over(data, backup):
    write(backup, {NAMES[0]: compress(WHOLE[NAMES[0]], "gzip")})
    found = repair(write(data, {**WHOLE, NAMES[0]: flip(WHOLE[NAMES[0]], 99)}), backup, code=3)
    assert "its encoding is gzip" in str(found["shards"][0]["passed_over"])


def test_a_cut_between_records_is_repaired_only_if_something_shows_it(data, backup):
    write(data, {**WHOLE, NAMES[1]: (cut := shard(PAYLOADS[NAMES[1]][:20]))})
    found = repair(data, backup)
    assert found["shards"] == [] and "is larger" in found["doubts"][NAMES[1]]
    cli("index", write(data, WHOLE))
    write(data, {NAMES[1]: cut})
    assert repair(data, backup)["shards"][0]["records_back"] == 30
    assert files_in(data) == WHOLE
    cli("check", data)


def test_one_shard_as_the_source_a_link_and_an_awkward_name(tmp_path, data):
    name, original = os.fsdecode(b"a\x1b[2J\xff\n.tfrecord"), WHOLE[NAMES[0]]
    blobs = write(tmp_path / "blobs", {"1": flip(original, 99), "good": original})
    (data / name).symlink_to(blobs / "1")
    assert "\x1b" not in cli("repair", data / name, "--from", blobs / "good").stdout
    assert files_in(data) == {name: original} and (blobs / "1").read_bytes() == flip(original, 99)


def test_a_saved_dataset_loads_whole_again(tf2, tmp_path, data):
    tf2.ask("save_pairs", folder=data, count=100)
    shutil.copytree(data, tmp_path / "backup")
    rot(next(data.rglob("*.snapshot")), 615)
    assert tf2.ask("load_pairs", folder=data)[1]
    repair(data, tmp_path / "backup")
    assert tf2.ask("load_pairs", folder=data)[:2] == [
        [[n, n + 1000, n % 2] for n in range(100)],
        None,
    ]


def test_wrong_usage(tmp_path, data, backup):
    write(data, WHOLE)
    assert "nowhere" in cli("repair", data, "--from", tmp_path / "nowhere", code=2).stderr
    assert "is one file" in cli("repair", data, "--from", backup / NAMES[0], code=2).stderr
    assert "inside" in cli("repair", data, "--from", backup, "--keep", data / "old", code=2).stderr
    assert "URL" in cli("repair", data, "--from", "s3://bucket/data", code=1).stderr


def test_report_publish_and_mount_say_when_a_repair_would_help(tmp_path, data, backup, mount):
    write(data, {**WHOLE, NAMES[0]: (damaged := spoil(PAYLOADS[NAMES[0]], 1, 5))})
    same = write(tmp_path / "same", {NAMES[0]: damaged})
    offer = f"would bring back 2 records, in 1 shard: tfrecordfs repair {data} --from {backup}\n"
    for replica, helps in ((backup, True), (same, False)):
        flags, index = ["--replica", replica], tmp_path / "index"
        outputs = [cli("report", data, *flags), cli("publish", data, index, *flags)]
        for more in ([], ["--frozen", "--index", index]):
            mount(data, *flags, *more)
            outputs.append(mount.result)
        assert (offer in outputs[0].stdout) == helps
        dry_run = f"tfrecordfs repair {data} --from {replica} --dry-run\n"
        assert all(dry_run in each.stdout for each in outputs[1:])
    assert report(data, "--replica", backup)["repairable"] == [{"path": NAMES[0], "records": 2}]
