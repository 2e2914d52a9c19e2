"""Tells which valid records of a damaged stream are copies that its writer never wrote there.

A copy passes its CRCs, so only its place gives it away. Two things make copies, and each has a
class here. Both are given every record in order, as a *key* that stands for its bytes, and both
append one *verdict* for each record to `verdicts`: 1 for a copy, and 0 for a record to keep. They
hold a verdict back while it depends on what comes next. The first record with a key is always kept,
so nothing is lost that occurs only once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

KEY = 8  # bytes

_DEFLATE_WINDOW = 32 << 10
_SMALLEST_RUN = 20  # bytes, with the framing
# Dense damage has very many breaks. After this many searches, only the latest keys are searched.
_WHOLE_SEARCHES, _LATEST = 200, 1024 * KEY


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
        oldest = starts[-1] - _DEFLATE_WINDOW
        self._last_start = {key: start for key, start in last_start.items() if start >= oldest}
        if self._is_ruined():
            self.settle()

    def settle(self) -> None:
        self.verdicts += bytes([self._is_ruined()]) * self._held
        self._held = 0


class Gap(NamedTuple):
    offset: int
    length: int
    is_break: bool  # it may be other than whole records
    is_seam: bool  # it is short enough to be the start of one record and the end of another
    is_cut: bool = False  # it is only the start of a record


class Repeat(NamedTuple):
    """A range that costs nothing, because a download fetched its records twice."""

    start: int
    stop: int
    from_the_beginning: bool
    recovered: int = 0  # records in it that the first download had lost


class Restarts:
    """Finds the copies that a download makes when it starts again and appends.

    That leaves a *run* of records that came before, in the same order. Data can repeat itself too,
    so a run counts only if gaps line up with it, or with its *original*, in one of these ways:

    1. It follows a break, and repeats the file from the start, or the break is a seam. Then it goes
       on to where its original met a gap, or to a gap of its own, or to the end.
    2. Its original follows a gap. It ends at a gap too, or its original does and more records come.
    3. It stands between two breaks, or it repeats the file from the start and is cut.

    It takes KEY bytes of memory for each record.
    """

    def __init__(self) -> None:
        self.verdicts = bytearray()
        self.repeats: list[Repeat] = []
        self._kept = bytearray()  # the keys of the records that were kept; positions count in this
        # By position: the first gap there, and how many bytes were skipped before it.
        self._gaps: dict[int, tuple[Gap, int]] = {}
        self._skipped = 0
        self._heads: dict[bytes, int] = {}  # by key: the first record, and those after gaps
        self._stretch = 0  # the position after the last gap
        self._break: Gap | None = None  # the one before the run, or before the next record
        self._run = bytearray()  # the keys that have no verdict yet
        self._run_start = 0  # the offset of its first record
        self._original = 0  # a position
        self._searches = 0

    def add(self, keys: Sequence[bytes], starts: Sequence[int]) -> None:
        if not (self._run or self._break) and self._kept and self._heads.keys().isdisjoint(keys):
            self._keep(b"".join(keys))
            return
        for key, start in zip(keys, starts, strict=True):
            if self._run and not self._extend_run(key):
                self._end_run(start, key)
            if not self._run:
                self._run_start, self._original = start, self._heads.get(key, 0)
                if not ((self._break or key in self._heads) and self._extend_run(key)):
                    self._keep(key)

    def add_gap(self, gap: Gap) -> None:
        before = self._break if not self._run else None
        if self._run and self._end_run(gap.offset, gap):
            before = gap._replace(is_seam=True)  # the second download goes on after its own damage
        self._gaps.setdefault(here := len(self._kept), (gap, self._skipped))
        self._skipped += gap.length
        if self._stretch < here:
            first_key = bytes(self._kept[self._stretch : self._stretch + KEY])
            self._heads.setdefault(first_key, self._stretch)
        self._stretch = here
        self._break = before or (gap if gap.is_break else None)

    def finish(self, offset: int) -> None:
        if self._run:
            self._end_run(offset, None)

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
                at = max(at, len(self._kept) - _LATEST)
            if (at := self._kept.find(self._run + key, at)) < 0:
                return False
        self._original = at
        self._run += key
        return True

    def _end_run(self, offset: int, following: bytes | Gap | None) -> bool:
        """Returns whether it is a copy. What follows is a record's key, a gap, or the end."""
        run, self._run = self._run, bytearray()
        reached, size = self._original + len(run), offset - self._run_start
        # A tiny record, or one that comes yet again, is more likely a true duplicate.
        is_natural = size < _SMALLEST_RUN or bytes(run) == following
        if is_natural or not (self._lines_up(reached, following) and self._is_telling(run)):
            self._keep(run)
            return False
        self.verdicts += b"\1" * (len(run) // KEY)
        gap, lost_before = self._gaps.get(reached, (None, 0))
        recovered = (len(self._kept) - reached) // KEY
        # New records on the way can only be those that the first download lost.
        could_be_lost = recovered * size / (len(run) // KEY) <= 2 * lost_before
        has_caught_up = gap and gap.is_break and could_be_lost
        began_again = not self._original or (self._break.is_seam if self._break else recovered)
        if gap and has_caught_up and began_again and (run[KEY:] or not self._original):
            self.repeats.append(Repeat(gap.offset, offset, not self._original, recovered))
        elif not self._original:
            self.repeats.append(Repeat(self._run_start, offset, True))
        self._break = None
        return True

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
        once = sum(self._kept.find(key) == self._kept.rfind(key) for key in sample)
        return 2 * once >= len(sample)
