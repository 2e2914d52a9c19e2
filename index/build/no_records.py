"""The row of a file that has no valid record. The judge says whether it should have had any."""

import re
from contextlib import suppress

from tfrecordfs.index.classify.diagnoses import DIAGNOSES, HEAD, diagnose
from tfrecordfs.index.classify.near_misses import near_miss
from tfrecordfs.index.records.framing import claimed_length
from tfrecordfs.index.records.inflate import Encoding, Inflated, encoding_of
from tfrecordfs.index.records.window import ByteSource, read
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Checkpoint, Row

STARTS_AS_A_SHARD = ("damaged", "cut_short")  # the diagnoses of a file with a valid first header

_LFS_SIZE = re.compile(rb"^size ([0-9]{1,15})\s*$", re.M)


def without_records(file: Checkpoint | Row, content: str, encoding: Encoding = "none") -> Row:
    lost = file.size if content in STARTS_AS_A_SHARD else 0
    row = Row(path=file.path, size=file.size, mtime=file.mtime, kind="other", lost=lost)
    return row._replace(content=content, encoding=encoding)


def at_a_glance(tree: Tree, path: str) -> Row:
    """What the first bytes say of a file that has not been scanned. It is not searched."""
    start, head = Checkpoint(path=path, size=0, mtime=0), b""
    with suppress(OSError), SourceFile(tree.locate(path)) as file:
        start, head = start._replace(size=file.size), bytes(read(file, 0, HEAD))
        if claimed_length(head) is None and (encoding := encoding_of(head)) != "none":
            head = bytes(read(Inflated(file, encoding, careful=True), 0, HEAD))
    return without_records(start, diagnose(head) if claimed_length(head) is None else "damaged")


def looked_into(row: Row, source: ByteSource) -> Row:
    """The row with a closer diagnosis, and with the size that an LFS pointer states."""
    head = bytes(read(source, 0, HEAD))
    content = row.content if row.content in DIAGNOSES else "unknown"
    if content == "unknown" and DIAGNOSES[key := diagnose(head)].dataset:
        content = key
    found = row._replace(content=content)
    if content == "lfs_pointer" and (stated := _LFS_SIZE.search(head)):
        found = found._replace(absent=max(0, int(stated[1]) - row.size))
    elif content == "compressed":
        inflated = Inflated(source, row.encoding, careful=True)
        inner = near_miss(inflated) or diagnose(bytes(read(inflated, 0, HEAD)))
        found = found._replace(inner="" if inner == "unknown" else inner)
    elif content in ("unknown", *STARTS_AS_A_SHARD):
        found = found._replace(content=near_miss(source) or content)
    return found._replace(examined=True)
