"""A *patch* is a few bytes that were restored, and that are read in place of the damaged ones.

A row describes its file with the patches laid over it, so whoever reads a shard needs them.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .framing import Bytes

INFLATED = 1 << 62  # is added to an offset that counts the bytes of a stream after inflating
MOST_PATCHES = 10_000  # in one shard

# No record is so short that it fits between two differences of one run.
_DIFFERING = re.compile(rb"[^\0](?:\0{0,15}[^\0])*")


class Patch(NamedTuple):
    offset: int
    data: bytes

    @property
    def stop(self) -> int:
        return self.offset + len(self.data)


class Patches:
    """Those of one file, in order. Any thread may read, while one at a time adds."""

    def __init__(self, patches: Iterable[Patch] = ()) -> None:
        self._all: list[Patch] = []
        self.add(patches)

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Patch]:
        return iter(self._all)

    def add(self, patches: Iterable[Patch]) -> None:
        """Where a new one overlaps an old one, the new one counts."""
        every = self._all.copy()
        for new in patches:
            place = _overlapping(every, new.offset, new.stop)
            if old := every[place]:
                before = old[0].data[: max(0, new.offset - old[0].offset)]
                after = old[-1].data[new.stop - old[-1].offset :]
                every[place] = [Patch(new.offset - len(before), before + new.data + after)]
            else:
                every[place] = [new]
        self._all = every

    def within(self, start: int, stop: int) -> list[Patch]:
        """The parts of them that lie in a range."""
        every = self._all
        return [
            Patch(max(at, start), data[max(0, start - at) : stop - at])
            for at, data in every[_overlapping(every, start, stop)]
        ]

    def lay_over(self, buffer: memoryview | bytearray, offset: int) -> None:
        for at, data in self.within(offset, offset + len(buffer)):
            buffer[at - offset : at - offset + len(data)] = data


def _overlapping(patches: list[Patch], start: int, stop: int) -> slice:
    first = bisect_right(patches, start, key=lambda each: each.stop)
    return slice(first, bisect_left(patches, stop, first, key=lambda each: each.offset))


def differences(damaged: Bytes, right: Bytes, offset: int) -> list[Patch]:
    """The patches that make one of the other. Both have one size, and start at `offset`."""
    changes = int.from_bytes(damaged, "little") ^ int.from_bytes(right, "little")
    runs = _DIFFERING.finditer(changes.to_bytes(len(right), "little"))
    return [Patch(offset + run.start(), bytes(right[run.start() : run.end()])) for run in runs]
