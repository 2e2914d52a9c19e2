"""Finds every valid record of a stream, and accounts for every byte between them.

The scanner opens nothing and only asks a `ByteSource` for bytes, so files, inflated streams and
pipes share it. Its memory is fixed, its time is linear, and its result depends only on the bytes
and on where it starts. docs/architecture.md explains the rules of resynchronising.
"""

from collections.abc import Iterator
from functools import lru_cache

from . import framing
from .framing import FOOTER, HEADER, MAX_LENGTH, OVERHEAD, masked, surviving_lengths
from .loops import crc32c, find_header, walk_records
from .segments import SEGMENT, Reason, Segment, Skip
from .window import WINDOW, ByteSource, RangeCrc, Window

END = 1 << 62
LOOK_AHEAD = 16 << 20  # how far to look for the footer of a record whose header is destroyed
_STEP_COST = 1 << 14  # one step of that search, in bytes of credit

# Each header at the edge of some damage is asked about several times.
claimed_length = lru_cache(maxsize=16)(framing.claimed_length)


class Scanner:
    def __init__(self, source: ByteSource, junk: int = 0) -> None:
        """No valid header is looked for before `junk`, because the caller has already looked."""
        self.position = 0
        self._junk = junk
        self._source = source
        self._window = Window(source)
        self._crc = RangeCrc(self._window)
        self._wary_until = 0  # the end of the last large record that failed its CRC
        # Looking ahead spends credit, and scanning earns it, which keeps the whole scan linear.
        self._spent = 0

    def scan(self, start: int = 0, stop: int = END) -> Iterator[Segment | Skip]:
        """Yield what starts in a range. The last item may reach beyond it, as far as `position`."""
        self.position, self._spent = start, start - 4 * LOOK_AHEAD
        while self.position < stop and (data := self._window.view(self.position)):
            start = self.position
            size, lengths, tags = walk_records(data, stop - start)
            if size:
                self.position += size
                yield Segment(start, size, crc32c(data[:size]), lengths, tags)
            elif segments := self._large_record(start):
                self.position = segments[-1].offset + segments[-1].size
                yield from segments
            else:
                self.position, reason = self._past_damage(start)
                yield Skip(start, self.position - start, reason)

    def next_record(self, start: int, stop: int) -> int | None:
        """The first valid record that starts in a range, be it nested or not."""
        while (start := self._next_header(start, stop)) < stop and self._has(start):
            if self._valid_end(start):
                return start
            start += 1
        return None

    # Single records

    def _has(self, offset: int) -> bool:
        size = self._source.size
        return bool(self._window.peek(offset, 1)) if size is None else offset < size

    def _claimed_end(self, start: int) -> int | None:
        """Where the record at `start` ends, if its header is valid and it fits in the stream."""
        length = claimed_length(self._window.peek(start, HEADER))
        if length is None or length > MAX_LENGTH:
            return None
        end = start + OVERHEAD + length
        return end if self._has(end - 1) else None

    def _footer_matches(self, start: int, end: int) -> bool:
        if end - start < OVERHEAD or not self._has(end - 1):
            return False
        crc = self._crc(start + HEADER, end - FOOTER)
        return masked(crc) == self._window.peek(end - FOOTER, FOOTER)

    def _valid_end(self, start: int) -> int | None:
        end = self._claimed_end(start)
        return end if end and self._footer_matches(start, end) else None

    def _is_boundary(self, offset: int) -> bool:
        """Whether a valid header stands at `offset`, or the stream ends where one would."""
        following = self._window.peek(offset, HEADER)
        if len(following) < HEADER:
            return self._has(offset - 1)
        return claimed_length(following) is not None

    def _large_record(self, start: int) -> list[Segment]:
        """The segments of the record at `start`, if it is valid and too large for just one."""
        length = claimed_length(self._window.peek(start, HEADER))
        if length is None or not SEGMENT - OVERHEAD < length <= MAX_LENGTH:
            return []
        end = start + OVERHEAD + length
        if start < self._wary_until and not self._valid_end(start):
            return []
        segments, crc, footer, at = [], 0, b"", start
        for chunk in self._window.chunks(start, end):
            segments.append(Segment(at, len(chunk), crc32c(chunk), b"", b""))
            payload_end = max(0, end - FOOTER - at)
            crc = crc32c(chunk[HEADER if at == start else 0 : payload_end], crc)
            footer += chunk[payload_end:]
            at += len(chunk)
        if footer != masked(crc):
            # Junk may hold many headers that claim this same range. Up to its end, each is now
            # tried with the cheap `_valid_end` first, so that the range is not read once for each.
            self._wary_until = end
            return []
        segments[0] = segments[0]._replace(lengths=length.to_bytes(4, "little"), tags=footer)
        return segments

    # Resynchronising

    def _past_damage(self, start: int) -> tuple[int, Reason]:
        """Where to go on after the bad record at `start`, and what was wrong with it."""
        head = self._window.peek(start, HEADER)
        if len(head) < HEADER:
            return start + len(head), Reason.TRUNCATED
        length = claimed_length(head)
        if length is None:
            reason = Reason.BAD_HEADER if any(head) else Reason.ZEROED_HEADER
            return self._past_bad_header(start, head), reason
        end = self._claimed_end(start)
        if end and self._is_boundary(end):
            return self._past_bad_payload(start, end), Reason.BAD_PAYLOAD
        if length > MAX_LENGTH and start + OVERHEAD + length <= (self._source.size or 0):
            return start + OVERHEAD + length, Reason.TOO_LARGE
        # Bytes were lost or added, so the next record may start anywhere, even in this header.
        return self._next_frame(start + 1), Reason.BAD_PAYLOAD if end else Reason.TRUNCATED

    def _past_bad_payload(self, start: int, end: int) -> int:
        """Skip the record whole, unless it was cut and only by chance ends where another does.

        Nested records stop short of the outer footer, so a run that reaches it is not nested.
        """
        at = start + 1
        while (run := self.next_record(at, end - FOOTER)) is not None:
            at = self._run_end(run, end)
            if at > end - FOOTER:
                return run
        return end

    def _past_bad_header(self, start: int, head: bytes) -> int:
        """Find the record's end by its footer, so that records nested in it are not served.

        Half of the header may be intact, so the two lengths that it suggests are tried first.
        Failing those, the end is looked for wherever a run of valid records breaks off, as far
        as the credit for looking ahead lasts. With no matching footer, the next record wins.
        """
        for length in surviving_lengths(head):
            end = start + OVERHEAD + length
            plausible = length <= LOOK_AHEAD or (self._source.size and self._is_boundary(end))
            if plausible and self._footer_matches(start, end):
                return end
        first = at = self._next_frame(start + 1)
        horizon = min(start + LOOK_AHEAD, at + start - self._spent)
        while at < horizon and self._has(first):
            if self._footer_matches(start, at):
                return at
            if not self._has(at):
                break
            # An outer footer can only stand where a run of records breaks off.
            run_end = max(self._run_end(at, horizon), at + 1)
            following = self._next_header(run_end, horizon)
            self._spent += following - at + _STEP_COST
            horizon -= _STEP_COST
            at = following
        return first

    def _next_frame(self, at: int) -> int:
        """The next record that is valid, or at least ends at a boundary; or else the end."""
        while self._has(at := self._next_header(at, END)):
            end = self._claimed_end(at)
            if end and (self._is_boundary(end) or self._footer_matches(at, end)):
                break
            at += 1
        return at

    def _next_header(self, at: int, stop: int) -> int:
        """The next valid header; failing that, `stop` or the end, whichever comes first."""
        at = max(at, self._junk)
        while at < stop:
            wanted = min(WINDOW, stop - at + HEADER - 1)
            data = self._window.view(at, wanted)
            if (found := find_header(data)) >= 0:
                return at + found
            if len(data) < wanted:
                return min(at + len(data), stop)
            at += wanted - HEADER + 1
        return stop

    def _run_end(self, at: int, stop: int) -> int:
        """The end of the adjacent valid records that start from `at` up to `stop`."""
        while at < stop:
            data = self._window.view(at, min(WINDOW, stop - at))
            end = at + walk_records(data, stop - at)[0]
            if end == at and (end := self._valid_end(at) or at) == at:
                break
            at = end
        return at
