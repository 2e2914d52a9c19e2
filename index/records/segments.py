"""What a scan finds: segments of valid records, and the ranges skipped between them."""

import sys
from array import array
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from .framing import OVERHEAD, Bytes
from .loops import crc32c
from .window import WINDOW

SEGMENT = WINDOW


class Reason(str, Enum):
    """Why bytes are not served. The values are public: they appear in JSON and in the index."""

    BAD_HEADER = "bad_header"
    ZEROED_HEADER = "zeroed_header"
    BAD_PAYLOAD = "bad_payload"
    TRUNCATED = "truncated"
    TOO_LARGE = "too_large"
    UNREADABLE = "unreadable"
    NO_RECORDS = "no_records"
    OTHER_FORMAT = "other_format"
    NOT_INDEXED = "not_indexed"
    BAD_STREAM_HEADER = "bad_stream_header"
    BAD_DEFLATE = "bad_deflate"
    BAD_TRAILER = "bad_trailer"
    UNCLOSED_STREAM = "unclosed_stream"
    TRAILING_DATA = "trailing_data"
    BAD_EXAMPLE = "bad_example"
    MISSING_FEATURE = "missing_feature"
    BAD_IMAGE = "bad_image"


class Skip(NamedTuple):
    """A range that is not served."""

    offset: int
    length: int
    reason: Reason
    decompressed: bool = False  # the range counts bytes after inflating, not bytes of the file
    record: int | None = None  # for a failed content check: the number among the valid records
    detail: str = ""
    filename: str = ""  # the record's file-name feature


class Extent(NamedTuple):
    """Where a segment is, and its checksum. That is all that a healthy read needs."""

    offset: int
    size: int
    crc: int

    def matches(self, data: Bytes) -> bool:
        return len(data) == self.size and crc32c(data) == self.crc


class Segment(NamedTuple):
    """Up to SEGMENT bytes under one checksum.

    They are whole, adjacent, valid records, or else a part of one *large record*, which is longer
    than SEGMENT. Its length and tag stand in its first segment, and its later segments have none.
    """

    offset: int
    size: int
    crc: int
    lengths: bytes  # of each payload, u32 LE
    tags: bytes  # the first byte of each footer: tells a record from another of the same length

    def records(self) -> Iterator[tuple[int, int, int]]:
        """The offset, framed size and tag of each record that starts here."""
        offset = self.offset
        for length, tag in zip(u32s(self.lengths), self.tags, strict=True):
            yield offset, length + OVERHEAD, tag
            offset += length + OVERHEAD


def u32s(packed: bytes | bytearray) -> "array[int]":
    values = array("I", packed)
    if sys.byteorder == "big":
        values.byteswap()
    return values
