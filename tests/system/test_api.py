"""The Python API."""

import contextlib
import gc
import inspect
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from driver import cli
from inprocess import helpers_of
from kit import MIB, ROOT, compress, examples, is_mounted, rot, shard, spoil, without, write

import tfrecordfs
from tfrecordfs.tools.options.usage import COMMANDS

PAYLOADS = examples(20)
CLEAN = shard(without(PAYLOADS, 3))


@pytest.fixture
def source(data):
    return write(data, {"train-0": spoil(PAYLOADS, 3), "train.txt": b"a stray file"})


def test_api_index_and_report(source, tmp_path):
    report = tfrecordfs.build_index(source, index=tmp_path / "index", exclude="*.txt", max_loss=1)
    (file,) = report.files
    assert (file.path, file.records, file.skipped[0].reason) == ("train-0", 19, "bad_payload")
    assert report.to_json()["totals"]["records"] == report.totals.records == 19
    with pytest.raises(tfrecordfs.LossError):
        report.enforce()
    with pytest.raises(tfrecordfs.Error, match="No such file"):
        tfrecordfs.build_index(tmp_path / "absent")
    with pytest.raises(tfrecordfs.UsageError, match="jobs"):
        tfrecordfs.build_index(source, jobs=0)
    with pytest.raises(TypeError, match="job"):
        tfrecordfs.build_index(source, job=1)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_api_records(data, encoding):
    payloads = [b"", *examples(9000), *examples(1, 3 * MIB), b"last"]
    write(data, {"sub/a": compress(spoil(payloads, 5), encoding, level=1), "text": b"text"})
    kept = without(payloads, 5)
    with (
        tfrecordfs.open_shard(data / "sub/a") as alone,
        tfrecordfs.open_shard(data, "sub/a") as records,
    ):
        assert len(records) == len(kept) and list(records) == list(alone) == kept
        for number in (-1, 0, 8000, -2, 5):
            assert records[number] == kept[number]
        assert records[3:7] == kept[3:7]
        with pytest.raises(IndexError):
            records[len(kept)]
    with pytest.raises(tfrecordfs.Error, match="not a shard: text"):
        tfrecordfs.open_shard(data, "text")


@pytest.mark.usefixtures("no_parity")
def test_api_records_are_checked_on_read(source):
    with (
        tfrecordfs.open_shard(source, "train-0") as records,
        pytest.raises(OSError, match="mismatch"),
    ):
        rot(source / "train-0", 20)
        records[0]


def test_api_mount(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZeroDivisionError), tfrecordfs.mount("data", other_files="show") as point:
        assert (point / "train-0").read_bytes() == CLEAN and len(os.listdir(point)) == 2
        raise ZeroDivisionError
    assert not point.exists()
    with pytest.raises(tfrecordfs.LossError), tfrecordfs.mount(source, "mnt", max_loss=0):
        pytest.fail("it mounted")
    assert not is_mounted(tmp_path / "mnt")


def test_api_mount_lasts_across_cells(source, tmp_path):
    mount = tfrecordfs.mount(source, writes=tmp_path / "out")
    try:
        gc.collect()
        assert (mount / "train-0").read_bytes() == CLEAN and os.listdir(mount) == ["train-0"]
        (mount.path / "model.ckpt").write_text("1")
        assert mount.status()["bytes_served"] == len(CLEAN) and f"{mount}/x" == f"{mount.path}/x"
    finally:
        mount.close()
    mount.close()
    assert not mount.path.exists() and (tmp_path / "out/model.ckpt").read_text() == "1"
    with pytest.raises(tfrecordfs.Error, match="closed"):
        mount.status()


def test_api_a_mount_that_is_never_closed_ends_with_its_process(source):
    program = "import sys, tfrecordfs; print(tfrecordfs.mount(sys.argv[1]))"
    point = subprocess.check_output([sys.executable, "-c", program, source], text=True, timeout=60)
    assert "tfrecordfs" in point and not os.path.exists(point.strip())


def test_api_a_report_prints_as_its_summary(source):
    report = tfrecordfs.build_index(source)
    assert (
        f"{report}\n"
        == f"{report!r}\n"
        == cli("index", source, "--rescan").stdout.partition("For det")[0]
    )
    assert isinstance(report, tfrecordfs.Report) and "19 records" in str(report)


def test_api_a_shard_is_pickled_for_spawned_workers(source, monkeypatch):
    monkeypatch.chdir(source)
    with tfrecordfs.open_shard(".", "train-0") as records:
        pickled = pickle.dumps(records)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[3].hex())"
    command = [sys.executable, "-c", program]
    found = subprocess.check_output(command, input=pickled, cwd="/", timeout=60)
    assert bytes.fromhex(found.decode()) == PAYLOADS[4] and len(pickled) < 2000
    write(source, {"train-0": shard(PAYLOADS)})
    with pytest.raises(tfrecordfs.Error, match="other records than when it was pickled"):
        pickle.loads(pickled)


