"""How a view is served, and what that means for one file."""

from typing import Literal, NamedTuple

from tfrecordfs.index.storage.rows import Encoding, Entry


class ViewOptions(NamedTuple):
    other_files: Literal["unlisted", "show", "hide"] = "unlisted"
    encoding: Literal["keep", "none", "gzip", "zlib"] = "keep"
    replicas: tuple[str, ...] = ()
    on_damage: Literal["substitute", "fail"] = "substitute"
    allow_other: bool = False


def served_encoding(entry: Entry, options: ViewOptions) -> Encoding:
    return entry.outward_encoding if options.encoding == "keep" else options.encoding


def unchanged(entry: Entry, options: ViewOptions) -> bool:
    """Whether a file is served byte for byte, unless it is a sidecar."""
    if entry.kind == "shard":
        return entry.intact and served_encoding(entry, options) == entry.encoding
    return entry.kind == "other" or not entry.size
