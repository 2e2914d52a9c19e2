"""All that this release knows about index format 1.

Format 1 has the same keys and map blocks as format 2, but a row is a JSON array of fixed length.
Rows are converted as they are read, so a published index is never rewritten, and upgrading a
working one takes no more than renaming its marker.
"""

import fcntl
import json
import os
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from tfrecordfs.index.base.errors import Error

from .location import WORKING, locked, marker_path
from .rows import NAME_DIGITS, Row

# The fields of a format 1 row, in order, under their names in format 2.
_FIELDS = [
    "path",
    "size",
    "mtime",
    "kind",
    "content",
    "encoding",
    "map_blocks",
    "records",
    "kept",
    "skips",
    "lost",
    "file_crcs",
    "members",
    "expected",
    "keys_seen",
    "scanned",
    "basis",
    "retry",
    "verified",
]


def upgrade_row(values: list[Any]) -> dict[str, Any]:
    """Format 1 used one array for rows, checkpoints and results of content checks."""
    fields = dict(zip(_FIELDS, values, strict=True))
    if fields["kind"] == "partial":
        del fields["kind"]  # which makes it a checkpoint
    elif fields["content"] == "offset_index":
        fields.update(listed_records=fields.pop("records"), listed_bytes=fields.pop("kept"))
    return fields


def basis_of(row: Row) -> str:
    """The digest that ties a result of content checks to the row that was checked.

    It covers the row as format 1 spelled it. So results from that format still hold, and a new
    field does not make every shard be checked again.
    """
    fields = {**row._asdict(), "keys_seen": "", "scanned": 0, "basis": "", "verified": 0}
    data = json.dumps([fields[name] for name in _FIELDS], separators=(",", ":")).encode()
    return blake2b(len(data).to_bytes(4, "little") + data, digest_size=NAME_DIGITS // 2).hexdigest()


def upgrade_folder(folder: str) -> None:
    """Make a working index of format 1 into one of format 2. A kill at any point loses nothing."""
    old, new = marker_path(folder, WORKING, 1), marker_path(folder, WORKING)
    if not os.path.exists(old):
        return
    with locked(folder), suppress(FileNotFoundError), open(old, "rb") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # it would take our rows for damage
            cause = "an older release of tfrecordfs is using this index"
            raise Error(folder, cause, "Unmount that first, or choose another --index.") from None
        os.replace(old, new)
