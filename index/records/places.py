"""The place that each valid record of a damaged shard had when the shard was written.

Sets in step, TFDS's slices and the elements of a saved dataset all go by those places.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from .framing import Bytes
from .segments import Reason, Segment, Skip, drop_records, join_skips, whole_records

IN_DOUBT = -1


class Gap(NamedTuple):
    before: int  # how many valid records come before it
    lost: int | None  # how many records it has cost, if that can be counted


def gaps_among(segments: Iterable[Segment], skips: Iterable[tuple[int, int | None]]) -> list[Gap]:
    """Each skip is given as its offset and what it has cost. Neighbours make one gap."""
    offsets = [at for segment in segments for at, _, _ in segment.records()]
    found = []
    ordered = sorted(skips, key=lambda skip: skip[0])
    for before, neighbours in groupby(ordered, lambda skip: bisect_left(offsets, skip[0])):
        costs = [lost for _, lost in neighbours]
        found.append(Gap(before, None if None in costs else sum(filter(None, costs))))
    return found


def locate(valid: int, gaps: Sequence[Gap], written: int | None) -> list[int]:
    """The place of each valid record, or IN_DOUBT.

    Records are counted from the start up to the first gap that can't be counted. If the number that
    were `written` is known, they are also counted from the end back to the last such gap. Missing
    bytes can leave a gap that only looks like one record, so counts that don't add up are void.
    """
    places: list[int] = []
    lost = 0
    for before, cost in [*gaps, Gap(valid, 0)]:
        places += range(len(places) + lost, before + lost)
        lost += cost or 0
    uncounted = [gap.before for gap in gaps if gap.lost is None]
    spare = 0 if written is None else written - valid - lost
    if written is not None and (gaps[0].before if gaps else valid) > written:
        first, last = 0, valid  # it has too many, and nothing shows which
    elif gaps and (spare < 0 or (spare and not uncounted)):
        first, last = gaps[0].before, valid
    elif uncounted:
        first, last = uncounted[0], valid if written is None else uncounted[-1]
    else:
        return places
    return places[:first] + [IN_DOUBT] * (last - first) + [each + spare for each in places[last:]]


def keep_only(
    items: Iterable[Segment | Skip],
    keep: Sequence[int],
    reason: Reason,
    fetch: Callable[[list[Segment]], Bytes],
) -> Iterator[Segment | Skip]:
    """The items, with skips in place of the valid records for which `keep` is false."""

    def kept() -> Iterator[Segment | Skip]:
        at = 0
        for whole in whole_records(items):
            if isinstance(whole, Skip):
                yield whole
                continue
            dropped = [not each for each in keep[at : at + whole[0].record_count]]
            at += len(dropped)
            yield from drop_records(whole, dropped, reason, fetch)

    return join_skips(kept(), reason)
