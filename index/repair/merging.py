"""Fills the gaps of a plain shard with the records of another copy. It does no I/O.

Damage can add or remove bytes, so one record may have different offsets in two copies. The copies
are first *pinned* together at the records that both have. Between two pins, each then has a
*stretch* that stands for the same part of the original. Damage explains a difference between two
stretches only where one has a gap. Any other difference shows two versions of the file.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from .gaps import Gap, Trace
from .pieces import Piece, keys_of, size_of

Pieces = Sequence[Piece]

OTHER_RECORDS = "its records differ from those that survive"


class OtherVersion(Exception):
    """The two are not copies of one file. The text says how the second differs."""


def merge(ours: Pieces, theirs: Pieces, may_grow: bool) -> list[Piece]:
    """Our pieces, with theirs in place of our gaps. `may_grow` says that our end may be missing."""
    if size_of(ours) == size_of(theirs):  # then most likely nothing has moved
        with suppress(OtherVersion):
            return _merge(ours, theirs, may_grow, {})
    in_ours, in_theirs = Counter(keys_of(ours)), Counter(keys_of(theirs))
    unique = {p.key: j for j, p in enumerate(theirs) if in_ours[p.key] == in_theirs[p.key] == 1}
    return _merge(ours, theirs, may_grow, unique)


def _merge(ours: Pieces, theirs: Pieces, may_grow: bool, unique: dict[int, int]) -> list[Piece]:
    merged: list[Piece] = []
    i = j = 0
    for pin_i, pin_j in _pins(ours, theirs, unique):
        if pin_i > i or pin_j > j:
            merged += _between_pins(ours[i:pin_i], theirs[j:pin_j])
        merged.append(ours[pin_i])
        i, j = pin_i + 1, pin_j + 1
    if not i and keys_of(ours) and size_of(ours) != size_of(theirs):
        raise OtherVersion("it has none of the records that survive")
    return merged + _after_last_pin(ours[i:], theirs[j:], may_grow)


def _pins(ours: Pieces, theirs: Pieces, unique: dict[int, int]) -> Iterator[tuple[int, int]]:
    """The positions, in both lists, of records that are one and the same.

    A record is looked for as far from the last pin as it is in our copy. Failing that, bytes were
    added or lost, and it may be anywhere: but then it must be the only one of its kind, and
    `unique` has their position of those.
    """
    their_offsets = _offsets(theirs)
    at_offset = {offset: j for j, offset in enumerate(their_offsets[:-1])}
    shift, last = 0, -1
    for i, (piece, offset) in enumerate(zip(ours, _offsets(ours), strict=False)):
        if not piece.key:
            continue
        j = at_offset.get(offset + shift, -1)
        if j < 0 or theirs[j].key != piece.key:
            j = unique.get(piece.key, -1)
        if j > last:
            yield i, j
            shift, last = their_offsets[j] - offset, j


def _between_pins(ours: Pieces, theirs: Pieces) -> list[Piece]:
    if size_of(ours) == size_of(theirs):
        return list(theirs) if _is_overwritten(ours, theirs) else _overlay(ours, theirs)
    if shared := _shared_end(ours, theirs):
        return [*_between_pins(ours[:-shared], theirs[:-shared]), *ours[-shared:]]
    _compare_starts(ours, theirs)
    if _is_one_gap(ours) and not _is_one_gap(theirs) and _may_replace(ours[0], theirs):
        return list(theirs)
    if _is_one_gap(ours) and not any(piece.gap for piece in theirs):
        raise OtherVersion("it lacks records where the damaged ones stand")
    for whole, other in ((ours, theirs), (theirs, ours)):
        if keys_of(other) and not any(piece.gap for piece in whole):
            raise OtherVersion(OTHER_RECORDS)
    return list(ours)  # both are damaged here, in ways that can't be lined up


def _after_last_pin(ours: Pieces, theirs: Pieces, may_grow: bool) -> list[Piece]:
    """Either copy may have been cut here, or have junk after its end."""
    if size_of(ours) != size_of(theirs) and _shared_end(ours, theirs):
        return _between_pins(ours, theirs)
    if _is_one_gap(theirs) and not ours and _may_replace(theirs[0], []):
        return []
    if _is_one_gap(ours) and size_of(ours) != size_of(theirs):
        _compare_starts(ours, theirs)
        if not (theirs and theirs[-1].gap) and _may_replace(ours[0], theirs):
            return list(theirs)
    merged = _overlay(ours, theirs)
    ours_end = len(merged) if may_grow else bisect_left(_offsets(merged), size_of(ours))
    if keys_of(merged[ours_end:]):
        raise OtherVersion("it has more records after the last")
    return merged[:ours_end]


def _is_overwritten(ours: Pieces, theirs: Pieces) -> bool:
    """Whether a block of another file, with its valid records, lies over our stretch.

    Such a block tears a record at each end, and its own records start anywhere. Another version of
    the file would have to differ just there, and yet be as long to the byte.
    """
    if not (ours[2:] and ours[0].gap and ours[-1].gap and all(piece.key for piece in theirs)):
        return False
    our_starts = {at for at, piece in zip(_offsets(ours), ours, strict=False) if piece.key}
    return our_starts.isdisjoint(_offsets(theirs))


def _may_replace(gap: Piece, theirs: Pieces) -> bool:
    """A copy that was cleaned of damage, as an export is, would erase the evidence of a loss.

    So less may take the place of a gap only if that may be junk, or is one record with junk in it.
    """
    assert gap.gap
    if size_of(theirs) > gap.size or gap.gap.is_misplaced:
        return True
    if not theirs:
        return not gap.gap.held_a_record
    return len(theirs) == 1 and gap.gap.tail == theirs[0].footer


def _overlay(ours: Pieces, theirs: Pieces) -> list[Piece]:
    """For stretches in which no bytes were added or lost: every record that either has."""
    sides = [dict(zip(_offsets(side), side, strict=False)) for side in (ours, theirs)]
    end = max(size_of(ours), size_of(theirs))
    merged: list[Piece] = []
    gaps: dict[int, tuple[int, Piece]] = {}  # by side: its latest piece and offset, if it is a gap
    done = 0
    for offset in sorted({*sides[0], *sides[1], end}):
        here = [side.get(offset) for side in sides]
        if here[0] and here[1]:
            _compare_starts([here[0]], [here[1]])
        for trace in here[0].gap.traces if here[0] and here[0].gap else ():
            _compare_trace(trace, sides[1].get(offset + trace.at))
        record = next((piece for piece in here if piece and piece.key), None)
        if record or offset == end:
            if offset < done:
                raise OtherVersion(OTHER_RECORDS)
            merged += _still_missing([*gaps.values()], done, offset)
            merged += [record] if record else []
            done = offset + (record.size if record else 0)
        gaps |= {side: (offset, piece) for side, piece in enumerate(here) if piece and piece.gap}
        gaps = dict(sorted(gaps.items()))
    return merged


def _still_missing(gaps: list[tuple[int, Piece]], start: int, stop: int) -> list[Piece]:
    """The gap that no copy has a record for. Its damaged bytes stay, as evidence of the loss."""
    covering = [(at, piece) for at, piece in gaps if at <= start < stop <= at + piece.size]
    if not covering:
        return []
    places = [
        (file, offset + start - at)
        for at, piece in covering
        for file, offset in (piece[:2], *(piece.gap.others if piece.gap else ()))
    ]
    held = any(piece.gap and piece.gap.held_a_record for _, piece in covering)
    return [Piece(*places[0], stop - start, gap=Gap(held, others=tuple(places[1:])))]


def _compare_starts(ours: Pieces, theirs: Pieces) -> None:
    """Two stretches start with the same record."""
    if ours and theirs:
        if ours[0].key and theirs[0].key and ours[0].key != theirs[0].key:
            raise OtherVersion(OTHER_RECORDS)
        if ours[0].gap and ours[0].gap.traces:
            _compare_trace(ours[0].gap.traces[0], theirs[0])


def _compare_trace(trace: Trace, theirs: Piece | None) -> None:
    if theirs and theirs.key and theirs.size != trace.size:
        raise OtherVersion("a record has another length than the damaged one in its place")
    if theirs and theirs.key and not trace.fits(theirs.footer):
        raise OtherVersion("a record has another CRC than the damaged one in its place")


def _is_one_gap(stretch: Pieces) -> bool:
    return len(stretch) == 1 and stretch[0].gap is not None


def _shared_end(ours: Pieces, theirs: Pieces) -> int:
    """How many records end both stretches alike. They were not pinned, for being too common."""
    pairs = zip(reversed(ours), reversed(theirs), strict=False)
    differing = (n for n, (a, b) in enumerate(pairs) if not a.key or a.key != b.key)
    return next(differing, min(len(ours), len(theirs)))


def _offsets(pieces: Pieces) -> list[int]:
    return [0, *accumulate(piece.size for piece in pieces)]
