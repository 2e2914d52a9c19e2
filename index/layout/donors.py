"""Chooses the records that stand in for lost ones, and copies them into place. One thread.

A donor is one of the nearest surviving records of the same shard. Other shards may be held out from
training, so they never give any, and nor does another slice of a TFDS split. The choice depends
only on which records are lost, and not on the time or on what has been read, so every host makes
the same one.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, groupby, islice, takewhile, zip_longest

from tfrecordfs.index.records.framing import FOOTER, HEADER, Bytes
from tfrecordfs.index.restore.gathering import Gathering
from tfrecordfs.index.storage.segment_map import SegmentMap

from . import padding
from .layout import Layout, StandIns

_LEAST_REACH = 16  # records, among which donors are first looked for
_MOST_CACHED = 8  # segments, or large records

Sized = tuple[int, int]  # a record's size, with its framing, and then its number


class Donors:
    def __init__(self, records: SegmentMap, read: Callable[[int], Bytes]) -> None:
        """`read` gives what the file has in a segment's place now. It may give nothing."""
        self._records = records
        self._read = read
        self._cached: dict[int, dict[int, memoryview]] = {}  # the survivors, by segment and record
        self._barren: set[int] = set()  # segments in which no record survives

    def know(self, number: int, data: Bytes, lost: Collection[int]) -> None:
        """Take a segment's bytes from whoever has just recovered all but its `lost` records."""
        view, places = memoryview(data), self._records.places(number)
        self._barren.discard(number)
        self._cached.pop(number, None)
        if len(self._cached) == _MOST_CACHED:
            del self._cached[next(iter(self._cached))]
        self._cached[number] = {n: view[start:stop] for n, start, stop in places if n not in lost}

    def choose(self, layout: Layout, number: int, lost: Collection[int]) -> StandIns | None:
        """A donor for each of the `lost` records of one segment, or None if any can have none."""
        chosen: dict[int, int] = {}
        used = set(layout.stand_ins.get(number, {}).values())
        sized = list(self._sized(number))
        fence_of = layout.slices.around
        for fence, records in groupby(sized, lambda each: each[1] in lost and fence_of(each[1])):
            if isinstance(fence, range):
                run = list(records)
                near = self._nearest(layout, number, sized, run, fence)
                apart = partial(layout.slices.apart, run[0][1])
                donors = (each for each in near if each[1] not in lost)
                if not self._meet(sorted(run), donors, apart, chosen, used):
                    return None
        return chosen

    def lay_over(self, stand_ins: StandIns, number: int, rest: Bytes) -> bytearray | None:
        """A segment with its stand-ins, or all the segments of a large record that has one.

        `rest` has the other records, if there are any. None means that a donor no longer survives.
        """
        places = self._records.places(number)
        data = bytearray(places[-1][2])
        view = memoryview(data)
        for record, start, stop in places:
            if record not in stand_ins:
                view[start:stop] = rest[start:stop]
            elif (payload := self._payload(stand_ins[record])) is not None:
                padding.frame_into(view[start:stop], payload)
            else:
                return None
        return data

    def _meet(
        self,
        needs: list[Sized],
        nearest: Iterator[Sized],
        apart: Callable[[int], int],
        chosen: dict[int, int],
        used: set[int],
    ) -> bool:
        """Choose donors for a run of lost records, which are sorted by size.

        The nearest records are tried first, and among them those that are least `apart`, and then
        those that are not yet `used`. Each takes the smallest place that it fits. They are used
        again before further ones are tried.
        """
        reach = 2 * len(needs) + _LEAST_REACH
        while needs and (candidates := list(islice(nearest, reach))):
            candidates.sort(key=lambda each: (apart(each[1]), each[1] in used))
            while needs and candidates:
                fitting = []
                for size, donor in candidates:
                    if (at := self._smallest_fit(needs, size, donor)) is not None:
                        chosen[needs.pop(at)[1]] = donor
                        used.add(donor)
                        fitting.append((size, donor))
                candidates = fitting
        return not needs

    def _smallest_fit(self, needs: list[Sized], size: int, donor: int) -> int | None:
        same, padded = (bisect_left(needs, (size + gap,)) for gap in (0, padding.SMALLEST_GAP))
        is_same = same < len(needs) and needs[same][0] == size
        if not (is_same or padded < len(needs)) or (payload := self._payload(donor)) is None:
            return None
        if is_same:
            return same
        return padded if padding.can_be_padded(payload) else None

    def _nearest(
        self, layout: Layout, number: int, own: list[Sized], run: list[Sized], fence: range
    ) -> Iterator[Sized]:
        """The records round a run in one segment, from after and from before it in turn."""

        def in_segments(numbers: Iterable[int], step: int) -> Iterator[Sized]:
            for each in numbers:
                count = self._records.firsts[each + 1] - self._records.firsts[each]
                if each not in self._barren and len(layout.stand_ins.get(each, ())) < count:
                    yield from list(self._sized(each))[::step]

        first = self._records.firsts[number]
        earlier = (own[at] for at in reversed(range(run[0][1] - first)))
        later = (own[at] for at in range(run[-1][1] + 1 - first, len(own)))
        after = chain(later, in_segments(range(number + 1, len(self._records)), 1))
        before = chain(earlier, in_segments(reversed(range(number)), -1))
        sides = (takewhile(lambda each: each[1] in fence, side) for side in (after, before))
        for each in filter(None, chain.from_iterable(zip_longest(*sides))):
            if each[1] not in layout.stand_ins.get(self._records.holding(each[1]), ()):
                yield each

    def _sized(self, number: int) -> Iterator[Sized]:
        return ((stop - start, record) for record, start, stop in self._records.places(number))

    def _payload(self, record: int) -> memoryview | None:
        """None unless the record survives as it was indexed."""
        number = self._records.holding(record)
        if number not in self._cached and number not in self._barren:
            if found := self._survivors(number):
                self.know(number, *found)
            else:
                self._barren.add(number)
        framed = self._cached.get(number, {}).get(record)
        return None if framed is None else framed[HEADER:-FOOTER]

    def _survivors(self, number: int) -> tuple[Bytes, Collection[int]] | None:
        """A segment's bytes, or a large record's, and the records that are lost from them."""
        records, parts, data = self._records, self._records.segments_with(number), bytearray()
        for part in parts:
            data += (found := self._read(part))
            if not records[part].matches(found):
                break
        else:
            return data, ()
        if len(parts) > 1:
            return None
        left = Gathering(records.segment(number), records.firsts[number])
        left.take_from(bytes(data))
        # If each record looks right although the segment does not, one is of another file.
        return (left.data, left.missing) if 0 < len(left.missing) < len(left.places) else None
