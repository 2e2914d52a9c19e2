"""Reading source files, which may lie, fail for a while, or sit on bad sectors."""

import errno
import mmap
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import CDLL, addressof, c_char, c_int64, c_size_t, get_errno
from functools import cache, partial
from itertools import pairwise
from typing import Any, Protocol, TypeVar

from tfrecordfs.index.records.framing import HEADER
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.records.window import WINDOW, Blocks

from .attributes import Signature, Stat
from .downloads import download_of

T = TypeVar("T")

PAUSES = (0.0, 0.05, 0.2, 0.75)  # seconds to wait before each attempt
ONCE = PAUSES[:1]
SECTOR = 4096
SUSPECT_MACHINE = "this machine's memory, or its mount of the source, is suspect"

_RWF_NOWAIT, _Vector = 8, c_size_t * 2
_MOST_BAD_SECTORS = 256
_PROGRESS_STEP, _PROGRESS_SECONDS = 16 << 20, 0.1
_FILLER = b"\xa5"  # not zero, which could complete a record that can't in fact be read

_held: dict[str, "SourceFile"] = {}  # by path; see `held_open`


class Reopens(Protocol):
    def reopen(self) -> None: ...


def retry(
    attempt: Callable[[], T],
    file: Reopens | None = None,
    pauses: Sequence[float] = PAUSES,
    is_final: Callable[[OSError], bool] = lambda error: False,
) -> T:
    """The one loop that retries reads. It calls `attempt` until that raises no OSError.

    Between attempts, `file` is opened again in case its descriptor has gone stale. The last error
    is raised when the pauses run out, or as soon as `is_final` says that waiting can't help.
    """
    for pause, following in pairwise([*pauses, None]):
        if pause:
            time.sleep(pause)
        try:
            return attempt()
        except OSError as error:
            if file:
                file.reopen()
            if following is None or is_final(error):
                raise
    raise ValueError("no attempt was allowed")


@cache
def _preadv2() -> Any:
    """From the C library, because `os.preadv` takes no flags in conda's builds of Python."""
    return getattr(CDLL(None, use_errno=True), "preadv2", None)


def open_regular(path: str) -> tuple[int, os.stat_result]:
    """Open a file for reading, without hanging if it has become a FIFO.

    Some FUSE filesystems answer fstat by path, so a file replaced just after we open it would lend
    us its successor's size and mtime. The inode number from before the open shows that.
    """
    for last in (False, False, True):
        before = os.stat(path)
        if not stat.S_ISREG(before.st_mode):
            break
        if (held := _held.get(path)) and held.stat.signature.matches(Stat.of(before).signature):
            return os.dup(held.fd), held.as_opened
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            found = os.fstat(fd)
        except OSError:
            os.close(fd)
            raise
        if stat.S_ISREG(found.st_mode) and (found.st_ino == before.st_ino or last):
            return fd, found
        os.close(fd)
    raise OSError(errno.EINVAL, "not a regular file")


@contextmanager
def held_open(path: str) -> Iterator[None]:
    """Have all who open a path in this process share one descriptor.

    Object-store mounts drop a file from the page cache each time that it is opened. So this is how
    a file is scanned and then read with one download.
    """
    with SourceFile(path) as _held[path]:
        try:
            yield
        finally:
            _held.pop(path, None)


