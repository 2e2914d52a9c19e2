"""Decides which shards are served otherwise than they were scanned, by the kinds of their sets.

| the shard                                          | its amendment                           |
|----------------------------------------------------|-----------------------------------------|
| has lost records since a reader may have seen it   | stand-ins that keep its offsets         |
| is counted by TFDS, and lacks records              | stand-ins that keep its count           |
| has a twin, and either of them lacks records       | only the places that all of them have   |

An amendment is stored, and holds until the shard is scanned again. So it costs its reads once, and
every host that has the index serves the same bytes. One thread.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from typing import NamedTuple

from tfrecordfs.index.base.errors import IndexDamaged, cause_of
from tfrecordfs.index.base.text import count
from tfrecordfs.index.judge.kinds.kinds import Kinds, Tie
from tfrecordfs.index.judge.kinds.positions import Position
from tfrecordfs.index.judge.sidecars.tfds import Slices
from tfrecordfs.index.judge.verdicts import Verdicts
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.records.places import IN_DOUBT
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Amendment, Row, digest_of

from .holding import Change
from .layout import stand_ins_of
from .placing import Scanned
from .vacancies import Emit

# Whether a shard may have so many stand-ins.
HasRoom = Callable[[Row, int], bool]


class MapBlocks(NamedTuple):
    read: BlockReader
    emit: Emit
    are_there: Callable[[Amendment], bool]  # whether those of a stored amendment can be read


class Amending:
    def __init__(self, tree: Tree, blocks: MapBlocks, verdicts: Verdicts, kinds: Kinds) -> None:
        self._tree, self._blocks, self._verdicts, self._kinds = tree, blocks, verdicts, kinds
        rows = self._rows = verdicts.catalog.rows
        # Those that fit their shards' scans, whether or not these options have a use for them.
        self.known = {
            path: each
            for path, each in verdicts.catalog.amendments.items()
            if path in rows and each.basis == rows[path].stamp and blocks.are_there(each)
        }
        self.used: dict[str, Amendment] = {}
        self.written: dict[str, int] = {}  # how many records a shard had, where others tell
        self.troubles: dict[str, str] = {}  # why a shard's records can't keep their places
        self.unread: set[str] = set()  # those of them that are no longer as they were scanned

    def hold(self, earlier: Row, has_room: HasRoom) -> None:
        """Keep the offsets of a shard that was served as `earlier`, if stand-ins can."""
        path, kinds = earlier.path, self._kinds
        row = self._rows.get(path)
        may_have_lost = row and row.records and (row.skips or row.records < earlier.records)
        if not (row and may_have_lost and kinds.allows_stand_ins(path)):
            return
        with suppress(IndexDamaged), self._opened(row) as shard, suppress(OSError):
            own, change = row, Change(earlier, row, self._blocks.read)
            if not change.is_loss and (row.size, row.mtime) == (earlier.size, earlier.mtime):
                own = shard.as_in(earlier)  # storage has put another file's records into it
                change = Change(earlier, own, self._blocks.read)
            lost = earlier.records - own.records
            is_needed = own is not row or kinds.split_of(path) or not change.moves_no_record
            if change.is_loss and lost and is_needed and has_room(earlier, lost):
                how = (
                    map_blocks.skips_of(own, self._blocks.read),
                    shard.records,
                    kinds.slices_of(path),
                    shard.blocks,
                )
                if held := change.vacancies().fill(own, *how):
                    found = Amendment.of(row, held, withheld=row.records - own.records)
                    written = self._written(earlier)
                    self.known[path] = found._replace(keeps=earlier.offsets, written=written)

    def _written(self, earlier: Row) -> int:
        catalog = self._verdicts.catalog
        if earlier.stand_ins and (amendment := catalog.amendments.get(earlier.path)):
            return amendment.written
        return 0 if earlier.path in catalog.checks else earlier.written_records

    def finish(self, with_stand_ins: bool) -> None:
        verdicts, kinds = self._verdicts, self._kinds
        for path, held in self.known.items() if with_stand_ins else ():
            if held.keeps and kinds.allows_stand_ins(path) and self._keeps_slices(held):
                self.used[path] = held
                self.written[path] = held.written
        done = {path for path, tie in kinds.ties.items() if self._follows(path, tie)}
        for path in sorted({*verdicts.faulted, *verdicts.missing, *verdicts.corrections.stated}):
            if path not in done and (position := kinds.position_of(path)):
                done.update(position.paths)
                self._align(position)
        for listed in verdicts.corrections.splits:
            for path in listed.paths:
                is_due = path in verdicts.corrections.stated or not listed.lengths
                is_due = is_due and path not in self.used and not verdicts.context.is_excluded(path)
                if is_due and kinds.is_limited(path):
                    self._fill(path, listed.length_of(path), with_stand_ins)

    def _follows(self, path: str, tie: Tie) -> bool:
        """Whether it has a twin in another source. Their views can't change together."""
        row = self._rows.get(path)
        if tie.lined_up not in (None, row.map_blocks if row else ""):
            self.troubles[path] = "has changed, and is in step with another source"
        elif row and tie.amendment:
            self.known[path] = self.used[path] = tie.amendment._replace(path=path, basis=row.stamp)
        if tie.written is not None:
            self.written[path] = tie.written
        return tie.lined_up is not None

    def _keeps_slices(self, held: Amendment) -> bool:
        """It may have been made by a command that did not see TFDS's metadata."""
        if (slices := self._kinds.slices_of(held.path)) == Slices():
            return True
        listed, row = self._kinds.split_of(held.path), held.applied_to(self._rows[held.path])
        is_counted = listed is not None and listed.length_of(held.path) == held.records
        donors = stand_ins_of(row, self._blocks.read).items()
        return is_counted and all(donor in slices.around(lost) for lost, donor in donors)

    def _align(self, position: Position) -> None:
        paths, written, short = position
        rows = [row for row in map(self._rows.get, paths) if row and row.records]
        if written is not None:
            self.written |= {path: written for path in paths if path not in short}
        plan = digest_of(written, len(paths), sorted(short), *(row.stamp for row in rows))
        if not all(row.path in self.known and self.known[row.path].plan == plan for row in rows):
            places: dict[str, list[int]] = {}
            for row in rows:
                with self._opened(row) as shard:
                    places[row.path] = shard.places(None if row.path in short else written)
            if len(places) < len(rows):
                return
            common = set().union(*places.values()) - {IN_DOUBT}
            for path in paths:
                own = set(places.get(path, ()))
                end = max(own, default=-1) + 1 if path in short else inf
                common = {place for place in common if place in own or place >= end}
            for row in rows:
                with self._opened(row) as shard:
                    is_whole = common.issuperset(places[row.path])
                    kept = row if is_whole else shard.only_at(places[row.path], common)
                    self.known[row.path] = Amendment.of(row, kept, plan, row.records - kept.records)
        for found in (self.known.get(row.path) for row in rows):
            if found and found.plan == plan and found.withheld:
                self.used[found.path] = found

    def _fill(self, path: str, written: int | None, with_stand_ins: bool) -> None:
        row, slices = self._rows.get(path), self._kinds.slices_of(path)
        records = row.records if row else 0
        if written is None:
            self.troubles[path] = "is numbered for another total than the metadata has"
        elif records > written:
            self.troubles[path] = f"has {count(records, 'record')}, and TFDS counts {written:,}"
        elif records == written and not (row and row.skips):
            pass
        elif not (row and records):
            self.troubles[path] = f"lacks all its {count(written, 'record')}"
        elif not (with_stand_ins and self._kinds.allows_stand_ins(path)):
            if records < written:
                self.troubles[path] = "has lost records, and may have no stand-ins"
        else:
            plan = digest_of(written, slices)
            if not (path in self.known and self.known[path].plan == plan):
                self._fill_anew(row, written, slices, plan)
            if (found := self.known.get(path)) and found.plan == plan and found.stand_ins:
                self.used[path] = found

    def _fill_anew(self, row: Row, written: int, slices: Slices, plan: str) -> None:
        with self._opened(row) as shard:
            places = shard.places(written)
            doubted, kept = places.count(IN_DOUBT), set(places)
            lost = {slices.around(place) for place in range(written) if place not in kept}
            has_donors = all(not kept.isdisjoint(range(max(0, e.start), e.stop)) for e in lost)
            if filled := has_donors and (shard.filled(places, written, slices) if lost else row):
                self.known[row.path] = Amendment.of(row, filled, plan, doubted)
            elif doubted:
                records = count(doubted, "record")
                self.troubles[row.path] = f"has gaps that leave the places of {records} in doubt"
            else:
                self.troubles[row.path] = "has lost records that have no stand-in in their slice"

    @contextmanager
    def _opened(self, row: Row) -> Iterator[Scanned]:
        """An OSError in the block is noted as a trouble, and goes no further."""
        try:
            with ExitStack() as stack:
                file = _Lazily(
                    stack, self._tree, row, map_blocks.patches_of(row, self._blocks.read)
                )
                yield Scanned(row, file, self._blocks.read, self._blocks.emit)
        except OSError as error:
            self.troubles[row.path] = f"can't be read as it was indexed ({cause_of(error)})"
            self.unread.add(row.path)


class _Lazily:
    """A `ByteSource` that opens its file when it is first read. Most twins need not be."""

    def __init__(self, stack: ExitStack, tree: Tree, row: Row, patches: Patches) -> None:
        self.size, self._patches = row.size, patches
        self._stack, self._tree, self._path = stack, tree, row.path
        self._reader: RetryingReader | None = None

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if self._reader is None:
            file = SourceFile(self._tree.locate(self._path), self._patches)
            self._reader = RetryingReader(self._stack.enter_context(file))
        return self._reader.read_into(buffer[: max(0, self.size - offset)], offset)
