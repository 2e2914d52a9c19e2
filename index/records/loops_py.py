"""The inner loops of indexing, in Python on `crc32c`. `_native.c` gives the same answers."""

import re
import struct

from crc32c import crc32c as crc32c
from crc32c import hardware_based

CRC_ENGINE = "hardware" if hardware_based else "software"

_HEADER = struct.Struct("<III").unpack_from
_FOOTER = struct.Struct("<I").unpack_from
_FOUR_ZEROS = re.compile(b"\0\0\0\0").search
_ZEROS = re.compile(b"\0*").match


def _masked(data: memoryview) -> int:
    crc = crc32c(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def walk_records(data: bytes | bytearray | memoryview, limit: int, /) -> tuple[int, bytes, bytes]:
    """Follow valid records from the start of `data`, for as long as they start before `limit`.

    Returns the bytes they cover, their payload lengths (u32 LE each) and their footers.
    """
    view = memoryview(data)
    last = len(view) - 16
    at = 0
    lengths: list[int] = []
    tags = bytearray()
    while at < limit and at <= last:
        length, high, check = _HEADER(view, at)
        if high or at + length > last or _masked(view[at : at + 8]) != check:
            break
        footer = at + 12 + length
        if _masked(view[at + 12 : footer]) != _FOOTER(view, footer)[0]:
            break
        lengths.append(length)
        tags += view[footer : footer + 4]
        at = footer + 4
    return at, struct.pack(f"<{len(lengths)}I", *lengths), bytes(tags)


def find_header(data: bytes | bytearray | memoryview, /) -> int:
    """The offset of the first whole, valid header that claims less than 4 GiB, or -1."""
    view = memoryview(data)
    at = 0
    while zeros := _FOUR_ZEROS(view, at + 4, len(view) - 4):
        at = zeros.start() - 4
        length, _, check = _HEADER(view, at)
        if not length and not check and (run := _ZEROS(view, at)):
            at = run.end() - 11  # twelve zeros are no header
        elif _masked(view[at : at + 8]) == check:
            return at
        else:
            at += 1
    return -1


def fold(ring: bytearray | memoryview, data: bytes | bytearray | memoryview, at: int, /) -> None:
    """XOR each byte of `data` into `ring`, from the place `at` on, and round and round."""
    if not (width := len(ring)):
        return
    view, rest = memoryview(data), width - at % width
    total = int.from_bytes(ring, "little") ^ int.from_bytes(view[:rest], "little") << 8 * (
        at % width
    )
    for start in range(rest, len(view), width):
        total ^= int.from_bytes(view[start : start + width], "little")
    ring[:] = total.to_bytes(width, "little")
