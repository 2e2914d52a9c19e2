"""Opens a file that has turned out not to be as its version describes it. Any thread may call.

The file is scanned again. If it has only lost records, its readers are best served by what they
were promised, so these are tried in turn:

1. The same version, healed by replicas, or with stand-ins if the shard can have them.
2. A version with the same count and offsets, if a sidecar has already told a reader of those.
3. What the scan found. That is also what a file gets that has other records now.

The last is refused where it would be wrong data: with records of another file among its own, or at
other offsets than a reader has been told. Likewise, the records that a repair has brought back wait
for a reload, if a reader has been told of the count or the offsets.
"""

import errno
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from tfrecordfs.index.base.errors import LossError, cause_of
from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.judge.names import is_log
from tfrecordfs.index.records.window import ByteSource, Memory
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import SECTOR, SourceFile
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.recovery.donors import BadDonor, Borrower
from tfrecordfs.vfs.recovery.refill import Survivors, refill

from .contents import Item
from .opener import File, Opener, Owner, Spoilt
from .sidecars import ServedSidecars
from .version import Version

log = logging.getLogger(__name__)

_SCANS_TO_CATCH_UP = 4
_REFILL_LIMIT = 2 << 30  # bytes of temporary files, for all refilled shards together


class Host(Owner, Protocol):
    """What renewing needs of the view."""

    suspects: dict[str, object]

    def current(self, path: str) -> tuple[Version, Item]: ...

    def replace(
        self, row: Row, found: Stat, marks: dict[str, object], enforce: bool = False
    ) -> tuple[Version, Item]: ...


class Request(NamedTuple):
    """An `open` that has got as far as the source file."""

    version: Version
    file: SourceFile | None  # None if it is gone
    open_source: Callable[[], SourceFile | None]  # opens it again, with the same rights
    is_for_another_user: bool
    spoilt: str = ""  # what a check of the whole shard found, if its signature is unchanged


class _Scan(NamedTuple):
    row: Row
    found: Stat  # what the view shows for it
    file: SourceFile | None  # the file that it describes, open
    marks: dict[str, object]  # see `View._take`


