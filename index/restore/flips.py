"""Finds the one flipped bit that has ruined a gzip or zlib shard. One thread.

The bit is among those that were inflated into the first bad record. Each of them is flipped in
turn, and the stream is followed on from there. A guess counts only if every later record and the
trailer hold. The work has a bound that no clock enters into, so every host gets the same result.

That bound allows 500,000 guesses, and a wrong one passes a record's CRC once in 2**31 times. It
must then pass the trailer, which is another checksum. So the chance of a wrong record is under 1 in
10**13 for gzip. It is under 1 in 10**8 for zlib, even if only half of its Adler-32 is any good.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfrecordfs.index.records.framing import bursts
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.records.patches import Patch
from tfrecordfs.index.records.window import WINDOW, ByteSource, Window

from .proofs import ValidRecords

MOST_WORK = 5 * 10**9  # see `ValidRecords.work`

_STEPS = (1 << 16, 1 << 12, 1 << 8, 1 << 4, 1)
_SYMBOL = 8  # bytes; no deflate symbol is longer
_NEAR = 256  # bytes
_LONGEST_SEARCHED = 4 << 20  # payload, for the bursts that its CRC points to
_MOST_BURSTS = 64


class _Place(NamedTuple):
    at: int  # in the file
    proof: ValidRecords  # which has had all that comes before


class _Spent(Exception):
    pass


def find_flip(source: ByteSource, encoding: Encoding) -> Patch | None:
    try:
        return _Search(source, encoding).run()
    except _Spent:
        return None


class _Search:
    def __init__(self, source: ByteSource, encoding: Encoding) -> None:
        self._size, self._window = source.size or 0, Window(source)
        self._start = _Place(0, ValidRecords(encoding))
        self._work = 0

    def run(self) -> Patch | None:
        anchor, last = self._read_up_to_the_damage()
        last = self._furthest(last, lambda _: True)
        if last.at == self._size and last.proof.holds():
            return None
        for suspects in self._suspects(anchor, last):
            place = self._furthest(anchor, lambda each: each.at <= suspects.start)  # noqa: B023
            self._window.view(place.at)  # so that the guesses need no reads
            for at in suspects[:WINDOW]:
                byte = self._window.peek(at, 1)[0]
                for guess in (bytes([byte ^ 1 << bit]) for bit in range(8)):
                    if self._holds(place, guess, last.at):
                        return Patch(at, guess)
                if not (following := self._after(place, 1)):
                    break
                place = following
        return None

    def _read_up_to_the_damage(self) -> tuple[_Place, _Place]:
        """A place a little before the first bad record, and one a little before it shows."""
        anchor = before = place = self._start
        while following := self._after(place, _STEPS[0]):
            if following.proof.proven > place.proof.proven:
                anchor = before
            before, place, self._work = place, following, 0
        return anchor, place

    def _suspects(self, anchor: _Place, last: _Place) -> Iterator[range]:
        """Ranges of the file, the likeliest first. `last` is where the stream fails or runs out."""

        def source_of(inflated: int) -> int:
            return self._furthest(anchor, lambda each: each.proof.inflated <= inflated).at

        def between(start: int, stop: int) -> range:
            return range(max(start, first), min(stop, last.at + 1, self._size))

        first = max(anchor.at, source_of(last.proof.proven - 1) - _SYMBOL)
        yield between(first, start := first + 4 * _SYMBOL)  # with room for a member's header
        # Most flips in an image change a byte or two, and the record's CRC then points to those.
        failed = last.proof.fork()
        failed.take(self._window.peek(last.at, 1))
        if (bad := failed.bad_payload) and len(bad.payload) <= _LONGEST_SEARCHED:
            for before_end in bursts(bad.crc, bad.footer, len(bad.payload))[:_MOST_BURSTS]:
                at = source_of(bad.payload.stop - before_end)
                yield between(at - _SYMBOL // 2, at + 2)
        yield between(stop := max(start, last.at - _NEAR), last.at + 1)
        # A flip further back makes a stream fail. It runs out only if that is in its header's name.
        yield between(start, stop if last.at < self._size else min(stop, _NEAR))

    def _holds(self, place: _Place, guess: bytes, doubted: int) -> bool:
        """Whether the rest of the file is right with the guess. It is not cut short for work."""
        self._check_work()
        proof, at = place.proof.fork(), place.at + 1
        size = min(max(doubted - place.at, 0) + 4 * _SYMBOL, _STEPS[0])
        is_right = proof.take(guess + self._window.peek(at, size))
        while is_right and (at := at + size) < self._size:
            size = min(4 * size, _STEPS[0])
            is_right = proof.take(self._window.peek(at, size))
        self._work += proof.work - place.proof.work
        return is_right and proof.holds()

    def _furthest(self, place: _Place, is_wanted: Callable[[_Place], bool]) -> _Place:
        for step in _STEPS:
            while (following := self._after(place, step)) and is_wanted(following):
                place = following
        return place

    def _after(self, place: _Place, size: int) -> _Place | None:
        """None if the stream fails within the next bytes, or has ended."""
        self._check_work()
        proof, data = place.proof.fork(), self._window.peek(place.at, size)
        is_right = data and proof.take(data)
        self._work += proof.work - place.proof.work
        return _Place(place.at + len(data), proof) if is_right else None

    def _check_work(self) -> None:
        if self._work > MOST_WORK:
            raise _Spent
