"""Finds records to stand in for damaged ones, and copies them to the spool at the right length.

A donor is a verified record of the same set: from the same shard if one fits, and one that has
not stood in before if there is such. One search, on one thread.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from tfrecordfs.index.classify.sets import set_of
from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, header, masked
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.segments import SEGMENT, u32s
from tfrecordfs.index.records.window import Window
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.vfs.read.extents import Extents

from . import padding
from .chain import StandIn, Verified

_SEARCH_SECONDS = 20.0
_MOST_UNPADDABLE = 32  # after this many, the set is taken not to be protobuf


class Search:
    def __init__(self, source: Verified, needs: dict[int, int]) -> None:
        """`needs` has the framed size of each damaged record, by number."""
        self._source = source
        self._context = source.context
        self._needs = dict(sorted(needs.items(), key=lambda need: need[1]))
        self._damaged = {(source.entry.path, n) for n in (*needs, *source.wounds.stand_ins)}
        self._used = {stand_in.donor for stand_in in source.wounds.stand_ins.values()}
        self._found: dict[int, StandIn] = {}
        self._vouched: set[int] = set()  # own segments that were just checked record by record
        self._unpaddable = 0
        self._deadline = time.monotonic() + _SEARCH_SECONDS

    def run(self, extents: Extents, near: int) -> dict[int, StandIn] | None:
        """A stand-in for every need, or None. `near` is a segment to start after."""
        assert self._source.file
        self._vouched = {near, *self._source.wounds.patched}
        self._take_from(self._source.entry, self._source.file, extents, near + 1)
        dataset = self._context.dataset
        for entry in self._siblings():
            with suppress(OSError), SourceFile(dataset.tree.locate(entry.path)) as file:
                current = dataset.options.frozen or file.stat.mtime == entry.mtime
                if current and file.size == entry.size:
                    if self._context.may_borrow(file, self._source.file):
                        self._take_from(entry, file, Extents(dataset.store, entry), 0)
        return None if self._needs else self._found

    def _searching(self) -> bool:
        return bool(self._needs) and time.monotonic() < self._deadline

    def _siblings(self) -> Iterator[Entry]:
        own, entries = self._source.entry.path, self._context.catalog.entries
        for path in sorted(entries):
            if not self._searching():
                return
            if path != own and set_of(path) == set_of(own):
                if (entry := entries[path]).kind == "shard" and entry.encoding == "none":
                    yield entry

    def _take_from(self, entry: Entry, file: SourceFile, extents: Extents, first: int) -> None:
        window = Window(file)

        def trusted(segment: int) -> bool:
            """A tag is too little to go by in a file that may have been rewritten."""
            if file is self._source.file and segment in self._vouched:
                return True
            pieces = (extents[piece] for piece in extents.pieces_with(segment))
            try:
                return all(crc32c(window.view(at, size)) == crc for at, size, crc in pieces)
            except OSError:
                return False

        for again in (False, True):
            for number, offset, size, tag in self._candidates(extents, first, trusted):
                donor = entry.path, number
                if donor in self._damaged or (donor in self._used and not again):
                    continue
                with suppress(OSError):
                    while self._give(window, donor, offset, size, tag) and again:
                        pass

    def _candidates(
        self, extents: Extents, first: int, trusted: Callable[[int], bool]
    ) -> Iterator[tuple[int, int, int, int]]:
        for at in chain(range(first, len(extents)), range(min(first, len(extents)))):
            if not self._searching():
                return
            segment = extents.segment(at)
            lengths = u32s(segment.lengths)
            if self._may_fit(lengths) and trusted(at):
                for number, record in enumerate(segment.records(), extents.firsts[at]):
                    if not self._needs:
                        return
                    yield number, *record

    def _may_fit(self, lengths: Sequence[int]) -> bool:
        wanted = {size - OVERHEAD for size in self._needs.values()}
        if self._unpaddable >= _MOST_UNPADDABLE:
            return not wanted.isdisjoint(lengths)
        return bool(lengths) and min(lengths) <= max(wanted)

    def _give(self, window: Window, donor: tuple[str, int], at: int, size: int, tag: int) -> bool:
        """Meet the smallest need that this record can."""
        paddable = None if self._unpaddable < _MOST_UNPADDABLE else False
        for number, wanted in self._needs.items():
            if wanted != size:
                if wanted < size + padding.SMALLEST_GAP:
                    continue
                if paddable is None:
                    paddable = padding.is_message(window.peek, at + HEADER, at + size - FOOTER)
                    self._unpaddable = 0 if paddable else self._unpaddable + 1
                if not paddable:
                    continue
            try:
                pieces = self._spool(_padded(window, at, size, tag, wanted))
            except _BadDonor:
                self._damaged.add(donor)
                return False
            self._found[number] = StandIn(pieces, donor)
            self._used.add(donor)
            del self._needs[number]
            return True
        return False

    def _spool(self, chunks: Iterable[bytes | memoryview]) -> list[tuple[int, int, int]]:
        pieces = []
        held = bytearray()
        for chunk in chain(chunks, [None]):
            held += chunk or b""
            while len(held) >= SEGMENT or (held and chunk is None):
                piece = bytes(held[:SEGMENT])
                del held[:SEGMENT]
                pieces.append((self._context.spool.append(piece), len(piece), crc32c(piece)))
        return pieces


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
