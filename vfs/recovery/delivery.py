"""Sees to it that no reader gets part of a record and part of its stand-in. Any thread may call.

Nearly always a segment is checked before any of it goes out, and its stand-ins are then like any
other bytes. But a record may go bad after it was given out, and a reader may hold its start. Such a
stand-in is *exposed*, and one rule covers it: **a read may begin inside it only if that reader has
had its start**. Any other read there gets EIO.

`Guard` has the rule. Its two kinds differ in who may hold old bytes, and so in how they know that
a reader has had the start: `WholeRecords` is for the kernel, and `Cursors` for preloaded readers.
"""

import threading
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable

from tfrecordfs.index.records.framing import HEADER
from tfrecordfs.vfs.read.readers import Reader, Unservable

_MOST_BOUNDS = 1 << 17
_READ_AHEAD = 4 << 20  # how far the kernel's requests may be ahead of the reader
_PATIENCE = 0.5  # seconds; the kernel's requests come a little out of order
_ENDLESS = 1 << 63
_EVERYTHING = bytes(array("Q", [0, _ENDLESS]))

# Drops a range from the kernel's cache, and returns whether it could.
Forget = Callable[[int, int], bool]


class Run:
    """Adjacent records that got their stand-ins together."""

    def __init__(self, start: int, generation: int) -> None:
        self.start = self.stop = start
        self.generation = generation
        self.records = array("Q")  # where each starts
        self.holders: set[WholeRecords] = set()  # who may have been inside it then
        self.is_renewed = False  # the kernel's cache can hold nothing of it but the stand-ins


class Given:
    """The bytes of a file that have gone out to one place."""

    def __init__(self, kept: bytes = b"") -> None:
        self.bounds = array("Q", kept)  # the start and the stop of each range, in order
        self._exposed: dict[Run, bool] = {}

    def add(self, span: range) -> None:
        if span:
            low, high = bisect_left(self.bounds, span.start), bisect_right(self.bounds, span.stop)
            # At an odd position, that end of the span lies in a range that is there already.
            ends = [end for end, at in ((span.start, low), (span.stop, high)) if at % 2 == 0]
            self.bounds[low:high] = array("Q", ends)
        if len(self.bounds) > _MOST_BOUNDS:
            del self.bounds[1:-1]  # to assume too much is safe

    def exposes(self, run: Run) -> bool:
        """Whether any of its old bytes went out. Ask before any of its new bytes are added."""
        if run not in self._exposed:
            at = bisect_right(self.bounds, run.start)
            self._exposed[run] = at % 2 == 1 or at < bisect_left(self.bounds, run.stop)
        return self._exposed[run]


class Delivery:
    """The stand-ins that one version of a shard got while it was served, and who had it before."""

    def __init__(self, size: int, kept: bytes = b"") -> None:
        self.changed = threading.Condition()  # over all of this, and over the state of each guard
        self.generation = 0  # grows with each call of `replace`
        self.runs: list[Run] = []  # in order
        self.to_kernel = Given(kept)
        self.files: set[WholeRecords] = set()
        self._size = size

    def kept(self) -> bytes:
        """What to remember while nobody has the file open. Files that were read whole share it."""
        bounds = self.to_kernel.bounds
        return (
            _EVERYTHING if list(bounds[:2]) in ([0, self._size], [0, _ENDLESS]) else bytes(bounds)
        )

    def replace(self, records: Iterable[range], assign: Callable[[], None]) -> None:
        """Calls `assign`, which gives these records their stand-ins, between two deliveries."""
        with self.changed:
            runs: list[Run] = []
            for record in sorted(records, key=lambda record: record.start):
                if not runs or runs[-1].stop != record.start:
                    runs.append(Run(record.start, self.generation + 1))
                runs[-1].records.append(record.start)
                runs[-1].stop = record.stop
            assign()
            self.generation += 1
            for run in runs:
                run.holders = {file for file in self.files if file.may_be_inside(run)}
                insort(self.runs, run, key=lambda run: run.start)

    def runs_in(self, span: range) -> list[Run]:
        if not (self.runs and span):
            return []
        with self.changed:
            first = bisect_right(self.runs, span.start, key=lambda run: run.stop)
            return self.runs[first : bisect_left(self.runs, span.stop, key=lambda run: run.start)]

    def generation_in(self, span: range) -> int:
        """A number that grows whenever a part of this range gets a stand-in."""
        return max((run.generation for run in self.runs_in(span)), default=0)


class Guard:
    """Stands between one open file of the view and its readers."""

    def __init__(self, reader: Reader, delivery: Delivery, given: Given) -> None:
        self.size = reader.size
        self._reader = reader
        self._delivery = delivery
        self._given = given

    def _read(
        self, buffer: memoryview, offset: int, admit: Callable[[Run, range], bool]
    ) -> tuple[range, list[Run]]:
        """The range that was read, and the exposed runs in it. `admit` has to allow each."""
        delivery = self._delivery
        while True:  # again, if stand-ins were assigned during the read
            generation = delivery.generation
            span = range(offset, offset + self._reader.read_into(buffer, offset))
            with delivery.changed:
                if generation == delivery.generation:
                    exposed = [run for run in delivery.runs_in(span) if self._is_exposed(run)]
                    self._given.add(span)
                    break
        for run in exposed:
            if not admit(run, span):
                raise Unservable(
                    f"the record at byte {run.start:,} is damaged, and a reader may have had "
                    "part of it; read it again from its start"
                )
        return span, exposed

    def _is_exposed(self, run: Run) -> bool:
        return self._given.exposes(run)


