"""What a view has served, healed, restored, substituted and refused. Any thread may call."""

import threading
import time
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tfrecordfs.index.storage.rows import Row

_TRAIL = 32
LATENCY_BUCKETS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0)


class Substitution(NamedTuple):
    shard: str
    record: int
    donor_shard: str
    donor_record: int


class Substitutions(NamedTuple):
    """Many in one shard, as columns, because there may be a million."""

    shard: str
    records: Sequence[int]
    donors: Sequence[int]

    def each(self) -> Iterator[Substitution]:
        for record, donor in zip(self.records, self.donors, strict=True):
            yield Substitution(self.shard, record, self.shard, donor)


class Stats:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes_sent = 0
        self.tallies: list[Sequence[int]] = []  # of the bytes that readers have read themselves
        self.read_seconds = 0.0
        self.reads_by_latency = [0] * (len(LATENCY_BUCKETS) + 1)
        self.healed_reads = 0
        self.failed_reads = 0
        self.substituted_records = 0
        self.stand_ins: list[Substitutions] = []  # since the last reload
        self.dropped_by_shard: dict[str, int] = {}  # since the view was made
        self.restored_by_shard: dict[str, int] = {}  # the same
        self.exact_failures: set[str] = set()  # shards that are not ordinary, and have given EIO
        self.opens = self.shard_opens = 0
        self.opened_shards: set[str] = set()
        # The latest opens of the source's files, each with how much had been served before it.
        self.trail: deque[tuple[str, int]] = deque(maxlen=_TRAIL)
        self.last_open = 0.0  # when the last of them was; monotonic
        self.refused_write: dict[str, object] | None = None  # the first
        self.last_download = 0.0  # when a reader last fetched from costly storage; monotonic
        self.outages = 0
        self.waiting_since: float | None = None  # Unix time; `Outages` looks after these two

    def served(self, size: int, seconds: float) -> None:
        with self._lock:
            self._bytes_sent += size
            self.read_seconds += seconds
            self.reads_by_latency[bisect_left(LATENCY_BUCKETS, seconds)] += 1

    @property
    def bytes_in_process(self) -> int:
        return sum(map(sum, self.tallies))

    @property
    def bytes_served(self) -> int:
        return self._bytes_sent + self.bytes_in_process

    def healed(self) -> None:
        with self._lock:
            self.healed_reads += 1

    def failed(self) -> None:
        with self._lock:
            self.failed_reads += 1

    def opened(self, row: Row | None) -> None:
        """A file that the job has made has no row."""
        with self._lock:
            self.opens += 1
            if row:
                self.trail.append((row.path, self.bytes_served))
                self.last_open = time.monotonic()
            if row and row.is_shard:
                self.shard_opens += 1
                self.opened_shards.add(row.path)

    def refused(self, path: str, is_protected: bool, is_hidden: bool) -> None:
        refusal = {"path": path, "protected": is_protected, "hidden": is_hidden}
        self.refused_write = self.refused_write or refusal

    def substituted(self, shard: str, donors: Mapping[int, int]) -> None:
        records, of_donors = array("I", donors), array("I", donors.values())
        with self._lock:
            self.substituted_records += len(donors)
            self.stand_ins.append(Substitutions(shard, records, of_donors))

    def start_stand_ins(self, stored: Mapping[str, Mapping[int, int]]) -> None:
        """At a mount or a reload, only the stored stand-ins remain. None is counted twice."""
        told = {(each.shard, record) for each in self.stand_ins for record in each.records}
        self.stand_ins = []
        for shard, donors in stored.items():
            self.substituted(shard, donors)
            self.substituted_records -= sum((shard, record) in told for record in donors)

    def substituted_in(self, shard: str) -> set[int]:
        return {n for group in self.stand_ins if group.shard == shard for n in group.records}

    @property
    def substitutions(self) -> Iterator[Substitution]:
        return (each for group in self.stand_ins for each in group.each())

    def restored(self, shard: str, records: int) -> None:
        """A shard has this many restored records in all. A scan may tell what a read has told."""
        with self._lock:
            self.restored_by_shard[shard] = max(records, self.restored_by_shard.get(shard, 0))

    @property
    def restored_records(self) -> int:
        with self._lock:
            return sum(self.restored_by_shard.values())

    def dropped(self, records: Mapping[str, int]) -> None:
        with self._lock:
            for shard in filter(records.get, records):
                self.dropped_by_shard[shard] = self.dropped_by_shard.get(shard, 0) + records[shard]

    @property
    def dropped_records(self) -> int:
        with self._lock:
            return sum(self.dropped_by_shard.values())
