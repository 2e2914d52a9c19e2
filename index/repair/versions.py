"""Tells a copy of a damaged shard from another version of the file, by all that is known of it.

`merging` does that by the surviving records of a plain shard. The rest of the evidence is here.
Each test raises `OtherVersion`.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.records.segments import Reason
from tfrecordfs.index.records.window import ByteSource, Window, read
from tfrecordfs.index.storage.rows import Row

from .copies import Copy, Replica
from .merging import OTHER_RECORDS, OtherVersion, merge
from .pieces import Joined, Piece, is_among, keys_of

_LFS_DIGEST = re.compile(rb"^oid sha256:([0-9a-f]{64})\s*$", re.M)
_TRAILER = {"gzip": 8, "zlib": 4}
_AT_THE_END = (Reason.UNCLOSED_STREAM, Reason.TRAILING_DATA)
_COMPARED = 32  # bytes


class Known(NamedTuple):
    """What is known of the original, apart from its surviving records."""

    records: int | None = None
    digest: str = ""  # the SHA-256 that a Git LFS pointer states
    former: Row | None = None  # its row from before it went missing, if it was intact then
    fellows: Sequence[Row] = ()  # intact shards of the same set, or else of the same source

    def require_count(self, records: int, is_whole: bool) -> None:
        if self.records is not None and (
            records > self.records or (is_whole and records < self.records)
        ):
            raise OtherVersion(f"it has {count(records, 'record')}, and not {self.records:,}")

    def require_digest(self, data: Joined) -> None:
        if self.digest:
            digest = sha256()
            for chunk in Window(data).chunks(0, data.size):
                digest.update(chunk)
            if digest.hexdigest() != self.digest:
                raise OtherVersion("its SHA-256 is not the one that the Git LFS pointer states")

    def require_same_origin(self, copy: Copy, replica: Replica) -> None:
        """For a shard with no record left. Its fellows show what version a folder holds."""
        if self.former and copy.is_whole and copy.row.map_blocks != self.former.map_blocks:
            raise OtherVersion("its records are not those that the index knew")
        for fellow in () if self.digest or replica.is_one_file else self.fellows:
            try:
                theirs = replica.scan(fellow.path)[1]
            except OSError:
                continue
            if theirs.map_blocks == fellow.map_blocks:
                return
            if theirs.records and not theirs.skips:
                raise OtherVersion(f"the {quote(fellow.path)} beside it has other records")


def stated_digest(pointer: ByteSource) -> str:
    match = _LFS_DIGEST.search(read(pointer, 0, 1024))
    return match[1].decode() if match else ""


def require_same_stream(
    ours: Copy, theirs: Joined, pieces: Sequence[Piece], encoding: Encoding
) -> None:
    """Compare a damaged compressed shard with a whole one, whose `pieces` are given."""
    # Up to a cut, or to junk after its end, a stream gives the bytes that its writer gave it.
    is_sound = all(fault.reason in _AT_THE_END for fault in ours.faults)
    if is_sound and ours.row.records and ours.row.encoding != "none":
        with suppress(OtherVersion):
            may_grow = bool(ours.faults or ours.pieces[-1].gap) or not ours.row.skips
            if [each.key for each in merge(ours.pieces, pieces, may_grow)] == keys_of(pieces):
                return
    if not is_among(keys_of(ours.pieces), keys_of(pieces)):
        raise OtherVersion(OTHER_RECORDS)
    # Only the first few records may have survived, so the compressed bytes have to fit as well.
    raw, size, trailer = ours.whole.file, ours.whole.size, _TRAILER[encoding]
    is_cut = size < theirs.size and _before(raw, size, _COMPARED) == _before(
        theirs, size, _COMPARED
    )
    has_trailer = _before(raw, size, trailer) == _before(theirs, theirs.size, trailer)
    if not (size == theirs.size or is_cut or has_trailer):
        raise OtherVersion("it has another size and another checksum")


def _before(source: ByteSource, end: int, size: int) -> bytearray:
    return read(source, max(0, end - size), min(size, end))
