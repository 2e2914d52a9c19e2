"""What must hold for any input. tools/dev/fuzz.sh drives these with atheris.

A fuzzer can't guess a CRC, so its bytes are read as a recipe that has valid frames in it.
"""

import contextlib
import ctypes
import tempfile
import zlib
from unittest import mock

from damage import xor
from inprocess import scanned_alone
from kit import compress, flip, frame, header, overwrite, parse

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.classify.diagnoses import DIAGNOSES
from tfrecordfs.index.records import _native, loops_py, parity
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import Segment
from tfrecordfs.index.records.window import Memory, Window, read
from tfrecordfs.index.restore import flips
from tfrecordfs.index.restore.reframing import reframe_gaps
from tfrecordfs.index.storage import map_blocks, rows, schema


def apply(out, operation, size, part):
    cut = max(0, len(out) - size)
    return [
        lambda: out + frame(part),
        lambda: out + part,
        lambda: out + header(int.from_bytes(part[:8], "little")),
        lambda: out + bytes(size),
        lambda: out[:cut],
        lambda: flip(out, cut, size % 8) if cut < len(out) else out,
        lambda: out[:cut] + frame(out[cut:]),
        lambda: out + frame(part * size),
        lambda: out[:cut] + compress(out[cut:], "gzip", size % 3, close=size % 5),
        lambda: compress(out, ["gzip", "zlib"][size % 2], size % 3, close=size % 5),
    ][operation % 10]()


def cook(recipe):
    """Each step is an operation byte, a size byte, and up to 31 bytes of data."""
    out, at = b"", 0
    while at + 2 <= len(recipe) and len(out) < 50_000:
        end = at + 2 + recipe[at + 1] % 32
        out, at = apply(out, recipe[at], recipe[at + 1], recipe[at + 2 : end]), end
    return out


def scanner(recipe):
    data, at = cook(recipe), 0
    for item in Scanner(Memory(data)).scan():
        assert item.offset == at and item[1] > 0
        at += item[1]
        if isinstance(item, Segment):
            assert len(parse(data[item.offset : at])) == item.record_count
            assert map_blocks.segments(map_blocks.encode([item], []).data) == [item]
    assert at == len(data)


def loops(recipe):
    """The C against the Python. The buffer is exact, so that ASan sees a read one byte past it."""
    for data in (cook(recipe), recipe):
        exact = (
            memoryview((ctypes.c_ubyte * len(data)).from_buffer_copy(data)).cast("B")
            if data
            else b""
        )
        for limit in (len(data), len(data) // 3, -1):
            assert _native.walk_records(exact, limit) == loops_py.walk_records(data, limit)
        assert _native.find_header(exact) == loops_py.find_header(data)
        assert _native.crc32c(exact, len(data)) == loops_py.crc32c(data, len(data))
        for width in (0, 1, 13, 64, len(data) // 3):
            ours, theirs, rest = bytearray(width), bytearray(width), (len(recipe), len(data) << 40)
            assert _native.fold(ours, exact, *rest) == loops_py.fold(theirs, data, *rest)
            assert ours == theirs


def codecs(recipe):
    """Whatever the indexer keeps of a file, the mount's inflater finds again, as valid records."""
    data = cook(recipe[1:]) if recipe[:1] < b"\xc0" else recipe[1:]
    blocks = {}
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        emit = lambda item: isinstance(item, map_blocks.MapBlock) and blocks.update([item])  # noqa: E731
        found = scanned_alone(file.name, "a.tfrecord", emit)
    assert 0 <= found.lost <= found.size == len(data)
    if found.kind != "shard":
        assert found.content in DIAGNOSES
        return
    source = Memory(data)
    if found.encoding != "none":
        source = Inflated(source, found.encoding, careful=not found.members)
    extents = [
        e
        for name in rows.block_names(found.map_blocks)
        for e, _ in map_blocks.extents(blocks[name])
    ]
    served = b"".join(read(source, extent.offset, extent.size) for extent in extents)
    assert len(parse(served)) == found.records and len(served) == found.kept
    if found.intact and found.encoding != "none":
        assert zlib.decompress(data, 47) == served


def restoring(recipe):
    """Patches for any bytes give valid records, and parity undoes any run that it has room for."""
    data = cook(recipe[4:]) if recipe[:1] < b"\xe0" else recipe[1:]
    gaps = [item for item in Scanner(Memory(data)).scan() if not isinstance(item, Segment)]
    for at, new in reframe_gaps(Window(Memory(data)), gaps):
        assert len(new) in (1, 12) and at + len(new) <= len(data)
    for encoding in ("gzip", "zlib"):
        with mock.patch.object(flips, "MOST_WORK", 10**7):
            patch = flips.find_flip(Memory(data), encoding)
        rest, plain = patch and overwrite(data, *patch), b""
        while rest:
            plain += (member := zlib.decompressobj(47)).decompress(rest)
            assert member.eof
            rest = member.unused_data
        parse(plain)
    parity.runs_in(recipe, range(len(data)))
    data = data.ljust(2000, b"x")
    (stripe,) = parity.Folding(Memory(data)).stripes(len(data))
    at = int.from_bytes(recipe[1:4], "little") % len(data)
    damaged = overwrite(data, at, recipe[4:][: (len(stripe) - 8) // 2])
    if damaged != data:
        group = range(len(data))
        runs = parity.runs_in(parity.syndrome(Memory(damaged), group, stripe), group)
        assert data in (xor(damaged, *run) for run in runs)


def decoder(data):
    """Rows and map blocks decode, or raise Malformed. Returns whether a row did decode."""
    sections = [zlib.compress(part)[2:-4] for part in [*data.split(b"|", 3), b"", b""][:3]]
    sizes = b"".join(len(section).to_bytes(4, "little") for section in sections)
    built = sizes + b"".join(sections) + data.rpartition(b"|")[2]
    for candidate in (data, built):
        for decode in (
            map_blocks.extents,
            map_blocks.segments,
            map_blocks.skips,
            map_blocks.patches,
        ):
            with contextlib.suppress(Malformed):
                decode(candidate)
    try:
        table = rows.decode(rows.Row, schema.parse([data]))
    except Malformed:
        return False
    again = map(rows.encode, table.values())
    assert rows.decode(rows.Row, schema.parse(again)) == table
    return bool(table)


SEEDS = [
    b"\0\5hello\7\3abc\6\x40\5\x20\x09\x02xy",
    b"\0\x09\x00\x1f" + bytes(range(40)) + b"\x09\x01a\x08\x21b",
    rows.encode(rows.Row("a", 1, 2, "shard", records=3, retry=True)),
    b'["b",3,1180591620717411303424,"other","text","none","",0,0,0,0,"",0,"none","",0,"",false,9]',
    bytes(8) + b"\x10" + bytes(7) + b"\1\0\0\0" + b'||[[1,2,"truncated",false,null,"",""]]|t',
    b'[[3,"00ff"],[9,"01"]]',
]
TARGETS = {target.__name__: target for target in (scanner, loops, codecs, restoring, decoder)}
