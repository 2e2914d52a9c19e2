"""Compressed shards, judged by both TensorFlows and by gzip."""

import gzip
import os
import random
import re
import subprocess
import zlib

import pytest
from driver import cli, digests, report, status
from kit import (
    MIB,
    SAMPLES,
    compress,
    examples,
    flip,
    inflate,
    needs_samples,
    parse,
    raises_eio,
    rot,
    shard,
    spoil,
    start_of,
    without,
    write,
)

PAYLOADS = examples(3000)
CLEAN = shard(PAYLOADS)
HALF = start_of(PAYLOADS, 1500)
FIRST, SECOND = compress(CLEAN[:HALF], "gzip"), compress(CLEAN[HALF:], "gzip")


def unclosed(data, encoding):
    return compress(data, encoding, close=False)


def case(encoding, content, kept, reason, fails_on=("tf1", "tf2")):
    return pytest.param(
        encoding, content, kept, reason, fails_on, id=f"{encoding}-{reason}-{len(content)}"
    )


def both(make, *rest):
    return [case(encoding, make(encoding), *rest) for encoding in ("gzip", "zlib")]


@pytest.mark.parametrize(
    ("encoding", "content", "kept", "reason", "fails_on"),
    [
        *both(lambda e: unclosed(CLEAN[: HALF + 20], e), PAYLOADS[:1500], "unclosed_stream"),
        *both(lambda e: flip(flip(compress(CLEAN, e), -1), -2), PAYLOADS, "bad_trailer"),
        *both(lambda e: b"!" + compress(CLEAN, e)[1:], PAYLOADS, "bad_stream_header"),
        *both(lambda e: compress(spoil(PAYLOADS, 0, 9), e), without(PAYLOADS, 0, 9), "bad_payload"),
        *both(lambda e: unclosed(CLEAN[:HALF], e) + b"\xff" * 50, PAYLOADS[:1500], "bad_deflate"),
        case("gzip", FIRST + b"trailing junk", PAYLOADS[:1500], "trailing_data", ["tf2"]),
        case("gzip", FIRST + bytes(512) + SECOND, PAYLOADS, "trailing_data"),
        case("gzip", FIRST + SECOND, PAYLOADS, None, ["tf1"]),
        case("gzip", FIRST + compress(b"", "gzip") + SECOND, PAYLOADS, None, ["tf1"]),
        case("gzip", unclosed(CLEAN[:HALF], "gzip") + SECOND, PAYLOADS, "bad_deflate"),
        case("gzip", FIRST[5000:] + SECOND, PAYLOADS[1500:], "bad_stream_header"),
        case("zlib", zlib.compress(CLEAN[:HALF]) + zlib.compress(CLEAN[HALF:]), PAYLOADS, None),
    ],
)
def test_salvage(tf1, tf2, data, mount, encoding, content, kept, reason, fails_on):
    write(data, {"a.tfrecord": content})
    served = mount(data, "--allow-loss", "*") / "a.tfrecord"
    for name, tf in (("tf1", tf1), ("tf2", tf2)):
        if name in fails_on:
            assert tf.read(data / "a.tfrecord", encoding=encoding) != (digests(kept), None)
        assert tf.read(served, encoding=encoding) == (digests(kept), None)
    assert inflate(served.read_bytes(), encoding) == shard(kept)
    if encoding == "gzip":
        subprocess.run(["gzip", "-t", served], check=True, timeout=30)
    (file,) = report(data)["files"]
    assert (file["encoding"], file["records"]) == (encoding, len(kept))
    assert reason in [skip["reason"] for skip in file["skipped"]] if reason else not file["skipped"]
    if reason in ("bad_deflate", "unclosed_stream"):
        assert file["uncounted_loss"] and re.search(
            "at least|about|unknown number", mount.result.stdout
        )


@pytest.mark.usefixtures("no_parity")
def test_an_intact_stream_is_served_as_it_is_and_checked(tf, data, mount):
    with gzip.open(data / "any name", "wb") as file:  # this header holds a file name
        file.write(CLEAN)
    write(data, {"other": compress(CLEAN, "zlib")})
    point = mount(data)
    assert "--encoding none" in mount.result.stdout
    assert (point / "any name").read_bytes() == (data / "any name").read_bytes()
    assert tf.read(point / "other", encoding="zlib") == (digests(PAYLOADS), None)
    point = mount(data, "--on-damage", "fail")
    rot(data / "other", 5000)
    with raises_eio():
        (point / "other").read_bytes()
    assert status(point)["substituted_records"] == 0


