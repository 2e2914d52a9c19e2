"""The glance that an open takes at a shard which is counting on stand-ins."""

from contextlib import suppress

from tfrecordfs.index.records.framing import HEADER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.segment_map import SegmentMap

_MOST_COMPARED = 4096  # records; among more, the smallest is all but sure to have a twin
_LONGEST_READ = 256 << 10  # of a longer record, only the header is read


def doubtful_segments(records: SegmentMap, file: SourceFile) -> list[int]:
    """Reads one record, and returns its segment if it is damaged.

    That shows a shard that is ruined, while its size can still change. The record is the smallest,
    because no other could stand in for it, and it can stand in for the others.
    """
    if not len(records):
        return []
    number, offset = place_to_probe(records)
    offset += records.offsets[number]
    with suppress(OSError):
        if (length := claimed_length(read(file, offset, HEADER))) is not None:
            size = length + OVERHEAD
            if size > _LONGEST_READ or walk_records(read(file, offset, size), 1)[0] == size:
                return []
    return [number]


def place_to_probe(records: SegmentMap) -> tuple[int, int]:
    """The segment of that record, and where it starts in that."""
    table = records.table if 0 < records.firsts[-1] <= _MOST_COMPARED else None
    return table.smallest if table else (0, 0)
