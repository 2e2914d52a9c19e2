"""A source and its index together. Start here to learn how indexing works.

`update` lists the source, compares it with the index, and returns a `Snapshot`. A `LiveDataset`, in
`live`, scans whatever differs. A `FrozenDataset`, in `frozen`, has a published index, and leaves
such files out. `opening` chooses between the two.

Nothing here knows what a view serves: that is for `admit`. Any thread may call, but `update` and
`reload` must not overlap with each other.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from weakref import WeakValueDictionary

from .base.errors import IndexDamaged
from .base.text import quote
from .build.checking import Checking
from .build.comparison import Comparison, compare
from .build.schedule import Progress, Result
from .catalog import Catalog, Failure, History
from .judge.kinds.kinds import Tie
from .judging import Judging, Snapshot
from .layout.amending import HasRoom, MapBlocks
from .options import IndexOptions
from .records.patches import Patches
from .sources.attributes import Signature, Stat
from .sources.downloads import Downloads
from .sources.listing import list_source
from .sources.tree import Tree
from .storage.map_blocks import BlockReader, MapBlock, pack_patches, patches_of
from .storage.rows import (
    Amendment,
    CheckResult,
    Row,
    Terms,
    blocks_named_by,
    now,
)
from .storage.stores import Store

# Map blocks that no store has. Each can be read for as long as such a list holds it.
Blocks = list[memoryview]


class Dataset:
    # Which fields of a `Signature` must agree for a row to describe a file.
    _COMPARED: tuple[str, ...]
    is_frozen: bool  # whether only the records that the index already has may be served
    to_get_new_version: str  # what the user can do about a shard that was rewritten under a mount

    def __init__(self, tree: Tree, store: Store, options: IndexOptions) -> None:
        self.tree = tree
        self.store = store
        self.options = options
        self.began = now()
        self.downloads = Downloads()
        self.blocks = MapBlocks(self.map_block, self._hold_block, self._holds_blocks_of)
        self._judging = Judging(tree, self.blocks)
        self._terms: Terms | None = None
        self._in_memory = WeakValueDictionary[str, memoryview]()  # map blocks, by name
        self._kept: dict[str, memoryview] = {}  # those that stay there for good
        self._patches: dict[tuple[str, int], MapBlock] = {}  # by a row's path and `verified`

    def update(
        self, progress: Progress | None = None, only: Collection[str] | None = None
    ) -> Snapshot:
        """A command's own run, over the whole source or `only` some of its files."""
        raise NotImplementedError

    def reload(self) -> Snapshot:
        """A later run, by a mount that is serving."""
        raise NotImplementedError

    def scan_again(
        self, old: Row, found: Stat, checks: Mapping[str, CheckResult], blocks: Blocks, trust: bool
    ) -> Row | Failure:
        """The row of a file that has turned out not to be as `old` describes it.

        `checks` give the schemas that it is held to. Map blocks that can't be stored are added to
        `blocks`. With `trust`, nothing but the file's signature has put it in doubt.
        """
        raise NotImplementedError

    def snapshot(
        self, scanned: Catalog, earlier: Iterable[Row] = (), has_room: HasRoom | None = None
    ) -> Snapshot:
        """Shards that were served as the `earlier` rows keep those offsets, if stand-ins can."""
        return self._judging.snapshot(scanned, self.options.under(self._terms), earlier, has_room)

    def tied(self, found: Snapshot, ties: Mapping[str, Tie]) -> Snapshot:
        """The same files, as one of several sources. All later verdicts follow the ties too."""
        if ties:
            self.options = self.options._replace(ties=ties)
            self.remember(found := self.snapshot(found.catalog))
        return found

    def as_indexed(self, paths: Collection[str]) -> dict[str, Row]:
        """The stored rows of some files, after their content checks. Nothing is scanned."""
        stored = self.store.load(lambda: None, set(paths))[0]._replace(amendments={})
        return {path: stored.as_served(path) for path in stored.rows}

    def remember(self, found: Snapshot) -> None:
        """Store what `snapshot` has had to read for, if the index can be written to."""

    def _hold_block(self, block: MapBlock) -> None:
        """No scan can bring back the map blocks of an amendment, so they stay in memory."""
        if block.name not in self._kept:
            self._kept[block.name] = self._in_memory.setdefault(block.name, memoryview(block.data))

    def _holds_blocks_of(self, amendment: Amendment) -> bool:
        for name in set(blocks_named_by(amendment._asdict())) - self._kept.keys():
            if not (data := self.store.map_block(name)):
                return False
            self._hold_block(MapBlock(name, data))
        return True

    def is_rewritten_by_job(self, old: Row) -> bool:
        """Whether a file is a job's own, and is newer than its row. Any change was then meant."""
        return self.options.made_at(old.path) > old.verified

    def note_patches(self, row: Row, patches: Patches) -> None:
        """Readers have needed these. The shard's next scan starts from them."""
        every = Patches([*patches_of(row, self.map_block), *patches])
        self._patches[row.path, row.verified] = pack_patches(every)

    def _with_patches(self, row: Row, store: Store) -> Row:
        if block := self._patches.get((row.path, row.verified)):
            store.put(block)
            return row._replace(patches=block.name)
        return row

    def mark_suspect(self, row: Row) -> bool:
        """Have the next run scan a shard, although it looks unchanged. Returns whether it will."""
        return False

    def signature(self, row: Row) -> Signature:
        return Signature(*(getattr(row, field) for field in self._COMPARED))

    def map_block(self, row: Row, name: str) -> bytes:
        """The `BlockReader` that everything else is given."""
        if held := self._in_memory.get(name):
            return held.tobytes()
        if data := self.store.map_block(name):
            return data
        cause = f"the index is damaged (it lacks the records of {quote(row.path)})"
        advice = "Run the command again, or with --frozen, run `tfrecordfs publish` again."
        raise IndexDamaged(self.store.folder, cause, advice)

    def reader_for(self, row: Row) -> BlockReader:
        """As `map_block`, for an open file. It holds on to those that are only in memory."""
        names = row.blocks if self._in_memory else ()
        held = {name: data for name in names if (data := self._in_memory.get(name))}
        return lambda _, name: held[name].tobytes() if name in held else self.map_block(row, name)

    def keeper(self, blocks: Blocks) -> Callable[[MapBlock], None]:
        """A function that adds a map block to `blocks`."""
        return lambda new: blocks.append(self._in_memory.setdefault(new.name, memoryview(new.data)))

    def keep_only(self, row: Row) -> None:
        """Hold one shard's map blocks in memory, so that reading it needs no helper process."""
        for name in row.blocks:
            self._hold_block(MapBlock(name, self.map_block(row, name)))
        self.store.close()

    def give_to(self, pid: int) -> None:
        """Both sides of a fork call this, with the process that is to use the index."""
        self.store.give_to(pid)
        self.downloads.give_to(pid)

    def close(self) -> None:
        self.downloads.clear()
        self.store.close()
        self.tree.close()

    def _compare(self, only: Collection[str] | None) -> Comparison:
        stored, listing = self.store.load(lambda: list_source(self.tree, only), only)
        self._judging.recall(stored)
        return compare(listing, stored, self._COMPARED)

    def _catalog(
        self,
        compared: Comparison,
        results: Mapping[str, Result],
        checks: Mapping[str, CheckResult] | None = None,
        scanned: int = 0,
        gone: Collection[str] = (),
    ) -> Catalog:
        """The stored rows that still hold, with `results` in place of the rest."""
        unlisted, stored = compared.listing.failures, compared.stored.rows
        failures = {path: Failure(path, 0, "unreadable", cause) for path, cause in unlisted.items()}
        failures |= {path: each for path, each in results.items() if isinstance(each, Failure)}
        new = {path: each for path, each in results.items() if isinstance(each, Row)}
        rows, lacking = {**stored, **compared.unscanned, **new}, {*compared.absent, *failures}
        rows = {path: row for path, row in rows.items() if path not in lacking}
        former = {path: stored[path] for path in lacking if path in stored}
        history = History(scanned, former, gone, compared.stored.amendments)
        return Catalog(compared.listing, rows, failures, history, checks)

    def _checking(self, compared: Comparison, results: Mapping[str, Result]) -> Checking:
        rows = self._catalog(compared, results).unchecked.values() if self.options.checks else ()
        return Checking(rows, compared.stored.checks)
