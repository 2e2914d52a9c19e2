"""How much a file has lost, going by all the evidence. docs/report.md gives the rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from tfrecordfs.index.base.text import count
from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.records.segments import CONTENT_REASONS, CUT_REASONS, Skip
from tfrecordfs.index.storage.rows import Row

from .roles import Roles, ShardSet
from .sets import kin_of, set_of


class Loss(NamedTuple):
    records: int = 0
    exact: bool = True  # else `records` is an estimate, or is 0 because nothing allows one
    skipped: int = 0  # bytes of the file
    absent: int = 0  # bytes that should be there too
    repeated: int = 0  # those of the skipped bytes that are no loss
    cut: int = 0  # how many shards have also lost an unknown amount at their end
    # What shows a loss that the file itself does not.
    witness: Literal["", "index", "metadata", "series"] = ""

    @property
    def size(self) -> int:
        return self.skipped - self.repeated + self.absent

    @property
    def may_be_records(self) -> bool:
        return bool(self.records) or not self.exact

    @property
    def in_words(self) -> str:
        return how_many(self.records, self.exact, bool(self.cut))

    def percent_of(self, shard_bytes: int) -> float:
        """The share that is lost of all the bytes that the shards should have."""
        whole = shard_bytes + self.absent - self.repeated
        return 100 * self.size / whole if whole > 0 else 0.0


def total(losses: Iterable[Loss]) -> Loss:
    every = list(losses)
    return Loss(
        records=sum(loss.records for loss in every),
        exact=all(loss.exact for loss in every),
        skipped=sum(loss.skipped for loss in every),
        absent=sum(loss.absent for loss in every),
        repeated=sum(loss.repeated for loss in every),
        cut=sum(loss.cut for loss in every),
    )


def how_many(records: int, exact: bool, at_least: bool = False) -> str:
    """A number of lost records, in words. `at_least` is for a shard whose end is cut off."""
    if exact or records:
        return ("" if exact else "at least " if at_least else "about ") + count(records, "record")
    return "an unknown number of records"


class _Typical(NamedTuple):
    """The mean sizes, in bytes of files, among a shard's fellows. They are 0 where it has none."""

    record: float = 0
    shard: float = 0


class Scales:
    """Weighs what the shards of one source have lost."""

    def __init__(self, roles: Roles, stated: Mapping[str, int]) -> None:
        """`stated` has the numbers of records that the dataset's metadata gives its shards."""
        self._roles = roles
        self._stated = stated

    def of_row(self, row: Row, skips: Sequence[Skip]) -> Loss:
        typical = _Typical() if row.records else self._typical(row.path)
        each = (row.size - row.lost) / row.records if row.records else typical.record
        loss = _in_shard(row, skips) if row.kind == "shard" else _of_whole(row, each, typical)
        if row.known_size:
            absent = max(0, row.known_size - row.size)
            records = max(loss.records, _estimate(row.lost + absent, each))
            loss = Loss(records, False, row.lost, absent, row.repeated, witness="index")
        written = self._stated.get(row.path, row.known_records or -1)
        # A count that is below what can be seen in the file is out of date.
        if written < row.records + (loss.records if loss.exact else 0):
            return loss
        missing = written - row.records
        has_size = row.known_size or (row.content == "lfs_pointer" and row.absent)
        if not has_size:
            unexplained = missing - (loss.records if loss.exact else 0)
            absent = round(unexplained * each) - (0 if loss.exact else row.lost)
            loss = loss._replace(absent=max(absent, row.absent, 0))
            if row.kind == "shard" and absent > row.absent + each / 2:
                loss = loss._replace(witness="metadata")
        return loss._replace(records=missing, exact=True, cut=0)

    def of_absent(self, path: str, size: int = 0) -> Loss:
        """Of a shard that is missing, or that has `size` bytes which can't be had."""
        content = "" if size else "missing"
        row = Row(path=path, size=size, mtime=0, kind="unusable", content=content, lost=size)
        if (former := self._roles.catalog.former.get(path)) and former.records:
            row = row._replace(
                known_records=former.known_records or former.written_records,
                known_size=former.known_size or former.size,
            )
        return self.of_row(row, ())._replace(witness="" if size else "series")

    def of_records(self, records: int, like: str) -> Loss:
        """Of records that metadata counts, and that would have been in a shard `like` this one."""
        absent = round(records * self._typical(like).record)
        return Loss(records, absent=absent, witness="metadata")

    def _typical(self, path: str) -> _Typical:
        """Records elsewhere in the source are some guide to a file's. Shards elsewhere are none."""
        typical = {} if path in self._roles.logs else self._typicals
        fellows = typical.get(set_of(path)) or typical.get(kin_of(path))
        return fellows or typical.get(None, _Typical())._replace(shard=0)

    @cached_property
    def _typicals(self) -> dict[object, _Typical]:
        """By the name of each set that has records, by its kin, and under None for all together."""
        groups = defaultdict[object, list[ShardSet]](list)
        for each in self._roles.sets:
            for key in (each.name, kin_of(each.paths[0]), None) if each.records else ():
                groups[key].append(each)
        damaged = {r.path: r for r in self._roles.catalog.lossy() if r.records and r.skips}
        found = {}
        for name, sets in groups.items():
            size = sum(each.size for each in sets)
            records, shards = sum(each.records for each in sets), sum(each.filled for each in sets)
            # What is left of a damaged shard would make the others seem smaller than they were.
            remains = [damaged[path] for each in sets for path in damaged.keys() & each.paths]
            whole_size = size - sum(row.size - row.lost for row in remains)
            whole = shards - len(remains)
            shard = whole_size / whole if whole else 0
            found[name] = _Typical(size / records, max(shard, size / shards))
        return found


def _in_shard(row: Row, skips: Sequence[Skip]) -> Loss:
    failed = sum(skip.reason in CONTENT_REASONS for skip in skips)
    exact = row.exact or failed == len(skips)
    cut = not exact and any(skip.reason in CUT_REASONS for skip in skips)
    return Loss(row.lost_records + failed, exact, row.lost, row.absent, row.repeated, int(cut))


def _of_whole(row: Row, each: float, typical: _Typical) -> Loss:
    """An error page is no measure of the shard that it stands for, but its fellows are.

    Writers do make empty shards, so an empty file alone is no evidence of a loss.
    """
    size = row.size + row.absent
    stands_for_one = diagnosis_of(row.content).failed_copy and row.size and not row.absent
    if stands_for_one or row.content == "missing":
        size = max(size, round(typical.shard))
    return Loss(_estimate(size, each), False, row.lost, size - row.size)


def _estimate(size: int, each: float) -> int:
    return max(1, round(size / each)) if size and each else 0
