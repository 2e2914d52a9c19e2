"""Every command gives each file the same role, listing and loss, however the shards are named."""

import json
import random
import sys
import uuid
import zlib

import pytest
from driver import cli, report
from kit import compress, examples, flip, shard, spoil, start_of, without, write

PAYLOADS = [examples(20, 100, first=100 * n) for n in range(4)]
WHOLE = list(map(shard, PAYLOADS))
SCHEMES = {
    "a series": [f"train-0000{n}-of-00004" for n in range(4)],
    "a series with underscores": [f"train_{n}_of_4" for n in range(4)],
    "an extension": [f"train-{n}.tfrecord" for n in range(4)],
    "numbers alone": [f"part-0000{n}" for n in range(4)],
    "an unknown extension": [f"wiki.{n}.tfr" for n in range(4)],
    "a hash for each": [f"part-{n}-{uuid.UUID(int=7 ** (44 - n) | 10)}" for n in range(4)],
    "like a saved dataset": [f"train_chunk_2024_01_1{n}" for n in range(4)],
    "dates": [f"2024011{n}.snapshot" for n in range(4)],
}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize %d\n" % len(WHOLE[1])
# What stands in the place of the second shard, what is served of it, and the finding of `check`.
DAMAGE = {
    "none": (WHOLE[1], WHOLE[1], None),
    "bit": (spoil(PAYLOADS[1], 3), shard(without(PAYLOADS[1], 3)), "damaged"),
    "cut": (WHOLE[1][: start_of(PAYLOADS[1], 7) + 30], shard(PAYLOADS[1][:7]), "damaged"),
    "start": (WHOLE[1][:30], b"", "damaged"),
    "random": (random.Random(1).randbytes(len(WHOLE[1])), b"", "damaged"),
    "zeros": (bytes(len(WHOLE[1])), b"", "damaged"),
    "page": (b"<html>503</html>", b"", "damaged"),
    "text": (b"Access denied", b"", "damaged"),
    "pointer": (POINTER, b"", "damaged"),
    "archive": (compress(compress(WHOLE[1], "gzip"), "gzip"), b"", "damaged"),
    "empty": (b"", b"", "empty_shard"),
}
LOG = "events.out.tfevents.1700000000.host"
LIST_FILES = """
import json, pathlib, sys, zlib
top = pathlib.Path(sys.argv[1])
files = (path for path in top.rglob("*") if path.is_file())
print(json.dumps({str(path.relative_to(top)): zlib.crc32(path.read_bytes()) for path in files}))
"""


