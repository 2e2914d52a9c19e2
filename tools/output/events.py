"""What has happened under a mount, in a few words."""

from collections.abc import Iterator, Mapping
from typing import Any

from tfrecordfs.index.base.text import count

_EVENTS = {
    "dropped_records": ("record", "dropped"),
    "substituted_records": ("record", "substituted"),
    "healed_reads": ("read", "healed"),
    "failed_reads": ("read", "failed"),
    "outages": ("outage", "of the source"),
}


def events(status: Mapping[str, Any]) -> Iterator[str]:
    """A phrase for each count that is not zero."""
    for field, (noun, rest) in _EVENTS.items():
        if number := status[field]:
            yield f"{count(number, noun)} {rest}"
