"""The command `cat`: the verified records of some shards, as one shard on stdout."""

import logging
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache
from itertools import chain, islice
from typing import IO

from tfrecordfs.index.base.errors import Error, LossError, UsageError, cause_of
from tfrecordfs.index.base.mounts import Storage, storage_of
from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.build.pipe import Pipe
from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.classify.diagnoses import DIAGNOSES
from tfrecordfs.index.judge.findings import Code, Finding
from tfrecordfs.index.judge.limits import starved
from tfrecordfs.index.judge.losses import Loss, total
from tfrecordfs.index.judge.names import is_log
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.inflate import Encoding
from tfrecordfs.index.records.segments import CUT_REASONS, Skip
from tfrecordfs.index.sources.file import held_open
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.stores import MemoryStore
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.render import describe
from tfrecordfs.tools.output.terminal import tell
from tfrecordfs.tools.steps.indexing import update
from tfrecordfs.vfs.errands import Errand
from tfrecordfs.vfs.read import gzip_wrap
from tfrecordfs.vfs.view.failures import ReadFailed
from tfrecordfs.vfs.view.view import View

log = logging.getLogger(__name__)

_storage_of = cache(storage_of)


class _File:
    """Indexed in memory, and then read through the same view as a mount."""

    def __init__(self, name: str, settings: Settings, storage: Storage) -> None:
        self.name = name
        self.storage = storage
        self._is_indexed = False
        self._settings = settings.but(jobs=1) if storage.is_streaming else settings
        self._options = settings.view._replace(on_damage="fail", wait=0)
        self._held = ExitStack()

    def close(self) -> None:
        self._held.close()

    def index(self, is_read_next: bool = True) -> "_File":
        """`is_read_next` keeps the file open, so that a bucket's mount keeps it in its cache."""
        if self._is_indexed:
            return self
        self._is_indexed, tree, settings = True, Tree(self.name), self._settings
        if is_read_next:
            with suppress(OSError):  # the scan will say why
                self._held.enter_context(held_open(tree.locate(tree.only or "")))
        name = self.name
        # The limits are for all the files together.
        settings = settings.as_raw_files().but(exact=(), max_loss=None, allow_empty=True)
        self._dataset = LiveDataset(tree, MemoryStore(), settings.index_options())
        self._found = update(self._dataset, settings)
        verdicts = self._found.report.verdicts
        ((self._path, _, row, skips, why, *_),) = verdicts
        if isinstance(row, Failure):
            raise Error(name, why.diagnosis, "Check its permissions and its storage.")
        self.expected, self.encoding, self.records = row.is_shard, row.outward_encoding, row.records
        self.findings = [each._replace(path=name) for each in verdicts.of_data]
        self.size, self.restored = verdicts.shard_bytes, row.restored
        self.diagnosis = "; ".join(filter(None, (why.diagnosis, why.advice)))
        if row.kind != "shard":
            log.warning("%s is left out: %s.", quote(name), self.diagnosis)
        for skip in skips if row.kind == "shard" else ():
            log.warning("%s: skipped %s.", quote(name), describe(skip))
        return self

    def chunks(self, as_mounted: bool = False) -> Iterator[Bytes]:
        if self.expected:
            options = self._options if as_mounted else self._options._replace(encoding="none")
            view = View(self._dataset, self._found, options)
            try:
                with self._held, closing(view), closing(view.open(self._path)) as file:
                    yield from file.chunks()
            except ReadFailed as error:
                raise error.as_error(self._dataset.tree.root, "Run the command again.") from None


class _Stream:
    expected = True

    def __init__(self, name: str, settings: Settings, stream: IO[bytes]) -> None:
        if settings.index_options().checks:
            raise UsageError(name, "content checks can't read a pipe", "Save it to a file first.")
        self.name = name
        self._pipe = Pipe(stream)
        self.encoding = self._pipe.encoding
        self.diagnosis = "; ".join(DIAGNOSES[self._pipe.content or "damaged"][:2])
        self.records = self.restored = self.size = 0
        self._is_cut = False
        self.findings: list[Finding] = []

    def _skipped(self, skip: Skip) -> None:
        self._is_cut |= skip.reason in CUT_REASONS
        log.warning("%s: skipped %s.", quote(self.name), describe(skip))

    def chunks(self) -> Iterator[Bytes]:
        pipe = self._pipe
        yield from pipe.chunks(self._skipped)
        self.records, self.size, tally = pipe.records, pipe.seen, pipe.tally
        self.restored = pipe.restored
        lost = tally.estimate(pipe.kept, pipe.records)
        sizes = pipe.seen - pipe.kept, tally.absent, tally.repeated
        loss = Loss(lost, tally.exact, *sizes, cut=int(self._is_cut and not tally.exact))
        self.findings = [Finding(Code.DAMAGED, self.name, "", "", loss)]


