"""One `data.mdb`, held open by a helper process. One thread at a time may use it.

This is where a failure is judged. IndexDamaged is raised only on proof: a wrong checksum, or a flaw
that LMDB's structure checker finds. A helper that was killed, ran out of memory or could not start
gives a plain Error, because rebuilding an index can take hours.
"""

import errno
import os
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from functools import cache
from typing import Any, Concatenate, ParamSpec, TypeVar

from tfrecordfs.index.base.errors import Error, IndexDamaged, Malformed, cause_of
from tfrecordfs.index.base.helper import Helper, HelperDied

from . import migration
from .database import DATA, Damaged, Database, find_flaw

P = ParamSpec("P")
T = TypeVar("T")


@cache
def _open_once(path: str, marker: str | None) -> Database:
    database = Database(path, marker)
    if marker:
        migration.upgrade_file(database)
    return database


def _run_in_helper(path: str, marker: str | None, function: Any, *args: object) -> object:
    return function(_open_once(path, marker), *args)


class IndexFile:
    def __init__(self, folder: str, marker: str | None) -> None:
        """The helper starts now, and opens the file with the first call."""
        self._folder = folder
        self._marker = marker
        self._identity = self._identity_at_path(folder)  # None until a call has made the file
        self._helper: Helper | None = None
        with suppress(OSError):  # a call will try again, and report it
            self._helper = self._new_helper()

    def call(
        self, function: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `function(database, *args)` in the helper."""
        return self.start(function, *args, **kwargs)()

    def start(
        self, function: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], T]:
        """As `call`, but returns at once, with a function that waits for the result."""
        path = self._path_for_helper()
        request: tuple[Any, ...] = (_run_in_helper, path, self._marker, function, *args)
        if self._helper and not self._helper.is_ours():
            self._end_helper()  # a fork must not talk through its parent's pipes
        if self._helper:
            self._helper.send(*request)

        def result() -> T:
            try:
                found: T = self._receive(request)
            except BaseException as error:
                self._end_helper()
                if isinstance(error, Exception):
                    raise self._judge(error) from None
                raise
            self._identity = self._identity or self._identity_at_path(self._folder)
            return found

        return result

    def exists(self) -> bool:
        """Whether the file had been made when it was last looked at."""
        return self._identity is not None

    def is_at_its_path(self) -> bool:
        """False once the file was deleted, set aside or published again."""
        return self.exists() and self._identity == self._identity_at_path(self._folder)

    def give_to(self, pid: int) -> None:
        if self._helper:
            self._helper.give_to(pid)

    def close(self) -> None:
        """A later call starts another helper, which opens whatever is at the path by then."""
        self._end_helper()

    def damaged(self, cause: str) -> Error:
        advice = "Run the command again." if self._marker else "Run `tfrecordfs publish` again."
        return IndexDamaged(self._folder, f"the index is damaged ({cause})", advice)

    def _path_for_helper(self) -> str:
        return os.path.join(self._folder, DATA)

    def _new_helper(self) -> Helper:
        return Helper()

    def _end_helper(self) -> None:
        if helper := self._helper:
            self._helper = None
            if helper.is_ours():
                helper.kill()  # it may be busy, and LMDB is safe against a kill at any point
            helper.close()

    def _receive(self, request: tuple[Any, ...]) -> Any:
        if self._helper:
            with suppress(HelperDied):  # someone may simply have killed it
                return self._helper.receive()
            self._end_helper()
        self._helper = self._new_helper()
        self._helper.send(*request)
        return self._helper.receive()

    def _judge(self, error: Exception) -> Error:
        if isinstance(error, Damaged | Malformed):
            return self.damaged(error.args[0])
        if not isinstance(error, OSError):
            with suppress(Exception), closing(self._new_helper()) as checker:
                checker.send(find_flaw, self._path_for_helper())
                try:
                    if flaw := checker.receive():
                        return self.damaged(flaw)
                except FileNotFoundError:
                    pass  # the helper failed before it had made the file
                except OSError as unreadable:  # a mapped file turns this into SIGBUS
                    error = unreadable
            if self._marker and self._disk_is_full():  # writing to it then gives SIGBUS too
                error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if not isinstance(error, OSError):
            advice = (
                "It was left as it is. Check the limits on memory and processes, and that "
                "tfrecordfs is installed whole. If nothing else helps, delete this folder."
            )
        elif self._marker:
            advice = "Check its space and permissions, or choose another folder with --index."
        else:
            advice = "Check that its storage is mounted and readable, and try again."
        return Error(self._folder, f"can't use the index: {cause_of(error)}", advice)

    def _disk_is_full(self) -> bool:
        with suppress(OSError):
            return not os.statvfs(self._folder).f_bavail
        return False

    @staticmethod
    def _identity_at_path(folder: str) -> Hashable:
        with suppress(OSError):
            return os.stat(os.path.join(folder, DATA)).st_ino
        return None
