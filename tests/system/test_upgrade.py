"""Indexes that earlier releases stored open whole, with the fingerprints that those gave."""

import fcntl
import shutil
import sys
from itertools import product

import fixture_sources
import lmdb
import pytest
from driver import cli, report, status
from fixture_sources import BASIC, EXAMPLES, FULL, PAYLOADS, RESTORED, WRITTEN
from inprocess import dataset_of, read, view_of
from kit import ROOT, needs_root, offset_lines, rot, shard, without, write

from tfrecordfs.index.build import schedule, spans
from tfrecordfs.index.content.checks import Checks

FORMATS = pytest.mark.parametrize("number", [1, 2, 3])
OLD_FORMATS = pytest.mark.parametrize("number", [1, 2])
LABEL = Checks.of(False, ["label"], [])


@pytest.fixture
def stored(tmp_path):
    def stored(number, name):
        role = name.partition("-")[0]
        index = write(tmp_path / "index", {f"tfrecordfs-{role}-{number}": b""})
        shutil.copyfile(ROOT / f"tests/fixtures/format-{number}/{name}.mdb", index / "data.mdb")
        return index

    return stored


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("number", "name"),
    [*product([1, 2, 3], ["index", "published"]), (1, "published-with-batches")],
)
def test_a_stored_index_opens_whole(data, stored, mount, number, name):
    fixture_sources.make(data, BASIC)
    before = files_in(index := stored(number, name))
    args = ["--index", index, "--allow-empty", *(["--frozen"] if name != "index" else [])]
    totals = report(data, *args)["totals"]
    assert (totals["scanned_files"], totals["records"], totals["unusable_files"]) == (0, 119, 1)
    point = mount(data, *args, "--encoding", "none")
    assert (point / "plain.tfrecord").read_bytes() == shard(without(PAYLOADS, 7))
    assert (point / "stored.gz").read_bytes() == shard(PAYLOADS)
    assert status(point)["fingerprint"] == "db49f57cf759f9192715460f1cc63de8"
    if name == "index":
        assert [path.name for path in index.glob("tfrecordfs-*")] == ["tfrecordfs-index-3"]
    else:
        assert files_in(index) == before


@pytest.mark.parametrize(
    ("options", "fingerprint"),
    [
        ({}, "8a2700058c29264c9f25444fe97fa166"),
        ({"encoding": "none"}, "db49f57cf759f9192715460f1cc63de8"),
        ({"other_files": "hide"}, "ef72993cad7084eae4009bd918058c5b"),
    ],
)
def test_a_new_scan_gives_the_fingerprint_of_the_first_release(data, options, fingerprint):
    with view_of(fixture_sources.make(data, BASIC), allow_empty=True, **options) as view:
        assert view.contents.fingerprint == fingerprint


@FORMATS
@pytest.mark.parametrize(
    ("checks", "dropped", "fingerprint"),
    [
        (Checks(), [1], "dfa248c1aea4df85fd626371c0ae8d9b"),
        (LABEL, [0, 1, 10, 20], "ebf93ad847173f98493f4a577ed29e8b"),
    ],
    ids=["unchecked", "checked"],
)
def test_published_checks_and_offset_indexes(data, stored, number, checks, dropped, fingerprint):
    index = stored(number, "published-full")
    with view_of(fixture_sources.make(data, FULL), index, frozen=True, checks=checks) as view:
        assert read(view, "examples") == shard(without(EXAMPLES, *dropped))
        assert read(view, "examples.idx") == offset_lines(without(EXAMPLES, *dropped))
        assert view.contents.fingerprint == fingerprint


@FORMATS
def test_marks_checks_and_checkpoints_carry_over(data, stored, monkeypatch, number):
    index, starts = stored(number, "index-full"), []
    monkeypatch.setitem(sys.modules, "tensorflow", None)  # so that nothing can be checked again
    fixture_sources.make(data, FULL)
    for expected in (1, 0):
        with dataset_of(data, index, checks=LABEL, exclude=["unfinished"]) as dataset:
            catalog = dataset.update().catalog
        assert (catalog.scanned, catalog.records) == (expected, 26 + 27)
    record = lambda *args: starts.append(args[3]) or spans.scan_span(*args)  # noqa: E731
    monkeypatch.setattr(schedule, "scan_span", record)
    with dataset_of(data, index) as dataset:
        assert dataset.update().catalog.rows["unfinished"].records == 600
    assert min(starts) > 4096


