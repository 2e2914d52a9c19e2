"""Loads the segments of a plain shard, with stand-ins for records that can't be recovered.

Once a record has a stand-in it keeps it for the life of this version of the shard, for every
reader. Any thread may call.
"""

import logging
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.records.framing import FOOTER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import crc32c, walk
from tfrecordfs.index.sources.file import PAUSES
from tfrecordfs.vfs.read.extents import Extents
from tfrecordfs.vfs.stats import Substitution

from .chain import Unservable, Verified
from .donors import Search

log = logging.getLogger(__name__)

# A shard's stand-ins must stay within one of these three, and never pass half its records.
FREE_RECORDS = 16
FREE_SHARE = 0.01
FREE_BYTES = 64 << 10

_REPUBLISH = "run `tfrecordfs publish --rescan`, and then reload"


class _Foreign(Exception):
    """A valid record that is not the one that was indexed."""


class Substituting:
    def __init__(self, source: Verified, extents: Extents) -> None:
        self._source = source
        self._context = source.context
        self._wounds = source.wounds
        self._extents = extents
        self._vetting = threading.Lock()
        self._vetted: set[int] = set()

    def load(self, number: int) -> bytes | bytearray:
        pieces = self._extents.pieces_with(number)
        if len(pieces) > 1:
            return self._piece_of_large(number, pieces)
        if number not in self._wounds.patched:
            try:
                return self._source.fetch(*self._extents[number])
            except Unservable:
                if not self._source.file:
                    raise
        return self._mend(number)

    def _piece_of_large(self, number: int, pieces: range) -> bytes:
        """A record can't be replaced once part of it is out, so all of it is checked first."""
        record = self._extents.firsts[pieces.start]
        with self._vetting:
            if record not in self._vetted and record not in self._wounds.stand_ins:
                try:
                    for piece in pieces:
                        self._source.fetch(*self._extents[piece])
                    self._vetted.add(record)
                except Unservable:
                    if not self._source.file:
                        raise
                    size = self._extents.starts[pieces.stop] - self._extents.starts[pieces.start]
                    self._appoint({record: size}, pieces.start)
        if record not in self._wounds.stand_ins:
            return self._source.fetch(*self._extents[number])
        return self._stand_in(record, number - pieces.start)

    def _mend(self, number: int) -> bytearray:
        """Put a segment together record by record, from every copy of it that can be had."""
        offset, size, crc = self._extents[number]
        found = enumerate(self._extents.segment(number).records(), self._extents.firsts[number])
        records = {n: (start - offset, framed, tag) for n, (start, framed, tag) in found}
        wanted = {n: record for n, record in records.items() if n not in self._wounds.stand_ins}
        data = bytearray(size)
        for own, copy in self._copies(number):
            try:
                good = [n for n, record in wanted.items() if _is_intact(copy, *record)]
            except _Foreign:
                if own:
                    self._rewritten()
                continue
            for start, framed, _ in map(wanted.pop, good):
                data[start : start + framed] = copy[start : start + framed]
            if not wanted:
                break
        if wanted:
            self._appoint({n: framed for n, (_, framed, _) in wanted.items()}, number)
        elif number not in self._wounds.patched:
            if crc32c(data) != crc:
                self._rewritten()
            self._source.healed(offset, "a checksum mismatch", "joining the good parts of copies")
        for n in records.keys() & self._wounds.stand_ins.copy().keys():
            start, framed, _ = records[n]
            data[start : start + framed] = self._stand_in(n, 0)
        return data

    def _copies(self, number: int) -> Iterator[tuple[bool, memoryview]]:
        """Unverified readings of a segment, each with whether it is the source's own."""
        offset, size, _ = self._extents[number]
        # A segment that is not yet patched has just been through the back-off.
        for pause in PAUSES if number in self._wounds.patched else PAUSES[:1]:
            if file := self._source.file:
                time.sleep(pause)
                yield True, memoryview(file.read_around_holes(offset, size)[0])
        for copy in self._source.replica_copies(offset, size):
            yield False, memoryview(copy)

    def _rewritten(self) -> NoReturn:
        self._wounds.rewritten = True
        cure = _REPUBLISH if self._context.dataset.options.frozen else "open it again"
        raise Unservable(f"it was rewritten while open; for the new version, {cure}")

    def _appoint(self, needs: dict[int, int], segment: int) -> None:
        """Give each of these records a stand-in, or give none and raise."""
        path = self._source.entry.path
        with self._wounds.lock:
            needs = {n: size for n, size in needs.items() if n not in self._wounds.stand_ins}
            if not needs:
                return
            if not self._source.file or not self._within_limit(needs):
                raise Unservable(
                    f"{count(len(needs), 'more record')} damaged, past the limit on stand-ins"
                )
            found = None
            if segment not in self._wounds.hopeless:
                found = Search(self._source, needs).run(self._extents, segment)
            if found is None:
                self._wounds.hopeless.add(segment)
                raise Unservable(f"record {min(needs)} is damaged, and no stand-in fits")
            self._wounds.patched.add(segment)
            self._wounds.stand_ins.update(found)
        for number, stand_in in sorted(found.items()):
            self._context.stats.substituted(Substitution(path, number, *stand_in.donor))
        log.warning(
            "%s: damaged since it was indexed. Serving stand-ins for %s (%s). To drop them, %s.",
            quote(path),
            count(len(found), "record"),
            ", ".join(map(str, sorted(found)[:20])),
            _REPUBLISH if self._context.dataset.options.frozen else "reload or mount again",
        )
        self._source.condemn()
        self._context.on_substitution(path)

    def _within_limit(self, needs: dict[int, int]) -> bool:
        earlier = self._wounds.stand_ins.values()
        records = len(earlier) + len(needs)
        size = sum(piece[1] for each in earlier for piece in each.pieces) + sum(needs.values())
        total = self._source.entry.records
        free = records <= max(FREE_RECORDS, FREE_SHARE * total) or size <= FREE_BYTES
        return free and records <= max(1, total // 2)

    def _stand_in(self, record: int, piece: int) -> bytes:
        offset, size, crc = self._wounds.stand_ins[record].pieces[piece]
        data = self._context.spool.read(offset, size)
        if crc32c(data) != crc or len(data) != size:
            raise Unservable(f"the temporary copy of the stand-in for record {record} is damaged")
        return data


def _is_intact(segment: memoryview, start: int, size: int, tag: int) -> bool:
    record = segment[start : start + size]
    if claimed_length(record) not in (None, size - OVERHEAD):
        raise _Foreign
    if walk(record, 1)[0] != size:
        return False
    if record[-FOOTER] != tag:
        raise _Foreign
    return True
