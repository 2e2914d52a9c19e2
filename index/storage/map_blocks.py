"""Map blocks: a bounded stretch of one shard's segments and skips, packed for the index.

A map block is immutable and is named by the digest of its content, so scanning the same bytes again
gives the same blocks back. docs/index-format.md has the layout. Each decoder here raises
`Malformed` for what `encode` can't have written.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from itertools import accumulate, islice, pairwise
from operator import add, index
from typing import Any, NamedTuple

from isal import isal_zlib

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.base.text import shorten
from tfrecordfs.index.records.framing import FOOTER, OVERHEAD
from tfrecordfs.index.records.patches import Patch, Patches
from tfrecordfs.index.records.segments import SEGMENT, Extent, Reason, Segment, Skip, u32s

from .rows import NAME_DIGITS, Row, block_names

_MOST_ITEMS = 10_000
_MOST_RECORDS = 1 << 20
_LARGEST_SECTION = 64 << 20
_LONGEST_TEXT = 500  # an index may come from anywhere, and its texts go to terminals
_SECTIONS = struct.Struct("<III")
_EXTENT = struct.Struct("<QIII")


class MapBlock(NamedTuple):
    name: str
    data: bytes

    @classmethod
    def of(cls, data: bytes, content: Iterable[bytes] = ()) -> "MapBlock":
        digest = blake2b(digest_size=NAME_DIGITS // 2)
        for part in content or [data]:
            digest.update(len(part).to_bytes(4, "little"))
            digest.update(part)
        return cls(digest.hexdigest(), data)


# A job calls this with each map block that it finishes, and with counts of bytes done.
Emit = Callable[[MapBlock | int], None]
# Fetches one of a row's map blocks by name.
BlockReader = Callable[[Row, str], bytes]


class MapTotals(NamedTuple):
    """What a run of map blocks adds up to."""

    map_blocks: str = ""  # their names, run together
    records: int = 0
    kept: int = 0  # bytes of the valid records, with their framing
    skips: int = 0

    def plus(self, other: "MapTotals") -> "MapTotals":
        return MapTotals(*map(add, self, other))


def pack_all(found: Iterable[Segment | Skip], emit: Callable[[MapBlock], None]) -> MapTotals:
    """Pack segments and skips into map blocks, handing each over as it fills."""
    totals = MapTotals()
    remaining = iter(found)
    while True:
        segments: list[Segment] = []
        skips: list[Skip] = []
        records = 0
        for item in islice(remaining, _MOST_ITEMS):
            if isinstance(item, Skip):
                skips.append(item)
                continue
            segments.append(item)
            records += item.record_count
            if records >= _MOST_RECORDS:
                break
        if not segments and not skips:
            return totals
        block = encode(segments, skips)
        emit(block)
        kept = sum(segment.size for segment in segments)
        totals = totals.plus(MapTotals(block.name, records, kept, len(skips)))


def encode(segments: list[Segment], skips: list[Skip]) -> MapBlock:
    table, end = bytearray(), 0
    for segment in segments:
        table += _EXTENT.pack(segment.offset - end, segment.size, segment.crc, segment.record_count)
        end = segment.offset + segment.size
    sections = [
        _to_planes(bytes(table), _EXTENT.size),
        _to_planes(b"".join(segment.lengths for segment in segments), 4, trim=True),
        json.dumps(skips, separators=(",", ":")).encode() if skips else b"",
    ]
    tags = short = b"".join(segment.with_short_tags().tags for segment in segments)
    if not any(segment.has_short_tags for segment in segments):
        tags = b"".join(segment.tags for segment in segments)
    packed = [isal_zlib.compress(part, 1, -15) if part else b"" for part in sections]
    data = b"".join([_SECTIONS.pack(*map(len, packed)), *packed, tags])
    # Compressors differ between machines, so the name comes from what was compressed. It is the
    # same with short tags, or a view's fingerprint would depend on which its index has.
    return MapBlock.of(data, [*sections, short])


def with_short_tags(data: bytes) -> bytes:
    start, records = _bounds(data)[-1], sum(count for _, count in extents(data))
    return data if len(data) - start == records else data[:start] + data[start::FOOTER]


def extents(data: bytes) -> list[tuple[Extent, int]]:
    """Each segment's extent, and how many records start in it."""
    found, end = [], 0
    table = _from_planes(_section(data, 0), _EXTENT.size)
    for gap, size, crc, records in _EXTENT.iter_unpack(table):
        if not 0 < size <= SEGMENT or end + gap >> 62:
            raise Malformed("impossible segment")
        found.append((Extent(end + gap, size, crc), records))
        end += gap + size
    return found


