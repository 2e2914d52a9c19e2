"""Learns what a set's records hold from a few of them, and looks for one that differs."""

from collections.abc import Iterable, Iterator
from itertools import islice

from tfrecordfs.index.records.framing import FOOTER, HEADER
from tfrecordfs.index.records.inflate import Inflated
from tfrecordfs.index.records.segments import Skip, load, whole_records
from tfrecordfs.index.records.window import ByteSource
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.map_blocks import BlockReader, patches_of
from tfrecordfs.index.storage.rows import CheckResult, Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from .schema import AGREEMENT, Schema, SchemaChecker, learn

_MOST_RECORDS, _MOST_BYTES = 100, 4 << 20  # of each shard in a sample


class Sampler:
    def __init__(self, tree: Tree, read_block: BlockReader) -> None:
        self._tree, self._read_block = tree, read_block

    def schema_of(self, shards: Iterable[Row]) -> Schema | None:
        """Going by the first records of each. None if they have none."""
        checker = SchemaChecker(())
        for row in shards:
            room = _MOST_BYTES
            for payload in islice(self._payloads(row, longest=16 * _MOST_BYTES), _MOST_RECORDS):
                checker.faults({0: payload})
                if (room := room - len(payload)) < 0:
                    break
        (schema,) = learn([checker.noted_in(CheckResult("", ""))]).values()
        return schema if schema.records else None

    def first_odd_record(self, row: Row, schema: Schema) -> tuple[int, str] | None:
        """Its number, and how it differs. None too if many differ, since a sample can mislead."""
        checker, odd, seen = SchemaChecker(schema.rules), list[tuple[int, str]](), 0
        for number, payload in enumerate(self._payloads(row, longest=row.kept)):
            odd += [(number, each.detail) for each in checker.faults({number: payload}).values()]
            seen += 1
            if odd and number >= odd[0][0] + _MOST_RECORDS:
                break
        is_rare = len(odd) == 1 or 100 * len(odd) <= (100 - AGREEMENT) * seen
        return odd[0] if odd and is_rare else None

    def _payloads(self, row: Row, longest: int) -> Iterator[bytes]:
        """They end at a gap, or at a record that is too long. New damage raises OSError."""
        patches = patches_of(row, self._read_block)
        with SourceFile(self._tree.locate(row.path), patches) as file:
            source: ByteSource = file
            if row.encoding != "none":
                source = Inflated(file, row.encoding, True, patches=patches)
            for whole in whole_records(SegmentMap(row, self._read_block).segments()):
                if isinstance(whole, Skip) or sum(each.size for each in whole) > longest:
                    return
                data, start = load(source, whole), whole[0].offset
                for at, size, _ in whole[0].records():
                    yield bytes(data[at - start + HEADER : at - start + size - FOOTER])
