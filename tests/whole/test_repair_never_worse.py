"""`repair` hides no loss, and gives no shard the records of another, whatever the copies are."""

import contextlib
import os
import random
from pathlib import Path

import pytest
from driver import cli, report
from kit import compress, examples, flip, frame, overwrite, shard, spoil, start_of, write
from repairs import (
    JUNK,
    NAMES,
    PAYLOADS,
    WHOLE,
    files_in,
    make_old,
    pointer,
    repair,
    repair_at_once,
    two_hosts,
)

PAGE = JUNK["an error page"]
SEEDS = int(os.environ.get("REPAIR_SEEDS", "12"))


def present(files):
    return {name: each for name, each in files.items() if each is not None}


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("left", [None, b"", PAGE, JUNK["garbage"][:999]], ids=range(4))
def test_a_copy_with_no_valid_record_is_never_used(tmp_path, data, encoding, left):
    names = [f"t-{n:02}-of-{len(JUNK) + 1}" for n in range(len(JUNK) + 1)]
    intact = {names[0]: compress(WHOLE[NAMES[0]], encoding)}
    write(data, before := present(intact | dict.fromkeys(names[1:], left)))
    copy = write(tmp_path / "copy", intact | dict(zip(names[1:], JUNK.values(), strict=True)))
    assert {each["state"] for each in repair(data, copy, code=3)["shards"]} == {"damaged"}
    assert files_in(data) == before