class WholeRecords(Guard):
    """A `Reader` for the kernel, which asks for pages, and answers from its cache unseen by us.

    So any page that was ever delivered may still reach any open file. When a file asks for the
    start of an exposed run, the rest is dropped from the cache before that request is answered.
    The run is then *renewed*, and from then on a request for any earlier place shows as well that a
    file is not inside the old record.
    """

    def __init__(self, reader: Reader, delivery: Delivery, forget: Forget) -> None:
        super().__init__(reader, delivery, delivery.to_kernel)
        self._forget = forget
        self._lowest, self._reached = self.size, 0  # of its requests: any start, and the last end
        self._admitted: set[Run] = set()  # this file can meet nothing of them but the stand-ins
        with delivery.changed:
            delivery.files.add(self)
            free = [
                run for run in delivery.runs if self._is_exposed(run) and not self._is_held(run)
            ]
        if free and forget(free[0].start, free[-1].stop):
            self._admitted.update(free)
            for run in free:
                run.is_renewed = True

    def read_into(self, buffer: memoryview, offset: int) -> int:
        try:
            span, _ = self._read(buffer, offset, self._admit)
        except OSError:
            self._reached = 0  # its reader has had an error, so others need not wait for it
            raise
        later = self._delivery.runs_in(range(span.stop, self.size))
        self._admitted.update(run for run in later if run.is_renewed and offset <= run.start)
        self._lowest, self._reached = min(self._lowest, offset), span.stop
        return len(span)

    def may_be_inside(self, run: Run) -> bool:
        return self._lowest <= run.start < self._reached <= run.stop + _READ_AHEAD

    def close(self) -> None:
        with self._delivery.changed:
            self._delivery.files.discard(self)
            self._delivery.changed.notify_all()
        self._reader.close()

    def _is_held(self, run: Run) -> bool:
        """Whether another file has the old start, and could read the new rest from the cache."""
        others = (run.holders & self._delivery.files) - {self}
        return any(file.may_be_inside(run) for file in others)

    def _admit(self, run: Run, span: range) -> bool:
        changed, has_start = self._delivery.changed, span.start <= run.start
        if has_start and run.is_renewed:
            self._admitted.add(run)
        if run in self._admitted:
            return True
        with changed:
            if not has_start:  # the request for that may be on its way
                return changed.wait_for(lambda: run in self._admitted, _PATIENCE)
            if not changed.wait_for(lambda: not self._is_held(run), _PATIENCE):
                return False
            run.holders.discard(self)
            # Later requests must go on before the cache is dropped, which waits for them.
            self._admitted.add(run)
            changed.notify_all()
        if span.stop >= run.stop or self._forget(span.stop, run.stop):
            run.is_renewed = True
            return True
        self._admitted.discard(run)
        return False


class Cursors(Guard):
    """For preloaded readers, which go round the kernel's cache and load most segments themselves.

    Threads, duplicates and children may read one open file at several places at once. So a read has
    had the start of a stand-in only if it goes on from where its descriptor's last read ended.
    """

    def __init__(self, reader: Reader, delivery: Delivery, is_new: bool) -> None:
        """Unless the open file `is_new`, its readers may have had anything."""
        super().__init__(reader, delivery, Given(b"" if is_new else _EVERYTHING))
        self._opened_in = delivery.generation if is_new else 0
        self._users: set[object] = set()  # two are enough to know that there are several
        self._ends: dict[object, int] = {}  # of the reads that ended inside an exposed run

    def note_user(self, user: object, had: range = range(0)) -> None:
        """`had` spans what it has loaded itself. It can't tell us what the others have."""
        with self._delivery.changed:
            self._given.add(had)
            if len(self._users) < 2:
                self._users.add(user)

    def read_into(self, buffer: memoryview, offset: int, descriptor: object) -> tuple[int, bool]:
        """Returns how many bytes were read, and whether any are of an exposed stand-in."""
        goes_on = self._ends.get(descriptor) == offset

        def admit(run: Run, _: range) -> bool:
            """A record and its stand-in have the same header."""
            record = run.records[max(0, bisect_right(run.records, offset) - 1)]
            return goes_on or offset <= record + HEADER

        span, exposed = self._read(buffer, offset, admit)
        if exposed and span.stop < exposed[-1].stop:
            self._ends[descriptor] = span.stop
        else:
            self._ends.pop(descriptor, None)
        return len(span), bool(exposed)

    def _is_exposed(self, run: Run) -> bool:
        is_newer = run.generation > self._opened_in
        return is_newer and (self._given.exposes(run) or len(self._users) > 1)