def test_api_every_worker_outlives_rot_that_one_has_met(source):
    with tfrecordfs.open_shard(source, "train-0", on_damage="substitute") as records:
        pickled = pickle.dumps(records)
    rot(source / "train-0", 20)
    for _ in range(2):
        with pickle.loads(pickled) as records:
            assert list(records)[1:] == without(PAYLOADS, 3)[1:]


def test_api_an_old_mount_leaves_a_later_one_alone(source, tmp_path):
    old = tfrecordfs.mount(source, tmp_path / "mnt")
    cli("unmount", old)
    with tfrecordfs.mount(source, tmp_path / "mnt") as point:
        old.close()
        assert (point / "train-0").read_bytes() == CLEAN


def test_api_keeps_a_log_only_if_it_has_more_to_tell(source, cache):
    with tfrecordfs.mount(source) as point:
        (point / "train-0").read_bytes()
    assert not list(cache.glob("*.log"))
    with tfrecordfs.mount(source) as point:
        rot(source / "train-0", 20)
        with contextlib.suppress(OSError):
            (point / "train-0").read_bytes()
    assert "train-0" in next(cache.glob("*.log")).read_text()


def test_api_says_that_a_folder_needs_a_path(source):
    with pytest.raises(tfrecordfs.UsageError, match="this is a folder"):
        tfrecordfs.open_shard(source)


def test_api_shards_work_in_forked_workers(data):
    program = """
import multiprocessing, sys, tfrecordfs
shards = [tfrecordfs.open_shard(sys.argv[1], name) for name in "abc"]
def fetch(number): return shards[number % 3][number * 7]
with multiprocessing.get_context("fork").Pool(4) as pool:
    assert pool.map(fetch, range(99), 1) == [b"%d" % (n * 7 + n % 3) for n in range(99)]
assert fetch(1) == b"8"
"""
    write(
        data, {name: shard(b"%d" % (n + at) for n in range(9000)) for at, name in enumerate("abc")}
    )
    subprocess.run([sys.executable, "-c", program, data], check=True, timeout=60)


def test_api_keywords_are_the_options(source):
    def keywords(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}

    index, limits = COMMANDS["index"].options, {"max_loss", "exact", "allow_loss", "allow_empty"}
    assert keywords(tfrecordfs.build_index) == index
    assert keywords(tfrecordfs.mount) == COMMANDS["mount"].options
    recovery = {"replica", "on_damage", "wait", "max_stand_ins"}
    assert keywords(tfrecordfs.open_shard) == index - limits | recovery
    with pytest.raises(TypeError, match="encoding"):
        tfrecordfs.open_shard(source, "train-0", encoding="gzip")


def test_api_keywords_are_typed(tmp_path):
    """mypy can't follow an editable install, so it gets the package laid out as it is installed."""
    package = tmp_path / "tfrecordfs"
    shutil.copytree(ROOT / "tools/package", package)
    for part in ("index", "vfs", "tools"):
        (package / part).symlink_to(ROOT / part)
    (tmp_path / "use.py").write_text(
        "import pathlib, tfrecordfs\n"
        "tfrecordfs.mount('a', index=pathlib.Path(), wait='2m', exclude='*.txt', jobs=None)\n"
        "tfrecordfs.mount('a', encoding='zip')\n"
        "tfrecordfs.build_index('a', wait=1)\n"
        "tfrecordfs.open_shard('a', jobs='many')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "use.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170).stdout
    assert re.findall(r"^use.py:(\d+): error", said, re.M) == ["3", "4", "5"], said


def test_api_a_cell_that_mounts_can_be_run_again(source, tmp_path):
    point, other = tmp_path / "mnt", write(tmp_path / "other", {"a": CLEAN})
    with contextlib.ExitStack() as stack:

        def cell(*args, **options):
            return stack.enter_context(contextlib.closing(tfrecordfs.mount(*args, **options)))

        for place in (point, source):
            cell(source, place)
            again = cell(source, place, other_files="show")
            assert (again / "train-0").read_bytes() == CLEAN and len(os.listdir(again)) == 2
        with pytest.raises(tfrecordfs.Error):
            cell(other, point)
        address = cell(other, metrics="127.0.0.1:0").status()["metrics"]
        stack.close()
        for _ in range(2):
            assert cell(other, metrics=address).status()["metrics"] == address
        with tfrecordfs.mount(source, point):  # a block keeps its mount until it ends
            with pytest.raises(tfrecordfs.Error):
                cell(source, point)
            assert (point / "train-0").read_bytes() == CLEAN
    assert not is_mounted(point) and not is_mounted(source)


@pytest.mark.usefixtures("no_parity")
def test_api_status_counts_the_dropped_records_that_run_does(source, tmp_path):
    with contextlib.closing(tfrecordfs.mount(source)) as mount:
        assert (mount.status()["dropped_records"], mount.status()["dropped_by_shard"]) == (1, {})
        write(source, {"train-0": spoil(PAYLOADS, 3, 9)})
        cli("reload", mount)
        state = mount.status()
    assert (state["dropped_records"], state["dropped_by_shard"]) == (2, {"train-0": 1})
    said = cli("run", source, "--receipt", tmp_path / "receipt", "--", "true").stderr
    assert json.loads((tmp_path / "receipt").read_text())["dropped_records"] == 2
    assert "2 records dropped" in said


