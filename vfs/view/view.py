"""The clean tree: lookup, list and open. The mount, `export`, `cat` and the API all read this.

Paths are relative, and the top folder is "". Names and attributes are those of the last update,
and looking at them never touches the source. Opening a file does, and indexes it again if it has
changed. Any thread may call.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from weakref import WeakValueDictionary

from tfrecordfs.index.base.errors import Error, IndexDamaged, UsageError, cause_of
from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.dataset import Catalog, Dataset
from tfrecordfs.index.records.window import WINDOW
from tfrecordfs.index.report import Report
from tfrecordfs.index.sidecars.corrections import Corrections, find_corrections
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import SourceFile, attempts
from tfrecordfs.index.storage.rows import Entry
from tfrecordfs.vfs.read.cache import Reader

from .access import Caller, acting_as
from .contents import Contents
from .context import Context
from .options import ViewOptions
from .version import Node

log = logging.getLogger(__name__)

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.ELOOP)
_REFUSED = (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE)


class File:
    """An open file. It has the same size and bytes until it is closed."""

    def __init__(self, context: Context, node: Node, reader: Reader) -> None:
        self.node = node
        self.size = node.size
        self._stats = context.stats
        self._reader = reader

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` as far as the file goes, or raise EIO."""
        started = time.monotonic()
        try:
            done = self._reader.read_into(buffer, offset)
        except (OSError, Error) as error:
            self._stats.failed()
            log.error("%s: read failed (EIO): %s", quote(self.node.path), cause_of(error))
            raise OSError(errno.EIO, cause_of(error), self.node.path) from error
        self._stats.served(done, time.monotonic() - started)
        return done

    def chunks(self) -> Iterator[memoryview]:
        """The whole file, in order. Each chunk is valid until the next."""
        buffer = memoryview(bytearray(min(WINDOW, self.size)))
        for offset in range(0, self.size, WINDOW):
            yield buffer[: self.read_into(buffer, offset)]

    def close(self) -> None:
        self._reader.close()


