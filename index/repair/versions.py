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
from tfrecordfs.index.records.segments import Reason
from tfrecordfs.index.records.window import WINDOW, ByteSource, Window, read
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from .copies import Copy, Replica
from .merging import OTHER_RECORDS, OtherVersion, merge
from .pieces import Joined, Piece, Result, is_among, keys_of

_LFS_DIGEST = re.compile(rb"^oid sha256:([0-9a-f]{64})\s*$", re.M)
_TRAILER = 8  # bytes; those of zlib have only four
_END = 32
_TOO_FEW_TO_TELL = 2 * _END  # bytes of a stream that are little more than its header
_NOT_AS_INDEXED = (
    "its records are not those that the index knew; if the source has since been written anew, "
    "delete its index with `tfrecordfs cache remove SOURCE`"
)


class Known(NamedTuple):
    """What is known of the original, apart from its surviving records."""

    records: int | None = None
    digest: str = ""  # the SHA-256 that a Git LFS pointer states
    original: str = ""  # its `Row.identity` when it was indexed whole
    least_size: int = 0
    size: int = 0  # when it was indexed
    witnesses: Sequence[tuple[Row, SegmentMap]] = ()  # a few other shards of the source
    beside: Sequence[int] = ()  # how many records the shards of its set have, in their order
    is_last: bool = False  # of its set, and so it may be short

    @property
    def even_share(self) -> int:
        """The fewest records that it can have, if its set was split evenly. Otherwise 0."""
        usual = self.beside[:-1] if self.beside[2:] else self.beside  # the last is often short
        is_even = usual[1:] and max(usual) - min(usual) <= 1
        return max(usual) - 1 if is_even and not self.is_last else 0

    def is_too_short(self, result: Result, survivors: int) -> bool:
        """Whether a plain result may lack its end, so that to write it would hide a loss.

        Nothing in a file shows how much was cut from it, or even that it was cut between two
        records. But a shard with no records is reported as wholly lost, going by its set.
        """
        if result.data.size == self.size:
            return False
        if self.records is not None:
            return not (survivors or result.is_whole) and result.reach < self.records
        if survivors:
            return not result.ends_in_damage and result.reach < self.even_share
        if result.is_whole and self.original:
            return False
        fewest = self.even_share
        if result.ends_in_damage and self.beside:
            fewest = sum(self.beside) // len(self.beside)
        elif not result.is_whole:  # bytes may be missing where it is damaged
            fewest = max(fewest, min(self.beside, default=0) // 2)
        return result.reach < fewest or result.data.size < self.least_size

    def accept(self, result: Result) -> Result | None:
        """The result, if it fits. A pointer can vouch only for a whole one, and else must stay."""
        found, written = len(result.keys), self.records
        if written is not None and (found > written or (result.is_whole and found < written)):
            raise OtherVersion(f"it has {count(found, 'record')} instead of {written:,}")
        if not self.digest:
            return result
        if not result.is_whole:
            return None
        digest = sha256()
        for chunk in Window(result.data).chunks(0, result.data.size):
            digest.update(chunk)
        if digest.hexdigest() != self.digest:
            raise OtherVersion("its SHA-256 is not the one that the Git LFS pointer states")
        return result

    def is_original(self, copy: Copy) -> bool:
        """Whether the index vouches for a copy, so that its records need no comparing."""
        if self.original and copy.is_whole and copy.row.identity != self.original:
            raise OtherVersion(_NOT_AS_INDEXED)
        return bool(self.original) and copy.is_whole

    def require_same_origin(self, copy: Copy, replica: Replica) -> None:
        """For a shard with no record left. The witnesses show what version a folder holds."""
        if copy.is_whole and copy.row.size < self.least_size:
            raise OtherVersion("it is smaller than the damaged file")
        for our_row, ours in () if self.digest or replica.is_one_file else self.witnesses:
            with suppress(OSError):
                row, theirs = replica.witness(our_row.path)
                if not (row.records and (row.is_whole or our_row.is_whole)):
                    continue  # one of the two must have every record that the other can have
                part, whole = (theirs, ours) if our_row.is_whole else (ours, theirs)
                if part.places_in(whole) is None:
                    raise OtherVersion(f"the {quote(row.path)} beside it has other records")
                return


def stated_digest(pointer: ByteSource) -> str:
    match = _LFS_DIGEST.search(read(pointer, 0, 1024))
    return match[1].decode() if match else ""


def ends_in_whole_download(ours: Copy, theirs: Copy) -> bool:
    """Whether our download began again, and the last attempt is the whole of their file.

    If the first attempt was damaged, our records are out of order, and can't be lined up.
    """
    size, start = theirs.row.size, ours.row.size - theirs.row.size

    def is_alike(offset: int, length: int) -> bool:
        """Whether a range of our file is the start of theirs."""
        parts = ((at, min(WINDOW, length - at)) for at in range(0, length, WINDOW))
        return all(
            read(ours.whole.file, offset + at, part) == read(theirs.whole.file, at, part)
            for at, part in parts
        )

    if not (theirs.is_whole and start > 0 and (ours.has_copies or is_alike(0, start))):
        return False
    return set(keys_of(ours.pieces)) <= set(keys_of(theirs.pieces)) and is_alike(start, size)


def require_same_stream(ours: Copy, theirs: Joined, pieces: Sequence[Piece]) -> None:
    """Compare a damaged compressed shard with a whole one, whose `pieces` are given."""
    our_keys, their_keys = keys_of(ours.pieces), keys_of(pieces)
    has_no_gap = ours.row.repeated or len(our_keys) == len(ours.pieces)
    is_inflated = all(fault.reason != Reason.BAD_DEFLATE for fault in ours.faults)
    if our_keys == their_keys and has_no_gap and is_inflated and ours.row.encoding != "none":
        return  # only the wrapping is damaged, or the download began again
    # Up to a cut, a stream gives the bytes that its writer gave it, as a plain shard does.
    is_sound = all(fault.reason == Reason.UNCLOSED_STREAM for fault in ours.faults)
    if is_sound and 0 < len(our_keys) < len(their_keys) and ours.row.encoding != "none":
        with suppress(OtherVersion):
            may_grow = bool(ours.faults or ours.pieces[-1].gap) or not ours.row.skips
            if [each.key for each in merge(ours.pieces, pieces, may_grow)] == their_keys:
                return
    if not is_among(our_keys, their_keys):
        raise OtherVersion(OTHER_RECORDS)
    if ours.row.size > _TOO_FEW_TO_TELL and not _ends_fit(ours.whole.file, ours.whole.size, theirs):
        raise OtherVersion("its compressed bytes end differently")


def _ends_fit(ours: ByteSource, size: int, theirs: Joined) -> bool:
    """Only the first records may have survived. But a change to any would alter the last bytes."""
    our_end, their_end = (
        bytes(read(file, max(0, end - _END), _END))
        for file, end in ((ours, size), (theirs, theirs.size))
    )
    if size == theirs.size:
        # A checksum that differs all alone is that of other records. Damage takes more, or less.
        differing = [at for at in range(-len(our_end), 0) if our_end[at] != their_end[at]]
        is_filled = len(set(our_end[-_TRAILER // 2 :])) == 1
        return len(differing) <= 2 or differing[0] < -_TRAILER or is_filled
    is_cut = len(set(our_end)) > 1 and _contains(theirs, theirs.size, our_end)
    return is_cut or _contains(ours, size, their_end[-_TRAILER:])


def _contains(file: ByteSource, size: int, wanted: bytes) -> bool:
    return any(wanted in read(file, at, WINDOW + len(wanted)) for at in range(0, size, WINDOW))
