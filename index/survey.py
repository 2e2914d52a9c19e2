"""The indexer's jobs: find out what one file is, and scan it or a span of it.

Jobs share no state, so threads, helper processes and Dask workers all run this same code. Each
takes `emit` first, and passes it finished pages and counts of bytes done.
"""

import errno
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from . import offsets, page
from .entry import Encoding, Entry
from .framing import OVERHEAD, claimed_length
from .inflate import Inflated, StreamDamaged, encoding_of
from .kernel import crc32c
from .layout import Reason, Segment, Skip
from .names import is_shard_name
from .page import Page, Totals, paginate
from .scanner import END, Scanner
from .sniff import CONTENTS, HEAD, identify
from .source import SECTOR, Patient, SourceFile
from .window import WINDOW, Blocks, Memory, Source, Window, read

Emit = Callable[[Page | int], None]

SPAN = 64 << 20  # pages always break here, so the result is the same however work was shared
_ATTEMPTS = 3


class Changed(Exception):
    """The file is no longer the one whose scan was begun."""


class Surveyed(NamedTuple):
    entry: Entry
    healed: bool  # something read badly once and then read well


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


def survey(emit: Emit, location: str, path: str, fresh: bool, split: bool) -> Surveyed:
    """Index one file. With `split`, a large plain shard comes back "partial", for `scan_span`."""
    for _ in range(_ATTEMPTS):
        with SourceFile(location) as file:
            if fresh:
                file.forget()
            job = _Survey(emit, file, path, split)
            try:
                entry = job.run()
                if not file.changed() or job.still_true(entry):
                    return Surveyed(entry._replace(verified=now()), job.healed)
            except OSError:
                if not file.changed():
                    raise
    raise OSError(errno.EBUSY, "it was rewritten during each of three scans")


def scan_span(emit: Emit, location: str, entry: Entry, start: int, guess: bool) -> Span:
    """Scan on to the next multiple of SPAN. With `guess`, `start` may be inside a record."""
    with SourceFile(location) as file:
        if file.stat[:2] == (entry.size, entry.mtime):
            try:
                span = _scan_span(emit, file, start, guess)
            except OSError:
                if not file.changed():
                    raise
            if not file.changed():
                return span
    raise Changed


def extended(entry: Entry, span: Span) -> Entry:
    """A partial entry with one more span, and finished if that was the last."""
    entry = entry.with_totals(entry.totals.plus(span.totals))
    entry = entry._replace(scanned=span.end, retry=entry.retry or span.holes)
    if span.end < entry.size:
        return entry
    if not entry.records:
        return _recordless(entry, entry.content)._replace(verified=now())
    lost = entry.size - entry.kept
    return entry._replace(kind="shard", content="", lost=lost, scanned=0, verified=now())


def now() -> int:
    return time.time_ns() // 1_000_000


def _recordless(entry: Entry, content: str, encoding: Encoding = "none") -> Entry:
    blank = Entry(entry.path, entry.size, entry.mtime, "other", content, encoding)
    if is_shard_name(entry.path) and content != "apple_double":
        return blank._replace(kind="unusable", lost=entry.size, retry=entry.retry)
    return blank


def _scan_span(emit: Emit, file: SourceFile, start: int, guess: bool) -> Span:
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


