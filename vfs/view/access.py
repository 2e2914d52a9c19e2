"""Keeps a mount that others may use from showing them more than the source would.

Files are opened *as the caller*, so the kernel itself judges modes, ACLs and the folders that a
link leads through. Bytes taken from a replica go into a page cache that all users share, so the
replica's file must be no more private than the one being served; see `sources.gates`.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# The C library's setgroups changes every thread. The system call changes only this one.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81, "s390x": 206}


class Caller(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]


@contextmanager
def acting_as(caller: Caller | None) -> Iterator[None]:
    """Give this thread the caller's rights to files. Only root can. None keeps our own."""
    if caller is None:
        yield
        return
    own = Caller(os.geteuid(), os.getegid(), tuple(os.getgroups()))
    try:
        _become(caller)
        yield
    finally:
        _become(own)


def _become(user: Caller) -> None:
    libc = ctypes.CDLL(None)
    groups = (ctypes.c_uint * len(user.groups))(*user.groups)
    number = _SETGROUPS.get(os.uname().machine)
    failed = number is None or libc.syscall(number, len(groups), groups)
    for change, value in ((libc.setfsgid, user.gid), (libc.setfsuid, user.uid)):
        change(ctypes.c_uint(value))
        # These report no errors. Each returns the value from before the call.
        failed = ctypes.c_uint(change(ctypes.c_uint(value))).value != value or failed
    if failed:
        raise OSError(errno.EACCES, "can't take on the caller's identity")
