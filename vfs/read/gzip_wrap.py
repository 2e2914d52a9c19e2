"""Wraps a clean stream as one gzip or zlib member of stored blocks.

Nothing is compressed, so the size is known at once and any offset maps straight to the stream.
Every TensorFlow reads this form, and `gzip -t` accepts it.
"""

import struct
from collections.abc import Iterable, Iterator

from isal import isal_zlib

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.inflate import GZIP_HEADER, ZLIB_HEADER, Encoding

from .cache import SegmentReader

_BLOCK = 65_535
_FRAMED = 5 + _BLOCK
_ADLER = 65_521
_ENDS = {"gzip": (GZIP_HEADER, 8), "zlib": (ZLIB_HEADER, 4)}
_CHECKSUMS = {"gzip": isal_zlib.crc32, "zlib": isal_zlib.adler32}


def encoded_size(size: int, encoding: Encoding) -> int:
    if encoding == "none":
        return size
    header, trailer = _ENDS[encoding]
    return len(header) + 5 * _blocks(size) + size + trailer


def _blocks(size: int) -> int:
    return max(1, -(-size // _BLOCK))


def _block_header(length: int, last: bool) -> bytes:
    return struct.pack("<BHH", last, length, length ^ 0xFFFF)


def _trailer(encoding: Encoding, checksum: int, size: int) -> bytes:
    if encoding == "gzip":
        return struct.pack("<II", checksum, size & 0xFFFFFFFF)
    return struct.pack(">I", checksum)


def encode(chunks: Iterable[Bytes], encoding: Encoding) -> Iterator[Bytes]:
    """The same bytes as `WrappingReader` gives, for a stream whose size is not known beforehand."""
    if encoding == "none":
        yield from chunks
        return
    yield _ENDS[encoding][0]
    held, size, checksum = bytearray(), 0, _CHECKSUMS[encoding](b"")
    for chunk in chunks:
        held += chunk
        size, checksum = size + len(chunk), _CHECKSUMS[encoding](chunk, checksum)
        while len(held) > _BLOCK:
            yield _block_header(_BLOCK, last=False) + held[:_BLOCK]
            del held[:_BLOCK]
    yield _block_header(len(held), last=True) + held + _trailer(encoding, checksum, size)


class Trailer:
    """The checksum that ends a wrapped stream, gathered from segments in any order.

    All the readers of one version share it, so that only one of them has to read everything.
    """

    __slots__ = ("_parts", "encoding")

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._parts: dict[int, int] | bytes = {}  # each segment's checksum, and then the result

    def note(self, number: int, data: Bytes) -> None:
        if isinstance(parts := self._parts, dict) and number not in parts:
            parts[number] = _CHECKSUMS[self.encoding](data)

    def finish(self, stream: SegmentReader) -> bytes:
        """Loads whatever segments no reader has loaded yet."""
        if isinstance(known := self._parts, bytes):
            return known
        crc, low, high = 0, 1, 0
        for number in range(len(stream.starts) - 1):
            size = stream.starts[number + 1] - stream.starts[number]
            if number not in known:
                stream.preload(number)
                if isinstance(self._parts, bytes):  # another reader has just finished it
                    return self._parts
            part = known[number]
            if self.encoding == "gzip":
                crc = isal_zlib.crc32_combine(crc, part, size)
            else:  # Adler-32 is two running sums, and no library here combines them
                high = (high + (part >> 16) + size * (low - 1)) % _ADLER
                low = (low + (part & 0xFFFF) - 1) % _ADLER
        checksum = crc if self.encoding == "gzip" else high << 16 | low
        self._parts = result = _trailer(self.encoding, checksum, stream.size)
        return result


class WrappingReader:
    """A `Reader`. `stream` must show what it loads to `trailer.note`."""

    def __init__(self, stream: SegmentReader, trailer: Trailer) -> None:
        self.size = encoded_size(stream.size, trailer.encoding)
        self._stream = stream
        self._trailer = trailer
        self._header, trailer_size = _ENDS[trailer.encoding]
        self._trailer_at = self.size - trailer_size

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = min(len(buffer), self.size - offset)
        done = 0
        while done < wanted:
            done += self._read_part(buffer[done:wanted], offset + done)
        return done

    def close(self) -> None:
        self._stream.close()

    def _read_part(self, buffer: memoryview, at: int) -> int:
        if at < len(self._header):
            return _copy(buffer, self._header[at:])
        if at >= self._trailer_at:
            return _copy(buffer, self._trailer.finish(self._stream)[at - self._trailer_at :])
        block, skip = divmod(at - len(self._header), _FRAMED)
        length = min(_BLOCK, self._stream.size - block * _BLOCK)
        if skip < 5:
            last = block == _blocks(self._stream.size) - 1
            return _copy(buffer, _block_header(length, last)[skip:])
        return self._stream.read_into(buffer[: length + 5 - skip], block * _BLOCK + skip - 5)


def _copy(buffer: memoryview, data: bytes) -> int:
    size = min(len(buffer), len(data))
    buffer[:size] = data[:size]
    return size
