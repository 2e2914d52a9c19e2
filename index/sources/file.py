"""Reading source files, which may lie, fail for a while, or sit on bad sectors."""

import errno
import mmap
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from tfrecordfs.index.records.window import WINDOW, Blocks

from .attributes import Stat

PAUSES = (0.0, 0.05, 0.2, 0.75)  # seconds before each further attempt
SECTOR = 4096
SUSPECT_MACHINE = "this machine's memory, or its mount of the source, is suspect"

_MOST_BAD_SECTORS = 256
_PROGRESS_STEP = 16 << 20
_FILLER = b"\xa5"  # not zero, which could complete a record that can't in fact be read


def attempts() -> Iterator[None]:
    """The bounded back-off."""
    for pause in PAUSES:
        if pause:
            time.sleep(pause)
        yield


def open_regular(path: str) -> tuple[int, Stat]:
    """Open a file for reading, without hanging if it has become a FIFO.

    Some FUSE filesystems answer fstat by path, so a file replaced just after we open it would lend
    us its successor's size and mtime. The inode number from before the open shows that.
    """
    for last in (False, False, True):
        before = os.stat(path)
        if not stat.S_ISREG(before.st_mode):
            break
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            found = Stat.of(os.fstat(fd))
        except OSError:
            os.close(fd)
            raise
        if stat.S_ISREG(found.mode) and (found.inode == before.st_ino or last):
            return fd, found
        os.close(fd)
    raise OSError(errno.EINVAL, "not a regular file")


class SourceFile:
    """One open file, as a `Source` of the size it had when opened. Any thread may read."""

    def __init__(self, path: str, opened: tuple[int, Stat] | None = None) -> None:
        self.path = path
        self.fd, self.stat = opened or open_regular(path)
        self.size = self.stat.size

    def __enter__(self) -> "SourceFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.fd)

    def duplicate(self) -> "SourceFile":
        return SourceFile(self.path, (os.dup(self.fd), self.stat))

    def changed(self) -> bool:
        return Stat.of(os.fstat(self.fd))[:2] != self.stat[:2]

    def reopen(self) -> None:
        """Replace a descriptor that may have gone stale, if the path is still the same file."""
        with suppress(OSError), SourceFile(self.path) as again:
            if again.stat.version == self.stat.version:
                os.dup2(again.fd, self.fd, inheritable=False)

    def forget(self, offset: int = 0, size: int = 0) -> None:
        """Ask the kernel to drop its copy of a range, or of the whole file."""
        with suppress(OSError):
            os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_DONTNEED)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = min(len(buffer), self.size - offset)
        done = 0
        while done < wanted and (got := os.preadv(self.fd, [buffer[done:wanted]], offset + done)):
            done += got
        return done

    def read_fresh_into(self, buffer: memoryview, offset: int) -> int:
        """Read from the storage itself, not from the page cache."""
        skip = offset % SECTOR
        span = -(-(skip + len(buffer)) // SECTOR) * SECTOR
        # The kernel ignores advice about pages that are in use, so O_DIRECT comes first.
        with suppress(OSError), mmap.mmap(-1, span or 1) as aligned, memoryview(aligned) as view:
            direct = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_DIRECT)
            try:
                # Some FUSE filesystems open by path even so, which may be another file by now.
                same = Stat.of(os.fstat(direct)).version == self.stat.version
                if same and os.preadv(direct, [aligned], offset - skip) >= skip + len(buffer):
                    buffer[:] = view[skip : skip + len(buffer)]
                    return len(buffer)
            finally:
                os.close(direct)
        self.forget(offset - skip, span)
        return self.read_into(buffer, offset)

    def read_fresh(self, offset: int, size: int) -> bytes:
        data = memoryview(bytearray(size))
        return bytes(data[: self.read_fresh_into(data, offset)])

    def read_around_holes(self, offset: int, size: int) -> tuple[bytes, list[int]]:
        """As much of a range as can be had, with filler for the rest, and where the filler is."""
        holes: list[int] = []

        def salvage(start: int, stop: int) -> bytes:
            if len(holes) <= _MOST_BAD_SECTORS:
                with suppress(OSError):
                    if len(data := self.read_fresh(start, stop - start)) == stop - start:
                        return data
                middle = (start // SECTOR + (stop - 1) // SECTOR + 1) // 2 * SECTOR
                if middle > start:
                    return salvage(start, middle) + salvage(middle, stop)
            holes.append(start)
            return _FILLER * (stop - start)

        return salvage(offset, offset + size), holes


class Patient:
    """A `Source` for the indexer. It tries again after errors, and steps over bad sectors.

    A `doubting` one reads past the page cache, and believes only what it has read twice.
    """

    def __init__(
        self,
        file: SourceFile,
        doubting: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        self.size = file.size
        self.holes: set[int] = set()
        self.healed = False
        self._file = file
        self._doubting = doubting
        self._progress = progress
        self._untold = 0
        self._blocks: Blocks | None = None

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = max(0, min(len(buffer), self.size - offset))
        self._untold += wanted
        if self._progress and self._untold >= _PROGRESS_STEP:
            self._progress(self._untold)
            self._untold = 0
        if not self._doubting and not self.holes:
            with suppress(OSError):
                if self._file.read_into(buffer, offset) == wanted:
                    return wanted
            self.healed = True
        self._blocks = self._blocks or Blocks(self.size, self._block)
        return self._blocks.read_into(buffer, offset)

    def _block(self, offset: int) -> bytes:
        size = min(WINDOW, self.size - offset)
        failure = OSError(errno.EIO, "it reads differently every time")
        seen: list[bytes] = []
        known_bad = any(offset <= hole < offset + size for hole in self.holes)
        for pause in () if known_bad else (0.0, *PAUSES):
            time.sleep(pause)
            try:
                data = self._file.read_fresh(offset, size)
                if len(data) < size:
                    raise OSError(errno.EIO, "it ends before its stated size")
            except OSError as error:
                failure, self.healed = error, True
                self._file.reopen()
                if self._file.changed():
                    raise
                continue
            if not self._doubting or data in seen:
                return data
            self.healed |= bool(seen)
            seen.append(data)
        if seen or failure.errno != errno.EIO:
            raise failure
        data, holes = self._file.read_around_holes(offset, size)
        self.holes.update(holes)
        if len(self.holes) > _MOST_BAD_SECTORS or len(self.holes) * SECTOR >= self.size:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return data
