"""Runs functions in a helper process, so that their crashes, imports and GIL are not ours.

A helper ends when its pipe closes, and so never outlives its last user. One thread at a time.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from . import allocator as heap

_LARGE_REPLY = 4 << 20
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

# A batch system may send these to every process of a job, while the job's command goes on.
JOB_SIGNALS = {
    getattr(signal, f"SIG{n}")
    for n in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU"]
}


class ChildDied(Exception):
    pass


class Child:
    # Set by the command, whose process is ours. A fork is ready ten times sooner than a new Python.
    may_fork = False

    def __init__(self) -> None:
        their_input, requests = os.pipe()
        replies, their_output = os.pipe()
        null = os.open(os.devnull, os.O_WRONLY)
        streams = list(enumerate((their_input, their_output, null)))
        if self.may_fork and len(os.listdir("/proc/self/task")) == 1:
            self._pid: int | None = os.fork() or _become_helper(streams)
        else:
            argv = [sys.executable, "-c", _MAIN, *map(os.path.abspath, sys.path)]
            self._process = subprocess.Popen(
                argv, stdin=their_input, stdout=their_output, stderr=null, start_new_session=True
            )
            self._pid, self._process.returncode = self._process.pid, 0  # `_reap` waits for it
        for _, fd in streams:
            os.close(fd)
        self.adopt()
        self._requests, self._replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")

    def adopt(self) -> None:
        self._user = os.getpid()

    def is_ours(self) -> bool:
        """False in a fork, until it adopts the helper."""
        return self._user == os.getpid()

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
                raise ChildDied(f"a helper process ended{self._reap()}") from None
            if kind == "return":
                return value
            if kind == "raise":
                raise value
            emit(value)

    def close(self, wait: bool = True) -> None:
        """Without `wait`, the helper goes on serving a fork of this process."""
        wait = wait and self.is_ours()
        if wait:
            self.send(os._exit, 0)  # a fork may be holding the pipe open
        with suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        if wait:
            self._reap()

    def kill(self) -> None:
        with suppress(ChildProcessError):  # after a fork it is not our child, and its id not ours
            if self._pid and not os.waitid(
                os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
            ):
                os.kill(self._pid, signal.SIGKILL)

    def _reap(self) -> str:
        pid, self._pid = self._pid, None
        with suppress(ChildProcessError):
            if pid:
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                return f" with signal {-code}" if code < 0 else f" with exit code {code}"
        return ""


def _become_helper(streams: list[tuple[int, int]]) -> NoReturn:
    try:
        os.setsid()  # Ctrl-C is for the parent to handle
        for target, fd in streams:
            os.dup2(fd, target)
        serve()
    finally:
        os._exit(1)


def serve() -> NoReturn:
    """Requests come on descriptor 0 and replies go on 1. Nothing else of the parent's is kept."""
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))
    requests = os.fdopen(0, "rb")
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
            function, args, emits = pickle.load(requests)
        except (EOFError, pickle.UnpicklingError):
            os._exit(0)
        if emits:
            args = (lambda item: reply("emit", item), *args)
        try:
            if reply("return", function(*args)) > _LARGE_REPLY:
                heap.trim()
        except Exception as error:
            reply("raise", error)
