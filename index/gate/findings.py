"""One reason why a source fails `check`."""

from enum import Enum
from typing import NamedTuple


class Code(str, Enum):
    """The values are public, and never change. Findings are listed in this order."""

    NO_RECORDS = "no_records"
    UNREADABLE = "unreadable"
    DAMAGED = "damaged"
    MISSING_SHARD = "missing_shard"
    MISSING_RECORDS = "missing_records"
    EMPTY_SHARD = "empty_shard"
    SEVERAL_MEMBERS = "several_members"
    BAD_CONTENT = "bad_content"
    STALE_SERIES = "stale_series"
    IDENTICAL_SHARDS = "identical_shards"
    MIXED_ENCODINGS = "mixed_encodings"
    STRAY = "stray"
    UNFIT_SIDECAR = "unfit_sidecar"
    DIFFERS_FROM_INDEX = "differs_from_index"
    NOT_IN_INDEX = "not_in_index"
    WRONG_COUNT = "wrong_count"


class Finding(NamedTuple):
    code: Code
    path: str  # in the source, which is itself "."
    problem: str  # these two are whole sentences
    fix: str


RESTORE = "Run `tfrecordfs repair` with another copy, or fetch it again."


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."
