"""The two interfaces of the read path, and the readers of files that have no plan.

A `Reader` fills buffers at any offset. A `Loader` gives whole, verified segments by number, and
`cache.SegmentReader` makes a reader of one.
"""

import errno
from collections.abc import Sequence
from typing import Protocol

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.window import Memory
from tfrecordfs.index.sources.file import SourceFile, retry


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

    def load(self, number: int) -> Bytes:
        raise NotImplementedError

    def would_wait(self, number: int) -> bool:
        """Whether loading a segment would have to wait for storage."""
        return False

    def generation(self) -> int:
        """A number that grows whenever segments that were loaded earlier go out of date."""
        return 0

    def close(self) -> None:
        pass


class Constant(Memory):
    def close(self) -> None:
        pass


class PassThrough:
    """A file that is no shard. There is no checksum for it, but it is never a blend of versions."""

    def __init__(self, file: SourceFile | None, size: int) -> None:
        self.size = size
        self._file = file

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if not (file := self._file):
            raise Unservable("the source file is gone")
        wanted = max(0, min(len(buffer), self.size - offset))

        def attempt() -> int:
            done = file.read_into(buffer[:wanted], offset)
            if file.changed():
                raise Unservable("it changed while open; open it again for the new version")
            if done < wanted:
                raise OSError(errno.EIO, "a short read")
            return done

        return retry(attempt, file, is_final=lambda error: isinstance(error, Unservable))

    def close(self) -> None:
        if self._file:
            self._file.close()
