"""What a scan finds: segments of valid records, and the ranges skipped between them."""

import errno
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from itertools import groupby
from typing import NamedTuple

from .framing import FOOTER, OVERHEAD, Bytes
from .loops import crc32c
from .window import WINDOW, ByteSource, read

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
    COPY = "copy"
    BROKEN_ELEMENT = "broken_element"
    OUT_OF_STEP = "out_of_step"
    BAD_EXAMPLE = "bad_example"
    MISSING_FEATURE = "missing_feature"
    BAD_IMAGE = "bad_image"
    OFF_SCHEMA = "off_schema"
    REJECTED = "rejected"


CONTENT_REASONS = {
    Reason.BAD_EXAMPLE,
    Reason.MISSING_FEATURE,
    Reason.BAD_IMAGE,
    Reason.OFF_SCHEMA,
    Reason.REJECTED,
}
CUT_REASONS = {Reason.TRUNCATED, Reason.UNCLOSED_STREAM}
_LONGEST_WRAPPER = 10  # a stock gzip header


class Skip(NamedTuple):
    """A range that is not served."""

    offset: int
    length: int
    reason: Reason
    decompressed: bool = False  # the range counts bytes after inflating, not bytes of the file
    record: int | None = None  # for a failed content check: the number among the valid records
    detail: str = ""
    filename: str = ""  # the record's file-name feature

    @property
    def is_only_wrapping(self) -> bool:
        """Whether it is just the header or the trailer of a compressed stream, with no records."""
        is_wrapper = self.reason in (Reason.BAD_STREAM_HEADER, Reason.BAD_TRAILER)
        return is_wrapper and self.length <= _LONGEST_WRAPPER


class Extent(NamedTuple):
    """Where a segment is, and its checksum. That is all that a healthy read needs."""

    offset: int
    size: int
    crc: int

    @property
    def stop(self) -> int:
        return self.offset + self.size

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
    # Each record's footer, which tells it from another of the same length. An index may have only
    # *short* tags, which are the first bytes of those.
    tags: bytes

    @property
    def record_count(self) -> int:
        return len(self.lengths) // 4

    @property
    def has_short_tags(self) -> bool:
        return len(self.tags) < len(self.lengths)

    def with_short_tags(self) -> "Segment":
        return self if self.has_short_tags else self._replace(tags=self.tags[::FOOTER])

    def tags_of(self, start: int, stop: int) -> bytes:
        size = 1 if self.has_short_tags else FOOTER
        return self.tags[size * start : size * stop]

    def records(self) -> Iterator[tuple[int, int, bytes]]:
        """The offset, framed size and tag of each record that starts here."""
        offset, tags, size = self.offset, self.tags, 1 if self.has_short_tags else FOOTER
        for length, at in zip(u32s(self.lengths), range(0, len(tags), size), strict=True):
            yield offset, length + OVERHEAD, tags[at : at + size]
            offset += length + OVERHEAD


def comparable(*maps: list[Segment]) -> Sequence[list[Segment]]:
    """The segments of several scans, all with tags of one size."""
    if any(segment.has_short_tags for each in maps for segment in each):
        return [[segment.with_short_tags() for segment in each] for each in maps]
    return maps


def whole_records(items: Iterable[Segment | Skip]) -> Iterator[list[Segment] | Skip]:
    """Groups the segments of each large record. Any other segment is a group by itself."""
    whole: list[Segment] = []
    left = 0  # bytes of the group that are still to come
    for item in items:
        if isinstance(item, Skip):
            yield item
            continue
        if not whole:
            left = u32s(item.lengths)[0] + OVERHEAD if item.record_count == 1 else item.size
        whole.append(item)
        if (left := left - item.size) <= 0:
            yield whole
            whole = []


def load(source: ByteSource, whole: list[Segment]) -> memoryview:
    """The bytes of a group from `whole_records`. Raises OSError unless they are as scanned."""
    start = whole[0].offset
    data = memoryview(read(source, start, sum(segment.size for segment in whole)))
    if any(crc32c(data[at - start :][:size]) != crc for at, size, crc, _, _ in whole):
        raise OSError(errno.EIO, "it no longer matches the index")
    return data


def drop_records(
    whole: list[Segment],
    dropped: Sequence[bool],
    reason: Reason,
    fetch: Callable[[list[Segment]], Bytes],
) -> Iterator[Segment | Skip]:
    """A group with skips in place of some records. Its bytes are fetched only if it is split."""
    first = whole[0]
    if not any(dropped):
        yield from whole
        return
    if all(dropped):
        yield Skip(first.offset, sum(segment.size for segment in whole), reason)
        return
    data, records = fetch(whole), list(first.records())
    for is_dropped, numbers in groupby(range(len(records)), dropped.__getitem__):
        run = list(numbers)
        low, high = run[0], run[-1] + 1
        start, stop = records[low][0], sum(records[high - 1][:2])
        if is_dropped:
            yield Skip(start, stop - start, reason)
        else:
            crc = crc32c(data[start - first.offset : stop - first.offset])
            lengths, tags = first.lengths[4 * low : 4 * high], first.tags_of(low, high)
            yield Segment(start, stop - start, crc, lengths, tags)


def join_skips(items: Iterable[Segment | Skip], reason: Reason) -> Iterator[Segment | Skip]:
    """Makes one skip of neighbours that have this reason."""
    for joins, group in groupby(items, lambda item: getattr(item, "reason", None) == reason):
        if joins:
            ranges = [item[:2] for item in group]
            yield Skip(ranges[0][0], sum(length for _, length in ranges), reason)
        else:
            yield from group


def u32s(packed: bytes | bytearray) -> "array[int]":
    values = array("I", packed)
    if sys.byteorder == "big":
        values.byteswap()
    return values
