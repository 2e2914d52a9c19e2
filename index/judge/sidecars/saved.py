"""The folders of `Dataset.save` and `snapshot`, where a record's position carries meaning.

    snapshot.metadata
    RUN/00000000.shard/00000000.snapshot, or from a distributed snapshot, chunks/chunk_0_0_100

An *element* of the dataset is stored as one record for each of its tensors, and nothing marks where
an element starts. So dropping a single record would pair every later tensor with the wrong others.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tfrecordfs.index.base.paths import join
from tfrecordfs.index.judge import names
from tfrecordfs.index.records import protobuf
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.file import SourceFile

LARGEST = 1 << 20

_COMPARED = 16  # records, to tell that a file starts anew
_SIGNS_OF_CHUNKS = (names.SAVED_METADATA, "dataset_spec.pb", "streams")
_RUN, _TYPES, _ELEMENTS = 2, 5, 6  # field numbers in TensorFlow's SnapshotMetadataRecord


class Metadata(NamedTuple):
    run: str = ""  # the folder that holds the finished shards
    width: int = 0  # records in each element; 0 if that is not known
    elements: int = 0


class Shape(NamedTuple):
    """What one shard should be like."""

    width: int
    records: int | None  # known only if the dataset has no other shard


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


def shape_of(path: str, location: str) -> Shape | None:
    """None unless a shard lies in a saved dataset's folders. `location` opens its real file."""
    folder = os.path.dirname(location)
    if not names.may_be_saved(path):
        return None
    if not (names.is_in_saved_folder(path) or names.is_in_saved_folder(location)):
        # A distributed snapshot has its chunks one folder down, or three while it is written.
        tops = (os.path.join(folder, up) for up in ("..", "../../.."))
        is_chunk = any(os.path.exists(join(top, e)) for top in tops for e in _SIGNS_OF_CHUNKS)
        return Shape(0, None) if is_chunk and "chunks" in os.path.basename(folder) else None
    run = os.path.join(folder, "..")
    with suppress(FileNotFoundError), SourceFile(f"{run}/../{names.SAVED_METADATA}") as file:
        _, width, elements = parse(bytes(read(file, 0, min(file.size, LARGEST))))
        is_alone = len(os.listdir(run)) == len(os.listdir(folder)) == 1
        return Shape(width, width * elements if is_alone and elements else None)
    return Shape(0, None)


def records_to_keep(tags: bytes, gaps: Sequence[tuple[int, bool]], shape: Shape) -> bytearray:
    """For each valid record, 1 if it belongs to a whole element in its right place, and else 0.

    `tags` has a byte for each valid record. A gap is the number of those before it, and whether it
    looks like exactly one record. Lost bytes can leave a gap that only looks so. Therefore records
    after a gap are kept only if all the gaps together add up to the count that there should be.
    """
    valid, width = len(tags), shape.width or 1
    surplus = valid - (shape.records or valid)
    compared = min(surplus, _COMPARED)
    if surplus > 0 and tags[:compared] == tags[surplus:][:compared]:
        if all(before <= surplus for before, _ in gaps):  # a second download has brought it all
            return bytearray(surplus).ljust(valid, b"\1")
        gaps = [(min(surplus, gaps[0][0]), False)]
    written = valid + len(gaps)
    adds_up = written == shape.records if shape.records else shape.width and not written % width
    places = bytearray()  # for each record as it was written: whether it is valid
    if adds_up and all(is_one_record for _, is_one_record in gaps):
        for lost, (before, _) in enumerate(gaps):
            places += b"\1" * (before + lost - len(places)) + b"\0"
        places = places.ljust(written, b"\1")
    else:
        places += b"\1" * (gaps[0][0] if gaps else valid)
    keep = bytearray()
    for at in range(0, len(places), width):
        present = sum(places[at : at + width])
        keep += bytes([present == width]) * present
    return keep.ljust(valid, b"\0")


def with_count(content: bytes, elements: int) -> bytes:
    """The metadata with another number of elements. Of two values for a field, the last counts."""
    return content + protobuf.varint(_ELEMENTS << 3) + protobuf.varint(elements)
