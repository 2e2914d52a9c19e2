"""Sees to it that no reader gets part of a record and part of its stand-in. Any thread may call.

The kernel asks for pages, not records, and answers from its cache without telling us. So when a
record is found damaged, any page of it that we have ever delivered may still reach a reader. Such a
record is *exposed*. An open file gets the stand-in of an exposed record only by asking for its
start, and the rest is then dropped from the kernel's cache before that request is answered. A file
that asks for a later part first may already have the old start, so it gets EIO. Once the cache is
rid of the old record, a request for any earlier place shows as well that a file is not inside it.

Nearly always a record is not exposed, because its segment is checked before any of it goes out.
"""

import threading
from collections.abc import Callable, Iterable

from tfrecordfs.vfs.read.readers import Reader, Unservable

EVERYTHING = -1  # as a set of cells

_MOST_CELLS = 1 << 16
_PAGE_BITS = 12
_READ_AHEAD = 4 << 20  # how far the kernel's requests may be ahead of the reader
_PATIENCE = 0.5  # seconds; the kernel's requests come a little out of order

# Drops a range from the kernel's cache, and returns whether it could.
Forget = Callable[[int, int], bool]


class Delivery:
    """What has gone out of one version of a shard, and which stand-ins have come too late."""

    def __init__(self, size: int, cells: int) -> None:
        self.changed = threading.Condition()  # guards all of this, and the files' `span`
        self.cells = cells  # a bit for each page that was delivered, or for several in a large file
        self.generation = 0  # grows with each new stand-in
        self.files: set[WholeRecords] = set()
        # By each exposed record's range: the open files that may be in the middle of it.
        self.exposed: dict[range, set[WholeRecords]] = {}
        self.renewed: set[range] = set()  # those of which the cache can hold only the stand-in
        self._shift = max(_PAGE_BITS, (size // _MOST_CELLS).bit_length())
        self._all = self._cells_of(range(size))

    def note(self, delivered: range) -> None:
        if self.cells != EVERYTHING:
            self.cells |= self._cells_of(delivered)
            if self.cells == self._all:
                self.cells = EVERYTHING  # which takes no room while nobody has the file open

    def replace(self, records: Iterable[range], assign: Callable[[], None]) -> None:
        """Calls `assign`, which gives these records their stand-ins, between two deliveries."""
        with self.changed:
            assign()
            self.generation += 1
            self.exposed = self.exposed | {
                record: {file for file in self.files if file.may_be_inside(record)}
                for record in records
                if self.cells & self._cells_of(record)
            }

    def is_held(self, record: range, but: "WholeRecords") -> bool:
        """Whether another file could read the rest of a stand-in from the kernel's cache."""
        others = (self.exposed[record] & self.files) - {but}
        return any(file.may_be_inside(record) for file in others)

    def _cells_of(self, span: range) -> int:
        first, last = span.start >> self._shift, span.stop - 1 >> self._shift
        return (1 << last - first + 1) - 1 << first if span else 0


class WholeRecords:
    """A `Reader` of a shard that may get stand-ins."""

    def __init__(self, reader: Reader, delivery: Delivery, forget: Forget) -> None:
        self.size = reader.size
        self._reader = reader
        self._delivery = delivery
        self._forget = forget
        self._lowest, self._reached = self.size, 0  # of its requests: any start, and the last end
        with delivery.changed:
            delivery.files.add(self)
            free = [record for record in delivery.exposed if not delivery.is_held(record, self)]
        # The exposed records of which this file can meet nothing but the stand-in.
        self._safe: set[range] = set()
        if free and forget(min(each.start for each in free), max(each.stop for each in free)):
            self._safe.update(free)
            delivery.renewed.update(free)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        try:
            return self._read_into(buffer, offset)
        except OSError:
            self._reached = 0  # its reader has had an error, so others need not wait for it
            raise

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        delivery = self._delivery
        while True:  # again, if stand-ins were assigned during the read
            generation = delivery.generation
            given = range(offset, offset + self._reader.read_into(buffer, offset))
            with delivery.changed:
                if generation == delivery.generation:
                    delivery.note(given)
                    break
        for record in delivery.exposed:
            if offset <= record.start and record in delivery.renewed:
                self._safe.add(record)
            elif record.start < given.stop and offset < record.stop and record not in self._safe:
                self._admit(record, given)
        self._lowest, self._reached = min(self._lowest, offset), given.stop
        return len(given)

    def may_be_inside(self, record: range) -> bool:
        return self._lowest <= record.start < self._reached <= record.stop + _READ_AHEAD

    def close(self) -> None:
        with self._delivery.changed:
            self._delivery.files.discard(self)
            self._delivery.changed.notify_all()
        self._reader.close()

    def _admit(self, record: range, given: range) -> None:
        delivery, from_its_start = self._delivery, given.start <= record.start

        def may_have_it() -> bool:
            return not delivery.is_held(record, self) if from_its_start else record in self._safe

        with delivery.changed:
            if allowed := delivery.changed.wait_for(may_have_it, _PATIENCE):
                delivery.exposed[record].discard(self)
                # Later requests must go on before the cache is dropped, which waits for them.
                self._safe.add(record)
                delivery.changed.notify_all()
        if allowed and from_its_start:
            allowed = given.stop >= record.stop or self._forget(given.stop, record.stop)
            if allowed:
                delivery.renewed.add(record)
            else:
                self._safe.discard(record)
        if not allowed:
            raise Unservable(
                f"the record at byte {record.start:,} is damaged, and a reader may have had "
                "part of it; read it again from its start"
            )
