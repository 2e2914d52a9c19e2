"""Finds records to stand in for damaged ones, and copies them to the spool at the right length.

A donor is a verified record of the same set: from the same shard if one fits, and one that has
not stood in before if there is such. One search, on one thread.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, header, masked
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.protobuf import is_message
from tfrecordfs.index.records.segments import SEGMENT, Extent, u32s
from tfrecordfs.index.records.window import Window
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from . import padding
from .damage import DamageState, Place, Spool, StandIn

# Given a shard and its open file, yields the shards that may lend to it, opened one at a time.
Sibling = tuple[str, SourceFile, SegmentMap]
Siblings = Callable[[Row, SourceFile], Iterator[Sibling]]

_SEARCH_SECONDS = 20.0
_MOST_UNPADDABLE = 32  # after this many, the set is taken not to be protobuf


class DonorSearch:
    def __init__(
        self, row: Row, damage: DamageState, needs: dict[int, Place], spool: Spool
    ) -> None:
        """`needs` are the records that need stand-ins, by number."""
        earlier = {n: each for found in damage.stand_ins.values() for n, each in found.items()}
        self._path = row.path
        self._spool = spool
        self._needs = dict(sorted(needs.items(), key=lambda need: need[1].size))
        self._patched = set(damage.stand_ins)
        self._damaged = {(row.path, number) for number in (*needs, *earlier)}
        self._used = {stand_in.donor for stand_in in earlier.values()}
        self._found: dict[int, StandIn] = {}
        self._unpaddable = 0
        self._deadline = time.monotonic() + _SEARCH_SECONDS

    def run(
        self, file: SourceFile, segments: SegmentMap, near: int, siblings: Iterator[Sibling]
    ) -> dict[int, StandIn] | None:
        """A stand-in for every need, or None. The search starts after the segment `near`."""
        # These segments fail their checksums, but were seen to hold the records that were indexed.
        self._take_from((self._path, file, segments), near + 1, {near, *self._patched})
        while self._searching() and (sibling := next(siblings, None)):
            self._take_from(sibling, 0, set())
        return None if self._needs else self._found

    def _searching(self) -> bool:
        return bool(self._needs) and time.monotonic() < self._deadline

    def _take_from(self, shard: Sibling, first: int, trusted: set[int]) -> None:
        """Go through a shard twice: for donors that are new, and then for any."""
        path, file, segments = shard
        window = Window(file)

        def is_as_indexed(number: int) -> bool:
            """A record's own CRC would also pass in a file that has been rewritten."""
            extents = map(segments.__getitem__, segments.segments_with(number))
            with suppress(OSError):
                return number in trusted or all(e.matches(window.view(*e[:2])) for e in extents)
            return False

        for again in (False, True):
            for number, offset, size, tag in self._candidates(segments, first, is_as_indexed):
                donor = path, number
                if donor in self._damaged or (donor in self._used and not again):
                    continue
                with suppress(OSError):
                    while self._give(window, donor, offset, size, tag) and again:
                        pass

    def _candidates(
        self, segments: SegmentMap, first: int, is_as_indexed: Callable[[int], bool]
    ) -> Iterator[tuple[int, int, int, int]]:
        """Each record's number, offset, size and tag, from segment `first` on and round again."""
        for at in chain(range(first, len(segments)), range(min(first, len(segments)))):
            if not self._searching():
                return
            segment = segments.segment(at)
            if self._may_fit(u32s(segment.lengths)) and is_as_indexed(at):
                for number, record in enumerate(segment.records(), segments.firsts[at]):
                    if not self._needs:
                        return
                    yield number, *record

    def _may_fit(self, lengths: Sequence[int]) -> bool:
        wanted = {place.size - OVERHEAD for place in self._needs.values()}
        if self._unpaddable >= _MOST_UNPADDABLE:
            return not wanted.isdisjoint(lengths)
        return bool(lengths) and min(lengths) <= max(wanted)

    def _give(self, window: Window, donor: tuple[str, int], at: int, size: int, tag: int) -> bool:
        """Meet the smallest need that this record can."""
        paddable = None if self._unpaddable < _MOST_UNPADDABLE else False
        for number, (start, wanted, _) in self._needs.items():
            if wanted != size:
                if wanted < size + padding.SMALLEST_GAP:
                    continue
                if paddable is None:
                    paddable = is_message(window.peek, at + HEADER, at + size - FOOTER)
                    self._unpaddable = 0 if paddable else self._unpaddable + 1
                if not paddable:
                    continue
            try:
                parts = self._copy_to_spool(_padded(window, at, size, tag, wanted))
            except _BadDonor:
                self._damaged.add(donor)
                return False
            self._found[number] = StandIn(start, self._spool, parts, donor)
            self._used.add(donor)
            del self._needs[number]
            return True
        return False

    def _copy_to_spool(self, chunks: Iterable[bytes | memoryview]) -> list[Extent]:
        """In parts of SEGMENT bytes, which is how the record that it stands in for is cut."""
        parts, held = [], bytearray()
        for chunk in chain(chunks, [None]):
            held += chunk or b""
            while len(held) >= SEGMENT or (held and chunk is None):
                parts.append(self._spool.append(bytes(held[:SEGMENT])))
                del held[:SEGMENT]
        return parts


class _BadDonor(Exception):
    pass


def _padded(
    window: Window, at: int, size: int, tag: int, wanted: int
) -> Iterator[bytes | memoryview]:
    """The record at `at`, framed anew at the `wanted` size. It is checked as it is copied."""
    yield header(wanted - OVERHEAD)
    crc = 0
    for chunk in window.chunks(at + HEADER, at + size - FOOTER):
        crc = crc32c(chunk, crc)
        yield chunk
    if masked(crc) != window.peek(at + size - FOOTER, FOOTER) or masked(crc)[0] != tag:
        raise _BadDonor
    if gap := wanted - size:
        start = padding.field_start(gap)
        zeros = (bytes(min(SEGMENT, gap - done)) for done in range(len(start), gap, SEGMENT))
        for filler in chain([start], zeros):
            crc = crc32c(filler, crc)
            yield filler
    yield masked(crc)
