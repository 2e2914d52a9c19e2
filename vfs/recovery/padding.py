"""Lengthens a protobuf message with a field that its parser does not know, and so skips."""

from collections.abc import Callable

_HIGHEST_FIELD = b"\xfa\xff\xff\xff\x0f"  # number 2**29 - 1, length-delimited
_FIELD_15 = b"\x7a"  # for gaps too small for that; Example and SequenceExample use 1 and 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MOST_FIELDS = 10_000

SMALLEST_GAP = 2


def field_start(gap: int) -> bytes:
    """The tag and length of a field that takes exactly `gap` bytes when zeros fill it."""
    tag = _HIGHEST_FIELD if gap > len(_HIGHEST_FIELD) else _FIELD_15
    width = 1
    while (length := gap - len(tag) - width) >> 7 * width:
        width += 1
    return tag + bytes(length >> 7 * at & 0x7F | (at < width - 1) << 7 for at in range(width))


def is_message(peek: Callable[[int, int], bytes], at: int, stop: int) -> bool:
    """Whether a range is a sequence of whole fields, so that one more may follow."""
    for _ in range(_MOST_FIELDS):
        if at >= stop:
            return at == stop
        tag, at = _varint(peek, at, stop)
        wire_type = tag & 7
        if not 0 < tag >> 3 < 1 << 29 or wire_type not in (0, 1, 2, 5):
            return False
        if wire_type in _FIXED_WIDTHS:
            at += _FIXED_WIDTHS[wire_type]
        else:
            value, at = _varint(peek, at, stop)
            at += value if wire_type == 2 else 0
    return False


def _varint(peek: Callable[[int, int], bytes], at: int, stop: int) -> tuple[int, int]:
    """The value and where it ends, which is past `stop` if it is malformed."""
    value = 0
    for position, byte in enumerate(peek(at, 10)):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, at + position + 1
    return 0, stop + 1
