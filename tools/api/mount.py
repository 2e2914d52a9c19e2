"""The object that the API's `mount` returns. What is slow to import is imported when it is made."""

import atexit
import logging
import os
import pickle
from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.helper import Helper
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.options import IndexOptions
from tfrecordfs.tools.options.settings import Settings

from .report import Report
from .wording import in_python_terms

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Told = tuple[Report, list[str]]  # with the warnings
_Served = tuple[str, IndexOptions]  # the source and the options, as the daemon has resolved them
_ONLY_AT_THE_START = ("rescan", "time_budget", "accept_changes", "scheduler")
# The mounts that are open outside any `with` block, as those of a notebook's cells are.
_loose: set["Mount"] = set()


class Mount(ContextDecorator):
    """A running mount, which can be used as its `path`. A `with` block yields that path."""

    path: Path
    report: Report  # of the source, when it was mounted or last reloaded
    _served: _Served
    _claims: set[tuple[str, object]]  # its source, with each thing that only one mount can have

    def __init__(self, source: str, point: str | None, settings: Settings) -> None:
        self._request = source, point, settings
        self._resources: ExitStack | None = None
        self._open()

    def status(self) -> dict[str, Any]:
        """The fields of `tfrecordfs status --json`."""
        from tfrecordfs.vfs.daemon import control, mountpoint

        self._require_open()
        return control.ask(mountpoint.require(str(self.path)), "status")

    @in_python_terms()
    def reload(self) -> Report:
        """Take in added, changed and removed files. After a LossError, nothing has changed."""
        self._require_open()
        with closing(Helper()) as helper:
            helper.send(_reload, self._served, str(self.path), self._request[2])
            told: _Told = helper.receive()
        self.report, warnings = told
        _warn(warnings)
        return self.report

    def _require_open(self) -> None:
        if not self._resources:
            raise Error(str(self.path), "this mount is closed", "Call `mount` again.")

    def close(self) -> None:
        """Unmount, even if files are open. A forked process leaves the mount alone."""
        if (resources := self._resources) and self._owner == os.getpid():
            self._resources = None
            _loose.discard(self)
            atexit.unregister(self.close)
            resources.close()

    def __call__(self, function: _Function) -> _Function:
        """As a decorator, it is mounted only during each call."""
        self.close()
        return super().__call__(function)

    def __enter__(self) -> Path:
        if not self._resources:
            self._open()
        _loose.discard(self)
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.path / name

    def __repr__(self) -> str:
        state = "open" if self._resources else "closed"
        return f"<{state} tfrecordfs mount of {self._request[0]!r} at {str(self.path)!r}>"

    @in_python_terms()
    def _open(self) -> None:
        from tfrecordfs.tools.job import private_folder

        source, given, settings = self._request
        with ExitStack() as resources:
            if given is None:
                private_folder.sweep()
                point = resources.enter_context(closing(private_folder.PrivateFolder())).view
            else:
                point = os.path.realpath(given)
            # A cell that is run again needs the mount point and the port that it had before.
            port = settings.metrics and settings.metrics[1]
            self._claims = {(os.path.realpath(source), each) for each in (point, port) if each}
            for earlier in [each for each in _loose.copy() if each._claims & self._claims]:
                earlier.close()
            parent = resources.enter_context(closing(Helper()))
            parent.send(_start, source, point, settings, os.getcwd())
            try:
                pid, log, self._served, (self.report, warnings) = parent.receive()
            except KeyboardInterrupt:
                parent.kill()
                raise
            resources.callback(parent.receive)
            is_own_log = given is None and not settings.log
            resources.callback(parent.send, _stop, pid, point, log if is_own_log else None)
            self.path, self._owner, self._resources = Path(point), os.getpid(), resources.pop_all()
        _loose.add(self)
        _warn(warnings)
        atexit.register(self.close)  # which also keeps it mounted when nothing else refers to it


def _warn(lines: list[str]) -> None:
    for line in lines:
        logging.getLogger(__name__).warning("%s", line)


# The rest runs in helper processes, because forking the caller's, with its threads, is not safe.


def _told_of(found: Snapshot, settings: Settings) -> _Told:
    from tfrecordfs.tools.steps.indexing import warnings_of_loss

    return Report(found.report, settings.view.encoding), warnings_of_loss(found, settings)


def _start(
    source: str, point: str, settings: Settings, cwd: str
) -> tuple[int, str, _Served, _Told]:
    from tfrecordfs.tools.steps.serving import prepared
    from tfrecordfs.vfs.daemon import background

    def note(found: Snapshot) -> None:
        told.append(pickle.dumps(_told_of(found, settings)))  # the daemon inherits less this way

    os.chdir(cwd)
    told: list[bytes] = []
    with prepared(source, point, settings, None, note) as (view, options):
        again = settings.but(**dict.fromkeys(_ONLY_AT_THE_START)).index_options()
        served = view.tree.source, again._replace(folder=view.dataset.store.folder)
        pid, log = background.detach(view, options, ends_with_parent=True)
        return pid, log, served, pickle.loads(told[0])


def _reload(served: _Served, point: str, settings: Settings) -> _Told:
    """The daemon keeps no report. But it has just put all that one needs into the index."""
    from tfrecordfs.tools.steps.indexing import open_dataset
    from tfrecordfs.vfs.daemon import control, mountpoint

    control.ask(mountpoint.require(point), "reload", timeout=None)
    source, options = served
    with open_dataset(source, settings, options=options) as dataset:
        return _told_of(dataset.update(), settings)


def _stop(pid: int, point: str, log: str | None) -> None:
    """The `log` of a temporary folder is of no use unless something happened."""
    from tfrecordfs.tools.output.events import is_eventful
    from tfrecordfs.vfs.daemon import control, mountpoint

    with suppress(Error, OSError):
        if log and not is_eventful(control.ask(mountpoint.require(point), "status")):
            os.unlink(log)
    mountpoint.stop(pid, point)
