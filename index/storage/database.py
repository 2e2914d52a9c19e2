"""An LMDB file with a checksum on every value, and a tally that shows when one is missing.

LMDB trusts its file, and dies of SIGBUS or SIGABRT when that trust is misplaced. So this module
only ever runs in a helper process, which `index_file` starts and outlives.

`Damaged` is raised only for proof that the file is bad. Running out of memory is no proof.
"""

import errno
import fcntl
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import chain, islice, takewhile
from operator import itemgetter, xor
from typing import Any, TypeVar
from zlib import crc32

from . import file_checksum

T = TypeVar("T")

FORMAT = 3
DATA, LOCK = "data.mdb", "lock.mdb"
FILES, BLOCKS = b"r", b"p"  # the two sections, by the first byte of their keys
# A smaller file is read whole when it is loaded. In a large one, map blocks are read as needed.
LARGE = 256 << 20

_TALLY_KEY = b"t"
# For each section: how many values, and the XOR of their checksums. Then the format of the values.
_TALLY = struct.Struct("<QIQIB")
_WRITE_AT_ONCE, _CHECK_AT_ONCE = 1000, 32
# From LMDB's header page: the page size, the flags of the free list, and those of the main tree.
_WORD = struct.calcsize("P")
_META = struct.Struct(f"={3 * _WORD + 16}xIH{5 * _WORD + 6}xH")
_TREE_FLAGS, _INTEGER_KEYS = 0x7E, 0x08
_CHECKSUM, _PAYLOAD = itemgetter(slice(4)), itemgetter(slice(4, None))


class Damaged(Exception):
    pass


