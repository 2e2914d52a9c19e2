"""A checksum of a whole published file, in a block after its last page, where LMDB never looks.

It shows any damage, and much sooner than checking every value does.
"""

import os

from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.window import WINDOW

_MAGIC, _SIZE = b"tfrecordfs seal\n", 4096


def append(path: str) -> None:
    with open(path, "a+b") as file:
        file.write(_block_for(file.fileno(), file.tell()))
        file.flush()
        os.fsync(file.fileno())


def holds(fd: int) -> bool | None:
    """Whether the checksum is right, or None if the file has none."""
    size = max(0, os.fstat(fd).st_size - _SIZE)
    block = os.pread(fd, _SIZE, size)
    return block == _block_for(fd, size) if block.startswith(_MAGIC) else None


def _block_for(fd: int, size: int) -> bytes:
    crc = 0
    for offset in range(0, size, WINDOW):
        crc = crc32c(os.pread(fd, min(WINDOW, size - offset), offset), crc)
    return (_MAGIC + crc.to_bytes(4, "little")).ljust(_SIZE, b"\0")