CUTS = {
    "inside a record": lambda payloads: shard(payloads)[: start_of(payloads, 2) + 20],
    "late inside a record": lambda payloads: shard(payloads)[: start_of(payloads, 45) + 20],
    "between records": lambda payloads: shard(payloads[:2]),
    "late between records": lambda payloads: shard(payloads[:45]),
    "between records, and damaged": lambda payloads: spoil(payloads[:30], 7),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_cut_copy_does_not_hide_the_loss_of_a_shard(tmp_path, data, cut, is_indexed):
    if is_indexed:
        cli("index", write(data, WHOLE))
    lost = {NAMES[0]: PAGE, NAMES[2]: bytes(999), NAMES[4]: None}
    (write(data, WHOLE | present(lost)) / NAMES[4]).unlink()
    copy = write(tmp_path / "copy", WHOLE | {name: CUTS[cut](PAYLOADS[name]) for name in lost})
    found = repair(data, copy, code=3)
    assert {each["state"] for each in found["shards"]} == {"damaged"}
    totals = report(data, "--index", tmp_path / "fresh")["totals"]
    assert (totals["lost_records"], round(totals["loss_percent"])) == (150, 50)
    repair(data, copy, write(tmp_path / "backup", WHOLE))
    assert files_in(data) == WHOLE


@pytest.mark.parametrize(("counts", "lost"), [([50, 50, 50, 7], 3), ([50, 7, 31, 44], 1)])
def test_a_shard_that_was_written_short_comes_back(tmp_path, data, counts, lost):
    whole = {f"t-{n}-of-4": shard(examples(each, first=100 * n)) for n, each in enumerate(counts)}
    (write(data, whole) / f"t-{lost}-of-4").unlink()
    said = cli("repair", data, "--from", write(tmp_path / "copy", whole)).stderr
    assert files_in(data) == whole and "the copy has only 7 records" in said


def test_the_last_shard_goes_by_its_number_and_may_itself_be_missing(tmp_path, data):
    whole = {f"part-{n}": shard(examples(9 if n == 10 else 30, first=100 * n)) for n in range(11)}
    write(data, whole | {"part-9": PAGE, "part-10": PAGE})
    copy = write(tmp_path / "copy", whole | {"part-9": shard(examples(30, first=900)[:2])})
    repair(data, copy, code=3)
    assert files_in(data) == whole | {"part-9": PAGE}


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_copy_of_full_length_is_not_called_cut_and_one_with_no_start_is(
    tmp_path, data, is_indexed
):
    small = [*PAYLOADS[NAMES[1]][:9], b"x", *PAYLOADS[NAMES[1]][10:]]
    write(data, whole := WHOLE | {NAMES[1]: shard(small)})
    if is_indexed:
        cli("index", data)
    for name in (NAMES[1], NAMES[5]):
        (data / name).unlink()
    copies = {NAMES[1]: spoil(small, 9), NAMES[5]: WHOLE[NAMES[5]][-500:]}
    found = repair(data, write(tmp_path / "copy", whole | copies), code=3)
    assert [each["records_back"] for each in found["shards"]] == [49, 0]


@pytest.mark.parametrize("how", ["excluded", "no shard", "outside a source of one shard"])
def test_a_link_that_needs_no_repair_does_not_get_a_shards_records(tmp_path, data, how):
    link = "labels.txt" if how == "no shard" else "val.tfrecord"
    (write(data, WHOLE | {NAMES[0]: b"" if how == "no shard" else PAGE}) / link).symlink_to(
        NAMES[0]
    )
    source, flags = (data / NAMES[0], []) if "outside" in how else (data, ["--exclude=val*"])
    found = repair(source, write(tmp_path / "copy", WHOLE), flags=flags, code=3)
    assert link in found["by_path"][NAMES[0]]["problem"] and (data / link).stat().st_size < 999


def test_a_link_to_a_repaired_folder_is_repaired_too(tmp_path, data):
    write(data / "v1", WHOLE | {NAMES[0]: flip(WHOLE[NAMES[0]], 99)})
    (data / "latest").symlink_to("v1")
    repair(data, write(tmp_path / "copy/v1", WHOLE).parent)
    assert files_in(data / "v1") == WHOLE


def test_a_cut_is_remembered_though_an_early_record_is_damaged_too(tmp_path, data):
    cli("index", write(data, {"a.tfrecord": WHOLE[NAMES[0]]}))
    write(data, {"a.tfrecord": spoil(PAYLOADS[NAMES[0]][:15], 2)})
    assert report(data)["totals"]["lost_records"] == 36
    copy = write(tmp_path / "copy", {"a.tfrecord": WHOLE[NAMES[0]]})
    assert repair(data, copy)["shards"][0]["records_back"] == 36


def test_a_part_of_a_missing_shard_comes_back_if_the_rest_still_shows(tmp_path, data):
    (write(data, WHOLE) / NAMES[1]).unlink()
    copy = write(tmp_path / "copy", WHOLE | {NAMES[1]: spoil(PAYLOADS[NAMES[1]], 3, 49)})
    assert repair(data, copy, code=3)["shards"][0]["records_back"] == 48
    assert report(data, "--index", tmp_path / "fresh")["totals"]["lost_records"] == 2


def test_metadata_shows_the_loss_so_a_cut_copy_may_give_what_it_has(tmp_path, data):
    names = [f"toy-train.tfrecord-0000{n}-of-00002" for n in range(2)]
    info = b'{"name": "toy", "splits": [{"name": "train", "shardLengths": ["50", "50"]}]}'
    write(data, {"dataset_info.json": info, names[0]: WHOLE[NAMES[0]]})
    copy = write(tmp_path / "copy", {names[1]: CUTS["inside a record"](PAYLOADS[NAMES[1]])})
    assert repair(data, copy, code=3)["shards"][0]["records_back"] == 2
    assert report(data, "--index", tmp_path / "fresh")["totals"]["lost_records"] == 48


def test_a_cut_shard_is_not_called_whole_for_a_copy_that_is_cut_between_records(tmp_path, data):
    write(data, before := WHOLE | {NAMES[1]: WHOLE[NAMES[1]][:999]})
    copy = write(tmp_path / "copy", {NAMES[1]: shard(PAYLOADS[NAMES[1]][:30])})
    assert "may be cut short" in str(repair(data, copy, code=3)["shards"][0]["passed_over"])
    assert files_in(data) == before


def test_a_shard_is_not_written_again_as_it_is(tmp_path, data):
    cli("index", write(data, {"a.tfrecord": WHOLE[NAMES[0]][:-9]}))
    cut = {"a.tfrecord": shard(PAYLOADS[NAMES[0]][:20])}
    found = repair(write(data, cut), write(tmp_path / "copy", cut), code=3)
    assert found["shards"][0]["state"] == "damaged" and found["originals"] is None


def test_exact_originals_that_could_look_wrong(tmp_path, data):
    whole = WHOLE | {NAMES[5]: shard(PAYLOADS[NAMES[5]][:7])}
    damaged = {
        NAMES[0]: whole[NAMES[0]][:30] + whole[NAMES[0]],
        NAMES[1]: spoil(PAYLOADS[NAMES[1]][:20], 3),  # it is also cut between two records
        NAMES[2]: overwrite(whole[NAMES[2]], 1024, whole[NAMES[3]][1024:3072]),
        NAMES[5]: whole[NAMES[5]][:400],
    }
    repair(write(data, whole | damaged), write(tmp_path / "backup", whole))
    assert files_in(data) == whole


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("content", [PAGE, b""], ids=["page", "empty"])
def test_shards_that_are_links_to_one_file_each_get_their_own(tmp_path, data, link, content):
    blobs = write(tmp_path / "blobs", {"blob": content})
    write(data, {name: WHOLE[name] for name in NAMES[2:]})
    for path in (data / NAMES[0], data / NAMES[1], blobs / "unseen"):
        link(path, blobs / "blob")
    found = repair(data, write(tmp_path / "backup", WHOLE))
    assert files_in(data) == WHOLE and files_in(blobs) == {"blob": content, "unseen": content}
    assert [Path(each["original"]).samefile(blobs / "blob") for each in found["shards"]] == [1, 1]


@pytest.mark.parametrize(("file", "link"), [NAMES[:2], NAMES[1::-1]])
def test_a_shard_that_is_a_link_to_another_never_gets_its_records(tmp_path, data, file, link):
    (write(data, WHOLE | {file: PAGE}) / link).unlink()
    (data / link).symlink_to(file)
    copy = write(tmp_path / "copy", {file: WHOLE[file]})
    for flags in (["--dry-run"], []):
        assert link in repair(data, copy, flags=flags, code=3)["by_path"][file]["problem"]
    assert files_in(data) == WHOLE | {file: PAGE, link: PAGE}
    repair(data, write(copy, WHOLE))
    assert files_in(data) == WHOLE


def harmed(payloads, rng, is_copy):
    """One shard's bytes after some mishap, or None if it is missing."""
    whole = shard(payloads)
    inside = start_of(payloads, rng.randrange(len(payloads))) + rng.randint(1, 99)
    harms = [
        None,
        rng.choice([*JUNK.values()]) if is_copy else rng.choice([PAGE, pointer(whole)]),
        flip(whole, inside),
        spoil(payloads, *rng.sample(range(len(payloads)), 3)),
        overwrite(whole, inside, bytes(400)),
        whole[:inside],
        whole[:inside] + whole,
    ]
    if is_copy:  # a cut that takes one record can't be told from an even split
        harms += [whole, whole, shard(payloads[: rng.randrange(len(payloads) - 1)])]
    return rng.choice(harms)


def records_in(path, payloads):
    content = path.read_bytes() if path.exists() else b""
    return {each for each in payloads if frame(each) in content}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_whatever_happens_nothing_is_worse_and_no_loss_is_hidden(tmp_path, data, seed):
    """The records have one size and the shards one length, so a fair estimate is the truth."""
    rng = random.Random(seed)
    own = {f"t-{n}-of-9": examples(20, 100, first=1000 + 100 * n) for n in range(9)}
    whole = {name: shard(payloads) for name, payloads in own.items()}
    hit = rng.sample([*own][:-1], 6)
    ours = whole | {name: harmed(own[name], rng, is_copy=False) for name in hit}
    write(data, present(ours))
    blob = write(tmp_path / "blobs", {"blob": PAGE}) / "blob"
    failed = [blob]
    for name in hit[: rng.choice([0, 2, 3])]:
        (data / name).unlink(missing_ok=True)
        rng.choice([Path.symlink_to, Path.hardlink_to])(data / name, rng.choice(failed))
        failed.append(data / name)
    copies = [tmp_path / "a", tmp_path / "b"]
    for copy in copies:
        write(copy, present(whole | {name: harmed(own[name], rng, is_copy=True) for name in hit}))
    before = {name: records_in(data / name, own[name]) for name in own}

    make_old(data)
    with two_hosts(data, tmp_path) if seed % 2 else contextlib.nullcontext() as hosts:
        if hosts:  # each has its own copy, so their results differ
            pairs = zip(hosts, copies, strict=True)
            codes = repair_at_once(*([host, "--from", copy] for host, copy in pairs))
        else:
            codes = repair_at_once([data, "--from", copies[0], "--from", copies[1]])

    found = report(data, "--index", tmp_path / "fresh", code=None)
    every = [each for payloads in own.values() for each in payloads]
    countable = 0
    for name, payloads in own.items():
        now = records_in(data / name, every)
        assert before[name] <= now <= set(payloads), name
        assert len(now) == len(payloads) or 0 not in codes, name
        is_cut = before[name] and len(ours[name]) < len(whole[name])
        # Of a shard that was cut before the repair, the report only says that more may be missing.
        if not (is_cut and found["by_path"][name]["uncounted_loss"]):
            countable += len(payloads) - len(now)
    assert found["totals"]["lost_records"] >= countable
    assert blob.read_bytes() == PAGE and not found["leftovers"]
