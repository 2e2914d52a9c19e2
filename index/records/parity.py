"""A little parity for each *group* of 64 MiB of a file, from which one run of damage is undone.

A group is cut into pieces of one width. Its *stripe* is the XOR of them all, and then a *trace* of
8 bytes, which depends on their order too. If the group is folded into its stripe once more, all
cancels out but what has changed. What is left of the pieces shows how the damaged bytes differ, and
where they lie in their piece. What is left of the trace shows which piece that is.
"""

import re
from heapq import nlargest
from typing import NamedTuple

from .framing import Bytes
from .loops import fold
from .window import WINDOW, ByteSource, read

GROUP = 64 << 20

_WIDEST, _NARROWEST = 8160, 2  # with its trace, the widest just fits in two of LMDB's pages
_TRACE = 8  # bytes
_ENOUGH_ZEROS = 32  # in a row, for a stripe not to be all damage
_ZEROS = re.compile(rb"\0+")


class Folding:
    """A `ByteSource` that makes the stripes of another from the bytes that pass through it."""

    def __init__(self, source: ByteSource, start: int = 0) -> None:
        """It begins with the group that has the offset `start`. A read that leaps is missed."""
        self.size = source.size or 0
        self._source = source
        self._width = min(_WIDEST, self.size // 100 - _TRACE)
        self._first = start // GROUP
        self._stripes: list[bytearray] = []
        self._done = self._first * GROUP if self._width >= _NARROWEST else self.size
        self._catch_up(start)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        got = self._source.read_into(buffer, offset)
        while offset <= self._done < offset + got:
            if not (at := self._done % GROUP):
                self._stripes.append(bytearray(self._width + _TRACE))
            part = buffer[self._done - offset : got][: GROUP - at]
            _fold_into(self._stripes[-1], part, at)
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
    """A stretch of damage."""

    offset: int
    change: bytes  # the XOR of the damaged bytes and the right ones

    @property
    def stop(self) -> int:
        return self.offset + len(self.change)


def syndrome(source: ByteSource, group: range, stripe: bytes) -> bytes:
    """The XOR of a group's stripe and the one that it would have now."""
    found, buffer = bytearray(len(stripe)), memoryview(bytearray(min(WINDOW, len(group))))
    for at in group[::WINDOW]:
        part = buffer[: group.stop - at]
        _fold_into(found, part[: source.read_into(part, at)], at - group.start)
    fold(found, stripe, 0)
    return bytes(found)


def runs_in(syndrome: bytes, group: range) -> list[Run] | None:
    """Each run that would leave this syndrome. There is seldom more than one.

    The pieces make a ring, and a run is what lies outside one of its two longest stretches of
    zeros. That is always right for a run of a little over half the width, and mostly for a longer
    one. None means that there are too few zeros for any run.
    """
    ring, trace = syndrome[:-_TRACE], int.from_bytes(syndrome[-_TRACE:], "little")
    width, first = len(ring), len(ring) - len(ring.lstrip(b"\0"))
    # From its first byte that is not zero, so that no stretch of zeros is cut in two.
    zeros = (range(*each.span()) for each in _ZEROS.finditer(ring * 2, first, first + width))
    longest = [each for each in nlargest(2, zeros, key=len) if len(each) < width]
    if not longest or len(longest[0]) < min(_ENOUGH_ZEROS, width // 2):
        return None
    runs = []
    for outside in longest:
        at, size = outside.stop % width, width - len(outside)
        change, turn = (ring * 2)[at : at + size], len(group) // width
        # The trace that it would leave in its last place, and then in each piece before that.
        would_leave = fold(bytearray(width), change, at)
        for start in reversed(range(at, len(group) - size + 1, width)):
            turns, turn = turn - (start + size) // width, (start + size) // width
            if (would_leave := fold(bytearray(1), bytes(turns), 0, would_leave)) == trace:
                runs.append(Run(group.start + start, change))
    return runs


def _fold_into(stripe: bytearray, data: Bytes, at: int) -> None:
    view = memoryview(stripe)
    trace = fold(view[:-_TRACE], data, at, int.from_bytes(view[-_TRACE:], "little"))
    view[-_TRACE:] = trace.to_bytes(_TRACE, "little")
