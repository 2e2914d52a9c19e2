"""The three places where an index can be: in memory, in a working folder, or published.

Any thread may call. Each store has one lock, which is held while its helper works, except during
`load`: that has a helper of its own, so a reload holds up no reader.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from tfrecordfs.index.base.errors import Error, IndexDamaged, Malformed
from tfrecordfs.index.base.text import quote

from . import location, migration, schema
from .database import Database
from .index_file import IndexFile
from .map_blocks import MapBlock
from .published_file import PublishedFile
from .rows import Value
from .schema import Changes, Stored

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_MOST_KEPT = 3  # files that are held open for a view: the one that it serves, and two before it


class Store(ABC):
    """What every store can do. By default the methods after `map_block` do nothing."""

    folder: str | None

    @abstractmethod
    def load(
        self, meanwhile: Callable[[], T], only: Collection[str] | None = None
    ) -> tuple[Stored, T]:
        """Read the values of all files, or `only` of some. `meanwhile` is called as that runs."""

    @abstractmethod
    def put(self, value: Value | MapBlock) -> None:
        """Hold a value in memory until the next `commit`."""

    @abstractmethod
    def map_block(self, name: str) -> bytes | None: ...

    def look_up(self, paths: Collection[str]) -> Stored:
        """The values that some files have by now. Unlike `load`, it starts no helper."""
        return Stored()

    def commit(self) -> None:
        """Save what was put. If this raises Error, the values stay in memory for the next try."""

    def prune(self, gone: Collection[str], sweep: bool) -> None:
        """Forget some paths. With `sweep`, also delete the map blocks that nothing names."""

    def is_as_loaded(self) -> bool:
        """False if the index lost what `load` returned, by being deleted or set aside."""
        return True

    def keep_open(self) -> None:
        """A view serves from the present file, so keep that readable even if it is replaced."""

    def give_to(self, pid: int) -> None:
        """Both sides of a fork call this, with the process that is to use the open files."""

    def close(self) -> None:
        """End the helpers. The store can still be used, and then starts another."""


class MemoryStore(Store):
    """Keeps only the map blocks, for as long as this object lives."""

    def __init__(self) -> None:
        self.folder = None
        self._blocks: dict[str, bytes] = {}

    def load(
        self, meanwhile: Callable[[], T], only: Collection[str] | None = None
    ) -> tuple[Stored, T]:
        return Stored(), meanwhile()

    def put(self, value: Value | MapBlock) -> None:
        if isinstance(value, MapBlock):
            self._blocks[value.name] = value.data

    def map_block(self, name: str) -> bytes | None:
        return self._blocks.get(name)


class _FolderStore(Store):
    """What the two stores on disk share: following a file that may be replaced at any time."""

    folder: str

    def __init__(self, folder: str, checks: bytes) -> None:
        """`checks` is the digest of the content checks whose results are wanted."""
        self.folder = folder
        self._checks = checks
        self._lock = threading.RLock()
        self._unsaved: Changes = {}
        self._file: IndexFile | None = None
        self._loaded: IndexFile | None = None
        self._kept: list[IndexFile] = []

    @abstractmethod
    def _open(self, whole: bool = False) -> IndexFile:
        """`whole` says that the values of all files are about to be loaded."""

    def _on_damage(self, file: IndexFile, error: IndexDamaged) -> None:
        """Called before IndexDamaged goes on to the caller."""

    def load(
        self, meanwhile: Callable[[], T], only: Collection[str] | None = None
    ) -> tuple[Stored, T]:
        file = self._open(whole=only is None)
        try:
            found, other = self._guarded(file, lambda: self._read(file, meanwhile, only))
        except BaseException:
            file.close()
            raise
        with self._lock:
            if self._file and self._file.is_at_its_path() and file.is_at_its_path():
                file.close()  # both are the same file
            else:
                self._switch_to(file)
            self._loaded = self._file
        return found, other

    def map_block(self, name: str) -> bytes | None:
        key = schema.block_key(name)
        with self._lock:
            if data := self._unsaved.get(key):
                return data
            for former in self._kept:
                with suppress(Error):
                    if former is not self._file and (data := former.call(Database.get, key)):
                        return data
            file = self._file = self._file or self._open()
            return self._guarded(file, file.start(Database.get, key))

    def keep_open(self) -> None:
        with self._lock:
            if self._file and self._file not in self._kept:
                self._kept.append(self._file)
            if len(self._kept) > _MOST_KEPT:
                self._kept.pop(0).close()

    def give_to(self, pid: int) -> None:
        for file in filter(None, (self._file, *self._kept)):
            file.give_to(pid)

    def close(self) -> None:
        with self._lock:
            self._switch_to(None)
            while self._kept:
                self._kept.pop().close()

    def _read(
        self, file: IndexFile, meanwhile: Callable[[], T], only: Collection[str] | None
    ) -> tuple[Stored, T]:
        """The helper reads during `meanwhile`, and then checks the map blocks while we parse."""
        with self._lock:
            marks = schema.marks_among(self._unsaved)
        reading = file.start(schema.read, self._checks, only)
        other = meanwhile()
        unparsed = reading()
        checking = file.start(Database.check_blocks) if only is None else lambda: None
        try:
            found = schema.interpret(unparsed, marks)
        except Malformed as error:
            raise file.damaged(error.args[0]) from None
        checking()
        return found, other

    def _switch_to(self, file: IndexFile | None) -> None:
        if self._file and self._file not in self._kept:
            self._file.close()
        self._file = file

    def _guarded(self, file: IndexFile, result: Callable[[], T]) -> T:
        try:
            return result()
        except IndexDamaged as error:
            self._on_damage(file, error)
            raise


class PublishedStore(_FolderStore):
    """An immutable index. It is never written to, locked or discarded."""

    _first: IndexFile | None = None  # the file that was loaded first

    def load(
        self, meanwhile: Callable[[], T], only: Collection[str] | None = None
    ) -> tuple[Stored, T]:
        try:
            loaded = super().load(meanwhile, only)
        except Error:  # it may have been published again as we read it
            loaded = super().load(meanwhile, only)
        self._first = self._first or self._loaded
        return loaded

    def put(self, value: Value | MapBlock) -> None:
        raise location.never_changes(self.folder)

    def map_block(self, name: str) -> bytes | None:
        try:
            data = super().map_block(name)
        except Error:  # the file may have gone stale, and the next call opens it anew
            data = super().map_block(name)
        if data is None and self._first and not self._first.is_at_its_path():
            cause = "the index was published again, without the records of this version of the file"
            raise Error(self.folder, cause, "Run `tfrecordfs reload`, and open the file again.")
        return data

    def _open(self, whole: bool = False) -> IndexFile:
        location.require_published(self.folder)
        return PublishedFile(self.folder, wants_copy=whole)


class WorkingStore(_FolderStore):
    """An index that the processes of one host share.

    A file that proves to be damaged is set aside, and IndexDamaged tells the caller to scan again.
    Map blocks are never deleted while another process has the index open, so a mount keeps its
    view whatever other indexers do.
    """

    def __init__(self, folder: str, checks: bytes, source: str) -> None:
        super().__init__(folder, checks)
        self._source = source

    def put(self, value: Value | MapBlock) -> None:
        with self._lock:
            if isinstance(value, MapBlock):
                self._unsaved[schema.block_key(value.name)] = value.data
            else:
                self._unsaved.update(schema.changes_for(value, self._checks))

    def look_up(self, paths: Collection[str]) -> Stored:
        with suppress(Error, Malformed):  # the files are then scanned
            return schema.interpret(self._call(schema.read, self._checks, paths), [])
        return Stored()

    def commit(self) -> None:
        with self._lock:
            if self._unsaved:
                self._call(Database.write, self._unsaved)
                self._unsaved = {}

    def prune(self, gone: Collection[str], sweep: bool) -> None:
        if gone:
            self._call(schema.forget, gone)
        if sweep:
            self._call(schema.sweep)

    def copy(self, target: str, values: Iterable[Value], private: Collection[str]) -> set[str]:
        """See `schema.copy`."""
        changes = (schema.changes_for(value, self._checks).items() for value in values)
        payloads = {key: payload for each in changes for key, payload in each if payload}
        return self._call(schema.copy, target, payloads, private)

    def is_as_loaded(self) -> bool:
        return self._file is self._loaded

    def _call(
        self, function: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a function of `schema` on the file that is at the index's path now."""
        with self._lock:
            file = self._file
            if file and not file.exists():
                location.prepare_working(self.folder, self._source)  # it may have been removed
            elif not (file and file.is_at_its_path()):
                self._switch_to(file := self._open())
            assert file
            return self._guarded(file, file.start(function, *args, **kwargs))

    def _read(
        self, file: IndexFile, meanwhile: Callable[[], T], only: Collection[str] | None
    ) -> tuple[Stored, T]:
        return super()._read(file, meanwhile, only) if file.exists() else (Stored(), meanwhile())

    def _open(self, whole: bool = False) -> IndexFile:
        marker = location.prepare_working(self.folder, self._source)
        with location.refusals(self.folder):
            migration.upgrade_marker(self.folder)
        return IndexFile(self.folder, marker)

    def _on_damage(self, file: IndexFile, error: IndexDamaged) -> None:
        with self._lock, location.refusals(self.folder), location.locked(self.folder):
            if file is self._file:
                self._file = None
            if file in self._kept:
                self._kept.remove(file)
            if file.is_at_its_path():  # else another process has already set it aside
                kept = quote(location.set_aside(self.folder, "damaged"))
                said = "%s: %s; rebuilding it. The old one is kept as %s."
                log.warning(said, quote(self.folder), error.cause, kept)
