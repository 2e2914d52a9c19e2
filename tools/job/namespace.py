"""Gives one process a mount namespace of its own, with some paths covered by others.

Root needs nothing more. Anyone else needs a user namespace too, in which they keep their own ids.
The rights that it gives them are gone as soon as they run another program.
"""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from tfrecordfs.index.base.process import call_libc

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000

ALLOW_THEM = (
    "The administrator can allow them with the sysctl user.max_user_namespaces, or on Ubuntu with "
    "kernel.apparmor_restrict_unprivileged_userns=0."
)


def enter(covers: Mapping[str, str]) -> None:
    """Show each value at the path of its key. The process must have only one thread."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        call_libc("unshare", _NEW_MOUNTS)
    except OSError:
        call_libc("unshare", _NEW_USERS | _NEW_MOUNTS)
        ids = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in ids.items():
            Path("/proc/self", name).write_text(text)
    # The host's later mounts still arrive here, and none of ours goes the other way.
    call_libc("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None)
    for path, cover in covers.items():
        flags = ctypes.c_ulong(_BIND | _RECURSIVE)
        call_libc("mount", os.fsencode(cover), os.fsencode(path), None, flags, None)


def why_forbidden() -> str:
    """Tries it in a process that is thrown away. Returns "" if it works."""
    if (pid := os.fork()) == 0:
        number = 1
        try:
            enter({"/proc": "/proc"})
            number = 0
        except OSError as error:
            number = error.errno or 1
        finally:
            os._exit(number)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return "" if not code else os.strerror(code) if code > 0 else "a sandbox kills the call"
