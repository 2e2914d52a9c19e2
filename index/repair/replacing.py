"""The only code that changes a shard: it puts a repaired shard in the place of a damaged one.

In order: the new file is written under a name that no other repair uses, and read back from
storage. The damaged one is kept outside the source. One rename then swaps them. So a kill or a full
disk leaves either the old shard or the new, and an open file keeps the bytes that it had. Only the
shard's own name changes: if that is a link, the file that it leads to is never written.
"""

import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from tfrecordfs.index.base.cachedir import name_for
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import DRAFT, ORIGINALS, claim_folder, open_private
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.records.window import Window
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.sources.file import RetryingReader, SourceFile
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.location import refuse_inside

from .copies import scan_bytes
from .locks import BUSY, LOCK, Locks
from .pieces import Result, is_among, keys_of
from .planning import Plan
from .targets import own_name
from .writers import CHANGED, require_idle, require_no_writer, wait_for_distant_writer

_WAIT = "Wait for it to end, and run the command again."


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
        """By a hard link, which takes no room, or else by a copy. Returns where it is.

        A symlink is kept as one, which leads to the same file.
        """
        if self.folder is None:
            os.makedirs(self.parent, exist_ok=True)
            # It is private, because the folders above the shard may have been.
            self.folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.parent)
        os.makedirs(os.path.dirname(kept := os.path.join(self.folder, path)), exist_ok=True)
        try:
            if os.path.islink(location):
                os.symlink(os.path.realpath(location), kept)
            else:
                os.link(location, kept)
        except OSError:
            try:
                shutil.copy(location, kept)
                with suppress(OSError):  # its bytes are what matters
                    shutil.copystat(location, kept)
                _sync(kept)
            except BaseException:
                _remove(kept)
                raise
        _sync(os.path.dirname(kept))
        return kept


def _can_make(folder: str) -> bool:
    """Whether it can be written to, or made if it is missing."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK)


def require_replaceable(tree: Tree, plan: Plan) -> None:
    """Raises OSError for what would stop `Replacer.replace`, as far as that shows beforehand."""
    if not _can_make(folder := os.path.dirname(target := _target(tree, plan.path))):
        raise OSError(errno.EACCES, f"{quote(folder)} is read-only, or is not yours to write to")
    if plan.scanned:
        with SourceFile(tree.locate(plan.path)) as old:
            require_idle(old.fd, plan.scanned)
    elif os.path.exists(target):
        raise OSError(errno.EBUSY, CHANGED)


@contextmanager
def sole_repairer(tree: Tree, originals: Originals) -> Iterator["Replacer"]:
    """A second repair of the source on this host is refused at once, and need not scan first."""
    with ExitStack() as held:
        held.callback(os.close, fd := os.open(tree.reach(tree.root), os.O_RDONLY))
        if not claim_folder(fd):
            raise Error(tree.source, BUSY, _WAIT)
        yield Replacer(tree, held.enter_context(closing(Locks())), originals)


class Replacer:
    def __init__(self, tree: Tree, locks: Locks, originals: Originals) -> None:
        self._tree = tree
        self._locks = locks
        self._originals = originals
        self._scanned_at = time.monotonic()

    def begin(self, paths: Iterable[str]) -> None:
        """After the scan: lock the folders of these files, and clear them of what a kill left."""
        self._scanned_at = time.monotonic()
        if os.path.exists(self._tree.place(LOCK)):  # a source of one shard does not list it
            paths = [LOCK, *paths]
        for folder in sorted({os.path.dirname(_target(self._tree, path)) for path in paths}):
            try:
                self._locks.hold(folder)
            except OSError as error:  # any other cause is given for each shard that it stops
                if error.errno == errno.EBUSY:
                    raise Error(folder, BUSY, _WAIT) from None

    def replace(
        self, plan: Plan, model: Stat | None, progress: Callable[[int], None]
    ) -> str | None:
        """Returns where the original is kept, if there was one. On OSError, the shard is as it was.

        The new file gets the owner and the mode of `model`.
        """
        assert plan.result
        target = _target(self._tree, plan.path)
        os.makedirs(folder := os.path.dirname(target), exist_ok=True)
        self._locks.hold(folder)
        draft = os.path.join(folder, f"{DRAFT}-{os.urandom(16).hex()}")
        with ExitStack() as cleanup:
            cleanup.callback(_remove, draft)
            # A bucket stores a file, and reports a failure, only when it is closed.
            with open(draft, "xb", opener=open_private if model else None) as file:
                is_own_file = plan.scanned and not os.path.islink(target)
                _copy_attributes(file.fileno(), draft, target if is_own_file else None, model)
                for chunk in Window(plan.result.data).chunks(0, plan.result.data.size):
                    file.write(chunk)
                    progress(file.tell())
                file.flush()
                os.fsync(file.fileno())
            _verify(draft, plan.result)
            kept = self._keep(target, plan.path) if os.path.lexists(target) else None
            unless_replaced = cleanup.enter_context(ExitStack())
            if kept:
                unless_replaced.callback(_remove, kept)
            if plan.scanned:
                old = cleanup.enter_context(SourceFile(self._tree.locate(plan.path)))
                wait_for_distant_writer(old.fd, plan.scanned, self._scanned_at)
                self._locks.hold(folder)
                _swap(draft, target, old.fd, plan.scanned)
            else:
                self._locks.hold(folder)
                _add(draft, target)
            unless_replaced.pop_all()
        _sync(folder)
        return kept

    def _keep(self, target: str, path: str) -> str:
        try:
            return self._originals.keep(target, path)
        except OSError as error:
            place = quote(self._originals.parent)
            cause = f"its original can't be kept in {place} ({cause_of(error)})"
            raise OSError(error.errno, f"{cause}; choose another folder with --keep") from None


def _target(tree: Tree, path: str) -> str:
    return tree.reach(own_name(tree, path))


def _swap(draft: str, target: str, fd: int, scanned: Stat) -> None:
    """A writer may open the old file, which `fd` is, just before the rename. It gets it back."""
    old = f"{draft}-old"
    with suppress(OSError):  # a bucket has no hard links
        os.link(target, old, follow_symlinks=False)
    try:
        require_idle(fd, scanned)
        os.replace(draft, target)
        if os.path.lexists(old):
            try:
                require_no_writer(fd)
                # Some FUSE filesystems answer for `fd` by its name, which is now another file's.
                now = os.fstat(fd) if os.path.islink(old) else os.stat(old)
                if not Stat.of(now).signature.matches(scanned.signature):
                    raise OSError(errno.EBUSY, CHANGED)
            except OSError:
                os.replace(old, target)
                raise
    finally:
        _remove(old)


def _add(draft: str, target: str) -> None:
    """A hard link, unlike a rename, fails if a writer has made the missing shard meanwhile."""
    try:
        os.link(draft, target)
    except OSError:
        if os.path.exists(target):
            raise OSError(errno.EBUSY, CHANGED) from None
        os.replace(draft, target)  # in a bucket, or over a symlink that leads nowhere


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
