"""Loads a shard's records with their stand-ins, and gives one to each record that is found lost.

Once a record has a stand-in it keeps it, for every reader, for as long as this version of the shard
is served. The finished segment is pinned on disk, so that it stays the same whatever its donors do.
With no room there, it is put together again for each read. Any thread may load.
"""

import threading
from collections.abc import Collection
from contextlib import suppress

from tfrecordfs.index.base.text import count
from tfrecordfs.index.layout.donors import Donors
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.vfs.read.readers import Loader, Unservable

from .chain import Lost, OpenShard, Recovery


class StandInLoader(Loader):
    def __init__(self, below: Loader, shard: OpenShard, recovery: Recovery) -> None:
        """`below` loads the records as they were indexed, or raises `Lost`."""
        self._origin, self._damage = shard
        assert self._damage.layout.records is not None
        self.starts, self.sequential = below.starts, below.sequential
        self.record_size = below.record_size
        self._is_served = False
        self._below = below
        self._recovery = recovery
        self._records = self._damage.layout.records
        self._donors = Donors(self._records, self._read_for_donors)  # under the damage's lock
        self._lock = threading.Lock()  # held while a large record is checked
        self._promised: set[int] = set()  # large records that this reader may have a part of

    def load(self, number: int) -> Bytes:
        parts = self._records.segments_with(number)
        if len(parts) > 1 and self._damage.layout.replaceable:
            self._check_large_record(number, parts)
        data = self._load_part(number, parts)
        if self._is_served and self._damage.unannounced:
            self.serve()
        return data

    def load_part(self, number: int, start: int, stop: int) -> Bytes | None:
        is_plain = len(self._records.segments_with(number)) == 1
        if is_plain and number not in self._damage.layout.stand_ins:
            return self._below.load_part(number, start, stop)
        return None

    def serve(self) -> None:
        """Stand-ins are announced from now on. Those of an open that fails its check never are."""
        self._is_served = True
        with suppress(IndexError):  # another thread has taken the last
            while self._damage.unannounced:
                self._recovery.announce(self._damage.layout.row, self._damage.unannounced.pop(0))

    def is_at_hand(self, number: int, stop: int) -> bool:
        return self._below.is_at_hand(number, stop)

    def would_wait(self, number: int) -> bool:
        return self._below.would_wait(number)

    def is_costly(self, number: int) -> bool:
        return self._below.is_costly(number)

    def generation(self, number: int) -> int:
        return self._damage.delivery.generation_in(range(*self.starts[number : number + 2]))

    def close(self) -> None:
        self._below.close()
        del self._donors  # it refers back to us, and would wait for the garbage collector

    def _check_large_record(self, number: int, parts: range) -> None:
        """A record can't be replaced once part of it is out, so all of it is checked first.

        That is done again whenever the reader comes back to its start.
        """
        first, damage = parts.start, self._damage
        with self._lock:
            is_due = number == first or first not in self._promised
            try:
                for part in parts if is_due and not damage.replaced(first) else ():
                    self._below.load(part)
            except Lost:
                if self._origin.is_replaced:
                    raise
                with damage.lock:
                    self._assign(first, {self._records.firsts[first]})
            self._promised.add(first)

    def _load_part(self, number: int, parts: range) -> Bytes:
        damage, first = self._damage, parts.start
        if kept := self._kept(number):
            return kept
        rest: Bytes = b""
        missing: Collection[int] = ()
        replaced = damage.replaced(first)
        try:
            if len(replaced) < self._records.firsts[first + 1] - self._records.firsts[first]:
                rest = self._below.load(number)
        except Lost as lost:
            if not (damage.layout.replaceable and lost.missing):
                raise
            rest, missing = lost.rest, lost.missing
        if not (missing or damage.replaced(first)):
            return rest
        with damage.lock:
            if kept := self._kept(number):  # another reader was quicker
                return kept
            if rest and len(parts) == 1:
                self._donors.know(number, rest, {*missing, *damage.replaced(first)})
            self._assign(first, missing)
            return self._finish(number, parts, rest)

    def _kept(self, number: int) -> memoryview | None:
        return kept.read() if (kept := self._damage.kept.get(number)) else None

    def _assign(self, number: int, missing: Collection[int]) -> None:
        """Give stand-ins to all the missing records of a segment, or to none."""
        damage, allowance = self._damage, self._recovery.allowance
        layout = damage.layout
        if not (needs := set(missing) - damage.replaced(number)):
            return
        total = layout.count_new_stand_ins() + len(needs)
        damage.unmended.add(number)
        past = f"{count(total, 'record')} damaged, past the limit on stand-ins (--max-stand-ins)"
        if not allowance.has_room(layout.row, total):
            raise Unservable(past)
        if (chosen := self._donors.choose(layout, number, needs)) is None:
            raise Unservable(f"record {min(needs)} is damaged, and no stand-in fits")
        if not allowance.take(layout.row, total):
            raise Unservable(past)
        damage.unmended.discard(number)
        at, places = self.starts[number], self._records.places(number)
        damage.delivery.replace(
            [range(at + start, at + stop) for record, start, stop in places if record in needs],
            lambda: setattr(damage, "layout", layout.with_stand_ins(chosen)),
        )
        damage.unannounced.append(chosen)

    def _finish(self, number: int, parts: range, rest: Bytes) -> Bytes:
        """Put a segment together, and keep it. The parts of a large record are made at once."""
        damage, first = self._damage, parts.start
        if (data := self._donors.lay_over(damage.layout.stand_ins[first], first, rest)) is None:
            raise Unservable("the donor of a stand-in is damaged too")

        def part(each: int) -> memoryview:
            start, stop = (self.starts[n] - self.starts[first] for n in (each, each + 1))
            return memoryview(data)[start:stop]

        for each in parts:
            if kept := self._recovery.disk.keep(part(each)):
                damage.kept[each] = kept
        return bytes(part(number))

    def _read_for_donors(self, number: int) -> Bytes:
        """An outage is waited out, so that it has no say in which donor is chosen."""
        if self._damage.layout.record_map is None:
            return self._below.load(number)
        offset, size, _ = self._records[number]
        while True:
            with suppress(OSError):
                return self._origin.read(offset, size)
            if not self._recovery.outages.outlast(self._origin.path, offset, size):
                return b""
