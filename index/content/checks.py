"""Content checks: drop records whose CRCs are good but which TensorFlow can't use.

`check_shard` is a job like those in `survey`, and always runs in a helper process or on a Dask
worker, so that TensorFlow never enters the command or the daemon.
"""

import errno
import json
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple

from tfrecordfs.index.build.identify import Surveyed
from tfrecordfs.index.build.spans import Emit
from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.segments import Segment, Skip
from tfrecordfs.index.records.window import Source, read
from tfrecordfs.index.sources.file import Patient, SourceFile
from tfrecordfs.index.storage import map_blocks as page
from tfrecordfs.index.storage.rows import Entry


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


def basis_of(entry: Entry) -> str:
    return page.Page.of(entry._replace(verified=0).encode()).name


def check_shard(
    emit: Emit, location: str, entry: Entry, pages: list[bytes], checks: Checks
) -> Surveyed:
    with SourceFile(location) as file:
        try:
            return Surveyed(_Sieve(Patient(file), entry, checks).run(emit, pages), False)
        except OSError:
            source = Patient(file, doubting=True)
            return Surveyed(_Sieve(source, entry, checks).run(emit, pages), True)


class _Sieve:
    def __init__(self, source: Source, entry: Entry, checks: Checks) -> None:
        from .tf_checks import Judge

        compressed = entry.encoding != "none"
        self._source = Inflated(source, entry.encoding, True) if compressed else source
        self._entry = entry
        self._judge = Judge(checks.features, checks.images)
        self._number = 0

    def run(self, emit: Emit, pages: list[bytes]) -> Entry:
        entry = self._entry
        totals = page.paginate(self._sift(emit, pages), emit)
        share = (entry.kept - totals.kept) / max(entry.kept, 1)
        return entry.with_totals(totals)._replace(
            lost=entry.lost + round((entry.size - entry.lost) * share),
            note="" if totals.records else self._judge.keys_seen(),
            basis=basis_of(entry),
        )

    def _sift(self, emit: Emit, pages: list[bytes]) -> Iterator[Segment | Skip]:
        batch: list[Segment] = []  # one segment, or all the pieces of one large record
        for data in pages:
            yield from page.skips(data)
            for segment in page.segments(data):
                if segment.tags and batch:
                    yield from self._sift_batch(batch)
                    batch = []
                batch.append(segment)
                emit(segment.size * self._entry.size // self._entry.kept)
        if batch:
            yield from self._sift_batch(batch)

    def _sift_batch(self, batch: list[Segment]) -> Iterator[Segment | Skip]:
        first = batch[0]
        data = memoryview(read(self._source, first.offset, sum(piece.size for piece in batch)))

        def cut(start: int, stop: int) -> memoryview:
            return data[start - first.offset : stop - first.offset]

        if any(crc32c(cut(offset, offset + size)) != crc for offset, size, crc, _, _ in batch):
            raise OSError(errno.EIO, "it no longer matches the index")
        records = list(first.records())
        payloads = [bytes(cut(at + HEADER, at + size - FOOTER)) for at, size, _ in records]
        faults = self._judge.faults(payloads)
        number, self._number = self._number, self._number + len(records)
        if not faults:
            yield from batch
            return
        decompressed = self._entry.encoding != "none"
        for at, (reason, detail, filename) in sorted(faults.items()):
            yield Skip(*records[at][:2], reason, decompressed, number + at, detail, filename)
        for dropped, group in groupby(range(len(records)), faults.__contains__):
            if not dropped:
                run = list(group)
                low, high = run[0], run[-1] + 1
                start, stop = records[low][0], sum(records[high - 1][:2])
                lengths, tags = first.lengths[4 * low : 4 * high], first.tags[low:high]
                yield Segment(start, stop - start, crc32c(cut(start, stop)), lengths, tags)