def beside(first):
    """Files that are no shards: their bytes, their role, and what is listed in their place."""
    word = (
        first[0] if first[0].isdigit() else first.replace("_", "-").replace(".", "-").split("-")[0]
    )
    return {
        "README.md": (b"# Data", "other", b"# Data"),
        "label_map.pbtxt": (b"item {}", "sidecar", b"item {}"),
        f"{word}_model.py": (b"pass", "other", b"pass"),
        f"{word}_class_weights.txt": (b"0.5", "stray", None),
        ".DS_Store": (b"\0\0\0\x01Bud1", "stray", None),
        f"{first}.part": (WHOLE[0][:999], "leftover", None),
        f"incomplete.{'0a' * 16}.{first}": (WHOLE[0], "leftover", None),
        LOG: (flip(WHOLE[0], 20), "log", shard(PAYLOADS[0][1:])),
    }


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): zlib.crc32(path.read_bytes()) for path in found}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_all_commands_agree_on_every_file(tmp_path, data, mount, scheme):
    names = SCHEMES[scheme]
    raw, whole, listed, roles, findings = {}, {}, {}, {}, {}
    for kind, (found, served, code) in DAMAGE.items():
        paths = [f"{kind}/{name}" for name in names]
        whole |= dict(zip(paths, WHOLE, strict=True))
        raw |= dict(zip(paths, WHOLE, strict=True)) | {paths[1]: found}
        listed |= dict(zip(paths, WHOLE, strict=True)) | {paths[1]: served}
        roles |= dict.fromkeys(paths, "shard") | {paths[1]: "shard" if served else "lost_shard"}
        findings |= {paths[1]: code} if code else {}
    for name, (found, role, served) in beside(names[0]).items():
        raw[path := f"none/{name}"], roles[path] = found, role
        listed |= {} if served is None else {path: served}
    whole[f"none/{LOG}"], findings[f"none/{LOG}"] = WHOLE[0], "damaged"
    write(data, raw)

    found = report(data)
    files, totals = found["files"], found["totals"]
    assert {file["path"]: file["role"] for file in files} == roles
    assert {file["path"] for file in files if file["skipped"]} == {*findings}
    assert totals["lost_records"] == sum(f["lost_records"] for f in files if f["role"] != "log")
    assert (totals["log_records"], totals["lost_log_records"]) == (19, 1)

    checked = json.loads(cli("check", data, "--json", code=3).stdout)
    losses = {e["path"]: e["code"] for e in checked["findings"] if e["code"] != "stray"}
    assert losses == findings and checked["totals"] | {"scanned_files": 0} == totals | {
        "scanned_files": 0
    }
    strays = {each["path"] for each in checked["findings"] if each["code"] == "stray"}
    assert strays and {roles[path] for path in strays} <= {"stray", "leftover"}

    copy = write(tmp_path / "copy", whole)
    planned = json.loads(
        cli("repair", data, "--from", copy, "--dry-run", "--json", code=None).stdout
    )
    assert {each["path"] for each in planned["shards"]} == {*findings}

    expected = {path: zlib.crc32(served) for path, served in listed.items()}
    cli("export", data, tmp_path / "export")
    assert files_in(tmp_path / "export") == files_in(mount(data)) == expected
    for flags, top in (((), "{}"), (("--in-place",), data)):
        words = [*flags, "--receipt", receipt := tmp_path / "receipt.json"]
        result = cli("run", data, *words, "--", sys.executable, "-c", LIST_FILES, top)
        assert json.loads(result.stdout) == expected
        assert json.loads(receipt.read_text())["totals"] == totals | {"scanned_files": 0}


@pytest.mark.parametrize("kind", without([*DAMAGE], 0))
def test_all_commands_agree_on_what_a_limit_refuses(tmp_path, data, kind):
    names = SCHEMES["numbers alone"]
    write(data, dict(zip(names, WHOLE, strict=True)) | {names[1]: DAMAGE[kind][0]})
    limit = ("--exact", "part-*") if kind == "empty" else ("--max-loss", 0)
    for command, *rest in (
        ["report"],
        ["export", tmp_path / "export"],
        ["mount", tmp_path / "point"],
        ["run", "--", "true"],
        ["run", "--in-place", "--", "true"],
    ):
        assert names[1] in cli(command, *limit, data, *rest, code=3).stderr


@pytest.mark.parametrize("flags", [(), ("--in-place",)])
def test_a_log_counts_toward_no_limit(data, flags):
    write(data, {"train": WHOLE[0], f"logs/{LOG}": spoil(PAYLOADS[1], 3)})
    script = f"wc -c < $TFRECORDFS_MOUNT/logs/{LOG}"
    result = cli("run", data, *flags, "--max-loss", 0, "--exact", "*", "--", "sh", "-c", script)
    assert int(result.stdout) == len(shard(without(PAYLOADS[1], 3)))
    assert "Nothing is lost" not in result.stderr


@pytest.mark.parametrize(
    ("name", "late"),
    [
        ("part-00001", DAMAGE["bit"][0]),
        ("part-00001", DAMAGE["random"][0]),
        ("day2/part-00000", DAMAGE["bit"][0]),
        ("day2/part-00000", DAMAGE["zeros"][0]),
        ("extra", DAMAGE["cut"][0]),
        ("extra.gz", compress(DAMAGE["bit"][0], "gzip")),
    ],
    ids=range(6),
)
def test_a_shard_that_arrives_late_is_never_served_unchecked(data, mount, name, late):
    view = mount(write(data, {"part-00000": WHOLE[0]}), "--writes", data)
    write(data, {name: late, "day2/notes.txt": b"notes"})
    assert not (view / name).exists() and {*files_in(view)} == {"part-00000", "day2/notes.txt"}
