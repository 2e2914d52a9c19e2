"""The LMDB file: checksummed values, and a tally that shows when one is missing.

LMDB trusts its file, and dies of SIGBUS or SIGABRT when that trust is misplaced. So this module
only ever runs in a helper process, which `store` starts and outlives. It keeps one database open.
"""

import errno
import fcntl
import os
import resource
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import chain, islice
from operator import itemgetter, xor
from typing import Any, TypeVar
from zlib import crc32

from tfrecordfs.index.base.allocator import bulk

from . import file_checksum as seal

ROW, PAGE, BATCH = b"r", b"p", b"b"
PATH_KEY = 17  # ROW and a digest of the path, or BATCH and a number; the rest says which sort
DATA = "data.mdb"
FULL_CHECK_BELOW = 256 << 20  # in a larger file, pages are checked as they are used

_WRITE_AT_ONCE, _CHECK_AT_ONCE = 1000, 32
_TALLY_KEY, _BATCH_TALLY_KEY = b"t", b"u"
_TALLY = struct.Struct("<QIQI")  # rows and the XOR of their checksums; the same for pages
_BATCH_TALLY = struct.Struct("<QI")
_CHECK, _PAYLOAD = itemgetter(slice(4)), itemgetter(slice(4, None))

Changes = dict[bytes, bytes | None]
Digest = Callable[[list[bytes]], list[bytes]]
T = TypeVar("T")


class Damaged(Exception):
    pass


