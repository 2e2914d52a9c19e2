"""Keeps a mount that others may use from showing them more than the source would.

Files are opened *as the caller*, so the kernel itself judges modes, ACLs and the folders that a
link leads through. Bytes taken from a replica go into a page cache that all users share, so the
replica's file must be no more private than the one being served.
"""

import ctypes
import errno
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tfrecordfs.index.sources.tree import Tree

# The C library's setgroups changes every thread. The system call changes only this one.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81, "s390x": 206}
_READ, _PASS = 0o444, 0o111
_ACLS = "system.posix_acl_access", "system.nfs4_acl"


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


def no_more_private(tree: Tree, fd: int, than: int) -> bool:
    """Whether everyone who may read the open file `than` may also read the open file `fd`."""
    try:
        return _gates(tree, fd) <= _gates(tree, than)
    except OSError:
        return False


def _gates(tree: Tree, fd: int) -> set[Hashable]:
    """Each restriction that a reader must pass: the file's own, and those of the folders above."""
    link = f"/proc/self/fd/{fd}"
    gates = {_gate(link, _READ)}
    path = os.readlink(link)
    while path != "/":
        path = os.path.dirname(path)
        gates.add(_gate(tree.reach(path), _PASS))
    return {gate for gate in gates if gate}


def _gate(path: str, needed: int) -> Hashable:
    """None if it lets everyone through. Two gates are equal only if they stop the same users.

    An ACL is not parsed. So it counts as a restriction, whatever it says, and equals only the same
    bytes when they are asked for the same right.
    """
    found = os.stat(path)
    # One form for files and folders: who is let through does not depend on which it is.
    granted = (found.st_mode & needed) // (needed & 7)
    acls = tuple((name, needed, acl) for name in _ACLS if (acl := _attribute(path, name)))
    return (found.st_uid, found.st_gid, granted, acls) if acls or granted != 0o111 else None


def _attribute(path: str, name: str) -> bytes:
    try:
        return os.getxattr(path, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return b""
        raise
