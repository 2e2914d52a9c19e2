"""Chooses the inner loops: C where pip could build it, otherwise Python."""

import os

try:
    if os.environ.get("TFRECORDFS_PURE_PYTHON", "").lower() not in ("", "0", "false", "no", "off"):
        raise ImportError
    from ._native import CRC_ENGINE, crc32c, find_header, walk_records

    NATIVE = True
except ImportError:
    from .loops_py import CRC_ENGINE, crc32c, find_header, walk_records

    NATIVE = False

__all__ = ["CRC_ENGINE", "NATIVE", "crc32c", "find_header", "walk_records"]
