"""A second look at what the scanner found: it drops copies, and counts the records that are lost.

The scanner judges each record alone, so that workers can share a file. This needs the whole stream
in order. Files and pipes share it. One thread each.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from struct import Struct

from .copies import KEY, Gap, Replays, Restarts
from .framing import HEADER, OVERHEAD
from .inflate import LOOK_BACK
from .segments import Reason, Segment, Skip, drop_records, join_skips, load, u32s, whole_records
from .tally import Tally, measure, tally_of
from .window import ByteSource

_AS_KEY = Struct("q").pack


class Sifter:
    def __init__(
        self,
        source: ByteSource,
        is_ruined: Callable[[], bool] | None = None,
        breaks: Callable[[], Sequence[int]] = tuple,
    ) -> None:
        """The last two are for an inflated source, and answer as those of `Inflated` do."""
        self.kept = self.records = 0  # of what has been let through
        self.has_met_a_gap = False
        self._breaks = breaks
        self._source = source
        self._is_ruined = is_ruined or bool
        self._restarts = Restarts()
        self._replays = Replays(is_ruined) if is_ruined else None
        self._waiting: deque[list[Segment]] = deque()  # for their verdicts
        self._sizes: set[int] = set()  # of the payloads in the latest segment
        self._largest: deque[int] = deque([0], maxlen=16)  # payload in each of the latest segments

    def sift(self, items: Iterable[Segment | Skip]) -> Iterator[Segment | Skip]:
        """The same items in the same order, but with skips in place of copies."""
        for item in join_skips(self._judged(items), Reason.COPY):
            if isinstance(item, Segment):
                self.kept += item.size
                self.records += item.record_count
            yield item

    def total(self) -> Tally:
        # A ruined stream's replays look like resumed downloads, but they stand where records were.
        once = self._restarts.one_download(may_have_resumed=not self._is_ruined())
        return tally_of(self._restarts.seen, once, self.kept, self.records)

    def _judged(self, items: Iterable[Segment | Skip]) -> Iterator[Segment | Skip]:
        for item in whole_records(items):
            if isinstance(item, Skip):
                self.has_met_a_gap = True
                self._restarts.add_gap(self._as_gap(item))
                yield from self._settled()
                yield item
            else:
                self._add(item)
                yield from self._decided()
        self._restarts.finish()
        yield from self._settled()

    def _as_gap(self, skip: Skip) -> Gap:
        """A seam is what is there of a cut record, and then at most one of the latest records."""
        holds = measure(self._source, skip)
        if not holds.breaks:
            is_one_size = self._sizes == {skip.length - OVERHEAD}
            return Gap(holds, is_break=is_one_size, is_seam=is_one_size)
        garbage = LOOK_BACK if self._is_ruined() else 0  # a cut member runs on into the next
        is_seam = holds.uncounted <= max(self._largest) + OVERHEAD + HEADER + garbage
        return Gap(holds, True, is_seam, is_cut=holds.absent > 0 or skip.length < HEADER)

    def _add(self, whole: list[Segment]) -> None:
        self._waiting.append(whole)
        lengths = u32s(whole[0].lengths)
        self._sizes = set(lengths[-1024:])
        self._largest.append(max(self._sizes))
        bounds = list(accumulate(map(OVERHEAD.__add__, lengths), initial=whole[0].offset))
        keys = self._keys(whole, bounds)
        if self._replays:
            self._replays.add(keys, bounds[:-1])
        # A member that failed can end just after a whole record, and leave no gap to show it.
        breaks, done = self._breaks(), 0
        for offset in breaks[bisect_left(breaks, bounds[0]) : bisect_right(breaks, bounds[-2])]:
            upto = bisect_left(bounds, offset)
            self._restarts.add(keys[done:upto], bounds[done : upto + 1])
            self._restarts.add_gap(Gap(is_break=True, is_seam=True))
            done = upto
        self._restarts.add(keys[done:], bounds[done:])

    def _keys(self, whole: list[Segment], bounds: list[int]) -> list[bytes]:
        """A key for each record. `bounds` has where the first starts, and then where each ends.

        A record's last bytes hold its CRC. That is enough for runs, which must line up with gaps as
        well. A replay is judged by its key alone, so there the CRC would be too short.
        """
        if whole[1:]:
            return [_AS_KEY(hash(tuple(each[1:] for each in whole)))]
        data, base = bytes(load(self._source, whole)), bounds[0]
        if self._replays:
            return [_AS_KEY(hash(data[a - base : b - base])) for a, b in pairwise(bounds)]
        return [data[end - base - KEY : end - base] for end in bounds[1:]]

    def _settled(self) -> Iterator[Segment | Skip]:
        if self._replays:
            self._replays.settle()
        return self._decided()

    def _decided(self) -> Iterator[Segment | Skip]:
        """The waiting segments whose records all have their verdicts."""
        restarts = self._restarts.verdicts
        replays = self._replays.verdicts if self._replays else restarts
        while self._waiting:
            count = self._waiting[0][0].record_count
            if min(len(restarts), len(replays)) < count:
                return
            whole, verdicts = self._waiting.popleft(), (restarts[:count], replays[:count])
            del restarts[:count]
            if self._replays:
                del replays[:count]
            if 1 in verdicts[0] or 1 in verdicts[1]:
                copies = list(map(any, zip(*verdicts, strict=True)))
                yield from drop_records(whole, copies, Reason.COPY, partial(load, self._source))
            else:
                yield from whole
