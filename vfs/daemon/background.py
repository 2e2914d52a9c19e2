"""Starts a daemon in a process of its own, and waits until it serves."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.process import JOB_SIGNALS, call_libc
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.view.view import View

from . import control, logs, mountpoint
from .control import Reply
from .daemon import Daemon, MountOptions
from .unmounted import ExportDaemon

log = logging.getLogger(__name__)


def detach(view: View, options: MountOptions, ends_with_parent: bool = False) -> tuple[int, str]:
    """Serve from a new process. Returns its id and its log's path once reads work.

    With `ends_with_parent`, it unmounts when this process ends, however that happens.
    """
    path, log_fd = logs.open_file(options.log, view.tree.source, options.point)
    listening, telling = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    if (pid := os.fork()) == 0:
        os.close(listening)
        _be_daemon(view, options._replace(log=path), log_fd, telling, ends_with_parent)
    os.close(telling)
    os.close(log_fd)
    view.dataset.give_to(pid)
    view.dataset.close()
    try:
        with open(listening, "rb") as pipe:
            answer = pipe.readline()
        if not answer:
            raise Error(options.point, "the daemon died as it started", f"See {quote(path)}.")
        control.unpack(json.loads(answer))
    except BaseException:
        os.kill(pid, mountpoint.STOP if ends_with_parent else signal.SIGTERM)
        os.waitpid(pid, 0)
        raise
    return pid, path


def _be_daemon(
    view: View, options: MountOptions, log_fd: int, telling: int, ends_with_parent: bool
) -> NoReturn:
    def tell(reply: Reply) -> None:
        with suppress(OSError):
            os.write(telling, json.dumps(reply).encode() + b"\n")

    def ready() -> None:
        os.setsid()  # no sooner: an automounter lets only its own process group at the mount point
        tell({})

    code, daemon = 1, None
    try:
        view.dataset.give_to(os.getpid())
        if ends_with_parent:
            _end_with_parent(options.point, lambda: bool(daemon and daemon.lingers))
        for target, fd in enumerate((os.open(os.devnull, os.O_RDONLY), log_fd, log_fd)):
            os.dup2(fd, target)
        _close_inherited()
        logs.use_stderr()
        daemon = (ExportDaemon if options.export else Daemon)(view, options, ready)
        daemon.run()
        code = 0
    except Error as error:
        tell(control.pack_error(error))
    except BaseException as error:
        log.exception("The daemon failed: %s", cause_of(error))
        cause = f"the daemon failed as it started: {cause_of(error)}"
        tell(control.pack_error(Error(options.point, cause, f"See {quote(options.log or '')}.")))
    finally:
        os._exit(code)


def _end_with_parent(point: str, lingers: Callable[[], bool]) -> None:
    """Serve until the parent ends or calls `mountpoint.stop`, whatever other signals come."""

    def leave() -> None:
        signal.sigwait({mountpoint.STOP})
        if lingers():
            return
        with suppress(Error):
            if (mount := mountpoint.ours_at(point)) and control.pid_of(mount) == os.getpid():
                mountpoint.detach(point, lazy=True)
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {*JOB_SIGNALS, mountpoint.STOP})
    call_libc("prctl", 1, mountpoint.STOP)  # PR_SET_PDEATHSIG
    threading.Thread(target=leave, name="parent", daemon=True).start()


def _close_inherited() -> None:
    """A pipe or lock that the shell passed down must not stay open for the life of the mount."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):
                os.close(fd)
