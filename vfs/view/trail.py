"""What a view's readers were doing last, for `run` to say why a job may have failed.

A preloaded reader counts its bytes for the whole view, and not for each file. So how far a file was
read is judged by how much was served after it was opened.
"""

from typing import NamedTuple

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.judge.names import is_found_by_listing

from .options import served_encoding
from .view import View

_FIRST_READ = 2 << 20  # bytes; a reader's buffer, and as much as is read ahead of it
_MOST_FELLOWS = 4


class Trail(NamedTuple):
    stray: str = ""  # a file beside the shards that is none, with little read after its open
    shards: list[str] = []  # noqa: RUF012  # those that were being read, the latest first
    encoding: str = ""  # that of the first of them, if it was left at its first read
    fellows: list[str] = []  # noqa: RUF012  # a few more of its set
    time: float = 0  # of the last open, by the monotonic clock


def trail_of(view: View) -> Trail:
    """It has no `shards` if all that was opened has been read to its end."""
    contents, stats = view.contents, view.stats
    rows, roles, served = contents.catalog.rows, contents.roles, stats.bytes_served
    opens = [
        (path, served - before) for path, before in reversed(stats.trail.copy()) if path in rows
    ]
    # A saved dataset has a reader of its own, which no option of ours concerns.
    data = (path for path, _ in opens if roles.is_data(path) and not rows[path].saved)
    shards = [*dict.fromkeys(path for path in data if rows[path].records)]
    strays = [
        path
        for later, (path, since) in enumerate(opens)
        if since <= _FIRST_READ * (later + 1) and not rows[path].is_shard
        if split(path)[0] in roles.shard_folders and not is_found_by_listing(split(path)[1])
    ]
    is_last = bool(strays) and strays[0] == opens[0][0]
    if is_last or not shards:
        return Trail(strays[0] if is_last else "")
    opened = {path for path in stats.opened_shards.copy() if path in rows}
    fellows = [e for each in roles.sets if shards[0] in each.paths for e in each.paths]
    # A small shard is served whole for its first read, so only those that were never opened tell.
    is_small = contents.item(shards[0]).size <= _FIRST_READ
    has_stopped_early = is_small and not opened.issuperset(fellows)
    if served >= sum(contents.item(path).size for path in opened) and not has_stopped_early:
        return Trail()
    is_at_once = next(since for path, since in opens if path == shards[0]) <= _FIRST_READ
    encoding = served_encoding(rows[shards[0]], view.options) if is_at_once else ""
    spread = fellows[:: len(fellows) // _MOST_FELLOWS + 1]
    return Trail(strays[0] if strays else "", shards, encoding, spread)
