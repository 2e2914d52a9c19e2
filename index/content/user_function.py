"""--check-with: calls the user's function on payloads, in a process that does nothing else.

So the function may crash or hang without harm to its caller, which may be a Dask worker, and the
record at which that happened is known. Each calling thread keeps one such process between shards,
because the function's file is often slow to import.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.helper import Helper, HelperDied, is_a_helper
from tfrecordfs.index.base.text import duration, quote
from tfrecordfs.index.records.segments import Reason

from .checks import Fault, UserFunction
from .function_process import SLOWER_TO_LOAD, judge_all, load


class _Kept(threading.local):
    function: UserFunction | None = None
    helper: Helper


_kept = _Kept()


class FunctionChecker:
    def __init__(self, function: UserFunction, shard: str) -> None:
        self._function = function
        self._shard = shard
        if _kept.function != function:
            if _kept.function:
                _kept.helper.close()
            _kept.function, _kept.helper = function, Helper()
            with self._watched(lambda: "as its file was loaded", SLOWER_TO_LOAD):
                # A scanning helper works for its parent, which a Dask worker does not.
                callers = [os.getpid(), os.getppid()] if is_a_helper() else [os.getpid()]
                _kept.helper.send(load, function, callers)
                _kept.helper.receive()

    def faults(self, payloads: dict[int, bytes]) -> dict[int, Fault]:
        verdicts: list[str] = []

        def where() -> str:
            number = [*payloads][min(len(verdicts), len(payloads) - 1)]
            return f"on record {number} of {quote(self._shard)}"

        with self._watched(where, 1):
            if payloads:
                _kept.helper.send(judge_all, [*payloads.values()], emits=True)
                _kept.helper.receive(verdicts.append)
        return {
            number: Fault(Reason.REJECTED, why)
            for number, why in zip(payloads, verdicts, strict=True)
            if why
        }

    @contextmanager
    def _watched(self, where: Callable[[], str], patience: int) -> Iterator[None]:
        function = self._function
        try:
            yield
        except (Error, HelperDied, ChildProcessError) as error:
            _kept.function = None
            _kept.helper.close()
            if isinstance(error, Error):
                raise
            cause = f"the function crashed {where()} ({error})"
            advice = "Make it raise an exception or return False for a bad record."
            if isinstance(error, HelperDied) and error.code == -signal.SIGALRM:
                limit = duration(function.timeout * patience)
                cause = f"the function hung for {limit} {where()}"
                advice = "Correct it, or if it is only slow, raise --check-timeout."
            raise Error(function.reference, cause, f"{advice} Finished shards are kept.") from None
