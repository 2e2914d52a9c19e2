"""Restored records through real mounts and the installed command, with TensorFlow as the judge."""

import json
import os
import urllib.request

import pytest
from driver import cli, digests, log_of, report, status
from inprocess import published
from kit import (
    MIB,
    compress,
    examples,
    flip,
    inflate,
    rot,
    shard,
    spoil,
    start_of,
    texts,
    write,
)

PAYLOADS = examples(2000, (500, 1000))
CLEAN = shard(PAYLOADS)
NAME = "train-0.tfrecord"
PAGE = bytes(4096)


@pytest.mark.parametrize("encoding", ["none", "gzip", "zlib"])
def test_tensorflow_gets_every_record_of_a_shard_with_one_bad_bit(tf, data, mount, encoding):
    payloads = texts(500)
    content = compress(shard(payloads), encoding)
    at = start_of(payloads, 100) if encoding == "none" else len(content) // 5
    write(data, {NAME: flip(content, at, 2)})
    records, problem = tf.read(data / NAME, encoding=encoding)
    assert problem and len(records) < 200
    assert tf.read(mount(data) / NAME, encoding=encoding) == (digests(payloads), None)
    assert "No record is lost. Restored: " in mount.result.stdout


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_tensorflow_sees_nothing_of_a_page_that_rots(tf, data, mount, encoding):
    point = mount(write(data, {NAME: compress(CLEAN, encoding, 1)}))
    rot(data / NAME, 40_960, PAGE)
    assert tf.read(data / NAME, encoding=encoding)[1]
    assert tf.read(point / NAME, encoding=encoding) == (digests(PAYLOADS), None)


@pytest.mark.parametrize("policy", ["default", "fail", "exact", "published", "as gzip"])
def test_under_every_policy_and_in_both_routes(data, tmp_path, mount, read, policy):
    write(data, {NAME: CLEAN})
    flags = {
        "fail": ["--on-damage", "fail"],
        "exact": ["--exact", "*"],
        "published": ["--frozen", "--index", tmp_path / "published"],
        "as gzip": ["--encoding", "gzip"],
    }.get(policy, [])
    if policy == "published":
        cli("publish", data, tmp_path / "published")
    point = mount(data, *flags)
    rot(data / NAME, start_of(PAYLOADS, 1500) + 20, bytes(400))
    assert inflate(read(point / NAME), "gzip" if policy == "as gzip" else "none") == CLEAN
    state = status(point)
    counts = "restored_records", "substituted_records", "dropped_records", "failed_reads"
    assert [state[name] for name in counts] == [1, 0, 0, 0]
    assert "restored from the index" in log_of(point)


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_a_bad_sector_is_restored_at_a_read_and_at_a_rescan(data, faulty, mount, encoding):
    source, inject = faulty
    write(data, {NAME: (content := compress(CLEAN, encoding, 1))})
    point = mount(source)
    inject({"name": NAME, "fault": "EIO", "at": MIB - 2000})
    assert (point / NAME).read_bytes() == content
    totals = report(source, "--rescan")["totals"]
    assert totals["restored_records"] and (totals["records"], totals["lost_records"]) == (2000, 0)
    assert (mount(source) / NAME).read_bytes() == content


def test_every_account_counts_them_apart(data, tmp_path, mount):
    write(data, {NAME: flip(spoil(PAYLOADS, 9), 0), "train-1.tfrecord": flip(CLEAN, 3)})
    found = report(data)
    files = [(each["restored_records"], each["lost_records"]) for each in found["files"]]
    assert files == [(1, 1), (1, 0)] and found["totals"]["damaged_shards"] == 2
    assert "2,000 records, 1 of them restored" in cli("report", data).stdout
    assert cli("report", data, "--damaged").stdout.split() == [NAME, "train-1.tfrecord"]
    checked = json.loads(cli("check", data, "--json", "--exclude", NAME, code=3).stdout)
    assert [each["code"] for each in checked["findings"]] == ["damaged"]
    assert "needs no other copy" in checked["findings"][0]["fix"]

    point = mount(data, "--metrics", "127.0.0.1:0")
    state = status(point)
    assert (state["restored_records"], state["dropped_records"]) == (2, 1)
    assert [state["shards"][name] for name in ("intact", "restored", "salvaged")] == [0, 1, 1]
    with urllib.request.urlopen(f"http://{state['metrics']}/metrics", timeout=30) as reply:
        assert b"tfrecordfs_restored_records_total 2.0" in reply.read()
    result = cli("run", data, "--receipt", tmp_path / "receipt", "--", "true")
    assert "1 record dropped, 2 records restored." in result.stderr
    assert json.loads((tmp_path / "receipt").read_text())["restored_records"] == 2


