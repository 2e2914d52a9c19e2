"""Runs functions in a helper process, so that their crashes, imports and GIL are not ours.

A helper ends when its pipe closes, and so never outlives its last user. One thread at a time.
"""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class ChildDied(Exception):
    pass


class Child:
    def __init__(self) -> None:
        import subprocess

        self._process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def send(self, function: Callable[..., Any], *args: object, emits: bool = False) -> None:
        """Start a call. If it `emits`, its first argument is a way to send items back early."""
        with suppress(BrokenPipeError):  # `receive` says why
            pickle.dump((function, args, emits), self._requests)
            self._requests.flush()

    def receive(self, emit: Callable[[Any], None] = print) -> Any:
        while True:
            try:
                kind, value = pickle.load(self._replies)
            except (EOFError, pickle.UnpicklingError):
                code = self._process.wait()
                how = f"signal {-code}" if code < 0 else f"exit code {code}"
                raise ChildDied(f"a helper process ended with {how}") from None
            if kind == "return":
                return value
            if kind == "raise":
                raise value
            emit(value)

    def close(self, wait: bool = True) -> None:
        """Without `wait`, the helper goes on serving a fork of this process."""
        if wait:
            self.send(os._exit, 0)  # a fork may be holding the pipe open
        with suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        if wait:
            self._process.wait()
        else:
            self._process.returncode = 0

    def kill(self) -> None:
        self._process.kill()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get into the replies

    def reply(kind: str, value: object) -> None:
        try:
            replies.write(pickle.dumps((kind, value)))
            replies.flush()
        except BrokenPipeError:
            os._exit(0)

    while True:
        try:
            function, args, emits = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            os._exit(0)
        if emits:
            args = (lambda item: reply("emit", item), *args)
        try:
            reply("return", function(*args))
        except Exception as error:
            reply("raise", error)
