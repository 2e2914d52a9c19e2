"""The work that the indexer is asked to do on one file."""

from collections.abc import Sequence
from typing import NamedTuple

from tfrecordfs.index.content.schema import Fact
from tfrecordfs.index.storage.rows import Checkpoint, Row

_SMALL = 64 << 10


class ScanJob(NamedTuple):
    """Find out what a file is, and where its valid records are."""

    path: str
    size: int
    before: Row | None = None  # what the index knew of this path
    resume: Checkpoint | None = None
    fresh: bool = False  # read past the page cache
    optional: bool = False  # not to be started once the time budget is spent
    is_asked_for: bool = False  # by --rescan, which may move records
    accept: bool = False  # if the shard has shrunk, that was meant


class ExamineJob(NamedTuple):
    """Finish a stored row that lacks its second look. A scan includes this."""

    path: str
    size: int
    row: Row
    optional: bool = False


class CheckJob(NamedTuple):
    """Put a shard's records through the content checks."""

    path: str
    size: int
    row: Row
    rules: Sequence[Fact] = ()  # of the schema of its set
    optional: bool = False


Job = ScanJob | ExamineJob | CheckJob


def is_small(job: Job) -> bool:
    """Whether it is a scan whose time goes to Python, and not to the C loops."""
    return isinstance(job, ScanJob) and not job.resume and job.size < _SMALL
