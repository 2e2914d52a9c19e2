"""Reads the little that the judge needs of a file's content, once for each scan of the file.

Few files are asked about, so a scan does not gather this. Any thread may call.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from .judge.kinds.positions import Keys
from .records.framing import FOOTER, HEADER
from .records.inflate import Inflated
from .records.loops import walk_records
from .records.window import ByteSource, read
from .sources.file import SourceFile
from .sources.tree import Tree
from .storage.map_blocks import BlockReader, patches_of
from .storage.rows import Glimpse, Row
from .storage.segment_map import SegmentMap

_MOST_RECORDS, _MOST_ARRAYS = 16, 64
_NPY_HEAD = 4096
_ROWS = re.compile(rb"\x93NUMPY.*?'shape':\s*\((\d{1,15})", re.S)


class Glimpser:
    def __init__(self, tree: Tree, read_block: BlockReader) -> None:
        self._tree, self._read_block = tree, read_block
        self.known: dict[str, Glimpse] = {}  # by path

    def keys(self, shard: Row) -> Keys | None:
        found = self._once(shard, self._read_keys)
        return Keys(*map(frozenset, found)) if found else None

    def lengths(self, array: Row) -> Sequence[int]:
        return self._once(array, self._read_lengths) or ()

    def _once(self, row: Row, look: Callable[[Row], object]) -> Any:
        """None if the file can't be read now."""
        if not (known := self.known.get(row.path)) or known.basis != row.stamp:
            try:
                known = Glimpse(row.path, row.stamp, json.dumps(look(row)))
            except OSError:
                return None
            self.known[row.path] = known
        return json.loads(known.seen)

    def _read_keys(self, row: Row) -> list[list[str]]:
        from .content.shapes import shape_of  # protobuf is slow to import

        found = []
        with SourceFile(self._tree.locate(row.path), patches_of(row, self._read_block)) as file:
            source: ByteSource = file
            if row.encoding != "none":
                source = Inflated(file, row.encoding, True, patches=file.patches)
            for at, size, _ in islice(
                SegmentMap(row, self._read_block).segment(0).records(), _MOST_RECORDS
            ):
                if walk_records(record := read(source, at, size), 1)[0]:
                    found.append({key for key, _ in shape_of(bytes(record[HEADER:-FOOTER]))})
        return [sorted(set.intersection(*found)), sorted(set.union(*found))] if found else []

    def _read_lengths(self, row: Row) -> list[int]:
        import zipfile
        import zlib

        def rows_of(array: IO[bytes]) -> list[int]:
            with array:
                return [int(found[1])] if (found := _ROWS.match(array.read(_NPY_HEAD))) else []

        place = self._tree.locate(row.path)
        if row.content == "npy":
            return rows_of(open(place, "rb"))
        spoilt = zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError
        with suppress(*spoilt), zipfile.ZipFile(place) as archive:
            members = archive.infolist()[:_MOST_ARRAYS]
            return sorted({rows for each in members for rows in rows_of(archive.open(each))})
        return []
