"""The only code that changes a source: it puts a repaired shard in the place of a damaged one.

In order: the new file is written where no listing shows it, and read back from storage. The damaged
one is kept outside the source. One rename then swaps them. So a kill or a full disk leaves either
the old shard or the new, and an open file keeps the bytes that it had.
"""

import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from tfrecordfs.index.base.cachedir import name_for
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import DRAFT, ORIGINALS, claim_folder
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.records.window import Window
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.location import refuse_inside

from .copies import scan_bytes
from .pieces import is_among, keys_of
from .planning import Plan
from .rebuilding import Result


class Originals:
    """The folder that keeps the damaged files. Each repair makes a new one, if it needs it."""

    def __init__(self, tree: Tree, chosen: str | None) -> None:
        from platformdirs import user_state_dir

        self.folder: str | None = None
        above, name = os.path.split(tree.root)
        if chosen:
            self.parent = os.path.realpath(chosen)
            refuse_inside(tree.root, self.parent, "the damaged originals")
        elif name and _can_make(beside := os.path.join(above, ORIGINALS, name)):
            self.parent = beside
        else:
            self.parent = os.path.join(
                user_state_dir("tfrecordfs"), "originals", name_for(tree.root)
            )

    def keep(self, location: str, path: str) -> str:
        """By a hard link, which takes no room, or else by a copy. Returns where it is."""
        if self.folder is None:
            os.makedirs(self.parent, exist_ok=True)
            # It is private, because the folders above the shard may have been.
            self.folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.parent)
        os.makedirs(os.path.dirname(kept := os.path.join(self.folder, path)), exist_ok=True)
        try:
            os.link(location, kept)
        except OSError:
            with _removed_on_failure(kept):
                shutil.copy(location, kept)
                with suppress(OSError):  # its bytes are what matters
                    shutil.copystat(location, kept)
                _sync(kept)
        _sync(os.path.dirname(kept))
        return kept


def _can_make(folder: str) -> bool:
    """Whether it can be written to, or made if it is missing."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK)


def require_writable(tree: Tree, path: str) -> None:
    if not _can_make(folder := os.path.dirname(_target(tree, path))):
        raise OSError(errno.EACCES, f"{quote(folder)} is read-only, or is not yours to write to")


@contextmanager
def sole_repairer(tree: Tree) -> Iterator[None]:
    fd = os.open(tree.reach(tree.root), os.O_RDONLY)
    try:
        if not claim_folder(fd):
            raise Error(tree.source, "another repair is running here", "Wait for it.")
        yield
    finally:
        os.close(fd)


def replace(
    tree: Tree,
    plan: Plan,
    model: Stat | None,
    originals: Originals,
    progress: Callable[[int], None],
) -> str | None:
    """Returns where the original is kept, if there was one. On OSError, the shard is as it was.

    The new file gets the owner and the mode of `model`.
    """
    path, result, scanned = plan.path, plan.result, plan.scanned
    assert result
    target = _target(tree, path)
    os.makedirs(folder := os.path.dirname(target), exist_ok=True)
    draft = os.path.join(folder, DRAFT)
    with suppress(FileNotFoundError):
        os.unlink(draft)  # which a kill has left
    with _removed_on_failure(draft), _unlisted(draft) as (file, location):
        with file:  # a bucket stores a file, and reports a failure, only when it is closed
            _copy_attributes(file.fileno(), location, target if scanned else None, model)
            for chunk in Window(result.data).chunks(0, result.data.size):
                file.write(chunk)
                progress(file.tell())
            file.flush()
            os.fsync(file.fileno())
        _verify(location, result)
        _require_unchanged(target, scanned)
        try:
            kept = originals.keep(target, path) if scanned else None
        except OSError as error:
            cause = f"its original can't be kept in {quote(originals.parent)} ({cause_of(error)})"
            raise OSError(error.errno, f"{cause}; choose another folder with --keep") from None
        if location != draft:
            _link(location, draft)
        os.replace(draft, target)
    _sync(folder)
    return kept


def _target(tree: Tree, path: str) -> str:
    """A link stays, and the file that it leads to is replaced."""
    try:
        return tree.locate(path)
    except FileNotFoundError:
        place = tree.place(path)
        return os.path.realpath(place) if os.path.islink(place) else place


@contextmanager
def _unlisted(draft: str) -> Iterator[tuple[IO[bytes], str]]:
    """A new file, and a path that leads to it even when it is closed.

    It has no name, unless the filesystem can't do that.
    """
    with ExitStack() as held:
        try:
            fd = os.open(os.path.dirname(draft), os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            location, mode = draft, "xb"
        else:
            held.callback(os.close, fd)
            location, mode = f"/proc/self/fd/{fd}", "wb"
        yield held.enter_context(open(location, mode)), location


def _link(location: str, name: str) -> None:
    """Python follows the link in /proc only if it is given a folder's descriptor."""
    folder = os.open(os.path.dirname(name), os.O_PATH)
    try:
        os.link(location, os.path.basename(name), dst_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)


def _copy_attributes(fd: int, location: str, original: str | None, model: Stat | None) -> None:
    """The mtime is left to be new, because that is how indexes and mounts notice the change."""
    found = os.fstat(fd)
    if model and (found.st_uid, found.st_gid) != (model.uid, model.gid):
        try:
            os.fchown(fd, model.uid, model.gid)
        except OSError as error:
            if original:
                cause = "its owner and group can't be kept; run this as its owner, or as root"
                raise OSError(error.errno, cause) from None
    if original and _has_extended_attributes(fd):
        shutil.copystat(original, location)  # ACLs are among those
        os.utime(fd)
    elif model:
        os.fchmod(fd, stat.S_IMODE(model.mode))


def _has_extended_attributes(fd: int) -> bool:
    """Whether a new file's filesystem does. Some versions of rclone answer with EIO."""
    try:
        os.listxattr(fd)
    except OSError:
        return False
    return True


def _verify(location: str, result: Result) -> None:
    with SourceFile(location) as file:
        file.drop_cached()
        pieces, is_whole = scan_bytes(RetryingReader(file), result.encoding)
        size, found = file.size, keys_of(pieces)
    # The damaged bytes that stay in a gap may hold valid records, which an index leaves out.
    is_right = (
        (is_whole and found == result.keys) if result.is_whole else is_among(result.keys, found)
    )
    if not is_right or size != result.data.size:
        raise OSError(errno.EIO, "the new file did not read back right, so its storage is suspect")


def _require_unchanged(target: str, scanned: Stat | None) -> None:
    now = Stat.of(os.stat(target)) if os.path.exists(target) else None
    if not (now.signature.matches(scanned.signature) if now and scanned else now is scanned):
        raise OSError(errno.EBUSY, "it changed during the repair; wait until its writer has ended")


@contextmanager
def _removed_on_failure(path: str) -> Iterator[None]:
    with ExitStack() as cleanup:
        cleanup.callback(_remove, path)
        yield
        cleanup.pop_all()


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some filesystems can't, for a folder
            raise
    finally:
        os.close(fd)
