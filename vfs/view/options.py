"""How a view is served, and what that means for one file."""

from typing import Literal, NamedTuple

from tfrecordfs.index.judge.names import is_log
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.storage.rows import Row

OtherFiles = Literal["auto", "unlisted", "show", "hide"]
ServedEncoding = Literal["keep", "none", "gzip", "zlib"]
OnDamage = Literal["substitute", "fail"]


class ViewOptions(NamedTuple):
    other_files: OtherFiles = "auto"
    encoding: ServedEncoding = "keep"
    replicas: tuple[str, ...] = ()
    on_damage: OnDamage = "substitute"
    allow_other: bool = False
    wait: float = 600.0  # seconds, for a source that is out
    max_stand_ins: float = 1.0  # percent of a set's records
    writes: str | None = None  # the real path of the folder that keeps the job's files


def served_encoding(row: Row, options: ViewOptions) -> Encoding:
    """TensorBoard reads only plain logs."""
    if options.encoding == "keep" or (row.outward_encoding == "none" and is_log(row.path)):
        return row.outward_encoding
    return options.encoding


def is_served_as_it_is(row: Row, options: ViewOptions) -> bool:
    """Whether a file is served byte for byte, unless it is a sidecar."""
    if row.kind == "shard":
        return row.intact and served_encoding(row, options) == row.encoding
    return row.kind == "other" or not row.size
