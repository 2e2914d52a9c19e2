"""Data that is not on a local disk: NFSv4's ACLs, URLs, and the recipe for a bucket."""

import os
import shutil
import struct
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import stalefs
from driver import COMMAND, cli, rclone_mount
from kit import (
    compress,
    examples,
    needs_root,
    rot,
    shard,
    uncache,
    without,
    write,
)

import tfrecordfs
from tfrecordfs.index.base import mounts
from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.sources.gates import no_more_private
from tfrecordfs.index.sources.tree import Tree

PAYLOADS = examples(20)
CLEAN = shard(without(PAYLOADS, 3))

RIGHTS = {"r": 0x1, "w": 0x2, "a": 0x4, "n": 0x8, "N": 0x10, "x": 0x20, "D": 0x40, "t": 0x80}
RIGHTS |= {"T": 0x100, "d": 0x10000, "c": 0x20000, "C": 0x40000, "o": 0x80000, "y": 0x100000}
FLAGS = {"f": 0x1, "d": 0x2, "i": 0x8, "S": 0x10, "g": 0x40}


def xdr(text):
    """An ACL as a server sends it, from the form that nfs4_getfacl prints."""
    data = struct.pack(">I", len(text.split()))
    for kind, flags, who, rights in (entry.split(":") for entry in text.split()):
        numbers = "AD".index(kind), sum(map(FLAGS.get, flags)), sum(map(RIGHTS.get, rights))
        data += struct.pack(">4I", *numbers, len(who)) + who.encode() + bytes(-len(who) % 4)
    return data


PUBLIC = "A::OWNER@:rwaxtTcCy A::GROUP@:rxtcy A::EVERYONE@:rxtcy"
TEAM_ONLY = "A::OWNER@:rwatTcCy A::GROUP@:rtcy A::EVERYONE@:tcy"


@pytest.fixture
def lends(tmp_path):
    """Whether a file on NFSv4 may lend to another. Each has a mode, an ACL and its folder's ACL."""
    server = write(tmp_path / "server", {"lender/a": b"", "borrower/a": b""})
    with stalefs.mounted(server, nfs := tmp_path / "nfs") as settle, closing(Tree("/")) as tree:

        def ask(lender, borrower):
            acls = {}
            for name, (mode, *own) in (("lender", lender), ("borrower", borrower)):
                (server / name / "a").chmod(mode)
                acls |= zip((server / name / "a", server / name), own, strict=False)
            settle(acls=acls)
            if lender[1:]:
                assert os.getxattr(nfs / "lender/a", "system.nfs4_acl") == lender[1]
            with open(nfs / "lender/a") as one, open(nfs / "borrower/a") as other:
                return no_more_private(tree, one.fileno(), other.fileno())

        yield ask


def test_an_acl_is_a_restriction_unless_the_source_has_the_same(lends):
    public, not_bob = xdr(PUBLIC), xdr(f"D::bob@lab:rx {PUBLIC}")
    for acl in (public, not_bob, b"\xff" * 4):
        assert lends([0o644, acl, acl], [0o644, acl, acl]) and lends([0o644], [0o644, acl])
        assert not lends([0o644, acl], [0o644]) and not lends([0o644, acl, acl], [0o644, acl])
    # Bob may read the borrower, and not the lender.
    assert not lends([0o640, xdr(TEAM_ONLY)], [0o640, xdr(f"A::bob@lab:r {TEAM_ONLY}")])
    unreadable = xdr(f"D::bob@lab:r {PUBLIC}")
    assert not lends([0o644, unreadable], [0o644, public, unreadable])


@needs_root
@pytest.mark.parametrize("denied", ["", "D::bob@lab:r"])
@pytest.mark.usefixtures("no_parity")
def test_a_replica_on_nfs4_heals_a_shared_mount(tmp_path, mount, denied):
    server, nfs = write(tmp_path / "server", {"data/a": CLEAN, "copy/a": CLEAN}), tmp_path / "nfs"
    with stalefs.mounted(server, nfs) as settle:
        acls = dict.fromkeys([server, *server.rglob("*")], xdr(PUBLIC))
        settle(acls=acls | {server / "copy/a": xdr(f"{denied} {PUBLIC}")})
        point = mount(nfs / "data", "--allow-other", "--replica", nfs / "copy")
        rot(server / "data/a", 20)
        uncache(nfs / "data/a")
        assert ((point / "a").read_bytes() == CLEAN) == (not denied)


