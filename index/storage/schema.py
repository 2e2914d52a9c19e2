"""Which value is stored under which key, and the operations on a whole index.

The functions that take a `Database` run in the index's helper process. docs/index-format.md lists
the keys.
"""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import Malformed

from . import map_blocks, migration, rows
from .database import BLOCKS, FILES, Database, Transaction
from .rows import Amendment, Checkpoint, CheckResult, Glimpse, Row, SuspectMark, Terms, Value

Changes = dict[bytes, bytes | None]  # None deletes a key

# A file's keys are a digest of its path and then a suffix. The results of content checks have the
# digest of those checks as their suffix, and an amendment has it after its own.
_SCAN, _MARK, _AMENDMENT, _GLIMPSE, _TERMS = b"", b"?", b"=", b"~", b"+"
_SUFFIX = slice(17, None)
_KIND = b'"kind":'
_PARSE_AT_ONCE = 1000


class Stored(NamedTuple):
    """What an index holds, apart from its map blocks."""

    rows: Mapping[str, Row] = {}
    checkpoints: Mapping[str, Checkpoint] = {}
    checks: Mapping[str, CheckResult] = {}  # of the one set of checks that was asked for
    suspects: Mapping[str, SuspectMark] = {}
    has_garbage: bool = False  # whether there may be map blocks that nothing names
    amendments: Mapping[str, Amendment] = {}  # for the same checks
    glimpses: Mapping[str, Glimpse] = {}
    terms: Terms | None = None

    def as_served(self, path: str) -> Row:
        """A file's row, after its content checks and with its amendment."""
        row = self.rows[path]
        if (checked := self.checks.get(path)) and checked.basis == row.identity:
            row = checked.applied_to(row)
        amendment = self.amendments.get(path)
        return amendment.applied_to(row) if amendment and amendment.basis == row.stamp else row


class Unparsed(NamedTuple):
    """The values that the helper has read. Text is the quickest form to send back."""

    values: dict[type, list[bytes]]  # those under `Row` may be checkpoints
    blocks: int  # how many map blocks there are


def block_key(name: str) -> bytes:
    return BLOCKS + bytes.fromhex(name)


def changes_for(value: Value, checks: bytes) -> Changes:
    """How to store a value. A file has either a row or a checkpoint, so they share a key."""
    return {_file_key(value.path) + _suffixes(checks)[type(value)]: rows.encode(value)}


def _suffixes(checks: bytes) -> dict[type, bytes]:
    own = {Row: _SCAN, Checkpoint: _SCAN, SuspectMark: _MARK, Glimpse: _GLIMPSE, Terms: _TERMS}
    return {**own, CheckResult: checks, Amendment: _AMENDMENT + checks}


def marks_among(changes: Changes) -> list[bytes]:
    return [value for key, value in changes.items() if value and key[_SUFFIX] == _MARK]


def read(database: Database, checks: bytes, only: Collection[str] | None) -> Unparsed:
    """Read the values of all files, or `only` those of some paths."""

    def read_values(txn: Transaction) -> Unparsed:
        keys = [key for path in ("", *(only or ())) for key in txn.keys(_file_key(path))]
        wanted = txn.scan(FILES) if only is None else ((key, txn.get(key) or b"") for key in keys)
        found = defaultdict(list)
        for key, payload in migration.current(txn, wanted):
            found[key[_SUFFIX]].append(payload)
        kinds = _suffixes(checks).items()
        values = {kind: found[suffix] if suffix or kind is Row else [] for kind, suffix in kinds}
        return Unparsed(values, txn.count(BLOCKS))

    return database.transact(read_values)


