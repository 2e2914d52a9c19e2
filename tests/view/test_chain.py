"""The steps of recovery that give exact bytes, on real files."""

import os
from contextlib import closing

import pytest
from inprocess import indexed, read, read_all, view_of
from kit import MIB, compress, examples, raises_eio, rot, shard, start_of, write

pytestmark = pytest.mark.usefixtures("no_parity", "pauses")

PAYLOADS = examples(200, 100)
CLEAN = shard(PAYLOADS)
FORMS = pytest.mark.parametrize(
    ("stored", "served"), [("none", "keep"), ("none", "gzip"), ("gzip", "keep"), ("gzip", "none")]
)


def counts(view):
    return view.stats.healed_reads, view.stats.substituted_records, view.stats.failed_reads


@FORMS
@pytest.mark.parametrize("attempts", [1, 3])
def test_damage_that_passes_is_read_again(data, pauses, caplog, stored, served, attempts):
    with view_of(write(data, {"a": compress(CLEAN, stored)}), encoding=served) as view:
        expected = read(view, "a")
        rot(data / "a", 5000)
        pauses += [lambda: None] * (attempts - 1) + [lambda: rot(data / "a", 5000)]
        assert read(view, "a") == expected and not pauses
        assert counts(view) == (1, 0, 0) and not view.news.suspects
    assert "a at byte 0: a checksum mismatch, healed by reading again" in caplog.text


@FORMS
def test_lasting_damage_is_eio_and_is_counted_logged_and_marked(
    data, tmp_path, caplog, stored, served
):
    write(data, {"a": compress(CLEAN, stored)})
    with view_of(data, index := tmp_path / "index", encoding=served, on_damage="fail") as view:
        rot(data / "a", 5000)
        with closing(view.open("a")) as file, raises_eio("checksum mismatch"):
            read_all(file)
        assert counts(view) == (0, 0, 1) and list(view.news.suspects) == ["a"]
    assert "a: read failed (EIO)" in caplog.text
    assert indexed(data, index).catalog.scanned == 1


def test_a_segment_is_waited_for_only_once(data, pauses):
    with view_of(write(data, {"a": CLEAN}), on_damage="fail") as view:
        rot(data / "a", 20)
        pauses += [lambda: None] * 10
        for _ in range(3):
            with raises_eio():
                read(view, "a")
        assert len(pauses) == 7


@FORMS
@pytest.mark.parametrize("source_is_gone", [False, True])
def test_the_first_good_replica_heals(data, tmp_path, stored, served, source_is_gone):
    content = compress(CLEAN, stored)
    copies = {"empty/b": b"", "short/a": content[:99], "wrong/a": content[::-1], "good/a": content}
    replicas = [(write(tmp_path, copies) / name).parent for name in copies]
    with view_of(write(data, {"a": content}), encoding=served, replicas=replicas) as view:
        expected = read(view, "a")
        (data / "a").unlink() if source_is_gone else rot(data / "a", 5000)
        assert read(view, "a") == expected and counts(view) == (1, 0, 0)


def test_reading_again_comes_before_a_replica(data, tmp_path, pauses, caplog):
    replica = write(tmp_path / "replica", {"a": CLEAN})
    with view_of(write(data, {"a": CLEAN}), replicas=[replica]) as view:
        rot(data / "a", 20)
        pauses.append(lambda: rot(data / "a", 20))
        assert read(view, "a") == CLEAN
    assert "reading again" in caplog.text and "replica" not in caplog.text


@pytest.mark.parametrize("bad", [[(1,), (2,)], [(1, 2), (2, 3), (3, 1)], [(0, 199), (100,)]])
def test_copies_that_are_bad_in_different_records_are_joined(data, tmp_path, caplog, bad):
    folders = [write(each, {"a": CLEAN}) for each in (data, tmp_path / "r1", tmp_path / "r2")]
    with view_of(data, replicas=folders[1 : len(bad)]) as view:
        for folder, records in zip(folders, bad, strict=False):
            for record in records:
                rot(folder / "a", start_of(PAYLOADS, record) + 20)
        assert read(view, "a") == CLEAN and counts(view) == (1, 0, 0)
    assert "joining the good parts" in caplog.text


def test_a_replica_of_another_version_lends_no_record(data, tmp_path):
    other = shard(examples(200, 100, first=1))
    replica = write(tmp_path / "replica", {"a": other})
    with view_of(write(data, {"a": CLEAN}), replicas=[replica]) as view:
        rot(data / "a", 20)
        assert other[:100] not in read(view, "a") and counts(view) == (0, 1, 0)


def test_a_rewrite_with_the_same_size_and_mtime_is_not_taken_for_damage(data):
    other = shard(reversed(PAYLOADS))
    with view_of(write(data, {"a": CLEAN})) as view, closing(view.open("a")) as before:
        rot(data / "a", 0, other)
        with raises_eio("rewritten while open"):
            read_all(before)
        assert read(view, "a") == other and counts(view) == (0, 0, 1)


def test_a_replica_heals_a_part_of_a_large_record(data, tmp_path):
    content = shard(examples(1, 3 * MIB))
    replica = write(tmp_path / "replica", {"a": content})
    with view_of(write(data, {"a": content}), replicas=[replica]) as view:
        rot(data / "a", 2 * MIB)
        assert read(view, "a") == content and view.stats.substituted_records == 0


def test_another_file_is_never_a_blend_of_versions(data):
    with (
        view_of(write(data, {"labels": b"one", "a": CLEAN})) as view,
        closing(view.open("labels")) as file,
    ):
        write(data, {"labels": b"three"})
        with raises_eio("changed while open"):
            read_all(file)
        assert read(view, "labels") == b"three" and not view.news.suspects


@FORMS
@pytest.mark.parametrize("records", [(1, 150), (7, 7)], ids=["two records", "one record"])
def test_copies_are_joined_in_every_form_and_under_every_policy(
    data, tmp_path, stored, served, records
):
    payloads = examples(200, 2000)
    files = {"a": compress(shard(payloads), stored, level=0)}
    replica = write(tmp_path / "replica", files)
    with view_of(write(data, files), encoding=served, on_damage="fail", replicas=[replica]) as view:
        expected = read(view, "a")
        rot(data / "a", start_of(payloads, records[0]) + 100)
        rot(replica / "a", start_of(payloads, records[1]) + 1500)
        assert read(view, "a") == expected and counts(view) == (1, 0, 0)


def test_a_replica_that_is_not_used_is_logged(data, tmp_path, caplog):
    private, empty = write(tmp_path / "private", {"a": CLEAN}), write(tmp_path / "e", {"b": b""})
    (private / "a").chmod(0o000 if os.geteuid() else 0o600)
    with view_of(write(data, {"a": CLEAN}), replicas=[private, empty], allow_other=True) as view:
        os.chown(private / "a", os.geteuid() or 61001, -1)
        rot(data / "a", 20)
        assert read(view, "a") != CLEAN
    assert f"a: the replica {private} was not used: " in caplog.text
    assert f"a: the replica {empty} was not used: No such file" in caplog.text
