"""The folders of `Dataset.save` and `snapshot`, where a record's position carries meaning.

    snapshot.metadata
    RUN/00000000.shard/00000000.snapshot

An *element* of the dataset is stored as one record for each of its tensors, and nothing marks where
an element starts. So dropping a single record would pair every later tensor with the wrong others.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tfrecordfs.index.records import protobuf
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Row

METADATA = "snapshot.metadata"
LARGEST = 1 << 20

_RUN, _TYPES, _ELEMENTS = 2, 5, 6  # field numbers in TensorFlow's SnapshotMetadataRecord


class Metadata(NamedTuple):
    run: str = ""  # the folder that holds the finished shards
    width: int = 0  # records in each element; 0 if that is not known
    elements: int = 0


def parse(content: bytes) -> Metadata:
    found = Metadata()
    with suppress(ValueError):
        fields = protobuf.fields(lambda at, size: content[at : at + size], 0, len(content))
        for number, value, start, stop in fields:
            if number == _RUN:
                found = found._replace(run=os.fsdecode(content[start:stop]))
            elif number == _TYPES:  # one number, or several packed
                more = sum(byte < 0x80 for byte in content[start:stop])
                found = found._replace(width=found.width + more)
            elif number == _ELEMENTS and value and value < 1 << 48:
                found = found._replace(elements=value)
        return found
    return Metadata()


def width_of(location: str) -> int:
    """How many records make an element of the shard at this path, or 0."""
    path = os.path.join(os.path.dirname(location), "..", "..", METADATA)
    with suppress(FileNotFoundError), SourceFile(path) as file:
        return parse(bytes(read(file, 0, min(file.size, LARGEST)))).width
    return 0


def records_to_keep(records: int, gaps: Sequence[tuple[int, bool]], width: int) -> bytearray:
    """For each valid record, 1 if it belongs to a whole element in its right place, and else 0.

    A gap is the number of valid records before it, and whether it is exactly one record. After any
    other gap there is no telling where elements start, so nothing more is kept.
    """
    places = bytearray()  # for each record as it was written: whether it is valid
    for lost, (before, is_one_record) in enumerate(gaps):
        places += b"\1" * (before + lost - len(places))
        if not (is_one_record and width):
            break
        places.append(0)
    else:
        places += b"\1" * (records + len(gaps) - len(places))
        if gaps and len(places) % width:  # so one of the gaps was more than it seemed
            del places[places.index(0) :]
    keep = bytearray()
    for at in range(0, len(places), width := width or 1):
        valid = sum(places[at : at + width])
        keep += bytes([valid == width]) * valid
    return keep.ljust(records, b"\0")


def with_count(content: bytes, elements: int) -> bytes:
    """The metadata with another number of elements. Of two values for a field, the last counts."""
    return content + protobuf.varint(_ELEMENTS << 3) + protobuf.varint(elements)


def stated_counts(metadata: Metadata, shards: Sequence[Row]) -> dict[str, int]:
    """The metadata counts all shards together, so the shortfall goes to the likeliest of them."""
    likeliest = min(shards, key=lambda row: (row.exact or not row.skips, row.records))
    others = sum(row.records + row.lost_records for row in shards if row is not likeliest)
    return {likeliest.path: metadata.elements * metadata.width - others}
