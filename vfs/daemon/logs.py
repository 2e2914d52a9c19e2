"""The daemon's log: harmless to `cat`, and bounded however fast things go wrong."""

import logging
import os
import time

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import open_private, within
from tfrecordfs.index.base.text import printable, quote
from tfrecordfs.index.storage.location import refuse_inside

log = logging.getLogger(__name__)

BURST = 20  # lines of one kind in one period
PERIOD = 60.0
_LARGEST = 10 << 20


class RateLimit(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[object, tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        now = time.monotonic()
        template = record.msg
        since, seen = self._seen.get(template, (now, 0))
        if now - since > PERIOD:
            if seen > BURST:
                record.msg = f"{template} ({seen - BURST} more like this were not logged.)"
            since, seen = now, 0
        self._seen[template] = since, seen + 1
        if seen + 1 == BURST:
            record.msg = (
                f"{template} (More like this are left out for a minute; `status` counts them.)"
            )
        return seen < BURST


class Harmless(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def use_stderr() -> None:
    """Time-stamped and rate-limited from here on."""
    handler = logging.StreamHandler()
    handler.setFormatter(Harmless("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(RateLimit())
    logger = logging.getLogger("tfrecordfs")
    logger.handlers[:] = [handler]
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))


def check_place(path: str, source: str, mountpoint: str) -> None:
    if os.path.islink(path):  # a root daemon must not be led to write somewhere else
        advice = "Give --log the file itself, or use `mount -f` to log to stderr."
        raise Error(path, "the log can't be a symbolic link", advice)
    real = os.path.realpath(path)
    refuse_inside(os.path.realpath(source), real, "the log")
    if within(real, os.path.realpath(mountpoint)):
        log.warning("The mount will hide its log, %s, which is inside it.", quote(path))


def open_file(path: str | None, source: str, mountpoint: str) -> tuple[str, int]:
    """The log's path and descriptor. By default there is one for each mount point."""
    if path is None:
        path = os.path.join(
            cache_folder(source, mountpoint, quiet=True), f"{name_for(mountpoint)}.log"
        )
        if os.path.exists(path) and os.path.getsize(path) > _LARGEST:
            os.replace(path, f"{path}.1")
    path = os.path.abspath(path)
    try:
        return path, open_private(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    except OSError as error:
        advice = "Choose another file with --log."
        raise Error(path, f"can't write the log: {cause_of(error)}", advice) from None
