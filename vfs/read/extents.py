"""One shard's segments, arranged for finding a byte or a record. Immutable once built."""

from array import array
from bisect import bisect_right

from tfrecordfs.index.records.segments import Segment
from tfrecordfs.index.storage import map_blocks as page
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.index.storage.stores import Store


class Extents:
    """Segment `n` is bytes `starts[n]` to `starts[n + 1]` of the clean stream."""

    def __init__(self, store: Store, entry: Entry) -> None:
        self.starts = array("Q", [0])
        self.offsets = array("Q")  # in the source, after inflating
        self.crcs = array("I")
        self.firsts = array("Q", [0])  # how many records start before each segment
        self._store = store
        self._names = page.page_names(entry.pages)
        self._page_starts: list[int] = []
        self._held: tuple[int, list[Segment]] = (-1, [])
        with store.decoding():
            for data in store.pages(entry):
                self._page_starts.append(len(self.offsets))
                for offset, size, crc, records in page.extents(data):
                    self.starts.append(self.starts[-1] + size)
                    self.firsts.append(self.firsts[-1] + records)
                    self.offsets.append(offset)
                    self.crcs.append(crc)
            if (self.starts[-1], self.firsts[-1]) != (entry.kept, entry.records):
                raise ValueError("a row disagrees with its pages")

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, number: int) -> tuple[int, int, int]:
        """The source offset, size and checksum of a segment."""
        size = self.starts[number + 1] - self.starts[number]
        return self.offsets[number], size, self.crcs[number]

    def pieces_with(self, number: int) -> range:
        """The segment itself, or if it is a piece of a large record, all of that record's."""
        if self.firsts[number] == self.firsts[number + 1]:
            number = self.holding(self.firsts[number] - 1)
        return range(number, min(len(self), bisect_right(self.firsts, self.firsts[number + 1]) - 1))

    def holding(self, record: int) -> int:
        """The segment that a record starts in."""
        return bisect_right(self.firsts, record) - 1

    def segment(self, number: int) -> Segment:
        """With its records, which are read from the index only when they are wanted."""
        which = bisect_right(self._page_starts, number) - 1
        held = self._held
        if held[0] != which:
            with self._store.decoding():
                held = self._held = which, page.segments(self._store.page(self._names[which]))
        return held[1][number - self._page_starts[which]]
