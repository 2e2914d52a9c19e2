"""`check`, through the installed command."""

import json
import os
import shutil
import zlib

import pytest
from driver import cli
from kit import (
    ROOT,
    compress,
    example,
    examples,
    flip,
    offset_lines,
    rot,
    shard,
    write,
)

from tfrecordfs.index.judge.findings import Code

A, B, C = (f"train-{n:05}-of-00003.tfrecord" for n in range(3))
PAYLOADS = {name: examples(20, first=100 * n) for n, name in enumerate((A, B, C))}
WHOLE = {name: shard(payloads) for name, payloads in PAYLOADS.items()}


def findings(source, *flags):
    """As (code, path). The exit code has to agree with them, and each has to say what to do."""
    result = cli("check", source, *flags, "--json", code=None)
    found = json.loads(result.stdout)
    assert (result.returncode, found["passed"]) == ((3, False) if found["findings"] else (0, True))
    assert all(each["problem"] and each["fix"] for each in found["findings"])
    return [(each["code"], each["path"]) for each in found["findings"]]


def hadoop_sums(data):
    chunks = (data[at : at + 512] for at in range(0, len(data), 512))
    return b"crc\0\0\0\2\0" + b"".join(zlib.crc32(each).to_bytes(4, "big") for each in chunks)


def test_a_healthy_folder_passes_with_all_that_belongs_beside_shards(tf, data):
    beside = {
        "label_map.pbtxt": b"item { id: 1 }",
        "train_label_map.pbtxt": b"item { id: 1 }",
        "_SUCCESS": b"",
        "README.md": b"# Data",
        ".DS_Store": b"\0\0\0\x01Bud1",
        f".{A}.crc": hadoop_sums(WHOLE[A]),
        f"idx/{A}.idx": b"\xef\xbb\xbf" + offset_lines(PAYLOADS[A], "\r\n"),
        "discarded-00000-of-00001": b"",
        "validation-00000-of-00001.gz": compress(shard(examples(5, first=900)), "gzip"),
        "train_labels.csv": b"a.jpg,cat",
        "train.done": b"",
        "train-empty.gz": compress(b"", "gzip"),
        "index.html": b"<html>About</html>",
        **dict.fromkeys(["mask.raw", "db/LOCK", "ckpt.data-00000-of-00001"], bytes(99)),
        ".git/lfs/objects/ab/cd/abcd": WHOLE[A],
        "images/train_1.jpg": b"\xff\xd8\xff\xe0",
    }
    result = cli("check", write(data, WHOLE | beside), "--expect-records", 65)
    assert "passes the check. It has 65 records in 4 shards" in result.stdout
    assert cli("check", data, "-q").stdout == ""
    assert tf.read(data / "train-0*", parse=True)[1] is None