class _Survey:
    def __init__(self, emit: Emit, file: SourceFile, path: str, split: bool) -> None:
        self.healed = False
        self._outlet = emit
        self._file = file
        self._split = split
        self._blank = Entry(path, file.size, file.stat.mtime, "partial")
        self._named = is_shard_name(path)
        self._tables: list[bytes] = []
        self._checksums: list[tuple[int, int, int]] = []

    def run(self) -> Entry:
        entry = self._identify(Patient(self._file, progress=self._outlet))
        if entry.kind == "unusable" or (self._named and entry.kind == "other"):
            entry = self._identify(Patient(self._file, doubting=True))
            self.healed |= entry.kind in ("shard", "partial")
        while entry.kind == "partial" and not (self._split and entry.size > SPAN):
            span = _scan_span(self._emit_plain, self._file, entry.scanned, guess=False)
            self.healed |= span.healed
            entry = extended(entry, span)
        return entry

    def still_true(self, entry: Entry) -> bool:
        """Whether all that was kept is still there, as it is when a writer only appends."""
        window = Window(self._file)
        kept = [extent[:3] for table in self._tables for extent in page.extents(table)]
        return entry.kind != "shard" or all(
            crc32c(window.view(offset, size)) == crc
            for offset, size, crc in kept or self._checksums
        )

    def _emit_plain(self, item: Page | int) -> None:
        if isinstance(item, Page):
            self._tables.append(page.extents_only(item.data))
        self._outlet(item)

    def _identify(self, source: Patient) -> Entry:
        """The finished entry, or for a plain shard a partial one with nothing scanned yet."""
        head = bytes(read(source, 0, HEAD))
        self.healed |= source.healed and not source.holes
        if claimed_length(head) is not None:
            return self._blank._replace(content=_why_no_record(head, source.size))
        content = identify(head, self._blank.path)
        if CONTENTS[content].container or (CONTENTS[content].foreign and not self._named):
            return _recordless(self._blank, content)
        verdict = None
        if (encoding := self._likely_encoding(head, content)) != "none":
            verdict = self._compressed(encoding)
            if verdict.kind == "shard" or (verdict.content and CONTENTS[verdict.content].container):
                return verdict
        if Scanner(source).next_record(0, source.size) is not None:
            return self._blank._replace(content="damaged")
        if source.holes:
            raise OSError(errno.EIO, "it has bad sectors, and no records outside them")
        if encoding == "none" and content == "unknown" and self._named:
            verdict = self._compressed("gzip")  # the head may be lost, and a later member whole
            return verdict if verdict.kind == "shard" else _recordless(self._blank, content)
        if verdict and verdict.content and content == "unknown":
            return verdict
        if content == "zeros" and not _all_zeros(source):
            content = "unknown"
        if table := offsets.measure(self._blank.path, source):
            return _recordless(self._blank, "offset_index").with_totals(table)
        return _recordless(self._blank, content)

    def _likely_encoding(self, head: bytes, content: str) -> Encoding:
        if (encoding := encoding_of(head)) != "none" or content != "unknown":
            return encoding
        for encoding in ("gzip", "zlib"):  # the stream's header may be all that is damaged
            if claimed_length(read(Inflated(Memory(head), encoding, True), 0, HEAD)) is not None:
                return encoding
        return "none"

    def _compressed(self, encoding: Encoding) -> Entry:
        """An undamaged stream's own checksum vouches for the reading. Others are read again."""
        try:
            entry = self._scan_stream(encoding, careful=False)
            if entry.members or entry.kind != "shard":
                return entry
        except StreamDamaged:
            pass
        entry = self._scan_stream(encoding, careful=True)
        self.healed |= bool(entry.members)
        return entry

    def _scan_stream(self, encoding: Encoding, careful: bool) -> Entry:
        source = Patient(self._file, careful, self._outlet)
        crcs: dict[int, int] = {}

        def load(offset: int) -> bytearray:
            data = read(source, offset, min(WINDOW, source.size - offset))
            if source.holes:
                raise OSError(errno.EIO, "it has bad sectors")
            if crcs.setdefault(offset, crc := crc32c(data)) != crc and not careful:
                raise StreamDamaged
            return data

        stream = Inflated(Blocks(source.size, load), encoding, careful, reach=32)
        head = bytes(read(stream, 0, HEAD))
        content = _inflated_content(head)
        if content and CONTENTS[content].container:
            return _recordless(self._blank, content, encoding)
        scanner = Scanner(stream)
        totals = paginate(_findings(scanner, stream), self._outlet)
        members, faults = stream.outcome()
        self.healed |= source.healed
        if not totals.records and (faults or scanner.position or not self._named):
            if claimed_length(head) is not None:
                content = _why_no_record(head, scanner.position)
            return _recordless(self._blank, content, encoding)
        self._checksums = [(at, min(WINDOW, source.size - at), crcs[at]) for at in sorted(crcs)]
        blocks = Page.of(struct.pack(f"<{len(crcs)}I", *(crc for _, _, crc in self._checksums)))
        self._outlet(blocks)
        inflated_from = source.size - sum(fault.length for fault in faults)
        kept = inflated_from * totals.kept // scanner.position if scanner.position else source.size
        return self._blank.with_totals(totals)._replace(
            kind="shard",
            encoding=encoding,
            lost=source.size - kept,
            blocks=blocks.name,
            members=0 if faults else members,
        )


def _findings(scanner: Scanner, stream: Inflated) -> Iterator[Segment | Skip]:
    for item in scanner.scan():
        yield item._replace(decompressed=True) if isinstance(item, Skip) else item
    yield from stream.outcome()[1]


def _inflated_content(head: bytes) -> str:
    """What inflated data is if it has no records; "" if there is no telling it was compressed."""
    if claimed_length(head) is not None or not head:
        return ""
    if encoding_of(head) == "gzip" and len(head) > OVERHEAD:
        return "compressed_twice"
    content = identify(head)
    return content if CONTENTS[content].container else "compressed"


def _why_no_record(head: bytes, size: int) -> str:
    """The diagnosis of a file that starts with a valid header, should it yield nothing."""
    return "cut_short" if int.from_bytes(head[:8], "little") + OVERHEAD > size else "damaged"


def _all_zeros(source: Source) -> bool:
    return all(bytes(chunk) == bytes(len(chunk)) for chunk in Window(source).chunks(0, END))
