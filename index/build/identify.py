"""The first task for each file: find out what it is, and scan it unless it is large.

Tasks share no state, so threads, helper processes and Dask workers all run this same code.
"""

import errno
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from tfrecordfs.index.base.mounts import storage_of
from tfrecordfs.index.classify import offset_index, snappy
from tfrecordfs.index.classify.diagnoses import DIAGNOSES, HEAD, diagnose, shows_another_format
from tfrecordfs.index.judge.names import hint_for
from tfrecordfs.index.records.framing import (
    FOOTER,
    HEADER,
    OVERHEAD,
    claimed_length,
    surviving_lengths,
)
from tfrecordfs.index.records.inflate import (
    Encoding,
    Inflated,
    StreamDamaged,
    encoding_of,
    encoding_with_records,
)
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.parity import Folding
from tfrecordfs.index.records.protobuf import fields, is_message
from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import Extent, Segment, Skip
from tfrecordfs.index.records.window import WINDOW, Blocks, ByteSource, Window, read
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import Emit, MapBlock, pack_all
from tfrecordfs.index.storage.rows import Checkpoint, Row

from . import spans
from .jobs import ScanJob
from .no_records import looked_into, without_records
from .readings import Readings, ReadsDiffer

T = TypeVar("T")

_ATTEMPTS = 3
_READ_THROUGH = 8 << 20


def scan_file(
    emit: Emit, location: str, job: ScanJob, split: bool
) -> tuple[Row | Checkpoint, bool]:
    """Returns the file's row, and whether something read badly once and then read well.

    With `split`, a large plain shard gives a checkpoint instead, to be scanned in spans.
    """
    for _ in range(_ATTEMPTS):
        with SourceFile(location) as file:
            if job.fresh:
                file.drop_cached()
            file.expect_reads_in_order()
            scan = _Scan(emit, file, job.path)
            try:
                found = scan.run(split)
                if not file.changed() or scan.still_holds(found):
                    return found, scan.healed
            except OSError:
                if not file.changed():
                    raise
    raise OSError(errno.EBUSY, "it was rewritten during each of three scans")


def scan_open_file(emit: Emit, file: SourceFile, path: str) -> Row:
    row = _Scan(emit, file, path).run(split=False)
    assert isinstance(row, Row)
    return row


def scan_as_gzip(emit: Emit, file: SourceFile, path: str) -> Row:
    scan = _Scan(emit, file, path)
    return scan.confirmed(lambda source: scan.compressed(source, "gzip"))


