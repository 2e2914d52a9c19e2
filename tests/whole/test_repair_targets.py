"""Which files `repair` writes, and that it agrees with `check` about them."""

import os
import random

import pytest
from driver import cli
from kit import compress, flip, without, write
from repairs import NAMES, WHOLE, files_in, pointer, repair

SHARDS = [*WHOLE.values()]


def hashed(folder, version):
    names = (f"{folder}t-{n}-of-3-{0xABCDEF12 * (n + version + 3):016x}.tfrecord" for n in range(3))
    return dict(zip(names, SHARDS[version:], strict=False))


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
# The names of a whole source, and what stands in the place of the last. None is nothing.
LOSSES = {
    "an empty part": (PARTS, b""),
    "garbage among parts": (PARTS, random.Random(1).randbytes(999)),
    "a pointer of any name": (["train.tfr", "val.tfr"], pointer(SHARDS[1])),
    "zeros with the same extension": (["train.tfr", "val.tfr"], bytes(999)),
    "zeros with no extension": (["train", "val"], bytes(999)),
    "zeros in another folder": (["train/wiki.tfrecord-0", "eval/wiki.tfrecord-0"], bytes(999)),
    "a name with a hash of its own": ([*hashed("", 0)], None),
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


def test_a_shard_with_no_records_comes_back_only_if_something_vouches_for_it(tmp_path, data):
    whole = {"t-0-of-2": compress(SHARDS[0], "gzip"), "t-1-of-2": compress(b"", "gzip")}
    (write(data, whole) / "t-1-of-2").unlink()
    repair(data, copy := write(tmp_path / "copy", whole), code=3)
    repair(write(data, {"t-1-of-2": pointer(whole["t-1-of-2"])}), copy)
    assert files_in(data) == whole


def test_links_that_share_a_file_and_one_that_leads_nowhere(tmp_path, data):
    whole = {"all/part-0": SHARDS[0], "fold/part-0": SHARDS[0], "fold/part-1": SHARDS[1]}
    (write(data, {"all/part-0": flip(SHARDS[0], 99)}) / "fold").mkdir()
    (data / "fold/part-0").symlink_to("../all/part-0")
    (data / "fold/part-1").symlink_to("../../blob")
    assert [*repair(data, write(tmp_path / "copy", whole))["by_path"]] == without([*whole], 1)
    assert files_in(data) == whole and (data / "fold/part-0").is_symlink()
    assert not (tmp_path / "blob").exists()


def test_a_stale_series_is_neither_completed_nor_made_to_look_new(tmp_path, data):
    old = {f"train-0000{n}-of-00003": SHARDS[n] for n in range(3)}
    names = [*old]
    write(data, before := WHOLE | {names[0]: flip(old[names[0]], 99), names[1]: old[names[1]]})
    for name in names[:2]:
        os.utime(data / name, (1, 1))
    found = repair(data, write(tmp_path / "copy", WHOLE | old), code=3)
    assert [each["path"] for each in found["shards"] if "stale" in each["problem"]] == names[::2]
    assert files_in(data) == before


@pytest.mark.parametrize("series", [True, False])
def test_a_copy_whose_names_all_differ_is_of_another_run(tmp_path, data, series):
    ours, theirs = (
        hashed("", v) if series else {f"t-{n}-{v}": SHARDS[n + v] for n in range(3)} for v in (0, 3)
    )
    del ours[[*ours][1]]
    repair(write(data, ours), write(tmp_path / "copy", theirs), code=3 * series)
    assert files_in(data) == ours


def test_each_folder_gets_back_its_own_shard(tmp_path, data):
    german, english = hashed("de/", 0), hashed("en/", 3)
    write(data, {n: each[n] for each in (german, english) for n in without([*each], 1)})
    copy = write(tmp_path / "copy", english)
    assert len(repair(data, copy, flags=["--dry-run"], code=3)["shards"]) == 2
    repair(data, write(copy, german))
    assert files_in(data) == german | english


def test_a_gap_is_filled_though_names_have_counts_and_a_download_has_begun(tmp_path, data):
    whole = {f"train{n:02}-{2070 - n}.tfrec": SHARDS[n] for n in range(3)}
    unfinished = {"train01-2069.tfrec.part": SHARDS[1][:2000]}
    (write(data, whole | unfinished) / "train01-2069.tfrec").unlink()
    repair(data, write(tmp_path / "copy", whole))
    assert files_in(data) == whole | unfinished


def test_what_is_no_shard_is_no_damage(tmp_path, data):
    others = ["preview.png", "model/variables.data-00000-of-00001"]
    write(data, WHOLE | dict.fromkeys(others, pointer(b"x")))
    cli("index", data, "--max-loss", 0)
    write(data, {".git/lfs/incomplete/abcd": SHARDS[0][:2000]})
    assert repair(data, write(tmp_path / "copy", WHOLE))["shards"] == []
