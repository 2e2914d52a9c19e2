"""One open file or folder of the job's. Nothing is cached or checked. Any thread may call."""

import fcntl
import os
from collections.abc import Callable
from ctypes import c_int64

from tfrecordfs.index.base.process import call_libc

from .answers import errand
from .pins import Pin
from .storage import Descriptor, Place


class OwnFile:
    def __init__(self, real: Descriptor, pin: Pin | None = None) -> None:
        """It keeps its inode's `pin` in place. One that stands behind the view's has none."""
        self.real = real
        self.pin = pin

    @errand
    def stat(self) -> os.stat_result:
        return os.fstat(self.real.fd)

    @errand
    def read(self, size: int, offset: int) -> bytes:
        return os.pread(self.real.fd, size, offset)

    @errand
    def write(self, data: bytes, offset: int, flags: int) -> int:
        """`flags` are the job's descriptor's now. With O_APPEND, the storage chooses the offset."""
        ours = fcntl.fcntl(self.real.fd, fcntl.F_GETFL)
        if (ours ^ flags) & os.O_APPEND:
            fcntl.fcntl(self.real.fd, fcntl.F_SETFL, ours ^ os.O_APPEND)
        return os.pwrite(self.real.fd, data, offset)

    @errand
    def truncate(self, size: int) -> None:
        os.ftruncate(self.real.fd, size)

    @errand
    def change(self, how: Callable[[Place], None]) -> None:
        how(Place(self.real))

    @errand
    def allocate(self, mode: int, offset: int, size: int) -> None:
        call_libc("fallocate", self.real.fd, mode, c_int64(offset), c_int64(size))

    @errand
    def sync(self) -> None:
        os.fsync(self.real.fd)

    @errand
    def flush(self) -> None:
        """Network storage reports a write that has failed when any descriptor is closed."""
        os.close(os.dup(self.real.fd))
