"""Keeps track of which version each kernel inode stands for, and retires those that are outdated.

`libfuse.session` explains what retiring an inode is, and why it is safe. A path's inode is *bound*
to one version from the first time that the kernel asks about it, and every answer for that inode
comes from that version, even after the view has a newer one.

Callbacks call in from any thread. Retiring waits for callbacks, so it has a thread of its own.
"""

import errno
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.view.view import View

log = logging.getLogger(__name__)

_PATIENCE, RETRY_PATIENCE = 0.25, 20.0  # seconds; see `Inodes.version`
_IN_TRANSIT = 0.05  # seconds; see `Inodes.renaming`
_TO_FORGET = 20.0  # seconds; the reads that it waits for may be in recovery
_MOST_RETIRED = 256  # kept beyond those that are open


class Kernel(Protocol):
    """What retiring needs of libfuse and the kernel, which know an inode by its *node id*."""

    def node_id(self, path: bytes) -> int: ...

    def rename(self, folder: int, old: bytes, new: bytes) -> None:
        """Rename in libfuse's table alone. It calls `Inodes.renaming` on the way."""

    def forget_name(self, folder: int, name: bytes) -> None:
        """Make the kernel look the name up again."""

    def forget_content(self, node: int, start: int = 0, size: int = 0) -> None:
        """Drop the kernel's copy of an inode's attributes, and of a range of it or all of it."""


class _Retirement:
    def __init__(self) -> None:
        self.answered = time.monotonic()  # when the old attributes last went out
        self.begun = False  # whether libfuse has locked the path for the rename
        self.done = threading.Event()


