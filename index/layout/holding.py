"""Holds a file that has changed to the records and offsets that it had, for whoever counts on them.

Records that it has gained are withheld, and those that it has lost get stand-ins.
"""

from collections.abc import Iterator

from tfrecordfs.index.records.segments import Reason, Segment, Skip
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from .layout import stand_ins_of
from .vacancies import Emit, Vacancies, pack_in_turn


class Change:
    """How the records of a shard's new row stand to those of its old one."""

    def __init__(self, old: Row, new: Row, read_block: BlockReader) -> None:
        self._old, self._new = old, new
        self._before, self._after = SegmentMap(old, read_block), SegmentMap(new, read_block)
        self._is_gain = new.records > old.records
        fewer, more = (self._before, self._after) if self._is_gain else (self._after, self._before)
        # For each segment of the row with fewer records: where its first one is in the other.
        self._places = fewer.places_in(more)
        self.moves_no_record = self._places == list(fewer.firsts[:-1])

    @property
    def keeps_all(self) -> bool:
        """Whether the file has all its old records, and perhaps more."""
        has_enough = self._new.records >= self._old.records
        return self._old.is_shard and has_enough and self._places is not None

    @property
    def is_loss(self) -> bool:
        """Whether the file has nothing but old records, of which damage may have taken some.

        One that has no gaps, and lacks records in its middle, was written again on purpose.
        """
        is_damage = self.moves_no_record or bool(self._new.skips)
        is_part = not self._is_gain and self._places is not None
        return self._old.is_shard and is_part and is_damage

    def vacancies(self) -> Vacancies:
        """For a loss: the old records, with their old sizes where they are lost."""
        assert self._places is not None
        before = self._before

        def vacant(lost: range) -> Iterator[tuple[int, bytes]]:
            for number in range(before.holding(lost[0]), before.holding(lost[-1]) + 1):
                records = enumerate(before.segment(number).records(), before.firsts[number])
                yield from ((size, tag) for place, (_, size, tag) in records if place in lost)

        placed = zip(self._after.segments(), self._places, strict=True)
        return Vacancies(placed, self._old.records, vacant)


def without_gains(served: Row, new: Row, read_block: BlockReader, emit: Emit) -> Row | None:
    """A row that serves the same bytes as before from a new file, or None if that lacks some.

    The segments stay as they were but for their offsets, so reads are checked as before.
    """
    before, after = SegmentMap(served, read_block), SegmentMap(new, read_block)
    vacant = {before.holding(record) for record in stand_ins_of(served, read_block)}
    if (places := before.places_in(after, but=vacant)) is None:
        return None
    moved: list[Segment] = []
    offsets, end = after.record_offsets(), 0
    for number, (segment, place) in enumerate(zip(before.segments(), places, strict=True)):
        # No record starts in the later segments of a large one.
        offset = offsets[place] if segment.tags and number not in vacant else end
        moved.append(segment._replace(offset=offset))
        end = offset + segment.size
    withheld = Skip(0, max(0, new.kept - served.kept), Reason.NOT_INDEXED, new.encoding != "none")
    return new._replace(
        **pack_in_turn(moved, [withheld], emit)._asdict(),
        kind=served.kind,
        stand_ins=served.stand_ins,
        keeps=served.offsets,
    )
