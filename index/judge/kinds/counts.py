"""How many records were written to a shard, as far as that is known."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from tfrecordfs.index.judge.losses import Loss
from tfrecordfs.index.judge.sets import in_order
from tfrecordfs.index.judge.verdicts import Verdicts


class Count(NamedTuple):
    least: int
    likely: int
    most: float  # what the size of its gaps makes plausible
    is_cut: bool = False  # it has also lost its end, so it may have had any number more
    has_gaps: bool = False  # one of which may hide more than it seems to

    @classmethod
    def of(cls, records: int, loss: Loss) -> "Count":
        """For a shard that has so many valid `records`."""
        likely = records + loss.records
        if loss.exact:
            return cls(likely, likely, likely, has_gaps=bool(loss.skipped))
        if not records:
            return cls(0, likely, inf)
        # The estimate goes by the bytes of the gaps, and some of those may be missing too.
        slack = max(4 * loss.records + 16, records // 10)
        return cls(records, likely, likely + slack, bool(loss.cut or loss.witness), True)

    @property
    def known(self) -> int | None:
        return self.least if self.least == self.most else None

    def uncut(self) -> "Count":
        """With room for whatever came after its cut."""
        return self._replace(most=inf) if self.is_cut else self

    def meet(self, other: "Count") -> "Count | None":
        """What is known of two shards that had the same number, or None if they can't have."""
        least, most = max(self.least, other.least), min(self.most, other.most)
        likely = int(min(max(self.likely, other.likely), most))
        doubts = self.is_cut and other.is_cut, self.has_gaps and other.has_gaps
        return Count(least, likely, most, *doubts) if least <= most else None


def together(counts: Iterable[Count]) -> Count:
    least, likely, most, is_cut, _ = zip(*counts, strict=True)
    return Count(sum(least), sum(likely), sum(most), any(is_cut))


class Counted(NamedTuple):
    """A set, with its missing shards too, in the order in which a job reads them."""

    name: str
    paths: Sequence[str]
    counts: Sequence[Count]


def counted(name: str, paths: Iterable[str], verdicts: Verdicts) -> Counted:
    def count(path: str) -> Count:
        row, verdict = verdicts.catalog.rows.get(path), verdicts.faulted.get(path)
        loss = verdicts.losses.get(path) or Loss()
        # Junk at the end of a file may hide that it is cut too.
        if row and verdict and any(sum(skip[:2]) == row.size for skip in verdict.skips):
            loss = loss._replace(cut=1)
        return Count.of(row.records if row else 0, loss)

    ordered = sorted(paths, key=in_order)
    return Counted(name, ordered, [*map(count, ordered)])
