"""Recognises files that were meant to be shards, and what went wrong in the making of them."""

import re
from contextlib import suppress

from tfrecordfs.index.records import protobuf
from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.window import ByteSource, read

_SAMPLE = 64 << 10
# Ways to frame a record: the width of its length, and all the bytes around its payload.
_FRAMES = ((8, OVERHEAD), (8, HEADER), (8, 8), (4, 4))
_ENOUGH_RECORDS = 4
# What a program that took the file for text leaves in place of the first CRCs: UTF-8's replacement
# character, or UTF-8's pairs for the upper half of Latin-1. PowerShell's > leaves UTF-16's mark.
_RECODED = re.compile(rb"(?s).{0,64}\xef\xbf\xbd|([\0-\x7f]*[\xc2\xc3][\x80-\xbf]){8}|\xff\xfe")


def near_miss(source: ByteSource) -> str:
    """The key in DIAGNOSES for a file with no valid record, or "" if it is none of these."""
    head = bytes(read(source, 0, _SAMPLE))
    length = claimed_length(head)
    if length is None or read(source, HEADER + length, FOOTER) == bytes(FOOTER):
        if any(_lengths_line_up(source, *frame) for frame in _FRAMES):
            return "wrong_crcs"
    if _is_one_example(source):
        return "bare_example"
    starts_right = b"\0\0\0\0" in head[:32] or head.startswith(b"\x1f")
    return "text_mode" if starts_right and (_has_only_crlf(head) or _RECODED.match(head)) else ""


def was_copied_as_text(source: ByteSource) -> bool:
    """For a shard of which some records survive, because they have no newline in them."""
    head = bytes(read(source, 0, _SAMPLE))
    restored = head.replace(b"\r\n", b"\n")
    return _has_only_crlf(head) and (
        walk_records(restored, _SAMPLE)[0] > walk_records(head, _SAMPLE)[0]
    )


def _lengths_line_up(source: ByteSource, width: int, overhead: int) -> bool:
    """Whether each length leads to another, and the last one to the very end."""
    at = 0
    for _ in range(_ENOUGH_RECORDS):
        length = int.from_bytes(read(source, at, width), "little")
        at += length + overhead
        if not 0 < length < 1 << 30 or not (around := len(read(source, at - 1, 2))):
            return False
        if around == 1:
            break
    return True


def _is_one_example(source: ByteSource) -> bool:
    """An Example is one field, number 1, that holds a map from names to features."""

    def peek(at: int, size: int) -> bytes:
        return bytes(read(source, at, size))

    with suppress(ValueError, StopIteration):
        at, stop = 0, source.size or 1 << 30
        for _ in ("features", "a feature", "its name"):
            number, value, at, stop = next(protobuf.fields(peek, at, stop))
            if number != 1 or value is not None:
                return False
        return peek(at, min(stop - at, 100)).decode().isprintable() and at < stop
    return False


def _has_only_crlf(head: bytes) -> bool:
    return head.count(b"\r\n") == head.count(b"\n") > 1
