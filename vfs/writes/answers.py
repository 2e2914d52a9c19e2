"""How an operation on the job's own files runs: as an errand, with the storage's own errors."""

import errno
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from tfrecordfs.vfs import errands

P = ParamSpec("P")
T = TypeVar("T")


class Answer(OSError):
    """An error that the job gets as it is. It says nothing about the dataset."""


def errand(work: Callable[P, T]) -> Callable[P, T]:
    """The storage may hang, so this makes a function run where its caller can walk away.

    Only an error's number comes back. Its traceback would keep descriptors open, and their locks.
    """

    @wraps(work)
    def run(*args: P.args, **keywords: P.kwargs) -> T:
        def attempt() -> tuple[T] | int:
            try:
                return (work(*args, **keywords),)
            except OSError as error:
                return error.errno or errno.EIO

        if isinstance(outcome := errands.call(attempt), int):
            raise Answer(outcome, errno.errorcode.get(outcome))
        return outcome[0]

    return run
