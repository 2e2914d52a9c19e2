"""Failures, sorted by who must act. Each names a path, a cause and the next step.

Damage in a dataset is not an error: it is a `Skip` in the index.
"""

from .text import quote


class Error(Exception):
    """Something failed that the user can put right."""

    exit_code = 1

    def __init__(self, path: str | None, cause: str, advice: str) -> None:
        super().__init__(path, cause, advice)
        self.path = path
        self.cause = cause
        self.advice = advice

    def __str__(self) -> str:
        subject = "" if self.path is None else f"{quote(self.path)}: "
        return f"{subject}{self.cause}. {self.advice}"


class UsageError(Error):
    """The request itself is wrong."""

    exit_code = 2


class LossError(Error):
    """More is lost than the caller allowed, or there is nothing to serve."""

    exit_code = 3


class FuseUnavailable(Error):
    """This machine can't mount."""

    exit_code = 4


class IndexDamaged(Error):
    """The index fails its own checks, or lacks something that it should hold."""


class Malformed(IndexDamaged):
    """A value in the index passed its checksum, and still makes no sense."""

    def __init__(self, detail: str) -> None:
        advice = "Run the command with --rescan, or `tfrecordfs publish --rescan` for --frozen."
        super().__init__(None, f"the index is damaged ({detail})", advice)
        self.args = (detail,)  # so that it can be pickled


def cause_of(error: BaseException) -> str:
    """An exception in a few words, without the path that OSError would repeat."""
    if isinstance(error, MemoryError):
        return "out of memory"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
