"""Tells the user when a source's view is laid out differently from its last mount."""

import logging
from contextlib import suppress
from pathlib import Path

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.paths import open_private
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.view.view import View

log = logging.getLogger(__name__)


def note_layout(view: View, point: str) -> None:
    """The digest is kept in the cache folder, because a published index can't be written to."""
    source, layout = view.tree.source, view.contents.layout
    with suppress(OSError, Error):
        path = Path(cache_folder(source, point, quiet=True), f"{name_for(source)}.layout")
        if (last := path.read_bytes() if path.exists() else b"") == layout:
            return
        if last:
            log.warning(
                "The layout of the shards differs from the last mount of %s. Iterator checkpoints "
                "from that mount don't fit this one, so start the epoch afresh.",
                quote(source),
            )
        with open(path, "wb", opener=open_private) as file:
            file.write(layout)
