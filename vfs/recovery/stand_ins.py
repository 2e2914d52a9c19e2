"""The last step of recovery: other records of the set stand in for those that are lost.

Once a record has a stand-in it keeps it, for every reader, for as long as this version of the shard
is served. The bytes are pinned on disk, so that they stay the same whatever their donors do. With
no room there, they are copied from the donors again for each read.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from heapq import nsmallest
from itertools import accumulate, islice

from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.judge.sets import is_for_evaluation
from tfrecordfs.index.records.framing import OVERHEAD, Bytes
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.segments import SEGMENT
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.disk_cache import DiskCache
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.stats import Stats, Substitutions

from . import donors
from .chain import BadRead, OpenShard, Recovered, StartAgain
from .damage import Gifts, Patch, Place
from .donors import BadDonor, Borrower, DonorSearch
from .lenders import Lenders
from .outages import Outages

log = logging.getLogger(__name__)

_MOST_TRIES = 2
_MOST_LOGGED = 20


class StandIns:
    def __init__(
        self,
        lenders: Lenders,
        outages: Outages,
        stats: Stats,
        to_drop_them: str,
        on_assigned: Callable[[Row], None],
        disk: DiskCache,
    ) -> None:
        self._lenders = lenders
        self._outages = outages
        self._stats = stats
        self._advice = to_drop_them
        self._on_assigned = on_assigned
        self._disk = disk

    def recover(self, bad: BadRead) -> Recovered | None:
        """Give every missing record a stand-in, or none. The loader lays them over the rest."""
        segments, damage, row = bad.plan.record_map, bad.damage, bad.plan.row
        if segments is None or not bad.plan.replaceable or not bad.missing:
            return None
        if bad.origin.is_replaced:
            return None
        first = segments.segments_with(bad.number).start
        with damage.lock:
            earlier = damage.replaced(first)  # another reader may have been quicker
            if not (needs := {n: place for n, place in bad.missing.items() if n not in earlier}):
                return Recovered(bad.rest)
            size = sum(place.size for place in needs.values())
            self._lenders.claim(row, len(needs), size)
            try:
                patch = self._make_patch(bad, first, needs)
            except BaseException:
                self._lenders.add(row.path, -len(needs), -size)
                raise
            at, patches = segments.starts[first], (*damage.stand_ins.get(first, ()), patch)
            places = [range(at + start, at + start + size) for start, size, _ in needs.values()]
            damage.unannounced.append(patch)
            damage.delivery.replace(places, partial(damage.stand_ins.update, {first: patches}))
        return Recovered(bad.rest)

    def announce_new(self, shard: OpenShard) -> None:
        with suppress(IndexError):  # another thread has taken the last
            while shard.damage.unannounced:
                self.announce(shard.plan.row, shard.damage.unannounced.pop(0).gifts)

    def announce(self, row: Row, gifts: list[Gifts]) -> None:
        """Count and log new stand-ins, and have their shard marked."""
        groups = [Substitutions(row.path, e.records, e.lender.path, e.donors) for e in gifts]
        self._stats.substituted(groups)
        total = sum(len(group.records) for group in groups)
        listed = [
            f"{each.record} by record {each.donor_record} of {quote(each.donor_shard)}"
            for each in nsmallest(_MOST_LOGGED, (e for group in groups for e in group.each()))
        ]
        log.warning(
            "%s: damaged since it was indexed. Serving stand-ins for %s (%s). To drop them, %s.",
            quote(row.path),
            count(total, "record"),
            ", ".join(listed) + ", ..." * (total > _MOST_LOGGED),
            self._advice,
        )
        if is_for_evaluation(row.path):
            said = "%s is named like validation or test data. To refuse stand-ins, pass --exact."
            log.warning(said, quote(row.path))
        self._on_assigned(row)

    def lay_over(self, shard: OpenShard, segment: int, data: Bytes, part: int = 0) -> Bytes:
        """`data` with the stand-ins that start in a segment, or a later `part` of a large one.

        `data` is empty if nothing of it is left.
        """
        if not (patches := shard.damage.stand_ins.get(segment)):
            return data
        size = shard.plan.extents[segment + part].size
        if len(patches[0].runs[0]) >= size:
            return self._part(shard, segment, patches[0], part)
        patched = bytearray(data or size)
        for patch in patches:
            stand_ins, at = self._part(shard, segment, patch, 0), 0
            for run in patch.runs:
                patched[run.start : run.stop] = stand_ins[at : (at := at + len(run))]
        return patched

    def _make_patch(self, bad: BadRead, first: int, needs: dict[int, Place]) -> Patch:
        damage, borrower = bad.damage, _borrower(bad.shard, first, set(needs))
        for _ in () if first in damage.no_donor else range(_MOST_TRIES):
            search = DonorSearch(self._lenders, borrower, {n: p.size for n, p in needs.items()})
            try:
                if gifts := search.run():
                    patch = Patch(gifts, _runs(needs.values()), [], [])
                    for part in self._parts(borrower, gifts):
                        patch.crcs.append(crc32c(part))
                        patch.kept.append(self._disk.keep(part))
                    return patch
                if not search.had_errors:
                    break
            except (BadDonor, OSError):
                pass
            if self._outages.outlast(bad.origin.path, bad.extent.offset, bad.extent.size):
                raise StartAgain
        damage.no_donor.add(first)
        raise Unservable(f"record {min(needs)} is damaged, and no stand-in fits")

    def _part(self, shard: OpenShard, segment: int, patch: Patch, number: int) -> Bytes:
        if (kept := patch.kept[number]) and (data := kept.read()):
            return data

        def copy_again() -> Bytes:
            parts = self._parts(_borrower(shard, segment, set()), patch.gifts)
            try:
                if crc32c(part := next(islice(parts, number, None))) == patch.crcs[number]:
                    return part
            except BadDonor:
                pass
            raise Unservable("the donor of a stand-in is damaged too")

        return self._outages.persist(patch.gifts[0].lender.path, copy_again)

    def _parts(self, borrower: Borrower, gifts: list[Gifts]) -> Iterator[Bytes]:
        """The bytes of a patch."""
        lengths = sorted(pair for each in gifts for pair in zip(*each[2:], strict=True))
        ends = accumulate((length + OVERHEAD for _, length in lengths), initial=0)
        # For each record, where its next chunk goes. Only a lone record can fill several parts.
        places = dict(zip((record for record, _ in lengths), ends, strict=False))
        held = bytearray(next(ends) if len(lengths) > 1 else 0)
        for record, chunk in donors.copy(self._lenders, borrower, gifts):
            held[places[record] : places[record] + len(chunk)] = chunk
            places[record] += len(chunk)
            if len(held) > SEGMENT:
                yield held[:SEGMENT]
                del held[:SEGMENT]
                places[record] -= SEGMENT
        yield held


def _borrower(shard: OpenShard, segment: int, needs: set[int]) -> Borrower:
    damage = shard.damage
    damaged: dict[int, Callable[[], set[int]]] = {
        each: partial(damage.replaced, each) for each in [*damage.stand_ins]
    }
    damaged[segment] = lambda: needs | damage.replaced(segment)
    return Borrower(shard.plan.row, shard.origin.file, segment + 1, damaged)


def _runs(places: Iterable[Place]) -> list[range]:
    runs: list[range] = []
    for start, size, _ in sorted(places):
        is_adjacent = runs and runs[-1].stop == start
        runs.append(range(runs.pop().start if is_adjacent else start, start + size))
    return runs
