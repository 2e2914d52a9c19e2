"""Tells which valid records of a damaged stream are copies that its writer never wrote there.

A copy passes its CRCs, so only its place gives it away. Two things make copies, and each has a
class here. Both are given every record in order, as a *key* that is a hash of its bytes, and both
append one *verdict* for each record to `verdicts`: 1 for a copy, and 0 for a record to keep. They
hold a verdict back while it depends on what comes next. The first record with a key is always kept,
so nothing is lost that occurs only once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

KEY = 8  # bytes

_DEFLATE_WINDOW = 32 << 10
_PATIENCE = 10_000  # new records that may stand between two parts of one repeat
_SMALLEST_RUN = 20  # bytes, with the framing
_LONGEST_SEAM = 16 << 20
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


class Restart(NamedTuple):
    """A download broke off at `start`, began again, and had got as far once more at `stop`."""

    start: int
    stop: int
    from_the_beginning: bool


class Restarts:
    """Finds the copies that a download makes when it starts again and appends.

    That leaves a *break*, which is a gap of other than whole records, and then a *run* of records
    that came before, in the same order. A run is a copy if it goes on to a place where the stream
    broke off earlier, or until it breaks off itself. It takes KEY bytes of memory for each record.
    """

    def __init__(self) -> None:
        self.verdicts = bytearray()
        self.found: list[Restart] = []
        self._kept = bytearray()  # the keys of the records that were kept; positions count in this
        self._gaps: set[int] = set()  # the positions at which there was a gap
        self._break = (0, 0)  # the position and offset that a download would have to get back to
        self._watch = 0  # for how many more new records a run may begin
        self._run = bytearray()  # the keys that have no verdict yet
        self._run_from = 0  # the position of their equals
        self._run_start = 0  # the offset of its first record
        self._is_after_junk = False  # whether the break is too long to be two parts of records
        self._searches = 0

    def add(self, keys: Sequence[bytes], starts: Sequence[int]) -> None:
        for number, key in enumerate(keys):
            if self._run:
                if self._extend_run(key):
                    continue
                self._end_run(starts[number], key)
            if not self._watch:
                self._keep(b"".join(keys[number:]))
                return
            self._run_start = starts[number]
            if not self._extend_run(key):
                self._keep(key)

    def add_gap(self, offset: int, length: int, is_break: bool) -> None:
        """The end of the stream is a gap too."""
        if self._run:
            self._end_run(offset, None)
        self._gaps.add(len(self._kept))
        if is_break and not self._watch:
            self._break, self._watch = (len(self._kept), offset), 1
            self._is_after_junk = length > _LONGEST_SEAM

    def _keep(self, keys: bytes | bytearray) -> None:
        self._kept += keys
        self.verdicts += bytes(len(keys) // KEY)
        self._watch = max(0, self._watch - len(keys) // KEY)

    def _extend_run(self, key: bytes) -> bool:
        """Add a record to the run, if the longer run has an equal too. The earliest one counts."""
        at = self._run_from if self._run else 0
        if not self._kept.startswith(key, at + len(self._run)):
            self._searches += 1
            if self._searches > _WHOLE_SEARCHES:
                at = max(at, len(self._kept) - _LATEST)
            if (at := self._kept.find(self._run + key, at)) < 0:
                return False
        self._run_from = at
        self._run += key
        return True

    def _end_run(self, offset: int, following: bytes | None) -> None:
        """`following` is the key of the next record, or None if the run has broken off."""
        run, self._run = self._run, bytearray()
        reached = self._run_from + len(run)
        # A tiny record, or one that comes yet again, is more likely a true duplicate.
        is_natural = offset - self._run_start < _SMALLEST_RUN or bytes(run) == following
        # A download that goes on from too early leaves no more than parts of two records between.
        is_natural |= bool(self._run_from) and self._is_after_junk
        if is_natural or (following and reached not in self._gaps) or not self._is_telling(run):
            self._keep(run)
            return
        self.verdicts += b"\1" * (len(run) // KEY)
        if reached < self._break[0]:  # one of the two downloads has lost something on the way
            self._watch = _PATIENCE
            return
        self._watch = 0
        if len(run) > KEY or not self._run_from:  # one record alone may be a true duplicate
            self.found.append(Restart(self._break[1], offset, not self._run_from))

    def _is_telling(self, run: bytearray) -> bool:
        """In data that repeats itself anyway, some run follows every break, and proves nothing."""
        sample = {bytes(run[at : at + KEY]) for at in range(0, min(len(run), 16 * KEY), KEY)}
        if len(sample) > 1 and not self._run_from:
            return True
        return any(self._kept.find(key) == self._kept.rfind(key) for key in sample)
