"""Scans one span of a plain shard, and condemns nothing on one reading. A job, as in `survey`."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import Reason, Segment, Skip
from tfrecordfs.index.sources.file import SECTOR, Patient, SourceFile
from tfrecordfs.index.storage.map_blocks import Page, Totals, paginate
from tfrecordfs.index.storage.rows import Entry

Emit = Callable[[Page | int], None]

SPAN = 64 << 20  # pages always break here, so the result is the same however work was shared


class Changed(Exception):
    """The file is no longer the one whose scan was begun."""


class Span(NamedTuple):
    start: int
    end: int
    totals: Totals
    healed: bool
    holes: bool

    @classmethod
    def nothing(cls) -> "Span":
        """A guess that no other span will end at."""
        return cls(-1, -1, Totals(), False, False)


def scan_span(emit: Emit, location: str, entry: Entry, start: int, guess: bool) -> Span:
    """Scan on to the next multiple of SPAN. With `guess`, `start` may be inside a record."""
    with SourceFile(location) as file:
        if file.stat[:2] == (entry.size, entry.mtime):
            try:
                span = scan_open_span(emit, file, start, guess)
            except OSError:
                if not file.changed():
                    raise
            if not file.changed():
                return span
    raise Changed


def scan_open_span(emit: Emit, file: SourceFile, start: int, guess: bool) -> Span:
    stop = min(start - start % SPAN + SPAN, file.size)
    source = Patient(file, progress=emit)
    if guess:
        found = Scanner(source).next_record(start, stop)
        if found is None:
            return Span.nothing()
        start = found
    scanner = Scanner(source, start)
    # Nothing is condemned on one reading: each skipped range is searched again, from storage.
    second_source = _Uncached(file)
    second_opinion: Scanner | None = None
    doubt = False

    def watched(items: Iterable[Segment | Skip]) -> Iterator[Segment | Skip]:
        nonlocal doubt, second_opinion
        for item in items:
            if isinstance(item, Skip) and not doubt:
                second_opinion = second_opinion or Scanner(second_source)
                found = second_opinion.next_record(item.offset, item.offset + item.length)
                doubt = found is not None or second_source.failed
            yield _blame_holes(item, source.holes)

    totals = paginate(watched(scanner.scan(stop)), emit)
    healed = source.healed
    if doubt:
        first, source = totals, Patient(file, doubting=True)
        scanner = Scanner(source, start)
        totals = paginate(watched(scanner.scan(stop)), emit)
        healed |= totals.kept > first.kept
    return Span(start, scanner.position, totals, healed and not source.holes, bool(source.holes))


def _blame_holes(item: Segment | Skip, holes: set[int]) -> Segment | Skip:
    if isinstance(item, Skip) and any(-SECTOR < hole - item.offset < item.length for hole in holes):
        return item._replace(reason=Reason.UNREADABLE)
    return item


class _Uncached:
    """One reading of a file past the page cache. After an error it has `failed`, and is empty."""

    def __init__(self, file: SourceFile) -> None:
        self.size = file.size
        self.failed = False
        self._file = file

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = max(0, min(len(buffer), self.size - offset))
        try:
            self.failed |= self._file.read_fresh_into(buffer[:wanted], offset) < wanted
        except OSError:
            self.failed = True
        return wanted