def extents_only(data: bytes) -> bytes:
    """As much of a block as `extents` needs."""
    return data[: _bounds(data)[1]]


def lengths_and_tags(data: bytes, records: int) -> tuple[bytes, bytes]:
    """As in `Segment`, for all the records that start in a map block."""
    tags = data[_bounds(data)[-1] :]
    if len(tags) not in (records, FOOTER * records):
        raise Malformed("record counts disagree")
    lengths = _from_planes(_section(data, 1).ljust(4 * records, b"\0"), 4)
    if len(lengths) != 4 * records:
        raise Malformed("record counts disagree")
    return lengths, tags


def segments(data: bytes) -> list[Segment]:
    table = extents(data)
    lengths, tags = lengths_and_tags(data, sum(count for _, count in table))
    found, first, every = [], 0, Segment(0, 0, 0, lengths, tags)
    for extent, count in table:
        own = lengths[4 * first : 4 * (first + count)]
        if count > 1 and sum(u32s(own)) + OVERHEAD * count != extent.size:
            raise Malformed("impossible segment")
        found.append(Segment(*extent, own, every.tags_of(first, first + count)))
        first += count
    return found


def first_records(blocks: Iterable[bytes], most: int) -> list[tuple[int, bytes]]:
    """The size and the short tag of a shard's first records. Later blocks are not asked for."""
    records = (each for data in blocks for segment in segments(data) for each in segment.records())
    return [(size, tag[:1]) for _, size, tag in islice(records, most)]


def skips(data: bytes) -> list[Skip]:
    try:
        return list(map(_skip, json.loads(_section(data, 2) or b"[]")))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise Malformed("malformed skips") from error


def skips_of(row: Row, read_block: BlockReader) -> list[Skip]:
    return [skip for name in block_names(row.map_blocks) for skip in skips(read_block(row, name))]


def _skip(fields: list[Any]) -> Skip:
    offset, length, reason, decompressed, record, detail, filename = fields
    if detail or filename:
        detail, filename = shorten(detail, _LONGEST_TEXT), shorten(filename, _LONGEST_TEXT)
    return Skip(int(offset), int(length), Reason(reason), decompressed, record, detail, filename)


def items(blocks: Iterable[bytes]) -> Iterator[Segment | Skip]:
    """For each block, its skips and then its segments."""
    for data in blocks:
        yield from skips(data)
        yield from segments(data)


def pack_patches(patches: Patches) -> MapBlock:
    return MapBlock.of(json.dumps([[at, data.hex()] for at, data in patches]).encode())


def patches_of(row: Row, read_block: BlockReader) -> Patches:
    return patches(read_block(row, row.patches)) if row.patches else Patches()


def patches(data: bytes) -> Patches:
    try:
        found = [Patch(index(at), bytes.fromhex(text)) for at, text in json.loads(data)]
    except (ValueError, TypeError, RecursionError) as error:
        raise Malformed("malformed patches") from error
    if not all(
        0 <= a.offset < a.stop <= b.offset for a, b in pairwise([*found, Patch(1 << 63, b"")])
    ):
        raise Malformed("impossible patch")
    return Patches(found)


def _bounds(data: bytes) -> list[int]:
    if len(data) < _SECTIONS.size:
        raise Malformed("short block")
    return list(accumulate(_SECTIONS.unpack_from(data), initial=_SECTIONS.size))


def _section(data: bytes, number: int) -> bytes:
    start, stop = _bounds(data)[number : number + 2]
    if start == stop:
        return b""
    inflater = isal_zlib.decompressobj(-15)
    try:
        section = inflater.decompress(data[start:stop], _LARGEST_SECTION)
    except isal_zlib.error as error:  # type: ignore[misc]  # its stub has an instance
        raise Malformed("section does not inflate") from error
    if not inflater.eof:
        raise Malformed("section is cut short or too large")
    return section


def _to_planes(items: bytes, width: int, trim: bool = False) -> bytes:
    """Every item's first byte, then every item's second, and so on: like bytes deflate well.

    `trim` leaves off the last planes while they are all zero.
    """
    planes = [items[at::width] for at in range(width)]
    while trim and planes and planes[-1] == bytes(len(planes[-1])):
        planes.pop()
    return b"".join(planes)


def _from_planes(planes: bytes, width: int) -> bytes:
    count, rest = divmod(len(planes), width)
    if rest:
        raise Malformed("partial item")
    items = bytearray(len(planes))
    for at in range(width):
        items[at::width] = planes[at * count : (at + 1) * count]
    return bytes(items)
