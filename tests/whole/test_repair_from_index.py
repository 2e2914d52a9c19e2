"""`repair` with no copy, and with the index and copies together."""

import pytest
from driver import cli
from kit import compress, examples, flip, overwrite, rot, shard, spoil, start_of, write
from repairs import files_in, repair

PAYLOADS = examples(1500, (500, 1000))
CLEAN = shard(PAYLOADS)
NAME = "train.tfrecord"


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("when", ["before the scan", "since"])
def test_it_needs_no_copy(data, tmp_path, encoding, when):
    content = compress(CLEAN, encoding, 1)
    write(data, {NAME: content if when == "since" else flip(content, 3, 3)})
    if when == "since":
        cli("index", data)
        rot(data / NAME, 8192, bytes(4096))
    damaged = files_in(data)
    assert "would be repaired from the index" in cli("repair", data, "--dry-run").stdout
    assert files_in(data) == damaged
    cli("check", data, code=3)
    (outcome,) = repair(data, flags=["--keep", tmp_path / "kept"])["shards"]
    assert (outcome["state"], outcome["used"], outcome["used_index"]) == ("repaired", [], True)
    assert outcome["records"] == 1500 and outcome["records_back"]
    assert files_in(data) == {NAME: content}
    assert [*files_in(tmp_path / "kept").values()] == [damaged[NAME]]
    cli("check", data)


def test_what_it_cant_restore_stays_as_it_is(data):
    write(data, {NAME: flip(spoil(PAYLOADS, 7), 0), "other.tfrecord": spoil(PAYLOADS[:99], 7)})
    result = cli("repair", data, code=3)
    assert "partly repaired from the index" in result.stdout and "--from" in result.stderr
    assert "other.tfrecord: can't be repaired with no copy." in result.stdout
    assert files_in(data) == {NAME: spoil(PAYLOADS, 7), "other.tfrecord": spoil(PAYLOADS[:99], 7)}


def test_a_shard_that_is_short_is_not_called_repaired(data):
    cli("index", write(data, {NAME: CLEAN}))
    write(data, {NAME: flip(shard(PAYLOADS[:1000]), start_of(PAYLOADS, 500))})
    assert repair(data, code=3)["by_path"][NAME]["state"] == "improved"
    cli("check", data, code=3)


def test_the_index_and_a_copy_make_up_for_each_other(data, tmp_path):
    cli("index", write(data, {NAME: spoil(PAYLOADS, 7)}))
    rot(data / NAME, 40_960, bytes(4096))
    copy = write(tmp_path / "copy", {NAME: overwrite(CLEAN, 40_960, bytes(4096))})
    (outcome,) = repair(data, copy)["shards"]
    assert outcome["used"] and outcome["used_index"] and files_in(data) == {NAME: CLEAN}


def test_a_copy_is_restored_as_it_is_read(data, tmp_path):
    content = compress(CLEAN, "gzip", 1)
    copy = write(tmp_path / "copy", {NAME: flip(content, 5000)})
    repair(write(data, {NAME: content[:4000]}), copy)
    assert files_in(data) == {NAME: content} and files_in(copy) == {NAME: flip(content, 5000)}


def test_damage_inside_the_compression_needs_a_copy(data, tmp_path):
    write(data, {NAME: (damaged := compress(flip(CLEAN, 0), "gzip", 1))})
    assert "before it was compressed" in repair(data, code=3)["by_path"][NAME]["problem"]
    assert files_in(data) == {NAME: damaged}
    repair(data, write(tmp_path / "copy", {NAME: compress(CLEAN, "gzip", 1)}))
    cli("check", data)


def test_rot_beside_damage_inside_the_compression_is_still_written_back(data):
    cli("index", write(data, {NAME: (damaged := compress(flip(CLEAN, 0), "gzip", 1))}))
    rot(data / NAME, 8192, bytes(4096))
    assert repair(data, code=3)["by_path"][NAME]["state"] == "improved"
    assert files_in(data) == {NAME: damaged}
