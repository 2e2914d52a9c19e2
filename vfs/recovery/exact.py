"""The steps of recovery that get a segment from the source itself, as it was indexed."""

import errno

from tfrecordfs.index.sources.file import SUSPECT_MACHINE, retry

from .chain import BadRead, Recovered, StartAgain
from .outages import Outages

_NEAR = 10  # segments
_MOST_PASSES = 4


class ReadAgain:
    """Read the segment again past the page cache, several times, with pauses.

    The pauses are left out if they have already been in vain for this segment, or for two just
    before it. A shard that is all zeros would otherwise take a second for each MiB.
    """

    def recover(self, bad: BadRead) -> Recovered | None:
        (offset, size, _), lasting = bad.extent, bad.damage.lasting

        def attempt() -> bytes:
            bad.is_unread = True
            data = (file := bad.origin.require()).read_fresh(offset, size)
            bad.is_unread = len(data) < size and not file.changed()  # else it has been cut
            if not bad.extent.matches(data):
                raise OSError(errno.EIO, "a checksum mismatch")
            file.drop_cached(offset, size)  # the page cache may be what holds the bad bytes
            return data

        def is_lasting(_: OSError) -> bool:
            before = range(bad.number - _NEAR, bad.number)
            return bad.number in lasting or sum(each in lasting for each in before) > 1

        try:
            data = retry(attempt, bad.origin, is_final=is_lasting)
        except OSError:
            lasting.add(bad.number)
            return None
        return Recovered(data, "" if bad.has_waited else f"reading again; {SUSPECT_MACHINE}")


class WaitForSource:
    """If the source is out, wait for it, and then start again.

    An outage may begin or end at any moment. So errors count as damage only when two passes have
    lost the same records to them, and the source was seen to be up after each.
    """

    def __init__(self, outages: Outages) -> None:
        self._outages = outages

    def recover(self, bad: BadRead) -> Recovered | None:
        damage, is_gone = bad.damage, bad.origin.file is None
        if not bad.is_unread or (is_gone and damage.is_deleted):
            return None
        if self._outages.outlast(bad.origin.path, bad.extent.offset, bad.extent.size):
            damage.lasting.clear()
            bad.passes, bad.has_waited = [], True
            raise StartAgain
        is_confirmed = set(bad.missing) in bad.passes[-1:]
        bad.passes.append(set(bad.missing))
        if not is_confirmed and len(bad.passes) < _MOST_PASSES:
            raise StartAgain
        damage.is_deleted = is_gone
        return None
