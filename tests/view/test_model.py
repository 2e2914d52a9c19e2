"""The scanner and the view against a naive model, under seeded random damage."""

import io
import os
import random
import struct
import zlib
from contextlib import closing, suppress
from functools import reduce
from itertools import accumulate, pairwise

import pytest
from inprocess import indexed, read, scanned_alone, view_of
from kit import (
    compress,
    flip,
    frame,
    header,
    inflate,
    is_subsequence,
    overwrite,
    parse,
    shard,
    texts,
    write,
)

from tfrecordfs.index.build import spans
from tfrecordfs.index.build.pipe import Pipe
from tfrecordfs.index.records.patches import INFLATED
from tfrecordfs.index.storage.map_blocks import patches_of

pytestmark = pytest.mark.slow


def model(data):
    """Try every offset. Plainly right, as long as no payload holds records of its own."""
    payloads, at = [], 0
    while at + 16 <= len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        payload = data[at + 12 : at + 12 + length] if length < len(data) else None
        if payload is not None and data[at : at + 16 + length] == frame(payload):
            payloads.append(payload)
            at += 16 + length
        else:
            at += 1
    return payloads


def with_framing(data, patch):
    """Tests of their own show that a patch is right. Here it must be no more than framing."""
    assert len(patch.data) == 1 or patch.data == header(int.from_bytes(patch.data[:8], "little"))
    return overwrite(data, patch.offset % INFLATED, patch.data)


def damaged(rng):
    sizes = rng.choice([(0, 0), (0, 20), (48, 48), (10, 300), (500, 3000)])
    data = shard(rng.randbytes(rng.randint(*sizes)) for _ in range(rng.randint(1, 40)))
    for _ in range(rng.randint(0, 4)):
        at = rng.randrange(len(data) or 1)
        size = rng.choice([1, 4, 12, 64, rng.randint(1, 4096)])
        head, rest = data[:at], data[at:]
        data = rng.choice(
            [
                flip(data, at, rng.randrange(8)) if data else data,
                head + bytes(len(rest[:size])) + rest[size:],
                head + rng.randbytes(size) + rest[size:],
                head + rng.randbytes(size) + rest,
                head + rest[size:],
                rest,
                head,
                head + bytes(len(rest)),
                head + shard(rng.randbytes(rng.randint(*sizes)) for _ in range(5)),
                head + header(1 << 40) + rest,
            ]
        )
    return data


def read_randomly(file, rng):
    """The whole file, fetched in shuffled pieces."""
    cuts = sorted({0, file.size, *(rng.randint(0, file.size) for _ in range(6))})
    buffer = memoryview(bytearray(file.size))
    for start, stop in rng.sample(list(pairwise(cuts)), len(cuts) - 1):
        assert file.read_into(buffer[start:stop], start) == stop - start
    assert file.read_into(memoryview(bytearray(9)), file.size) == 0
    return bytes(buffer)


@pytest.mark.parametrize("stored", ["none", "gzip", "zlib"])
@pytest.mark.parametrize("served", ["keep", "none", "gzip", "zlib"])
def test_the_view_serves_what_the_model_finds(data, stored, served):
    rng = random.Random(stored + served)
    contents = {f"{number}.tfrecord": damaged(rng) for number in range(150)}
    write(data, {name: compress(raw, stored) for name, raw in contents.items()})
    with view_of(data, allow_loss=["*"], encoding=served) as view:
        files = {file.path: file for file in view.reload().files}
        for name, raw in contents.items():
            patches = patches_of(view.contents.catalog.rows[name], view.dataset.map_block)
            expected = model(reduce(with_framing, patches, raw))
            with closing(view.open(name)) as file:
                got = read_randomly(file, rng)
            plain = got and inflate(got, stored if served == "keep" else served)
            assert plain == shard(expected), name
            assert files[name].records == len(expected)
            if expected:
                assert len(plain) + sum(skip.length for skip in files[name].skipped) == len(raw)


def damaged_after_compressing(rng, encoding):
    """What was written, and a compressed file of it that was damaged afterwards."""
    pool = rng.choice([texts(rng.randint(20, 600)), [b"%05d" % n for n in range(2000)]])
    written = pool + rng.sample(pool, rng.choice([0, 5]))
    cuts = [0, *sorted(rng.sample(range(len(written)), rng.choice([0, 0, 3]))), len(written)]
    level = rng.choice([0, 1, 6, 9])
    whole = b"".join(compress(shard(written[a:b]), encoding, level) for a, b in pairwise(cuts))
    at, size = rng.randrange(len(whole)), rng.choice([8, 64, 512, 4096])
    return written, rng.choice(
        [
            flip(whole, at, rng.randrange(8)),
            overwrite(whole, at, bytes(size)),
            overwrite(whole, at, b"\xff" * size),
            overwrite(whole, at, rng.randbytes(size)),
            overwrite(whole, at, bytes(len(whole))),
            whole[:at] + whole[at + size :],
            whole[:at],
            whole[:at] + whole,
        ]
    )


def before_the_damage(content, encoding, written):
    """The records that zlib itself gives before anything goes wrong."""
    plain, inflater = b"", None
    with suppress(zlib.error):
        for at in range(0, len(content), 16):
            piece = content[at : at + 16]
            while piece:
                if inflater is None or inflater.eof:
                    inflater = zlib.decompressobj(31 if encoding == "gzip" else 15)
                plain += inflater.decompress(piece)
                piece = inflater.unused_data
    good = len(os.path.commonprefix([plain, shard(written)]))
    ends = accumulate(len(frame(payload)) for payload in written)
    return written[: sum(end <= good for end in ends)]


@pytest.mark.parametrize("encoding", ["gzip", "zlib"])
def test_damaged_compressed_bytes_give_a_subsequence_of_what_was_written(data, encoding):
    rng = random.Random(encoding)
    cases = {f"{n}.tfrecord": damaged_after_compressing(rng, encoding) for n in range(100)}
    write(data, {name: content for name, (_, content) in cases.items()})
    with view_of(data, allow_loss=["*"], encoding="none") as view:
        files = view.reload().files
        for name, (written, content) in cases.items():
            piped = b"".join(Pipe(io.BytesIO(content)).chunks(lambda _: None))
            least = before_the_damage(content, encoding, written)
            for found in map(parse, (read(view, name), piped)):
                assert is_subsequence(found, written) and found[: len(least)] == least, name
    assert sum(any(skip.reason == "copy" for skip in file.skipped) for file in files) > 8
    for file in files:
        lost = len(cases[file.path][0]) - file.records
        assert file.skipped or not lost, file
        assert file.uncounted_loss or file.lost_records == lost, file


@pytest.mark.parametrize("span", [64, 1000])
def test_sharing_a_shard_among_workers_changes_nothing(data, monkeypatch, span):
    monkeypatch.setattr(spans, "SPAN", span)
    rng = random.Random(span)
    contents = {f"{number}.tfrecord": damaged(rng) for number in range(30)}
    contents["nesting.tfrecord"] = shard(shard([b"inner"] * size) for size in range(40))
    write(data, contents)
    rows = indexed(data, jobs=3).catalog.rows
    for name in contents:
        alone = scanned_alone(data / name, name)
        is_same = (rows[name].identity, rows[name].parity) == (alone.identity, alone.parity)
        assert is_same or (rows[name].patches and rows[name].records > alone.records)
    assert rows["nesting.tfrecord"].records == 40
