"""For each set: which shards may lend donors, which records have, and how many more may.

Any thread may call. Only the limit is kept under a lock. The rest merely spreads the donors out.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from weakref import ref

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import count
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.window import ByteSource
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.vfs.read.readers import Unservable

from .joining import MayLend

# Whatever the share of its set, a shard may have stand-ins within any one of these three, as long
# as they are no more than half of its records.
FREE_RECORDS = 16
FREE_SHARE = 0.01
FREE_BYTES = 64 << 10
MOST_STAND_INS = 4_000_000  # in all sets together, because each takes 12 bytes of memory


class CantLend(Exception):
    """A shard is no longer as it was indexed, or is more private than the borrower."""


class _Set:
    def __init__(self) -> None:
        self.catalog: Callable[[], Catalog | None] = lambda: None  # which the next two come from
        self.members: list[str] = []
        self.records = 0
        self.next_lender = 0  # among the members
        self.stand_ins: dict[str, tuple[int, int]] = {}  # by shard: how many, and their bytes
        self.used: dict[tuple[str, int], bytearray] = {}  # by shard and segment, a flag a record


class Lenders:
    def __init__(
        self, dataset: Dataset, catalog: Callable[[], Catalog], may_lend: MayLend, percent: float
    ) -> None:
        self._dataset = dataset
        self._catalog = catalog
        self._may_lend = may_lend
        self._percent = percent
        self._sets: dict[str, _Set] = {}
        self._total = 0
        self._lock = threading.Lock()

    # The limit

    def claim(self, row: Row, records: int, size: int) -> None:
        """Count more stand-ins for a shard. Raises `Unservable` if they would pass the limit."""
        total = self.add(row.path, records, size)
        try:
            self.require_room(row, *total)
        except BaseException:
            self.add(row.path, -records, -size)
            raise

    def require_room(self, row: Row, records: int, size: int) -> None:
        """Raise `Unservable` unless a shard may have this many stand-ins in all."""
        with self._lock:
            counts = {path: each[0] for path, each in self._set(row.path).stand_ins.items()}
            in_mount = records + self._total - counts.pop(row.path, 0)
        is_few = records <= max(FREE_RECORDS, FREE_SHARE * row.records) or size <= FREE_BYTES
        if in_mount <= MOST_STAND_INS:
            if is_few and records <= max(1, row.records // 2):
                return
            share = self._listed(row.path).records * self._percent / 100
            if records + sum(counts.values()) <= share:
                return
        damaged = count(records, "record")
        raise Unservable(f"{damaged} damaged, past the limit on stand-ins (--max-stand-ins)")

    def add(self, path: str, records: int, size: int) -> tuple[int, int]:
        """Change a shard's count of stand-ins, and of their bytes. Returns the new ones."""
        with self._lock:
            stand_ins = self._set(path).stand_ins
            before, size_before = stand_ins.get(path, (0, 0))
            stand_ins[path] = max(0, before + records), max(0, size_before + size)
            self._total += stand_ins[path][0] - before
            return stand_ins[path]

    def forget(self, paths: Iterable[str]) -> None:
        """These paths have new versions, which start with no stand-ins."""
        with self._lock:
            for path in paths if self._total else ():
                if group := self._sets.get(set_of(path)):
                    self._total -= group.stand_ins.pop(path, (0, 0))[0]
                    if not group.stand_ins:
                        group.used.clear()

    # Donors

    def siblings(self, own: Row) -> Iterator[Row]:
        """The set's other shards. Each search begins after the last one that was asked for."""
        group, rows = self._listed(own.path), self._catalog().rows
        members, first = list(enumerate(group.members)), group.next_lender
        for number, path in chain(islice(members, first, None), islice(members, first)):
            group.next_lender = number + 1
            if path != own.path and (row := rows.get(path)) and row.kind == "shard":
                yield row

    def used(self, row: Row, segment: int, records: int) -> bytearray:
        """Which of a segment's records have been donors. The caller sets the flags."""
        used = self._set(row.path).used
        if len(flags := used.get((row.path, segment), bytearray())) != records:
            flags = used[row.path, segment] = bytearray(records)
        return flags

    def segments(self, row: Row) -> SegmentMap:
        return SegmentMap(row, self._dataset.map_block)

    @contextmanager
    def open(self, row: Row, borrower: Row, file: SourceFile | None) -> Iterator[ByteSource]:
        """The bytes that a lender's segment map describes. `file` is the borrower's."""
        is_own = row.path == borrower.path
        if is_own and not file:
            raise CantLend
        tree = self._dataset.tree
        with file.duplicate() if is_own and file else SourceFile(tree.locate(row.path)) as lender:
            is_current = lender.stat.signature.matches(self._dataset.signature(row))
            if not (is_own or (is_current and self._may_lend(lender, file))):
                raise CantLend
            yield lender if row.encoding == "none" else Inflated(lender, row.encoding, True)

    def _set(self, path: str) -> _Set:
        return self._sets.setdefault(set_of(path), _Set())

    def _listed(self, path: str) -> _Set:
        group, catalog = self._set(path), self._catalog()
        if group.catalog() is not catalog:
            folder, name = split(path)[0], set_of(path)
            paths = (join(folder, each) for each in catalog.listing.children.get(folder, ()))
            members = [each for each in paths if set_of(each) == name]
            records = sum(row.records for row in map(catalog.rows.get, members) if row)
            group.members, group.records, group.catalog = members, records, ref(catalog)
        return group
