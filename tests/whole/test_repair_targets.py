"""Which files `repair` writes, and that it agrees with `check` about them."""

import os
import random

import pytest
from driver import cli
from kit import compress, flip, without, write
from repairs import NAMES, WHOLE, files_in, pointer, repair

SHARDS = [*WHOLE.values()]


def test_shards_whose_names_give_no_total_and_empty_side_outputs(tmp_path, data):
    whole = {f"sub/part-{n}.tfrecord": WHOLE[name] for n, name in enumerate(NAMES)}
    backup = write(tmp_path / "backup", whole | {"discarded.tfrecord": b""})
    write(data, {name: whole[name] for name in without([*whole], 2, 5)})
    found = repair(write(data, {"discarded.tfrecord": b""}), backup)
    assert [*found["by_path"]] == ["sub/part-2.tfrecord"]
    assert [*found["doubts"]] == ["sub/part-5.tfrecord"]


@pytest.mark.parametrize(
    ("ours", "extra"),
    [
        (["t-0-of-3", "t-1-of-3", "t-2-of-3"], "t-1-of-2"),
        (["t-0-of-3.tfrecord", "t-1-of-3.tfrecord", "t-2-of-3.tfrecord"], "t-1-of-2.tfrecord"),
        (["t_1_of_1", "t_0_of_3", "t_1_of_3", "t_2_of_3"], "t_1_of_2"),
        (["t-0", "t-1", "t-2"], "t-001"),
        (["t-0", "t-2"], "t-001"),
        (["t-0-50", "t-1-50", "t-2-50"], "t-1-70"),
        (["t0-50.tfrec", "t1-48.tfrec", "t2-50.tfrec"], "t1-50.tfrec"),
        (["t-0.tfrec", "t-1.tfrec.gz", "t-2.tfrec"], "t-1.tfrec"),
        (["train.record"], "val.record"),
        (["train/part-0"], "val/part-0"),
    ],
)
def test_a_copys_shard_that_fills_no_gap_is_only_pointed_out(tmp_path, data, ours, extra):
    before = dict(zip(ours, WHOLE.values(), strict=False))
    copy = write(tmp_path / "copy", before | {extra: WHOLE[NAMES[5]]})
    assert [*repair(write(data, before), copy)["doubts"]] == [extra]
    assert files_in(data) == before


def test_a_shard_that_was_moved_is_not_put_back(tmp_path, data):
    before = {f"train/part-{n}": SHARDS[n] for n in range(3)}
    copy = write(tmp_path / "copy", before)
    before["val/part-1"] = before.pop("train/part-1")
    assert [*repair(write(data, before), copy)["doubts"]] == ["train/part-1"]
    assert files_in(data) == before


PARTS = ["part-r-00000", "part-r-00001"]
HASHED = [f"t-{n}-of-3-{0xABCDEF12 * (n + 3):016x}.tfrecord" for n in range(3)]
# The names of a whole source, and what stands in the place of the last. None is nothing.
LOSSES = {
    "an empty part": (PARTS, b""),
    "garbage among parts": (PARTS, random.Random(1).randbytes(999)),
    "a pointer of any name": (["train.tfr", "val.tfr"], pointer(SHARDS[1])),
    "zeros with the same extension": (["train.tfr", "val.tfr"], bytes(999)),
    "zeros with no extension": (["train", "val"], bytes(999)),
    "zeros in another folder": (["train/wiki.tfrecord-0", "eval/wiki.tfrecord-0"], bytes(999)),
    "a name with a hash of its own": (HASHED, None),
    "a series that starts at 1": (["t-1-of-3", "t-2-of-3", "t-3-of-3"], None),
    "a series in two folders": (["a/t-0-of-3", "b/t-1-of-3", "b/t-2-of-3"], None),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_that_check_finds_comes_back_or_is_said_to_remain(tmp_path, data, loss):
    names, left = LOSSES[loss]
    whole = dict(zip(names, SHARDS, strict=False))
    write(data, others := {name: whole[name] for name in names[:-1]})
    write(data, {} if left is None else {names[-1]: left})
    cli("check", data, code=3)
    repair(data, write(tmp_path / "lacking", others), code=3)
    assert [*repair(data, write(tmp_path / "copy", whole))["by_path"]] == names[-1:]
    assert files_in(data) == whole
    cli("check", data)


@pytest.mark.parametrize("form", ["{}.tmp", "{}.6eF1a2Bc", ".{}.Ab3xYz"])
def test_an_unfinished_download_does_not_stand_for_its_shard(tmp_path, data, form):
    unfinished = {form.format(NAMES[2]): SHARDS[2][:2000]}
    (write(data, WHOLE | unfinished) / NAMES[2]).unlink()
    assert [*repair(data, write(tmp_path / "copy", WHOLE))["by_path"]] == [NAMES[2]]
    assert files_in(data) == WHOLE | unfinished


def test_a_shard_that_its_writer_left_with_no_records(tmp_path, data):
    whole = {"t-0-of-2": compress(SHARDS[0], "gzip"), "t-1-of-2": compress(b"", "gzip")}
    (write(data, whole) / "t-1-of-2").unlink()
    repair(data, write(tmp_path / "copy", whole))
    assert files_in(data) == whole


def test_links_that_share_a_file_and_one_that_leads_nowhere(tmp_path, data):
    whole = {"all/part-0": SHARDS[0], "fold/part-0": SHARDS[0], "fold/part-1": SHARDS[1]}
    (write(data, {"all/part-0": flip(SHARDS[0], 99)}) / "fold").mkdir()
    (data / "fold/part-0").symlink_to("../all/part-0")
    (data / "fold/part-1").symlink_to("../../blob")
    assert [*repair(data, write(tmp_path / "copy", whole))["by_path"]] == without([*whole], 1)
    assert files_in(data) == whole


def test_a_stale_series_is_neither_completed_nor_made_to_look_new(tmp_path, data):
    old = {f"train-0000{n}-of-00003": SHARDS[n] for n in range(3)}
    names = [*old]
    write(data, before := WHOLE | {names[0]: flip(old[names[0]], 99), names[1]: old[names[1]]})
    for name in names[:2]:
        os.utime(data / name, (1, 1))
    found = repair(data, write(tmp_path / "copy", WHOLE | old), code=3)
    assert "stale series" in found["by_path"].pop(names[0])["problem"] and not found["by_path"]
    assert [*found["doubts"]] == names[2:] and files_in(data) == before
