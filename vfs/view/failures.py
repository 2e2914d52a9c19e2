"""The one way in which a reader comes to get EIO. Any thread may call."""

import errno
import logging
import os
from collections.abc import Callable

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.recovery.outages import SourceOut
from tfrecordfs.vfs.stats import Stats

log = logging.getLogger(__name__)

_EXHAUSTED = {errno.EMFILE, errno.ENFILE}


class ReadFailed(OSError):
    """An EIO that has been logged and counted. Only `Failures` makes one.

    Whatever else reaches the edge of the view is handed to `Failures`, so no EIO goes unheard. It
    marks its shard too, unless the whole source is out, or the daemon has run out of descriptors.
    """

    def as_error(self, folder: str, advice: str) -> Error:
        """For a command that reads the view itself. `folder` is the source's."""
        if isinstance(self.__cause__, Error):
            return self.__cause__
        if isinstance(self.__cause__, SourceOut):
            advice = "Check that its storage is up and mounted, and then try again."
        return Error(os.path.join(folder, self.filename), f"can't read it: {self.strerror}", advice)


class Failures:
    def __init__(self, stats: Stats, mark: Callable[[str], None]) -> None:
        self._stats = stats
        self._mark = mark

    def report(self, operation: str, path: str, error: BaseException) -> ReadFailed:
        """Returns the error to raise. `path` is "" if it is not known."""
        if isinstance(error, ReadFailed):
            return error
        self._stats.failed()
        is_expected = isinstance(error, OSError | Error)
        cause = str(error) if isinstance(error, Error) else cause_of(error)
        subject = f"{quote(path)}: {operation}" if path else operation
        log.error("%s failed (EIO): %s", subject, cause, exc_info=None if is_expected else error)
        is_ours = isinstance(error, OSError) and error.errno in _EXHAUSTED
        if not (is_ours or isinstance(error, SourceOut)):
            self._mark(path)
        return ReadFailed(errno.EIO, cause, path)
