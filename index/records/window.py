"""Bounded-memory views of a stream of bytes, for the scanner. One thread each."""

from array import array
from collections.abc import Callable, Iterator
from functools import cache
from typing import Protocol

from .framing import Bytes
from .loops import crc32c

WINDOW = 1 << 20
_LEAST_READ = 1 << 16
_PAGE, _MOST_PAGES = 1 << 12, 256


class ByteSource(Protocol):
    """Bytes by offset: a file, an inflated stream or a pipe."""

    @property
    def size(self) -> int | None:
        """None for a stream, where finding the end means reading up to it."""

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` from `offset`. The count is short only at the end."""


def read(source: ByteSource, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    done = source.read_into(memoryview(data), offset)
    # A profiler, such as Dask's, may still hold a view of it, and then it can't be resized.
    return data if done == size else data[:done]


class Memory:
    """A `ByteSource` that is already in memory."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data = memoryview(data)
        self.size = len(data)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        part = self._data[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)


def gather(buffer: memoryview, offset: int, unit: int, block: Callable[[int], memoryview]) -> int:
    """`read_into` for bytes that come in numbered blocks of `unit`, the last of them shorter."""
    done = 0
    while done < len(buffer):
        number, skip = divmod(offset + done, unit)
        part = block(number)[skip : skip + len(buffer) - done]
        if not part:
            break
        buffer[done : done + len(part)] = part
        done += len(part)
    return done


class Blocks:
    """A `ByteSource` that is loaded in aligned blocks of WINDOW bytes. It holds the last one."""

    def __init__(self, size: int, load: Callable[[int], Bytes]) -> None:
        self.size = size
        self._load = load
        self._held = (-1, memoryview(b""))

    def read_into(self, buffer: memoryview, offset: int) -> int:
        return gather(buffer[: max(0, self.size - offset)], offset, WINDOW, self._block)

    def _block(self, number: int) -> memoryview:
        if self._held[0] != number:
            self._held = -1, memoryview(b"")  # so that two are never held at once
            self._held = number, memoryview(self._load(number * WINDOW))
        return self._held[1]


class Window:
    """One reused buffer that slides over a source, reading each byte once when it moves forward."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        capacity = WINDOW + WINDOW // 4
        self._buffer = memoryview(bytearray(min(capacity, source.size or capacity)))
        self._start = self._end = 0
        self._pages: dict[int, memoryview] = {}  # those that were peeked at, by number

    def view(self, offset: int, size: int = WINDOW) -> memoryview:
        """Up to WINDOW bytes, short only at the end, and valid until the next call."""
        if (total := self._source.size) is not None:
            size = max(0, min(size, total - offset))
        if not self._start <= offset <= self._end:
            self._start = self._end = offset
        elif offset + size > self._start + len(self._buffer):
            kept = self._buffer[offset - self._start : self._end - self._start]
            self._buffer[: len(kept)] = kept
            self._start = offset
        first, filled = offset - self._start, self._end - self._start
        if first + size > filled:
            # Among dense damage the window moves a few bytes at a time, which is not worth a read.
            upto = max(first + size, filled + _LEAST_READ)
            filled += self._source.read_into(self._buffer[filled:upto], self._end)
            self._end = self._start + filled
        return self._buffer[first : min(first + size, filled)]

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop and (chunk := self.view(start, min(WINDOW, stop - start))):
            yield chunk
            start += len(chunk)

    def peek(self, offset: int, size: int) -> bytes:
        """A few bytes from anywhere, without moving the window."""
        if self._start <= offset and offset + size <= self._end:
            return bytes(self._buffer[offset - self._start : offset + size - self._start])
        if size > 4 * _PAGE:
            return bytes(read(self._source, offset, size))
        # The headers in junk can all point to the same few places, and each read may be slow.
        data = memoryview(bytearray(size))
        return bytes(data[: gather(data, offset, _PAGE, self._page)])

    def _page(self, number: int) -> memoryview:
        if number not in self._pages:
            if len(self._pages) == _MOST_PAGES:
                self._pages.clear()
            self._pages[number] = memoryview(read(self._source, number * _PAGE, _PAGE))
        return self._pages[number]


def _shifted(crc: int, power: int) -> int:
    """What the CRC of some bytes adds to the CRC of those bytes and the 2**power after them."""
    return (
        _shifted_byte(crc & 0xFF, power)
        ^ _shifted_byte(crc & 0xFF00, power)
        ^ _shifted_byte(crc & 0xFF0000, power)
        ^ _shifted_byte(crc & 0xFF000000, power)
    )


@cache
def _shifted_byte(part: int, power: int) -> int:
    """A CRC is linear, so each of its bytes can be shifted alone, and those have few values."""
    if power:
        return _shifted(_shifted(part, power - 1), power - 1)
    return crc32c(b"\0", part) ^ crc32c(b"\0")


class RangeCrc:
    """The CRC-32C of any range, at a cost that does not grow when long ranges overlap.

    Junk can hold any number of valid headers that each claim the rest of the file. Checking each
    directly would be quadratic, so running CRCs are kept at marks and ranges are cut from them.
    """

    _STEP = _PAGE

    def __init__(self, window: Window) -> None:
        self._window = window
        self._origin = 0
        self._marks = array("I", [0])

    def __call__(self, start: int, stop: int) -> int:
        if stop - start <= 4 * self._STEP:
            return crc32c(self._window.peek(start, stop - start))
        if not self._origin <= start < self._origin + len(self._marks) * self._STEP:
            self._origin, self._marks = start - start % self._STEP, array("I", [0])
        before = self._running(start)
        for power in range((stop - start).bit_length()):
            if (stop - start) >> power & 1:
                before = _shifted(before, power)
        return self._running(stop) ^ before

    def _running(self, offset: int) -> int:
        mark, rest = divmod(offset - self._origin, self._STEP)
        while (lacking := mark + 1 - len(self._marks)) > 0:
            at = self._origin + (len(self._marks) - 1) * self._STEP
            size = min(lacking * self._STEP, WINDOW)
            data = self._window.peek(at, size)
            for step in range(0, size, self._STEP):
                self._marks.append(crc32c(data[step : step + self._STEP], self._marks[-1]))
        return crc32c(self._window.peek(offset - rest, rest), self._marks[mark])