class SourceFile:
    """One open file, as a `ByteSource` of the size it had when opened. Any thread may read.

    Every read has the file's `patches` laid over it.
    """

    def __init__(
        self,
        path: str,
        patches: Patches | None = None,
        opened: tuple[int, os.stat_result] | None = None,
    ) -> None:
        self.patches = Patches() if patches is None else patches
        self.path = path
        self.fd, self.as_opened = opened or open_regular(path)
        self.stat = Stat.of(self.as_opened)
        self.size = self.stat.size
        self.download = download_of(path, self.stat)

    def __enter__(self) -> "SourceFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # It is closed even so. rclone reports an error if the file was replaced while it was open.
        with suppress(OSError):
            os.close(self.fd)

    def duplicate(self) -> "SourceFile":
        return SourceFile(self.path, self.patches, (os.dup(self.fd), self.as_opened))

    def changed(self) -> bool:
        """Whether the file was written to since it was opened."""
        now = os.fstat(self.fd)
        return not self.stat.signature.matches(Signature(now.st_size, now.st_mtime_ns))

    def reopen(self) -> None:
        """Replace a descriptor that may have gone stale, if the path is still the same file."""
        _held.pop(self.path, None)
        with suppress(OSError), SourceFile(self.path) as again:
            if again.stat.signature.matches(self.stat.signature):
                os.dup2(again.fd, self.fd, inheritable=False)

    def is_cached(self, offset: int) -> bool:
        """Whether a byte is in the page cache. Network and FUSE filesystems always answer no."""
        return self._error_without_waiting(offset) == 0

    def is_cold(self) -> bool:
        """Whether it is known not to be in the page cache, going by both its ends."""
        ends = max(0, self.size - 1), 0
        return all(self._error_without_waiting(end) == errno.EAGAIN for end in ends)

    def _error_without_waiting(self, offset: int) -> int:
        byte, preadv2 = c_char(), _preadv2()
        vector = _Vector(addressof(byte), 1)
        got = preadv2(self.fd, vector, 1, c_int64(offset), _RWF_NOWAIT) if preadv2 else 0
        return 0 if got == 1 else get_errno() if got else errno.ENODATA

    def drop_cached(self, offset: int = 0, size: int = 0) -> None:
        """Ask the kernel to drop its copy of a range, or of the whole file."""
        with suppress(OSError):
            os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_DONTNEED)

    def expect_reads_in_order(self) -> None:
        """Ask the kernel to read twice as far ahead."""
        with suppress(OSError):
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if self.download:
            read = partial(self.download.read_into, fetch=self._read_into)
            return self._patched(read, buffer, offset)
        return self._patched(self._read_into, buffer, offset)

    def read_fresh_into(self, buffer: memoryview, offset: int) -> int:
        """Read from the storage itself, not from the page cache."""
        return self._patched(self._read_fresh_into, buffer, offset)

    def _patched(
        self, read: Callable[[memoryview, int], int], buffer: memoryview, offset: int
    ) -> int:
        """What lies under a long patch is not read, because it may be a bad sector."""
        if not self.patches:
            return read(buffer, offset)
        done = 0
        for at, data in self.patches.within(offset, offset + len(buffer)):
            if len(data) > HEADER:
                done += read(buffer[done : at - offset], offset + done) if at > offset + done else 0
                if at > offset + done:
                    break
                done += len(data)
        else:
            done += read(buffer[done:], offset + done) if done < len(buffer) else 0
        self.patches.lay_over(buffer[:done], offset)
        return done

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = min(len(buffer), self.size - offset)
        done = 0
        while done < wanted and (got := os.preadv(self.fd, [buffer[done:wanted]], offset + done)):
            done += got
        return done

    def _read_fresh_into(self, buffer: memoryview, offset: int) -> int:
        skip = offset % SECTOR
        span = -(-(skip + len(buffer)) // SECTOR) * SECTOR
        # The kernel ignores advice about pages that are in use, so O_DIRECT comes first.
        with suppress(OSError), mmap.mmap(-1, span or 1) as aligned, memoryview(aligned) as view:
            direct = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_DIRECT)
            try:
                # Some FUSE filesystems open by path even so, which may be another file by now.
                same = Stat.of(os.fstat(direct)).signature.matches(self.stat.signature)
                if same and os.preadv(direct, [aligned], offset - skip) >= skip + len(buffer):
                    buffer[:] = view[skip : skip + len(buffer)]
                    return len(buffer)
            finally:
                os.close(direct)
        self.drop_cached(offset - skip, span)
        return self._read_into(buffer, offset)

    def read_fresh(self, offset: int, size: int) -> bytes:
        data = memoryview(bytearray(size))
        return bytes(data[: self.read_fresh_into(data, offset)])

    def read_around_holes(self, offset: int, size: int) -> tuple[bytes, list[int]]:
        """As much of a range as can be had, with filler for the rest, and where the filler is.

        A range that fails is halved, down to single sectors, to find those that are bad. What has
        been cut off the file's end is filler too, but is no hole.
        """
        holes: list[int] = []
        end = offset + size
        with suppress(OSError):
            end = max(offset, min(end, os.fstat(self.fd).st_size))

        def salvage(start: int, stop: int) -> bytes:
            if len(holes) <= _MOST_BAD_SECTORS:
                with suppress(OSError):
                    if len(data := self.read_fresh(start, stop - start)) == stop - start:
                        return data
                middle = (start // SECTOR + (stop - 1) // SECTOR + 1) // 2 * SECTOR
                if middle > start:
                    return salvage(start, middle) + salvage(middle, stop)
            holes.append(start)
            self.patches.lay_over(filler := bytearray(_FILLER * (stop - start)), start)
            return bytes(filler)

        return (salvage(offset, end) if end > offset else b"").ljust(size, _FILLER), holes


class RetryingReader:
    """A `ByteSource` for the indexer. It tries again after errors, and steps over bad sectors.

    With `read_twice` it reads past the page cache, and believes only bytes that came back the same
    twice. `healed` says afterwards whether something read badly, and `holes` where sectors are bad.
    """

    def __init__(
        self,
        file: SourceFile,
        read_twice: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        self.size = file.size
        self.holes: set[int] = set()
        self.healed = False
        self._file = file
        self._read_twice = read_twice
        self._progress = progress
        self._unreported, self._reported_at = 0, time.monotonic()
        self._blocks: Blocks | None = None

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = max(0, min(len(buffer), self.size - offset))
        is_due = time.monotonic() > self._reported_at + _PROGRESS_SECONDS
        if self._progress and (is_due or self._unreported >= _PROGRESS_STEP):
            self._progress(self._unreported)
            self._unreported, self._reported_at = 0, time.monotonic()
        self._unreported += wanted
        if not self._read_twice and not self.holes:
            with suppress(OSError):
                if self._file.read_into(buffer, offset) == wanted:
                    return wanted
            self.healed = True
        self._blocks = self._blocks or Blocks(self.size, self._block)
        return self._blocks.read_into(buffer, offset)

    def _block(self, offset: int) -> bytes:
        size = min(WINDOW, self.size - offset)
        readings: list[bytes] = []

        def attempt() -> bytes:
            try:
                if len(data := self._file.read_fresh(offset, size)) < size:
                    raise OSError(errno.EIO, "it ends before its stated size")
            except OSError:
                self.healed = True
                raise
            if not self._read_twice or data in readings:
                return data
            self.healed |= bool(readings)
            readings.append(data)
            raise OSError(errno.EIO, "it reads differently every time")

        if not any(offset <= hole < offset + size for hole in self.holes):
            try:
                return retry(attempt, self._file, (0.0, *PAUSES), lambda _: self._file.changed())
            except OSError as error:
                # Only a steady EIO from an unchanged file looks like a bad sector.
                if readings or error.errno != errno.EIO or self._file.changed():
                    raise
        data, holes = self._file.read_around_holes(offset, size)
        self.holes.update(holes)
        if len(self.holes) > _MOST_BAD_SECTORS or len(self.holes) * SECTOR >= self.size:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return data
