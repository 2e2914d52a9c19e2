"""Tells which valid records of a damaged stream are copies that its writer never wrote there.

A copy passes its CRCs, so only its place gives it away. Two things make copies, and each has a
class here. Both are given every record in order, as a *key* that stands for its bytes, and both
append one *verdict* for each record to `verdicts`: 1 for a copy, and 0 for a record to keep. They
hold a verdict back while it depends on what comes next. The first record with a key is always kept,
so nothing is lost that occurs only once.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from .tally import Stretch

KEY = 8  # bytes

_DEFLATE_WINDOW = 32 << 10
_SMALLEST_RUN = 20  # bytes, with the framing
# Dense damage has very many breaks. After this many searches, only the nearest keys are searched.
_WHOLE_SEARCHES, _NEAREST = 200, 1024 * KEY


class Replays:
    """Finds the copies that a ruined deflate stream makes.

    Deflate says "repeat these earlier bytes", at most 32 KiB back. Damaged input says the same at
    random, and so brings back whole records. They can't be told from true duplicates, so in a
    ruined stream every record is a copy if it has an equal within that distance.
    """

    def __init__(self, is_ruined: Callable[[], bool]) -> None:
        """The answer of `is_ruined` may turn to yes later, since a pipe shows its faults late."""
        self.verdicts = bytearray()
        self._is_ruined = is_ruined
        self._last_start: dict[bytes, int] = {}
        self._held = 0

    def add(self, keys: Sequence[bytes], starts: Sequence[int]) -> None:
        last_start = self._last_start
        for key, start in zip(keys, starts, strict=True):
            if key in last_start and start - last_start[key] <= _DEFLATE_WINDOW:
                self._held += 1
            else:
                if self._held:
                    self.settle()
                self.verdicts.append(0)
            last_start[key] = start
        if len(last_start) > _DEFLATE_WINDOW:  # far more records than the window can hold
            oldest = starts[-1] - _DEFLATE_WINDOW
            self._last_start = {key: start for key, start in last_start.items() if start >= oldest}
        if self._is_ruined():
            self.settle()

    def settle(self) -> None:
        self.verdicts += bytes([self._is_ruined()]) * self._held
        self._held = 0


class Gap(NamedTuple):
    holds: Stretch = Stretch()
    is_break: bool = False  # it may be other than whole records
    is_seam: bool = False  # it is short enough to be the start of one record and the end of another
    is_cut: bool = False  # it is only the start of a record


class Restarts:
    """Finds the copies that a download makes when it starts again and appends.

    That leaves a *run* of records that came before, in the same order. Data can repeat itself too,
    so a run counts only if gaps line up with it, or with its *original*, in one of these ways:

    1. It follows a break, and repeats the file from the start, or the break is a seam. Then it goes
       on to where its original met a gap, or to a gap of its own, or to the end.
    2. Its original follows a gap. It ends at a gap too, or its original does and more records come.
    3. It stands between two breaks, or it repeats the file from the start and is cut.

    Once there has been a copy, every gap counts as a seam. The copy itself counts as a gap, since
    the records that are kept on its two sides were no neighbours.

    It takes KEY bytes of memory for each record.
    """

    def __init__(self) -> None:
        self.verdicts = bytearray()
        self.seen = Stretch()  # all of the stream so far
        self._kept = bytearray()  # the keys of the records that were kept; positions count in this
        self._gaps: dict[int, Stretch | None] = {}  # by position; a break has its place as well
        self._heads: dict[bytes, int] = {}  # by key: the first record, and those after gaps
        self._after_gap = 0  # the position after the last gap
        self._break: Gap | None = None  # the one before the run, or before the next record
        self._run = bytearray()  # the keys that have no verdict yet
        self._run_start = self._before_run = Stretch()  # and where the record before it ends
        self._original = 0  # a position
        self._searches = self._doubts = 0
        self._has_restarted = False  # whether there has been a copy
        self._last_record = Stretch()  # where it ends
        # For each download from the beginning: where its first record starts, and its last ends.
        self._starts: list[Stretch] = []
        self._ends: list[Stretch] = []
        self._resumed: list[tuple[Stretch, Stretch]] = []  # from a break until it had caught up

    def add(self, keys: Sequence[bytes], bounds: Sequence[int]) -> None:
        """`bounds` has where the first record starts, and then where each ends."""
        if not keys:
            return
        before = self.seen
        self._starts = self._starts or [before]

        def place(number: int) -> Stretch:
            return Stretch(bounds[number], before.valid + number, *before[2:])

        if not (self._run or self._break) and self._kept and self._heads.keys().isdisjoint(keys):
            self._keep(b"".join(keys))
        else:
            for number, key in enumerate(keys):
                if self._run and not self._extend_run(key):
                    self._end_run(place(number), key)
                if not self._run:
                    self._original = self._heads.get(key, 0)
                    if (self._break or key in self._heads) and self._extend_run(key):
                        self._run_start = place(number)
                        self._before_run = self._run_start if number else self._last_record
                    else:
                        self._keep(key)
        self.seen = self._last_record = place(len(keys))

    def add_gap(self, gap: Gap) -> None:
        self.finish(gap)
        if self._has_restarted:  # any later download may go on repeating after its own damage
            self._break = self._break or gap._replace(is_seam=True)
        elif gap.is_break:
            self._break = self._break or gap
        self._note_gap(gap.is_break)
        self.seen = self.seen.plus(gap.holds)

    def finish(self, following: Gap | None = None) -> None:
        """No more records come, or at least not before a gap."""
        if self._run:
            self._end_run(self.seen, following)

    def one_download(self, may_have_resumed: bool) -> Stretch:
        """The download that got furthest, without what it fetched twice. The others lose nothing.

        What stands before the stream's first record and after its last is lost in any case.
        """
        if not self._starts:
            return self.seen
        ranges = pairwise([*self._starts, self._last_record])
        downloads = zip(ranges, [*self._ends, self._last_record], strict=True)
        _, start, stop = max((end.length - a.length, a, b) for (a, b), end in downloads)
        once = self._starts[0].plus(stop.minus(start)).plus(self.seen.minus(self._last_record))
        done = start
        for begun, caught_up in sorted(self._resumed) if may_have_resumed else ():
            if start <= begun and done < caught_up <= stop:
                once, done = once.minus(caught_up.minus(max(begun, done))), caught_up
        return once

    def _note_gap(self, is_break: bool) -> None:
        here = len(self._kept)
        self._gaps[here] = self._gaps.get(here) or (self._last_record if is_break else None)
        if self._after_gap < here:
            first_key = bytes(self._kept[self._after_gap : self._after_gap + KEY])
            self._heads.setdefault(first_key, self._after_gap)
        self._after_gap = here

    def _keep(self, keys: bytes | bytearray) -> None:
        if not self._kept:
            self._heads[bytes(keys[:KEY])] = 0
        self._kept += keys
        self.verdicts += bytes(len(keys) // KEY)
        self._break = None

    def _extend_run(self, key: bytes) -> bool:
        """Add a record to the run, if the longer run has an original too. The earliest counts."""
        at = self._original
        if not self._kept.startswith(key, at + len(self._run)):
            if not self._break:
                return False
            self._searches += 1
            if self._searches > _WHOLE_SEARCHES:
                at = max(at, len(self._kept) - _NEAREST)
            if (at := self._kept.find(self._run + key, at)) < 0:
                return False
        self._original = at
        self._run += key
        return True

    def _end_run(self, place: Stretch, following: bytes | Gap | None) -> None:
        """Give the run its verdict. What follows is a record's key, a gap, or the end."""
        run, self._run = self._run, bytearray()
        reached, size = self._original + len(run), place.length - self._run_start.length
        # A tiny record, or one that comes yet again, is more likely a true duplicate.
        is_natural = size < _SMALLEST_RUN or bytes(run) == following
        if is_natural or not (self._lines_up(reached, following) and self._is_telling(run)):
            self._keep(run)
            return
        self.verdicts += b"\1" * (len(run) // KEY)
        if not self._original:
            self._starts.append(self._run_start)
            self._ends.append(self._before_run)
        is_resumed = self._has_restarted or (self._break and self._break.is_seam and run[KEY:])
        if is_resumed and (cut := self._gaps.get(reached)):
            # It has caught up. New records on the way can only be those that were lost before.
            recovered = (len(self._kept) - reached) * size / len(run)
            if recovered <= 2 * cut.skipped:
                self._resumed.append((cut, place))
        self._note_gap(is_break=False)
        self._break, self._has_restarted = None, True

    def _lines_up(self, reached: int, following: bytes | Gap | None) -> bool:
        """The three rules, in their order."""
        gap = following if isinstance(following, Gap) else None
        if self._break and (self._break.is_seam or not self._original):
            return reached in self._gaps or not isinstance(following, bytes)
        if self._original in self._gaps and (gap or (following and reached in self._gaps)):
            return True
        return bool(gap and (gap.is_break if self._break else gap.is_cut and not self._original))

    def _is_telling(self, run: bytearray) -> bool:
        """In data that repeats itself anyway, some run follows every break, and proves nothing.

        So half of a run's first records must have occurred only once, unless it begins the file
        again after a cut record.
        """
        sample = {bytes(run[at : at + KEY]) for at in range(0, min(len(run), 16 * KEY), KEY)}
        if len(sample) > 1 and self._break and self._break.is_cut and not self._original:
            return True
        self._doubts += 1
        keys = self._kept
        if self._doubts > _WHOLE_SEARCHES:
            keys = keys[max(0, self._original - _NEAREST) : self._original + _NEAREST]
        once = sum(keys.find(key) == keys.rfind(key) for key in sample)
        return 2 * once >= len(sample)
