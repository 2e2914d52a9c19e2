"""The limit on stand-ins. Any thread may call."""

import threading
from collections.abc import Callable, Iterable

from tfrecordfs.index.base.text import count
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.readers import Unservable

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

    def require(self, row: Row, stand_ins: int) -> None:
        """Raise `Unservable` unless a shard may have this many in all."""
        own = set_of(row.path)
        others = [each for path, each in self._taken.copy().items() if path != row.path]
        few = max(FREE_RECORDS, FREE_SHARE * row.records, FREE_BYTES * row.records / row.kept)
        is_allowed = stand_ins <= min(few, max(1, row.records // 2))
        if not is_allowed:
            in_set = stand_ins + sum(taken for name, taken in others if name == own)
            is_allowed = in_set <= self._records_in_set(own) * self._percent / 100
        if not is_allowed or stand_ins + sum(taken for _, taken in others) > MOST_STAND_INS:
            damaged = count(stand_ins, "record")
            raise Unservable(f"{damaged} damaged, past the limit on stand-ins (--max-stand-ins)")

    def take(self, row: Row, stand_ins: int) -> None:
        """As `require`, and then count them."""
        with self._lock:
            self.require(row, stand_ins)
            self.note(row, stand_ins)

    def note(self, row: Row, stand_ins: int) -> None:
        self._taken[row.path] = set_of(row.path), stand_ins

    def forget(self, paths: Iterable[str]) -> None:
        """These paths have new versions."""
        for path in paths:
            self._taken.pop(path, None)
