"""Judges several sources as if they were the folders of one, for a job that reads them all.

Each keeps its own index and its own view. But images may be in one and their labels in another, or
one may be the evaluation data for the rest. What that means for a shard is its `Tie`, which its own
source's verdicts then follow.
"""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .base.paths import join, split, with_folders_above
from .catalog import Catalog, Failure, History
from .dataset import Dataset
from .judge.kinds.kinds import Kind, Tie
from .judging import Judging, Snapshot
from .layout.amending import MapBlocks
from .sources.attributes import Stat
from .sources.listing import Listing
from .sources.tree import Tree
from .storage.map_blocks import MapBlock
from .storage.rows import Amendment, Row

OfAFile = TypeVar("OfAFile", Row, Failure, Amendment)


class Member(NamedTuple):
    folder: str  # the way from the folder above them all to its own
    dataset: Dataset
    found: Snapshot

    def moved(self, values: Mapping[str, OfAFile]) -> dict[str, OfAFile]:
        """With their paths from the folder above."""
        paths = (join(self.folder, path) for path in values)
        return {p: e._replace(path=p) for p, e in zip(paths, values.values(), strict=True)}


class Together:
    def __init__(self, top: str, members: Sequence[Member]) -> None:
        """`top` is the real path of the folder above them all."""
        self._members = members
        self._owners = owners = {
            join(each.folder, path): (each, path)
            for each in members
            for path in (*each.found.catalog.rows, *each.found.catalog.failures)
        }
        owners |= {join(e.folder, p): (e, p) for e in members for p in e.found.report.missing}
        options = members[0].dataset.options._replace(exact=(), allow_loss=[*self._allowed()])
        blocks = MapBlocks(self._read_block, self._hold_block, self._holds_blocks_of)
        judging = Judging(_Above(top, members), blocks)
        self.found = judging.snapshot(self._catalog(), options._replace(ties={}), (), None)

    def awaited(self, member: Member) -> set[str]:
        """Its pending shards that have to be scanned before the job can start."""
        found = map(self._owners.__getitem__, self.found.awaited)
        return {path for owner, path in found if owner is member}

    def ties(self, member: Member) -> dict[str, Tie]:
        kinds, rows, found = self.found.report.kinds, self.found.catalog.rows, {}
        missing, amended = set(kinds.missing), self.found.report.verdicts.amended
        for path, (owner, own) in self._owners.items():
            if owner is not member or not (path in missing or self.found.roles.is_data(path)):
                continue
            ruling, position = kinds.of(path), kinds.position_of(path)
            twins = filter(None, map(self._owners.get, position.paths if position else ()))
            if any(other is not member for other, _ in twins):
                lined_up = rows[path].map_blocks if path in rows else ""
                amendment, written = amended.amendments.get(path), amended.written.get(path)
                found[own] = Tie(ruling, lined_up, amendment, written)
            elif ruling.kind == Kind.EXACT != member.found.report.kinds.of(own).kind:
                found[own] = Tie(ruling)
        return found

    def _allowed(self) -> Iterator[str]:
        """A glob for each set that --allow-loss matches in its own source, or is a job's output."""
        for folder, _, found in self._members:
            for each in found.roles.sets:
                if not found.report.kinds.is_limited(each.paths[0]):
                    yield "/" + glob.escape(join(folder, each.paths[0]))

    def _catalog(self) -> Catalog:
        rows: dict[str, Row] = {}
        former: dict[str, Row] = {}
        failures: dict[str, Failure] = {}
        amendments: dict[str, Amendment] = {}
        files: dict[str, Stat] = {}
        for each in self._members:
            own = each.found.catalog
            rows |= each.moved(own.rows)
            former |= each.moved(own.former)
            failures |= each.moved(own.failures)
            amendments |= each.moved(own.amendments)
            files |= {join(each.folder, path): found for path, found in own.listing.files.items()}
        folders = with_folders_above(split(path)[0] for path in files)
        children: dict[str, list[str]] = {folder: [] for folder in folders}
        for folder, name in map(split, sorted({*files, *folders} - {""})):
            children[folder].append(name)
        is_whole = all(each.found.catalog.listing.is_whole for each in self._members)
        listing = Listing(files, {}, children, {}, {}, is_whole)
        return Catalog(listing, rows, failures, History(0, former, (), amendments))

    def _read_block(self, row: Row, name: str) -> bytes:
        owner, path = self._owners[row.path]
        return owner.dataset.map_block(row._replace(path=path), name)

    def _hold_block(self, block: MapBlock) -> None:
        for each in self._members:
            each.dataset.blocks.emit(block)

    def _holds_blocks_of(self, amendment: Amendment) -> bool:
        return self._owners[amendment.path][0].dataset.blocks.are_there(amendment)


class _Above(Tree):
    """Each source has its own exclusions."""

    def __init__(self, top: str, members: Sequence[Member]) -> None:
        super().__init__(top)
        self._members = members

    def excludes(self, path: str) -> bool:
        return any(
            dataset.tree.excludes(os.path.relpath(path, folder))
            for folder, dataset, _ in self._members
            if folder and path.startswith(f"{folder}/")
        )
