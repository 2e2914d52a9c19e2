"""What is kept of a file's `stat`. Times are in nanoseconds."""

import os
from operator import attrgetter
from typing import NamedTuple

_FIELDS = attrgetter(
    "st_size", "st_mtime_ns", "st_ino", "st_mode", "st_uid", "st_gid", "st_atime_ns", "st_ctime_ns"
)


class Stat(NamedTuple):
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
    def version(self) -> tuple[int, int, int]:
        return self.size, self.mtime, self.inode
