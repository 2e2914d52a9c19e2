"""Which value is stored under which key, and the operations on a whole index.

The functions that take a `Database` run in the index's helper process. docs/index-format.md lists
the keys.
"""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

from isal import isal_zlib

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.base.table import Table

from . import migration, rows
from .database import BLOCKS, FILES, Database, Transaction
from .rows import Checkpoint, CheckResult, Row, SuspectMark, Value

Changes = dict[bytes, bytes | None]  # None deletes a key

# A file's keys are a digest of its path and then a suffix. The results of content checks have the
# digest of those checks as their suffix.
_SCAN, _MARK = b"", b"?"
_SUFFIX = slice(17, None)
_PARSE_AT_ONCE = 1000


class Stored(NamedTuple):
    """What an index holds, apart from its map blocks."""

    rows: Table[Row] = Table(Row)
    checkpoints: Table[Checkpoint] = Table(Checkpoint)
    checks: Table[CheckResult] = Table(CheckResult)  # of the one set of checks that was asked for
    suspects: frozenset[str] = frozenset()
    has_garbage: bool = False  # whether there may be map blocks that nothing names


class Unparsed(NamedTuple):
    """What the helper has read, as `join` gives it. Text is the quickest form to send back."""

    scans: list[bytes]  # these are compressed too, or they would outweigh the finished table
    checks: list[bytes]
    marks: list[bytes]
    blocks: int  # how many map blocks there are


def block_key(name: str) -> bytes:
    return BLOCKS + bytes.fromhex(name)


def changes_for(value: Value, checks: bytes) -> Changes:
    """How to store a value. A file has either a row or a checkpoint, so they share a key."""
    key, payload = _file_key(value.path), rows.encode(value)
    if isinstance(value, Row | Checkpoint):
        return {key + _SCAN: payload}
    return {key + (_MARK if isinstance(value, SuspectMark) else checks): payload}


def marks_among(changes: Changes) -> list[bytes]:
    return [value for key, value in changes.items() if value and key[_SUFFIX] == _MARK]


def read(database: Database, checks: bytes, only: Collection[str] | None) -> Unparsed:
    """Read the values of all files, or `only` those of some paths."""

    def read_values(txn: Transaction) -> Unparsed:
        keys = [key for path in only or () for key in txn.keys(_file_key(path))]
        wanted = txn.scan(FILES) if only is None else ((key, txn.get(key) or b"") for key in keys)
        found = defaultdict(list)
        for key, payload in migration.current(txn, wanted):
            found[key[_SUFFIX]].append(payload)
        scans, marks = join(found[_SCAN]), join(found[_MARK])
        scans = [isal_zlib.compress(array, 1) for array in scans]
        results = join(found[checks]) if checks else []
        return Unparsed(scans, results, marks, txn.count(BLOCKS))

    return database.transact(read_values)


def interpret(found: Unparsed, unsaved_marks: list[bytes]) -> Stored:
    """The second half of loading, which runs in the caller's process. It may raise Malformed."""
    unfinished: list[dict[str, Any]] = []

    def finished(group: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Sets the checkpoints aside. They have no kind."""
        unfinished.extend(some := [fields for fields in group if "kind" not in fields])
        return [fields for fields in group if "kind" in fields] if some else group

    scanned = rows.decode(Row, map(finished, parse(map(isal_zlib.decompress, found.scans))))
    checkpoints = rows.decode(Checkpoint, [unfinished])
    results = rows.decode(CheckResult, parse(found.checks))
    suspects = set()
    for marks in (found.marks, join(unsaved_marks)):
        for path, time in rows.decode(SuspectMark, parse(marks)).every():
            if (scan := scanned.get(path)) and scan.verified < time:
                suspects.add(path)
    names = [table.column("map_blocks") for table in (scanned, checkpoints, results)]
    digits = sum(sum(map(len, column)) for column in (*names, scanned.column("file_crcs")))
    return Stored(
        scanned, checkpoints, results, frozenset(suspects), found.blocks * rows.NAME_DIGITS > digits
    )


def forget(database: Database, paths: Collection[str]) -> None:
    def delete(txn: Transaction) -> None:
        txn.write((key, None) for path in paths for key in txn.keys(_file_key(path)))

    database.transact(delete, write=True)


def sweep(database: Database) -> None:
    """Delete the map blocks that nothing names, unless another process may be serving them."""

    def delete(txn: Transaction) -> None:
        parsed = chain.from_iterable(parse(join(value for _, value in txn.scan(FILES))))
        named = {key for fields in parsed for key in _block_keys(fields)}
        txn.write((key, None) for key in txn.keys(BLOCKS) if key not in named)

    with suppress(BlockingIOError), database.sole_user():
        database.transact(delete, write=True)


def copy(database: Database, target: str, values: dict[bytes, bytes]) -> set[str]:
    """Write a new file with just these values, and the map blocks that they name.

    If some of those are not here, nothing is written, and the paths that need them are returned.
    """
    here = set(database.block_keys())
    needed, lacking = set(), set()
    for fields in chain.from_iterable(parse(join(values.values()))):
        needed.update(keys := _block_keys(fields))
        if not here.issuperset(keys):
            lacking.add(fields["path"])
    if not lacking:
        database.copy_to(target, values, needed)
    return lacking


def _file_key(path: str) -> bytes:
    return FILES + blake2b(os.fsencode(path), digest_size=16).digest()


def _block_keys(fields: dict[str, Any]) -> list[bytes]:
    return list(map(block_key, rows.blocks_named_by(fields)))


def join(values: Iterable[bytes]) -> list[bytes]:
    """Values as JSON arrays. Each starts with its path, so this sort spares `Table` a slow one."""
    ordered = sorted(values)
    starts = range(0, len(ordered), _PARSE_AT_ONCE)
    return [b"[%b]" % b",".join(ordered[at : at + _PARSE_AT_ONCE]) for at in starts]


def parse(arrays: Iterable[bytes]) -> Iterator[list[dict[str, Any]]]:
    """The arrays that `join` has made, as groups of objects."""
    for array in arrays:
        try:
            group = json.loads(array)
        except (ValueError, RecursionError):
            raise Malformed("a value is not a row") from None
        if set(map(type, group)) != {dict}:
            raise Malformed("a value is not a row")
        yield group
