"""The inner loops of indexing, in Python on `crc32c`. `_native.c` gives the same answers."""

import re
import struct
from functools import lru_cache

from crc32c import crc32c as crc32c
from crc32c import hardware_based

CRC_ENGINE = "hardware" if hardware_based else "software"

_U64 = (1 << 64) - 1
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


def fold(
    ring: bytearray | memoryview, data: bytes | bytearray | memoryview, at: int, trace: int = 0, /
) -> int:
    """XOR each byte of `data` into `ring`, from the place `at` on, and round and round.

    Returns the new `trace`. Each byte is XORed into that too, as into a ring of 8 bytes, and after
    each full turn it is scrambled by Marsaglia's xorshift. So it depends on the turn of each byte.
    """
    view, width, total = memoryview(data), len(ring), int.from_bytes(ring, "little")
    while view and width:
        part, view = view[: width - (at := at % width)], view[width - at :]
        turn = int.from_bytes(part, "little") << 8 * at
        total ^= turn
        for bits, mask in _halves(width):
            turn = turn >> bits ^ turn & mask
        trace ^= turn
        if (at := at + len(part)) == width:
            trace ^= trace << 13 & _U64
            trace ^= trace >> 7
            trace ^= trace << 17 & _U64
    ring[:] = total.to_bytes(width, "little")
    return trace


@lru_cache(maxsize=8)
def _halves(size: int) -> list[tuple[int, int]]:
    """The shifts and masks that fold a number of so many bytes in half, down to 64 bits."""
    shifts = (64 << power for power in reversed(range(((size - 1) // 8).bit_length())))
    return [(bits, (1 << bits) - 1) for bits in shifts]
