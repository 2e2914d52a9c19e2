"""Makes the best shard that it can of one shard's copies, using none that is another version."""

from collections.abc import Iterator
from contextlib import contextmanager

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.restore.proofs import ValidRecords
from tfrecordfs.index.restore.restoring import restore

from .copies import Copy, scan_bytes
from .merging import OtherVersion, merge
from .pieces import Joined, Piece, Result, keys_of
from .versions import Known, ends_in_whole_download, require_same_stream


def blend(copies: list[Piece], encoding: Encoding) -> list[Piece]:
    """Ranges of the copies that make up valid records and nothing else, if there are such."""
    choices = restore(ValidRecords(encoding), [Joined([each]) for each in copies]) or ()
    return [Piece(copies[n].file, copies[n].offset + at, stop - at) for n, at, stop in choices]


class Rebuild:
    def __init__(self, ours: Copy | None, known: Known) -> None:
        """`ours` is None if nothing is left of the source's own copy."""
        self.copies: list[Copy] = []
        self.passed_over: dict[str, str] = {}  # the copies that can't be used, and why
        self._ours = ours
        self._known = known

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """An error in the block counts against one copy, and ends no more than the block."""
        try:
            yield
        except OtherVersion as error:
            self.passed_over[name] = f"it may be another version, as {error}"
        except OSError as error:
            self.passed_over[name] = cause_of(error)

    def run(self) -> Result | None:
        """Raises OtherVersion if two copies each fit the source, and do not fit each other."""
        for copy in self.copies:
            with self.trying(copy.name):
                if self._known.is_original(copy) or self._is_in_ours(copy):
                    return Result(
                        Joined([copy.whole]), copy.row.encoding, keys_of(copy.pieces), True
                    )
        self.copies = [copy for copy in self.copies if copy.name not in self.passed_over]
        self.copies.sort(key=lambda copy: not copy.is_whole)
        if not self.copies:
            return None
        every = [each for each in (self._ours, *self.copies) if each]
        encodings = {each.row.outward_encoding for each in every if each.shows_encoding}
        if len(encodings) > 1:
            raise OtherVersion
        seeming = {each.row.outward_encoding for each in every} - {"none"}
        encoding: Encoding = min(encodings or seeming, default="none")
        return self._plain() if encoding == "none" else self._compressed(encoding)

    def _is_in_ours(self, copy: Copy) -> bool:
        is_counted = self._known.records in (None, copy.row.records)
        return bool(self._ours and is_counted and ends_in_whole_download(self._ours, copy))

    def _plain(self) -> Result | None:
        """Each copy is first tried alone, so that one wrong version does not spoil the others."""
        known, start = self._known, self._ours.pieces if self._ours else []
        may_grow = known.records is not None or not start or start[-1].gap is not None
        may_grow |= len(keys_of(start)) < known.even_share
        agreeing: list[Copy] = []
        pieces = start
        for copy in (each for each in self.copies if each.row.encoding == "none"):
            with self.trying(copy.name):
                alone = merge(start, copy.pieces, may_grow)
                is_whole = all(piece.key for piece in alone)
                known.require_count(len(keys_of(alone)), is_whole)
                if is_whole:
                    known.require_digest(Joined(alone))
                pieces = pieces if agreeing else alone
                agreeing.append(copy)
        if not agreeing:
            return None
        for copy in agreeing[1:]:
            pieces = merge(pieces, copy.pieces, may_grow)
        result = self._with_gaps_blended(pieces)
        known.require_count(len(result.keys), False)
        if known.digest and not result.is_whole:
            return None  # the pointer is all that can vouch for these copies, and it has to stay
        with self.trying(agreeing[0].name):
            known.require_digest(result.data)
            return result
        return None

    def _with_gaps_blended(self, pieces: list[Piece]) -> Result:
        """Copies that have the same gap may be damaged in different bytes of it."""
        written = self._known.records
        if len(keys_of(pieces)) == written and pieces[-1].gap:
            pieces = pieces[:-1]  # junk that a copy has after the last record
        data: list[Piece] = []
        keys: list[int] = []
        is_whole = True
        for piece in pieces:
            places = (piece[:2], *piece.gap.others) if piece.gap and piece.gap.others else ()
            blended = places and blend([Piece(*place, piece.size) for place in places], "none")
            data += blended or [piece]
            keys += keys_of(scan_bytes(Joined(blended), "none")[0] if blended else [piece])
            is_whole &= bool(blended or piece.key)
        is_whole &= written in (None, len(keys))
        gaps = [piece.size for piece in data if piece.gap]
        return Result(Joined(data), "none", keys, is_whole, gaps, bool(data and data[-1].gap))

    def _compressed(self, encoding: Encoding) -> Result | None:
        """Compressed bytes can't be cut at records, so a shard comes back whole or not at all."""
        results = []
        for copy in (each for each in self.copies if each.is_whole):
            with self.trying(copy.name):
                results.append(self._accepted(Joined([copy.whole]), encoding, copy.pieces))
        if any(each.keys != results[0].keys for each in results):
            raise OtherVersion
        if results:
            return results[0]
        damaged = [each for each in self.copies if not each.is_whole]
        sides = [each.whole for each in (self._ours, *damaged) if each]
        if damaged and (blended := blend(sides, encoding)):
            with self.trying(damaged[0].name):
                data = Joined(blended)
                return self._accepted(data, encoding, scan_bytes(data, encoding)[0])
        return None

    def _accepted(self, data: Joined, encoding: Encoding, pieces: list[Piece]) -> Result:
        if self._ours:
            require_same_stream(self._ours, data, pieces)
        self._known.require_count(len(pieces), True)
        self._known.require_digest(data)
        return Result(data, encoding, keys_of(pieces), True)
