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

from tfrecordfs.index.base.table import Table

from . import migration, rows
from .database import BLOCKS, FILES, Database, Transaction
from .rows import Checkpoint, CheckResult, Malformed, Row, SuspectMark, Value

Changes = dict[bytes, bytes | None]  # None deletes a key

# A file's keys are a digest of its path and then a suffix. The results of content checks have the
# digest of those checks as their suffix.
_SCAN, _MARK, _FORMAT_1_MARK = b"", b"?", b"!"
_SUFFIX = slice(17, None)
_PARSE_AT_ONCE = 1000


class Stored(NamedTuple):
    """What an index holds, apart from its map blocks."""

    rows: Table[Row] = Table(Row)
    checkpoints: Table[Checkpoint] = Table(Checkpoint)
    checks: Table[CheckResult] = Table(CheckResult)  # of the one set of checks that was asked for
    suspects: frozenset[str] = frozenset()
    has_garbage: bool = False  # whether there may be map blocks that nothing names


def block_key(name: str) -> bytes:
    return BLOCKS + bytes.fromhex(name)


def changes_for(value: Value, checks: bytes) -> Changes:
    """How to store a value. A file has either a row or a checkpoint, so they share a key."""
    key, payload = _file_key(value.path), rows.encode(value)
    if isinstance(value, Row | Checkpoint):
        return {key + _SCAN: payload, key + _FORMAT_1_MARK: None}
    return {key + (_MARK if isinstance(value, SuspectMark) else checks): payload}


def marks_among(changes: Changes) -> list[bytes]:
    return [value for key, value in changes.items() if value and key[_SUFFIX] == _MARK]


def load(
    database: Database, checks: bytes, only: Collection[str] | None, unsaved_marks: list[bytes]
) -> Stored:
    """Check the file, and read all its values, or `only` those of some paths."""

    def read(txn: Transaction) -> tuple[dict[bytes, list[bytes]], int]:
        keys = [key for path in only or () for key in txn.keys(_file_key(path))]
        by_suffix = defaultdict(list)
        for key, payload in txn.scan(FILES) if only is None else ((k, txn.get(k)) for k in keys):
            if payload:
                by_suffix[key[_SUFFIX]].append(payload)
        return by_suffix, txn.count(BLOCKS)

    found, blocks = database.transact(read)
    if only is None:
        database.check_blocks()
    unfinished: list[dict[str, Any]] = []

    def finished(group: list[dict[str, Any]]) -> list[dict[str, Any]]:
        unfinished.extend(fields for fields in group if "kind" not in fields)
        return [fields for fields in group if "kind" in fields]

    scanned = rows.decode(Row, map(finished, parse(found[_SCAN])))
    checkpoints = rows.decode(Checkpoint, [unfinished])
    results = rows.decode(CheckResult, parse(found[checks] if checks else []))
    suspects = set(map(os.fsdecode, found[_FORMAT_1_MARK]))
    for marks in (found[_MARK], unsaved_marks):
        for path, time in rows.decode(SuspectMark, parse(marks)).every():
            if (scan := scanned.get(path)) and scan.verified < time:
                suspects.add(path)
    names = [table.column("map_blocks") for table in (scanned, checkpoints, results)]
    digits = sum(sum(map(len, column)) for column in (*names, scanned.column("file_crcs")))
    return Stored(
        scanned, checkpoints, results, frozenset(suspects), blocks * rows.NAME_DIGITS > digits
    )


def write(database: Database, changes: Changes) -> None:
    database.transact(lambda txn: txn.write(sorted(changes.items())), write=True)


def forget(database: Database, paths: Collection[str]) -> None:
    def delete(txn: Transaction) -> None:
        txn.write((key, None) for path in paths for key in txn.keys(_file_key(path)))

    database.transact(delete, write=True)


def sweep(database: Database) -> None:
    """Delete the map blocks that nothing names, unless another process may be serving them."""

    def delete(txn: Transaction) -> None:
        values = [value for key, value in txn.scan(FILES) if key[_SUFFIX] != _FORMAT_1_MARK]
        named = {key for group in parse(values) for each in group for key in _block_keys(each)}
        txn.write((key, None) for key in txn.keys(BLOCKS) if key not in named)

    with suppress(BlockingIOError), database.sole_user():
        database.transact(delete, write=True)


def copy(database: Database, target: str, values: dict[bytes, bytes]) -> set[str]:
    """Write a new file with just these values, and the map blocks that they name.

    If some of those are not here, nothing is written, and the paths that need them are returned.
    """
    here = database.transact(lambda txn: set(txn.keys(BLOCKS)))
    needed, lacking = set(), set()
    for fields in chain.from_iterable(parse(values.values())):
        needed.update(keys := _block_keys(fields))
        if not here.issuperset(keys):
            lacking.add(fields["path"])
    if not lacking:
        database.write_new(target, values, needed)
    return lacking


def _file_key(path: str) -> bytes:
    return FILES + blake2b(os.fsencode(path), digest_size=16).digest()


def _block_keys(fields: dict[str, Any]) -> list[bytes]:
    return list(map(block_key, rows.blocks_named_by(fields)))


def parse(values: Iterable[bytes]) -> Iterator[list[dict[str, Any]]]:
    """Values of either format, as groups of format 2 objects.

    Every value starts with its path, so sorting them here spares the table a slower sort.
    """
    ordered = sorted(values)
    for at in range(0, len(ordered), _PARSE_AT_ONCE):
        try:
            group = json.loads(b"[%b]" % b",".join(ordered[at : at + _PARSE_AT_ONCE]))
            group = [each if type(each) is dict else migration.upgrade_row(each) for each in group]
        except (ValueError, TypeError, RecursionError):
            raise Malformed("a value is not a row") from None
        yield group
