"""The last step of recovery: other records of the set stand in for those that are lost.

Once a record has a stand-in it keeps it, for every reader, for as long as this version of the shard
is served.
"""

import logging
from collections.abc import Callable
from functools import partial

from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.stats import Stats, Substitution

from .chain import BadRead, Recovered
from .damage import Place, Spool
from .donors import DonorSearch, Siblings

log = logging.getLogger(__name__)

# A shard's stand-ins must stay within one of these three, and never pass half its records.
FREE_RECORDS = 16
FREE_SHARE = 0.01
FREE_BYTES = 64 << 10


class StandIns:
    def __init__(
        self,
        siblings: Siblings,
        spool: Spool,
        stats: Stats,
        to_drop_them: str,
        on_assigned: Callable[[Row], None],
    ) -> None:
        self._siblings = siblings
        self._spool = spool
        self._stats = stats
        self._advice = to_drop_them
        self._on_assigned = on_assigned

    def recover(self, bad: BadRead) -> Recovered | None:
        """Give every missing record a stand-in, or none. The loader lays them over the rest."""
        segments, damage, row = bad.plan.record_map, bad.damage, bad.plan.row
        if segments is None or not bad.file or not bad.missing:
            return None
        first = segments.segments_with(bad.number).start
        with damage.lock:
            earlier = damage.stand_ins.get(first, {})  # another reader may have been quicker
            if not (needs := {n: place for n, place in bad.missing.items() if n not in earlier}):
                return Recovered(bad.rest)
            if not _within_limit(bad, needs):
                more = count(len(needs), "more record")
                raise Unservable(f"{more} damaged, past the limit on stand-ins")
            found = None
            if first not in damage.no_donor:
                search = DonorSearch(row, damage, needs, self._spool)
                found = search.run(bad.file, segments, first, self._siblings(row, bad.file))
            if found is None:
                damage.no_donor.add(first)
                raise Unservable(f"record {min(needs)} is damaged, and no stand-in fits")
            at = segments.starts[first]
            places = [range(at + start, at + start + size) for start, size, _ in needs.values()]
            assign = partial(damage.stand_ins.update, {first: earlier | found})
            damage.delivery.replace(places, assign)
        for number, stand_in in sorted(found.items()):
            self._stats.substituted(Substitution(row.path, number, *stand_in.donor))
        log.warning(
            "%s: damaged since it was indexed. Serving stand-ins for %s (%s). To drop them, %s.",
            quote(row.path),
            count(len(found), "record"),
            ", ".join(map(str, sorted(found)[:20])),
            self._advice,
        )
        self._on_assigned(row)
        return Recovered(bad.rest)


def _within_limit(bad: BadRead, needs: dict[int, Place]) -> bool:
    earlier = [each for segment in bad.damage.stand_ins.values() for each in segment.values()]
    records, total = len(earlier) + len(needs), bad.plan.row.records
    size = sum(part.size for each in earlier for part in each.parts)
    size += sum(place.size for place in needs.values())
    free = records <= max(FREE_RECORDS, FREE_SHARE * total) or size <= FREE_BYTES
    return free and records <= max(1, total // 2)