class _Scan:
    def __init__(self, emit: Emit, file: SourceFile, path: str) -> None:
        self.healed = False
        self._emit = emit
        self._file = file
        self._start = Checkpoint(path=path, size=file.size, mtime=file.stat.mtime)
        self._hint = hint_for(path)
        self._needs_confirming = False  # whether a bad reading may have cost records
        self._has_faults = False  # whether it was inflated, and the compression is damaged
        # What was kept, for `still_holds`: of a plain shard, and of a compressed one.
        self._extent_tables: list[bytes] = []
        self._file_extents: list[Extent] = []

    def run(self, split: bool) -> Row | Checkpoint:
        found = self.confirmed(self._describe)
        while isinstance(found, Checkpoint) and not (split and found.size > spans.SPAN):
            span = spans.scan_open_span(
                self._emit_plain, self._file, found.scanned, False, found.junk
            )
            self.healed |= span.healed
            for stripe in span.stripes:
                self._emit(stripe)
            found = spans.extended(found, span)
        return found

    def confirmed(self, judge: Callable[[Readings], T]) -> T:
        """A verdict on the file. Unless two readings agree, it is reached again with more care."""
        reader = RetryingReader(self._file, progress=self._emit)
        try:
            found = judge(source := Readings(self._file, reader, is_trusted=False))
            if self._needs_confirming:
                source.confirm()
        except ReadsDiffer:
            reader = RetryingReader(self._file, read_twice=True)
            found = judge(Readings(self._file, reader, is_trusted=True))
            reader.healed = True
        self.healed |= reader.healed and not reader.holes
        return found

    def still_holds(self, found: Row | Checkpoint) -> bool:
        """Whether all that was kept is still there, as it is when a writer only appends."""
        if isinstance(found, Checkpoint) or found.kind != "shard":
            return True
        window = Window(self._file)
        plain = [extent for table in self._extent_tables for extent, _ in map_blocks.extents(table)]
        return all(e.matches(window.view(e.offset, e.size)) for e in plain or self._file_extents)

    def _emit_plain(self, item: MapBlock | int) -> None:
        if isinstance(item, MapBlock):
            self._extent_tables.append(map_blocks.extents_only(item.data))
        self._emit(item)

    def _describe(self, source: Readings) -> Row | Checkpoint:
        found = self._identify(source)
        if isinstance(found, Checkpoint) or found.kind == "shard":
            return found
        self._needs_confirming |= self._hint.is_shard or claimed_length(source.head) is not None
        row = looked_into(found, source)
        is_unexplained = row.content in ("unknown", "damaged") and row.encoding == "none"
        is_one_record = is_unexplained and _may_be_one_record(source.head, source.size)
        return row._replace(nearly=self._has_faults or is_one_record)

    def _identify(self, source: Readings) -> Row | Checkpoint:
        """Decide what the file is. A plain shard gives a checkpoint with nothing scanned yet.

        The tests go from the most certain evidence to the least, and the first that fits wins.
        """
        head, reader = source.head, source.reader
        # A valid header wins, because a record's length can look like any magic number.
        if claimed_length(head) is not None:
            content, first, junk = _why_no_record(head, source.size), 0, 0
            if not _starts_well(head, reader, self._file.as_opened.st_dev):
                first, junk = _first_record(source)
            if first == source.size and not reader.holes:
                return without_records(self._start, content)
            opaque = _is_opaque(reader, 0, head)
            return self._start._replace(content=content, opaque=opaque, junk=junk)

        # An archive may hold shards, but their records are not its own. An image is not searched.
        content = diagnose(head)
        if content == "unknown":
            content = snappy.format_of(source) or content
        if content == "snappy":
            return self._snappy(source)
        if self._hint.is_unfinished and content in ("empty", "zeros", "text", "unknown"):
            content = "partial_download"
        known = DIAGNOSES[content]
        if known.container or known.dataset or (known.foreign and not self._hint.is_shard):
            return without_records(self._start, content)
        # The first bytes of another format may have been written over a shard, or put before it.
        # Then its records show at one end or the other. If they don't, the first bytes are right.
        if shows_another_format(content, head):
            if not (source.has_header_at_an_end() or reader.holes):
                return without_records(self._start, content)
        elif content == "zeros" and not source.is_all_zeros():
            content = "unknown"

        # It may be a compressed shard, or a compressed archive.
        inflated = None
        if (encoding := self._likely_encoding(head, content)) != "none":
            inflated = self.compressed(source, encoding)
            if inflated.kind == "shard" or (
                inflated.content and DIAGNOSES[inflated.content].container
            ):
                return inflated

        # It may be a plain shard with a damaged start. Deflate stores what it can't shrink, so a
        # ruined stream can have plain records too, and its readers still expect its encoding.
        first, junk = _first_record(source)
        if first < source.size:
            expected = encoding if content == "unknown" else "none"
            found = self._start._replace(content="damaged", expected=expected, junk=junk)
            return found._replace(opaque=_is_opaque(reader, first, head))
        if reader.holes:
            raise OSError(errno.EIO, "it has bad sectors, and no records outside them")

        # It may be gzip that has lost its start, with a later member whole.
        if encoding == "none" and content == "unknown" and self._hint.is_shard:
            inflated = self.compressed(source, "gzip")
            return inflated if inflated.kind == "shard" else without_records(self._start, content)

        # It has no records, so all that is left is to say what it is.
        if inflated and inflated.content and content == "unknown":
            return inflated
        if listed := self._hint.is_offset_index and offset_index.measure(source):
            row = without_records(self._start, "offset_index")
            return row._replace(listed_records=listed[0], listed_bytes=listed[1])
        return without_records(self._start, content)

    def _snappy(self, source: Readings) -> Row:
        """Its reader gets it as it is, so a file with any damage is lost as a whole."""
        if records := snappy.intact_records(source, source.size):
            return without_records(self._start, "snappy")._replace(listed_records=records)
        self._needs_confirming = True
        return without_records(self._start, "damaged_snappy")._replace(lost=source.size)

    def _likely_encoding(self, head: bytes, content: str) -> Encoding:
        if (encoding := encoding_of(head)) != "none" or content != "unknown":
            return encoding
        if (encoding := encoding_with_records(head)) != "none":
            return encoding
        return "gzip" if self._hint.is_gzip else "none"

    def compressed(self, source: Readings, encoding: Encoding) -> Row:
        """An undamaged stream's own checksum vouches for the reading. Others need confirming."""
        with suppress(StreamDamaged):
            row = self._scan_stream(source, encoding, careful=False)
            if row.members or row.kind != "shard":
                return row
        self._needs_confirming = True
        return self._scan_stream(source, encoding, careful=True)

    def _scan_stream(self, source: Readings, encoding: Encoding, careful: bool) -> Row:
        """Scan the inflated bytes, and store the CRC of each MiB of the file."""

        def load(offset: int) -> memoryview:
            data = source.block(offset // WINDOW)
            if source.reader.holes:
                raise OSError(errno.EIO, "it has bad sectors")
            return data

        raw = Folding(Blocks(source.size, load))
        stream = Inflated(raw, encoding, careful, reach=32, patches=self._file.patches)
        head = bytes(read(stream, 0, HEAD))
        content = _inflated_content(head)
        if content and DIAGNOSES[content].container:
            return without_records(self._start, content, encoding)
        scanner = Scanner(stream)
        totals = pack_all(_findings(scanner, stream), self._emit)
        members, faults = stream.outcome()
        if not totals.records and (faults or scanner.position):
            if claimed_length(head) is not None:
                content = _why_no_record(head, scanner.position)
            self._has_faults = bool(faults) and encoding_of(source.head) == encoding
            return without_records(self._start, content, encoding)
        crcs = [crc for _, crc in sorted(source.crcs.items())]
        self._file_extents = [
            Extent(number * WINDOW, min(WINDOW, source.size - number * WINDOW), crc)
            for number, crc in enumerate(crcs)
        ]
        block = MapBlock.of(struct.pack(f"<{len(crcs)}I", *crcs))
        stripes = list(map(MapBlock.of, raw.stripes(source.size)))
        for each in (block, *stripes):
            self._emit(each)
        inflated_from = source.size - sum(fault.length for fault in faults)
        kept = inflated_from * totals.kept // scanner.position if scanner.position else source.size
        return Row(
            path=self._start.path,
            size=self._start.size,
            mtime=self._start.mtime,
            kind="shard",
            **totals._asdict(),
            encoding=encoding,
            lost=source.size - kept,
            file_crcs=block.name,
            parity="".join(each.name for each in stripes),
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
    content = diagnose(head)
    return content if DIAGNOSES[content].container else "compressed"


def _starts_well(head: bytes, source: ByteSource, device: int) -> bool:
    """Whether the valid header in `head` is plainly a shard's, without reading a long record."""
    end = int.from_bytes(head[:8], "little") + OVERHEAD
    if walk_records(head, 1)[0] or end == source.size:
        return True
    if end >= (source.size or 0):
        return False
    # An object-store mount starts its download again after a jump, so a short one is read through.
    is_streaming = storage_of(device).is_streaming
    start = min(end, len(head)) if is_streaming and end <= _READ_THROUGH else end
    return claimed_length(read(source, start, end + HEADER - start)[end - start :]) is not None


def _first_record(source: Readings) -> tuple[int, int]:
    """Where the first valid record starts, or else the size; and then `Checkpoint.junk`."""
    scanner = Scanner(source)
    if claimed_length(source.head) is not None and scanner.next_record(0, 1) is not None:
        return 0, 0
    found = scanner.next_record(junk := source.next_header(), source.size)
    return source.size if found is None else found, junk


def _may_be_one_record(head: bytes, size: int) -> bool:
    """Going by half of its header, or else by a payload that starts as an Example's does."""
    if size - OVERHEAD in surviving_lengths(head):
        return True
    with suppress(ValueError):
        for first in fields(lambda at, count: head[at : at + count], HEADER, size - FOOTER):
            return first.number == 1 and first.value is None and 2 * first.stop > size
    return False


def _is_opaque(source: ByteSource, record: int, head: bytes) -> bool:
    """Whether the record that starts at an offset is no protobuf message."""

    def peek(at: int, size: int) -> bytes:
        return head[at : at + size] if at + size <= len(head) else bytes(read(source, at, size))

    start = record + HEADER
    return not is_message(peek, start, start + int.from_bytes(peek(record, 8), "little"))


def _why_no_record(head: bytes, size: int) -> str:
    """The diagnosis of a file that starts with a valid header, should it yield nothing."""
    return "cut_short" if int.from_bytes(head[:8], "little") + OVERHEAD > size else "damaged"
