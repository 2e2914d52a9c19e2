"""What junk, dense damage and very many other files may cost. Bytes are counted, never time."""

import os
import random
import tracemalloc

import pytest
from crc32c import crc32c
from inprocess import indexed
from kit import MIB, compress, examples, flip, frame, header, overwrite, shard, write

from tfrecordfs.index.build import spans
from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.index.records import window
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.stores import MemoryStore

SIZE = 6 * MIB + 100
RANDOM = random.Random(0).randbytes(SIZE)
TEXT = b"all work and no play\n" * (SIZE // 21)
CLEAN = shard(examples(100))
GZIP_HEADER = compress(b"", "gzip")[:10]
MAGIC = {
    "image": b"\xff\xd8\xff\xe0",
    "npy": b"\x93NUMPY\x01\x00",
    "hdf5": b"\x89HDF\r\n\x1a\n",
    "html": b"<!DOCTYPE html>",
    "xml": b"<?xml version='1.0'?>",
    "json": b'{"images": [',
    "parquet": b"PAR1",
    "zip": b"PK\x03\x04",
}


def scanned(source):
    """The snapshot of a run that starts no helper."""
    dataset = LiveDataset(Tree(str(source)), MemoryStore(), IndexOptions(jobs=2))
    try:
        return dataset.update()
    finally:
        dataset.close()


@pytest.fixture
def reads(monkeypatch):
    """The size of every read of a source file, cached or not."""
    real, sizes = os.preadv, []

    def preadv(fd, buffers, offset):
        sizes.append(done := real(fd, buffers, offset))
        return done

    monkeypatch.setattr(os, "preadv", preadv)
    return sizes


JUNK = {
    "random": lambda: RANDOM,
    "zeros": lambda: bytes(SIZE),
    "zeros, then random": lambda: bytes(SIZE) + RANDOM[:MIB],
    "text": lambda: TEXT,
    "a gzip header": lambda: GZIP_HEADER + RANDOM,
    "a zlib header": lambda: b"\x78\x9c" + RANDOM,
    "gzip": lambda: compress(RANDOM, "gzip", 0),
    "cut gzip": lambda: compress(RANDOM, "gzip", 0)[:-1000],
    "a short claim": lambda: header(100) + RANDOM,
    "a long claim": lambda: header(SIZE // 2) + RANDOM,
    "too long a claim": lambda: header(2 * SIZE) + RANDOM,
    "small": lambda: RANDOM[:100_000],
}


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz", "a.gz", "a.bin"])
@pytest.mark.parametrize("kind", JUNK)
def test_junk_is_read_at_most_twice(data, reads, monkeypatch, kind, name):
    monkeypatch.setattr(spans, "SPAN", MIB)
    (file,) = scanned(write(data, {name: JUNK[kind]()})).report.files
    searched = 2 * MIB * (kind in ("a gzip header", "a zlib header", "cut gzip"))  # for a flip
    assert not file.records and file.size <= sum(reads) <= 2 * file.size + searched + 100


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.usefixtures("no_parity")
def test_junk_in_a_shard_is_read_little_more_than_twice(data, reads, monkeypatch, where):
    monkeypatch.setattr(spans, "SPAN", 12 * MIB)
    junk = bytes(24 * MIB)
    write(data, {"a.tfrecord": junk + CLEAN if where == "before" else CLEAN + junk})
    assert scanned(data).report.totals.records == 100
    assert sum(reads) < 2 * len(junk) + 5 * MIB


@pytest.mark.parametrize("size", [20, 3000, 110_000, 3 * MIB])
def test_parity_is_made_in_the_one_pass(data, reads, size):
    content = shard(examples(1, size)) * (8 * MIB // size // (1 + (size < 100) * 9))
    assert scanned(write(data, {"a": content})).catalog.rows["a"].parity
    assert sum(reads) < len(content) + 3 * 4096


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize(
    "start", [b"", header(100), MAGIC["image"]], ids=["junk", "claim", "image"]
)
def test_one_bad_reading_does_not_make_a_shard_junk(data, monkeypatch, caplog, start, encoding):
    content = compress(start + RANDOM[:5000] + frame(b"the only record"), encoding, 0)
    real, at, fired = os.preadv, len(content) - 16, []

    def preadv(fd, buffers, offset):
        done = real(fd, buffers, offset)
        if offset <= at < offset + done and not fired:
            buffers[0][at - offset] ^= 1
            fired.append(True)
        return done

    monkeypatch.setattr(os, "preadv", preadv)
    assert scanned(write(data, {"a.tfrecord": content})).report.totals.records == 1
    assert fired and "read badly, and then well" in caplog.text


@pytest.mark.parametrize("before", [0, 1, 11, 12])
def test_the_only_header_is_found_at_the_edge_of_a_block(data, before):
    write(data, {"a.tfrecord": RANDOM[: MIB - before] + frame(b"the only record")})
    assert scanned(data).report.totals.records == 1


@pytest.mark.parametrize("name", ["a.tfrecord", "a.bin"])
@pytest.mark.parametrize("content", MAGIC)
def test_another_format_is_read_only_at_its_ends(data, reads, content, name):
    (file,) = scanned(write(data, {name: MAGIC[content] + TEXT})).report.files
    is_shard = name == "a.tfrecord"
    assert (file.content, file.lost_bytes) == (content, file.size * is_shard)
    assert sum(reads) <= (3 * MIB) * (1 + is_shard)
    if content in ("parquet", "zip") or (content in ("image", "npy", "hdf5") and not is_shard):
        assert sum(reads) <= 2 * 4096


@pytest.mark.parametrize("content", ["image", "hdf5", "html", "json"])
def test_a_shard_that_starts_like_another_format_keeps_its_records(data, content):
    page = MAGIC[content] + TEXT[:4000]
    payloads = examples(300, 10_000)
    files = {
        "overwritten-val.tfrecord": overwrite(shard(payloads), 0, page) + bytes(2 * MIB),
        "prefixed-train.tfrecord": page + TEXT[: 2 * MIB] + CLEAN,
    }
    assert [file.records for file in scanned(write(data, files)).report.files] == [299, 100]


def densely_damaged(count, sizes, faults):
    rng, records = random.Random(count), []
    for number in range(count):
        record = frame(rng.randbytes(rng.randint(*sizes)))
        records.append(DAMAGE[rng.choice(faults)](record) if number % 2 else record)
    return b"".join(records)


DAMAGE = {
    "payload": lambda record: flip(record, 20),
    "length": lambda record: flip(record, 1),
    "crc": lambda record: flip(record, 9),
    "zeroed": lambda record: overwrite(record, 0, bytes(12)),
    "cut": lambda record: record[:20] + record[25:],
    "all of it": lambda record: b"\xee" * len(record),
    "nesting": lambda record: flip(frame(record + b"-"), 9),
}


@pytest.mark.parametrize("sizes", [(100, 100), (80, 120)])
@pytest.mark.parametrize("fault", ["payload", "length", "crc", "zeroed"])
def test_dense_damage_is_read_in_bulk(data, reads, fault, sizes):
    (file,) = scanned(write(data, {"a": densely_damaged(4001, sizes, [fault])})).report.files
    lost = 2000 * (fault == "payload")
    assert (file.records, file.lost_records, file.uncounted_loss) == (4001 - lost, lost, False)
    assert len(reads) < 50


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(100, 100), (30, 120)])
@pytest.mark.parametrize("again", [0, 5000], ids=["once", "downloaded twice"])
def test_dense_damage_of_every_kind_costs_only_the_bad_records(data, sizes, again):
    content = densely_damaged(300, sizes, list(DAMAGE))
    write(data, {"a": content[:again] + content, "b": compress(content, "gzip")})
    plain, compressed = scanned(data).report.files
    assert plain.records == compressed.records == 150 + compressed.restored_records > 200


@pytest.mark.slow
@pytest.mark.parametrize("claim", ["the rest", "half", "any"])
def test_nothing_but_valid_headers_is_read_and_summed_in_linear_time(
    data, reads, monkeypatch, claim
):
    count, rng, summed = 6000, random.Random(0), []
    claims = {"the rest": lambda left: left, "half": lambda _: count // 2, "any": rng.randrange}
    lengths = (max(0, 12 * claims[claim](count - number) - 16) for number in range(count))
    write(data, {"a.tfrecord": b"".join(map(header, lengths))})

    def crc(piece, value=0):
        summed.append(len(piece))
        return crc32c(piece, value)

    monkeypatch.setattr(window, "crc32c", crc)
    assert scanned(data).report.totals.records < 10
    assert len(reads) < 100 and 0 < sum(summed) < 20_000 * count


@pytest.mark.slow
@pytest.mark.parametrize("bad", [b"x", flip(frame(b"b"), 12)], ids=["junk", "payload"])
def test_a_small_gzip_of_dense_damage_is_not_held_in_memory(data, monkeypatch, bad):
    monkeypatch.setattr(map_blocks, "_MOST_ITEMS", 500)

    def peak(count):
        write(data, {"a.tfrecord": compress((frame(b"a") + bad) * count, "gzip")})
        tracemalloc.start()
        try:
            dataset = LiveDataset(Tree(str(data)), MemoryStore(), IndexOptions(jobs=1))
            assert dataset.update().catalog.rows["a.tfrecord"].records == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak(2000), peak(12_000)
    assert many - few < 130 * 10_000


@pytest.mark.slow
def test_other_files_take_little_memory(data):
    count = 3000
    write(data, {"a.tfrecord": CLEAN, "image": MAGIC["image"]})
    for number in range(count):
        os.link(data / "image", data / f"n{number:016}.JPEG")
    indexed(data)
    tracemalloc.start()
    try:
        snapshot = indexed(data)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert snapshot.report.totals.other_files == count + 1 and held < 1200 * count
