"""The job's own files, and the mounts that they are on."""

import errno
import os
import subprocess
from concurrent import futures
from contextlib import ExitStack, contextmanager

import pytest
from driver import log_of
from kit import examples, is_mounted, needs_root, outcome, shard, wait_for, write

CLEAN = shard(examples(20))
pytestmark = needs_root


@contextmanager
def bound(folder, point):
    point.mkdir(exist_ok=True)
    subprocess.run(["mount", "--bind", folder, point], check=True, timeout=30)
    try:
        yield point
    finally:
        wait_for(lambda: not is_mounted(point) or not subprocess.call(["umount", "-q", point]))


@pytest.mark.parametrize("what", ["the source", "a folder in it", "another folder"])
def test_a_write_waits_for_storage_that_is_not_mounted(data, tmp_path, mount, what):
    storage = write(tmp_path / "storage", {"train-0": CLEAN} if what == "the source" else {})
    storage.mkdir(exist_ok=True)
    point = {"the source": data, "a folder in it": data / "out"}.get(what, tmp_path / "kept")
    write(data, {} if what == "the source" else {"train-0": CLEAN})
    with bound(storage, point):
        view = mount(data, "--writes", point if what == "another folder" else data)
        folder = view / "out" if what == "a folder in it" else view
        (folder / "first").write_bytes(b"1")
    with futures.ThreadPoolExecutor() as pool:
        writing = pool.submit((folder / "second").write_bytes, b"2")
        listing = pool.submit(os.listdir, folder)
        wait_for(lambda: "is not mounted" in log_of(view))
        assert not (writing.done() or listing.done())
        with bound(storage, point):
            assert writing.result(30) == 1 and "first" in listing.result(30)
    assert (storage / "second").read_bytes() == b"2" and os.listdir(point) == []


def test_it_fails_once_the_wait_is_over(data, tmp_path, mount):
    with bound(write(tmp_path / "storage", {"train-0": CLEAN}), data):
        view = mount(data, "--writes", data, "--wait=0")
    assert outcome((view / "out").mkdir) == outcome((view / "out").stat) == errno.EIO
    assert (view / "train-0").stat().st_size == len(CLEAN) and os.listdir(data) == []


def test_files_of_two_filesystems_are_never_taken_for_one(data, mount):
    with ExitStack() as stack:
        for name in "ab":
            (point := write(data, {"train-0": CLEAN}) / name).mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "none", point], check=True, timeout=30)
            stack.callback(subprocess.run, ["umount", "-l", point], timeout=30)
            (point / "file").write_text(name)
        view = mount(data, "--writes", data)
        assert (data / "a/file").stat().st_ino == (data / "b/file").stat().st_ino
        assert not os.path.samefile(view / "a/file", view / "b/file")


def test_a_folders_fsync_reaches_the_storage(data, mount, binding):
    """The folders of /proc refuse it, so the error shows that it has got there."""

    def sync(folder):
        fd = os.open(folder, os.O_RDONLY)
        try:
            return outcome(os.fsync, fd)
        finally:
            os.close(fd)

    with bound("/proc/sys/fs", write(data, {"train-0": CLEAN}) / "out"):
        view = mount(data, "--writes", data, "--exclude=out")
        assert sync(view / "out") == sync(data / "out") == errno.EINVAL and sync(view) is None
