"""The command `cat`: the verified records of some shards, as one shard on stdout."""

import logging
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import IO

from tfrecordfs.index.base.errors import Error, LossError, UsageError, cause_of
from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.build.pipe import Pipe
from tfrecordfs.index.classify.diagnoses import CONTENTS
from tfrecordfs.index.classify.sets import set_of
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.limits import Loss, is_uncounted, require_within
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.segments import Skip
from tfrecordfs.index.storage.rows import Encoding
from tfrecordfs.tools.common import index_options, update, view_options
from tfrecordfs.tools.output.render import describe
from tfrecordfs.vfs.read import gzip_wrap as stored
from tfrecordfs.vfs.view.view import View

log = logging.getLogger(__name__)


class _File:
    """Indexed in memory, and then read through the same view as a mount."""

    def __init__(self, name: str, args: Namespace) -> None:
        self.name = name
        self._options = view_options(args)._replace(on_damage="fail")
        self._found = update(Dataset(name, index_options(args)._replace(stored=False)), args.quiet)
        (self._file,) = self._found.report.files
        if self._file.kind == "unreadable":
            raise Error(name, self._file.diagnosis, "Check its permissions and its storage.")
        self.expected = self._file.kind != "other"
        self.encoding = self._found.catalog.entries[self._file.path].outward_encoding
        self.records, self.lost = self._file.records, self._file.lost_bytes
        self.uncounted = self._file.uncounted_loss
        self.size = self._file.size if self.expected else 0
        self.diagnosis = f"{self._file.diagnosis}; {self._file.advice}"
        if self._file.kind != "shard":
            log.warning("%s is left out: %s.", quote(name), self.diagnosis)
        for skip in self._file.skipped if self._file.kind == "shard" else ():
            log.warning("%s: skipped %s.", quote(name), describe(skip))

    def chunks(self, as_mounted: bool = False) -> Iterator[Bytes]:
        if self.expected:
            options = self._options if as_mounted else self._options._replace(encoding="none")
            view = View(self._found.dataset, self._found.catalog, options)
            with closing(view), closing(view.open(self._file.path)) as file:
                yield from file.chunks()


class _Stream:
    expected = True

    def __init__(self, name: str, args: Namespace, stream: IO[bytes]) -> None:
        if index_options(args).checks.example:
            raise UsageError(name, "content checks can't read a pipe", "Save it to a file first.")
        self.name = name
        self._pipe = Pipe(stream)
        self.encoding = self._pipe.encoding
        self.diagnosis = "; ".join(CONTENTS[self._pipe.content or "damaged"][:2])
        self.records = self.size = self.lost = 0
        self.uncounted = False

    def _skipped(self, skip: Skip) -> None:
        self.uncounted |= is_uncounted([skip])
        log.warning("%s: skipped %s.", quote(self.name), describe(skip))

    def chunks(self) -> Iterator[Bytes]:
        pipe = self._pipe
        yield from pipe.chunks(self._skipped)
        self.records, self.size, self.lost = pipe.records, pipe.seen, pipe.seen - pipe.kept


def cat(args: Namespace) -> None:
    if sys.stdout.isatty():
        advice = "Redirect it: tfrecordfs cat SHARD > clean.tfrecord"
        raise UsageError(None, "the output is binary, and stdout is a terminal", advice)
    with ExitStack() as opened:
        inputs = [_input(name, args, opened) for name in args.shard]
        files = [each for each in inputs if isinstance(each, _File)]
        if len(files) == len(inputs):
            _enforce(inputs, args)  # before any output, where that can be known
        if len(inputs) == len(files) == 1:
            chunks = files[0].chunks(as_mounted=True)
        else:
            shards = [each for each in inputs if isinstance(each, _Stream) or each.records]
            first: Encoding = shards[0].encoding if shards else "none"
            encoding = first if args.encoding in (None, "keep") else args.encoding
            chunks = stored.encode((chunk for each in shards for chunk in each.chunks()), encoding)
        try:
            with open(1, "wb", closefd=False) as output:
                output.writelines(chunks)
        except BrokenPipeError:
            return
    if lost := sum(each.lost for each in inputs):
        records = count(sum(each.records for each in inputs), "record")
        log.warning("%s written, %s skipped.", records, amount(lost))
    _enforce(inputs, args)


def _input(name: str, args: Namespace, opened: ExitStack) -> _File | _Stream:
    try:
        mode = stat.S_IFIFO if name == "-" else os.stat(name).st_mode
    except OSError as error:
        raise Error(name, f"can't read it: {cause_of(error)}", "Check the path.") from None
    if stat.S_ISDIR(mode):
        raise UsageError(name, "this is a folder", "Name the shards in it, or use `export`.")
    if stat.S_ISREG(mode):
        return _File(name, args)
    stream = open(0 if name == "-" else name, "rb", closefd=name != "-")  # noqa: SIM115
    return _Stream(name, args, opened.enter_context(stream))


def _enforce(inputs: list[_File | _Stream], args: Namespace) -> None:
    losses = [Loss(each.name, each.lost, each.uncounted) for each in inputs]
    require_within(args.max_loss, None, sum(each.size for each in inputs), losses)
    filled = {set_of(each.name) for each in inputs if each.records}
    for each in () if args.allow_empty else inputs:
        if not filled or (each.expected and set_of(each.name) not in filled):
            advice = "Pass --allow-empty to accept that."
            raise LossError(each.name, f"it has no records: {each.diagnosis}", advice)