class View:
    def __init__(
        self,
        dataset: Dataset,
        catalog: Catalog,
        options: ViewOptions,
        corrections: Corrections | None = None,
    ) -> None:
        self.dataset = dataset
        self.options = options._replace(replicas=tuple(map(self._replica, options.replicas)))
        self.context = Context(dataset, catalog, self.options)
        self.stats = self.context.stats
        # Told the paths whose nodes have been replaced or removed.
        self.on_change: Callable[[list[str]], None] = lambda paths: None
        self._nodes: dict[str, Node] = {}
        self._lock = threading.RLock()  # over the tree, never held for I/O on a shard
        self._changing = threading.Lock()
        self._refreshing: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._contents = Contents(self.context, catalog, corrections)
        dataset.store.rely()

    def close(self) -> None:
        self.context.close()

    def lookup(self, path: str) -> Node:
        if node := self._nodes.get(path):
            return node
        with self._lock:
            contents = self._contents
            is_folder = path in contents.catalog.listing.folders
            entry = None if is_folder else contents.catalog.entries.get(path)
            if not is_folder and not (entry and contents.serves(entry)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            node = Node(self.context, path, entry, contents.sidecars.get(path))
            return self._nodes.setdefault(path, node)

    def peek(self, path: str) -> Node | None:
        try:
            return self.lookup(path)
        except FileNotFoundError:
            return None

    def is_current(self, node: Node) -> bool:
        return self._nodes.get(node.path) is node

    def check_listing(self, folder: str, caller: Caller | None) -> None:
        """Raise unless the caller could list the folder in the source."""
        if caller:
            with acting_as(caller):
                os.close(os.open(self.dataset.tree.locate(folder), os.O_RDONLY | os.O_DIRECTORY))

    def names(self, folder: str, unlisted: bool = False) -> list[str]:
        """The names in a folder, sorted. `unlisted` adds those that only open by exact name."""
        if (names := self._contents.names(folder, listed=not unlisted)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
        return names

    def open(self, path: str, caller: Caller | None = None) -> File:
        node = self.lookup(path)
        if node.entry is None:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        try:
            return self._open(node, caller, force=False)
        except IndexDamaged:
            if self.dataset.options.frozen:
                raise
            return self._open(node, caller, force=True)

    def reload(self) -> Report:
        """Take in added, changed and removed files, unless too much would then be lost."""
        suspects = self.dataset.suspects.copy()
        try:
            catalog = self.dataset.update()
            corrections = find_corrections(self.dataset, catalog)
            report = Report(self.dataset, catalog, corrections)
            report.enforce()
        except Error:
            self.dataset.suspects |= suspects  # scanned again, but still served as they were
            raise
        with self._changing:
            self.dataset.store.rely()
            self._adopt(Contents(self.context, catalog, corrections))
        return report

    def fingerprint(self) -> str:
        """Equal for views with the same names, the same shards and the same sizes of the rest."""
        return self._contents.fingerprint()

    def _replica(self, folder: str) -> str:
        try:
            return self.dataset.tree.resolve(os.path.abspath(folder))
        except OSError as error:
            advice = "Give --replica a folder with the same tree as the source."
            raise UsageError(folder, f"can't use the replica: {cause_of(error)}", advice) from None

    def _adopt(self, contents: Contents, refreshed: str | None = None) -> None:
        """Serve new contents. Nodes that they leave as they were stay, with their cached pages."""
        with self._lock:
            if refreshed is None:
                doubtful = [*self._nodes]
            elif contents.sidecars is self._contents.sidecars:
                doubtful = [refreshed]
            else:
                doubtful = [*{refreshed, *self._contents.sidecars, *contents.sidecars}]
            nodes = filter(None, map(self._nodes.get, doubtful))
            outdated = [node.path for node in nodes if _outdated(node, contents)]
            for path in outdated:
                self._nodes.pop(path).pin()
            self._contents, self.context.catalog = contents, contents.catalog
            self.on_change(outdated)

    # Opening

    def _open(self, node: Node, caller: Caller | None, force: bool) -> File:
        with ExitStack() as opened:
            file = self._open_source(node.path, caller, opened)
            if file and (force or not _describes(node, file.stat)):
                node, file = self._catch_up(node, file, caller, opened)
            return File(self.context, node, node.open(file))

    def _open_source(
        self, path: str, caller: Caller | None, opened: ExitStack
    ) -> SourceFile | None:
        """None if it can't be opened. A listed file must open: some readers retry for ever."""
        for _ in attempts():
            try:
                with acting_as(caller):
                    return opened.enter_context(SourceFile(self.dataset.tree.locate(path)))
            except OSError as error:
                failure = error
                if error.errno in _GONE + _REFUSED:
                    break
        if caller or failure.errno in _REFUSED:
            raise failure
        log.error("%s: can't open the source: %s", quote(path), cause_of(failure))
        return None

    def _catch_up(
        self, node: Node, file: SourceFile, caller: Caller | None, opened: ExitStack
    ) -> tuple[Node, SourceFile | None]:
        """Index a changed file. Returns its node, and an open file that the node describes."""
        path = node.path
        with self._lock:
            turn = self._refreshing.setdefault(path, threading.Lock())
        with turn:
            latest = self.lookup(path)
            if latest is not node and _describes(latest, file.stat):
                return latest, file
            for _ in attempts():
                entry = self._index_again(latest, file.stat)
                after = self._open_source(path, caller, opened)
                if after is None or entry.kind not in ("shard", "unusable", "other"):
                    break
                # `file` is still open, so its inode number can't have gone to another file.
                same = after.stat.inode == file.stat.inode and after.size >= entry.size
                if same and (entry.is_shard or after.stat[:2] == (entry.size, entry.mtime)):
                    found = after.stat._replace(size=entry.size, mtime=entry.mtime)
                    with self._changing:
                        self._adopt(self._contents.replacing(entry, found), refreshed=path)
                        return self.lookup(path), after
                file = after
        log.error(
            "%s has changed, and can't be served: %s",
            quote(path),
            entry.note or "it won't hold still",
        )
        if caller:
            raise OSError(errno.EIO, "the file has changed")
        return latest, None

    def _index_again(self, node: Node, found: Stat) -> Entry:
        old = node.entry
        assert old
        if self.dataset.options.frozen:
            if found.size != old.size:
                return old._replace(kind="unindexed", note="it differs from the frozen index")
            return old._replace(size=found.size, mtime=found.mtime)
        entry = self.dataset.refresh(node.path, found)
        self.dataset.store.rely()
        if entry.kind == "other" and old.is_shard:  # its reader is expecting records
            entry = entry._replace(kind="unusable", lost=entry.size, pages="", records=0, kept=0)
        if entry.is_shard:
            kept, lost = count(entry.records, "record"), amount(entry.lost)
            log.warning("%s was indexed again: %s, %s skipped.", quote(node.path), kept, lost)
        return entry


def _outdated(node: Node, contents: Contents) -> bool:
    listing, old = contents.catalog.listing, node.entry
    found = listing.files.get(node.path) if old else listing.folders.get(node.path)
    if found is None or found[:6] != node.stat[:6]:
        return True
    if old is None:
        return False
    entry = contents.catalog.entries.get(node.path)
    if entry is None or not entry.same_content(old) or not contents.serves(entry):
        return True
    wounds = node.wounds
    wounded = wounds is not None and (wounds.rewritten or bool(wounds.stand_ins))
    return wounded or contents.sidecars.get(node.path) != node.sidecar


def _describes(node: Node, found: Stat) -> bool:
    if (wounds := node.wounds) and wounds.rewritten:
        return False
    return found.version == node.stat.version
