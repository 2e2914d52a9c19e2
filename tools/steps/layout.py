"""Warns when a view has moved the records of a shard since the last mount of its source.

An iterator checkpoint holds a byte offset, so it fits only while the records stay where they were.
Only what the view does to a shard counts. Whole shards that are added, removed or rewritten, as by
a job's own `Dataset.save`, look the same to the job without us.
"""

import json
import logging
import os
from contextlib import suppress

from tfrecordfs.index.base.cachedir import cache_folder, name_for
from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.paths import open_private
from tfrecordfs.index.base.text import some_names
from tfrecordfs.vfs.view.view import View

log = logging.getLogger(__name__)


def note_layout(view: View, point: str) -> None:
    """The note is kept in the cache folder, because a published index can't be written to."""
    source, digest = view.tree.source, view.contents.layout.hex().encode() + b"\n"
    with suppress(OSError, Error):
        path = os.path.join(cache_folder(source, point, quiet=True), f"{name_for(source)}.layout")
        with open(path, "a+b", opener=open_private) as note:
            note.seek(0)
            if note.readline() == digest:
                return
            now, before = _treatments(view), {}
            with suppress(ValueError):  # there is no note yet, or a kill has cut it
                before = json.load(note)
            note.truncate(0)
            kept = {row.path: before.get(row.path) for row in view.contents.catalog.pending()}
            now |= {path: each for path, each in kept.items() if each}
            note.write(digest + json.dumps(now).encode())
        if moved := sorted(s for s in now.keys() & before if _has_moved(before[s], now[s])):
            log.error(  # -q must not hide it
                "Records have moved in %s since the last mount. If a job resumes from a checkpoint "
                "of its iterator, start the epoch afresh. Other jobs are not affected.",
                some_names(moved),
            )


def _treatments(view: View) -> dict[str, str]:
    """For each shard: the encoding that was asked for, its offsets, and whether it is damaged."""
    encoding, rows = view.options.encoding, view.contents.catalog.rows.values()
    return {
        row.path: f"{encoding} {row.offsets}" + " damaged" * bool(row.skips or row.lost)
        for row in rows
        if row.is_shard and not row.pending
    }


def _has_moved(before: str, now: str) -> bool:
    old, new = before.split(" "), now.split(" ")
    return old[0] != new[0] or (old[1:2] != new[1:2] and "damaged" in old + new)
