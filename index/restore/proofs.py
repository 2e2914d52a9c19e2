"""What shows that restored bytes are right. It does no I/O.

A proof follows the bytes as they come, so that a wrong choice can be given up early.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any, NamedTuple, TypeVar

from zlib_ng import zlib_ng

from tfrecordfs.index.records.framing import FOOTER, HEADER, claimed_length, masked
from tfrecordfs.index.records.inflate import WBITS, Encoding
from tfrecordfs.index.records.loops import crc32c, walk_records
from tfrecordfs.index.records.segments import Extent
from tfrecordfs.index.records.window import WINDOW

P = TypeVar("P", bound="Proof")

_CALL = 10_000  # the work of one call to the inflater, apart from its bytes


class Proof:
    # How many choices to follow at once. Each is one more chance in 2**32 of a wrong result.
    most_trials: int

    def take(self, data: bytes) -> bool:
        """Follow the next bytes. Returns whether they may still be right."""
        raise NotImplementedError

    def holds(self) -> bool:
        """Whether the bytes so far are right, and may end here."""
        raise NotImplementedError

    def fork(self: P) -> P:
        return copy(self)


class AsIndexed(Proof):
    """The bytes have the size and the CRC of an extent. That shows only at their end."""

    most_trials = 256

    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._size = self._crc = 0

    def take(self, data: bytes) -> bool:
        self._size, self._crc = self._size + len(data), crc32c(data, self._crc)
        return True

    def holds(self) -> bool:
        return (self._size, self._crc) == (self._extent.size, self._extent.crc)


class BadPayload(NamedTuple):
    payload: range  # among the inflated bytes
    crc: int
    footer: bytes


class ValidRecords(Proof):
    """For bytes that no index knows: they are valid records in an encoding, and nothing else."""

    most_trials = 64

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._inflater: Any = None  # between two members, and in a plain shard
        self._field = b""  # as much of a header or a footer as has come
        self._left: int | None = None  # bytes of the payload; None while the header is awaited
        self._crc = 0
        self.inflated = 0  # bytes so far
        self.proven = 0  # where the last valid record ends among those
        self.bad_payload: BadPayload | None = None  # if that is why it has failed
        self.work = 0  # a measure that is the same on every host, and about a nanosecond on most

    def take(self, data: bytes) -> bool:
        if self._encoding == "none":
            return self._follow_records(data)
        try:
            return all(map(self._follow_records, self._inflate(data)))
        except zlib_ng.error:  # type: ignore[misc]  # its stub has an instance
            return False

    def holds(self) -> bool:
        return self._inflater is None and self._left is None and not self._field

    def fork(self) -> "ValidRecords":
        twin = object.__new__(ValidRecords)  # a search makes very many, and `copy` is slow
        vars(twin).update(vars(self))
        twin._inflater = self._inflater and self._inflater.copy()
        return twin

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        output = b""
        while data or (self._inflater and len(output) == WINDOW):
            self._inflater = self._inflater or zlib_ng.decompressobj(WBITS[self._encoding])
            self.work += _CALL + 4 * len(data)
            output = self._inflater.decompress(data, WINDOW)
            self.work += len(output)
            yield output
            data = self._inflater.unconsumed_tail
            if self._inflater.eof:
                data, self._inflater = self._inflater.unused_data, None

    def _follow_records(self, chunk: bytes) -> bool:
        data = memoryview(chunk)
        self.inflated += len(data)
        while data:
            if self._left:
                payload, data = data[: self._left], data[self._left :]
                self._crc, self._left = crc32c(payload, self._crc), self._left - len(payload)
                continue
            is_header = self._left is None
            if is_header and not self._field:
                data = data[walk_records(data, len(data))[0] :]
                self.proven = self.inflated - len(data)
            wanted = (HEADER if is_header else FOOTER) - len(self._field)
            field, data = self._field + data[:wanted], data[wanted:]
            self._field = field if len(field) < (HEADER if is_header else FOOTER) else b""
            if self._field or not field:
                break
            if is_header:
                self._left, self._crc = claimed_length(field), 0
                if self._left is None:
                    return False
            elif field == masked(self._crc):
                self._left, self.proven = None, self.inflated - len(data)
            else:
                payload_range = range(self.proven + HEADER, self.inflated - len(data) - FOOTER)
                self.bad_payload = BadPayload(payload_range, self._crc, field)
                return False
        return True
