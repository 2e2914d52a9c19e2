"""What Linux says about a process, such as its signals and cores, and raw calls to Linux."""

import ctypes
import os
import signal
from contextlib import suppress

# A batch system may send these to every process of a job, while the job's command goes on.
JOB_SIGNALS = {
    getattr(signal, f"SIG{name}")
    for name in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU"]
}
# As a mask of /proc/PID/status.
_NEVER_FATAL = sum(
    1 << getattr(signal, f"SIG{name}") - 1
    for name in ["CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH"]
)
_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(name: str, *arguments: object) -> int:
    """For the system calls that Python lacks. It raises OSError, as those in `os` do."""
    if (result := int(getattr(_libc, name)(*arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def punch_hole(fd: int, start: int, size: int) -> None:
    """Give a range of a file back to its disk."""
    how = 3  # FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it requires
    call_libc("fallocate", fd, how, ctypes.c_int64(start), ctypes.c_int64(size))


def allowed_cores() -> int:
    """The cores that both the affinity mask and a container's quota allow."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, -(-quota // period))
    return cores


def is_dying(thread: int) -> bool | None:
    """Whether another process's thread has ended, or has a fatal signal. None if it is hidden."""
    if not thread:
        return None
    with suppress(OSError, KeyError), open(f"/proc/{thread}/status", "rb") as status:
        fields = dict(line.partition(b":")[::2] for line in status)
        own, shared, blocked, ignored, caught = (
            int(fields[name], 16)
            for name in (b"SigPnd", b"ShdPnd", b"SigBlk", b"SigIgn", b"SigCgt")
        )
        is_killed = (own | shared) & ~(blocked | ignored | caught | _NEVER_FATAL)
        return bool(is_killed) or fields[b"State"].split()[0] in (b"Z", b"X")
    try:
        os.kill(thread, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError) or None
    return None