class Renewal:
    def __init__(self, host: Host, opener: Opener, served: ServedSidecars) -> None:
        self._host = host
        self._opener = opener
        self._served = served
        self._lock = threading.Lock()
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def open(self, request: Request) -> File:
        stale, file = request.version, request.file
        has_changed = bool(file and not stale.describes(file.stat))
        with self._lock:
            turn = self._turns.setdefault(stale.path, threading.Lock())
        with turn:
            version, item = self._host.current(stale.path)
            if (version is not stale or has_changed) and (not file or version.describes(file.stat)):
                return self._opener.open(version, item, file, False)  # another thread was quicker
            try:
                return self._renew(request._replace(version=version), item, has_changed)
            except LossError as error:
                cause = error.cause
            except Unservable as error:
                cause = cause_of(error)
            except Spoilt as error:  # a frozen index takes a file of the right size on trust
                cause = ""
                request = request._replace(spoilt=str(error))
        if not cause:
            return self.open(request._replace(version=self._host.current(stale.path)[0]))
        if request.spoilt:
            log.error("%s is damaged, and can't be salvaged: %s.", quote(item.path), cause)
            return self._opener.open(version, item, file, False)
        log.error("%s has changed, and can't be served: %s.", quote(item.path), cause)
        if request.is_for_another_user:
            raise OSError(errno.EIO, "the file has changed")
        return self._opener.open(version, item, None, False)

    def _renew(self, request: Request, item: Item, has_changed: bool) -> File:
        host, file, old = self._host, request.file, item.row
        assert old
        if request.spoilt:
            log.warning("%s is damaged (%s), so it is salvaged.", quote(old.path), request.spoilt)
        may_be_damage = bool(request.spoilt)
        if file and has_changed and old.kind == "shard":
            before = request.version.stat
            may_be_damage = file.stat.inode == before.inode and file.size <= before.size
        scan = self._scan(request, old, may_be_damage and host.options.allows_stand_ins(old.path))
        row = scan.row
        has_gained = old.is_shard and row.records > old.records
        if has_gained and (self._served.gave_count(old) or self._served.gave_offsets(old)):
            row = host.dataset.as_before(old, row) or row
        places = host.dataset.survivors(old, row) if may_be_damage else None
        if places is not None and row.records < old.records:
            if opened := self._as_promised(request, item, scan, places):
                return opened
        elif places is None and request.spoilt and row.skips:
            raise Unservable("it has records that were not indexed, which may be another file's")
        is_salvage = bool(request.spoilt) or (places is not None and row.records < old.records)
        enforce = is_salvage or host.options.is_exact(old.path)
        renewed = host.replace(row, scan.found, scan.marks, enforce)
        dropped = max(0, old.records - row.records) if is_salvage else newly_lost(old, row)
        host.stats.dropped(old.path, dropped)
        if row.is_shard and (row.verified != old.verified or row.records != old.records):
            kept, lost = count(row.records, "record"), amount(row.lost)
            log.warning("%s was indexed again: %s, %s skipped.", quote(row.path), kept, lost)
        is_unread = host.dataset.options.frozen and not request.spoilt
        return self._opener.open(*renewed, scan.file, None if is_unread else False)

    def _as_promised(
        self, request: Request, item: Item, scan: _Scan, places: list[int]
    ) -> File | None:
        """For a shard that has only lost records. None if its reader may have what is left."""
        old, options = item.row, self._host.options
        assert old
        replaceable = self._opener.plan(old).replaceable
        if not request.spoilt and (replaceable or options.replicas):
            with suppress(OSError, Spoilt):
                return self._same_version(request.version, item, scan)
        gave_offsets = self._served.gave_offsets(old)
        may_refill = options.allows_stand_ins(old.path) and not (old.saved or is_log(old.path))
        if may_refill and not replaceable and (gave_offsets or self._served.gave_count(old)):
            with suppress(OSError, Spoilt, BadDonor):
                return self._refilled(old, scan, places)
        if gave_offsets and places != list(self._opener.lenders.segments(scan.row).firsts[:-1]):
            raise Unservable("its records would move, and its offset index has been read")
        return None

    def _scan(self, request: Request, old: Row, may_be_damage: bool) -> _Scan:
        """Index the file again. Raises `Unservable` if that gives nothing to serve.

        The scan opens the file by name, and it may be replaced or written to at any moment. So it
        is opened once before the scan and once after, and the result counts if both are the same
        inode. The first stays open meanwhile, so its inode number can't have gone to another file.
        A shard may have grown since, because the records that were found are still there.
        """
        host, path, file = self._host, old.path, request.file or request.open_source()
        failure: Failure | None = None
        for _ in range(_SCANS_TO_CATCH_UP):
            if file is None:
                break
            marks = {path: host.suspects[path]} if path in host.suspects else {}
            is_hurt = may_be_damage and bool(request.spoilt or file.size < old.size)
            row = (host.dataset.salvage if is_hurt else host.dataset.refresh)(old, file.stat)
            before, file = file, request.open_source()
            if isinstance(row, Failure):  # it counts only if no outage can have been the cause
                was_out = host.outages.outlast(path, 0, SECTOR)
                if failure and not was_out:
                    break
                failure = None if was_out else row
            elif file:
                failure = None
                scanned = before.stat._replace(size=row.size, mtime=row.mtime)
                found = file.stat._replace(size=row.size, mtime=row.mtime)
                may_have_grown = file.size >= row.size and (row.is_shard or old.is_shard)
                if scanned.signature.matches((found if may_have_grown else file.stat).signature):
                    if old.is_shard and not row.is_shard:  # its reader is expecting records
                        row = row._replace(kind="unusable", lost=row.size)
                    return _Scan(row, found, file, marks)
        if request.spoilt and (not file or (failure and failure.kind == "unreadable")):
            if not file and host.outages.outlast(path, 0, SECTOR):
                return self._scan(request._replace(file=None), old, may_be_damage)
            empty = Row(path, old.size, old.mtime, "unusable", "damaged", lost=old.size)
            # With another size, the next open takes the file for changed, and tries it again.
            return _Scan(empty, request.version.stat._replace(size=0), file, {})
        raise Unservable(failure.cause if failure else "it won't hold still")

    def _same_version(self, version: Version, item: Item, scan: _Scan) -> File:
        assert item.row and scan.file
        if not self._host.options.replicas:
            self._opener.lenders.require_room(item.row, *_lost(item.row, scan.row))
        opened = self._opener.open(version, item, scan.file, check=True)
        version.accepted = scan.file.stat.signature
        return opened

    def _refilled(self, old: Row, scan: _Scan, places: list[int]) -> File:
        opener, lenders, lost = self._opener, self._opener.lenders, _lost(old, scan.row)
        lenders.require_room(old, *lost)
        in_use = sum(each.row.kept for each in list(opener.refills.values()))
        if in_use + old.kept > _REFILL_LIMIT:
            raise Unservable("there is no room for it in the temporary folder")
        # With no members it is not served as it is, and with `retry` it is a new version.
        row = old._replace(size=scan.row.size, mtime=scan.row.mtime, members=0, retry=True)
        with ExitStack() as opened:
            records: ByteSource = Memory(b"")
            if scan.file and scan.row.records:
                records = opened.enter_context(opener.records_of(scan.row, scan.file))
            left = lenders.segments(scan.row)
            made = refill(
                row, Survivors(Borrower(scan.row, scan.file), left, places, records), lenders
            )
        opener.refills[row.path] = made
        renewed = self._host.replace(row, scan.found, scan.marks)
        lenders.add(row.path, *lost)
        opener.stand_ins.announce(row, made.gifts)
        return opener.open(*renewed, scan.file)


def newly_lost(old: Row, new: Row) -> int:
    """How many more records a shard lacks than its earlier version did."""
    if new.lost <= old.lost and not (new.known_size and new.size < old.size):
        return 0
    return max(0, old.records - new.records, (new.lost_records - old.lost_records) * new.exact)


def _lost(old: Row, new: Row) -> tuple[int, int]:
    """Records and bytes."""
    return old.records - new.records, old.kept - new.kept
