"""The kernel's table of mounts. Reading it never touches a mount, so it can't hang on one."""

import os
import re
from typing import NamedTuple

from .paths import within
from .text import printable

OUR_TYPE = "fuse.tfrecordfs"  # a listing of the source must not walk into one of our own mounts

# Only one host can use these at a time. Any other type may be shared, including one that is new.
_LOCAL = re.compile(
    r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|reiserfs|nilfs2|ubifs|hfsplus|(v|ex)fat|ntfs3?"
    r"|fuseblk|(dev)?tmpfs|ramfs|rootfs|overlay|aufs|shiftfs|ecryptfs|squashfs|erofs|wslfs|lxfs"
)
# These may fetch a range again each time that it is read, because they can bypass the page cache.
_UNCACHED = re.compile(r"9p|beegfs|gpfs|virtiofs|fuse(\..*)?")
# An object-store mount keeps one download going for each open file, and starts it again for every
# read that is out of order. There are many, so every named type of FUSE is taken for one, except
# these, which are known to serve any range as cheaply.
_ANY_ORDER = re.compile(
    r"fuse\.(sshfs|ceph(-fuse)?|glusterfs|daos|juicefs|mfs|quobyte|seaweedfs|squashfuse.*)"
)
# A mount with the bare type `fuse` has only its source to go by: a program's name, a bucket's, or
# either with a path in the bucket. Other filesystems give a folder, a device or a class's name.
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]+([:#/].*)?|[^/@:]*:.*", re.S)


class Mounted(NamedTuple):
    id: int
    device: str
    point: str
    type: str
    source: str
    options: list[str]

    @property
    def owner(self) -> int:
        """The user who made a FUSE mount."""
        return next((int(o[8:]) for o in self.options if o.startswith("user_id=")), 0)


def mounts() -> list[Mounted]:
    """In the order they were made, so that the last at a point is the one on top."""
    try:
        with open("/proc/self/mountinfo", "rb") as table:
            lines = table.read().split(b"\n")[:-1]
    except OSError:
        return []
    found = []
    for line in lines:
        fields = [os.fsdecode(re.sub(rb"\\([0-7]{3})", _octal, f)) for f in line.split(b" ")]
        kind, source, options = fields[-3:]
        found.append(
            Mounted(int(fields[0]), fields[2], fields[4], kind, source, options.split(","))
        )
    return found


def _octal(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)])


def holding(path: str) -> Mounted | None:
    """The mount that a real path is on."""
    above = [mount for mount in mounts() if within(path, mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)


def in_place_over(source: str) -> Mounted | None:
    """A mount of ours that lies over its own source, if this path is in one."""
    mount = holding(os.path.realpath(source))
    in_place = mount and mount.type == OUR_TYPE and mount.source == printable(mount.point)
    return mount if in_place else None


def remote_type(path: str) -> str | None:
    """The type of a path's filesystem, if other hosts may be using it too."""
    mount = holding(path)
    return mount.type if mount and not _LOCAL.fullmatch(mount.type) else None


class Storage(NamedTuple):
    """How a filesystem is best read."""

    is_uncached: bool = False  # so that no range should be read twice
    is_streaming: bool = False  # so that each open file should be read in order


def storage_of(device: int) -> Storage:
    """`device` is a file's `st_dev`."""
    wanted = f"{os.major(device)}:{os.minor(device)}"
    mount = next((each for each in mounts() if each.device == wanted), None)
    if not (mount and _UNCACHED.fullmatch(mount.type)):
        return Storage()
    if mount.type == "fuse":
        return Storage(True, bool(_BUCKET.fullmatch(mount.source)))
    return Storage(True, mount.type.startswith("fuse.") and not _ANY_ORDER.fullmatch(mount.type))
