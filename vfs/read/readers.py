"""The two interfaces of the read path, and the error that ends a read.

A `Reader` fills buffers at any offset. A `Loader` gives whole, verified segments by number, and
`cache.SegmentReader` makes a reader of one.
"""

import errno
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.window import Memory


class Unservable(OSError):
    """Bytes that can't be had, however long we try. The reader gets EIO, and the log says why."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EIO, message)


class Reader(Protocol):
    """An open file of the view. It fills every request to the end of the file, or raises."""

    @property
    def size(self) -> int: ...

    def read_into(self, buffer: memoryview, offset: int) -> int: ...

    def close(self) -> None: ...


class Loader:
    """Segment `n` is bytes `starts[n]` to `starts[n + 1]`. Any thread may load."""

    starts: Sequence[int]
    sequential = False  # whether loading is cheap only in order
    loads_ahead = True  # whether segments are worth loading before they are asked for
    record_size = 0  # the mean, if `load_part` is worth trying for a reader that goes in order

    def load(self, number: int) -> Bytes:
        raise NotImplementedError

    def load_part(self, number: int, start: int, stop: int) -> Bytes | None:
        """A range of a segment, verified by its own records. None if it takes a whole `load`."""
        return None

    def is_at_hand(self, number: int, stop: int) -> bool:
        """Whether `load_part` up to there needs only memory, so that it can't hang."""
        return False

    def would_wait(self, number: int) -> bool:
        """Whether loading a segment would have to wait for storage."""
        return False

    def is_costly(self, number: int) -> bool:
        """Whether loading a segment again would take more than a copy from the page cache."""
        return False

    def generation(self, number: int) -> int:
        """A number that grows whenever earlier loads of a segment go out of date."""
        return 0

    def close(self) -> None:
        pass


class Constant(Memory):
    def close(self) -> None:
        pass


class Refused(NamedTuple):
    """A `Reader` of which every read fails."""

    size: int
    cause: str

    def read_into(self, buffer: memoryview, offset: int) -> int:
        raise Unservable(self.cause)

    def close(self) -> None:
        pass
