"""Offset indexes that are served in place of those which no longer fit."""

import os
import random

import pytest
from inprocess import dataset_of, read, view_of
from kit import MIB, examples, offset_lines, replace, shard, spoil, without, write

from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.steps.exporter import Export
from tfrecordfs.vfs.view import contents

PAYLOADS = examples(100)


@pytest.mark.parametrize("seed", range(6))
def test_the_size_is_that_of_the_lines(data, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 83, 84, 983, 984, 99_990, MIB]) for _ in range(40)]
    payloads, listed = (
        [bytes(size) + b"!" * (n % 2) for n, size in enumerate(sizes)],
        40 - seed % 2 * 9,
    )
    bad = rng.sample(range(1, 40, 2), 3)
    write(data, {"a": spoil(payloads, *bad), "a.idx": offset_lines(payloads[:listed])})
    expected = offset_lines(without(payloads[:listed], *bad))
    with view_of(data) as view:
        assert view.lookup("a.idx").size == len(expected) and read(view, "a.idx") == expected


@pytest.fixture
def source(data):
    files = {name: spoil(PAYLOADS[n:], 3) for n, name in enumerate("abc")}
    indexes = {f"idx/{name}.idx": offset_lines(PAYLOADS[n:]) for n, name in enumerate("abc")}
    return write(data, files | indexes)


def test_a_lookup_never_reads_the_index(source, monkeypatch):
    """So one `stat` can't hold up the others, or fail because the index is damaged."""
    with view_of(source) as view:
        monkeypatch.setattr(view.dataset.store, "map_block", lambda name: pytest.fail("it did"))
        assert view.lookup("idx/a.idx").size == len(offset_lines(without(PAYLOADS, 3)))


def test_they_outlive_damage_to_the_index(source, tmp_path):
    with view_of(source, tmp_path / "index") as view:
        os.truncate(tmp_path / "index/data.mdb", 8192)
        replace(source / "b", spoil(PAYLOADS[1:], 4))
        replace(source / "c", shard(PAYLOADS))
        assert read(view, "idx/a.idx") == offset_lines(without(PAYLOADS, 3))
        assert read(view, "b") == shard(without(PAYLOADS[1:], 4))
        assert read(view, "idx/b.idx") == offset_lines(without(PAYLOADS[1:], 4))


def test_one_follows_its_shard(source):
    with view_of(source) as view:
        before = {name: view.lookup(f"idx/{name}.idx") for name in "ab"}
        replace(source / "a", spoil(PAYLOADS[:80], 3))
        read(view, "a")
        assert (
            view.lookup("idx/a.idx") is not before["a"] and view.lookup("idx/b.idx") is before["b"]
        )
        assert read(view, "idx/a.idx") == offset_lines(without(PAYLOADS[:80], 3))


def test_an_export_works_out_the_fingerprint_once(source, tmp_path, monkeypatch):
    digests, real = [], contents.blake2b
    monkeypatch.setattr(contents, "blake2b", lambda *a, **k: digests.append(a) or real(*a, **k))
    with dataset_of(source) as dataset:
        job = Export(dataset, dataset.update(), Settings(), str(tmp_path / "out"))
        job.view.close()
    assert sum(bool(each.item.sidecar) for each in job.outputs) == 3 and len(digests) == 1
