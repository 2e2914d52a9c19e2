"""The steps of recovery that give the very bytes that were indexed."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

from tfrecordfs.index.records.framing import FOOTER, OVERHEAD, claimed_length
from tfrecordfs.index.records.loops import walk_records
from tfrecordfs.index.sources.file import ONCE, PAUSES, SUSPECT_MACHINE, SourceFile, retry
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.vfs.read.readers import Unservable

from .chain import BadRead, Recovered
from .damage import Place

# Whether the readers of the second file may be given bytes from the first.
MayLend = Callable[[SourceFile, SourceFile | None], bool]


class ReadAgain:
    """Read the segment again past the page cache, several times, with pauses.

    If that has already failed for this segment, the damage is known to last, and it gets one try.
    """

    def recover(self, bad: BadRead) -> Recovered | None:
        if not (file := bad.file):
            return None
        offset, size, _ = bad.extent

        def attempt() -> bytes:
            if not bad.extent.matches(data := file.read_fresh(offset, size)):
                raise OSError(errno.EIO, "a checksum mismatch")
            return data

        try:
            data = retry(attempt, file, ONCE if bad.number in bad.damage.lasting else PAUSES)
        except OSError:
            bad.damage.lasting.add(bad.number)
            return None
        file.drop_cached(offset, size)  # the page cache may be what holds the bad bytes
        return Recovered(data, f"reading again; {SUSPECT_MACHINE}")


class Replicas:
    """Read the same range from other copies of the source."""

    def __init__(self, tree: Tree, folders: Sequence[str], may_lend: MayLend) -> None:
        self._tree = tree
        self._folders = folders
        self._may_lend = may_lend

    def recover(self, bad: BadRead) -> Recovered | None:
        data = next(filter(bad.extent.matches, self.copies(bad)), None)
        return Recovered(data, "a replica; the source's copy needs mending") if data else None

    def copies(self, bad: BadRead) -> Iterator[bytes]:
        """What each replica has in the segment's place. It is not checked."""
        tree = self._tree
        for replica in self._folders:
            with suppress(OSError):
                is_file = os.path.isfile(tree.reach(replica))  # as for a source that is one file
                real = replica if is_file else tree.resolve(f"{replica}/{bad.plan.row.path}")
                with SourceFile(tree.reach(real)) as copy:
                    if self._may_lend(copy, bad.file):
                        yield copy.read_around_holes(bad.extent.offset, bad.extent.size)[0]


class JoinCopies:
    """Put a segment together record by record, from the source and the replicas.

    Records that are bad in every copy are left in `bad.missing`, for the next step.
    """

    def __init__(self, replicas: Replicas, to_get_new_version: str) -> None:
        self._replicas = replicas
        self._advice = to_get_new_version

    def recover(self, bad: BadRead) -> Recovered | None:
        segments, (offset, size, _) = bad.plan.record_map, bad.extent
        if segments is None or len(segments.segments_with(bad.number)) > 1:
            return None
        replaced = bad.damage.stand_ins.get(bad.number, {})
        records = enumerate(segments.segment(bad.number).records(), segments.firsts[bad.number])
        bad.missing = {
            n: Place(at - offset, *rest) for n, (at, *rest) in records if n not in replaced
        }
        bad.rest = data = bytearray(size)
        if bad.file:
            self._take_from_source(bad, bad.file, data, patiently=bool(replaced))
        for copy in self._replicas.copies(bad) if bad.missing else ():
            _take_good_records(bad, memoryview(copy), data)
            if not bad.missing:
                break
        if bad.missing:
            return None
        if replaced:
            return Recovered(data)
        if not bad.extent.matches(data):
            self._give_up_as_rewritten(bad)
        return Recovered(data, "joining the good parts of copies")

    def _take_from_source(
        self, bad: BadRead, file: SourceFile, data: bytearray, patiently: bool
    ) -> None:
        """A segment with stand-ins always fails its check, so `ReadAgain` has not waited for it.

        It is read `patiently` here, so that a passing fault does not cost it another record.
        """

        def attempt() -> bool:
            copy = file.read_around_holes(bad.extent.offset, bad.extent.size)[0]
            if (same_file := _take_good_records(bad, memoryview(copy), data)) and bad.missing:
                raise OSError(errno.EIO, "some records are bad")
            return same_file

        same_file = True
        with suppress(OSError):
            same_file = retry(attempt, file, PAUSES if patiently else ONCE)
        if not same_file:
            self._give_up_as_rewritten(bad)

    def _give_up_as_rewritten(self, bad: BadRead) -> NoReturn:
        bad.damage.rewritten = True
        raise Unservable(f"it was rewritten while open; for the new version, {self._advice}")


def _take_good_records(bad: BadRead, copy: memoryview, data: bytearray) -> bool:
    """Move the missing records that are good in `copy` to `data`.

    Damage does not make valid records. So if one has another length or tag than was indexed, this
    is a copy of another version of the file. Then nothing is taken, and False is returned.
    """
    good = []
    for number, (start, size, tag) in bad.missing.items():
        record = copy[start : start + size]
        is_valid = walk_records(record, 1)[0] == size
        if claimed_length(record) not in (None, size - OVERHEAD) or (
            is_valid and record[-FOOTER] != tag
        ):
            return False
        if is_valid:
            good.append(number)
    for start, size, _ in map(bad.missing.pop, good):
        data[start : start + size] = copy[start : start + size]
    return True
