"""From a catalog to a snapshot. This reads what the judge, which does no I/O, needs to know.

The verdicts are made twice where a loss calls for amendments. The first round gives each set its
kind, and the second counts what those kinds have cost. Any thread may call.
"""

from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from .catalog import Catalog
from .glimpses import Glimpser
from .judge.kinds import awaited
from .judge.kinds.kinds import Kinds
from .judge.kinds.refusals import Refusals
from .judge.roles import Roles
from .judge.sidecars.corrections import Corrections, Corrector
from .judge.verdicts import Amended, Context, Verdicts
from .layout.allowance import Allowance
from .layout.amending import Amending, HasRoom, MapBlocks
from .options import IndexOptions
from .records.segments import Skip
from .report import Report
from .sources.tree import Tree
from .storage import map_blocks
from .storage.rows import Amendment, Glimpse, Row
from .storage.schema import Stored


class Snapshot(NamedTuple):
    catalog: Catalog  # as it was scanned
    corrections: Corrections
    report: Report
    amended: Mapping[str, Row]  # the rows that are served in place of some of the catalog's
    unread: Collection[str]  # shards that have turned out not to be as they were scanned

    @property
    def roles(self) -> Roles:
        return self.report.verdicts.roles

    @property
    def awaited(self) -> set[str]:
        """The pending shards that have to be scanned before a job can start."""
        return awaited.before_the_start(self.report.refusals)


class Judging:
    """It remembers what it reads, because a mount asks again whenever any one file changes."""

    def __init__(self, tree: Tree, blocks: MapBlocks) -> None:
        self._tree, self._blocks = tree, blocks
        self._corrector = Corrector(tree, blocks.read)
        self._glimpser = Glimpser(tree, blocks.read)
        self._saved: set[Amendment | Glimpse] = set()  # those that the index has
        self._skips: dict[str, list[Skip]] = {}  # those of the last snapshot, by their map blocks

    def recall(self, stored: Stored) -> None:
        self._glimpser.known.update(stored.glimpses)
        self._saved = {*stored.amendments.values(), *stored.glimpses.values()}

    def learned(self, catalog: Catalog) -> list[Amendment | Glimpse]:
        """What an index has to keep, so that a snapshot's catalog can be judged with no reads."""
        glimpses = (each for each in [*self._glimpser.known.values()] if each.path in catalog.rows)
        return [*catalog.amendments.values(), *glimpses]

    def take_unsaved(self, catalog: Catalog) -> list[Amendment | Glimpse]:
        new = [each for each in self.learned(catalog) if each not in self._saved]
        self._saved.update(new)
        return new

    def snapshot(
        self,
        scanned: Catalog,
        options: IndexOptions,
        earlier: Iterable[Row],
        has_room: HasRoom | None,
    ) -> Snapshot:
        tree, limits, roles = self._tree, options.limits, Roles(scanned, options.made_at)
        catalog, context = roles.catalog, Context(tree.source, tree.excludes, options.how_to_accept)
        corrections = self._corrector.find(roles, catalog, keeps_counts=lambda _: True)
        lossy = [row for row in catalog.lossy() if row.skips]
        known = self._skips = {row.map_blocks: self._skips_of(row) for row in lossy}
        skips = {row.path: known[row.map_blocks] for row in lossy}
        verdicts = Verdicts(roles, corrections, skips, context)
        kinds = Kinds(verdicts, limits, self._glimpser, options.ties)

        plan = Amending(tree, self._blocks, verdicts, kinds)
        for row in earlier:
            has_room = has_room or _allowance(roles, options).take
            plan.hold(row, has_room)
        plan.finish(with_stand_ins=options.on_damage != "fail")
        catalog.amendments = plan.known
        served = {path: each.applied_to(catalog.rows[path]) for path, each in plan.used.items()}

        if served or plan.written or not all(map(kinds.keeps_counts, corrections.splits)):
            anew = self._corrector.find(roles, catalog.serving(served), kinds.keeps_counts)
            corrections = corrections._replace(tfds=anew.tfds, indexes=anew.indexes)
            all_skips = {path: self._skips_of(row) for path, row in served.items()}
            amended = Amended(plan.used, all_skips, plan.written)
            verdicts = Verdicts(roles, corrections, skips, context, amended)
        report = Report(Refusals(verdicts, kinds, limits, plan.troubles), options.checks)
        return Snapshot(catalog, corrections, report, served, plan.unread)

    def _skips_of(self, row: Row) -> list[Skip]:
        if known := self._skips.get(row.map_blocks):
            return known
        skips = map_blocks.skips_of(row, self._blocks.read)
        return sorted(skips, key=attrgetter("decompressed", "offset"))


def _allowance(roles: Roles, options: IndexOptions) -> Allowance:
    records = {each.name: each.likely_records for each in roles.sets}
    return Allowance(options.max_stand_ins, records.__getitem__)
