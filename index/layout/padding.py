"""Lengthens a protobuf message with a field that its parser does not know, and so skips."""

from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, header, masked
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.protobuf import is_message, varint

_HIGHEST_FIELD = b"\xfa\xff\xff\xff\x0f"  # number 2**29 - 1, length-delimited
_FIELD_15 = b"\x7a"  # for gaps too small for that; Example and SequenceExample use 1 and 2

SMALLEST_GAP = 2


def field_start(gap: int) -> bytes:
    """The tag and length of a field that takes exactly `gap` bytes when zeros fill it."""
    tag = _HIGHEST_FIELD if gap > len(_HIGHEST_FIELD) else _FIELD_15
    width = 1
    while (length := gap - len(tag) - width) >> 7 * width:
        width += 1
    return tag + varint(length, width)


def can_be_padded(payload: memoryview) -> bool:
    return is_message(lambda at, size: bytes(payload[at : at + size]), 0, len(payload))


def frame_into(place: memoryview, payload: memoryview) -> None:
    """Write a record that fills `place` exactly. `place` holds zeros."""
    place[:HEADER] = header(len(place) - OVERHEAD)
    end = HEADER + len(payload)
    place[HEADER:end] = payload
    if gap := len(place) - FOOTER - end:
        start = field_start(gap)
        place[end : end + len(start)] = start
    place[-FOOTER:] = masked(crc32c(place[HEADER:-FOOTER]))
