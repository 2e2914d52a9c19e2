"""What a mount has lost, and what has happened under it, in a few words."""

from collections.abc import Iterator, Mapping
from typing import Any

from tfrecordfs.index.base.text import amount, count
from tfrecordfs.index.judge.losses import how_many

_EVENTS = {
    "substituted_records": ("record", "substituted"),
    "restored_records": ("record", "restored"),
    "healed_reads": ("read", "healed"),
    "failed_reads": ("read", "failed"),
    "outages": ("outage", "of the source"),
}


def lost(totals: Mapping[str, Any]) -> str:
    """The lost records of a report's totals, with how sure that number is."""
    return how_many(totals["lost_records"], totals["lost_records_exact"], totals["cut_shards"] > 0)


def dropped(status: Mapping[str, Any]) -> str:
    """The records that a mount has left out, at its start and since. Empty if there are none."""
    totals = {**status["totals_at_start"], "lost_records": status["dropped_records"]}
    return lost(totals) if totals["lost_records"] or not totals["lost_records_exact"] else ""


def unscanned(status: Mapping[str, Any]) -> str:
    """How much of a source is pending, or "" if nothing is."""
    shards = status.get("unscanned_shards")
    return f"{count(shards, 'shard')} ({amount(status['unscanned_bytes'])})" if shards else ""


def events(status: Mapping[str, Any]) -> Iterator[str]:
    """A phrase for each count that is not zero."""
    if records := dropped(status):
        yield f"{records} dropped"
    for field, (noun, rest) in _EVENTS.items():
        if number := status[field]:
            yield f"{count(number, noun)} {rest}"


def is_eventful(status: Mapping[str, Any]) -> bool:
    """Whether anything has happened since the start, so that the daemon's log is worth keeping."""
    return any(status[field] for field in ("dropped_by_shard", *_EVENTS))
