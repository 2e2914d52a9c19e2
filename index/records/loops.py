"""Chooses the inner loops: C where pip could build it, otherwise Python."""

import os
from typing import TYPE_CHECKING

try:
    if os.environ.get("TFRECORDFS_PURE_PYTHON", "").lower() not in ("", "0", "false", "no", "off"):
        raise ImportError
    from . import _native as _loops

    NATIVE = True
except ImportError:
    if not TYPE_CHECKING:  # the two modules have the same functions
        from . import loops_py as _loops

    NATIVE = False

CRC_ENGINE = _loops.CRC_ENGINE
crc32c = _loops.crc32c
find_header = _loops.find_header
fold = _loops.fold
walk_records = _loops.walk_records
