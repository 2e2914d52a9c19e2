"""What a batch system or a container decides about this process: its signals and its cores."""

import os
import signal
from contextlib import suppress

# A batch system may send these to every process of a job, while the job's command goes on.
JOB_SIGNALS = {
    getattr(signal, f"SIG{name}")
    for name in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU"]
}


def allowed_cores() -> int:
    """The cores that both the affinity mask and a container's quota allow."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, -(-quota // period))
    return cores