class Inodes:
    def __init__(self, view: View, open_versions: Callable[[], Iterable[Version]]) -> None:
        self._view = view
        self._open_versions = open_versions
        self._lock = threading.Lock()
        self._bound: dict[str, Version] = {}
        self._retiring: dict[str, _Retirement] = {}
        self._retired: dict[str, Version] = {}  # by their new names, oldest first
        self._failures: dict[str, str] = {}  # why the kernel was left with a path's old version
        self._prefix = f".{os.urandom(12).hex()}-"  # of the new names, so that nobody can guess one
        self._numbers = itertools.count()
        self.other_paths: dict[str, str] = {}  # of the folders that the mount has elsewhere
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def start(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._view.news.listeners.append(self)
        threading.Thread(target=self._work, name="inodes", daemon=True).start()

    def version(self, path: str, patience: float = _PATIENCE) -> Version:
        """The version that a path's inode stands for. With no inode yet, the current one is bound.

        While a file's inode is waiting to be retired, the best answer is to wait for the new one.
        But libfuse makes the rename wait for requests on the old inode, and to us one of those
        looks just like a lookup. So this request may be the very thing that holds the rename up.
        It therefore waits only for `patience` seconds, and then answers with the old version, which
        is always right for the old inode. The lookup of a retried open is known to be a lookup, and
        can wait longer. A folder never waits, because retiring what is in it needs its node id.
        Once the rename has begun nothing can hold it up, and every request waits for its end.
        """
        while True:
            with self._lock:
                bound, retirement = self._bound.get(path), self._retiring.get(path)
                if bound and retirement is None:
                    return bound
                if bound and retirement and not retirement.begun:
                    if not patience or bound.is_folder:
                        retirement.answered = time.monotonic()
                        return bound
            if retirement:
                retirement.done.wait(patience or _PATIENCE)
                patience = 0
            elif self.is_retired(path):
                return self._retired_version(path)
            else:
                current = self._view.lookup(path)
                with self._lock:
                    # Had it been replaced before it was bound, nothing would ever retire it.
                    if path not in self._bound and self._view.is_current(current):
                        self._bound[path] = current

    def bound(self, path: str | None) -> Version | None:
        return None if path is None else self._bound.get(path)

    def new_secret(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def hand_over(self, path: str, secret: str) -> None:
        """From now on, the path's version is answered under the secret name."""
        with self._lock:
            if version := self._bound.pop(path, None):
                self._retired[secret] = version
        self._jobs.put(self._prune)

    def is_retired(self, path: str) -> bool:
        """Whether a path has one of the names that retiring gives."""
        return self._prefix in path

    def settle(self) -> str | None:
        """Wait until the kernel has heard of every change so far. Returns why not, if it hasn't."""
        self.versions_replaced(list(self._failures))
        done = threading.Event()
        self._jobs.put(done.set)
        done.wait()
        return next(iter(list(self._failures.values())), None)

    def renaming(self, path: str, name: str) -> None:
        """libfuse's callback for our rename. It has locked the path, and renames when we return.

        libfuse answers a lookup in two steps: it asks us for the attributes, and then finds or
        makes the inode, with no lock on the name in between. If the rename came between those
        steps, the old size would go to a new inode. libfuse has no way to tell us that an answer
        has got through, so the last one is given `_IN_TRANSIT` seconds.
        """
        with self._lock:
            retirement = self._retiring[path]
            retirement.begun = True
        time.sleep(max(0.0, retirement.answered + _IN_TRANSIT - time.monotonic()))
        self.hand_over(path, name)

    # The view's `Listener`

    def versions_replaced(self, paths: list[str]) -> None:
        with self._lock:
            for path in sorted(paths, reverse=True):  # a folder comes after what is in it
                if path in self._bound and path not in self._retiring:
                    self._retiring[path] = _Retirement()
                    self._jobs.put(partial(self._retire, path))

    def bytes_changed(self, path: str) -> None:
        """The kernel's cache may hold part of a record that now has a stand-in."""
        self._start_forgetting(path, 0, 0)

    def forget(self, version: Version, start: int, stop: int) -> bool:
        if self._bound.get(version.path) is not version:
            return False  # its inode has been retired, so the path leads to another
        with suppress(Empty):
            return self._start_forgetting(version.path, start, stop - start).get(timeout=_TO_FORGET)
        return False

    def _start_forgetting(self, path: str, start: int, size: int) -> "SimpleQueue[bool]":
        """The kernel first waits for reads of that range, so this needs a thread of its own."""
        outcome: SimpleQueue[bool] = SimpleQueue()

        def forget() -> None:
            try:
                self._kernel.forget_content(self._node_id(path), start, size)
            except OSError:
                outcome.put(False)
            else:
                outcome.put(True)

        threading.Thread(target=forget, daemon=True).start()
        return outcome

    # The retiring thread

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception:
                log.exception("Could not tell the kernel of a change.")

    def _retire(self, path: str) -> None:
        kernel = self._kernel
        folder, name = split(path)[0], os.fsencode(split(path)[1])
        self._failures.pop(path, None)
        try:
            try:
                if still_a_folder := self._rebind_folder(path):
                    node_id = self._node_id(path)
                else:
                    node_id = self._node_id(folder)
                    kernel.rename(node_id, name, self.new_secret().encode())
            finally:
                # Waiting requests must go on now: the kernel may need them to end before it can
                # take the notices below.
                with self._lock:
                    self._retiring.pop(path).done.set()
        except FileNotFoundError:  # the job has removed its folder, and the inode went with that
            self._bound.pop(path, None)
            return
        except OSError as error:
            self._failures[path] = cause_of(error)
            log.warning("%s keeps its old attributes: %s", quote(path), cause_of(error))
            return
        if still_a_folder:
            kernel.forget_content(node_id)
            if not self._view.is_current(self._bound[path]):  # it has changed again meanwhile
                self.versions_replaced([path])
        else:
            kernel.forget_name(node_id, name)

    def _node_id(self, path: str) -> int:
        folder, name = split(path)
        found = self.other_paths.get(path) or join(self.other_paths.get(folder, folder), name)
        return self._kernel.node_id(os.fsencode(found))

    def _rebind_folder(self, path: str) -> bool:
        """A folder that is still one keeps its inode, which may be someone's working directory."""
        with suppress(FileNotFoundError, KeyError):
            if self._bound[path].is_folder and (current := self._view.lookup(path)).is_folder:
                self._bound[path] = current
                return True
        return False

    def _retired_version(self, path: str) -> Version:
        if version := self._retired.get(path.rpartition("/")[2]):
            return version
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def _prune(self) -> None:
        if len(self._retired) > 2 * _MOST_RETIRED:
            in_use = set(self._open_versions())
            for name, version in list(self._retired.items())[:-_MOST_RETIRED]:
                if version not in in_use:
                    del self._retired[name]