OTHER = shard(examples(20, first=700))
FAULTS = {
    "a flipped bit": ({B: flip(WHOLE[B], 99)}, "damaged", B),
    "a cut": ({B: WHOLE[B][:-9]}, "damaged", B),
    "padding": ({B: WHOLE[B] + bytes(99)}, "damaged", B),
    "an error page": ({B: b"<html>404</html>"}, "damaged", B),
    "a missing shard": ({B: None}, "missing_shard", B),
    "a series as TF-slim names it": (
        {"val_00000-of-00002.tfrecord": OTHER},
        "missing_shard",
        "val_00001-of-00002.tfrecord",
    ),
    "an empty shard in val": ({"val/data.tfrecord": b""}, "empty_shard", "val/data.tfrecord"),
    "an empty part in val": ({"x/part-0": OTHER, "val/part-0": b""}, "empty_shard", "val/part-0"),
    "a download that got nothing": ({"train-x.part": b""}, "stray", "train-x.part"),
    "an empty part": ({"x/part-0": OTHER, "x/part-1": b""}, "empty_shard", "x/part-1"),
    "an error page under any name": ({"val/part": b"<Error>Denied</Error>"}, "damaged", "val/part"),
    "zeros, as BERT names it": ({"eval.tf_record": bytes(99)}, "damaged", "eval.tf_record"),
    "zeros in a series of one": ({"val_0_of_1": bytes(99)}, "damaged", "val_0_of_1"),
    "an empty series of one": ({"val_0_of_1": b""}, "empty_shard", "val_0_of_1"),
    "text in a series": ({"v_0_of_2": OTHER, "v_1_of_2": b"Denied"}, "damaged", "v_1_of_2"),
    "nothing in a series": ({"v_0_of_2": OTHER, "v_1_of_2": b""}, "empty_shard", "v_1_of_2"),
    "a checksum file that is left": (
        {"x/part-0": OTHER, "x/.part-1.crc": hadoop_sums(OTHER)},
        "unfit_sidecar",
        "x/.part-1.crc",
    ),
    "an offset index that is left": (
        {"x/part-0": OTHER, "x/part-1.idx": b"0 99\n"},
        "unfit_sidecar",
        "x/part-1.idx",
    ),
    "a number past the total": (
        {A.replace("00000", "00003"): OTHER},
        "stale_series",
        A.replace("00000", "00003"),
    ),
    "gzip among hashed names": (
        {"x/0a1b2c3d": OTHER, "x/ffeeddcc": compress(WHOLE[A], "gzip")},
        "mixed_encodings",
        "x/ffeeddcc",
    ),
    "an empty shard": ({B: b""}, "empty_shard", B),
    "an empty validation set": ({"val.tfrecord": b""}, "empty_shard", "val.tfrecord"),
    "the same shard twice": ({C: WHOLE[A]}, "identical_shards", C),
    "a spare copy": ({f"{A}.bak": WHOLE[A]}, "identical_shards", f"{A}.bak"),
    "one gzip shard": ({B: compress(WHOLE[B], "gzip")}, "mixed_encodings", B),
    "an empty gzip shard": ({B: compress(b"", "gzip")}, "mixed_encodings", B),
    "an older backup": ({f"{A}.bak": OTHER}, "stray", f"{A}.bak"),
    "only a backup": ({B: None, f"{B}.bak": OTHER}, "missing_shard", B),
    "only a download": ({B: None, f"{B}.tmp": OTHER}, "missing_shard", B),
    "a stray": ({"train_test_split.txt": b"1 train"}, "stray", "train_test_split.txt"),
    "macOS metadata": ({f"._{A}": b"\0\x05\x16\x07\0\x02"}, "stray", f"._{A}"),
    "a download": ({f"{A}.part": WHOLE[A][:99]}, "stray", f"{A}.part"),
    "a temporary folder": ({"_temporary/0/x": OTHER}, "stray", "_temporary"),
    "a folder": ({"train_logs/x.txt": b"x"}, "stray", "train_logs"),
    "gzip streams end to end": (
        {"val.gz": compress(OTHER, "gzip") + compress(WHOLE[A], "gzip")},
        "several_members",
        "val.gz",
    ),
    "offsets of another order": (
        {f"{A}.idx": offset_lines(PAYLOADS[A][::-1])},
        "unfit_sidecar",
        f"{A}.idx",
    ),
    "too few offsets": ({f"{A}.idx": offset_lines(PAYLOADS[A][:9])}, "unfit_sidecar", f"{A}.idx"),
    "stale checksums": ({f".{A}.crc": hadoop_sums(WHOLE[B])}, "unfit_sidecar", f".{A}.crc"),
    "a label map that failed": (
        {"labels.pbtxt": b"<html>404</html>"},
        "unfit_sidecar",
        "labels.pbtxt",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_one_finding(data, fault):
    change, code, path = FAULTS[fault]
    write(data, {name: each for name, each in (WHOLE | change).items() if each is not None})
    assert findings(data) == [(code, path)]


def test_the_text_has_the_path_the_code_and_the_fix(data):
    write(data, {**WHOLE, B: flip(WHOLE[B], 99), "train\x1b[2J.txt": b"x"})
    lines = cli("check", data, code=3).stdout.splitlines()
    assert (
        lines[0] == f"{B} [damaged]: It is damaged in 1 place from byte 0, and has lost 1 record."
    )
    assert lines[1].startswith("  Fix: Run `tfrecordfs repair`")
    assert lines[2].startswith("$'train\\x1b[2J.txt' [stray]")
    assert findings(data, "--exclude", "*.txt") == [("damaged", B)]


def test_a_log_that_has_no_events_yet_is_no_shard(data):
    logs = {"logs/train/events.out.tfevents.1.v2": OTHER, "logs/val/events.out.tfevents.2.v2": b""}
    assert findings(write(data, WHOLE | logs)) == []


def test_it_reads_everything_afresh(data):
    assert findings(write(data, WHOLE)) == []
    rot(data / B, 99)
    assert findings(data) == [("damaged", B)]


def test_a_stale_series_is_the_older_one_and_need_not_be_completed(data):
    old = ["train-00000-of-00004.tfrecord", "train-00003-of-00004.tfrecord"]
    write(data, WHOLE | {name: shard(examples(9, first=n + 800)) for n, name in enumerate(old)})
    for name in old:
        os.utime(data / name, (1, 1))
    assert findings(data) == [("stale_series", name) for name in old]


def test_one_old_shard_that_was_fetched_again_does_not_make_its_series_the_newer(data):
    old = {f"train-0000{n}-of-00002.tfrecord": shard(examples(9, first=n + 800)) for n in range(2)}
    write(data, WHOLE | old | {(first := min(old)): flip(old[first], 99)})
    os.utime(data / first, (1, 1))
    os.utime(data / max(old), (2**32, 2**32))
    assert findings(data) == [("stale_series", name) for name in old]


def test_series_are_told_apart_by_their_endings_but_not_by_hashes(data):
    names = [
        "d-0-of-2.train",
        "d-1-of-2.train",
        "d-0-of-1.val",
        "h-0-of-1-0a1b2c3d",
        "h-0-of-1-ffeeddcc",
    ]
    write(data, {name: shard(examples(3, first=n)) for n, name in enumerate(names)})
    os.utime(data / names[3], (1, 1))
    assert findings(data) == [("stale_series", names[3])]


def test_counts_and_emptiness(data):
    assert findings(data) == [("no_records", ".")]
    assert findings(write(data, WHOLE), "--expect-records", 61) == [("wrong_count", ".")]
    write(data, {B: shard(PAYLOADS[B][:5])})
    assert findings(data) == findings(data) == [("missing_records", B)]
    assert findings(data, "--accept-changes") == []
    assert findings(write(data, {"train-x.tfrecord": b""}), "--allow-empty") == []
    (data / "train-y.tfrecord").symlink_to("nowhere")
    assert findings(data, "--allow-empty") == [("unreadable", "train-y.tfrecord")]


def test_tfds_metadata_must_fit(tf2, tmp_path, data):
    folder, names = data / "toy/1.0.0", [f"toy-train.tfrecord-0000{n}-of-00002" for n in range(2)]
    write(folder, dict(zip(names, (WHOLE[A], WHOLE[B]), strict=True)))
    tf2.ask("tfds_describe", folder=folder)
    assert findings(folder) == []
    for payloads, finding in (
        (PAYLOADS[B][:5], ("missing_records", names[1])),
        (examples(30, first=300), ("unfit_sidecar", "dataset_info.json")),
    ):
        write(folder, {names[1]: shard(payloads)})
        assert findings(folder) == [finding]
    write(
        folder, dict.fromkeys(sidecars := ["dataset_info.json", "features.json"], b'{"name": "to')
    )
    assert findings(folder) == [("unfit_sidecar", name) for name in sidecars]
    (folder / "dataset_info.json").unlink()
    assert findings(folder) == [("unfit_sidecar", name) for name in sidecars]


def test_content_checks_can_be_part_of_it(data):
    write(data, {"a": shard([*examples(30), example(id=1.5, data=b"x")])})
    assert findings(data) == [] and findings(data, "--check-schema") == [("bad_content", "a")]


def test_a_copy_is_compared_with_a_published_index(tmp_path, data):
    more = {"x/val-1.gz": compress(OTHER, "gzip"), "x/test": OTHER, "notes.txt": b"one"}
    cli("publish", write(data, WHOLE | more), index := tmp_path / "index")
    copy = shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copyfile)
    assert findings(write(copy, {"notes.txt": b"other"}), "--against", index) == []
    write(copy, {B: shard(PAYLOADS[B][::-1]), "new.tfrecord": OTHER})
    (copy / "x/test").unlink()
    assert findings(copy) == []
    assert findings(copy, "--against", index) == [
        ("missing_shard", "x/test"),
        ("differs_from_index", B),
        ("not_in_index", "new.tfrecord"),
    ]
    assert len(findings(copy, "--against", index, "--exclude", "x")) == 2
    assert (
        "not a published index" in cli("check", copy, "--against", tmp_path / "no", code=1).stderr
    )


def test_the_manual_has_every_code():
    manual = (ROOT / "docs/check.md").read_text()
    assert [
        code for code in set(Code) - {Code.OUT_OF_STEP} if f"`{code.value}`" not in manual
    ] == []
