"""Bringing an index up to date: what is scanned, what is forgotten, and what heals."""

import os
import shutil
from contextlib import closing

import pytest
from inprocess import dataset_of, indexed, published, scanned_alone
from kit import MIB, examples, shard, spoil, write

from tfrecordfs.index.build import schedule, spans
from tfrecordfs.index.storage.stores import WorkingStore

PAYLOADS = examples(20)
FILES = {"train/a-0": shard(PAYLOADS), "train/a-1": spoil(PAYLOADS, 1), "val/b": shard(PAYLOADS)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("away", "leaves", "options", "forgotten"),
    [
        (["train", "val"], {}, {}, 0),
        (["train", "val"], {}, {"allow_empty": True}, 0),
        (["train", "val"], {"NOT_MOUNTED": b""}, {}, 0),
        (["train/a-0", "train/a-1"], {}, {}, 0),
        (["val"], {}, {"max_loss": 0}, 0),
        (["val"], {}, {"exclude": ["val"]}, 0),
        (["val"], {}, {}, 1),
        (["train/a-0"], {}, {}, 1),
    ],
    ids=[
        "empty",
        "empty, and allowed",
        "no records",
        "one empty folder",
        "too much loss",
        "excluded",
        "a folder is gone",
        "a file is gone",
    ],
)
def test_what_a_run_forgets(data, tmp_path, away, leaves, options, forgotten):
    indexed(write(data, FILES))
    moves = [(data / name, tmp_path / f"away-{number}") for number, name in enumerate(away)]
    for here, there in moves:
        here.rename(there)
    indexed(write(data, leaves), **options)
    for here, there in moves:
        there.rename(here)
    assert indexed(data).catalog.scanned == forgotten


def lose_map_blocks(source, folder):
    """Leaves rows that name map blocks which are not there."""
    with dataset_of(source, folder) as dataset:
        rows = list(dataset.update().catalog.rows.values())
    shutil.rmtree(folder)
    with closing(WorkingStore(str(folder), b"", str(source))) as store:
        for row in rows:
            store.put(row)
        store.commit()


def test_lost_map_blocks_come_back_for_a_report(data, tmp_path, caplog):
    truth = indexed(write(data, FILES)).report.files
    lose_map_blocks(data, tmp_path / "index")
    assert indexed(data, tmp_path / "index").report.files == truth
    assert "lacks the records of train/a-1" in caplog.text
    caplog.clear()
    assert indexed(data, tmp_path / "index").report.files == truth and not caplog.text


def test_lost_map_blocks_come_back_for_publishing(data, tmp_path):
    lose_map_blocks(write(data, FILES), tmp_path / "index")
    with dataset_of(data, tmp_path / "index") as dataset:
        dataset.publish(dataset.update().catalog, str(tmp_path / "healed"))
    with dataset_of(data, tmp_path / "healed", frozen=True) as dataset:
        row = dataset.update().catalog.rows["val/b"]
        assert dataset.map_block(row, row.map_blocks)


def test_an_index_that_is_deleted_during_a_scan_ends_up_whole(data, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SPAN", 10_000)
    monkeypatch.setattr(schedule, "_COMMIT_BYTES", 0)
    write(data, {"a": shard(PAYLOADS), "b": spoil(examples(500), 0, 499)})
    deleted = []

    def delete_half_way(label, done, total):
        if done > total / 2 and not deleted:
            deleted.append(shutil.rmtree(tmp_path / "index"))

    with dataset_of(data, tmp_path / "index", jobs=1) as dataset:
        files = dataset.update(delete_half_way).report.files
    again = indexed(data, tmp_path / "index")
    assert deleted and [len(file.skipped) for file in files] == [0, 2]
    assert again.report.files == files and again.catalog.scanned == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_over_some_files_looks_at_no_others(data, tmp_path, monkeypatch, frozen):
    write(data, FILES)
    folder = published(data, tmp_path / "published") if frozen else None
    real = os.listdir
    monkeypatch.setattr(
        os, "listdir", lambda at: pytest.fail("listed") if type(at) is int else real(at)
    )
    with dataset_of(data, folder, frozen=frozen) as dataset:
        catalog = dataset.update(only=["train/a-1"]).catalog
    assert [(row.path, row.records) for row in catalog.rows.values()] == [("train/a-1", 19)]
    assert not catalog.failures


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("change", ["rewrite", "append"])
def test_a_file_that_changes_during_its_scan(data, monkeypatch, split, change):
    old, new = shard(examples(300, 10_000)), shard(examples(300, 10_000, first=500))
    path = write(data, {"a.tfrecord": old}) / "a.tfrecord"
    if split:
        monkeypatch.setattr(spans, "SPAN", MIB)
    real, changed = os.preadv, []

    def preadv(fd, buffers, offset):
        if offset > MIB and not changed:
            changed.append(True)
            with open(path, "r+b" if change == "rewrite" else "ab") as file:
                file.write(new)
        return real(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    with dataset_of(data, jobs=1) as dataset:
        row = dataset.update().catalog.rows["a.tfrecord"]
    assert changed
    settled = new if change == "rewrite" else (old + new)[: row.size]
    reference = write(data, {"reference": settled}) / "reference"
    assert row.map_blocks == scanned_alone(reference).map_blocks


def test_the_scan_of_a_large_shard_resumes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SPAN", 10_000)
    target = write(tmp_path, {"elsewhere": shard(examples(2000))}) / "elsewhere"
    (write(data, FILES) / "a.tfrecord").symlink_to(target)
    starts = []

    def recording(emit, location, row, start, guess):
        starts.append(start)
        return spans.scan_span(emit, location, row, start, guess)

    def interrupt(label, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with dataset_of(data) as dataset, pytest.raises(KeyboardInterrupt):
        dataset.update(interrupt)
    target.rename(tmp_path / "unreachable")
    indexed(data, allow_empty=True)
    (tmp_path / "unreachable").rename(target)
    monkeypatch.setattr(schedule, "scan_span", recording)
    with dataset_of(data) as dataset:
        row = dataset.update().catalog.rows["a.tfrecord"]
    assert row.records == 2000 and min(starts) > row.size / 2


def test_a_suspect_is_scanned_once_although_the_clock_has_gone_back(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schedule, "now", lambda: 1 << 50)
        row = indexed(write(data, FILES)).catalog.rows["val/b"]
    with dataset_of(data) as dataset:
        dataset.mark_suspect(row)
    assert [indexed(data).catalog.scanned for _ in range(2)] == [1, 0]


def test_a_run_over_odd_paths_says_what_it_found(data):
    (data / "link").symlink_to("nowhere")
    with dataset_of(data) as dataset:
        assert list(dataset.update(only=["link", "nul\0", "absent"]).catalog.failures) == ["link"]