def cat(args: Namespace, settings: Settings) -> None:
    if sys.stdout.isatty():
        advice = "Redirect it: tfrecordfs cat SHARD > clean.tfrecord"
        raise UsageError(None, "the output is binary, and stdout is a terminal", advice)
    with ExitStack() as opened:
        inputs = [_input(name, settings, opened) for name in args.shard]
        files = [each for each in inputs if isinstance(each, _File)]
        # A file on an object store is downloaded only once if it is read right after its scan.
        has_limits = "max_loss" in settings.given or settings.given.get("exact")
        early = [
            each.index(is_read_next=len(inputs) == 1)
            for each in files
            if len(inputs) == 1 or has_limits or not each.storage.is_uncached
        ]
        if len(early) == len(inputs):
            _enforce(inputs, settings)  # before any output, where that can be known
        if len(inputs) == len(files) == 1 and not is_log(files[0].name):
            chunks = files[0].chunks(as_mounted=True)
        else:
            chunks = _joined(inputs, settings)
        try:
            with open(1, "wb", closefd=False) as output:
                output.writelines(chunks)
        except BrokenPipeError:
            return
    loss = total(finding.loss for each in inputs for finding in each.findings)
    if restored := sum(each.restored for each in inputs):
        tell(f"{count(restored, 'damaged record')} restored.")
    if loss.skipped:
        records = count(sum(each.records for each in inputs), "record")
        tell(f"{records} written, {loss.in_words} lost, {amount(loss.skipped)} skipped.")
    _enforce(inputs, settings)


def _joined(inputs: list[_File | _Stream], settings: Settings) -> Iterator[Bytes]:
    def shards() -> Iterator[_File | _Stream]:
        """The next file is scanned while this one is written."""
        scans = [Errand(each.index) if isinstance(each, _File) else None for each in inputs]
        for each, scan, following in zip(inputs, scans, [*scans[1:], None], strict=True):
            if scan and not scan.result().records:
                scan.result().close()
                continue
            if following:
                following.start()
            yield each

    first = list(islice(rest := shards(), 1))
    kept: Encoding = first[0].encoding if first else "none"
    chunks = (chunk for each in chain(first, rest) for chunk in each.chunks())
    asked = settings.view.encoding
    return gzip_wrap.encode(chunks, kept if asked == "keep" else asked)


def _input(name: str, settings: Settings, opened: ExitStack) -> _File | _Stream:
    try:
        found = None if name == "-" else os.stat(name)
    except OSError as error:
        raise Error(name, f"can't read it: {cause_of(error)}", "Check the path.") from None
    if found and stat.S_ISDIR(found.st_mode):
        raise UsageError(name, "this is a folder", "Name the shards in it, or use `export`.")
    if found and stat.S_ISREG(found.st_mode):
        return opened.enter_context(closing(_File(name, settings, _storage_of(found.st_dev))))
    stream = open(0 if name == "-" else name, "rb", closefd=name != "-")  # noqa: SIM115
    return _Stream(name, settings, opened.enter_context(stream))


def _enforce(inputs: list[_File | _Stream], settings: Settings) -> None:
    limits = settings.index_options().limits
    findings = [finding for each in inputs for finding in each.findings]
    limits.weigh(None, findings, sum(each.size for each in inputs))
    good = [each.name for each in inputs if each.records]
    filled = set(map(set_of, good))
    bad = {each.name: each.name for each in inputs if each.size and set_of(each.name) not in filled}
    refused = starved(bad, good)
    for each in () if limits.allow_empty else inputs:
        if not good or each.name in refused:
            advice = "Pass --allow-empty to accept that."
            raise LossError(each.name, f"it has no records: {each.diagnosis}", advice)
