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
from hashlib import blake2b
from weakref import WeakValueDictionary

from tfrecordfs.index.attributes import Stat
from tfrecordfs.index.corrections import Corrections, find_corrections
from tfrecordfs.index.dataset import Catalog, Dataset
from tfrecordfs.index.entry import Entry
from tfrecordfs.index.errors import Error, IndexDamaged, UsageError, cause_of
from tfrecordfs.index.names import join, split
from tfrecordfs.index.report import Report
from tfrecordfs.index.source import SourceFile, attempts
from tfrecordfs.index.text import amount, count, quote
from tfrecordfs.index.window import WINDOW

from . import sidecars
from .access import Caller, acting_as
from .context import Context
from .node import Node
from .options import ViewOptions
from .pieces import Reader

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
        self._adopt(catalog, corrections)

    def close(self) -> None:
        self.context.close()

    def lookup(self, path: str) -> Node:
        if node := self._nodes.get(path):
            return node
        with self._lock:
            is_folder = path in self._listing.folders
            entry = None if is_folder else self._entries.get(path)
            if not is_folder and not (entry and self._served(entry, listed=False)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            node = Node(self.context, path, entry, self._sidecars.get(path))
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
        with self._lock:
            if folder not in self._listing.children:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
            prefix, withheld = join(folder, ""), self._withheld(listed=not unlisted)
            names = self._listing.children[folder]
            return [name for name in names if prefix + name not in withheld]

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
            self._adopt(catalog, corrections)
        return report

    def fingerprint(self) -> str:
        """Equal for views with the same names, the same shards and the same sizes of the rest."""
        digest = blake2b(repr(self.options[:2]).encode(), digest_size=16)
        with self._lock:
            rows = self._entries.scan("path", "kind", "pages", "blocks", "size")
            withheld = self._withheld(listed=False)
        for path, kind, pages, blocks, size in sorted(rows):
            if path not in withheld:
                digest.update(os.fsencode(f"{path}\0{kind} {pages} {blocks} {size}\0"))
        return digest.hexdigest()

    # What is served

    def _replica(self, folder: str) -> str:
        try:
            return self.dataset.tree.resolve(os.path.abspath(folder))
        except OSError as error:
            advice = "Give --replica a folder with the same tree as the source."
            raise UsageError(folder, f"can't use the replica: {cause_of(error)}", advice) from None

    def _served(self, entry: Entry, listed: bool) -> bool:
        if entry.kind != "other":
            return entry.is_shard
        if entry.content == "special" or self._sidecars.get(entry.path, entry) is None:
            return False
        policy = self.options.other_files
        if policy == "show" or (policy == "unlisted" and not listed):
            return True
        return not self._has_shards(split(entry.path)[0])

    def _withheld(self, listed: bool) -> set[str]:
        """The files that are not served, or not listed."""
        if listed not in self._withheld_paths:
            rest = self._entries.rows(self._entries.where("kind", lambda kind: kind != "shard"))
            withheld = {entry.path for entry in rest if not self._served(entry, listed)}
            self._withheld_paths[listed] = withheld
        return self._withheld_paths[listed]

    def _has_shards(self, folder: str) -> bool:
        if folder not in self._shard_folders:
            inside = (self._entries.get(join(folder, n)) for n in self._listing.children[folder])
            self._shard_folders[folder] = any(entry and entry.is_shard for entry in inside)
        return self._shard_folders[folder]

    def _adopt(
        self, catalog: Catalog, corrections: Corrections | None = None, refreshed: str | None = None
    ) -> None:
        """Serve a new catalog. Nodes that it leaves as they were stay, with their cached pages."""
        self.dataset.store.rely()
        corrections = corrections or find_corrections(self.dataset, catalog)
        planned = sidecars.plan(self.context, catalog, corrections)
        with self._lock:
            doubtful = (
                [*self._nodes] if refreshed is None else [refreshed, *self._sidecars, *planned]
            )
            self._listing, self._entries = catalog.listing, catalog.entries
            self._sidecars: dict[str, sidecars.Sidecar | None] = planned
            self._shard_folders: dict[str, bool] = {}
            self._withheld_paths: dict[bool, set[str]] = {}
            outdated = [
                p for p in dict.fromkeys(doubtful) if p in self._nodes and self._outdated(p)
            ]
            for path in outdated:
                self._nodes.pop(path).pin()
            self.context.catalog = catalog
            self.on_change(outdated)

    def _outdated(self, path: str) -> bool:
        node = self._nodes[path]
        old, entry = node.entry, self._entries.get(path)
        found = self._listing.files.get(path) if old else self._listing.folders.get(path)
        if found is None or found[:6] != node.stat[:6]:
            return True
        if old is None:
            return False
        if entry is None or not entry.same_content(old) or not self._served(entry, False):
            return True
        wounds = node.wounds
        wounded = wounds is not None and (wounds.rewritten or bool(wounds.stand_ins))
        return wounded or self._sidecars.get(path) != node.sidecar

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
                        self._adopt(self.context.catalog.replacing(entry, found), refreshed=path)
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
        if entry.kind == "other" and old.is_shard:  # its reader is expecting records
            entry = entry._replace(kind="unusable", lost=entry.size, pages="", records=0, kept=0)
        if entry.is_shard:
            kept, lost = count(entry.records, "record"), amount(entry.lost)
            log.warning("%s was indexed again: %s, %s skipped.", quote(node.path), kept, lost)
        return entry


def _describes(node: Node, found: Stat) -> bool:
    if (wounds := node.wounds) and wounds.rewritten:
        return False
    return found.version == node.stat.version
