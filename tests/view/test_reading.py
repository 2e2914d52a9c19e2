"""The path of a healthy read: layouts, the segment cache and prefetch."""

import random
import sys
import time
from contextlib import ExitStack, closing
from itertools import product

import pytest
from inprocess import dataset_of, read, view_of
from kit import MIB, compress, examples, shard, spoil, start_of, without, write

from tfrecordfs.index.layout.layout import layout_of
from tfrecordfs.index.records import inflate
from tfrecordfs.vfs.read import cache
from tfrecordfs.vfs.read.cache import SegmentCache, SegmentReader
from tfrecordfs.vfs.read.readers import Loader

PAYLOADS = examples(30)


@pytest.mark.parametrize(
    ("stored", "tail", "served", "inflates", "wrap", "replaceable"),
    [
        ("none", b"", "none", False, "none", True),
        ("none", b"", "gzip", False, "gzip", False),
        ("gzip", b"", "gzip", False, "none", False),
        ("gzip", b"junk", "gzip", True, "gzip", False),
        ("gzip", b"", "none", True, "none", False),
        ("zlib", b"", "gzip", True, "gzip", False),
    ],
)
def test_what_a_layout_says(data, stored, tail, served, inflates, wrap, replaceable):
    write(data, {"a": (content := compress(shard(PAYLOADS), stored) + tail)})
    with dataset_of(data) as dataset:
        layout = layout_of(dataset.update().catalog.rows["a"], served, dataset.map_block)
    assert (layout.records not in (None, layout.extents), layout.wrap) == (inflates, wrap)
    assert (layout.replaceable, layout.record_map is not None) == (replaceable, stored == "none")
    assert len(layout.extents) == 1 and layout.extents[0].matches(content)


def test_a_layout_leaves_out_what_was_skipped(data):
    write(data, {"a": spoil(PAYLOADS, 10)})
    with dataset_of(data) as dataset:
        layout = layout_of(dataset.update().catalog.rows["a"], "none", dataset.map_block)
    assert list(layout.extents.offsets) == [0, start_of(PAYLOADS, 11)]
    assert list(layout.extents.starts) == [
        0,
        start_of(PAYLOADS, 10),
        len(shard(without(PAYLOADS, 10))),
    ]


def test_a_version_keeps_nothing_after_its_last_reader(data):
    with view_of(write(data, {"a": shard(PAYLOADS)})) as view:
        with closing(view.open("a")) as first:
            assert read(view, "a") == shard(PAYLOADS) and first.version.damage.readers == 1
        assert first.version.damage is None


@pytest.mark.slow
def test_requests_out_of_order_inflate_nothing_twice(data, monkeypatch):
    big = shard(examples(3000, (0, 16_000)) + examples(1, 3 * MIB))
    with view_of(write(data, {"a": compress(big, "gzip", level=1)}), encoding="none") as view:
        blocks, real = [], inflate._Cursor.next_block
        monkeypatch.setattr(
            inflate._Cursor, "next_block", lambda c: blocks.append(c.block) or real(c)
        )
        starts = sorted(
            range(0, len(big), MIB // 4), key=lambda at: at + random.Random(at).randrange(2 * MIB)
        )
        got = memoryview(bytearray(len(big)))
        with closing(view.open("a")) as file:
            for at in starts:
                file.read_into(got[at : at + MIB // 4], at)
    assert bytes(got) == big
    assert blocks == list(range(len(blocks)))


@pytest.mark.slow
def test_more_open_shards_than_fit_in_memory_inflate_nothing_twice(data, monkeypatch):
    for name in ("_HELD_LIMIT", "_LEAST_HELD"):
        monkeypatch.setattr(cache, name, 2 * MIB)
    plain = shard(examples(30, 100_000))
    write(data, dict.fromkeys("abcdef", compress(plain, "gzip", level=0)))
    with view_of(data, encoding="none") as view, ExitStack() as opened:
        files = [opened.enter_context(closing(view.open(name))) for name in "abcdef"]
        sizes, real = [], inflate._Cursor.next_block
        monkeypatch.setattr(
            inflate._Cursor, "next_block", lambda c: sizes.append(len(block := real(c))) or block
        )
        buffer = memoryview(bytearray(200_000))
        for at, file in product(range(0, len(plain), len(buffer)), files):
            assert buffer[: file.read_into(buffer, at)] == plain[at : at + len(buffer)]
    assert sum(sizes) == 6 * len(plain)


class Recording(Loader):
    starts = range(0, 4100, 100)
    sequential = True

    def __init__(self):
        self.loaded = []

    def load(self, number):
        self.loaded.append(number)
        time.sleep(0)
        return bytes(100)


@pytest.mark.slow
def test_prefetch_never_sends_a_sequential_loader_back():
    rng, interval = random.Random(0), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # the threads must interleave everywhere
    try:
        with closing(SegmentCache()) as segments:
            for _ in range(500):
                with closing(SegmentReader(segments, loader := Recording())) as reader:
                    for at in sorted(range(0, 4000, 25), key=lambda at: at + rng.randrange(200)):
                        reader.read_into(memoryview(bytearray(25)), at)
                assert loader.loaded == list(range(40))
    finally:
        sys.setswitchinterval(interval)
