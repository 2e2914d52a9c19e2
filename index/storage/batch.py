"""Many entries at once, stored as columns.

A working index keeps rows, which change one at a time. Batches load several times faster, so a
published index keeps them too, and otherwise the index's helper makes them of the rows.
"""

import json
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tfrecordfs.index.base.table import Table, compact

from .rows import TYPES, Entry, decode, parse_array

SIZE = 1000
_FEW_VALUES = {"kind", "content", "encoding", "expected"}  # shared, not held once for each file


def pack(entries: Sequence[Entry]) -> Iterator[bytes]:
    """docs/index-format.md has the layout."""
    for first in range(0, len(entries), SIZE):
        paths, *columns = zip(*entries[first : first + SIZE], strict=True)
        head: list[object] = [paths]
        numbers = array("q")
        for column in columns:
            if column.count(column[0]) == len(column):
                head.append(column[0])
            elif isinstance(packed := compact(column), array):
                head.append(None)
                numbers += packed
            else:
                head.append(column)
        yield json.dumps(head, separators=(",", ":")).encode() + b"\n" + numbers.tobytes()


def repack(rows: list[bytes]) -> list[bytes]:
    """The slow half of loading rows, which the helper does while the source is being walked."""
    firsts = range(0, len(rows), SIZE)
    return [batch for first in firsts for batch in pack(decode(rows[first : first + SIZE]))]


def unpack(batches: Iterable[bytes]) -> Table[Entry]:
    """Raises ValueError for what `pack` can't have written."""
    columns: list[Any] = [array("q") if wanted is int else [] for wanted in TYPES]
    for batch in batches:
        for number, part in enumerate(_columns_of(batch)):
            if isinstance(columns[number], array) and not isinstance(part, array):
                columns[number] = list(columns[number])
            columns[number].extend(part)
    return Table(Entry, columns[0], columns)


def _columns_of(batch: bytes) -> Iterator[Sequence[Any]]:
    text, _, rest = batch.partition(b"\n")
    head, numbers = parse_array(text), array("q", rest)
    size = len(head[0]) if head and type(head[0]) is list else 0
    for field, wanted, stored in zip(Entry._fields, TYPES, head, strict=True):
        part: Sequence[Any] = ()
        if type(stored) is wanted:
            part = compact([stored]) * size
        elif stored is None and wanted is int:
            part, numbers = numbers[:size], numbers[size:]
        elif type(stored) is list and {*map(type, stored)} == {wanted}:
            part = list(map(sys.intern, stored)) if field in _FEW_VALUES else stored
        if not size or len(part) != size:
            raise ValueError("wrong fields")
        yield part
