"""Puts bytes together from copies that are damaged in different bytes, where records can't help.

That is so in a compressed shard, and within one record. The copies are read side by side. Wherever
they differ, each choice is followed on until a checksum shows it to be wrong, which takes about one
record. Every choice that is still open is a *trial*.
"""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from heapq import nlargest
from itertools import chain, pairwise
from typing import Any

from zlib_ng import zlib_ng

from tfrecordfs.index.records.framing import FOOTER, HEADER, claimed_length, masked
from tfrecordfs.index.records.inflate import WBITS, Encoding
from tfrecordfs.index.records.loops import crc32c, walk_records
from tfrecordfs.index.records.window import WINDOW, read

from .pieces import Piece

_MOST_TRIALS = 64
_SECTOR = 512
_MOST_PARTS = 128  # in each MiB, since every part is tried with every trial
_DIFFERING = re.compile(rb"[^\0](?:\0{0,7}[^\0])*")


def blend(copies: Sequence[Piece], encoding: Encoding) -> list[Piece] | None:
    """Ranges of the copies that make up valid records and nothing else, if there are such.

    The copies start at the same place, and the result ends where one of them does.
    """
    trials, best = [_Trial(encoding)], None
    ends, equal = {each.size for each in copies}, 0
    for offset, parts in _side_by_side(copies):
        size = len(next(iter(parts.values())))
        if len(set(parts.values())) == 1:
            trials = [t for t in trials if t.take(t.choices(parts)[0], parts, offset, 0)]
            equal += size
        else:
            # Damage comes in runs, so a change of copy is likelier after a long agreement.
            forks = ((trial.fork(), choice) for trial in trials for choice in trial.choices(parts))
            trials = [t for t, choice in forks if t.take(choice, parts, offset, 1 / (1 + equal))]
            trials, equal = sorted(trials, key=lambda trial: trial.cost)[:_MOST_TRIALS], 0
        if offset + size in ends and (whole := [trial for trial in trials if trial.is_whole()]):
            best = whole[0].ranges(copies, offset + size)
        if not trials:
            break
    return best


def _side_by_side(copies: Sequence[Piece]) -> Iterator[tuple[int, dict[int, bytes]]]:
    """Each offset with the bytes that the copies have there, by copy.

    Where they differ, a part is one run of differing bytes. The run is split into sectors, since
    two copies may be damaged side by side. Where there would be too many parts, they are longer.
    """
    offset = 0
    for end in sorted({each.size for each in copies}):
        while offset < end:
            size = min(WINDOW - offset % WINDOW, end - offset)
            chunks = {
                number: bytes(read(each.file, each.offset + offset, size)).ljust(size, b"\0")
                for number, each in enumerate(copies)
                if each.size >= end
            }
            start = 0
            for stop in _borders([*chunks.values()], size):
                if stop > start:
                    yield offset + start, {n: chunk[start:stop] for n, chunk in chunks.items()}
                start = stop
            offset += size


def _borders(chunks: list[bytes], size: int) -> list[int]:
    """Where the parts of some chunks end."""
    if len(set(chunks)) == 1:
        return [size]
    first, differences = int.from_bytes(chunks[0], "little"), 0
    for chunk in chunks[1:]:
        differences |= first ^ int.from_bytes(chunk, "little")
    runs = [run.span() for run in _DIFFERING.finditer(differences.to_bytes(size, "little"))]
    agreements = [(before[1], after[0]) for before, after in pairwise(runs)]
    longest = nlargest(_MOST_PARTS, agreements, key=lambda each: each[1] - each[0])
    borders = sorted([runs[0][0], *chain.from_iterable(longest), runs[-1][1]])
    sectors = [
        at
        for start, stop in zip(borders[::2], borders[1::2], strict=True)
        for at in range(start // _SECTOR * _SECTOR + _SECTOR, stop, _SECTOR)
    ]
    return sorted([*borders, *(sectors if len(sectors) <= _MOST_PARTS else ()), size])


class _Trial:
    def __init__(self, encoding: Encoding) -> None:
        self.cost = 0.0  # how unlikely its changes of copy are
        self._copy = 0  # the one that it is taking bytes from
        self._changes: Any = ((0, 0), None)  # the latest as (offset, copy), then those before it
        self._encoding = encoding
        self._inflater: Any = None  # between two members, and in a plain shard
        self._field = b""  # as much of a header or a footer as has come
        self._left: int | None = None  # bytes of the payload; None while the header is awaited
        self._crc = 0

    def fork(self) -> "_Trial":
        twin = copy(self)
        twin._inflater = self._inflater and self._inflater.copy()
        return twin

    def choices(self, parts: dict[int, bytes]) -> list[int]:
        """One copy for each version of some bytes. It stays with its own where it can."""
        firsts: dict[bytes, int] = {}
        for number in sorted(parts, key=lambda number: number != self._copy):
            firsts.setdefault(parts[number], number)
        return list(firsts.values())

    def take(self, number: int, parts: dict[int, bytes], offset: int, cost: float) -> bool:
        """Go on with the part of one copy. Returns whether all is still valid."""
        if number != self._copy:
            self._copy, self._changes = number, ((offset, number), self._changes)
            self.cost += cost
        if self._encoding == "none":
            return self._follow_records(parts[number])
        try:
            return all(map(self._follow_records, self._inflate(parts[number])))
        except zlib_ng.error:  # type: ignore[misc]  # its stub has an instance
            return False

    def is_whole(self) -> bool:
        return self._inflater is None and self._left is None and not self._field

    def ranges(self, copies: Sequence[Piece], end: int) -> list[Piece]:
        found, changes = [], self._changes
        while changes:
            (start, number), changes = changes
            found.append(Piece(copies[number].file, copies[number].offset + start, end - start))
            end = start
        return [piece for piece in reversed(found) if piece.size]

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        output = b""
        while data or (self._inflater and len(output) == WINDOW):
            self._inflater = self._inflater or zlib_ng.decompressobj(WBITS[self._encoding])
            yield (output := self._inflater.decompress(data, WINDOW))
            data = self._inflater.unconsumed_tail
            if self._inflater.eof:
                data, self._inflater = self._inflater.unused_data, None

    def _follow_records(self, chunk: bytes) -> bool:
        data = memoryview(chunk)
        while data:
            if self._left:
                payload, data = data[: self._left], data[self._left :]
                self._crc, self._left = crc32c(payload, self._crc), self._left - len(payload)
                continue
            is_header = self._left is None
            if is_header and not self._field:
                data = data[walk_records(data, len(data))[0] :]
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
                self._left = None
            else:
                return False
        return True
