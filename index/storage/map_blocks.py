"""Map blocks: a bounded stretch of one shard's segments and skips, packed for the index.

A map block is immutable and is named by the digest of its content, so scanning the same bytes again
gives the same blocks back. docs/index-format.md has the layout. Each decoder here raises
`Malformed` for what `encode` can't have written.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import accumulate, chain, islice
from operator import add, attrgetter, itemgetter, sub
from typing import NamedTuple

from isal import isal_zlib

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.records.loops import cut_segments, plain_skips
from tfrecordfs.index.records.segments import SEGMENT, Extent, Reason, Segment, Skip

from .rows import NAME_DIGITS, Row

_MOST_ITEMS = 10_000
_MOST_RECORDS = 1 << 20
_LARGEST_SECTION = 64 << 20
_SECTIONS = struct.Struct("<III")
_EXTENT = struct.Struct("<QIII")
_REASONS = {reason.value.encode(): reason for reason in Reason}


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
            records += len(item.tags)
            if records >= _MOST_RECORDS:
                break
        if not segments and not skips:
            return totals
        block = encode(segments, skips)
        emit(block)
        kept = sum(map(itemgetter(1), segments))
        totals = totals.plus(MapTotals(block.name, records, kept, len(skips)))


def encode(segments: list[Segment], skips: list[Skip]) -> MapBlock:
    offsets, sizes, crcs, lengths, each_tags = (
        list(map(itemgetter(n), segments)) for n in range(5)
    )
    gaps = map(sub, offsets, [0, *map(add, offsets, sizes)])
    sections = [
        _to_planes(b"".join(map(_EXTENT.pack, gaps, sizes, crcs, map(len, each_tags))), 20),
        _to_planes(b"".join(lengths), 4, trim=True),
        _as_json(skips) if skips else b"",
    ]
    tags = b"".join(each_tags)
    packed = [isal_zlib.compress(part, 1, -15) if part else b"" for part in sections]
    data = b"".join([_SECTIONS.pack(*map(len, packed)), *packed, tags])
    # Compressors differ between machines, so the name comes from what was compressed.
    return MapBlock.of(data, [*sections, tags])


def _as_json(skips: list[Skip]) -> bytes:
    """What `json.dumps` would give. Most skips differ only in the two numbers filled in."""
    forms = map(_form, map(itemgetter(slice(2, None)), skips))
    return b"[%b]" % b",".join(forms) % tuple(chain.from_iterable(map(itemgetter(0, 1), skips)))


@lru_cache(maxsize=32)
def _form(rest: tuple[object, ...]) -> bytes:
    return b"[%d,%d," + json.dumps(rest, separators=(",", ":")).encode()[1:].replace(b"%", b"%%")


def extents(data: bytes) -> list[tuple[Extent, int]]:
    """Each segment's extent, and how many records start in it."""
    found, end = [], 0
    for gap, size, crc, records in _EXTENT.iter_unpack(_table(data)):
        if not 0 < size <= SEGMENT or end + gap >> 62:
            raise Malformed("impossible segment")
        found.append((Extent(end + gap, size, crc), records))
        end += gap + size
    return found


def extents_only(data: bytes) -> bytes:
    """As much of a block as `extents` needs."""
    return data[: _bounds(data)[1]]


def segments(data: bytes) -> list[Segment]:
    tags = data[_bounds(data)[-1] :]
    lengths = _from_planes(_section(data, 1).ljust(4 * len(tags), b"\0"), 4)
    found = cut_segments(table := _table(data), lengths, tags, Segment)
    if len(found) * _EXTENT.size != len(table):
        raise Malformed("impossible segment")
    if not len(lengths) == 4 * len(tags) == 4 * sum(map(len, map(attrgetter("tags"), found))):
        raise Malformed("record counts disagree")
    return found


def first_records(blocks: Iterable[bytes], most: int) -> list[tuple[int, int]]:
    """The framed size and the tag of a shard's first records. Later blocks are not asked for."""
    records = (each for data in blocks for segment in segments(data) for each in segment.records())
    return [(size, tag) for _, size, tag in islice(records, most)]


def skips(data: bytes) -> list[Skip]:
    text = _section(data, 2) or b"[]"
    try:
        return plain_skips(text, Skip, _REASONS) or [
            Skip(int(offset), int(length), Reason(reason), *others)
            for offset, length, reason, *others in json.loads(text)
        ]
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise Malformed("malformed skips") from error


def items(blocks: Iterable[bytes]) -> Iterator[Segment | Skip]:
    """For each block, its skips and then its segments."""
    for data in blocks:
        yield from skips(data)
        yield from segments(data)


def _table(data: bytes) -> bytes:
    return _from_planes(_section(data, 0), _EXTENT.size)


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
