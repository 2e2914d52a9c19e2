"""One copy of a shard, open and scanned: the source's own, or one in another folder."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error, UsageError
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.index.records.inflate import Encoding, Inflated
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import Reason, Skip
from tfrecordfs.index.records.window import ByteSource
from tfrecordfs.index.restore.replicas import open_replica
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.sources.listing import list_source
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage import map_blocks
from tfrecordfs.index.storage.rows import Row, block_names
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.index.storage.stores import MemoryStore

from .gaps import MISPLACED
from .pieces import Piece, pieces_of


class Copy(NamedTuple):
    name: str  # its path, for people
    row: Row
    whole: Piece  # all its bytes
    pieces: list[Piece]  # of a compressed shard, these are places in the inflated bytes
    faults: list[Skip]  # in its compression
    has_copies: bool  # whether damage has repeated some of its records
    is_restored: bool  # whether `whole` differs from the file, by its patches

    @property
    def is_whole(self) -> bool:
        """With its patches, which all its pieces are read with."""
        return self.row.kind == "shard" and not (self.row.skips or self.row.patched_inside)

    @property
    def shows_encoding(self) -> bool:
        """A compressed shard that has lost its start can look plain."""
        return bool(self.row.records) and not self.row.headless


def open_copy(name: str, dataset: Dataset, row: Row, opened: ExitStack) -> Copy:
    """Raises OSError if the file is not as its row describes it."""
    patches = map_blocks.patches_of(row, dataset.map_block)
    file = opened.enter_context(SourceFile(dataset.tree.locate(row.path), patches))
    if not file.stat.signature.matches(dataset.signature(row)):
        raise OSError("it has changed since it was scanned; run the command again")
    raw, is_compressed = RetryingReader(file), row.encoding != "none"
    found = list(
        map_blocks.items(dataset.map_block(row, each) for each in block_names(row.map_blocks))
    )
    faults = [e for e in found if isinstance(e, Skip) and e.decompressed != is_compressed]
    inside = (e for e in found if not isinstance(e, Skip) or e.decompressed == is_compressed)
    pieces = pieces_of(
        _stream(raw, row.encoding, patches), sorted(inside, key=lambda each: each.offset)
    )
    if row.content == "text_mode":
        pieces = [piece._replace(gap=MISPLACED) if piece.gap else piece for piece in pieces]
    elif not (pieces or is_compressed) and has_remains(row):
        pieces = pieces_of(raw, [Skip(0, row.size, Reason.NO_RECORDS)])
    has_copies = any(isinstance(each, Skip) and each.reason == Reason.COPY for each in found)
    return Copy(
        name,
        row,
        Piece(raw, 0, row.size),
        pieces,
        faults,
        has_copies,
        bool(patches.within(0, row.size)),
    )


def has_remains(row: Row) -> bool:
    """Whether a file may hold bytes of its shard, as an error page or a pointer does not."""
    return bool(row.records) or row.content in ("damaged", "cut_short", "compressed", "unknown")


def scan_bytes(raw: ByteSource, encoding: Encoding) -> tuple[list[Piece], bool]:
    """The pieces of some bytes, and whether a stock reader would read them to their end."""
    stream = _stream(raw, encoding)
    pieces = pieces_of(stream, Scanner(stream).scan())
    faults = stream.outcome()[1] if isinstance(stream, Inflated) else ()
    return pieces, not faults and not any(piece.gap for piece in pieces)


def _stream(raw: ByteSource, encoding: Encoding, patches: Patches | None = None) -> ByteSource:
    return raw if encoding == "none" else Inflated(raw, encoding, True, reach=32, patches=patches)


class Replica:
    """A folder with the same tree as the source. It is only read, and no index of it is kept."""

    def __init__(self, path: str, option: str, jobs: int | None) -> None:
        """`option` is the one that named it."""
        try:
            self._tree = Tree(path)
        except Error:
            cause = "this copy is not a folder or a file that can be read"
            advice = f"Give {option} a folder with the same tree as the source."
            raise UsageError(path, cause, advice) from None
        self.path = path
        self.is_one_file = self._tree.only is not None
        self._options = IndexOptions(jobs=jobs, allow_empty=True, all_ordinary=True)
        self._witnesses: dict[str, tuple[Row, SegmentMap]] = {}

    def name_of(self, path: str) -> str:
        return self.path if self.is_one_file else f"{self.path.rstrip('/')}/{path}"

    def holds(self, real: str) -> bool:
        return within(real, self._tree.source)

    def size_of(self, path: str) -> int | None:
        try:
            with open_replica(self._tree, self._tree.source, path) as file:
                return file.size
        except OSError:
            return None

    def names_in(self, folder: str) -> list[str]:
        try:
            return [] if self.is_one_file else os.listdir(self._tree.locate(folder))
        except OSError:
            return []

    def paths(self) -> Iterable[str]:
        """Those of all its files."""
        with suppress(Error):
            return () if self.is_one_file else list_source(self._tree).files
        return ()

    def shard_at(self, path: str) -> Row | None:
        """Its row, if it has records at this path."""
        with suppress(OSError):
            row = self.scan(path)[1] if self.size_of(path) else None
            return row if row and row.records else None
        return None

    def witness(self, path: str) -> tuple[Row, SegmentMap]:
        """As `scan`, for a shard that shows the copy's version. One serves many repairs."""
        if path not in self._witnesses:
            dataset, row = self.scan(path)
            self._witnesses[path] = row, SegmentMap(row, dataset.map_block)
        return self._witnesses[path]

    def scan(self, path: str) -> tuple[Dataset, Row]:
        """Raises OSError unless it has a shard at this path, or the remains of one."""
        path = self._tree.only or path
        dataset = LiveDataset(self._tree, MemoryStore(), self._options)
        try:
            found = dataset.update(only=[path])
        except Error as error:
            raise OSError(error.cause) from None
        row = found.catalog.rows.get(path)
        if row and (has_remains(row) or row.is_empty_stream):
            return dataset, row
        what = next((file.diagnosis or "empty" for file in found.report.files), "")
        raise OSError(f"it has no records ({what})" if what else "it is missing")

    def open(self, path: str, opened: ExitStack) -> Copy:
        return open_copy(self.name_of(path), *self.scan(path), opened)
