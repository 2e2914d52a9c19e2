"""Gives each version of a file a kernel inode of its own.

The kernel keeps size and cached pages per inode, and libfuse keeps one inode per path. A new
version under the old inode would change the file under those who have it open. So the old inode
is *retired*: renamed, in libfuse's table only, to a name that nobody can look up. Its readers go
on undisturbed, and the next lookup of the path makes a fresh inode.

Handlers call in from any thread. Retiring waits for handlers, so it has a thread of its own.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.view.version import Node
from tfrecordfs.vfs.view.view import View

from .libfuse import Session

log = logging.getLogger(__name__)

# Seconds to wait for a retirement. A request for attributes may itself be what holds it up, and
# looks just like a lookup. The lookup of a retried open is known to be one, and can wait longer.
_PATIENCE, RETRY_PATIENCE = 0.25, 20.0
_IN_TRANSIT = 0.05  # seconds for an answer that we gave to get through libfuse
_MOST_RETIRED = 256  # kept beyond those that are open


class _Retirement:
    def __init__(self) -> None:
        self.answered = time.monotonic()  # when the old attributes last went out
        self.begun = False
        self.done = threading.Event()


class Inodes:
    def __init__(self, view: View, open_nodes: Callable[[], Iterable[Node]]) -> None:
        self._failures: dict[str, str] = {}  # why the kernel was left with a path's old version
        self._view = view
        self._open_nodes = open_nodes
        self._lock = threading.Lock()
        self._bound: dict[str, Node] = {}  # the version that each path's inode stands for
        self._retiring: dict[str, _Retirement] = {}
        self._retired: dict[str, Node] = {}  # by their new names, oldest first
        self._prefix = f".{os.urandom(12).hex()}-"
        self._count = 0
        self._jobs: SimpleQueue[Callable[[Session], object]] = SimpleQueue()
        view.on_change = self._outdate

    def start(self, session: Session) -> None:
        def forget(path: str) -> None:  # this waits for reads of the file, so it gets a thread
            threading.Thread(target=_forget, args=(session, path), daemon=True).start()

        self._view.context.on_substitution = forget
        threading.Thread(target=self._work, args=(session,), name="inodes", daemon=True).start()

    def node(self, path: str, patience: float = _PATIENCE) -> Node:
        """The version that the kernel has for a path, which is then bound to it."""
        while True:
            with self._lock:
                node, retirement = self._bound.get(path), self._retiring.get(path)
                if retirement is None and node:
                    return node
                if retirement and node and not retirement.begun and not (patience and node.entry):
                    retirement.answered = time.monotonic()
                    return node
            if retirement:
                retirement.done.wait(patience or _PATIENCE)
                patience = 0
            elif self._prefix in path:
                return self._retired_node(path)
            else:
                node = self._view.lookup(path)
                with self._lock:
                    if path not in self._bound and self._view.is_current(node):
                        self._bound[path] = node
                        if path not in self._retiring:
                            return node

    def settle(self) -> str | None:
        """Wait until the kernel has heard of every change so far. Returns why not, if it hasn't."""
        self._outdate(list(self._failures))
        done = threading.Event()
        self._jobs.put(lambda _: done.set())
        done.wait()
        return next(iter(list(self._failures.values())), None)

    def renaming(self, path: str, name: str) -> None:
        """libfuse is about to retire an inode, and holds every other request for it meanwhile."""
        with self._lock:
            retirement = self._retiring[path]
            retirement.begun = True
        # A lookup just answered with the old size must not be the one to make the new inode.
        time.sleep(max(0.0, retirement.answered + _IN_TRANSIT - time.monotonic()))
        with self._lock:
            self._retired[name] = self._bound.pop(path)

    def _retired_node(self, path: str) -> Node:
        if node := self._retired.get(path.rpartition("/")[2]):
            return node
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def _outdate(self, paths: list[str]) -> None:
        with self._lock:
            for path in sorted(paths, reverse=True):  # a folder after what is in it
                if path in self._bound and path not in self._retiring:
                    self._retiring[path] = _Retirement()
                    self._jobs.put(partial(self._retire, path))

    def _work(self, session: Session) -> None:
        while True:
            try:
                self._jobs.get()(session)
            except Exception:
                log.exception("Could not tell the kernel of a change.")

    def _retire(self, path: str, session: Session) -> None:
        folder, _, name = os.fsencode(path).rpartition(b"/")
        self._failures.pop(path, None)
        try:
            try:
                if still_a_folder := self._rebind_folder(path):
                    node_id = session.node_id(os.fsencode(path))
                else:
                    self._count += 1
                    node_id = session.node_id(folder)
                    session.rename(node_id, name, f"{self._prefix}{self._count}".encode())
            finally:
                with self._lock:
                    self._retiring.pop(path).done.set()
        except OSError as error:
            self._failures[path] = cause_of(error)
            log.warning("%s keeps its old attributes: %s", quote(path), cause_of(error))
            return
        if still_a_folder:
            session.forget_content(node_id)
            if self._bound[path] is not self._view.peek(path):
                self._outdate([path])
        else:
            session.forget_name(node_id, name)
            self._prune()

    def _rebind_folder(self, path: str) -> bool:
        """A folder keeps its inode, which may be some process's working directory."""
        node = self._view.peek(path)
        if node is None or node.entry or self._bound[path].entry:
            return False
        self._bound[path] = node
        return True

    def _prune(self) -> None:
        if len(self._retired) > 2 * _MOST_RETIRED:
            in_use = set(self._open_nodes())
            for name, node in list(self._retired.items())[:-_MOST_RETIRED]:
                if node not in in_use:
                    del self._retired[name]


def _forget(session: Session, path: str) -> None:
    """Cached pages may hold part of a record that now has a stand-in."""
    with suppress(OSError):
        session.forget_content(session.node_id(os.fsencode(path)))
