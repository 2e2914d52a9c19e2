"""All that this release knows about index formats 1 and 2.

They have the same map blocks as the present format, so only the values of files are converted, and
no file of the source is read. A working index is rewritten once, in one transaction. A published
one is never written to, so its values are converted each time that they are loaded.

Whoever renames a stored field, or changes what it means, adds that step to `_from_format_2`.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import groupby
from typing import Any

from tfrecordfs.index.base.errors import Error, Malformed

from . import map_blocks
from .database import BLOCKS, FILES, FORMAT, Database, Transaction
from .location import WORKING, locked, marker_path
from .rows import Row, block_names

Fields = dict[str, Any]

# A file's keys share their first bytes. The rest says which of its values a key has, and any suffix
# but these is that of a result of content checks.
_PREFIX_SIZE = 17
_SCAN, _MARK, _FORMAT_1_MARK = b"", b"?", b"!"
# Format 1 has one array for rows, checkpoints and results alike. These are its fields in order,
# under the names that format 2 gave them, with the values that format 2 leaves out.
_ARRAY = {
    "path": "",
    "size": 0,
    "mtime": 0,
    "kind": "",
    "content": "",
    "encoding": "none",
    "map_blocks": "",
    "records": 0,
    "kept": 0,
    "skips": 0,
    "lost": 0,
    "file_crcs": "",
    "members": 0,
    "expected": "none",
    "keys_seen": "",
    "scanned": 0,
    "basis": "",
    "retry": False,
    "verified": 0,
}
# The names that format 2 took for those of a saved dataset's shards, and the ones that surely are.
_TAKEN_FOR_SAVED = re.compile(r"(\d{8}\.snapshot|chunk_\d+_\d+_\d+)\Z")
_SURELY_SAVED = re.compile(r"\d{8}\.shard/\d{8}\.snapshot\Z")
_PROBABLY_SAVED = re.compile(r"chunks/chunk(_(0|[1-9]\d*)){3}\Z")


def upgrade_marker(folder: str) -> None:
    """Take a working index over from an older release, which refuses it from then on."""
    for old in filter(os.path.exists, (marker_path(folder, WORKING, n) for n in range(1, FORMAT))):
        with locked(folder), suppress(FileNotFoundError), open(old, "rb") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # it would take our values for damage
                cause = "an older release of tfrecordfs is using this index"
                advice = "Unmount that first, or choose another --index."
                raise Error(folder, cause, advice) from None
            os.replace(old, marker_path(folder, WORKING))


def upgrade_file(database: Database) -> None:
    """Rewrite the values of a working index, unless they have the present format.

    The file's own format counts, and not the marker's. A kill may have come between the two
    upgrades, or the file may have been set aside before the marker's and put back since.
    """

    def rewrite(txn: Transaction) -> None:
        old = dict(txn.scan(FILES))
        new = dict(current(txn, old.items()))
        txn.write((dict.fromkeys(old) | new).items())  # a key with no new value is deleted

    if database.transact(lambda txn: txn.format) < FORMAT:
        database.transact(rewrite, write=True)


def current(
    txn: Transaction, values: Iterable[tuple[bytes, bytes]]
) -> Iterable[tuple[bytes, bytes]]:
    """Keys and values, as the present format has them. Those of one file must come together."""
    return _converted(txn, values) if txn.format < FORMAT else values


def _converted(
    txn: Transaction, values: Iterable[tuple[bytes, bytes]]
) -> Iterator[tuple[bytes, bytes]]:
    for prefix, group in groupby(values, lambda pair: pair[0][:_PREFIX_SIZE]):
        payloads = {key[_PREFIX_SIZE:]: payload for key, payload in group}
        try:
            converted = _from_format_2(_from_format_1(txn, payloads))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Malformed("a value is not a row") from None
        for suffix, fields in converted.items():
            yield prefix + suffix, json.dumps(fields, separators=(",", ":")).encode()


def _from_format_1(txn: Transaction, payloads: dict[bytes, bytes]) -> dict[bytes, Fields]:
    """One file's values, by suffix. A working index of format 2 may hold some of each format."""
    is_suspect = payloads.pop(_FORMAT_1_MARK, None)
    values = {suffix: _from_array(json.loads(payload)) for suffix, payload in payloads.items()}
    row = values.get(_SCAN, {})
    if is_suspect and row:
        values[_MARK] = {"path": row["path"], "time": row.get("verified", 0) + 1}
    if row.get("kind") == "shard" and row.get("skips") and not row.get("examined"):
        row |= _estimate_of_loss(txn, row)
    return values


def _from_array(value: Any) -> Fields:
    if isinstance(value, dict):
        return value
    pairs = zip(_ARRAY.items(), value, strict=True)
    fields = {name: each for (name, default), each in pairs if each != default}
    fields.update(size=value[1], mtime=value[2])  # these have no default
    if fields["kind"] == "partial":
        del fields["kind"]  # which makes it a checkpoint
    elif fields.get("content") == "offset_index":
        fields.update(listed_records=fields.pop("records", 0), listed_bytes=fields.pop("kept", 0))
    return fields


def _estimate_of_loss(txn: Transaction, row: Fields) -> Fields:
    """Format 1 did not count lost records, and the shards of a published index are not examined."""
    blocks = (txn.get(BLOCKS + bytes.fromhex(name)) for name in block_names(row["map_blocks"]))
    skips = (skip for data in filter(None, blocks) for skip in map_blocks.skips(data))
    if all(skip.is_only_wrapping for skip in skips):
        return {"exact": True}
    lost = row.get("lost", 0)
    in_proportion = round(lost * row.get("records", 0) / max(1, row["size"] - lost))
    return {"lost_records": max(1, in_proportion) if lost else 0}


def _from_format_2(values: dict[bytes, Fields]) -> dict[bytes, Fields]:
    """A result of content checks now names the row that was checked by its `identity`."""
    row = values.get(_SCAN, {})
    for suffix in values.keys() - {_SCAN, _MARK}:
        if values[suffix]["basis"] == _digest_of(row):
            blocks = {name: row.get(name, "") for name in ("map_blocks", "file_crcs")}
            values[suffix]["basis"] = Row("", 0, 0, "shard", **blocks).identity
        else:
            del values[suffix]  # it is about an earlier version of the file
    if row.get("kind") == "shard" and _TAKEN_FOR_SAVED.search(row["path"]):
        # A name alone made it a saved dataset's, and may have cost it good records.
        if _SURELY_SAVED.search(row["path"]):
            row["saved"] = True
        else:
            # The guess serves a published index. A working one looks again.
            row["saved"] = bool(_PROBABLY_SAVED.search(row["path"]))
            if row.get("skips") and row.get("examined"):
                row["retry"] = True
            else:
                row["examined"] = False
    return values


def _digest_of(row: Fields) -> str:
    """The `basis` of both older formats: a digest of the row as format 1 spelled it."""
    fields = _ARRAY | row | {"keys_seen": "", "scanned": 0, "basis": "", "verified": 0}
    data = json.dumps([fields[name] for name in _ARRAY], separators=(",", ":")).encode()
    return blake2b(len(data).to_bytes(4, "little") + data, digest_size=12).hexdigest()
