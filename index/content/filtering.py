"""Puts one shard's records through the content checks, and makes its map blocks again.

`check_shard` always runs in a helper process or on a Dask worker, so that TensorFlow never enters
the command or the daemon.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.patches import Patches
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
from tfrecordfs.index.storage.rows import CheckResult, Row

from .checks import Checks, Fault
from .schema import Fact, SchemaChecker

_BATCH = 64  # records; progress is told after each batch


class Checker(Protocol):
    def faults(self, payloads: dict[int, bytes]) -> dict[int, Fault]:
        """What is wrong with which records. Both are keyed by the record's number."""


def check_shard(
    emit: Emit,
    location: str,
    row: Row,
    blocks: list[bytes],
    patches: Patches,
    checks: Checks,
    rules: Sequence[Fact],
) -> tuple[CheckResult, bool]:
    """Returns the result, and whether the file read badly once and then read well.

    `rules` are those of the schema of the shard's set, as far as that is known yet.
    """

    def check(source: ByteSource) -> CheckResult:
        if row.encoding != "none":
            source = Inflated(source, row.encoding, True, patches=patches)
        return _Filter(emit, source, row, checks, rules).run(blocks)

    with SourceFile(location, patches) as file:
        try:
            return check(RetryingReader(file)), False
        except OSError:
            return check(RetryingReader(file, read_twice=True)), True


class _Filter:
    """A record that one checker drops gets a skip, and is not shown to the checkers after it."""

    def __init__(
        self, emit: Emit, source: ByteSource, row: Row, checks: Checks, rules: Sequence[Fact]
    ) -> None:
        self._emit = emit
        self._source = source
        self._row = row
        self._number = 0  # of the next record
        self._checked = 0  # bytes of records
        self._schema = SchemaChecker(rules) if checks.schema else None
        self._checkers: list[Checker] = [self._schema] if self._schema else []
        self._tensorflow = None
        if checks.example:
            from .tf_checks import TensorFlowChecker

            self._tensorflow = TensorFlowChecker(checks.features, checks.images)
            self._checkers.append(self._tensorflow)
        if checks.function:
            from .user_function import FunctionChecker

            self._checkers.append(FunctionChecker(checks.function, row.path))

    def run(self, blocks: list[bytes]) -> CheckResult:
        row = self._row
        totals = map_blocks.pack_all(self._items(blocks), self._emit)
        lost = row.lost_if_keeping(totals.kept)
        result = CheckResult(path=row.path, basis=row.identity, **totals._asdict(), lost=lost)
        if self._tensorflow and not totals.records:
            result = result._replace(keys_seen=self._tensorflow.keys_seen())
        return self._schema.noted_in(result) if self._schema else result

    def _items(self, blocks: list[bytes]) -> Iterator[Segment | Skip]:
        for whole in whole_records(map_blocks.items(blocks)):
            yield from [whole] if isinstance(whole, Skip) else self._filter(whole)

    def _filter(self, whole: list[Segment]) -> Iterator[Segment | Skip]:
        from .shapes import filename_in  # protobuf is slow to import, and only the helpers need it

        data, start, first = load(self._source, whole), whole[0].offset, self._number
        records = list(enumerate(whole[0].records(), first))
        self._number += len(records)
        decompressed = self._row.encoding != "none"
        dropped: list[bool] = []
        for batch in (records[at : at + _BATCH] for at in range(0, len(records), _BATCH)):
            payloads = {
                number: bytes(data[at - start + HEADER : at - start + size - FOOTER])
                for number, (at, size, _) in batch
            }
            faults: dict[int, Fault] = {}
            for checker in self._checkers:
                faults |= checker.faults({n: p for n, p in payloads.items() if n not in faults})
            self._advance(sum(size for _, (_, size, _) in batch))
            dropped += (number in faults for number in payloads)
            for number, (reason, detail) in sorted(faults.items()):
                offset, size, _ = records[number - first][1]
                filename = filename_in(payloads[number])
                yield Skip(offset, size, reason, decompressed, number, detail, filename)
        rest = drop_records(whole, dropped, Reason.BAD_EXAMPLE, lambda _: data)
        yield from (item for item in rest if isinstance(item, Segment))

    def _advance(self, size: int) -> None:
        """Progress is counted in bytes of the file, which may be compressed."""
        row, before = self._row, self._checked
        self._checked += size
        self._emit(self._checked * row.size // row.kept - before * row.size // row.kept)
