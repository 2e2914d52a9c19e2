"""Makes the best shard that it can of the source's own file and some copies of it."""

from collections.abc import Sequence

from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.restore.proofs import ValidRecords
from tfrecordfs.index.restore.restoring import restore

from .copies import Copy, scan_bytes
from .merging import OtherVersion, merge
from .pieces import Joined, Piece, Result, keys_of
from .versions import Known, ends_in_whole_download, require_same_stream


def rebuild(ours: Copy | None, copies: Sequence[Copy], known: Known) -> Result | None:
    """`ours` is None if nothing is left of it. Raises OtherVersion unless all of them fit."""
    for copy in copies:
        result = Result(Joined([copy.whole]), copy.row.encoding, keys_of(copy.pieces), True)
        if known.is_original(copy):
            return result
        if ours and ends_in_whole_download(ours, copy):
            return known.accept(result)
    every = [each for each in (ours, *copies) if each]
    shown = {each.row.outward_encoding for each in every if each.shows_encoding}
    if len(shown) > 1:
        raise OtherVersion("it has another encoding")
    seeming = {each.row.outward_encoding for each in every} - {"none"}
    encoding: Encoding = min(shown or seeming, default="none")
    if encoding == "none":
        return _plain(ours.pieces if ours else [], copies, known)
    return _compressed(ours, copies, encoding, known)


def _plain(pieces: list[Piece], copies: Sequence[Copy], known: Known) -> Result | None:
    """Each copy in turn fills gaps with its records, and those that remain are blended."""
    if not (plain := [each for each in copies if each.row.encoding == "none"]):
        return None
    may_grow = known.records is not None or not pieces or pieces[-1].gap is not None
    may_grow |= len(keys_of(pieces)) < known.even_share
    for copy in sorted(plain, key=lambda copy: not copy.is_whole):
        pieces = merge(pieces, copy.pieces, may_grow)
    if len(keys_of(pieces)) == known.records and pieces[-1].gap:
        pieces = pieces[:-1]  # junk that a copy has after the last record
    data: list[Piece] = []
    keys: list[int] = []
    for piece in pieces:
        # Copies that have the same gap may be damaged in different bytes of it.
        others = [Piece(*place, piece.size) for place in piece.gap.others] if piece.gap else []
        blended = others and _blend([piece, *others], "none")
        data += blended or [piece]
        keys += keys_of(scan_bytes(Joined(blended), "none")[0] if blended else [piece])
    gaps = [piece.size for piece in data if piece.gap]
    ends_in_damage = bool(data and data[-1].gap)
    return known.accept(Result(Joined(data), "none", keys, not gaps, gaps, ends_in_damage))


def _compressed(
    ours: Copy | None, copies: Sequence[Copy], encoding: Encoding, known: Known
) -> Result | None:
    """Compressed bytes can't be cut at records, so a shard comes back whole or not at all."""
    if whole := [each for each in copies if each.is_whole]:
        data, pieces = Joined([whole[0].whole]), whole[0].pieces
        if any(keys_of(each.pieces) != keys_of(pieces) for each in whole[1:]):
            raise OtherVersion("it has other records than another copy")
    elif blended := _blend([each.whole for each in (ours, *copies) if each], encoding):
        data = Joined(blended)
        pieces = scan_bytes(data, encoding)[0]
    else:
        return None
    if ours:
        require_same_stream(ours, data, pieces)
    return known.accept(Result(data, encoding, keys_of(pieces), True))


def _blend(copies: list[Piece], encoding: Encoding) -> list[Piece]:
    """Ranges of the copies that make up valid records and nothing else, if there are such."""
    choices = restore(ValidRecords(encoding), [Joined([each]) for each in copies]) or ()
    return [Piece(copies[n].file, copies[n].offset + at, stop - at) for n, at, stop in choices]
