"""The folders of `Dataset.save` and `snapshot`, where a record's position carries meaning.

    snapshot.metadata
    RUN/00000000.shard/00000000.snapshot, or from a distributed snapshot, chunks/chunk_0_0_100

An *element* of the dataset is stored as one record for each of its tensors, and nothing marks where
an element starts. So its tensors are in step, as twins are, and an element is kept or lost whole.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tfrecordfs.index.base.paths import join
from tfrecordfs.index.judge import names
from tfrecordfs.index.records import protobuf
from tfrecordfs.index.records.places import IN_DOUBT, Gap, locate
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


def records_to_keep(tags: bytes, gaps: Sequence[Gap], shape: Shape) -> list[bool]:
    """For each valid record, whether it belongs to a whole element whose place is known.

    `tags` has a byte for each valid record.
    """
    valid, width, written = len(tags), shape.width or 1, shape.records
    surplus = valid - (written or valid)

    def starts_anew(at: int) -> bool:
        return 0 < at < valid and tags.startswith(tags[at : at + min(at, _COMPARED)])

    if starts_anew(surplus) and all(gap.before <= surplus for gap in gaps):
        return [False] * surplus + [True] * (valid - surplus)  # a second download has brought all
    restarts = [at for at in (surplus, *(gap.before for gap in gaps)) if starts_anew(at)]
    counted = valid + sum(gap.lost or 0 for gap in gaps)
    if written is None and shape.width and all(gap.lost for gap in gaps) and not counted % width:
        written = counted
    # Only a total vouches for the gaps, and it can't both do that and size one of them.
    if gaps and (restarts or written is None or (gaps[1:] and not all(e.lost for e in gaps))):
        gaps, written = [Gap(min([gaps[0].before, *restarts]), None)], None
    places = locate(valid, gaps, written)
    present = Counter(place // width for place in places if place != IN_DOUBT)
    return [place != IN_DOUBT and present[place // width] == width for place in places]


def with_count(content: bytes, elements: int) -> bytes:
    """The metadata with another number of elements. Of two values for a field, the last counts."""
    return content + protobuf.varint(_ELEMENTS << 3) + protobuf.varint(elements)
