"""Decides when the scan behind a job may take a shard, so that it is never in the job's way.

It stands back whenever an open is waiting. On costly storage, such as a bucket, a scan must also
cost no download of its own. So there it takes a shard only while the job is fetching nothing, if
the download can be kept for the job, and if no other rank or source shares the storage.

Any thread may be `awaiting`, and one may call `allows`.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.records.window import WINDOW
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.downloads import download_of
from tfrecordfs.index.sources.file import SourceFile
from tfrecordfs.index.storage.turns import Presence
from tfrecordfs.vfs.stats import Stats

_GLANCE = 0.05  # seconds between two looks at whether the job has left the storage alone
_QUIET = 0.5  # seconds for which it must have


class Pacing:
    def __init__(self, dataset: Dataset, stats: Stats, is_pending: Callable[[str], bool]) -> None:
        self._dataset, self._stats, self._is_pending = dataset, stats, is_pending
        self._presence = Presence(dataset.store.folder)
        self._waiting: set[object] = set()

    @contextmanager
    def awaiting(self) -> Iterator[None]:
        """For an open that has to scan."""
        self._waiting.add(token := object())
        try:
            yield
        finally:
            self._stats.last_download = time.monotonic()
            self._waiting.remove(token)

    def allows(self, path: str) -> bool:
        """Waits until a shard may be scanned. False if it is to be left for its open."""
        downloads = self._dataset.downloads
        while self._waiting and self._is_pending(path):
            time.sleep(_GLANCE)
        with suppress(OSError):
            if not (location := self._is_pending(path) and self._dataset.tree.locate(path)):
                return False
            if not downloads.is_costly(location):
                return True
            while self._may_download(path):
                downloads.keep(location)
                if download_of(location, Stat.of(os.stat(location))):
                    with SourceFile(location) as file:
                        return self._download(file, path)
                time.sleep(_QUIET)  # until the job has read what is kept, and so made room
        return False

    def _download(self, file: SourceFile, path: str) -> bool:
        if not file.download:
            return False
        buffer = memoryview(bytearray(WINDOW))
        file.expect_reads_in_order()
        while (end := file.download.end) < file.size and self._may_download(path):
            if self._waiting or time.monotonic() < self._stats.last_download + _QUIET:
                time.sleep(_GLANCE)
            elif not file.read_into(buffer, end) or file.download.end == end:
                return False
        return file.download.end >= file.size

    def _may_download(self, path: str) -> bool:
        """We can't see what other daemons are fetching."""
        is_alone = self._presence.is_alone() and not self._dataset.options.is_one_of_several
        return is_alone and self._is_pending(path)
