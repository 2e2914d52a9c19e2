"""Files that were nearly shards are named for what went wrong, and advice can be followed."""

import re
import struct
import time

import pytest
from driver import cli, report
from kit import compress, example, examples, field, flip, frame, rot, shard, spoil, write

PAYLOADS = examples(100)
CLEAN = shard(PAYLOADS)


def framed(before, after=b""):
    return b"".join(before(len(payload)) + payload + after for payload in PAYLOADS)


NEAR_MISSES = [
    ("wrong_crcs", framed(lambda n: struct.pack("<QI", n, 0), bytes(4))),
    ("wrong_crcs", framed(lambda n: struct.pack("<QI", n, 12345), b"crc!")),
    ("wrong_crcs", framed(lambda n: frame(bytes(n))[:12], bytes(4))),
    ("wrong_crcs", framed(lambda n: struct.pack("<Q", n))),
    ("bare_example", PAYLOADS[0]),
    ("bare_example", example(image=bytes(range(256)) * 999)),
    ("bare_example", b"".join(PAYLOADS)),
    ("text_mode", CLEAN.replace(b"\n", b"\r\n")),
    ("text_mode", CLEAN.decode("utf-8", "replace").encode()),
    ("text_mode", CLEAN.decode("latin-1").encode()),
    ("text_mode", shard([b"plain", *PAYLOADS]).replace(b"\n", b"\r\n")),
]


@pytest.mark.parametrize(("content", "raw"), NEAR_MISSES, ids=[key for key, _ in NEAR_MISSES])
def test_a_near_miss_is_named(tf2, data, content, raw):
    write(data, {"a.tfrecord": raw})
    assert "DataLossError" in tf2.read(data / "a.tfrecord")[1]
    assert report(data, "--allow-empty")["files"][0]["content"] == content


def test_the_parts_of_a_split_file_are_named(data):
    for stem, whole in (("a.tfrecord.a", CLEAN), ("b.gz.a", compress(CLEAN, "gzip"))):
        parts = [whole[at : at + 4000] for at in range(0, len(whole), 4000)]
        write(data, {stem + letter: part for letter, part in zip("abcdefg", parts, strict=False)})
    write(data, {"cut-0": CLEAN[:4000], "cut-1": CLEAN[:4000]})
    for file in report(data)["files"]:
        assert (file["content"] == "split_part") != file["path"].startswith("cut")


def test_another_message_type_is_named(data):
    write(data, {"a": shard([field(1, b"/id/midi/%d" % n) + field(2, b"x.mid") for n in range(9)])})
    text = cli("report", data, "--check-example", code=3).stdout
    assert "intact, but are of another message type" in text and "key" not in text


@pytest.mark.parametrize("command", ["index", "report"])
@pytest.mark.parametrize(
    ("name", "raw", "words"),
    [
        ("corpus.txt.gz", compress(b"some text\n" * 99, "gzip"), "text, compressed"),
        ("logs/events", spoil(PAYLOADS[:3], 0, 1, 2), "every record is damaged"),
        ("photo.png", b"\x89PNG\r\n", "an image"),
    ],
    ids=["text", "damaged", "image"],
)
def test_a_source_with_no_records_names_its_files(data, command, name, raw, words):
    result = cli(command, write(data, {name: raw}), code=3)
    for text in (result.stdout, result.stderr):
        assert re.search(f"{name}: .*{words}", text) and "Nothing is lost" not in text
    assert report(data, code=3)["totals"]["lost_bytes"] == len(raw) * ("damaged" in words)


def test_companions_get_no_advice(data):
    files = {"label_map.pbtxt": b"item {}", "dataset_info.json": b"{}", "features.json": b"{}"}
    write(data, {"a": CLEAN, "_SUCCESS": b"", "label.labels.txt": b"cat", **files})
    assert [file["advice"] for file in report(data)["files"]] == [""] * 6
    for command in ("index", "report"):
        assert not re.search("label|json|SUCCESS", cli(command, data).stdout)


@pytest.mark.usefixtures("no_parity")
def test_a_verdict_says_how_old_it_is(data, tmp_path):
    write(data, {"a": CLEAN})
    assert "--rescan" not in cli("index", data).stdout
    rot(data / "a", 50)
    cli("publish", data, tmp_path / "out")
    frozen = ["--index", tmp_path / "out", "--frozen"]
    for args, advice in (
        (["index", data], "use --rescan"),
        (["report", data], "use --rescan"),
        (["export", data, tmp_path / "export"], "use --rescan"),
        (["index", data, *frozen], "use `tfrecordfs publish --rescan`"),
    ):
        text = cli(*args).stdout
        assert re.search(rf"oldest scan was on {time.strftime('%Y')}-.*{advice}", text)
    assert "Lost: 1 record (" in cli("index", data, "--rescan").stdout


def test_a_suggested_flag_is_taken_by_its_command_or_names_another(data, tmp_path):
    write(data, {"a-0": compress(flip(CLEAN, 50), "gzip"), "a-1": CLEAN})
    cli("publish", data, tmp_path / "out")
    for code, command, *args in (
        (0, "index", data),
        (0, "report", data),
        (0, "publish", data, tmp_path / "out"),
        (1, "publish", data, tmp_path / "other", "--index", tmp_path / "out"),
        (3, "cat", data / "a-0", "--max-loss", "0"),
    ):
        result, taken = cli(command, *args, code=code), cli(command, "--help").stdout
        for line in (result.stdout + result.stderr).splitlines():
            foreign = [flag for flag in re.findall(r"--[a-z-]+", line) if flag not in taken]
            assert not foreign or re.search(f"(`|: )tfrecordfs (?!{command})", line), line


def test_text_from_records_is_bounded(data):
    write(data, {"a": shard([example(**{"k" * 99_999: 1, "filename": b"x" * 3_000_000})])})
    assert len(cli("report", data, "--require-feature", "id", code=3).stdout) < 2000
