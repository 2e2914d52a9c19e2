"""Runs functions in a helper process, so that their crashes, imports and GIL are not ours.

A helper is a new Python that reads pickled calls from its stdin. It ends when that pipe closes, so
it never outlives its last user. One thread at a time may use a `Helper`.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import IO, Any, NoReturn, cast

from . import allocator
from .process import JOB_SIGNALS

_LARGE_REPLY = 4 << 20
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class HelperDied(Exception):
    def __init__(self, code: int) -> None:
        """`code` is the exit code, or minus the signal."""
        super().__init__(code)
        self.code = code

    def __str__(self) -> str:
        how = f"signal {-self.code}" if self.code < 0 else f"exit code {self.code}"
        return f"a helper process ended with {how}"


class Helper:
    def __init__(self, inherits: Collection[int] = ()) -> None:
        """The helper `inherits` some open descriptors, under the same numbers."""
        from subprocess import DEVNULL, PIPE, Popen  # the helper itself has no use for this

        command = [sys.executable, "-c", _MAIN, *map(os.path.abspath, sys.path)]
        # In a session of its own, it does not get the terminal's Ctrl-C, which is for us to handle.
        self._process = Popen(
            command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            pass_fds=inherits,
            start_new_session=True,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._owner = os.getpid()

    def give_to(self, pid: int) -> None:
        """After a fork two processes hold the pipes, and only one of them may use the helper."""
        self._owner = pid

    def is_ours(self) -> bool:
        return self._owner == os.getpid()

    def send(self, function: Callable[..., Any], *args: object, emits: bool = False) -> None:
        """Start a call. If it `emits`, its first argument is a way to send items back early."""
        with suppress(BrokenPipeError):  # `receive` will report the helper's death
            pickle.dump((function, args, emits), self._requests)
            self._requests.flush()

    def receive(self, emit: Callable[[Any], None] = lambda item: None) -> Any:
        """Wait for the call to end. Returns what it returned, or raises what it raised."""
        while True:
            try:
                kind, value = pickle.load(self._replies)
            except (EOFError, pickle.UnpicklingError):
                raise HelperDied(self._process.wait()) from None
            if kind == "return":
                return value
            if kind == "raise":
                raise value
            emit(value)

    def close(self) -> None:
        """End the helper, or if another process owns it, only let go of the pipes."""
        if self.is_ours():
            self.send(os._exit, 0)  # closing the pipe is not enough while a fork holds it too
        with suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        if self.is_ours():
            self._process.wait()

    def kill(self) -> None:
        self._process.kill()


def is_a_helper() -> bool:
    return _MAIN in sys.orig_argv


def serve() -> NoReturn:
    """The helper's main loop."""
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get into the replies

    def reply(kind: str, value: object) -> int:
        try:
            size = replies.write(pickle.dumps((kind, value)))
            replies.flush()
        except BrokenPipeError:
            os._exit(0)
        return size

    while True:
        try:
            function, args, emits = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            os._exit(0)
        if emits:
            args = (lambda item: reply("emit", item), *args)
        try:
            if reply("return", function(*args)) > _LARGE_REPLY:
                allocator.trim()
        except Exception as error:
            reply("raise", error)
