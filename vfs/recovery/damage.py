"""What has gone wrong with one version of a shard since it was indexed. Its readers share it."""

import os
import threading
from typing import IO, NamedTuple

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.segments import Extent
from tfrecordfs.vfs.read.readers import Unservable

from .delivery import Delivery


class Spool:
    """An unnamed file that keeps stand-ins, so that they stay the same whatever their donors do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def append(self, data: bytes) -> Extent:
        import tempfile

        with self._lock:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)  # if this falls short, the check on reading it back says so
        return Extent(offset, len(data), crc32c(data))

    def read(self, extent: Extent) -> bytes:
        assert self._file
        if not extent.matches(data := os.pread(self._file.fileno(), extent.size, extent.offset)):
            raise Unservable("the temporary copy of a stand-in is damaged")
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()


class Place(NamedTuple):
    """The place of a record in its segment."""

    start: int
    size: int  # with its framing
    tag: int


class StandIn(NamedTuple):
    start: int  # in its segment
    spool: Spool
    parts: list[Extent]  # in the spool; a large record has one for each of its segments
    donor: tuple[str, int]  # a shard's path, and a record's number


class DamageState:
    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.lock = threading.Lock()  # held while stand-ins are chosen
        self.lasting: set[int] = set()  # segments that reading again did not heal
        self.no_donor: set[int] = set()  # segments for which a search found no stand-ins
        self.rewritten = False  # the file holds other records now, whatever its signature says
        # By the segment that a record starts in, and then by the record's number. An inner dict is
        # replaced and never changed, so that readers need no lock.
        self.stand_ins: dict[int, dict[int, StandIn]] = {}

    def is_clean(self) -> bool:
        return not (self.lasting or self.no_donor or self.rewritten or self.stand_ins)

    def with_stand_ins(self, data: Bytes, segment: int, part: int = 0) -> Bytes:
        """`data` with the stand-ins of a segment laid over it, or a later `part` of a large one."""
        if not (stand_ins := self.stand_ins.get(segment)):
            return data
        patched = bytearray(data)
        for start, spool, parts, _ in stand_ins.values():
            patched[start : start + parts[part].size] = spool.read(parts[part])
        return patched
