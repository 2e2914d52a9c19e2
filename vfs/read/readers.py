"""Builds the reader for each sort of file in the view."""

import threading
from collections.abc import Callable, Sequence

from tfrecordfs.index.records.inflate import Inflated, StreamDamaged
from tfrecordfs.index.records.loops import crc32c
from tfrecordfs.index.records.segments import u32s
from tfrecordfs.index.records.window import WINDOW, Blocks, Memory, read
from tfrecordfs.index.sources.file import SourceFile, attempts
from tfrecordfs.vfs.recovery.chain import Unservable, Verified
from tfrecordfs.vfs.recovery.stand_ins import Substituting

from .cache import Pieces, Reader, is_cached
from .extents import Extents
from .gzip_wrap import Checksums, Stored

Load = Callable[[int], bytes | bytearray]


class Constant(Memory):
    def close(self) -> None:
        pass


class PassThrough:
    """A file that is no shard. There is no checksum for it, but it is never a blend of versions."""

    def __init__(self, file: SourceFile | None, size: int) -> None:
        self.size = size
        self._file = file

    def read_into(self, buffer: memoryview, offset: int) -> int:
        wanted = max(0, min(len(buffer), self.size - offset))
        if not self._file:
            raise Unservable("the source file is gone")
        failure: OSError = Unservable("a short read")
        for _ in attempts():
            try:
                done = self._file.read_into(buffer[:wanted], offset)
                changed = self._file.changed()
            except OSError as error:
                failure = error
                self._file.reopen()
                continue
            if changed:
                raise Unservable("it changed while open; open it again for the new version")
            if done == wanted:
                return done
        raise failure

    def close(self) -> None:
        if self._file:
            self._file.close()


def verbatim(source: Verified) -> Reader:
    """An intact compressed shard, byte for byte."""
    load = _file_blocks(source)
    starts = [*range(0, source.entry.size, WINDOW), source.entry.size]
    return _pieces(source, starts, starts, lambda number: load(starts[number]))


def records(source: Verified, extents: Extents, checksums: Checksums | None) -> Reader:
    """A shard's verified records; as a gzip or zlib stream, given the `checksums` for one."""
    compressed = source.entry.encoding != "none"
    load: Load
    if compressed:
        load = _inflating(source, extents)
    elif source.context.options.on_damage == "substitute" and not checksums:
        load = Substituting(source, extents).load
    else:

        def load(number: int) -> bytes:
            return source.fetch(*extents[number])

    load = checksums.watching(load) if checksums else load
    stream = _pieces(source, extents.starts, extents.offsets, load, ordered=compressed)
    return Stored(stream, checksums) if checksums else stream


def _pieces(
    source: Verified,
    starts: Sequence[int],
    offsets: Sequence[int],
    load: Load,
    ordered: bool = False,
) -> Pieces:
    """`starts` are where the pieces are in the view, and `offsets` where they are in the source."""

    def at_hand(number: int) -> bool:
        last_byte = offsets[number] + starts[number + 1] - starts[number] - 1
        return source.file is not None and is_cached(source.file.fd, last_byte)

    def condemning(number: int) -> bytes | bytearray:
        try:
            return load(number)
        except Unservable:
            source.condemn()
            raise

    return Pieces(
        source.context.cache,
        starts,
        condemning,
        source.close,
        ordered,
        at_hand,
        source.wounds.stand_ins,
    )


def _file_blocks(source: Verified) -> Callable[[int], bytes]:
    """Loads the MiB at an offset of a compressed file."""
    store, entry = source.context.dataset.store, source.entry
    with store.decoding():
        crcs = u32s(store.page(entry.blocks))
    return lambda at: source.fetch(at, min(WINDOW, entry.size - at), crcs[at // WINDOW])


def _inflating(source: Verified, extents: Extents) -> Load:
    entry = source.entry
    stream = Inflated(Blocks(entry.size, _file_blocks(source)), entry.encoding, not entry.members)
    turn = threading.Lock()  # the stream has one position; this holds up no other open file

    def load(number: int) -> bytearray:
        offset, size, crc = extents[number]
        with turn:
            try:
                data = read(stream, offset, size)
            except StreamDamaged:
                data = read(stream, offset, size)  # it goes on with the careful engine
        if crc32c(data) != crc or len(data) != size:
            raise Unservable(f"a checksum mismatch after inflating, at byte {offset:,}")
        return data

    return load
