"""Records in Snappy blocks, as `Dataset.snapshot` writes them by default.

They are not served as records, so all that is asked is whether a file has them, and is intact.
There is no magic number. Each block stands behind its size, as a u32 BE, and Hadoop puts the
block's inflated size before that.
"""

from collections.abc import Iterator
from contextlib import suppress

from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.window import WINDOW, ByteSource, read

_PREFIXES = {"snappy": 4, "snappy_hadoop": 8}  # by the key in DIAGNOSES
_BEST_RATIO = 22  # of the format


def format_of(source: ByteSource) -> str:
    """The key in DIAGNOSES if the first block starts with a valid header, and otherwise ""."""
    for key, prefix in _PREFIXES.items():
        with suppress(ValueError):
            if claimed_length(next(_blocks(source, prefix, WINDOW), b"")) is not None:
                return key
    return ""


def intact_records(source: ByteSource, size: int) -> int:
    """How many records a file of TensorFlow's has, or 0 if it is damaged."""
    records, pending = 0, bytearray()
    with suppress(ValueError):
        for block in _blocks(source, _PREFIXES["snappy"], size):
            pending += block
            if _has_a_record(pending):
                done, _, tags = walk_records(pending, len(pending))
                records, pending = records + len(tags) // FOOTER, pending[done:]
                if _has_a_record(pending):  # so that one is bad
                    return 0
        return 0 if pending else records
    return 0


def _has_a_record(data: bytearray) -> bool:
    """Whether the first record is all there, or its header is bad."""
    return len(data) >= (claimed_length(data[:HEADER]) or 0) + OVERHEAD


def _blocks(source: ByteSource, prefix: int, largest: int) -> Iterator[bytes]:
    """Raises ValueError at one that does not inflate."""
    at = 0
    while sizes := read(source, at, prefix):
        size = int.from_bytes(sizes[-4:], "big")
        if not 0 < size <= largest:
            raise ValueError("a block has an impossible size")
        yield _inflated(read(source, at + prefix, size))
        at += prefix + size


def _inflated(block: bytearray) -> bytes:
    from cramjam import DecompressionError, snappy

    with suppress(DecompressionError):
        if snappy.decompress_raw_len(block) <= _BEST_RATIO * len(block):
            return bytes(snappy.decompress_raw(block))
    raise ValueError("a block does not inflate")
