"""The indexer's first job for each file: find out what it is, and scan it unless it is large.

Jobs share no state, so threads, helper processes and Dask workers all run this same code. Each
takes `emit` first, and passes it finished pages and counts of bytes done.
"""

import errno
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from tfrecordfs.index.classify import offset_index as offsets
from tfrecordfs.index.classify.diagnoses import CONTENTS, HEAD, identify
from tfrecordfs.index.classify.names import is_shard_name
from tfrecordfs.index.records.framing import OVERHEAD, claimed_length
from tfrecordfs.index.records.inflate import (
    Inflated,
    StreamDamaged,
    encoding_despite_damage,
    encoding_of,
)
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.scanner import END, Scanner
from tfrecordfs.index.records.segments import Segment, Skip
from tfrecordfs.index.records.window import WINDOW, Blocks, Source, Window, read
from tfrecordfs.index.sources.file import Patient, SourceFile
from tfrecordfs.index.storage import map_blocks as page
from tfrecordfs.index.storage.map_blocks import Page, paginate
from tfrecordfs.index.storage.rows import Encoding, Entry

from . import spans
from .spans import Emit, Span

_ATTEMPTS = 3


class Surveyed(NamedTuple):
    entry: Entry
    healed: bool  # something read badly once and then read well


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


def extended(entry: Entry, span: Span) -> Entry:
    """A partial entry with one more span, and finished if that was the last."""
    entry = entry.with_totals(entry.totals.plus(span.totals))
    entry = entry._replace(scanned=span.end, retry=entry.retry or span.holes)
    if span.end < entry.size:
        return entry
    if not entry.records:
        return _recordless(entry, entry.content)._replace(verified=now())
    if entry.skips < 2:  # a compressed stream would have left a header and a trailer
        entry = entry._replace(expected="none")
    lost = entry.size - entry.kept
    return entry._replace(kind="shard", content="", lost=lost, scanned=0, verified=now())


def now() -> int:
    return time.time_ns() // 1_000_000


def _recordless(entry: Entry, content: str, encoding: Encoding = "none") -> Entry:
    blank = Entry(entry.path, entry.size, entry.mtime, "other", content, encoding)
    if is_shard_name(entry.path) and content != "apple_double":
        return blank._replace(kind="unusable", lost=entry.size, retry=entry.retry)
    return blank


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
        while entry.kind == "partial" and not (self._split and entry.size > spans.SPAN):
            span = spans.scan_open_span(self._emit_plain, self._file, entry.scanned, guess=False)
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
        if content == "zeros" and not _all_zeros(source):
            content = "unknown"
        verdict = None
        if (encoding := self._likely_encoding(head, content)) != "none":
            verdict = self._compressed(encoding)
            if verdict.kind == "shard" or (verdict.content and CONTENTS[verdict.content].container):
                return verdict
        if Scanner(source).next_record(0, source.size) is not None:
            # Deflate stores what it can't shrink, so a ruined stream can have bare records.
            return self._blank._replace(
                content="damaged", expected=encoding if content == "unknown" else "none"
            )
        if source.holes:
            raise OSError(errno.EIO, "it has bad sectors, and no records outside them")
        if encoding == "none" and content == "unknown" and self._named:
            verdict = self._compressed("gzip")  # the head may be lost, and a later member whole
            return verdict if verdict.kind == "shard" else _recordless(self._blank, content)
        if verdict and verdict.content and content == "unknown":
            return verdict
        if table := offsets.measure(self._blank.path, source):
            return _recordless(self._blank, "offset_index").with_totals(table)
        return _recordless(self._blank, content)

    def _likely_encoding(self, head: bytes, content: str) -> Encoding:
        if (encoding := encoding_of(head)) != "none" or content != "unknown":
            return encoding
        if (encoding := encoding_despite_damage(head)) != "none":
            return encoding
        return "gzip" if self._blank.path.lower().endswith(".gz") else "none"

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
