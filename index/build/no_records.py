"""The row of a file that has no valid record: what it is, and whether it should have had any."""

import re

from tfrecordfs.index.classify.diagnoses import DIAGNOSES, HEAD, diagnose, diagnosis_of
from tfrecordfs.index.classify.near_misses import near_miss
from tfrecordfs.index.judge.names import is_shard_name, says_tfrecord
from tfrecordfs.index.records.inflate import Encoding, Inflated
from tfrecordfs.index.records.window import ByteSource, read
from tfrecordfs.index.storage.rows import Checkpoint, Row

STARTS_AS_A_SHARD = ("damaged", "cut_short")  # the diagnoses of a file with a valid first header

_LFS_SIZE = re.compile(rb"^size ([0-9]{1,15})\s*$", re.M)


def without_records(file: Checkpoint | Row, content: str, encoding: Encoding = "none") -> Row:
    row = Row(file.path, file.size, file.mtime, "other", content, encoding)
    if content == "apple_double" or (
        diagnosis_of(content).dataset and not says_tfrecord(file.path)
    ):
        return row
    if is_shard_name(file.path):
        return row._replace(kind="unusable", lost=file.size)
    return row._replace(lost=file.size) if content in STARTS_AS_A_SHARD else row


def looked_into(row: Row, source: ByteSource) -> Row:
    """The row with a closer diagnosis, and with the size that an LFS pointer states."""
    head = bytes(read(source, 0, HEAD))
    content = row.content if row.content in DIAGNOSES else "unknown"
    if content == "unknown" and DIAGNOSES[key := diagnose(head)].dataset:
        content = key
    blank = without_records(row, content)
    found = row._replace(kind=blank.kind, content=content, lost=blank.lost)
    if content == "lfs_pointer" and (stated := _LFS_SIZE.search(head)):
        found = found._replace(absent=max(0, int(stated[1]) - row.size))
    elif content == "compressed":
        inflated = Inflated(source, row.encoding, careful=True)
        inner = near_miss(inflated) or diagnose(bytes(read(inflated, 0, HEAD)))
        found = found._replace(inner="" if inner == "unknown" else inner)
    elif content in ("unknown", *STARTS_AS_A_SHARD):
        found = found._replace(content=near_miss(source) or content)
    return found._replace(examined=True)