class Database:
    def __init__(self, folder: str, marker: str | None) -> None:
        """`marker` is the file that users of a writable index hold a shared lock on."""
        import lmdb

        self._lmdb = lmdb
        self._path = os.path.join(folder, DATA)
        self._frozen = marker is None
        if marker:
            self._users = os.open(marker, os.O_RDONLY)
            fcntl.flock(self._users, fcntl.LOCK_SH)
        elif not os.path.getsize(self._path):
            raise Damaged("the file is empty")
        with self._errors():
            self._env = self._open(folder, readonly=self._frozen, lock=not self._frozen)
            self._identity = os.stat(self._path)
            if not self._frozen:
                self._env.reader_check()
            needed = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
            if os.path.getsize(self._path) < needed:
                raise Damaged("the file is cut short")

    def load(self, digests: Mapping[bytes, Digest]) -> tuple[dict[bytes, list[bytes]], int]:
        """Check the file. Returns its batches of each sort, and how many pages it has.

        `digests` has a function for each sort that is wanted. Where the file has no batches, that
        makes them from the rows.
        """

        def work(txn: Any) -> tuple[dict[bytes, list[bytes]], int]:
            tally = self._tally(txn)
            parts = [(ROW, tally[:2]), (PAGE, tally[2:])]
            if batched := txn.get(_BATCH_TALLY_KEY):
                counts = _BATCH_TALLY.unpack(_without_crc(_BATCH_TALLY_KEY, batched))
                parts.insert(0, (BATCH, [*counts]))
            results: dict[bytes, list[bytes]] = {sort: [] for sort in digests}
            for key, payload in chain.from_iterable(_scan(txn, *parts[0])):
                if (found := results.get(key[PATH_KEY:])) is not None:
                    found.append(payload)
            for sort, digest in () if batched else digests.items():
                results[sort] = digest(sorted(results[sort]))  # by path, as a table is
            if self._identity.st_size < FULL_CHECK_BELOW and not (self._frozen and self._sealed()):
                for part in parts[1:]:
                    deque(_scan(txn, *part), maxlen=0)
            return results, tally[2]

        with bulk():
            return self._transact(work)

    def get(self, key: bytes) -> bytes | None:
        value = self._transact(lambda txn: txn.get(key))
        return None if value is None else _without_crc(key, value)

    def replaced(self) -> bool:
        """Whether the file was rebuilt, published again or deleted since it was opened."""
        try:
            return not os.path.samestat(os.stat(self._path), self._identity)
        except OSError:
            return True

    def write(self, changes: Changes) -> None:
        """One transaction. None deletes a key, or with a bare path key and "*", all its rows."""

        def work(txn: Any) -> None:
            tally = self._tally(txn)
            empty = not any(tally)  # then keys come in order, and LMDB can fill its pages
            for key, payload in sorted(changes.items(), key=lambda change: change[0]):
                every = key[PATH_KEY:] == b"*"
                for each in _keys(txn, key[:PATH_KEY]) if every else [key]:
                    _change(txn, tally, each, payload, empty)
            _put(txn, _TALLY_KEY, _TALLY.pack(*tally))

        self._transact(work, write=True)

    def sweep(self, pages_of: Callable[[bytes], list[bytes]]) -> None:
        """Delete the pages that no row names, unless another process may still be serving them."""

        def orphans(txn: Any) -> Changes:
            rows = chain.from_iterable(_scan(txn, ROW, self._tally(txn)[:2]))
            live = {key for _, row in rows for key in pages_of(row)}
            return {key: None for key in _keys(txn, PAGE) if key not in live}

        try:
            fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.write(self._transact(orphans))
        except BlockingIOError:
            pass
        finally:
            fcntl.flock(self._users, fcntl.LOCK_SH)

    def copy(self, target: str, rows: Changes, pages: list[bytes]) -> None:
        """Write a new, tightly packed database with these rows and batches, and our pages."""
        tally = [0] * 6
        room = 2 * (os.path.getsize(self._path) + sum(len(row or b"") for row in rows.values()))
        with self._errors(), self._open(target, subdir=False, lock=False, sync=False) as env:
            env.set_mapsize(room + (64 << 20))
            keys = sorted({*pages, *rows})
            for first in range(0, len(keys), _WRITE_AT_ONCE):
                with env.begin(write=True) as txn:
                    for key in keys[first : first + _WRITE_AT_ONCE]:
                        if (payload := rows.get(key) or self.get(key)) is None:
                            raise Damaged("a page is missing")
                        txn.put(key, value := _with_crc(key, payload), append=True)
                        _count(tally, key, value, 1)
            with env.begin(write=True) as txn:
                _put(txn, _TALLY_KEY, _TALLY.pack(*tally[:4]))
                _put(txn, _BATCH_TALLY_KEY, _BATCH_TALLY.pack(*tally[4:]))
        seal.append(target)

    def _sealed(self) -> bool:
        """Whether the whole file is vouched for. By now, its path may lead to a newer one."""
        with suppress(OSError), open(self._path, "rb") as file:
            if os.path.samestat(os.fstat(file.fileno()), self._identity):
                if (verdict := seal.holds(file.fileno())) is False:
                    raise Damaged("the file fails its checksum")
                return bool(verdict)
        return False

    def _open(self, path: str, **options: Any) -> Any:
        return self._lmdb.open(
            path, map_size=1 << 20, mode=0o600, create=False, lib_version=0, **options
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """LMDB's exceptions, as either damage or a refusal by the system."""
        try:
            yield
        except self._lmdb.Error as error:
            code = getattr(error, "code", 0)
            # A damaged size in the file's header asks for a map that can't be had.
            unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
            if code > 0 and code != errno.EINVAL and not (code == errno.ENOMEM and unlimited):
                raise OSError(code, os.strerror(code)) from None
            raise Damaged(str(error).rpartition(": ")[2]) from None
        except (MemoryError, OverflowError, SystemError, struct.error):
            raise Damaged("a value has an impossible size") from None

    def _transact(self, work: Callable[[Any], T], write: bool = False) -> T:
        with self._errors():
            while True:
                try:
                    with self._env.begin(write=write) as txn:
                        return work(txn)
                except self._lmdb.MapFullError:
                    self._env.set_mapsize(2 * self._env.info()["map_size"])
                except self._lmdb.MapResizedError:
                    self._env.set_mapsize(0)

    def _tally(self, txn: Any) -> list[int]:
        value = txn.get(_TALLY_KEY)
        if value is not None:
            return list(_TALLY.unpack(_without_crc(_TALLY_KEY, value)))
        if self._frozen or txn.stat()["entries"]:
            raise Damaged("its tally is missing")
        return [0, 0, 0, 0]


def _scan(txn: Any, sort: bytes, tally: list[int]) -> Iterator[Iterator[tuple[bytes, bytes]]]:
    """Checked keys and payloads. They come some at a time, which halves the cost."""
    left, mixed = tally
    cursor = txn.cursor()
    items = iter(cursor if cursor.set_range(sort) else ())
    while some := list(islice(items, min(left, _CHECK_AT_ONCE))):
        keys, values = zip(*some, strict=True)
        payloads = list(map(_PAYLOAD, values))
        checks = list(map(crc32, payloads, map(crc32, keys)))
        if struct.pack(f"<{len(checks)}I", *checks) != b"".join(map(_CHECK, values)):
            raise Damaged("a value fails its checksum")
        left, mixed = left - len(checks), reduce(xor, checks, mixed)
        yield zip(keys, payloads, strict=True)
    if left or mixed or next(items, (b"",))[0].startswith(sort):
        raise Damaged("values are missing")


def _with_crc(key: bytes, payload: bytes) -> bytes:
    return crc32(payload, crc32(key)).to_bytes(4, "little") + payload


def _without_crc(key: bytes, value: bytes) -> bytes:
    if _with_crc(key, value[4:]) != value:
        raise Damaged("a value fails its checksum")
    return value[4:]


def _put(txn: Any, key: bytes, payload: bytes) -> None:
    txn.put(key, _with_crc(key, payload))


def _count(tally: list[int], key: bytes, value: bytes, step: int) -> None:
    at = 2 * (ROW, PAGE, BATCH).index(key[:1])
    tally[at] += step
    tally[at + 1] ^= int.from_bytes(value[:4], "little")


def _change(txn: Any, tally: list[int], key: bytes, payload: bytes | None, append: bool) -> None:
    old, new = txn.get(key), None if payload is None else _with_crc(key, payload)
    if old == new:
        return
    if old is not None:
        _count(tally, key, old, -1)
    if new is None:
        txn.delete(key)
    else:
        if not (append and txn.put(key, new, append=True)):
            txn.put(key, new)
        _count(tally, key, new, 1)


def _keys(txn: Any, prefix: bytes) -> list[bytes]:
    found = []
    cursor = txn.cursor()
    for key in cursor.iternext(values=False) if cursor.set_range(prefix) else ():
        if not key.startswith(prefix):
            break
        found.append(key)
    return found


_opened: list[Database] = []


def call(folder: str, marker: str | None, method: str, *args: object) -> object:
    """The helper's entry point. The first call opens the database."""
    if not _opened:
        _opened.append(Database(folder, marker))
    return getattr(_opened[0], method)(*args)
