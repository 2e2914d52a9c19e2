"""What is kept of a file's `stat`, and the test of whether it is still the same version."""

import os
from operator import attrgetter
from typing import NamedTuple

_FIELDS = attrgetter(
    "st_size", "st_mtime_ns", "st_ino", "st_mode", "st_uid", "st_gid", "st_atime_ns", "st_ctime_ns"
)


class Signature(NamedTuple):
    """What tells one version of a file from another, without reading it.

    Not every field is always known. The index stores no inode number, and a published index is
    used on copies with other mtimes. So compare signatures with `matches`, never with `==`.
    """

    size: int
    mtime: int | None = None
    inode: int | None = None

    def matches(self, other: "Signature") -> bool:
        """Whether the two agree in every field that both know."""
        pairs = zip(self, other, strict=True)
        return self == other or all(a == b or a is None or b is None for a, b in pairs)


class Stat(NamedTuple):
    """Times are in nanoseconds."""

    size: int
    mtime: int
    inode: int
    mode: int
    uid: int
    gid: int
    atime: int
    ctime: int

    @classmethod
    def of(cls, st: os.stat_result) -> "Stat":
        return tuple.__new__(cls, _FIELDS(st))

    @property
    def signature(self) -> Signature:
        return Signature(self.size, self.mtime, self.inode)