@pytest.mark.parametrize("encoding", ["none", "gzip"])
def test_export_and_cat_write_the_restored_bytes(data, tmp_path, encoding):
    content = compress(CLEAN, encoding, 1)
    write(data, {NAME: flip(content, 3, 2)})
    cli("export", data, tmp_path / "out")
    assert (tmp_path / "out" / NAME).read_bytes() == content
    assert cli("cat", data / NAME, text=False).stdout == content
    piped = cli("cat", "-", input=compress(flip(CLEAN, 3), encoding, 1), text=False)
    assert inflate(piped.stdout, encoding) == CLEAN and b"1 damaged record restored" in piped.stderr


def test_content_checks_see_restored_records(data):
    cli("index", write(data, {NAME: CLEAN}))
    rot(data / NAME, 4096, PAGE)
    totals = report(data, "--rescan", "--check-schema")["totals"]
    assert (totals["records"], totals["lost_records"]) == (2000, 0)


SECRET = b"a secret that nobody else may read"


def published_bytes(source, folder, **options):
    result = cli("publish", source, folder, **options)
    return b"".join(path.read_bytes() for path in folder.iterdir()), result.stderr


@pytest.mark.parametrize(
    "closed", ["nothing", "the file", "its folder", "the file and the index", "more than the index"]
)
def test_a_published_index_shows_nothing_of_a_private_shard(data, tmp_path, mount, closed):
    """Among zeros, parity is the content itself."""
    content = shard([bytes(5000) + SECRET + bytes(MIB)])
    write(data, {f"sub/{NAME}": content})
    (folder := tmp_path / "published").mkdir()
    for path, mode in {
        "the file": [(data / "sub" / NAME, 0o640)],
        "its folder": [(data / "sub", 0o700)],
        "the file and the index": [(data / "sub" / NAME, 0o640), (folder, 0o750)],
        "more than the index": [(data / "sub" / NAME, 0o600), (folder, 0o750)],
    }.get(closed, []):
        os.chmod(path, mode)
    index, warning = published_bytes(data, folder)
    is_private = closed in ("the file", "its folder", "more than the index")
    assert (SECRET in index, content[-4:] in index) == (not is_private, not is_private)
    assert ("has no parity" in warning) == is_private
    assert (mount(data, "--frozen", "--index", folder) / "sub" / NAME).read_bytes() == content


def test_a_large_index_does_not_hand_its_parity_on(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tfrecordfs.index.storage.publish.LARGE", 1)
    write(data, {NAME: shard([bytes(5000) + SECRET + bytes(MIB)])})
    for mode in (0o644, 0o600):
        os.chmod(data / NAME, mode)
        index = published(data, tmp_path / "published") / "data.mdb"
        assert (SECRET in index.read_bytes()) == (mode == 0o644)


def test_restored_content_of_a_private_shard_is_not_published(data, tmp_path, mount):
    write(data, {NAME: flip(CLEAN, 3)})
    os.chmod(data / NAME, 0o600)
    published_bytes(data, tmp_path / "published")
    assert (mount(data, "--frozen", "--index", tmp_path / "published") / NAME).read_bytes() == CLEAN
    rot(data / NAME, 4096, PAGE)
    refused = cli("publish", data, tmp_path / "published", "--rescan", code=3)
    assert "tfrecordfs repair" in refused.stderr
    cli("repair", data)
    assert CLEAN[5000:5100].hex().encode() not in published_bytes(data, tmp_path / "published")[0]
    assert (data / NAME).read_bytes() == CLEAN
