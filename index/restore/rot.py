"""Undoes damage that has come since a shard was scanned, by what the index knows of it.

Parity says what the damaged bytes were and where they lie, and the extent's CRC, which had no part
in that, has to confirm it. So the chance of a wrong record is 1 in 2**31. Damage that is very
regular leaves no trace of its place. Then at most 200 places are tried, and the chance is under 200
in 2**31, which is 9.3 in 10**8. The mount and the indexer share this. One thread at a time.
"""

from bisect import bisect_right
from heapq import nsmallest
from itertools import product

from tfrecordfs.index.records.framing import FOOTER
from tfrecordfs.index.records.loops import fold, walk_records
from tfrecordfs.index.records.parity import GROUP, Run, runs_in, syndrome
from tfrecordfs.index.records.patches import Patch, Patches, differences
from tfrecordfs.index.records.segments import Extent
from tfrecordfs.index.records.window import ByteSource, Memory, Window, read
from tfrecordfs.index.sources.file import SECTOR, RetryingReader, SourceFile
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.index.storage.segment_map import Extents, SegmentMap

from .reframing import reframe
from .rewrites import has_new_records, is_another_stream

_MOST_TRIED = 200
_TRAILERS = {"gzip": 8, "zlib": 4}


class Rot:
    def __init__(self, row: Row, extents: Extents, read_block: BlockReader) -> None:
        """`extents` are those that are read from the file. A plain shard's are its segments."""
        self._row, self._extents, self._read_block = row, extents, read_block
        self._records = extents if isinstance(extents, SegmentMap) else None
        self._stripes = block_names(row.parity)
        # By group, so that it is not read again for each of its extents. None is too much damage.
        self._runs: dict[int, list[Run] | None] = {}
        self._footers: tuple[int, dict[int, bytes]] = -1, {}  # of the segment that was used last

    def undo(self, number: int, file: SourceFile, was_written: bool) -> bool:
        """Add to the file's patches what can be restored of an extent. Returns whether any can.

        Framing comes first, and a second call may then find that the parity does for the rest.
        """
        extent, source = self._extents[number], RetryingReader(file)
        if extent.matches(data := read(source, extent.offset, extent.size)):
            return False
        patches = self._by_framing(number, data) or self._by_parity(extent, data, source)
        if not patches or self.is_rewrite(Patches(patches), number, source, was_written):
            return False
        file.patches.add(patches)
        self._runs = {group: None for group, runs in self._runs.items() if runs is None}
        return True

    def is_rewrite(
        self, patches: Patches, number: int, source: ByteSource, was_written: bool
    ) -> bool:
        """Whether an extent's patches would undo what someone has meant to write."""
        row, extents = self._row, self._extents
        if records := self._records:
            # A rewrite may have moved the border between this extent and the one before.
            start = records.offsets[records.segments_with(max(0, number - 1)).start]
            return has_new_records(source, patches, range(start, records[number].stop), was_written)
        if row.members == 1:  # then other records would have changed the file's last bytes
            trailer, last = row.size - _TRAILERS[row.encoding], extents[len(extents) - 1]
            if number == len(extents) - 1:
                is_same = not patches.within(trailer, row.size)
            else:
                is_same = last.offset <= trailer and last.matches(read(source, *last[:2]))
            if is_same:
                return False
            if was_written and patches.within(0, trailer) and patches.within(trailer, row.size):
                return any(read(source, trailer, row.size - trailer))
        return is_another_stream(source, patches, row.encoding)

    def is_in_a_true_footer(self, offset: int, source: ByteSource) -> bool:
        """Whether a byte is in a footer that is still as indexed. Then its payload is at fault."""
        records = self._records
        if records is None or (number := bisect_right(records.offsets, offset) - 1) < 0:
            return False
        tags = self._tags_by_footer(records.segments_with(number).start)
        starts = tags.keys() & range(offset - FOOTER + 1, offset + 1)
        return any(read(source, at, FOOTER) == tags[at] for at in starts)

    def _tags_by_footer(self, number: int) -> dict[int, bytes]:
        if self._footers[0] != number:
            records = self._records.segment(number).records() if self._records else ()
            self._footers = number, {at + size - FOOTER: tag for at, size, tag in records}
        return self._footers[1]

    def _by_framing(self, number: int, data: bytearray) -> list[Patch]:
        if self._records is None or len(self._records.segments_with(number)) > 1:
            return []
        segment = self._records.segment(number)
        window, view = Window(Memory(data)), memoryview(data)
        found: list[Patch] = []
        for offset, size, tag in segment.records():
            start = offset - segment.offset
            if not walk_records(view[start : start + size], 1)[0]:
                found += reframe(window, start, start + size, tag)
        return [Patch(segment.offset + at, patch) for at, patch in found]

    def _by_parity(self, extent: Extent, data: bytearray, source: RetryingReader) -> list[Patch]:
        start, stop = extent.offset, extent.stop
        groups = range(start // GROUP, min((stop - 1) // GROUP + 1, len(self._stripes)))
        # For each group that the extent reaches into: no change, or one of its runs.
        runs = (self._runs_of(group, source) for group in groups)
        choices = [
            [None, *(e for e in some if start < e.stop and e.offset < stop)] for some in runs
        ]
        guesses = ([Patch(*run) for run in guess if run] for guess in product(*choices))
        for guess in nsmallest(_MOST_TRIED, filter(None, guesses), key=_spread):
            right = bytearray(data)
            for at, change in Patches(guess).within(start, stop):
                fold(memoryview(right)[at - start :][: len(change)], change, 0)
            if extent.matches(right):
                # A sector that can't be read is covered whole, so that it need not be tried again.
                whole = Patches([Patch(start, bytes(right))])
                holes = (whole.within(hole, hole + SECTOR) for hole in sorted(source.holes))
                return [*differences(data, right, start), *(e for some in holes for e in some)]
        return []

    def _runs_of(self, number: int, source: ByteSource) -> list[Run]:
        if number not in self._runs:
            group = range(number * GROUP, min((number + 1) * GROUP, self._row.size))
            found = syndrome(source, group, self._read_block(self._row, self._stripes[number]))
            if not any(found):
                return []
            self._runs[number] = runs_in(found, group)
        return self._runs[number] or []


def count_restored(extents: Extents, patches: Patches) -> int:
    """The records that have patches. Of a compressed shard, each extent counts as one."""
    hit = [number for number, each in enumerate(extents) if patches.within(each.offset, each.stop)]
    if not isinstance(extents, SegmentMap):
        return len(hit)
    segments = map(extents.segment, sorted({extents.segments_with(each).start for each in hit}))
    records = (record for segment in segments for record in segment.records())
    return sum(bool(patches.within(at, at + size)) for at, size, _ in records)


def _spread(guess: list[Patch]) -> int:
    """One run is likelier than two, and two that touch are one across the border of the groups."""
    return guess[-1].offset - guess[0].offset