class Transaction:
    def __init__(self, txn: Any) -> None:
        self._txn = txn
        stored = self.get(_TALLY_KEY)
        if stored is None and txn.stat()["entries"]:
            raise Damaged("its tally is missing")
        numbers = (
            _TALLY.unpack(stored.ljust(_TALLY.size, b"\0")) if stored else (0, 0, 0, 0, FORMAT)
        )
        self._tally: list[int] = list(numbers[:-1])
        self.format: int = numbers[-1]  # 0 if the file does not say

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._txn.get(key)
        if value is not None and _with_checksum(key, value[4:]) != value:
            raise Damaged("a value fails its checksum")
        return value and value[4:]

    def count(self, section: bytes) -> int:
        return self._tally[_place_in_tally(section)]

    def keys(self, prefix: bytes) -> list[bytes]:
        cursor = self._txn.cursor()
        found = cursor.iternext(values=False) if cursor.set_range(prefix) else ()
        return list(takewhile(lambda key: key.startswith(prefix), found))

    def scan(self, section: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Every key and payload of a section, checked against their checksums and the tally."""
        return chain.from_iterable(self._scan_some(section))

    def _scan_some(self, section: bytes) -> Iterator[Iterable[tuple[bytes, bytes]]]:
        left, mixed = self.count(section), self._tally[_place_in_tally(section) + 1]
        cursor = self._txn.cursor()
        items = iter(cursor if cursor.set_range(section) else ())
        # Checking several values with each call halves the time.
        while some := list(islice(items, min(left, _CHECK_AT_ONCE))):
            keys, values = zip(*some, strict=True)
            payloads = list(map(_PAYLOAD, values))
            checksums = list(map(crc32, payloads, map(crc32, keys)))
            if struct.pack(f"<{len(some)}I", *checksums) != b"".join(map(_CHECKSUM, values)):
                raise Damaged("a value fails its checksum")
            left, mixed = left - len(some), reduce(xor, checksums, mixed)
            yield zip(keys, payloads, strict=True)
        if left or mixed or next(items, (b"",))[0].startswith(section):
            raise Damaged("values are missing")

    def write(self, changes: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Put values, or delete those that are None. Keys in order make the smallest file."""
        self._txn.delete(_TALLY_KEY)  # it is the last key, so nothing could be appended after it
        for key, payload in changes:
            old, new = self._txn.get(key), payload and _with_checksum(key, payload)
            if old == new:
                continue
            if old is not None:
                self._add_to_tally(key, old, -1)
            if new is None:
                self._txn.delete(key)
                continue
            if not self._txn.put(key, new, append=True):
                self._txn.put(key, new)
            self._add_to_tally(key, new, 1)
        self._txn.put(_TALLY_KEY, _with_checksum(_TALLY_KEY, _TALLY.pack(*self._tally, FORMAT)))

    def _add_to_tally(self, key: bytes, value: bytes, step: int) -> None:
        self._tally[_place_in_tally(key)] += step
        self._tally[_place_in_tally(key) + 1] ^= int.from_bytes(value[:4], "little")


class Database:
    def __init__(self, path: str, marker: str | None) -> None:
        """Users of a working index hold a shared lock on its `marker`. A published one has none."""
        self._path = path
        if marker:
            self._users = os.open(marker, os.O_RDONLY)
            fcntl.flock(self._users, fcntl.LOCK_SH)
        elif not os.path.getsize(self._path):
            raise Damaged("the file is empty")
        with _translated_errors():
            if marker:
                self._env = _open(os.path.dirname(path))
                self._env.reader_check()  # frees the slots of readers that were killed
            else:
                self._env = _open(path, subdir=False, readonly=True, lock=False)
            self._opened = os.stat(self._path)
            needed = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
            # LMDB may leave free pages at the end unwritten, so a short file is not yet proof.
            if os.path.getsize(self._path) < needed and find_flaw(path):
                raise Damaged("the file is cut short")
            if not marker and not self._env.stat()["entries"]:
                raise Damaged("its tally is missing")

    def transact(self, work: Callable[[Transaction], T], write: bool = False) -> T:
        """`work` is run again from its start whenever LMDB's memory map has to grow."""
        import lmdb

        with _translated_errors():
            while True:
                try:
                    with self._env.begin(write=write) as txn:
                        return work(Transaction(txn))
                except lmdb.MapFullError:
                    self._env.set_mapsize(2 * self._env.info()["map_size"])
                except lmdb.MapResizedError:  # another process has grown it
                    self._env.set_mapsize(0)

    def get(self, key: bytes) -> bytes | None:
        return self.transact(lambda txn: txn.get(key))

    def write(self, changes: dict[bytes, bytes | None]) -> None:
        self.transact(lambda txn: txn.write(sorted(changes.items())), write=True)

    def check_blocks(self) -> None:
        """Check the map blocks now, unless there are so many that this would delay every start."""
        if self._opened.st_size < LARGE and not self._has_good_checksum():
            self.transact(lambda txn: sum(1 for _ in txn.scan(BLOCKS)))

    @contextmanager
    def sole_user(self) -> Iterator[None]:
        """Keep other processes out. Raises BlockingIOError if one has the index open."""
        try:
            fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            fcntl.flock(self._users, fcntl.LOCK_SH)

    def block_keys(self) -> list[bytes]:
        return self.transact(lambda txn: txn.keys(BLOCKS))

    def copy_to(
        self,
        target: str,
        values: dict[bytes, bytes],
        blocks: Iterable[bytes],
        changes: Mapping[bytes, Callable[[bytes], bytes]] = {},
    ) -> None:
        """Give a file that nobody else uses `values`, and those of our `blocks` that it lacks.

        `changes` has a function for each key whose value is to be changed on the way.
        """

        def payload_of(key: bytes) -> bytes:
            if (payload := values.get(key) or self.get(key)) is None:
                raise OSError(errno.ESTALE, "the working index was replaced meanwhile")
            return changes[key](payload) if key in changes else payload

        keys = sorted({*blocks, *values})
        sizes = [*map(os.path.getsize, (self._path, target)), *map(len, values.values())]
        with _translated_errors(), _open(target, subdir=False, lock=False, sync=False) as env:
            env.set_mapsize(2 * sum(sizes) + (64 << 20))
            for start in range(0, len(keys) or 1, _WRITE_AT_ONCE):  # an empty index has a tally too
                with env.begin(write=True) as txn:
                    lacking = [k for k in keys[start : start + _WRITE_AT_ONCE] if not txn.get(k)]
                    Transaction(txn).write((key, payload_of(key)) for key in lacking)

    def _has_good_checksum(self) -> bool:
        """Only a published file has one. By now its path may lead to a newer file."""
        with suppress(OSError), open(self._path, "rb") as file:
            if os.path.samestat(os.fstat(file.fileno()), self._opened):
                if (verdict := file_checksum.holds(file.fileno())) is False:
                    raise Damaged("the file fails its checksum")
                return bool(verdict)
        return False


def find_flaw(path: str) -> str | None:
    """What is wrong with the file's structure, according to a checker that can't crash on it."""
    from lmdb.verify import VerifyError, verify

    before = os.stat(path).st_mtime_ns
    try:
        flaws = verify(path, subdir=False)  # type: ignore[no-untyped-call]
    except VerifyError as error:
        flaws = [str(error)]
    flaws = flaws or _wrong_flags(path)
    # The checker takes no lock, so another process's writes could have looked like a flaw.
    return str(flaws[0]) if flaws and os.stat(path).st_mtime_ns == before else None


def _wrong_flags(path: str) -> list[str]:
    """The checker passes over the flags of the two trees, and LMDB aborts if they are wrong."""
    with open(path, "rb") as file:
        page_size = _META.unpack(file.read(_META.size))[0]
        for offset in (0, page_size):
            _, free, main = _META.unpack(os.pread(file.fileno(), _META.size, offset))
            # The free list's field also holds the flags that the file was first opened with.
            if free & _TREE_FLAGS != _INTEGER_KEYS or main & _TREE_FLAGS:
                return ["its header has the wrong flags"]
    return []


def _open(path: str, **options: Any) -> Any:
    import lmdb

    return lmdb.open(path, map_size=1 << 20, mode=0o600, create=False, lib_version=0, **options)


@contextmanager
def _translated_errors() -> Iterator[None]:
    """Sort LMDB's errors into damage, a refusal by the system, and what could be either."""
    import lmdb

    try:
        yield
    except lmdb.Error as error:
        code, cause = getattr(error, "code", 0), str(error).rpartition(": ")[2]
        if isinstance(error, lmdb.CorruptedError | lmdb.PageNotFoundError):
            raise Damaged(cause) from None
        # A damaged size in the file's header gives these two as well.
        if code > 0 and code not in (errno.EINVAL, errno.ENOMEM):
            raise OSError(code, os.strerror(code)) from None
        raise RuntimeError(cause) from None


def _with_checksum(key: bytes, payload: bytes) -> bytes:
    return crc32(payload, crc32(key)).to_bytes(4, "little") + payload


def _place_in_tally(key: bytes) -> int:
    return 0 if key.startswith(FILES) else 2
