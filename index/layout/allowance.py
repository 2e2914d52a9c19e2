"""The limit on stand-ins for damage that comes after indexing. Any thread may call."""

import threading
from collections.abc import Callable, Iterable

from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.storage.rows import Row

# Whatever the share of its set, a shard may have stand-ins within any one of these three, as long
# as they are no more than half of its records.
FREE_RECORDS = 16
FREE_SHARE = 0.01
FREE_BYTES = 64 << 10
MOST_STAND_INS = 1_000_000  # in all sets together, because each takes about 100 bytes of memory


class Allowance:
    def __init__(self, percent: float, records_in_set: Callable[[str], int]) -> None:
        """`records_in_set` is given the name of a set."""
        self._percent = percent
        self._records_in_set = records_in_set
        self._taken: dict[str, tuple[str, int]] = {}  # by shard: its set, and its stand-ins
        self._lock = threading.Lock()

    def has_room(self, row: Row, stand_ins: int) -> bool:
        """Whether a shard may have this many in all."""
        own = set_of(row.path)
        others = [each for path, each in self._taken.copy().items() if path != row.path]
        few = max(FREE_RECORDS, FREE_SHARE * row.records, FREE_BYTES * row.records / row.kept)
        is_allowed = stand_ins <= min(few, max(1, row.records // 2))
        if not is_allowed:
            in_set = stand_ins + sum(taken for name, taken in others if name == own)
            is_allowed = in_set <= self._records_in_set(own) * self._percent / 100
        return is_allowed and stand_ins + sum(taken for _, taken in others) <= MOST_STAND_INS

    def take(self, row: Row, stand_ins: int) -> bool:
        """As `has_room`, and if so, count them."""
        with self._lock:
            if has_room := self.has_room(row, stand_ins):
                self.note(row, stand_ins)
            return has_room

    def note(self, row: Row, stand_ins: int) -> None:
        self._taken[row.path] = set_of(row.path), stand_ins

    def forget(self, paths: Iterable[str]) -> None:
        """These paths have new versions."""
        for path in paths:
            self._taken.pop(path, None)
