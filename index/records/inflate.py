"""A gzip or zlib file as a `ByteSource` of its inflated bytes, in bounded memory. One thread each.

There are two engines. ISA-L is fast, but only goes forward, and only through an undamaged stream.
zlib-ng takes over for everything else: its state can be copied, which gives checkpoints to seek
back to, and a way to recover the last bytes before an error. For a given file the careful engine
always yields the same bytes, so the indexer and the mount agree on offsets, damage or not.
"""

import re
from copy import copy
from typing import Any, Literal

from .framing import claimed_length
from .loops import find_header
from .patches import INFLATED, Patches
from .segments import Reason, Skip
from .window import WINDOW, ByteSource, Memory, gather, read

Encoding = Literal["none", "gzip", "zlib"]

GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03"
ZLIB_HEADER = b"\x78\x9c"
LOOK_BACK = 1 << 20  # how far a damaged member may have run into the next before it failed

_BLOCK = 1 << 18
_FEED = 1 << 16
_LEAN = 1 << 15  # in place of both of those
WBITS = {"gzip": 31, "zlib": 15}
_GZIP_MEMBER = re.compile(rb"\x1f\x8b\x08[\x00-\x1f]")
_SPREAD_CHECKPOINTS = 32
_MOST_SKIPS = 10_000
_PADDING = 8
_FIRST_BYTES = 32


class StreamDamaged(Exception):
    """The fast engine met something that needs the careful one."""


def encoding_of(head: bytes | bytearray) -> Encoding:
    """What a stream that starts so would be. A plain shard can start the same way."""
    if _GZIP_MEMBER.match(head):
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and not head[1] & 0x20:
        return "none" if (head[0] << 8 | head[1]) % 31 else "zlib"
    return "none"


def encoding_with_records(head: bytes) -> Encoding:
    """The encoding under which `head` shows a record, even if its magic number is gone.

    Deflate stores what it can't shrink, so a header in the bytes as they are settles nothing. But
    it does outweigh a member further on, which may be a payload.
    """
    for encoding in ("gzip", "zlib"):
        stream = Inflated(Memory(head), encoding, careful=True)
        found = find_header(read(stream, 0, WINDOW))
        starts_so = encoding_of(head) == encoding or (found == 0 and 0 not in stream.breaks)
        if found >= 0 and (starts_so or find_header(head) < 0):
            return encoding
    return "none"


class _Cursor:
    """A position in the stream, with all that is needed to go on from it."""

    def __init__(self, raw: ByteSource, encoding: Encoding, careful: bool, block: int) -> None:
        if careful:
            from zlib_ng import zlib_ng as engine
        else:
            from isal import isal_zlib as engine  # type: ignore[no-redef]
        self._engine: Any = engine
        self._raw = raw
        self._encoding = encoding
        self._careful = careful
        self._block_size = block
        # zlib has no magic number to search for. But a download that began again has the file's
        # own first bytes once more.
        first_bytes = re.escape(bytes(read(raw, 0, _FIRST_BYTES)).ljust(_FIRST_BYTES))
        self._member_start = _GZIP_MEMBER if encoding == "gzip" else re.compile(first_bytes)
        self.block = 0
        self.members = 0
        self.skips: tuple[Skip, ...] = ()
        self.ended = False
        self.is_ruined = False
        self.breaks: tuple[int, ...] = ()
        self._begin(0)
        if encoding_of(read(raw, 0, 4)) != encoding:
            stock = GZIP_HEADER if encoding == "gzip" else ZLIB_HEADER
            self._skip(0, len(stock), Reason.BAD_STREAM_HEADER)
            self._inflater.decompress(stock)
            self.offset = len(stock)

    def clone(self) -> "_Cursor":
        twin = copy(self)
        twin._inflater = None if self.ended else self._inflater.copy()
        return twin

    def next_block(self) -> bytes:
        parts, room = [], self._block_size
        while room and not self.ended:
            faults = len(self.skips)
            parts.append(self._step(room))
            room -= len(parts[-1])
            if len(self.skips) > faults:
                self.breaks += ((self.block + 1) * self._block_size - room,)
        self.block += 1
        return b"".join(parts)

    def _begin(self, offset: int) -> None:
        self.offset = self._member = offset
        self.members += 1
        self._feed = min(_FEED, self._block_size)
        self._failure: str | None = None
        self._inflater: Any = self._engine.decompressobj(WBITS[self._encoding])

    def _step(self, room: int) -> bytes:
        """Inflate up to `room` bytes. The result may be empty although the stream goes on."""
        data = read(self._raw, self.offset, self._feed)
        before = self._inflater.copy() if self._careful else None
        try:
            output: bytes = self._inflater.decompress(data, room)
        except self._engine.error as error:
            if before is None:
                raise StreamDamaged from error
            # A failed call returns nothing, so close in on the byte that it fails at.
            self._inflater = before
            self._failure = str(error)
            if self._feed:
                self._feed //= 2
            else:
                self._give_up(self._failure)
            return b""
        if self._inflater.eof:
            self.offset += len(data) - len(self._inflater.unused_data)
            self._after_member()
        else:
            self.offset += len(data) - len(self._inflater.unconsumed_tail)
            if not data and not output:
                self._give_up(self._failure)
        return output

    def _after_member(self) -> None:
        following = read(self._raw, self.offset, 4)
        if not following:
            self.ended = True
        elif encoding_of(following) == self._encoding:
            self._begin(self.offset)
        else:
            self._move_on(Reason.TRAILING_DATA, self.offset)

    def _give_up(self, failure: str | None) -> None:
        if failure is None:
            reason = Reason.UNCLOSED_STREAM
        elif "data check" in failure or "length check" in failure:
            reason = Reason.BAD_TRAILER
        else:
            reason = Reason.BAD_DEFLATE
        # Zeros where the rest of a file should be are valid deflate data, and so give no failure.
        is_padded = not any(read(self._raw, max(0, self.offset - _PADDING), _PADDING))
        self._move_on(reason, max(self._member + 1, self.offset - LOOK_BACK))
        self.is_ruined |= failure is not None or is_padded or not self.ended

    def _move_on(self, reason: Reason, search_from: int) -> None:
        if not self._careful:
            raise StreamDamaged
        at, found = self._next_member(search_from)
        start = min(self.offset, at)
        self._skip(start, at - start, reason)
        if found:
            self._begin(at)
        else:
            self.ended = True

    def _skip(self, offset: int, length: int, reason: Reason) -> None:
        if not self._careful:
            raise StreamDamaged
        if len(self.skips) < _MOST_SKIPS:
            self.skips += (Skip(offset, length, reason),)

    def _next_member(self, at: int) -> tuple[int, bool]:
        """Where the next member starts, and True; or the end of the file, and False."""
        while True:
            data = read(self._raw, at, _FEED + _FIRST_BYTES)
            for match in self._member_start.finditer(data):
                if self._starts_member(at + match.start()):
                    return at + match.start(), True
            if len(data) < _FEED + _FIRST_BYTES:
                return at + len(data), False
            at += _FEED

    def _starts_member(self, at: int) -> bool:
        trial = self._engine.decompressobj(WBITS[self._encoding])
        try:
            output = trial.decompress(read(self._raw, at, 4096), 256)
        except self._engine.error:
            return False
        # In bytes already inflated, a member is more likely some record's payload.
        return claimed_length(output) is not None if at < self.offset else bool(output)


