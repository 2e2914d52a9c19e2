"""Salvages the records of a stream that can be read only once, in bounded memory."""

import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.classify import snappy
from tfrecordfs.index.classify.diagnoses import DIAGNOSES, HEAD, diagnose
from tfrecordfs.index.records.framing import claimed_length
from tfrecordfs.index.records.inflate import (
    LOOK_BACK,
    Encoding,
    Inflated,
    encoding_of,
    encoding_with_records,
)
from tfrecordfs.index.records.loops import find_header
from tfrecordfs.index.records.patches import MOST_PATCHES, Patches
from tfrecordfs.index.records.scanner import LOOK_AHEAD, Scanner
from tfrecordfs.index.records.segments import Segment, Skip, load
from tfrecordfs.index.records.sifter import Sifter
from tfrecordfs.index.records.tally import Tally
from tfrecordfs.index.records.window import WINDOW, Memory, Window, gather, read
from tfrecordfs.index.restore.reframing import reframe_gaps

_IN_MEMORY = LOOK_AHEAD // WINDOW + 8


class _Backlog:
    """A `ByteSource` over a one-way stream. It keeps what has not been released.

    That is normally a few MiB. A larger record or stretch of damage overflows to a temporary file.
    """

    size = None

    def __init__(self, fetch: Callable[[int], bytes | bytearray]) -> None:
        self.patches = Patches()
        self._fetch = fetch
        self._blocks: dict[int, bytes | bytearray | int] = {}  # or where it is in the overflow
        self._next = 0
        self._ended = False
        self._overflow: IO[bytes] | None = None

    def read_into(self, buffer: memoryview, offset: int) -> int:
        done = gather(buffer, offset, WINDOW, self._block)
        self.patches.lay_over(buffer[:done], offset)
        return done

    def release(self, offset: int) -> None:
        while (first := next(iter(self._blocks), self._next)) < min(
            offset // WINDOW - 1, self._next
        ):
            del self._blocks[first]
        if len(self._blocks) <= _IN_MEMORY and not any(
            isinstance(b, int) for b in self._blocks.values()
        ):
            self.close()

    def close(self) -> None:
        if self._overflow:
            self._overflow.close()
            self._overflow = None

    def _block(self, number: int) -> memoryview:
        while number >= self._next and not self._ended:
            data = self._fetch(self._next * WINDOW)
            self._ended = len(data) < WINDOW
            crowded = len(self._blocks) >= _IN_MEMORY and not self._ended
            self._blocks[self._next] = self._spill(data) if crowded else data
            self._next += 1
        block = self._blocks[number] if number < self._next else b""
        if isinstance(block, int):
            assert self._overflow
            self._overflow.seek(block)
            block = self._overflow.read(WINDOW)
        return memoryview(block)

    def _spill(self, data: bytes | bytearray) -> int:
        try:
            self._overflow = self._overflow or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._overflow.seek(0, 2)
            self._overflow.write(data)
        except OSError as error:
            cause = f"can't hold a large record or stretch of damage: {cause_of(error)}"
            raise Error(tempfile.gettempdir(), cause, "Set TMPDIR to a folder with room.") from None
        return offset


def _identify(head: bytes) -> tuple[Encoding, str]:
    """A stream's encoding and `content`. There is no going back, so its first MiB decides."""
    if claimed_length(head) is not None:
        return "none", ""
    content = snappy.format_of(Memory(head)) or diagnose(head[:HEAD])
    if DIAGNOSES[content].container:
        return "none", content
    encoding = encoding_with_records(head)
    if encoding == "none" and find_header(head) < 0 and content == "unknown":
        encoding = encoding_of(head)  # its records may begin later
    if encoding == "none":
        return encoding, content
    inflated = bytes(read(Inflated(Memory(head), encoding, careful=True), 0, HEAD))
    return encoding, diagnose(inflated) if claimed_length(inflated) is None else ""


class Pipe:
    """The counts are complete once `chunks` has run to its end."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.records = self.restored = self.kept = self.seen = 0
        self.tally = Tally()
        self._raw = _Backlog(lambda _: stream.read(WINDOW))
        # `content` is a key of DIAGNOSES, if the stream does not start with a record.
        self.encoding, self.content = _identify(bytes(read(self._raw, 0, WINDOW)))

    def chunks(self, on_skip: Callable[[Skip], None]) -> Iterator[memoryview]:
        if self.content and DIAGNOSES[self.content].container:
            return
        plain, stream = self._raw, None
        if self.encoding != "none":
            stream = inflated = Inflated(self._raw, self.encoding, careful=True, reach=0)

            def inflate(offset: int) -> bytearray:
                self._raw.release(inflated.raw_offset - LOOK_BACK)
                return read(inflated, offset, WINDOW)

            plain = _Backlog(inflate)
        has_garbage = False

        def is_ruined() -> bool:
            """A fault may show only at the end of the stream, so garbage is taken for one."""
            return bool(stream and (stream.is_ruined or has_garbage))

        def found() -> Iterator[Segment | Skip]:
            nonlocal has_garbage
            for item in self._scan(plain):
                self.seen = item.offset + item[1]
                has_garbage |= isinstance(item, Skip) and bool(read(plain, self.seen, 1))
                yield item

        try:
            sifter = Sifter(plain, is_ruined, lambda: inflated.breaks) if stream else Sifter(plain)
            for item in sifter.sift(found()):
                if isinstance(item, Skip):
                    on_skip(item._replace(decompressed=stream is not None))
                else:
                    yield load(plain, [item])
                plain.release(item.offset)
            self.records, self.kept, self.tally = sifter.records, sifter.kept, sifter.total()
            for fault in stream.outcome()[1] if stream else ():
                self.seen += fault.length
                if not fault.is_only_wrapping:
                    self.tally = self.tally._replace(exact=False)
                on_skip(fault)
        finally:
            plain.close()
            self._raw.close()

    def _scan(self, plain: _Backlog) -> Iterator[Segment | Skip]:
        """Where a gap's framing can be restored, a new scan goes on from the start of that gap."""
        items, window = Scanner(plain).scan(), Window(plain)
        while item := next(items, None):
            gaps = [item] if isinstance(item, Skip) and self.restored < MOST_PATCHES else []
            if patches := list(reframe_gaps(window, gaps)):
                plain.patches.add(patches)
                self.restored += len(patches)
                items, window = Scanner(plain).scan(item.offset), Window(plain)
            else:
                yield item
