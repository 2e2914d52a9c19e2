"""Just enough of protobuf's wire format to tell a message, and to read or add a simple field."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

Peek = Callable[[int, int], bytes]  # given an offset and a size

_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MOST_FIELDS = 10_000


class Field(NamedTuple):
    number: int
    value: int | None  # for a whole number
    start: int  # of its bytes
    stop: int


def fields(peek: Peek, at: int, stop: int) -> Iterator[Field]:
    """The fields in a range. Raises ValueError on reaching bytes that are not one."""
    while at < stop:
        tag, start = _read_varint(peek, at)
        wire_type, value = tag & 7, None
        if wire_type in _FIXED_WIDTHS:
            at = start + _FIXED_WIDTHS[wire_type]
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(peek, start)
            at = start + length
        else:
            value, at = _read_varint(peek, start)
        if not 0 < tag >> 3 < 1 << 29 or wire_type not in (0, 1, 2, 5) or at > stop:
            raise ValueError("not a protobuf field")
        yield Field(tag >> 3, value, start, at)


def is_message(peek: Peek, at: int, stop: int) -> bool:
    """Whether a range is a sequence of whole fields, so that one more may follow."""
    with suppress(ValueError):
        return next(islice(fields(peek, at, stop), _MOST_FIELDS, None), None) is None
    return False


def varint(value: int, width: int = 0) -> bytes:
    """A whole number, in as few bytes as it needs or in `width` bytes."""
    width = width or max(1, -(-value.bit_length() // 7))
    return bytes(value >> 7 * at & 0x7F | (at < width - 1) << 7 for at in range(width))


def _read_varint(peek: Peek, at: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = 0
    for position, byte in enumerate(peek(at, 10)):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, at + position + 1
    raise ValueError("not a varint")
