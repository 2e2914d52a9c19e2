"""The step of recovery that restores a segment from its copies: the replicas', and the source's."""

import errno
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.records.framing import FOOTER, HEADER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.records.window import Memory
from tfrecordfs.index.restore.gathering import Gathering
from tfrecordfs.index.restore.proofs import AsIndexed
from tfrecordfs.index.restore.replicas import open_replica
from tfrecordfs.index.restore.restoring import restore
from tfrecordfs.index.sources.file import ONCE, PAUSES, SourceFile, retry
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.segment_map import SegmentMap
from tfrecordfs.vfs.read.readers import Unservable

from .chain import BadRead, Recovered
from .outages import Outages

log = logging.getLogger(__name__)

# Whether the readers of the second file may be given bytes from the first.
MayLend = Callable[[SourceFile, SourceFile | None], bool]

_JOINED = "joining the good parts of copies"
_TOO_PRIVATE = "under --allow-other, its copy must be as open to everyone as the source's"


class FromCopies:
    """Take the segment from a replica, or else each record, or else each stretch of bytes.

    Records that are bad in every copy are left in `bad.missing`, for the stand-ins.
    """

    def __init__(
        self, tree: Tree, replicas: Sequence[str], may_lend: MayLend, outages: Outages, advice: str
    ) -> None:
        """`advice` says how to get the new version of a file that was rewritten."""
        self._tree = tree
        self._replicas = replicas
        self._may_lend = may_lend
        self._outages = outages
        self._advice = advice

    def recover(self, bad: BadRead) -> Recovered | None:
        copies = []
        for copy in self._read_replicas(bad):
            if bad.extent.matches(copy):
                return Recovered(copy, "a replica; the source's copy needs `tfrecordfs repair`")
            copies.append(copy)
        segments, (offset, size, _), file = bad.layout.record_map, bad.extent, bad.origin.file
        # Reading around holes takes hundreds of reads, and in an outage each may have to time out.
        if file and bad.is_unread and self._outages.why_out(bad.origin.path, offset, size):
            file = None
        if file and segments is not None:
            self._refuse_if(_has_new_start(file, segments), bad)
        if segments is not None and len(segments.segments_with(bad.number)) == 1:
            if recovered := self._gather(bad, file, segments, copies):
                return recovered
        elif file and copies:
            copies.append(_read_source(bad, file))
        if choices := restore(AsIndexed(bad.extent), [*map(Memory, copies)]):
            return Recovered(b"".join(copies[n][start:stop] for n, start, stop in choices), _JOINED)
        return None

    def _read_replicas(self, bad: BadRead) -> Iterator[bytes]:
        path = bad.origin.path
        for replica in self._replicas:
            try:
                with open_replica(self._tree, replica, path) as file:
                    if not self._may_lend(file, bad.origin.file):
                        raise OSError(errno.EACCES, _TOO_PRIVATE)
                    yield file.read_around_holes(bad.extent.offset, bad.extent.size)[0]
            except OSError as error:
                cause = cause_of(error)
                log.warning(
                    "%s: the replica %s was not used: %s.", quote(path), quote(replica), cause
                )

    def _gather(
        self, bad: BadRead, file: SourceFile | None, segments: SegmentMap, copies: list[bytes]
    ) -> Recovered | None:
        """What the source has in the segment's place is added to `copies`."""
        found = Gathering(segments.segment(bad.number), segments.firsts[bad.number])
        found.missing -= (replaced := bad.damage.replaced(bad.number))
        readings: list[bytes] = []

        def take_from_source() -> bool:
            assert file
            readings.append(_read_source(bad, file))
            if not (has_foreign := found.take_from(readings[-1])) and found.missing:
                raise OSError(errno.EIO, "some records are bad")
            return has_foreign

        # A segment with stand-ins always fails its check, so `ReadAgain` has not paused for it. The
        # pauses come here, so that a passing fault does not cost it another record.
        is_rewritten = False
        with suppress(OSError):
            if file and retry(take_from_source, file, PAUSES if replaced else ONCE):
                has_ours = len(found.missing) + len(replaced) < len(found.places)
                is_rewritten = file.changed() or (not has_ours and _has_other_ends(file, segments))
        self._refuse_if(is_rewritten, bad)
        for copy in copies:
            found.take_from(copy)
        copies += readings[-1:]
        if not (found.missing or replaced):
            if bad.extent.matches(found.data):
                return Recovered(found.data, _JOINED)
            found.missing.update(found.places)  # a foreign record has passed, and any may be it
        bad.missing, bad.rest = found.missing, found.data
        return None if found.missing else Recovered(found.data)

    def _refuse_if(self, is_rewritten: bool, bad: BadRead) -> None:
        if is_rewritten:
            bad.damage.rewritten = True
            raise Unservable(f"it was rewritten while open; for the new version, {self._advice}")


def _read_source(bad: BadRead, file: SourceFile) -> bytes:
    data, holes = file.read_around_holes(bad.extent.offset, bad.extent.size)
    bad.is_unread |= bool(holes)
    return data


def _has_new_start(file: SourceFile, segments: SegmentMap) -> bool:
    """Whether the file was written to, and now starts with another record."""
    with suppress(OSError):
        if file.changed():
            at, size, tag = next(segments.segment(0).records())
            length = claimed_length(file.read_fresh(at, HEADER))
            has_our_tag = tag.startswith(file.read_fresh(at + size - FOOTER, len(tag)))
            return length is not None and not (length == size - OVERHEAD and has_our_tag)
    return False


def _has_other_ends(file: SourceFile, segments: SegmentMap) -> bool:
    """Tells another shard from foreign pages, which tear a record or leave an end as it was."""
    first, last = segments[0], segments[len(segments) - 1]
    head, tail = (file.read_fresh(each.offset, each.size) for each in (first, last))
    rest = head[walk_records(head, len(head))[0] :]
    is_untorn = len(rest) < HEADER or OVERHEAD + (claimed_length(rest) or -OVERHEAD) > len(rest)
    return is_untorn and not first.matches(head) and not last.matches(tail)
