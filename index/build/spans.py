"""Scans a large plain shard in spans, which workers can take at the same time.

A worker that is given the middle of a file can't know where a record starts. So it *guesses*: it
starts at the first valid record in its span. The guess counts only if the span before ends exactly
there. Otherwise that span is scanned again from the true place, so the result is always that of
one scan from the start.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfrecordfs.index.records.framing import HEADER, claimed_length
from tfrecordfs.index.records.parity import GROUP, Folding
from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import Reason, Segment, Skip
from tfrecordfs.index.records.window import WINDOW, ByteSource, read
from tfrecordfs.index.sources.attributes import Signature
from tfrecordfs.index.sources.file import SECTOR, RetryingReader, SourceFile
from tfrecordfs.index.storage.map_blocks import Emit, MapBlock, MapTotals, pack_all
from tfrecordfs.index.storage.rows import Checkpoint, Row, block_names

from .no_records import without_records

SPAN = 64 << 20  # map blocks always break here, so they are the same however work was shared


class Changed(Exception):
    """The file is no longer the one whose scan was begun."""


class Span(NamedTuple):
    start: int
    end: int
    totals: MapTotals
    healed: bool  # something read badly once, and then well
    holes: bool  # it has sectors that could not be read
    stripes: Sequence[MapBlock] = ()  # the parity of the groups that end in it

    @classmethod
    def nothing(cls) -> "Span":
        """A guess that no other span will end at."""
        return cls(-1, -1, MapTotals(), False, False)


class Stitcher:
    """Joins one file's spans in order, and says which to scan next. It does no I/O."""

    def __init__(self, begun: Checkpoint) -> None:
        self.begun = begun
        self.result: Checkpoint | Row = begun  # a row once the last span is joined
        self._guessed = 0  # the number of the last span that was handed out as a guess
        self._spans: dict[int, Span | None] = {}  # by number; None while it is being scanned

    def next_certain(self) -> int | None:
        """Where the joined spans end, unless the span there is already being scanned."""
        if isinstance(self.result, Row) or self.result.scanned // SPAN in self._spans:
            return None
        self._spans[self.result.scanned // SPAN] = None
        return self.result.scanned

    def next_guess(self) -> int | None:
        """The start of a later span that nobody has been given, if one is left."""
        if isinstance(self.result, Row):
            return None
        self._guessed = max(self._guessed, self.result.scanned // SPAN) + 1
        if self._guessed * SPAN >= self.result.size:
            return None
        self._spans[self._guessed] = None
        return self._guessed * SPAN

    def add(self, start: int, span: Span) -> Iterator[Span]:
        """Take the span that was asked for at `start`. Yields each span that can now be joined."""
        self._spans[start // SPAN] = span
        while isinstance(self.result, Checkpoint):
            if not (ready := self._spans.get(number := self.result.scanned // SPAN)):
                return
            del self._spans[number]
            if ready.start != self.result.scanned:
                return  # a wrong guess, so `next_certain` will ask for this span again
            self.result = extended(self.result, ready)
            yield ready


def extended(checkpoint: Checkpoint, span: Span) -> Checkpoint | Row:
    """The checkpoint with one more span, or the file's row if that was the last."""
    so_far = MapTotals(*(getattr(checkpoint, name) for name in MapTotals._fields))
    totals, retry = so_far.plus(span.totals), checkpoint.retry or span.holes
    parity = checkpoint.parity + "".join(each.name for each in span.stripes)
    if len(block_names(checkpoint.parity)) < span.start // GROUP:
        parity = ""  # the scan began in a format that had none
    if span.end < checkpoint.size:
        return checkpoint._replace(**totals._asdict(), scanned=span.end, retry=retry, parity=parity)
    if totals.records:
        # It may have been taken for a ruined compressed stream with plain records inside. But the
        # header and the trailer of such a stream make two skips, so with fewer it is just plain.
        expected = checkpoint.expected if totals.skips > 1 else "none"
        row = Row(
            path=checkpoint.path,
            size=checkpoint.size,
            mtime=checkpoint.mtime,
            kind="shard",
            expected=expected,
            lost=checkpoint.size - totals.kept,
            opaque=checkpoint.opaque,
            parity=parity,
            **totals._asdict(),
        )
    else:
        row = without_records(checkpoint, checkpoint.content)._replace(nearly=True)
    row = row._replace(known_size=checkpoint.known_size, known_records=checkpoint.known_records)
    return row._replace(retry=retry and row.is_shard, verified=checkpoint.verified)


def scan_span(emit: Emit, location: str, begun: Checkpoint, start: int, guess: bool) -> Span:
    """Scan on to the next multiple of SPAN. With `guess`, `start` may be inside a record."""
    with SourceFile(location) as file:
        if file.stat.signature.matches(Signature(begun.size, begun.mtime)):
            try:
                span = scan_open_span(emit, file, start, guess, begun.junk)
            except OSError:
                if not file.changed():
                    raise
            if not file.changed():
                return span
    raise Changed


def scan_open_span(emit: Emit, file: SourceFile, start: int, guess: bool, junk: int) -> Span:
    """As `scan_span`. No record is dropped on the strength of one reading.

    Each skipped range is searched again, straight from storage. If that finds a record, the first
    reading was bad, and the whole span is scanned again from bytes that read the same twice.
    """
    stop = min(start - start % SPAN + SPAN, file.size)
    source = RetryingReader(file, progress=emit)
    scanner = Scanner(folding := Folding(source, start), junk)
    if guess:
        found = scanner.next_record(start, min(stop, start + _reach(source)))
        if found is None:
            return Span.nothing()
        start = found
    second_reading = _SecondReading(file)
    totals = pack_all(_blaming_holes(second_reading.of(scanner.scan(start, stop)), source), emit)
    healed = source.healed
    if second_reading.casts_doubt:
        first, source = totals, RetryingReader(file, read_twice=True)
        scanner = Scanner(folding := Folding(source, start))
        totals = pack_all(_blaming_holes(scanner.scan(start, stop), source), emit)
        healed |= totals.kept > first.kept
    stripes = list(map(MapBlock.of, folding.stripes(scanner.position)))
    healed, holes = healed and not source.holes, bool(source.holes)
    return Span(start, scanner.position, totals, healed, holes, stripes)


def _reach(source: ByteSource) -> int:
    """How far a guess looks for a record, going by the length of the shard's first.

    Finding none in a few lengths, it is probably in junk, which the span before will read anyway.
    """
    return WINDOW + 4 * (claimed_length(read(source, 0, HEADER)) or WINDOW)


def _blaming_holes(
    items: Iterator[Segment | Skip], source: RetryingReader
) -> Iterator[Segment | Skip]:
    for item in items:
        holes = source.holes if isinstance(item, Skip) else ()
        has_hole = any(-SECTOR < hole - item.offset < item[1] for hole in holes)
        yield Skip(item.offset, item[1], Reason.UNREADABLE) if has_hole else item


class _SecondReading:
    """A `ByteSource` that reads past the page cache, and takes any error as a cause for doubt."""

    def __init__(self, file: SourceFile) -> None:
        self.size = file.size
        self.casts_doubt = False
        self._file = file

    def of(self, items: Iterator[Segment | Skip]) -> Iterator[Segment | Skip]:
        """Passes the items on, and searches each skip for a record."""
        scanner = None  # a healthy shard needs none, nor its buffer
        for item in items:
            if isinstance(item, Skip) and not self.casts_doubt:
                scanner = scanner or Scanner(self)
                if scanner.next_record(item.offset, item.offset + item.length) is not None:
                    self.casts_doubt = True
            yield item

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = max(0, min(len(buffer), self.size - offset))
        try:
            self.casts_doubt |= self._file.read_fresh_into(buffer[:wanted], offset) < wanted
        except OSError:
            self.casts_doubt = True
        return wanted
