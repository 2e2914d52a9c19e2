"""What the job does to its own files by name, passed on to the folder that keeps them.

Each method takes libfuse's path for an inode, its *node*. Any thread may call.
"""

import errno
import logging
import os
import stat
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Concatenate, ParamSpec, TypeVar

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.process import call_libc
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.stats import Stats

from .answers import errand
from .files import OwnFile
from .links import without_aliases
from .overlay import Entries, Overlay, Protected
from .pins import Pin, Pins, Spot
from .storage import Descriptor, Place

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

CHANGING = os.O_ACCMODE | os.O_TRUNC | os.O_CREAT  # the flags of an `open` that may change a file
RENAME_NOREPLACE = 1
AT_FDCWD = -100
_PASSED_FLAGS = CHANGING | os.O_APPEND | os.O_EXCL | os.O_SYNC | os.O_DIRECTORY
_REFUSALS = (errno.EROFS, errno.EACCES)
_MOST_ENTERED = 256  # nothing tells us when a process leaves its working folder


def _change(
    method: Callable[Concatenate["OwnFiles", str, P], T],
) -> Callable[Concatenate["OwnFiles", str, P], T]:
    """An errand that changes its first argument. A refusal is worth telling the user of."""

    def run(self: "OwnFiles", node: str, /, *args: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(self, node, *args, **keywords)
        except OSError as error:
            if error.errno in _REFUSALS:
                self.note_refusal(node, error)
            raise

    return errand(run)


class OwnFiles:
    def __init__(self, overlay: Overlay, stats: Stats) -> None:
        self.overlay = overlay
        self.pins = Pins()
        self._stats = stats
        self._entered = deque[Pin | None](maxlen=_MOST_ENTERED)
        self._umask = os.umask(0)
        os.umask(self._umask)

    def note_refusal(self, node: str, error: OSError) -> None:
        protected = error if isinstance(error, Protected) else None
        path = without_aliases(protected.path if protected else self.pins.spot(node).path)
        log.warning("A write to %s was refused: %s.", quote(path), cause_of(error))
        self._stats.refused(path, bool(protected), bool(protected and protected.is_hidden))

    # Looking

    def stat(self, node: str) -> os.stat_result | None:
        """None if it is the view's."""
        spot = self.pins.spot(node)
        if not spot.is_pinned and self.overlay.is_fixed(spot.path):
            return None
        return errand(self.overlay.stat)(spot)

    @errand
    def stat_of_folder(self, path: str) -> os.stat_result:
        """For a fixed one. It does not wait for storage that is out."""
        return self.overlay.place(Spot(path), waits=False).stat()

    @errand
    def space(self) -> os.statvfs_result:
        return os.statvfs(self.overlay.place(Spot(""), waits=False))

    @errand
    def has_lost_its_name(self, node: str) -> bool:
        """Whether it is pinned to a file that its path no longer leads to."""
        if not (pin := self.pins.at(node)):
            return False
        with pin.opening, suppress(OSError):
            if not pin.file:
                return False
            named = self.overlay.place(self._named(node), waits=False).stat()
            return not os.path.samestat(named, os.fstat(pin.file.fd))
        return True

    @errand
    def entries(self, path: str, folder: OwnFile | None) -> Entries:
        return self.overlay.entries(path, folder.real if folder else None)

    @errand
    def readlink(self, node: str) -> str:
        return self.overlay.link_text(self._named(node))

    @errand
    def access(self, node: str, mask: int) -> None:
        place = self.overlay.place(self.pins.spot(node))
        call_libc("access", os.fsencode(place), mask)

    def enter(self, node: str) -> None:
        """A working folder stays the same folder when another process renames it."""
        if not (pin := self.pins.at(node)) or pin not in self._entered:
            self._entered.append(self.hold(node))

    def hold(self, node: str) -> Pin | None:
        return self.open(node, os.O_PATH).pin

    # Opening

    def open(self, node: str, flags: int, mode: int = 0o666) -> OwnFile:
        if flags & CHANGING:
            return self._open_to_change(node, flags, mode)
        return errand(self._open)(node, flags, mode)

    @_change
    def _open_to_change(self, node: str, flags: int, mode: int) -> OwnFile:
        try:
            return self._open(node, flags, mode)
        finally:
            self.overlay.note_open(self.pins.spot(node).path)

    def _open(self, node: str, flags: int, mode: int) -> OwnFile:
        """The pin is there before the file is opened, so that a lookup waits to see its file."""
        pin = self.pins.pin(node)
        with pin.opening:
            spot = self.pins.spot(node, by_name=bool(flags & os.O_CREAT))
            if flags & CHANGING:
                place = self.overlay.for_writing(spot, flags)
            else:
                place = self.overlay.place(spot)
            flags = flags & (_PASSED_FLAGS | os.O_PATH) | (0 if place.follows else os.O_NOFOLLOW)
            with self._making(spot, place, mode) if flags & os.O_CREAT else nullcontext():
                real = Descriptor(place, flags, mode)
            if not pin.file or flags & os.O_CREAT:
                pin.set(real)
        if flags & os.O_TRUNC and not self.pins.is_retired(node):
            self.overlay.note_name(spot.path)
        return OwnFile(real, pin)

    @errand
    def open_behind(self, path: str, is_folder: bool) -> OwnFile:
        return OwnFile(self.overlay.behind(path, is_folder))

    @_change
    def take_over(self, node: str, flags: int) -> None:
        self.overlay.take_over(self.pins.spot(node), flags)

    # Changing

    @_change
    def set_attribute(self, node: str, change: Callable[[Place], None]) -> None:
        change(self.overlay.for_attributes(self.pins.spot(node)))

    @_change
    def make(self, node: str, mode: int, how: Callable[[Place], None]) -> None:
        place = self.overlay.for_making(spot := self._named(node))
        with self._making(spot, place, mode):
            how(place)

    @_change
    def link(self, old: str, new: str) -> None:
        one = self.overlay.for_attributes(self.pins.spot(old))
        other = self.overlay.for_making(second := self._named(new))
        with self._making(second, other):
            os.link(one, other.name, dst_dir_fd=other.base.fd, follow_symlinks=one.follows)

    @_change
    def rename(self, old: str, new: str, flags: int) -> None:
        first, second = self._named(old), self._named(new)
        one = self.overlay.for_removing(first)
        other = self.overlay.for_making(second) if flags else self.overlay.for_replacing(second)
        with self._making(second, other):
            if flags:  # the kernel has looked, but another rank may have been quicker
                paths = AT_FDCWD, os.fsencode(one), AT_FDCWD, os.fsencode(other)
                call_libc("renameat2", *paths, flags)
            else:
                os.rename(one, other)
        self.pins.move(old, new)
        with suppress(OSError):  # another rank may have moved it on
            self.overlay.note_rename(first.path, second.path, other)

    @_change
    def remove(self, node: str, how: Callable[[Place], None]) -> None:
        how(self.overlay.for_removing(spot := self._named(node)))
        self.overlay.note_removal(spot.path)

    def _named(self, node: str) -> Spot:
        return self.pins.spot(node, by_name=True)

    @contextmanager
    def _making(self, spot: Spot, place: Place, mode: int = 0) -> Iterator[None]:
        """For a call that may make a name. `mode` has had the job's umask, and ours is undone."""
        is_new, masked = not place.exists(), mode & self._umask
        if is_new:
            self.overlay.note_name(spot.path)
        try:
            yield
        except OSError:
            self.overlay.note_removal(spot.path)
            raise
        if is_new and masked:
            with suppress(OSError):  # some storage has no modes
                os.chmod(place, stat.S_IMODE(place.stat().st_mode) | masked)
