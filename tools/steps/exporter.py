"""Writes the clean view to a plain folder, for `export`, and for `run` where there is no FUSE."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import accumulate
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.paths import DRAFT, claim_folder, join, within
from tfrecordfs.index.base.text import amount
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.roles import Role
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.storage.location import refuse_inside
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.progress import Meter
from tfrecordfs.vfs.view.contents import Item
from tfrecordfs.vfs.view.failures import ReadFailed
from tfrecordfs.vfs.view.options import is_served_as_it_is
from tfrecordfs.vfs.view.view import View

from .ledger import Ledger


class _Output(NamedTuple):
    item: Item
    link: str | None  # the file to link to, if it is not to be written
    content: str  # differs whenever the bytes do


class Export:
    def __init__(
        self, dataset: Dataset, found: Snapshot, settings: Settings, dest: str, copy: bool = False
    ) -> None:
        """Nothing is written yet. `dest` is a real path."""
        self.view = View(dataset, found, settings.view._replace(on_damage="fail", wait=0))
        self._dest, self._copy, self._quiet = dest, copy, settings.quiet
        self._folders: list[Item] = []
        self.left_out: list[str] = []
        self.removed: list[str] = []
        self.outputs = [self._output(item) for item in self._walk("")]
        self.written = [output.item.path for output in self.outputs if output.link is None]

    def write(self, ledger: str) -> None:
        """`ledger` is the file that records what is ours in the folder."""
        try:
            with ExitStack() as held:
                held.callback(self.view.close)
                self._ledger = held.enter_context(closing(Ledger(ledger, self._dest)))
                os.makedirs(self._dest, exist_ok=True)
                held.callback(os.close, lock := os.open(self._dest, os.O_RDONLY | os.O_DIRECTORY))
                if not claim_folder(lock):
                    raise Error(self._dest, "another export is writing here", "Wait for it.")
                self._write_all()
        except ReadFailed as error:
            advice = "Run it again, which scans that file afresh; finished files are kept."
            if self.view.dataset.is_frozen:
                advice = "Run `tfrecordfs publish --rescan`, and then export again."
            raise error.as_error(self.view.tree.root, advice) from None
        except OSError as error:
            path = os.fsdecode(error.filename or self._dest)
            advice = "Put that right and run it again; finished files are kept."
            raise Error(path, f"the export stopped: {cause_of(error)}", advice) from None

    def _write_all(self) -> None:
        for folder in self._folders:
            self._check_folder(self._target(folder.path))
        work = [output for output in self.outputs if self._is_needed(output)]
        total = sum(output.item.size for output in work if output.link is None)
        if total > (free := shutil.disk_usage(self._dest).free):
            cause = f"the export needs {amount(total)}, and {amount(free)} is free"
            advice = "Make room, or choose another folder (for `run`, with TMPDIR)."
            raise Error(self._dest, cause, advice)
        self._remove_leftovers()
        for folder in self._folders[1:]:
            with suppress(FileExistsError):
                os.mkdir(self._target(folder.path), stat.S_IMODE(folder.stat.mode) | 0o700)
        with closing(Meter(self._quiet)) as meter:
            for done in accumulate(size for output in work for size in self._write(output)):
                meter("exporting", done, total)

    def _remove_leftovers(self) -> None:
        """What we made of files that have left the view, unless they are only unreadable now."""
        tree, failures = self.view.tree, self.view.contents.catalog.failures
        wanted = {output.item.path for output in self.outputs}
        unreadable = [path for path, each in failures.items() if each.kind != "unindexed"]
        made = (path for path in self._ledger.paths() if self._ledger.content(path) is not None)
        if leftovers := [
            p for p in made if p not in wanted and not any(within(p, u) for u in unreadable)
        ]:
            sources = {tree.real(path) for path in wanted}  # a link in the source may lead here
            self.removed = [path for path in leftovers if self._target(path) not in sources]
        for path in self.removed:
            os.unlink(self._target(path))

    def _walk(self, folder: str) -> Iterator[Item]:
        contents = self.view.contents
        self._folders.append(contents.item(folder))
        listed, roles = set(contents.names(folder)), contents.roles
        for name in contents.names(folder, listed=False):
            item = contents.item(path := join(folder, name))
            role = None if name in listed else roles.of(path)
            if role == Role.LEFTOVER:
                continue  # the summary has named it
            if item.row is None:
                yield from self._walk(path)
            elif role == Role.STRAY:
                self.left_out.append(path)
            else:
                yield item

    def _output(self, item: Item) -> _Output:
        assert item.row
        as_it_is = item.sidecar is None and is_served_as_it_is(item.row, self.view.options)
        if as_it_is and not (self._copy or item.row.patches):
            link = self.view.tree.real(item.path)
            return _Output(item, link, link)
        # A sidecar's bytes follow its shards', so any change to the view writes it again.
        own = item.row.map_blocks + item.row.stand_ins
        basis = own if item.sidecar is None else self.view.contents.fingerprint
        return _Output(
            item, None, f"{item.size} {item.stat.mtime} {self.view.options.encoding} {basis}"
        )

    def _target(self, path: str) -> str:
        return os.path.join(self._dest, path) if path else self._dest

    def _check_folder(self, target: str) -> None:
        refuse_inside(self.view.tree.source, target, "the export")
        if os.path.islink(target) or (os.path.exists(target) and not os.path.isdir(target)):
            raise _in_the_way(target)

    def _is_needed(self, output: _Output) -> bool:
        target = self._target(output.item.path)
        if not os.path.lexists(target):
            return True
        is_source = target == self.view.tree.real(output.item.path)
        made = None if is_source else self._ledger.content(output.item.path)
        if made is not None:
            return made != output.content
        if not self._already_right(output, target):  # as after a restart that lost the cache folder
            raise _in_the_way(target)
        return False

    def _already_right(self, output: _Output, target: str) -> bool:
        found = os.lstat(target)
        if stat.S_ISLNK(found.st_mode):
            return os.readlink(target) == output.link
        if not stat.S_ISREG(found.st_mode) or found.st_size != output.item.size:
            return False
        with open(target, "rb") as theirs, closing(self.view.open(output.item.path)) as ours:
            return all(theirs.read(len(chunk)) == bytes(chunk) for chunk in ours.chunks())

    def _write(self, output: _Output) -> Iterator[int]:
        """Yields the bytes written, as it goes."""
        target = self._target(output.item.path)
        draft = os.path.join(os.path.dirname(target), DRAFT)
        with suppress(FileNotFoundError):
            os.unlink(draft)
        try:
            if output.link is not None:
                os.symlink(output.link, draft)
            else:
                with closing(self.view.open(output.item.path)) as file, open(draft, "xb") as out:
                    os.fchmod(out.fileno(), file.version.stat.mode & 0o777)
                    yield from map(out.write, file.chunks())
                    out.flush()
                    os.fsync(out.fileno())
                os.utime(draft, ns=(file.version.stat.atime, file.version.stat.mtime))
            self._ledger.note(output.item.path, draft, output.content)
            os.replace(draft, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)


def _in_the_way(target: str) -> Error:
    advice = "Nothing was changed. Move it away, or choose another folder."
    return Error(target, "this is in the way, and export has no record of making it", advice)
