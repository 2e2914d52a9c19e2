"""How much each file has lost, going by all the evidence. docs/report.md gives the rules."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tfrecordfs.index.classify.diagnoses import diagnosis_of
from tfrecordfs.index.records.segments import CONTENT_REASONS, Skip
from tfrecordfs.index.storage.rows import Row


class Loss(NamedTuple):
    path: str
    records: int = 0
    exact: bool = True  # else `records` is an estimate, or is 0 because nothing allows one
    skipped: int = 0  # bytes of the file
    absent: int = 0  # bytes that should be there too
    repeated: int = 0  # those of the skipped bytes that are no loss
    # What shows a loss that the file itself does not.
    witness: Literal["", "index", "metadata", "series"] = ""
    is_only_empty: bool = False  # an empty file, with nothing to say that it should not be

    @property
    def size(self) -> int:
        return self.skipped - self.repeated + self.absent

    @property
    def is_uncounted(self) -> bool:
        """Whether records may be missing that nothing can count."""
        return not (self.exact or self.is_only_empty)


class Typical(NamedTuple):
    """The mean sizes, in bytes of files, among a shard's fellows. They are 0 where it has none."""

    record: float = 0
    shard: float = 0


def percent_lost(losses: Sequence[Loss], shard_bytes: int) -> float:
    """The share that is lost of all the bytes that the shards should have."""
    whole = shard_bytes + sum(loss.absent - loss.repeated for loss in losses)
    return 100 * sum(loss.size for loss in losses) / whole if whole > 0 else 0.0


def loss_of(row: Row, skips: Sequence[Skip], stated: int | None, typical: Typical) -> Loss:
    """`stated` is the number of records that the dataset's metadata gives the file."""
    each = (row.size - row.lost) / row.records if row.records else typical.record
    loss = _in_shard(row, skips, each) if row.kind == "shard" else _of_whole(row, each, typical)
    if row.known_size:
        absent = max(0, row.known_size - row.size)
        records = max(loss.records, _estimate(row.lost + absent, each))
        loss = Loss(row.path, records, False, row.lost, absent, row.repeated, "index")
    written = stated if stated is not None else row.known_records or -1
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
    return loss._replace(records=missing, exact=True)


def loss_of_absent(
    path: str, size: int, former: Row | None, stated: int | None, typical: Typical
) -> Loss:
    """Of a shard that is missing, or that has `size` bytes which can't be had."""
    row = Row(path, size, 0, "unusable", "" if size else "missing", lost=size)
    if former and former.records:
        row = row._replace(
            known_records=former.known_records or former.written_records,
            known_size=former.known_size or former.size,
        )
    loss = loss_of(row, (), stated, typical)
    return loss._replace(witness="" if size else "series", is_only_empty=False)


def _in_shard(row: Row, skips: Sequence[Skip], each: float) -> Loss:
    checked = [skip for skip in skips if skip.reason in CONTENT_REASONS]
    records, exact = row.lost_records, row.exact
    if not row.examined:  # it is intact, or comes from the published index of an older release
        costly = sum(not skip.is_only_wrapping for skip in skips) - len(checked)
        records = max(0, _estimate(row.lost, each) - len(checked)) if costly else 0
        exact = not costly
    return Loss(row.path, records + len(checked), exact, row.lost, row.absent, row.repeated)


def _of_whole(row: Row, each: float, typical: Typical) -> Loss:
    """An error page is no measure of the shard that it stands for, but its fellows are.

    Writers do make empty shards, so an empty file alone is no evidence of a loss.
    """
    size = row.size + row.absent
    stands_for_one = diagnosis_of(row.content).failed_copy and row.size and not row.absent
    if stands_for_one or row.content == "missing":
        size = max(size, round(typical.shard))
    return Loss(
        row.path, _estimate(size, each), False, row.lost, size - row.size, is_only_empty=not size
    )


def _estimate(size: int, each: float) -> int:
    return max(1, round(size / each)) if size and each else 0
