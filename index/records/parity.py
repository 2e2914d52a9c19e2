"""A little parity for each *group* of 64 MiB of a file, from which one run of damage is undone.

A group is cut into pieces of one width, and its *stripe* is the XOR of them all. If the group is
folded into that stripe once more, all cancels out but what has changed. That shows how the damaged
bytes differ, and where they lie in their piece. Which piece it is, a CRC has to tell.
"""

import re
from typing import NamedTuple

from .loops import fold
from .window import WINDOW, ByteSource, read

GROUP = 64 << 20

_WIDEST, _NARROWEST = 8 << 10, 2
_ENOUGH_ZEROS = 32  # in a row, for a stripe not to be all damage
_ZEROS = re.compile(rb"\0+")


class Folding:
    """A `ByteSource` that makes the stripes of another from the bytes that pass through it."""

    def __init__(self, source: ByteSource, start: int = 0) -> None:
        """It begins with the group that has the offset `start`. A read that leaps is missed."""
        self.size = source.size or 0
        self._source = source
        self._width = min(_WIDEST, self.size // 100)
        self._first = start // GROUP
        self._stripes: list[bytearray] = []
        self._done = self._first * GROUP if self._width >= _NARROWEST else self.size
        self._catch_up(start)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        got = self._source.read_into(buffer, offset)
        while offset <= self._done < offset + got:
            if not (at := self._done % GROUP):
                self._stripes.append(bytearray(self._width))
            part = buffer[self._done - offset : got][: GROUP - at]
            fold(self._stripes[-1], part, at)
            self._done += len(part)
        return got

    def stripes(self, stop: int) -> list[bytes]:
        """Those of the groups that end by an offset. Whatever was missed of them is read now."""
        stop = self.size if stop >= self.size else stop - stop % GROUP
        self._catch_up(stop)
        return list(map(bytes, self._stripes[: -(-stop // GROUP) - self._first]))

    def _catch_up(self, stop: int) -> None:
        for at in range(self._done, stop, WINDOW):
            read(self, at, min(WINDOW, stop - at))


class Run(NamedTuple):
    """A stretch of damage, as a stripe shows it."""

    change: bytes  # the XOR of the damaged bytes and the right ones
    starts: range  # the offsets in the file at which it may begin


def syndrome(source: ByteSource, group: range, stripe: bytes) -> bytes:
    """The XOR of a group's stripe and the one that it would have now."""
    found, buffer = bytearray(stripe), memoryview(bytearray(min(WINDOW, len(group))))
    for at in group[::WINDOW]:
        part = buffer[: group.stop - at]
        fold(found, part[: source.read_into(part, at)], at - group.start)
    return bytes(found)


def run_in(syndrome: bytes, group: range) -> Run | None:
    """A stripe is a ring, and a run is what lies outside its longest stretch of zeros.

    That is always right for a run of up to half the width, and mostly for a longer one. None means
    that the damage is too large. The syndrome must not be all zeros.
    """
    width = len(syndrome)
    zeros = max(_ZEROS.finditer(syndrome * 2), key=lambda each: len(each[0]), default=None)
    if not zeros or len(zeros[0]) < min(_ENOUGH_ZEROS, width // 2):
        return None
    start, size = zeros.end() % width, width - len(zeros[0])
    starts = range(group.start + start, group.stop - size + 1, width)
    return Run((syndrome * 2)[start : start + size], starts)
