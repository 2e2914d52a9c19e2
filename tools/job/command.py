"""Starts the user's command, passes signals on to it, and reaps orphans as PID 1 must."""

import os
import signal
import socket
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.base.process import JOB_SIGNALS
from tfrecordfs.tools.output.terminal import tell

from . import namespace
from .account import Ending
from .stage import Stage

_FORWARDED = {*JOB_SIGNALS, signal.SIGWINCH}
_FROM_THE_KERNEL = 0x80  # si_code
_READY, _CANNOT_START = b"ready", b"cannot"


def supervise(argv: list[str], point: str, stages: Sequence[Stage]) -> Ending:
    """Run a command on stages that are set up. `point` is where it is told to find the view."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        ours.close()
        _become(argv, point, stages, theirs)
    theirs.close()
    with ours:
        if (answer := ours.recv(4096)) != _READY:
            cause = f"can't put the view in place: {answer.decode() or 'the process died'}"
            raise Error(
                point, cause, "Start in a folder that the view has, or leave out --in-place."
            )
        for stage in stages:
            stage.on_ready()
        ours.send(_READY)
        code, was_told_to_stop = _wait_for(child)
        has_started = True
        with suppress(OSError):
            has_started = ours.recv(len(_CANNOT_START), socket.MSG_DONTWAIT) != _CANNOT_START
    return Ending(code if code >= 0 else 128 - code, has_started, was_told_to_stop)


def _wait_for(child: int) -> tuple[int, bool]:
    """Its exit code or minus its signal, and whether a signal has asked the job to stop."""
    was_told_to_stop = False
    while True:
        received = signal.sigwaitinfo({*_FORWARDED, signal.SIGCHLD})
        was_told_to_stop |= received.si_signo in (signal.SIGINT, signal.SIGTERM)
        if received.si_signo == signal.SIGCHLD:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    return os.waitstatus_to_exitcode(ended[1]), was_told_to_stop
        # A terminal sends its keys' signals to the command as well as to us.
        elif received.si_code != _FROM_THE_KERNEL or received.si_signo == signal.SIGHUP:
            os.kill(child, received.si_signo)


def _become(
    argv: list[str], point: str, stages: Sequence[Stage], parent: socket.socket
) -> NoReturn:
    code = 126
    try:
        try:
            _settle(stages)
        except OSError as error:
            parent.send(cause_of(error).encode())
        else:
            parent.send(_READY)
            if parent.recv(len(_READY)):
                variables = ChainMap(*(stage.environment for stage in stages))
                _execute(argv, {**variables, "TFRECORDFS_MOUNT": point})
    except OSError as error:
        tell(str(Error(argv[0], f"can't run it: {cause_of(error)}", "Check the command after --.")))
        code = 127 if isinstance(error, FileNotFoundError) else 126
        parent.send(_CANNOT_START)
    finally:
        os._exit(code)


def _settle(stages: Sequence[Stage]) -> None:
    """A working folder stays beneath whatever is mounted over it, until it is entered again."""
    folder, points = "/", [stage.point for stage in stages]
    # A link in one source may lead into another, whose own view then has to serve it.
    covers = {
        path: cover
        for stage in stages
        for path, cover in stage.covers.items()
        if not any(within(path, other) for other in points if other != stage.point)
    }
    with suppress(FileNotFoundError):
        folder = os.getcwd()
    if covers:
        namespace.enter(covers)
    if any(within(folder, each) for each in (*points, *covers)):
        os.chdir(folder)


def _execute(argv: list[str], variables: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if not argv[0]:
        raise FileNotFoundError("its name is empty")
    os.execvpe(argv[0], argv, {**os.environ, **variables})