def test_stored_patches_and_parity(data, stored, pauses):
    index = stored(3, "published-restored")
    for name in RESTORED:
        rot(fixture_sources.make(data, {name: RESTORED[name]}) / name, 70_000, b"rotten")
    with view_of(data, index, frozen=True, encoding="none") as view:
        assert [read(view, name) for name in RESTORED] == [WRITTEN] * 3


@OLD_FORMATS
def test_an_old_index_gains_parity_with_its_next_scan(data, stored, pauses, number):
    index, whole = stored(number, "index"), shard(without(PAYLOADS, 7))
    fixture_sources.make(data, BASIC)
    for rescan in (False, True):
        with view_of(data, index, allow_empty=True, rescan=rescan) as view:
            rot(data / "plain.tfrecord", len(whole) - 20)
            assert (read(view, "plain.tfrecord") == whole) == rescan
            rot(data / "plain.tfrecord", len(whole) - 20)


@OLD_FORMATS
def test_an_index_that_the_older_release_is_using_is_left_alone(data, stored, number):
    before = files_in(folder := stored(number, "index"))
    with open(folder / f"tfrecordfs-index-{number}") as marker:
        fcntl.flock(marker, fcntl.LOCK_SH)
        assert "Unmount that first" in cli("index", data, "--index", folder, code=1).stderr
    after = files_in(folder)
    assert after.keys() == before.keys() and after["data.mdb"] == before["data.mdb"]


def test_an_interrupted_upgrade_is_finished(data, stored):
    index = write(stored(1, "index"), {"tfrecordfs-index-3": b"", ".draft-copy": b"half"})
    found = report(fixture_sources.make(data, BASIC), "--index", index, "--allow-empty")
    assert found["totals"]["scanned_files"] == 0 and not (index / "tfrecordfs-index-1").exists()


@OLD_FORMATS
def test_an_old_file_under_a_new_marker_is_converted(data, stored, monkeypatch, number):
    index = stored(number, "index-full")
    (index / f"tfrecordfs-index-{number}").rename(index / "tfrecordfs-index-3")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    fixture_sources.make(data, FULL)
    with dataset_of(data, index, checks=LABEL, exclude=["unfinished"]) as dataset:
        catalog = dataset.update().catalog
    assert (catalog.scanned, catalog.records) == (1, 26 + 27)


def test_shards_that_format_2_misjudged_by_name_get_their_records_back(data, stored):
    fixture_sources.make(data, fixture_sources.CHUNKS)
    assert report(data, "--index", stored(2, "index-chunks"))["totals"]["records"] == 2 * 59


def test_the_lost_records_of_format_1_are_estimated(data, stored):
    fixture_sources.make(data, BASIC)
    with dataset_of(data, stored(1, "published"), frozen=True) as dataset:
        rows = dataset.update().catalog.rows
    assert (rows["plain.tfrecord"].lost_records, rows["plain.tfrecord"].exact) == (1, False)
    assert rows["stored.gz"].lost_records == 0


def test_cache_lists_and_removes_an_index_of_format_1(data, cache, tmp_path):
    write(cache / "old", {"tfrecordfs-index-1": bytes(data), "data.mdb": b""})
    cache.chmod(0o700)
    assert str(data) in cli("cache").stdout
    cli("cache", "remove", data)
    assert not (cache / "old").exists()


def test_publishing_over_format_1_gives_format_3_with_no_batches(data, stored):
    index = stored(1, "published-with-batches")
    cli("publish", fixture_sources.make(data, BASIC), index, "--allow-empty")
    assert sorted(files_in(index)) == ["data.mdb", "tfrecordfs-published-3"]
    with lmdb.open(str(index), readonly=True, lock=False) as env, env.begin() as txn:
        assert {key[:1] for key, _ in txn.cursor()} == {b"r", b"p", b"t"}


@needs_root
def test_a_publish_that_fails_leaves_format_1_for_its_readers(data, stored, small_disk):
    before = files_in(index := shutil.copytree(stored(1, "published"), small_disk / "index"))
    write(data, {f"{n}": shard([b"%d" % n]) for n in range(4000)})
    assert "can't publish" in cli("publish", data, index, code=1).stderr
    assert files_in(index) == before
