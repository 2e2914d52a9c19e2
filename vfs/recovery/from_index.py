"""The step of recovery that restores a segment from the parity and the tags in the index."""

from collections.abc import Callable
from contextlib import suppress

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.records.patches import MOST_PATCHES, Patches
from tfrecordfs.index.restore.rot import Rot, count_restored

from .chain import BadRead, Recovered
from .outages import Outages


class FromIndex:
    """What it restores is laid over the file for all its readers, and for the later steps."""

    def __init__(
        self, dataset: Dataset, outages: Outages, tell: Callable[[str, Patches, int], None]
    ) -> None:
        """`tell` is given a shard's path, its patches, and how many records those restore."""
        self._dataset = dataset
        self._outages = outages
        self._tell = tell

    def recover(self, bad: BadRead) -> Recovered | None:
        damage, file, row = bad.damage, bad.origin.file, bad.layout.row
        offset, size, _ = bad.extent
        if not file or bad.passes or len(damage.patches) >= MOST_PATCHES:
            return None
        if bad.is_unread and self._outages.why_out(bad.origin.path, offset, size):
            return None  # each of very many reads might have to time out
        has_restored = False
        with suppress(OSError, Error), damage.restoring:
            damage.rot = damage.rot or Rot(row, bad.layout.extents, self._dataset.reader_for(row))
            for _ in range(2):
                if not damage.rot.undo(bad.number, file, file.changed()):
                    break
                has_restored = True
        if has_restored:
            self._tell(row.path, damage.patches, count_restored(bad.layout.extents, damage.patches))
        with suppress(OSError):
            if damage.patches and bad.extent.matches(data := bad.origin.read(offset, size)):
                return Recovered(data)
        return None
