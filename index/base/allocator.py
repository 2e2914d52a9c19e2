"""Settings of glibc's allocator, for processes that are ours."""

import gc
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_buffers() -> None:
    """Keep freed segment buffers for the next read.

    By default glibc unmaps each one, so every read would fault in a MiB of fresh pages.
    """
    import ctypes

    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 32 << 20)
        mallopt(_MMAP_THRESHOLD, 4 << 20)
        mallopt(_ARENA_MAX, 1)


def trim() -> None:
    """Give the system back what loading a large catalog has left free."""
    import ctypes

    gc.collect()  # this empties Python's lists of spare objects, each of which can hold a MiB
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
