"""Who may read a file, as the restrictions that a reader must pass: its *gates*.

Bytes of one file may go where others read them only if that place has all the same gates.
"""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from .tree import Tree

READ, PASS = 0o444, 0o111
_ACLS = "system.posix_acl_access", "system.nfs4_acl"


class Gate(NamedTuple):
    uid: int
    gid: int
    granted: int  # a bit for its owner, its group and all others, as 0o111 has them
    acls: object

    def is_as_strict_as(self, other: "Gate") -> bool:
        """Whether all who pass it pass the other too, given that we ourselves have."""
        if self == other or self.acls or self.uid != os.geteuid() or self.granted & 0o001:
            return self == other
        has_same_group = self.gid == other.gid and other.granted & 0o010 and not other.acls
        return bool(has_same_group) or not self.granted & 0o010


def no_more_private(tree: Tree, fd: int, than: int) -> bool:
    """Whether everyone who may read the open file `than` may also read the open file `fd`."""

    def gates(link: str) -> set[Gate | None]:
        folders = (gate(tree.reach(each), PASS) for each in folders_above(os.readlink(link)))
        return {gate(link, READ), *folders} - {None}

    try:
        return gates(f"/proc/self/fd/{fd}") <= gates(f"/proc/self/fd/{than}")
    except OSError:
        return False


def folders_above(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := os.path.dirname(path))


def gate(path: str, needed: int) -> Gate | None:
    """None if it lets everyone through. Two gates are equal only if they stop the same users.

    An ACL is not parsed. So it counts as a restriction, whatever it says, and equals only the same
    bytes when they are asked for the same right.
    """
    found = os.stat(path)
    # One form for files and folders: who is let through does not depend on which it is.
    granted = (found.st_mode & needed) // (needed & 7)
    acls = tuple((name, needed, acl) for name in _ACLS if (acl := _attribute(path, name)))
    return Gate(found.st_uid, found.st_gid, granted, acls) if acls or granted != 0o111 else None


def _attribute(path: str, name: str) -> bytes:
    try:
        return os.getxattr(path, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return b""
        raise
