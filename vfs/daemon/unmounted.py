"""The daemon of a `run` that has no FUSE. It mounts nothing, and answers preloaded readers."""

import logging
import threading

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.preload.leases import ExportLeases

from . import control
from .control import Reply
from .daemon import Daemon

log = logging.getLogger(__name__)


class ExportDaemon(Daemon):
    """Its `point` is the folder of the export. It lasts until its parent ends it."""

    def _serve(self) -> None:
        export, point = self._options.export, self._options.point
        assert export
        ExportLeases(self._view, point, export.is_copy, export.ticket_file)
        self._listen(control.without_table_entry(export.name))
        log.info("Checking reads of the export in %s.", quote(point))
        self._ready()
        threading.Event().wait()

    def _status(self) -> Reply:
        assert self._options.export
        return {**super()._status(), "private": True, "mountpoint": self._options.export.seen_at}

    def _reload(self) -> Reply:
        cause = "this command reads an export, which can't be reloaded"
        raise Error(self._view.tree.source, cause, "Start the command again.")