@pytest.mark.parametrize(
    ("wanted", "complaint"),
    [("none", "corrupted record at 0"), ("gzip", "header check"), ("zlib", "header check")],
)
def test_a_set_that_mixes_encodings_is_served_in_one(tf, data, mount, wanted, complaint):
    encodings = ("gzip", "none", "zlib")
    write(data, {f"part-{n}": compress(CLEAN, encoding) for n, encoding in enumerate(encodings)})
    write(data, {"part-3.tfrecord": b"", "part-4.tfrecord": compress(b"", "gzip")})
    assert complaint in tf.read(data / "part-*", encoding=wanted)[1]
    mount(data, "--allow-empty")
    assert "mixes encodings" in mount.result.stdout and "--encoding" in mount.result.stdout
    point = mount(data, "--encoding", wanted, "--allow-empty")
    assert tf.read(point / "part-*", encoding=wanted) == (digests(PAYLOADS) * 3, None)


BIG = shard(examples(3000, (0, 16_000)) + examples(1, 3 * MIB))


@pytest.mark.parametrize(("encoding", "tail"), [("none", b""), ("gzip", b"x"), ("zlib", b"")])
def test_seeks_are_correct(data, mount, encoding, tail):
    write(data, {"a": compress(BIG, "gzip", level=1) + tail})
    whole = (mount(data, "--encoding", encoding) / "a").read_bytes()
    assert inflate(whole, encoding) == BIG
    rng = random.Random(0)
    with open(mount(data, "--encoding", encoding) / "a", "rb") as file:
        for at in [len(whole) - 6, *(rng.randrange(len(whole)) for _ in range(30))]:
            assert os.pread(file.fileno(), 70_000, at) == whole[at : at + 70_000]


@needs_samples
@pytest.mark.parametrize("damaged", [False, True])
def test_the_public_samples(tf, data, mount, damaged):
    rows = [line.split("\t") for line in (SAMPLES / "SOURCES.tsv").read_text().splitlines()[1:]]
    expected = {}
    for name, *_, encoding, count in (row for row in rows if row[-1] != "-"):
        content = (SAMPLES / name).read_bytes()
        payloads = parse(inflate(content, encoding))
        assert len(payloads) == int(count)
        if damaged:
            content, payloads = (
                compress(spoil(payloads, 1), encoding)[:-1],
                payloads[:1] + payloads[2:],
            )
            payloads = payloads[:-1] if encoding == "none" else payloads
        write(data, {name: content})
        expected[name] = encoding, payloads
    point = mount(data, *["--allow-loss=*"] * damaged)
    for name, (encoding, payloads) in expected.items():
        assert bool(tf.read(data / name, encoding=encoding)[1]) == damaged
        assert tf.read(point / name, encoding=encoding) == (digests(payloads), None)


@pytest.mark.parametrize(
    "ruin", [lambda gz: flip(flip(gz, 12), 12, 1), lambda gz: bytes(512) + gz[512:]]
)
def test_records_in_the_stored_blocks_of_a_ruined_stream_are_served_as_gzip(tf, data, mount, ruin):
    payloads = [random.Random(number).randbytes(3000) for number in range(100)]
    write(data, {"a.gz": ruin(compress(shard(payloads), "gzip", level=0))})
    records, error = tf.read(mount(data) / "a.gz", encoding="gzip")
    assert error is None and len(records) > 90 and set(records) < set(digests(payloads))
    assert report(data)["files"][0]["encoding"] == "gzip"


@pytest.mark.parametrize("zeroed", [512, 4096, 10_000])
def test_later_members_survive_a_zeroed_head(data, zeroed):
    members = [compress(shard([b"%d" % n * 99 for n in range(m, 9000, 2)]), "gzip") for m in (0, 1)]
    content = bytes(zeroed) + b"".join(members)[zeroed:]
    write(data, {"a.tfrecord": content})
    for name in ("-", data / "a.tfrecord"):
        served = cli("cat", name, input=content, text=False).stdout
        assert inflate(served, "gzip") == inflate(members[1], "gzip")


def test_a_cut_is_never_passed_off_as_no_loss(data):
    write(data, {"a": unclosed(CLEAN[:HALF], "gzip")})
    assert "More may be missing from the end of 1 shard" in cli("index", data).stdout
    assert "from the end of a," in cli("index", data, "--max-loss", 0, code=3).stderr
    for name in (data / "a", "-"):
        cli("cat", name, "--max-loss", 0, input=(data / "a").read_bytes(), text=False, code=3)