def test_a_url_gets_advice_and_nothing_is_made(data, tmp_path):
    write(data, {"a": CLEAN})
    (here := tmp_path / "here").mkdir()
    for words in (
        ("index", "s3://bucket/data"),
        ("report", "gs://bucket/data"),
        ("mount", "az://bucket/data", "mnt"),
        ("run", "hdfs://host.invalid/data", "--", "true"),
        ("export", "S3A://bucket/data", "out"),
        ("publish", "simplecache::s3://bucket/data", "out"),
        ("cat", data / "a", "https://host.invalid/a"),
        ("mount", data, "s3://bucket/mnt"),
        ("export", data, "s3://bucket/out"),
        ("publish", data, "gs://bucket/out"),
        ("index", data, "--index", "s3://bucket/index"),
        ("mount", data, "mnt", "--replica", "s3://bucket/data"),
    ):
        message = cli(*words, code=1, cwd=here, timeout=30).stderr
        url = next(word for word in map(str, words) if "://" in word)
        assert f"{url}: this is a URL" in message and "Mount the bucket" in message
    helper = [Path(COMMAND).with_name("mount.fuse.tfrecordfs"), "s3://bucket/data", "mnt"]
    result = subprocess.run(helper, cwd=here, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "Mount the bucket" in result.stderr
    assert os.listdir(here) == []


def test_the_api_refuses_urls_and_takes_paths_that_look_like_them(data, tmp_path, monkeypatch):
    write(data, {"a": CLEAN})
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: tfrecordfs.build_index("s3://bucket/data"),
        lambda: tfrecordfs.build_index(Path("s3://bucket/data")),
        lambda: tfrecordfs.build_index(data, index=Path("s3://bucket/index")),
        lambda: tfrecordfs.open_shard("s3://bucket/data", "a"),
        lambda: tfrecordfs.open_shard(data, "a", replica="s3://bucket/data"),
        lambda: tfrecordfs.mount("s3://bucket/data").__enter__(),
    ):
        with pytest.raises(Error, match="Mount the bucket"):
            call()
    with pytest.raises(Error, match="Give the path alone"):
        tfrecordfs.build_index(f"file://{data}")
    assert not Path("s3:").exists()
    write(tmp_path, {"s3:/bucket/a": CLEAN})
    for path in ("s3:/bucket", "./s3://bucket"):
        assert tfrecordfs.build_index(path).totals.records == 19


@pytest.mark.parametrize(
    ("kinds", "is_local", "is_streaming"),
    [
        ("ext4 xfs btrfs zfs tmpfs overlay fuseblk", True, False),
        ("nfs4 lustre dvs virtiofs gfs2 ocfs2 pvfs2 vboxsf newfs fuse.sshfs", False, False),
        ("fuse fuse.rclone fuse.gcsfuse fuse.ossfs fuse.new", False, True),
    ],
)
def test_an_unknown_filesystem_is_on_the_safe_side(monkeypatch, kinds, is_local, is_streaming):
    for kind in kinds.split():
        table = [mounts.Mounted(1, "0:99", "/", kind, "my-bucket", [])]
        monkeypatch.setattr(mounts, "mounts", table.copy)
        assert mounts.remote_type("/data") == (None if is_local else kind)
        assert mounts.storage_of(os.makedev(0, 99)).is_streaming == is_streaming, kind


def test_a_bare_fuse_mount_is_read_in_order_if_its_source_may_be_a_bucket(monkeypatch):
    buckets = ["my-bucket", "gcsfuse", "data.example_1", "bucket:/train", "s3://b/k", "GCS:b"]
    for source in [*buckets, "/dev/fuse", "/srv/data", "Passthrough", "me@host:/data"]:
        monkeypatch.setattr(
            mounts, "mounts", [mounts.Mounted(1, "0:99", "/", "fuse", source, [])].copy
        )
        assert mounts.storage_of(os.makedev(0, 99)).is_streaming == (source in buckets), source


def test_rclone_is_read_in_order_and_once(data, tmp_path, mount):
    plain = shard(examples(150, 110_000))
    write(data, {"p-0": plain, "p-1": plain, "z-0": compress(plain, "gzip", level=0)})
    bucket = tmp_path / "bucket"

    def fetched():
        return int(Path(f"/proc/{rclone.pid}/io").read_text().split()[1]) / len(plain)

    def fetches_once(shards, work):
        """On a busy machine the kernel's own read-ahead may come out of order, so it gets tries."""
        for _ in range(3):
            before = fetched()
            work()
            if fetched() - before <= 1.2 * shards:
                return True
        return False

    def read(path, content):
        uncache(path)
        assert path.read_bytes() == content

    def export():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        cli("export", bucket, tmp_path / "out", "--copy")

    def cat(*names):
        assert cli("cat", *(bucket / each for each in names), text=False).stdout == plain * len(
            names
        )

    # To compare its checksum, rclone would read a local file a second time.
    with rclone_mount(data, bucket, "--no-checksum") as rclone:
        point = mount(bucket)
        assert fetched() >= 3  # so this does count what rclone fetches
        assert fetches_once(1, lambda: read(point / "p-0", plain))
        assert fetches_once(1, lambda: read(mount(bucket, "--encoding", "none") / "z-0", plain))
        assert fetches_once(3, export)
        assert fetches_once(1, lambda: cat("p-0"))
        assert fetches_once(2, lambda: cat("p-0", "p-1"))
