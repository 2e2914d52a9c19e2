"""The one temporary file of a view: its budget, what it pins, and where it is."""

import errno
import os
import random
from contextlib import closing

import pytest

from tfrecordfs.index.base.cachedir import temporary_folder
from tfrecordfs.vfs.read import disk_cache

MIB = 1 << 20


@pytest.fixture
def disk(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "BUDGET", 3 * MIB)
    with closing(disk_cache.DiskCache()) as cache:
        yield cache


def file_in(folder):
    links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    (found,) = [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]
    return found


def test_the_least_recently_used_makes_room_unless_it_is_pinned(disk):
    pinned = disk.keep(b"a" * MIB, "a")
    for key in "bc":
        disk.keep(key.encode() * MIB, key)
    assert disk.find("b").read(5, 7) == b"bb"
    newest = disk.keep(b"d" * MIB)
    assert disk.find("c") is None and disk.find("b")
    assert disk.make_room(MIB, 1) and not disk.make_room(MIB + 1, 1)
    last = disk.keep(b"e" * MIB)
    assert disk.keep(b"f") is None
    assert [bytes(each.read()) for each in (pinned, newest, last)] == [
        letter * MIB for letter in (b"a", b"d", b"e")
    ]


def test_the_file_stays_within_the_budget_and_empties(disk, tmp_path):
    rng = random.Random(1)
    for key in range(100):
        data = rng.randbytes(rng.choice([1, 40, 256]) << 12)
        assert disk.keep(data, key).read() == data
        assert os.stat(file_in(tmp_path)).st_blocks * 512 < 3.1 * MIB
    assert disk.make_room(3 * MIB, 1) and os.stat(file_in(tmp_path)).st_blocks * 512 < 0.1 * MIB


def test_bytes_that_have_changed_are_not_given_back(disk, tmp_path):
    kept = disk.keep(bytes(MIB))
    with open(file_in(tmp_path), "r+b") as file:
        file.write(b"x")
    assert kept.read() is None and kept.read(MIB - 3) == bytes(3)


def test_a_temporary_folder_is_there_and_has_room(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert temporary_folder() == str(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    assert os.path.isdir(temporary_folder())
    with pytest.raises(OSError) as failure:
        temporary_folder(1 << 70)
    assert failure.value.errno == errno.ENOSPC
