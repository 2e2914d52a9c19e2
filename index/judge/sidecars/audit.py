"""What `check` finds in the files that describe shards. It reads all that they say."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.paths import join, split, within
from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.judge import names
from tfrecordfs.index.judge.findings import Code, Finding
from tfrecordfs.index.judge.series import ends_with_place
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.judge.verdicts import Verdicts
from tfrecordfs.index.records.window import read
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.map_blocks import BlockReader
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from . import pairing

_HADOOP_HEADER = 8

_Faults = Iterator[tuple[str, str, str]]  # each is a path, a problem and a fix


class SidecarAudit:
    """A sidecar that is right about what a damaged shard once was is not at fault."""

    def __init__(self, verdicts: Verdicts, tree: Tree, read_block: BlockReader) -> None:
        self._verdicts, self._catalog = verdicts, verdicts.catalog
        self._tree, self._read_block = tree, read_block
        self._damaged = {each.path for each in verdicts.findings if each.code != Code.BAD_CONTENT}
        checksums = (row.path for row in self._catalog.diagnosed("hadoop_crc"))
        self._checksums = names.checksum_files(checksums)

    def findings(self) -> Iterator[Finding]:
        faults = chain(self._orphans(), self._tfds(), self._offset_indexes(), self._hadoop())
        return (Finding(Code.UNFIT_SIDECAR, *each) for each in faults)

    def _orphans(self) -> _Faults:
        """An offset index or a checksum file that is left may be the only sign of a lost shard."""
        catalog, verdicts = self._catalog, self._verdicts
        stems = {path: split(covered)[1] for path, covered in self._checksums.items()}
        stems |= {row.path: pairing.stem_of(row) for row in catalog.diagnosed("offset_index")}
        shards = chain(verdicts.missing, *(e.paths for e in verdicts.roles.sets)) if stems else ()
        known = {stem for path in shards for stem in names.stems_of(split(path)[1])}
        sets = set(map(set_of, known))
        for path, stem in stems.items():
            beside = join(split(path)[0], stem)
            is_there = stem in known or self._tree.excludes(beside) or beside in catalog.rows
            if not is_there and set_of(stem) in sets:
                fix = "Fetch that shard again. If it is meant to be missing, delete this file too."
                yield path, f"It describes the shard {quote(stem)}, which is missing.", fix

    def _tfds(self) -> _Faults:
        fix = "Fetch it again, or write it again with `tfds.folder_dataset.write_metadata`."
        catalog, corrections = self._catalog, self._verdicts.corrections
        for path, why in corrections.unusable_tfds.items():
            yield path, f"TFDS can't use it: {why}.", fix
        for each in self._verdicts.roles.sets:
            folder = split(first := each.paths[0])[0]
            info, features = join(folder, names.TFDS_INFO), join(folder, names.TFDS_FEATURES)
            if not (features in catalog.rows and names.says_tfrecord(first)):
                continue
            if ends_with_place(first) and not os.path.lexists(self._tree.place(info)):
                yield info, "It is missing, and TFDS needs it.", fix
            try:
                json.loads(Path(self._tree.locate(features)).read_bytes())
            except (OSError, ValueError, RecursionError) as error:
                yield features, f"TFDS can't read it: {cause_of(error)}.", fix
            if ends_with_place(first) and each.encodings - {"none"}:
                problem = "Its shards are compressed, and TFDS reads them as if they were not."
                yield info, problem, "Decompress the shards, and keep their names."
        for shard, stated in corrections.stated.items():
            if (row := catalog.unchecked.get(shard)) and row.records > stated:
                above = [p for p in corrections.tfds if within(f"/{shard}", f"/{split(p)[0]}")]
                problem = f"It gives {quote(shard)} {count(stated, 'record')}"
                yield max(above, key=len, default=shard), f"{problem}, not {row.records:,}.", fix

    def _offset_indexes(self) -> _Faults:
        """The corrections compare only the totals, which stay the same when a shard is shuffled."""
        unfit = set(self._verdicts.corrections.unfit_indexes)
        indexes = pairing.indexes_in(self._catalog)
        for index, shard in pairing.pair(indexes, self._verdicts.roles.shards()):
            if index.path in unfit if shard.path in self._damaged else self._differs(index, shard):
                problem = f"It does not list the offsets of the records in {quote(shard.path)}."
                fix = "Make it again, as with `tfrecord2idx`."
                if index.listed_bytes > max(shard.size, shard.kept):
                    listed = count(index.listed_records, "record")
                    problem += f" It lists {listed}, past that shard's end."
                    fix = "If the shard was cut short, repair it. Otherwise make this file again."
                yield index.path, problem, fix

    def _differs(self, index: Row, shard: Row) -> bool:
        sizes = SegmentMap(shard, self._read_block).sizes()
        wanted = chain.from_iterable(zip(accumulate(sizes, initial=0), sizes, strict=False))
        with suppress(OSError, ValueError):
            text = Path(self._tree.locate(index.path)).read_text("utf-8-sig")
            return list(map(int, text.split())) != list(wanted)
        return True

    def _hadoop(self) -> _Faults:
        """Hadoop refuses a file that its `.NAME.crc` does not fit."""
        for path, shard in self._checksums.items():
            if self._verdicts.roles.is_data(shard) and shard not in self._damaged:
                with suppress(OSError):
                    if not _sums_fit(*map(self._tree.locate, (path, shard))):
                        problem = f"It has the checksums of another version of {quote(shard)}."
                        yield path, problem, "Delete it, as Hadoop reads the shard without it."


def _sums_fit(sums_at: str, shard_at: str) -> bool:
    """It has a CRC-32 for each chunk. The first, the last and their number tell a stale file."""
    with SourceFile(sums_at) as sums, SourceFile(shard_at) as shard:
        chunk = min(int.from_bytes(read(sums, 4, 4), "big"), shard.size) or 1
        chunks = -(-shard.size // chunk)
        return sums.size == _HADOOP_HEADER + 4 * chunks and all(
            read(sums, _HADOOP_HEADER + 4 * number, 4)
            == zlib.crc32(read(shard, number * chunk, chunk)).to_bytes(4, "big")
            for number in ({0, chunks - 1} if chunks else ())
        )
