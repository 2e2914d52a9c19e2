"""Files without records are named for what they are, with a next step."""

import bz2
import io
import lzma
import struct
import tarfile

import pytest
from driver import cli, report
from inprocess import indexed, scanned_alone
from kit import compress, examples, flip, shard, spoil, write, zipped

PAYLOADS = examples(20, 500)
CLEAN = shard(PAYLOADS)


def tarred(form=tarfile.GNU_FORMAT):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=form) as archive:
        member = tarfile.TarInfo("train.tfrecord")
        member.size = len(CLEAN)
        archive.addfile(member, io.BytesIO(CLEAN))
    return out.getvalue()


def hadoop_snappy():
    import pyarrow

    block = pyarrow.compress(CLEAN, "snappy", asbytes=True)
    return struct.pack(">II", len(CLEAN), len(block)) + block


def zstd():
    import pyarrow

    return pyarrow.compress(CLEAN, "zstd", asbytes=True)


CASES = [
    ("lfs_pointer", b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n"),
    ("html", b"\xef\xbb\xbf<!-- proxy -->\n<HTML><body>Sign in"),
    ("xml_error", b"<?xml version='1.0'?><Error><Code>AccessDenied</Code></Error>"),
    ("json", b' {\n  "error": 404}'),
    ("text", b"x^2 is a zlib header, by chance\n"),
    ("text", "étiquette\n".encode()),
    ("npy", b"\x93NUMPY\x01\x00v\x00{'descr'"),
    ("ds_store", b"\0\0\0\x01Bud1\0\0\x10\0" + bytes(99)),
    ("empty", b""),
    ("zeros", bytes(100_000)),
    ("unknown", bytes(100_000) + b"\x01"),
    ("cut_short", CLEAN[:100]),
    ("cut_short", compress(CLEAN, "gzip")[:200]),
    ("damaged", spoil(PAYLOADS[:2], 0, 1)),
    ("compressed", compress(b"a,b\n1,2\n", "gzip")),
]
PACKED = [
    ("zip", zipped("train.tfrecord", CLEAN)),
    ("tar", tarred()),
    ("tar", tarred(tarfile.PAX_FORMAT)),
    ("tar", compress(tarred(), "gzip")),
    ("bzip2", bz2.compress(CLEAN)),
    ("xz", lzma.compress(CLEAN)),
    ("zstd", zstd()),
    ("snappy_hadoop", hadoop_snappy()),
    ("compressed_twice", compress(compress(CLEAN, "gzip"), "gzip")),
]


@pytest.mark.parametrize(("suffix", "kind"), [(".tfrecord", "unusable"), (".bin", "other")])
def test_each_is_named(data, suffix, kind):
    cases = {f"{number:02}{suffix}": case for number, case in enumerate(CASES + PACKED)}
    write(data, {"good": CLEAN, **{name: content for name, (_, content) in cases.items()}})
    files = report(data, "--allow-empty")["by_path"]
    assert [(files[name]["kind"], files[name]["content"]) for name in cases] == [
        ("unusable" if content in ("cut_short", "damaged") else kind, content)
        for content, _ in cases.values()
    ]
    text = cli("report", data, "--allow-empty", "--all").stdout
    for name in cases:
        assert files[name]["advice"] and f"{name}: {files[name]['diagnosis']}; " in text


def test_other_formats_are_never_called_corrupt(tf2, data):
    write(data, {"good": CLEAN, **{f"{n}.tfrecord": case[1] for n, case in enumerate(PACKED)}})
    tf2.ask("write_snappy", source=data / "good", path=data / "99.tfrecord")
    assert "corrupted record at 0" in tf2.read(data / "99.tfrecord")[1]
    files = report(data, code=3)["by_path"]
    assert files["99.tfrecord"]["content"] == "snappy"
    assert {skip["reason"] for file in files.values() for skip in file["skipped"]} == {
        "other_format"
    }
    text = cli("report", data, code=3).stdout.replace(str(data), "")
    assert "SNAPPY" in text and "corrupt" not in text and "damaged" not in text


@pytest.mark.parametrize("floats", [100, 100_000], ids=["small records", "large records"])
def test_a_snapshot_in_snappy_passes_only_if_it_is_intact(tf2, data, floats):
    elements = 300_000 // floats
    tf2.ask("write_snapshot", path=data / "cache", elements=elements, floats=floats)
    (path,) = write(data, {"good.tfrecord": CLEAN}).glob("cache/*/*/*/*.snapshot")
    name, whole = str(path.relative_to(data)), path.read_bytes()
    row = scanned_alone(path, name)
    assert (row.content, row.listed_records, row.lost) == ("snappy", 2 * elements, 0)
    cli("check", data)
    second_block = 4 + int.from_bytes(whole[:4], "big")
    places = [0, 3, 4, 9, 20, second_block + 1, second_block + 9, len(whole) // 2, len(whole) - 1]
    for content in [*(flip(whole, at) for at in places), whole[:-1], whole[:30], whole + b"\0"]:
        path.write_bytes(content)
        assert indexed(data, rescan=True).report.totals.lost_bytes == len(content)
    assert report(data, "--allow-empty")["by_path"][name]["content"] == "damaged_snappy"
    cli("check", data, code=3)


def test_the_index_of_a_checkpoint_is_named(tf2, data):
    tf2.ask("write_checkpoint", path=data / "model")
    assert scanned_alone(data / "model.index").content == "checkpoint_index"


@pytest.mark.parametrize("encoding", ["gzip", "zlib"])
def test_an_empty_stream_is_an_empty_shard_only_among_fellows(data, encoding):
    files = {f"train-{n}.tfr": compress(shard(PAYLOADS[n * 10 :][:10]), encoding) for n in range(3)}
    found = report(write(data, {**files, "notes": compress(b"", encoding)}))["by_path"]
    assert [(found[name]["kind"], found[name]["lost_bytes"]) for name in files] == [
        ("shard", 0)
    ] * 3
    assert (found["notes"]["kind"], found["notes"]["content"]) == ("other", "compressed")
    cli("check", data, "--allow-empty")


def test_junk_before_a_record_is_not_taken_for_snappy(data):
    write(data, {"a": b"\x11\x22\x33\x44\x55\x60" + CLEAN, "b": b"junkjunk\x55\x60" + CLEAN})
    assert [file["records"] for file in report(data)["files"]] == [20, 20]


def test_partial_downloads(data):
    write(data, {"a.tfrecord.part": CLEAN[:-9], "b.tfrecord.crdownload": CLEAN[:9]})
    assert [file["diagnosis"] for file in report(data)["files"]] == ["a partial download"] * 2


def test_lookalikes_of_shards_pass_through(data, mount):
    files = {
        "._a.tfrecord": b"\0\x05\x16\x07\0\x02\0\0Mac OS X",
        "ckpt/model.data-00000-of-00001": bytes(range(200)),
        "ckpt/model.index": b"\0\0\x06\x08\x01\x1a\x02",
    }
    point = mount(write(data, {"a.tfrecord": CLEAN, **files}))
    assert {name: (point / name).read_bytes() for name in files} == files


def test_missing_shards_and_new_counts(data):
    write(data, {f"train-{n:05}-of-00005.gz": CLEAN for n in (0, 1, 4)})
    write(data, {f"one-based-{n}-of-3": CLEAN for n in (1, 2, 3)})
    write(data, {"val-00000-of-00001": spoil(PAYLOADS, 3)})
    found = report(data)
    assert found["missing"] == ["train-00002-of-00005.gz", "train-00003-of-00005.gz"]
    assert [(each["name"], each["records"]) for each in found["sets"]] == [
        ("one-based-#-of-#", 60),
        ("train-#-of-#.gz", 60),
        ("val-00000-of-00001", 19),
    ]
    summary = cli("index", data).stdout
    assert "train-00002-of-00005.gz: missing from its series" in summary
    assert "The set val-00000-of-00001 has 19 valid records" in summary
    assert cli("report", data, "--damaged").stdout.split() == [
        *found["missing"],
        "val-00000-of-00001",
    ]
    assert report(data, "--exclude", "train-0000[0-3]*")["missing"] == []


def test_a_partial_download_beside_the_finished_file_is_no_shard(data, mount):
    names = [f"train-0000{n}-of-00003" for n in range(3)]
    write(data, {**dict.fromkeys(names, CLEAN), names[1] + ".part": CLEAN[:-9]})
    assert sorted(path.name for path in mount(data).iterdir()) == names
    (data / names[1]).unlink()
    assert report(data)["missing"] == [names[1]]