def interpret(found: Unparsed, unsaved_marks: list[bytes]) -> Stored:
    """The second half of loading, which runs in the caller's process. It may raise Malformed."""
    values = found.values
    # A checkpoint has no kind. Within a JSON string, this text would have its quotes escaped.
    scanned = rows.decode(Row, parse(each for each in values[Row] if _KIND in each))
    checkpoints = rows.decode(Checkpoint, parse(each for each in values[Row] if _KIND not in each))
    results = rows.decode(CheckResult, parse(values[CheckResult]))
    amendments = rows.decode(Amendment, parse(values[Amendment]))
    suspects = {
        mark.path: mark
        for marks in (values[SuspectMark], unsaved_marks)
        for mark in rows.decode(SuspectMark, parse(marks)).values()
        if (scan := scanned.get(mark.path)) and scan.verified < mark.time
    }
    digits = sum(len(e.map_blocks + e.file_crcs + e.parity + e.patches) for e in scanned.values())
    digits += sum(len(each.map_blocks + each.parity) for each in checkpoints.values())
    digits += sum(len(each.map_blocks) for each in results.values())
    digits += sum(len(each.map_blocks) + len(each.stand_ins) for each in amendments.values())
    has_garbage = found.blocks * rows.NAME_DIGITS > digits
    glimpses = rows.decode(Glimpse, parse(values[Glimpse]))
    terms = rows.decode(Terms, parse(values[Terms])).get("")
    return Stored(scanned, checkpoints, results, suspects, has_garbage, amendments, glimpses, terms)


def forget(database: Database, paths: Collection[str]) -> None:
    def delete(txn: Transaction) -> None:
        txn.write((key, None) for path in paths for key in txn.keys(_file_key(path)))

    database.transact(delete, write=True)


def sweep(database: Database) -> None:
    """Delete the map blocks that nothing names, unless another process may be serving them."""

    def delete(txn: Transaction) -> None:
        parsed = parse(value for _, value in txn.scan(FILES))
        named = {key for fields in parsed for key in _block_keys(fields)}
        txn.write((key, None) for key in txn.keys(BLOCKS) if key not in named)

    with suppress(BlockingIOError), database.sole_user():
        database.transact(delete, write=True)


def copy(
    database: Database, target: str, values: dict[bytes, bytes], private: Collection[str]
) -> set[str]:
    """Write a new file with just these values, and the map blocks that they name.

    If some of those are not here, nothing is written, and the paths that need them are returned.
    The records of the `private` paths get short tags.
    """
    here = set(database.block_keys())
    needed, lacking, short = set(), set(), set[bytes]()
    for fields in parse(values.values()):
        needed.update(keys := _block_keys(fields))
        if not here.issuperset(keys):
            lacking.add(fields["path"])
        if fields["path"] in private:
            short.update(map(block_key, rows.block_names(fields.get("map_blocks", ""))))
    if not lacking:
        database.copy_to(target, values, needed, dict.fromkeys(short, map_blocks.with_short_tags))
    return lacking


def carry_over(database: Database, target: str) -> None:
    """Give another file the map blocks that it lacks, but no parity: that may be private by now."""

    def wanted(txn: Transaction) -> set[bytes]:
        values = parse(value for _, value in migration.current(txn, txn.scan(FILES)))
        parity = "".join(fields.get("parity", "") for fields in values)
        return set(txn.keys(BLOCKS)).difference(map(block_key, rows.block_names(parity)))

    database.copy_to(target, {}, database.transact(wanted))


def _file_key(path: str) -> bytes:
    return FILES + blake2b(os.fsencode(path), digest_size=16).digest()


def _block_keys(fields: dict[str, Any]) -> list[bytes]:
    return list(map(block_key, rows.blocks_named_by(fields)))


def parse(values: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Many are parsed as one array, which is several times faster than singly."""
    rest = iter(values)
    while some := list(islice(rest, _PARSE_AT_ONCE)):
        try:
            group = json.loads(b"[%b]" % b",".join(some))
        except (ValueError, RecursionError):
            group = []
        if set(map(type, group)) != {dict}:
            raise Malformed("a value is not a row")
        yield from group
