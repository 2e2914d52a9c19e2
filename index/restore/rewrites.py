"""Tells rot from a new version of a shard that differs so little that parity could undo it.

Each test is given the file as it stands, and the patches that would make one extent as it was
indexed. It errs toward a new version, which then loses the damaged records.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile, zip_longest

from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, header
from tfrecordfs.index.records.inflate import Encoding, Inflated
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import SEGMENT, Reason, Segment, Skip
from tfrecordfs.index.records.window import WINDOW, Blocks, ByteSource, read


def has_new_records(source: ByteSource, patches: Patches, span: range, was_written: bool) -> bool:
    """For a plain shard. `span` starts with a record, and has the patches.

    Damage always breaks a record. It may bring valid ones too, in a page of another file. But in a
    file that `was_written` to, every valid record is taken as meant. So is one that has a new
    payload and a new footer, even if those disagree.
    """

    def is_altered(start: int, stop: int) -> bool:
        return any(read(source, at, len(data)) != data for at, data in patches.within(start, stop))

    items = Scanner(source).scan(span.start, span.stop)
    altered = [item for item in items if is_altered(item.offset, item.offset + item[1])]
    valid = [isinstance(item, Segment) for item in altered]
    if was_written and valid == [False]:
        start, length = altered[0][:2]
        if read(source, start, HEADER) == header(max(0, length - OVERHEAD)):
            footer = start + length - FOOTER
            parts = (start + HEADER, footer), (footer, footer + FOOTER)
            return all(is_altered(*each) for each in parts) and any(read(source, footer, FOOTER))
    return any(valid) if was_written else all(valid)


def is_another_stream(source: ByteSource, patches: Patches, encoding: Encoding) -> bool:
    """For a compressed shard: whether the patches would take a record away, or bring a fault.

    Damaged deflate data can repeat valid records, but makes no new one. This inflates the file
    twice, as far as the first difference.
    """

    def patched(offset: int) -> bytearray:
        patches.lay_over(data := read(source, offset, WINDOW), offset)
        return data

    new, old = (
        Inflated(file, encoding, careful=True)
        for file in (source, Blocks(source.size or 0, patched))
    )
    ours, theirs, latest = Scanner(new).scan(), Scanner(old).scan(), list[Segment]()
    for one, other in zip_longest(ours, theirs):
        if one is None:
            return False
        if one != other:
            found = _records([one, *_up_to(one.offset + 2 * SEGMENT, ours)])
            known = _records([*latest, other, *_up_to(one.offset + 4 * SEGMENT, theirs)])
            return bool(found - known)
        latest = [*latest[-1:], one] if isinstance(one, Segment) else latest
    return _faults_of(new) < _faults_of(old)


def _faults_of(stream: Inflated) -> int:
    return sum(fault.reason != Reason.TRAILING_DATA for fault in stream.outcome()[1])


def _up_to(offset: int, items: Iterator[Segment | Skip]) -> Iterator[Segment | Skip]:
    return takewhile(lambda item: item.offset < offset, items)


def _records(items: Iterable[Segment | Skip | None]) -> set[tuple[int, bytes]]:
    segments = (item for item in items if isinstance(item, Segment))
    return {(size, tag) for segment in segments for _, size, tag in segment.records()}