class Inflated:
    """Going forward is linear. Going back starts again from the nearest checkpoint."""

    size = None

    def __init__(
        self,
        raw: ByteSource,
        encoding: Encoding,
        careful: bool,
        reach: int = 4,
        lean: bool = False,
        patches: Patches | None = None,
    ) -> None:
        """`reach` is how many MiB behind the cursor stay cheap to return to.

        A `lean` one is a little slower, and holds far less between two reads. It is only for
        undamaged streams, because it may give up on damage at another byte than the indexer did.
        `patches` are the shard's. Those that are not for the inflated bytes are left to `raw`.
        """
        self._raw = raw
        self._encoding = encoding
        self._careful = careful
        self._patches = patches
        self._block_size = _LEAN if lean else _BLOCK
        self._most_recent = max(1, reach // 4)
        self._blocks_a_mib = WINDOW // self._block_size
        self._reach = reach * self._blocks_a_mib
        self._cursor = _Cursor(raw, encoding, careful, self._block_size)
        self._checkpoints: dict[int, _Cursor] = {}
        self._stride = self._blocks_a_mib
        self._recent: dict[int, memoryview] = {}
        self._last: _Cursor | None = None

    def read_into(self, buffer: memoryview, offset: int) -> int:
        done = gather(buffer, offset, self._block_size, self._block)
        if self._patches:
            self._patches.lay_over(buffer[:done], INFLATED + offset)
        return done

    def outcome(self) -> tuple[int, tuple[Skip, ...]]:
        """How many members the file has, and what is wrong with its compression."""
        self._block(1 << 62)
        assert self._last
        return self._last.members, self._last.skips

    @property
    def is_ruined(self) -> bool:
        """Whether some of the bytes so far may have been made up from damaged deflate data."""
        return (self._last or self._cursor).is_ruined

    @property
    def breaks(self) -> tuple[int, ...]:
        """The offsets so far, after inflating, at which a member ended in a fault."""
        return (self._last or self._cursor).breaks

    @property
    def raw_offset(self) -> int:
        return self._cursor.offset

    def _block(self, number: int) -> memoryview:
        if number in self._recent:
            return self._recent[number]
        if self._last and number >= self._last.block:
            return memoryview(b"")
        self._rewind_for(number)
        try:
            while self._cursor.block <= number and not self._cursor.ended:
                self._advance()
        except BaseException:
            # The cursor is now part of the way through a block, and can't be used again. With
            # this position, the next call starts from a checkpoint.
            self._cursor.block = 1 << 63
            raise
        if self._cursor.ended:
            self._last = self._cursor
        return self._recent.get(number, memoryview(b""))

    def _rewind_for(self, number: int) -> None:
        nearest = max((block for block in self._checkpoints if block <= number), default=-1)
        if nearest <= self._cursor.block <= number:
            return
        self._careful = True
        if nearest < 0:
            self._cursor = _Cursor(self._raw, self._encoding, True, self._block_size)
        else:
            self._cursor = self._checkpoints[nearest].clone()

    def _advance(self) -> None:
        """Inflate one more block.

        A checkpoint is taken at each MiB. Those within reach of the cursor are all kept. Older
        ones are thinned out as the stream grows, so that their number stays bounded.
        """
        number = self._cursor.block
        if self._careful and number % self._blocks_a_mib == 0:
            self._checkpoints[number] = self._cursor.clone()
            while number > self._stride * _SPREAD_CHECKPOINTS:
                self._stride *= 2
            self._checkpoints = {
                block: cursor
                for block, cursor in self._checkpoints.items()
                if block % self._stride == 0 or abs(number - block) <= self._reach
            }
        self._recent.pop(number, None)
        self._recent[number] = memoryview(self._cursor.next_block())
        if len(self._recent) > self._most_recent:
            del self._recent[next(iter(self._recent))]
