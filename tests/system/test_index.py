"""`index` and `report` through the installed command."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from driver import COMMAND, cli, report
from kit import (
    MIB,
    compress,
    examples,
    flip,
    frame,
    header,
    rot,
    shard,
    spoil,
    start_of,
    wait_for,
    write,
)

PAYLOADS = examples(20)
CLEAN = shard(PAYLOADS)


def scanned(source, *args):
    return report(source, *args)["totals"]["scanned_files"]


def test_the_report_accounts_for_every_byte(data):
    write(data, {"a/train": spoil(PAYLOADS, 2, 9) + b"tail", "a/val": CLEAN, "a/x.txt": b"hi"})
    found = report(data)
    ranges = [(start_of(PAYLOADS, n), len(PAYLOADS[n]) + 16, "bad_payload") for n in (2, 9)]
    ranges.append((len(CLEAN), 4, "truncated"))
    train = found["by_path"]["a/train"]
    assert [(s["offset"], s["length"], s["reason"]) for s in train["skipped"]] == ranges
    assert (train["kind"], train["encoding"], train["records"]) == ("shard", "none", 18)
    assert found["by_path"]["a/x.txt"]["kind"] == "other" and found["format"] == 1
    lost, totals = sum(length for _, length, _ in ranges), found["totals"]
    assert (totals["records"], totals["shards"], totals["lost_bytes"]) == (38, 2, lost)
    assert totals["loss_percent"] == pytest.approx(100 * lost / (2 * len(CLEAN) + 4))
    text = cli("report", data).stdout
    assert f"at byte {ranges[1][0]}, {ranges[1][1]} B: the payload fails its CRC" in text
    assert "a/val: 20 records" in text and "a/train: 18 records kept" in text


@pytest.mark.parametrize("length", [0x8B1F, 0x088B1F, 0x9C78, 0x04034B50 & 0xFFFF])
@pytest.mark.parametrize("damage", [None, 9, 20])
def test_a_first_length_that_looks_like_a_magic_number(data, length, damage):
    content = frame(bytes(length)) + CLEAN
    (file,) = report(write(data, {"a": flip(content, damage) if damage else content}))["files"]
    assert (file["encoding"], file["records"]) == ("none", 20 if damage == 20 else 21)


def test_a_second_run_scans_only_what_changed_and_forgets_what_is_gone(data, cache):
    write(data, {f"{number}.tfrecord": shard(examples(20, first=number)) for number in range(5)})
    assert [scanned(data), scanned(data)] == [5, 0]
    write(data, {"0.tfrecord": CLEAN + CLEAN, "new.txt": b"text"})
    (data / "1.tfrecord").rename(data.parent / "away")
    assert scanned(data, "--exclude", "4.*") == 2
    (data.parent / "away").rename(data / "1.tfrecord")
    assert scanned(data) == 1  # the one that was forgotten, and not the one that was excluded
    assert scanned(data, "--rescan") == 6


def test_map_blocks_of_old_versions_are_swept(data, cache):
    sizes, records = [], shard(os.urandom(4) for _ in range(60_000))
    for version in range(8):
        write(data, {"a.tfrecord": records + frame(bytes(version))})
        cli("index", data)
        sizes.append(next(cache.glob("*/data.mdb")).stat().st_size)
    assert sizes[-1] < 5 * sizes[0]


def test_the_map_grows(data, cache):
    write(data, {f"{n}": b"".join(frame(os.urandom(1)) for _ in range(9000)) * 80 for n in "abc"})
    assert report(data)["totals"]["records"] == 3 * 720_000
    assert next(cache.glob("*/data.mdb")).stat().st_size > 2 * MIB  # it starts at 1 MiB


def test_max_loss(data, mount):
    write(data, {"a.tfrecord": spoil(examples(100, 84), 1)})
    cli("index", data, "--max-loss", "1.1%")
    assert "--max-loss is 0.9%" in cli("index", data, "--max-loss", "0.9", code=3).stderr
    assert report(data, "--max-loss", "0", code=3)["totals"]["records"] == 99
    assert not os.path.ismount(mount(data, "--max-loss", "0.9", code=3))


def test_a_set_or_source_with_no_records(data):
    assert "no TFRecord records" in cli("index", data, code=3).stderr
    write(data, {"train-1.tfrecord": CLEAN, "train-2.tfrecord": b"<html>"})
    cli("index", data)  # the set has records
    write(data, {"val-1.TFRecord.gz": b"<html>"})
    assert "no records: val-1.TFRecord.gz" in cli("index", data, code=3).stderr
    cli("index", data, "--allow-empty")
    assert "val-1.TFRecord.gz" not in report(data, "--exclude", "val*")["by_path"]


def test_names_are_harmless_in_every_output(data):
    name = os.fsdecode(b"\x1b[31m\xff'$(x)\n.tfrecord")
    write(data, {name: spoil(PAYLOADS, 0)})
    assert list(report(data)["by_path"]) == [name]
    for args in (["index"], ["report"], ["report", "--damaged"]):
        text = cli(*args, data).stdout
        assert "\x1b" not in text
    echoed = subprocess.check_output(["bash", "-c", f"printf %s {text}"], timeout=30)
    assert echoed == os.fsencode(name)
    assert cli("report", data, "-0", text=False).stdout == os.fsencode(name) + b"\0"
    assert "\x1b" not in cli("index", data / "\x1b[31m", code=1).stderr


def test_an_unreadable_file_is_not_corrupt_and_stops_nothing(data, faulty, mount):
    source, inject = faulty
    write(data, {"a-1.tfrecord": CLEAN, "a-2.tfrecord": CLEAN})
    inject({"name": "a-1.tfrecord", "fault": "EIO"})
    files = report(source)["by_path"]
    assert (files["a-1.tfrecord"]["kind"], files["a-2.tfrecord"]["records"]) == ("unreadable", 20)
    assert os.listdir(mount(source)) == ["a-2.tfrecord"]
    assert "a-1.tfrecord: unreadable: Input/output error" in mount.result.stdout
    inject()
    assert report(source)["totals"]["records"] == 40


def test_a_bad_sector_costs_only_its_records(data, faulty):
    source, inject = faulty
    write(data, {"a.tfrecord": shard([bytes(1008)] * 100)})
    inject({"fault": "EIO", "at": 9000})
    (file,) = report(source)["files"]
    assert file["records"] == 96
    assert [(s["offset"], s["length"], s["reason"]) for s in file["skipped"]] == [
        (8192, 4096, "unreadable")
    ]
    inject()
    assert report(source)["totals"]["records"] == 100


@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("fault", ["flip", "short", "EIO", "ESTALE"])
@pytest.mark.parametrize("at", [0, 20_000])
def test_the_indexer_reads_twice_before_it_condemns(data, faulty, encoding, fault, at):
    source, inject = faulty
    write(data, {"a.tfrecord": compress(shard(examples(300)), encoding)})
    inject({"fault": fault, "at": at, "times": 1})
    (file,) = report(source)["files"]
    assert (file["records"], file["skipped"]) == (300, [])
    assert inject.fired() == 1


def test_a_read_that_heals_while_indexing_is_reported(data, faulty):
    source, inject = faulty
    write(data, {"a.tfrecord": shard(examples(300))})
    inject({"fault": "flip", "at": 20_000, "times": 1})
    assert "a.tfrecord read badly, and then well" in cli("index", source).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_progress_shows_and_an_interrupted_run_loses_little(data, faulty, number):
    source, inject = faulty
    write(data, {f"{n}.tfrecord": CLEAN for n in range(10)})
    inject({"name": "7.tfrecord", "fault": "stall", "seconds": 3, "times": 1})
    command = [COMMAND, "index", source, "--jobs", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as indexer:
        assert re.fullmatch(
            r"scanning: .* of .*, .*B/s, \d:\d\d:\d\d left\n", indexer.stderr.readline()
        )
        peek = ["report", source, "--exclude", "[7-9].*", "--json"]
        if number == signal.SIGKILL:
            size = lambda: sum(f.stat().st_size for f in data.parent.glob("cache/*/*/data.mdb"))  # noqa: E731
            wait_for(lambda: size() > 8192)
        indexer.send_signal(number)
        assert indexer.wait(30) in (130, -9) and "Traceback" not in indexer.stderr.read()
    assert json.loads(cli(*peek).stdout)["totals"]["scanned_files"] == 0
    assert scanned(source) == 3


def test_without_the_c_extension_the_index_is_the_same(data, mount, tmp_path):
    write(data, {"a": spoil(examples(9000), 5, 77), "b": compress(CLEAN, "gzip") + b"x", "c": b"c"})
    pure = {"TFRECORDFS_PURE_PYTHON": "1"}
    assert "C extension" in cli("--version", env={"TFRECORDFS_PURE_PYTHON": "0"}).stdout
    assert "pure Python" in cli("--version", env=pure).stdout
    fingerprints = [
        json.loads(
            cli(
                "status", mount(data, "--index", tmp_path / name, "--jobs", 2, env=env), "--json"
            ).stdout
        )["fingerprint"]
        for name, env in (("c", {}), ("python", pure))
    ]
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.usefixtures("no_parity")
def test_a_scrub_takes_the_least_recently_verified_first(data):
    for name in "cab":
        cli("index", write(data, {f"{name}.tfrecord": CLEAN}))
    for name in "abc":
        rot(data / f"{name}.tfrecord", 20)
    for done in ("c", "ac", "abc"):
        found = report(data, "--rescan", "--time-budget", "0s")
        assert "".join(file["path"][0] for file in found["files"] if file["skipped"]) == done
    assert scanned(data, "--rescan", "--time-budget", "1h") == 3
    assert "scanned 1 of 3 files" in cli("index", data, "--rescan", "--time-budget", "0s").stdout
    cli("index", data, "--time-budget", "1h", code=2)


def test_the_limit_on_depth(data):
    write(data, {"/".join("d" * 100) + "/a": CLEAN})
    cli("index", data)
    write(data, {"/".join("d" * 101) + "/a": CLEAN})
    assert "nested more than 100 deep" in cli("index", data, code=1).stderr
    shutil.rmtree(data / "d")


def test_a_record_past_the_size_limit_and_offsets_past_4_gib(data, mount):
    with open(data / "a.tfrecord", "wb") as file:
        file.write(CLEAN + header(1 << 32))
        file.seek((1 << 32) + 4, os.SEEK_CUR)
        file.write(CLEAN)
    (file,) = report(data)["files"]
    assert [(s["length"], s["reason"]) for s in file["skipped"]] == [((1 << 32) + 16, "too_large")]
    assert (mount(data) / "a.tfrecord").read_bytes() == CLEAN + CLEAN


def test_indexing_imports_neither_fuse_nor_tensorflow(data):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "tfrecordfs",
        "index",
        write(data, {"a": CLEAN}),
    ]
    imports = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "tfrecordfs.index.records.scanner" in names
    assert not names & {"fuse", "mfusepy", "tensorflow", "distributed", "prometheus_client"}
