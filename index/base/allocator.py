"""Settings of the allocator and the garbage collector that matter to speed and memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_buffers() -> None:
    """By default glibc unmaps each freed segment buffer, and the kernel zeroes the next."""
    import ctypes

    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 32 << 20)
        mallopt(_MMAP_THRESHOLD, 4 << 20)
        mallopt(_ARENA_MAX, 1)


def trim() -> None:
    """Give the system back what loading a large catalog has left free."""
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def bulk() -> Iterator[None]:
    """For making a few objects per file, which the collector would go over again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # count them as old, without the two passes that takes
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()
