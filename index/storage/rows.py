"""The index's row for one file."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from .map_blocks import Totals

Encoding = Literal["none", "gzip", "zlib"]
Kind = Literal["shard", "unusable", "other", "unreadable", "unindexed", "partial"]


def outward(encoding: Encoding, expected: Encoding) -> Encoding:
    """What a shard's readers take it for."""
    return expected if encoding == "none" else encoding


class Entry(NamedTuple):
    """`kind` is one of:

    shard       holds a valid record
    unusable    is named like a shard and holds none; served as an empty shard
    other       anything else; passed through
    unreadable  the system would not give us its bytes; left out, and never stored
    unindexed   is not as a frozen index describes it; left out, and never stored
    partial     a shard whose scan was interrupted at `scanned`; never served
    """

    path: str
    size: int
    mtime: int
    kind: Kind
    content: str = ""  # a key of `sniff.CONTENTS`, for a file that is not simply a shard
    encoding: Encoding = "none"
    pages: str = ""
    records: int = 0  # for an offset index: its lines
    kept: int = 0  # for an offset index: the size of the shard that it describes
    skips: int = 0
    lost: int = 0  # bytes of the file; in proportion, for bytes that were skipped after inflating
    blocks: str = ""  # compressed shards: the page with a CRC for each MiB of the file
    members: int = 0  # compressed shards: how many, or 0 if the compression itself is damaged
    expected: Encoding = "none"  # for records that lay bare in a ruined stream: what it was
    note: str = ""
    scanned: int = 0
    basis: str = ""  # after content checks: the digest of the pages that were checked
    retry: bool = False  # parts could not be read, so the next run tries again
    verified: int = 0  # when the scan ended, in milliseconds of Unix time

    @property
    def totals(self) -> Totals:
        return Totals(self.pages, self.records, self.kept, self.skips)

    def with_totals(self, totals: Totals) -> "Entry":
        return self._replace(
            pages=totals.pages, records=totals.records, kept=totals.kept, skips=totals.skips
        )

    @property
    def is_shard(self) -> bool:
        """Whether readers meet it as a shard, even an empty one."""
        return self.kind in ("shard", "unusable")

    @property
    def outward_encoding(self) -> Encoding:
        return outward(self.encoding, self.expected)

    @property
    def intact(self) -> bool:
        """Whether the file can be served as it is."""
        return self.kind == "shard" and not self.skips and self.members == (self.encoding != "none")

    def same_content(self, other: "Entry") -> bool:
        return self[:-1] == other[:-1]  # all but `verified`

    def encode(self) -> bytes:
        return json.dumps(self, separators=(",", ":")).encode()


TYPES = tuple(map(type, Entry("", 0, 0, "other")))


def decode(rows: Sequence[bytes]) -> list[Entry]:
    """Raises ValueError for what `Entry.encode` can't have written."""
    found = parse_array(b"[%b]" % b",".join(rows))
    if any(type(row) is not list or tuple(map(type, row)) != TYPES for row in found):
        raise ValueError("wrong fields")
    return [tuple.__new__(Entry, row) for row in found]


def parse_array(data: bytes) -> list[Any]:
    with suppress(RecursionError):
        if isinstance(found := json.loads(data), list):
            return found
    raise ValueError("not a row")
