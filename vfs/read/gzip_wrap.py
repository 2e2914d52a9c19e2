"""Wraps a clean stream as one gzip or zlib member of stored blocks.

Nothing is compressed, so the size is known at once and any offset maps straight to the stream.
Every TensorFlow reads this form, and `gzip -t` accepts it.
"""

import struct
from collections.abc import Callable, Iterable, Iterator

from isal import isal_zlib

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.inflate import GZIP_HEADER, ZLIB_HEADER
from tfrecordfs.index.storage.rows import Encoding

from .cache import Pieces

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
    """The same bytes as `Stored` gives, for a stream whose size is not known beforehand."""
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


class Checksums:
    """The trailer's checksum, gathered from pieces as they are loaded, in any order."""

    __slots__ = ("_known", "_trailer", "encoding")

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._known: dict[int, int] = {}  # for each piece, until there is a trailer
        self._trailer = b""

    def watching(
        self, load: Callable[[int], bytes | bytearray]
    ) -> Callable[[int], bytes | bytearray]:
        checksum = _CHECKSUMS[self.encoding]

        def watched(number: int) -> bytes | bytearray:
            data = load(number)
            known = self._known
            if not self._trailer and number not in known:
                known[number] = checksum(data)
            return data

        return watched

    def trailer(self, stream: Pieces) -> bytes:
        """Reads whatever pieces no reader has loaded yet."""
        known = self._known  # first: it is let go only after the trailer is set
        if self._trailer:
            return self._trailer
        crc, low, high = 0, 1, 0
        for number in range(len(stream.starts) - 1):
            size = stream.starts[number + 1] - stream.starts[number]
            if number not in known:
                stream.preload(number)
            part = known[number]
            if self.encoding == "gzip":
                crc = isal_zlib.crc32_combine(crc, part, size)
            else:
                high = (high + (part >> 16) + size * (low - 1)) % _ADLER
                low = (low + (part & 0xFFFF) - 1) % _ADLER
        checksum = crc if self.encoding == "gzip" else high << 16 | low
        self._trailer = _trailer(self.encoding, checksum, stream.size)
        self._known = {}
        return self._trailer


class Stored:
    """A `Reader`. `stream` must load through `checksums.watching`."""

    def __init__(self, stream: Pieces, checksums: Checksums) -> None:
        self.size = encoded_size(stream.size, checksums.encoding)
        self._stream = stream
        self._checksums = checksums
        self._header, trailer = _ENDS[checksums.encoding]
        self._trailer_at = self.size - trailer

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
            return _copy(buffer, self._checksums.trailer(self._stream)[at - self._trailer_at :])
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