def test_api_takes_values_as_the_command_line_spells_them(source, tmp_path):
    spelled = {"jobs": "2", "max_loss": "9%", "rescan": 1, "time_budget": "2h", "index": None}
    report = tfrecordfs.build_index(source, exclude=iter(["*.txt"]), **spelled)
    report.enforce()
    assert [file.path for file in report.files] == ["train-0"]


def test_api_leaves_the_garbage_collector_alone(source, monkeypatch):
    for name in ("disable", "enable", "freeze", "unfreeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: pytest.fail(f"gc.{name}"))
    tfrecordfs.build_index(source)
    with tfrecordfs.open_shard(source, "train-0") as records, tfrecordfs.mount(source):
        assert len(records) == 19


def test_api_opens_a_shard_without_the_rest_of_its_folder(data, tmp_path):
    write(data, {f"{n}": shard(PAYLOADS[n:]) for n in range(10)})
    with contextlib.ExitStack() as stack:
        opened = [tfrecordfs.open_shard(data, name, index=tmp_path / "index") for name in "012"]
        assert [list(stack.enter_context(each)) for each in opened] == [
            PAYLOADS[n:] for n in range(3)
        ]
        assert helpers_of(tmp_path / "index") == []
    assert tfrecordfs.build_index(data, index=tmp_path / "index").totals.scanned_files == 7


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("absent", "no such file"),
        ("sub", "no such file"),
        ("../data/a", "no such file"),
        ("hidden", "no such file"),
        ("a.part", "a partial download"),
        ("fifo", "a FIFO"),
    ],
)
def test_api_says_why_a_path_is_no_shard(data, name, why):
    write(data, dict.fromkeys(["a", "a.part", "sub/a", "hidden"], CLEAN))
    os.mkfifo(data / "fifo")
    with pytest.raises(tfrecordfs.Error, match=f"not a shard: {why}"):
        tfrecordfs.open_shard(data, name, exclude="hidden")


def test_api_limits_stand_ins_by_the_whole_set(data):
    payloads = examples(40, 100, first=1000)
    write(data, {"part-0": shard(payloads), "part-1": shard(examples(3000))})
    with tfrecordfs.open_shard(data, "part-0", on_damage="substitute") as records:
        rot(data / "part-0", 0, bytes(len(shard(payloads[:30]))))
        assert set(records[:30]) == set(payloads[30:]) and records[30:] == payloads[30:]
    assert tfrecordfs.build_index(data).totals.records == 3010


def test_api_an_unusable_file_is_an_empty_shard(data):
    with tfrecordfs.open_shard(write(data, {"a.tfrecord": b"<html>"}), "a.tfrecord") as records:
        assert len(records) == 0 and list(records) == []


def test_a_mount_has_its_report_and_can_be_reloaded(source, caplog):
    with contextlib.closing(tfrecordfs.mount(source, max_loss=20)) as mount:
        assert isinstance(mount.report, tfrecordfs.Report) and "19 records" in repr(mount.report)
        assert mount.report.to_json()["files"] == tfrecordfs.build_index(source).to_json()["files"]
        write(source, {"train-1": spoil(PAYLOADS, 1, 2)})
        assert mount.report.totals.records == 19 and not (mount / "train-1").exists()
        assert mount.reload() is mount.report and mount.report.totals.records == 37
        assert (mount / "train-1").exists() and "Lost: 3 records" in caplog.text
        write(source, {"train-2": spoil(PAYLOADS, *range(19))})
        with pytest.raises(tfrecordfs.LossError, match=r"max_loss is 20%.*raise max_loss"):
            mount.reload()
        assert mount.report.totals.records == 37 and not (mount / "train-2").exists()
    with pytest.raises(tfrecordfs.Error, match="closed"):
        mount.reload()


def test_a_reload_reports_on_what_is_served_whatever_has_changed_around_it(
    source, tmp_path, monkeypatch
):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    Path("link").symlink_to(source)
    Path("check.py").write_text("def check(record): return True")
    options = {"check_with": "check.py:check", "index": "../index"}
    with contextlib.closing(tfrecordfs.mount("link", **options)) as mount:
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(here)
        assert mount.reload().totals.records == 19


@pytest.mark.parametrize("name", ["val-0", "val --exact `x` it's", "-val"])
def test_the_keywords_that_an_error_advises_lift_it(source, name):
    write(source, {name: spoil(PAYLOADS, 5)})
    with pytest.raises(tfrecordfs.LossError) as refusal:
        tfrecordfs.mount(source)
    with pytest.raises(tfrecordfs.LossError) as again:
        tfrecordfs.build_index(source).enforce()
    assert str(again.value) == str(refusal.value) and ("--exact" in str(again.value)) == (
        " " in name
    )
    advised = re.findall(r"`((?:exclude|allow_loss)=\[.*?\])`", refusal.value.advice)
    assert len(advised) == 2
    for keywords in advised:
        tfrecordfs.build_index(source, **eval(f"dict({keywords})")).enforce()
