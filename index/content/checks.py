"""Content checks: drop records whose CRCs are good but which TensorFlow can't use.

`check_shard` always runs in a helper process or on a Dask worker, so that TensorFlow never enters
the command or the daemon.
"""

import json
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.segments import (
    Reason,
    Segment,
    Skip,
    drop_records,
    load,
    whole_records,
)
from tfrecordfs.index.records.window import ByteSource
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.map_blocks import Emit
from tfrecordfs.index.storage.migration import basis_of
from tfrecordfs.index.storage.rows import CheckResult, Row


class Checks(NamedTuple):
    example: bool = False
    features: tuple[str, ...] = ()
    images: tuple[str, ...] = ()

    @classmethod
    def of(cls, example: bool, features: Iterable[str], images: Iterable[str]) -> "Checks":
        """In one form, so that requests which mean the same share their stored results."""
        decoded = tuple(sorted(set(images)))
        required = tuple(sorted({*features, *decoded}))
        return cls(example or bool(required), required, decoded)

    @property
    def key(self) -> bytes:
        """Tells this set's results from any other's. Empty when nothing is checked."""
        return blake2b(json.dumps(self).encode(), digest_size=8).digest() if self.example else b""


def check_shard(
    emit: Emit, location: str, row: Row, blocks: list[bytes], checks: Checks
) -> tuple[CheckResult, bool]:
    """Returns the result, and whether the file read badly once and then read well."""
    with SourceFile(location) as file:
        try:
            return _Filter(RetryingReader(file), row, checks).run(emit, blocks), False
        except OSError:
            source = RetryingReader(file, read_twice=True)
            return _Filter(source, row, checks).run(emit, blocks), True


class _Filter:
    """Makes a shard's map blocks again, with a skip in place of each record that fails."""

    def __init__(self, source: ByteSource, row: Row, checks: Checks) -> None:
        from .tf_checks import Checker

        self._source = source if row.encoding == "none" else Inflated(source, row.encoding, True)
        self._row = row
        self._checker = Checker(checks.features, checks.images)
        self._number = 0  # of the next record

    def run(self, emit: Emit, blocks: list[bytes]) -> CheckResult:
        row = self._row
        totals = map_blocks.pack_all(self._items(emit, blocks), emit)
        lost = row.lost_if_keeping(totals.kept)
        keys = "" if totals.records else self._checker.keys_seen()
        return CheckResult(row.path, basis_of(row), **totals._asdict(), lost=lost, keys_seen=keys)

    def _items(self, emit: Emit, blocks: list[bytes]) -> Iterator[Segment | Skip]:
        for whole in whole_records(self._found(emit, blocks)):
            yield from [whole] if isinstance(whole, Skip) else self._filter(whole)

    def _found(self, emit: Emit, blocks: list[bytes]) -> Iterator[Segment | Skip]:
        for data in blocks:
            yield from map_blocks.skips(data)
            for segment in map_blocks.segments(data):
                yield segment
                emit(segment.size * self._row.size // self._row.kept)

    def _filter(self, whole: list[Segment]) -> Iterator[Segment | Skip]:
        data, start, records = load(self._source, whole), whole[0].offset, list(whole[0].records())
        payloads = [bytes(data[at - start :][HEADER : size - FOOTER]) for at, size, _ in records]
        faults = self._checker.faults(payloads)
        number, self._number = self._number, self._number + len(records)
        decompressed = self._row.encoding != "none"
        for at, (reason, detail, filename) in sorted(faults.items()):
            yield Skip(*records[at][:2], reason, decompressed, number + at, detail, filename)
        dropped = [at in faults for at in range(len(records))]
        rest = drop_records(whole, dropped, Reason.BAD_EXAMPLE, lambda _: data)
        yield from (item for item in rest if isinstance(item, Segment))
