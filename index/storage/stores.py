"""The index, as rows and pages. Any thread may call.

The LMDB file is only touched by a helper process (see `database`). When that finds damage, or
dies of it, a writable index is emptied with a message and IndexDamaged tells the caller to scan
again. Pages are never deleted while another process has the index open, so a mount keeps its view
whatever other indexers do.
"""

import errno
import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import Error, IndexDamaged, cause_of
from tfrecordfs.index.base.helper import Child, ChildDied
from tfrecordfs.index.base.table import Table
from tfrecordfs.index.base.text import quote

from . import batch, database
from .database import BATCH, DATA, PAGE, PATH_KEY, ROW, Changes, Damaged
from .location import Location, remove_database
from .map_blocks import DIGEST, Page, page_names
from .rows import Entry, decode

log = logging.getLogger(__name__)

_SCANNED, _SUSPECT, _EVERY = b"", b"!", b"*"
_MOST_FORMER = 2


class Rows(NamedTuple):
    scanned: Table[Entry]
    checked: Table[Entry]  # under the one set of content checks that was asked for
    suspects: set[str]
    has_garbage: bool


class Store:
    def __init__(self, location: Location | None, checks: bytes = b"") -> None:
        """With no location, the index lives in memory and ends with this object."""
        self.location = location
        self.must_save = True  # else changes that can't be written stay in memory
        self._checks = checks
        self._lock = threading.RLock()
        self._pending: Changes = {}
        self._child: Child | None = None
        self._former: list[Child] = []  # with replaced files open, whose pages a view may need
        self._relied_on = False
        self._request: tuple[str, tuple[object, ...]] = ("", ())
        self._loading = False
        self._seen: int | None = None  # the inode of the file that the helper opened

    def start_loading(self) -> None:
        """Let the helper check the file while the caller does something else, then `load`."""
        with self._lock:
            if self.location and not self._loading:
                self._follow_replacement()
                digests = {_SCANNED: batch.repack, self._checks: batch.repack, _SUSPECT: list}
                self._send("load", digests)
                self._loading = True

    def load(self) -> Rows:
        if not self.location:
            return Rows(Table(Entry), Table(Entry), set(), False)
        with self._lock:
            self.start_loading()
            self._loading = False
            with self.decoding():
                rows, pages = self._receive()
                scanned, checked = (
                    batch.unpack(rows.pop(sort, [])) for sort in (_SCANNED, self._checks)
                )
        names = (each.column(field) for each in (scanned, checked) for field in ("pages", "blocks"))
        has_garbage = pages * DIGEST > sum(map(len, chain(*names)))
        return Rows(scanned, checked, set(map(os.fsdecode, rows[_SUSPECT])), has_garbage)

    def page(self, name: str) -> bytes:
        key = _page_key(name)
        with self._lock:
            data: bytes | None = self._pending.get(key)
            if data is None and self.location:
                try:
                    data = self._call("get", key) or self._from_former(key)
                except Error:  # what replaced our file may be unfit
                    if (data := self._from_former(key)) is None:
                        raise
        if data is None:
            raise self._damage("a page is missing")
        return data

    def pages(self, entry: Entry) -> Iterator[bytes]:
        return map(self.page, page_names(entry.pages))

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Around a decoder: a value that passed its checksum and makes no sense is damage too."""
        try:
            yield
        except ValueError as error:
            with self._lock:
                raise self._discard(str(error)) from None

    def put_page(self, page: Page) -> None:
        self._stage(_page_key(page.name), page.data)

    def put(self, entry: Entry) -> None:
        self._stage(_row_key(entry.path, self._sort_of(entry)), entry.encode())
        if not entry.basis:
            self._stage(_row_key(entry.path, _SUSPECT), None)

    def forget(self, path: str) -> None:
        self._stage(_row_key(path, _EVERY), None)

    def mark_suspect(self, path: str) -> None:
        """Have the next run scan a shard again, although its size and mtime are the same."""
        self._stage(_row_key(path, _SUSPECT), os.fsencode(path))
        self.commit()

    def commit(self) -> None:
        with self._lock:
            if not self._pending or not self.location or self.location.frozen:
                return
            try:
                self._follow_replacement()
                self._call("write", self._pending)
                self._pending = {}
            except Error as error:
                if self.must_save:
                    raise
                log.warning("%s The change is kept in memory.", error)

    def sweep(self) -> None:
        if self.location:
            self._call("sweep", _pages_of_row)

    def copy(self, target: str, entries: list[Entry]) -> None:
        """Write a new LMDB file with just these entries, as rows and batches, and their pages."""
        rows = {_row_key(entry.path, self._sort_of(entry)): entry.encode() for entry in entries}
        for sort in dict.fromkeys((_SCANNED, self._checks)):  # the same without content checks
            packed = batch.pack(sorted(entry for entry in entries if self._sort_of(entry) == sort))
            for number, data in enumerate(packed):
                rows[BATCH + number.to_bytes(PATH_KEY - 1, "big") + sort] = data
        self._call("copy", target, rows, [key for entry in entries for key in _page_keys(entry)])

    def rely(self) -> None:
        """A view now serves what was last loaded, so keep that file open if it is replaced."""
        self._relied_on = True

    def adopt(self) -> None:
        """In a fork whose parent lets go: take its helper over, with the index that it has open."""
        if self._child:
            self._child.adopt()

    def close(self, wait: bool = True) -> None:
        with self._lock:
            self._close_helper(wait)
            while self._former:
                self._former.pop().close(wait)

    def _close_helper(self, wait: bool = True) -> None:
        if self._child:
            self._child.close(wait)
        self._child, self._loading = None, False

    def _from_former(self, key: bytes) -> bytes | None:
        for helper in reversed(self._former):
            with suppress(Damaged, ChildDied, OSError):
                helper.send(database.call, "", None, "get", key)
                if (data := helper.receive()) is not None:
                    return bytes(data)
        return None

    def _sort_of(self, entry: Entry) -> bytes:
        return self._checks if entry.basis else _SCANNED

    def _stage(self, key: bytes, value: bytes | None) -> None:
        with self._lock:
            self._pending[key] = value

    def _follow_replacement(self) -> None:
        if self._child and self._call("replaced"):
            if self._relied_on:
                self._former.append(self._child)
                self._child, self._relied_on = None, False
            self._close_helper()
            if len(self._former) > _MOST_FORMER:
                self._former.pop(0).close()

    def _send(self, method: str, *args: object) -> None:
        assert self.location
        if not self._child:
            self.location.prepare()
            self._child = Child()
            self._seen = self._identity()
        marker = None if self.location.frozen else self.location.marker
        self._request = method, args
        self._child.send(database.call, self.location.folder, marker, method, *args)

    def _receive(self, retry: bool = True) -> Any:
        assert self.location and self._child
        try:
            return self._child.receive()
        except (Damaged, ChildDied) as error:
            if isinstance(error, ChildDied) and retry:  # someone may simply have killed it
                self._close_helper()
                self._send(self._request[0], *self._request[1])
                return self._receive(retry=False)
            raise self._discard(str(error)) from None
        except OSError as error:
            raise self._refusal(error) from None
        except BaseException:
            self._child.kill()  # its answer would be taken for the next call's
            self._close_helper()
            raise

    def _call(self, method: str, *args: object) -> Any:
        with self._lock:
            if self._child and not self._child.is_ours():
                self._close_helper()  # a fork must not share its parent's pipe
            if self._loading:
                self._loading = False
                self._receive()
            self._send(method, *args)
            return self._receive()

    def _identity(self) -> int | None:
        assert self.location
        with suppress(OSError):
            return os.stat(os.path.join(self.location.folder, DATA)).st_ino
        return None

    def _discard(self, cause: str) -> Error:
        """Empty a damaged index, unless it is published. Returns the error to raise."""
        self._close_helper()
        if not self.location or self.location.frozen:
            return self._damage(cause)
        try:
            folder = os.open(self.location.folder, os.O_RDONLY)
            try:
                # Writing to a mapped file on a full disk is also SIGBUS, and that is no damage.
                if not os.statvfs(folder).f_bavail:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                fcntl.flock(folder, fcntl.LOCK_EX)
                if self._seen in (None, self._identity()):  # else another process has done it
                    remove_database(self.location.folder)
            finally:
                os.close(folder)
        except OSError as error:
            return self._refusal(error)
        log.warning("The index in %s is damaged (%s); rebuilding it.", self._where(), cause)
        return self._damage(cause)

    def _where(self) -> str:
        return quote(self.location.folder) if self.location else "memory"

    def _damage(self, cause: str) -> IndexDamaged:
        frozen = self.location and self.location.frozen
        advice = "Run `tfrecordfs publish` again." if frozen else "Run the command again."
        folder = self.location.folder if self.location else None
        return IndexDamaged(folder, f"the index is damaged ({cause})", advice)

    def _refusal(self, error: OSError) -> Error:
        assert self.location
        advice = "Check its space and permissions, or choose another folder with --index."
        return Error(self.location.folder, f"can't use the index: {cause_of(error)}", advice)


def _row_key(path: str, sort: bytes) -> bytes:
    return ROW + blake2b(os.fsencode(path), digest_size=16).digest() + sort


def _page_key(name: str) -> bytes:
    return PAGE + bytes.fromhex(name)


def _page_keys(entry: Entry) -> list[bytes]:
    return [_page_key(name) for name in page_names(entry.pages + entry.blocks)]


def _pages_of_row(row: bytes) -> list[bytes]:
    try:
        (entry,) = decode([row])
    except ValueError:  # a suspect's mark
        return []
    return _page_keys(entry)
