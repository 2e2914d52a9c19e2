"""Content checks: drop records whose CRCs are good but which TensorFlow can't use.

`check_shard` always runs in a helper process or on a Dask worker, so that TensorFlow never enters
the command or the daemon.
"""

import errno
import json
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple

from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.segments import Segment, Skip
from tfrecordfs.index.records.window import ByteSource, read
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
        share = (row.kept - totals.kept) / max(row.kept, 1)
        lost = row.lost + round((row.size - row.lost) * share)
        keys = "" if totals.records else self._checker.keys_seen()
        return CheckResult(row.path, basis_of(row), **totals._asdict(), lost=lost, keys_seen=keys)

    def _items(self, emit: Emit, blocks: list[bytes]) -> Iterator[Segment | Skip]:
        whole: list[Segment] = []  # one segment, or all those of one large record
        for data in blocks:
            yield from map_blocks.skips(data)
            for segment in map_blocks.segments(data):
                if segment.tags and whole:
                    yield from self._filter(whole)
                    whole = []
                whole.append(segment)
                emit(segment.size * self._row.size // self._row.kept)
        if whole:
            yield from self._filter(whole)

    def _filter(self, whole: list[Segment]) -> Iterator[Segment | Skip]:
        first = whole[0]
        data = memoryview(read(self._source, first.offset, sum(each.size for each in whole)))

        def cut(start: int, stop: int) -> memoryview:
            return data[start - first.offset : stop - first.offset]

        if any(crc32c(cut(offset, offset + size)) != crc for offset, size, crc, _, _ in whole):
            raise OSError(errno.EIO, "it no longer matches the index")
        records = list(first.records())
        payloads = [bytes(cut(at + HEADER, at + size - FOOTER)) for at, size, _ in records]
        faults = self._checker.faults(payloads)
        number, self._number = self._number, self._number + len(records)
        if not faults:
            yield from whole
            return
        decompressed = self._row.encoding != "none"
        for at, (reason, detail, filename) in sorted(faults.items()):
            yield Skip(*records[at][:2], reason, decompressed, number + at, detail, filename)
        for dropped, group in groupby(range(len(records)), faults.__contains__):
            if not dropped:
                run = list(group)
                low, high = run[0], run[-1] + 1
                start, stop = records[low][0], sum(records[high - 1][:2])
                lengths, tags = first.lengths[4 * low : 4 * high], first.tags[low:high]
                yield Segment(start, stop - start, crc32c(cut(start, stop)), lengths, tags)
