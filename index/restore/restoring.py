"""Puts the right bytes together from copies that are damaged in different places.

The copies are read side by side. Wherever they differ, each choice is followed on, until a proof
shows it to be wrong or right. Every choice that is still open is a *trial*. A copy is any guess at
the bytes: a replica, another reading of the source, or bytes that were worked out.
"""

import re
from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import chain, pairwise
from typing import NamedTuple

from tfrecordfs.index.records.window import WINDOW, ByteSource, read

from .proofs import Proof

_SECTOR = 512
_MOST_PARTS = 128  # in each MiB, since every part is tried with every trial
_DIFFERING = re.compile(rb"[^\0](?:\0{0,7}[^\0])*")


class Choice(NamedTuple):
    """A range, and the number of the copy that has it right."""

    copy: int
    start: int
    stop: int


class _Trial(NamedTuple):
    proof: Proof
    copy: int = 0  # the one that it is taking bytes from
    since: int = 0
    before: "_Trial | None" = None  # the trial as it was when it changed to that copy
    cost: float = 0  # how unlikely its changes of copy are

    def forks(self, parts: dict[int, bytes], offset: int, cost: float) -> Iterator["_Trial"]:
        """One for each version of the next bytes. It stays with its own copy where it can."""
        copy_with: dict[bytes, int] = {}
        for copy in sorted(parts, key=lambda copy: copy != self.copy):
            copy_with.setdefault(parts[copy], copy)
        for data, copy in copy_with.items():
            proof = self.proof.fork() if len(copy_with) > 1 else self.proof
            if not proof.take(data):
                continue
            if copy == self.copy:
                yield self._replace(proof=proof)
            else:
                yield _Trial(proof, copy, offset, self, self.cost + cost)

    def choices(self, stop: int) -> list[Choice]:
        found, trial = [], self
        while trial.before:
            found.append(Choice(trial.copy, trial.since, stop))
            trial, stop = trial.before, trial.since
        return [each for each in (Choice(0, 0, stop), *reversed(found)) if each.start < each.stop]


def restore(proof: Proof, copies: Sequence[ByteSource]) -> list[Choice] | None:
    """The ranges of the copies that make up bytes for which the proof holds, if it finds such.

    The copies start at the same place, and the result ends where one of them does.
    """
    trials, best = [_Trial(proof)], None
    ends = {each.size for each in copies}
    agreed = WINDOW  # bytes since the last difference; at the start, any copy is as likely
    for span, parts in _side_by_side(copies):
        # Damage comes in runs, so a change of copy is likelier after a long agreement.
        forks = (
            each for trial in trials for each in trial.forks(parts, span.start, 1 / (1 + agreed))
        )
        trials = sorted(forks, key=lambda trial: trial.cost)[: proof.most_trials]
        agreed = agreed + len(span) if len(set(parts.values())) == 1 else 0
        if span.stop in ends and (proven := [trial for trial in trials if trial.proof.holds()]):
            best = proven[0].choices(span.stop)
        if not trials:
            break
    return best


def _side_by_side(copies: Sequence[ByteSource]) -> Iterator[tuple[range, dict[int, bytes]]]:
    """Each range with the bytes that the copies have there, by copy.

    Where they differ, a part is one run of differing bytes. The run is split into sectors, since
    two copies may be damaged side by side. Where there would be too many parts, they are longer.
    """
    sizes, offset = [each.size or 0 for each in copies], 0
    for end in sorted(sizes):
        while offset < end:
            size = min(WINDOW - offset % WINDOW, end - offset)
            chunks = {
                number: bytes(read(each, offset, size)).ljust(size, b"\0")
                for number, each in enumerate(copies)
                if sizes[number] >= end
            }
            for start, stop in pairwise(sorted({0, *_borders([*chunks.values()], size)})):
                parts = {number: chunk[start:stop] for number, chunk in chunks.items()}
                yield range(offset + start, offset + stop), parts
            offset += size


def _borders(chunks: list[bytes], size: int) -> list[int]:
    """Where the parts of some chunks end."""
    if len(set(chunks)) == 1:
        return [size]
    first, differences = int.from_bytes(chunks[0], "little"), 0
    for chunk in chunks[1:]:
        differences |= first ^ int.from_bytes(chunk, "little")
    runs = [run.span() for run in _DIFFERING.finditer(differences.to_bytes(size, "little"))]
    agreements = [(before[1], after[0]) for before, after in pairwise(runs)]
    longest = nlargest(_MOST_PARTS, agreements, key=lambda each: each[1] - each[0])
    borders = sorted([runs[0][0], *chain.from_iterable(longest), runs[-1][1]])
    sectors = [
        at
        for start, stop in zip(borders[::2], borders[1::2], strict=True)
        for at in range(start // _SECTOR * _SECTOR + _SECTOR, stop, _SECTOR)
    ]
    return [*borders, *(sectors if len(sectors) <= _MOST_PARTS else ()), size]
