"""Sees to it that no preloaded reader gets part of a record and part of its stand-in.

What a lease gives goes around the kernel's cache, so `delivery` has nothing to guard here. But an
open file may be read at several places at once, by threads, duplicates or children. A stand-in is
*fragile* if any of them may have had the old record. A read may then begin inside it only at the
start of a record, or where that descriptor's last read ended. Any thread may call.
"""

from bisect import bisect_right

from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.view.opener import Inside


class Exposure:
    def __init__(self, inside: Inside, is_new: bool) -> None:
        """Unless the open file `is_new`, its readers may have had anything."""
        self._reader = inside.reader
        self._plan, _, self._damage = inside.shard
        self._changed = self._damage.delivery.changed  # held for all that follows
        self._older = set(self._stand_ins(0, self._reader.size) if is_new else ())  # than the file
        self._untouched: dict[range, bool] = {}  # for each newer one, when it was first met
        self._had = range(0 if is_new else self._reader.size)  # spans all that readers have had
        self._users: set[object] = set()  # two are enough to know that there are several
        self._ends: dict[object, int] = {}  # of the reads that ended inside a fragile stand-in

    def note_user(self, user: object) -> None:
        """Each may load segments without our knowing, and can tell us only of its own."""
        with self._changed:
            if len(self._users) < 2:
                self._users.add(user)

    def read_into(
        self, buffer: memoryview, offset: int, descriptor: object, had: range
    ) -> tuple[int, bool]:
        """Returns how many bytes were read, and whether any are fragile."""
        while True:  # again, if stand-ins were assigned during the read
            generation = self._damage.delivery.generation
            given = range(offset, offset + self._reader.read_into(buffer, offset))
            with self._changed:
                if generation == self._damage.delivery.generation:
                    self._had = _span(self._had, had)
                    fragile = [*filter(self._is_fragile, self._stand_ins(offset, given.stop))]
                    self._had = _span(self._had, given)
                    goes_on = self._ends.pop(descriptor, None) == offset
                    break
        is_inside = any(run.start < offset < run.stop for run in fragile)
        if is_inside and not goes_on and not self._starts_a_record(offset):
            raise Unservable(
                f"the record around byte {offset:,} is damaged, and a reader may have had "
                "part of it; read it again from its start"
            )
        if any(given.stop < run.stop for run in fragile):
            self._ends[descriptor] = given.stop
        return len(given), bool(fragile)

    def _is_fragile(self, run: range) -> bool:
        if run in self._older:
            return False
        is_untouched = run.stop <= self._had.start or self._had.stop <= run.start
        return not self._untouched.setdefault(run, is_untouched) or len(self._users) > 1

    def _stand_ins(self, start: int, stop: int) -> list[range]:
        """The runs of adjacent stand-ins that have bytes in a range."""
        found, records = self._damage.stand_ins, self._plan.record_map
        if not found or records is None or start >= stop:
            return []
        starts = records.starts
        first = records.segments_with(bisect_right(starts, start) - 1).start
        runs = (
            range(starts[number] + run.start, starts[number] + run.stop)
            for number in range(first, bisect_right(starts, stop - 1))
            for patch in found.get(number, ())
            for run in patch.runs
        )
        return [run for run in runs if run.start < stop and start < run.stop]

    def _starts_a_record(self, offset: int) -> bool:
        records = self._plan.record_map
        assert records is not None
        number = bisect_right(records.starts, offset) - 1
        in_source = offset - records.starts[number] + records.offsets[number]
        return any(at == in_source for at, _, _ in records.segment(number).records())


def _span(one: range, other: range) -> range:
    if not (one and other):
        return one or other
    return range(min(one.start, other.start), max(one.stop, other.stop))
