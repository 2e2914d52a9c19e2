"""Keeps each kernel inode of the job's to one real file, for as long as that file is in use.

libfuse names an inode by a path, and a path may come to name another file, or none. So an inode
that is open, or is a working folder, is *pinned* to its real file. Requests for it, and for what is
below it, then go to that file and not to its name. Once the name is another file's, the inode is
*retired*: it moves to a secret name in libfuse's table, and the next lookup makes a new inode.

`vfs.fuse.writable` decides when to retire. Any thread may call.
"""

import os
import threading
from typing import NamedTuple
from weakref import WeakValueDictionary

from tfrecordfs.index.base.paths import join, split, within

from .storage import Descriptor

_MOST_RETIRED = 4096  # kept beyond those that are pinned, for requests that were on their way


class Pin:
    """It lasts as long as some open file refers to it."""

    def __init__(self) -> None:
        self.file: Descriptor | None = None  # until its first `open` has ended
        self.opening = threading.Lock()

    def set(self, opened: Descriptor) -> None:
        self.file = Descriptor(opened.path, os.O_PATH)


class Spot(NamedTuple):
    """What a request's path stands for."""

    path: str  # in the mount; for a retired inode, the one that it had
    base: Descriptor | None = None  # the nearest pinned file at or above it
    rest: str = ""  # the way from there

    @property
    def is_pinned(self) -> bool:
        return self.base is not None and not self.rest


class Pins:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pins = WeakValueDictionary[str, Pin]()  # by libfuse's path
        self._retired: dict[str, str] = {}  # each secret name's former path, oldest first

    def spot(self, node: str, by_name: bool = False) -> Spot:
        """`node` is libfuse's path. With `by_name`, only the folders above it count as pinned."""
        top, _, below = node.partition("/")
        path = node
        if former := self._retired.get(top):
            path = join(former, below) if below else former
        above = split(node)[0] if by_name else node
        while above and self._pins:
            if (pin := self._pins.get(above)) and pin.file:
                return Spot(path, pin.file, node[len(above) + 1 :])
            above = split(above)[0]
        return Spot(path)

    def at(self, node: str) -> Pin | None:
        return self._pins.get(node)

    def pin(self, node: str) -> Pin:
        with self._lock:
            return self._pins.setdefault(node, Pin())

    def has_any_named(self, name: str) -> bool:
        with self._lock:
            return any(node.endswith(name) for node in self._pins)

    def is_retired(self, node: str) -> bool:
        return node.partition("/")[0] in self._retired

    def retire(self, node: str, secret: str) -> None:
        former = self.spot(node).path
        self.move(node, secret)
        with self._lock:
            self._retired[secret] = former
            if len(self._retired) > 2 * _MOST_RETIRED + len(self._pins):
                for name in [*self._retired][:-_MOST_RETIRED]:
                    if name not in self._pins:
                        del self._retired[name]

    def move(self, old: str, new: str) -> None:
        """Follow a rename in libfuse's table."""
        with self._lock:
            for node, pin in [*self._pins.items()]:
                if within(node, old):
                    del self._pins[node]
                    self._pins[new + node[len(old) :]] = pin
