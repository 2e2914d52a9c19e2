"""Binding and retiring inodes, and retrying opens, against a model of libfuse's table."""

import errno
import os
import shutil
import threading
from concurrent import futures

import pytest
from inprocess import view_of
from kit import examples, replace, shard, write

from tfrecordfs.vfs.fuse.adapter import Filesystem
from tfrecordfs.vfs.fuse.handles import Requester

OLD, NEW, NEWER = (shard(examples(count)) for count in (10, 20, 30))
ME = Requester(0, 0, 1)


class Kernel:
    """A node id is the path itself. A rename waits for `may_rename`, as one may in libfuse."""

    def __init__(self, inodes):
        self._inodes = inodes
        self.may_rename = threading.Event()
        self.may_rename.set()
        self.refusal = None
        self.renamed, self.notices = {}, []

    def node_id(self, path):
        if self.refusal:
            raise self.refusal
        return path

    def rename(self, folder, old, new):
        assert self.may_rename.wait(30)
        old_path, new_path = (os.fsdecode(os.path.join(folder, name)) for name in (old, new))
        self._inodes.renaming(old_path, os.fsdecode(new))
        self.renamed[old_path] = new_path

    def forget_name(self, folder, name):
        self.notices.append(("name", os.path.join(folder, name)))

    def forget_content(self, node, start=0, size=0):
        self.notices.append(("content", node))


class Mount:
    def __init__(self, view):
        self.view, self.fs = view, Filesystem(view)
        self.kernel = Kernel(self.fs.inodes)
        self.fs.inodes.start(self.kernel)

    def size(self, path):
        return self.fs.stat(path, lambda: ME).size

    def open(self, path, flags=os.O_RDONLY):
        return self.fs.open(path, flags, ME, tuple)

    def read(self, handle, direct=False):
        buffer = memoryview(bytearray(99_999))
        return bytes(buffer[: self.fs.read(handle, buffer, 0, direct)])

    def reload(self):
        self.view.reload()
        return self.fs.inodes.settle()

    def errno_of(self, call, *args):
        with pytest.raises((OSError, RuntimeError)) as failure:
            call(*args)
        return self.fs.errno_for("test", failure.value)


@pytest.fixture
def fake(data):
    with view_of(write(data, {"sub/a": OLD, "b": OLD})) as view:
        mount = Mount(view)
        yield mount
        mount.kernel.may_rename.set()
        for handle in list(mount.fs.handles.open):
            mount.fs.release(handle)


def test_a_retired_inode_keeps_its_version_and_the_path_gets_the_new(data, fake):
    handle, direct = fake.open("sub/a")
    replace(data / "sub/a", NEW)
    assert fake.reload() is None and not direct
    assert fake.size("sub/a") == len(NEW) and ("name", b"sub/a") in fake.kernel.notices
    assert fake.size(fake.kernel.renamed["sub/a"]) == fake.fs.fstat(handle).size == len(OLD)
    assert fake.read(handle) == OLD and fake.read(fake.open("sub/a")[0]) == NEW


def test_a_path_that_the_kernel_never_saw_needs_no_retiring(data, fake):
    fake.view.lookup("b")
    replace(data / "b", NEW)
    fake.reload()
    assert fake.kernel.renamed == {} and fake.size("b") == len(NEW)


def test_while_the_rename_is_held_up_the_old_inode_gives_the_old_size(data, fake):
    fake.size("b")
    fake.kernel.may_rename.clear()
    replace(data / "b", NEW)
    fake.view.reload()
    assert fake.size("b") == len(OLD)
    fake.kernel.may_rename.set()
    assert fake.fs.inodes.settle() is None and fake.size("b") == len(NEW)


def test_an_open_that_finds_the_change_is_retried(data, fake):
    fake.size("b")
    fake.kernel.may_rename.clear()
    replace(data / "b", NEW)
    assert fake.errno_of(fake.open, "b") == errno.ESTALE
    with futures.ThreadPoolExecutor(1) as pool:
        lookup = pool.submit(fake.size, "b")
        with pytest.raises(futures.TimeoutError):  # any other lookup would have given up by now
            lookup.result(0.5)
        fake.kernel.may_rename.set()
        assert lookup.result(30) == len(NEW)
    handle, direct = fake.open("b")
    assert fake.read(handle) == NEW and not direct


def test_where_retiring_fails_the_bytes_are_still_right(data, fake):
    fake.size("sub/a")
    fake.kernel.refusal = PermissionError(errno.EPERM, "Operation not permitted")
    replace(data / "sub/a", NEW)
    assert fake.reload() == "Operation not permitted"
    assert fake.errno_of(fake.open, "sub/a") == errno.ESTALE
    handle, direct = fake.open("sub/a")
    assert direct and fake.read(handle, direct=True) == NEW and fake.size("sub/a") == len(OLD)
    assert fake.errno_of(fake.read, handle) == errno.EIO  # never into the old inode's cache
    fake.kernel.refusal = None
    assert fake.fs.inodes.settle() is None and fake.size("sub/a") == len(NEW)


def test_a_folder_keeps_its_inode_unless_it_is_gone(data, fake):
    fake.size("sub"), fake.size("sub/a")
    (data / "sub").chmod(0o700)
    fake.reload()
    assert fake.fs.stat("sub", None).stat.mode & 0o777 == 0o700
    assert fake.kernel.renamed == {} and fake.kernel.notices == [("content", b"sub")]
    shutil.rmtree(data / "sub")
    fake.reload()
    assert list(fake.kernel.renamed) == ["sub/a", "sub"]
    assert fake.errno_of(fake.size, "sub") == errno.ENOENT


def test_a_listing_goes_on_from_an_offset_and_skips_what_was_removed(data, fake):
    handle = fake.fs.opendir("", ME, tuple)
    assert [name for name, *_ in fake.fs.readdir(handle, 0)] == [".", "..", "b", "sub"]
    (data / "b").unlink()
    fake.reload()
    assert [(name, offset) for name, _, offset in fake.fs.readdir(handle, 2)] == [("sub", 4)]


@pytest.mark.parametrize("flags", [os.O_WRONLY, os.O_RDWR, os.O_TRUNC])
def test_opening_to_write_is_refused(fake, flags):
    assert fake.errno_of(fake.open, "b", flags) == errno.EROFS


@pytest.mark.parametrize(
    "error",
    [OSError("no errno"), OSError(errno.ERANGE, ""), OSError(errno.EAGAIN, ""), SystemExit()],
)
def test_any_other_error_is_eio_and_is_counted(fake, error):
    assert fake.fs.errno_for("read", error) == errno.EIO and fake.view.stats.failed_reads == 1
