"""Random sources whose shards are pending, under opens that race with their scans.

The model is a view of the same files that has scanned all of them first.
"""

import json
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from histories import explore
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
)
from inprocess import indexed, read, view_of
from kit import (
    compress,
    examples,
    flip,
    labels,
    npy,
    offset_lines,
    overwrite,
    shard,
    spoil,
    write,
)

from tfrecordfs.index.base.errors import LossError

pytestmark = pytest.mark.usefixtures("pauses")

RECORDS = 40
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9000\n"


def damaged(rng, payloads, encoding):
    whole = compress(shard(payloads), encoding, level=rng.choice([0, 6]))
    at = rng.randrange(len(whole))
    return rng.choice(
        [
            compress(spoil(payloads, rng.randrange(len(payloads))), encoding),
            flip(whole, at),
            overwrite(whole, at, bytes(300)),
            overwrite(whole, 0, rng.randbytes(500)),
            whole[:at],
            bytes(len(whole)),
            POINTER,
        ]
    )


def source_for(seed):
    """A training set, with any of the things that a scan might have to come first for."""
    rng, files = random.Random(seed), {}

    def add(name, shards, make, encoding="none", harm=0.3, records=RECORDS):
        written = {name.format(n): make(records, 1000 * (n + 1)) for n in range(shards)}
        for path, payloads in written.items():
            whole = compress(shard(payloads), encoding)
            files[path] = damaged(rng, payloads, encoding) if rng.random() < harm else whole
        return written

    def images(count, first):
        return examples(count, (100, 300), first)

    name = rng.choice(["train-{:05}-of-00005", "part-{}", "train/{:03}.tfrecord"])
    train = add(name, 5, images, rng.choice(["none", "none", "gzip"]))
    for extra in rng.sample(range(8), rng.randrange(3)):
        if extra == 0:
            add("labels-{}", 5, labels, harm=0.1, records=rng.choice([RECORDS, 50]))
        elif extra == 1:
            add("val-{}", 2, images, harm=0.1)
        elif extra == 2:
            add("books/wiki_{}", 5, images)
        elif extra == 3:
            files |= {"train.txt": b"a stray" * 500, "train-00001-of-00005.bak": b"x" * 5000}
        elif extra == 4:
            path = rng.choice([*train])
            files[f"{path}.idx"] = offset_lines(train[path])
        elif extra == 5:
            add("arrays/x-{}", 2, images, harm=0.1)
            files["arrays/y.npy"] = npy(2 * RECORDS)
        elif extra == 6:
            written = add("toy/toy-train.tfrecord-{:05}-of-00003", 3, images, harm=0.2)
            size = sum(len(each) for payloads in written.values() for each in payloads)
            split = {"name": "train", "shardLengths": [str(RECORDS)] * 3, "numBytes": str(size)}
            files["toy/dataset_info.json"] = json.dumps({"name": "toy", "splits": [split]}).encode()
        else:
            files |= {f"text/part-{n}": b"a line of text\n" * 500 for n in range(3)}
    return files, {"encoding": rng.choice(["keep", "keep", "none"])}


def outcome(view, name):
    try:
        return read(view, name)
    except OSError as error:
        return error.errno


class Race(RuleBasedStateMachine):
    view = model = None

    def __init__(self, seen):
        super().__init__()
        self.seen, self.stack = seen, ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))

    @initialize(seed=st.integers(0, 1 << 32))
    def start(self, seed):
        files, options = source_for(seed)
        self.data, self.names = write(self.folder / "data", files), sorted(files)
        views = []
        for how in ({}, {"folder": self.folder / "index", "patience": 0}):
            try:
                views.append(self.stack.enter_context(view_of(self.data, **options, **how)))
            except LossError:
                views.append(None)
        self.model, self.view = views
        self.threads = self.stack.enter_context(ThreadPoolExecutor(8))
        assert self.view or not self.model, "a needless refusal"
        self.seen["pending"] += bool(self.view and self.view.backlog.pending)
        self.seen["refused at the start"] += not self.view
        for folder in self.model.contents.catalog.listing.folders if self.model else ():
            assert self.view.contents.names(folder) == self.model.contents.names(folder)

    def teardown(self):
        with self.stack:
            if self.view:
                self.finish()

    def finish(self):
        self.view.backlog.go_through()
        assert not self.view.backlog.pending
        assert bool(self.view.backlog.refusal) == (not self.model)
        if not self.model:  # only these can't be told from the listing
            assert any(e in str(self.view.backlog.refusal) for e in ("TFDS", "with no records"))
            return
        self.open_at_once(range(len(self.names)))
        assert self.view.identity() == self.model.identity()
        assert not self.view.stats.dropped_by_shard, "no reader has seen a record go"
        assert self.view.stats.restored_records == self.model.stats.restored_records
        assert set(self.view.stats.substitutions) == set(self.model.stats.substitutions)
        if report := self.view.backlog.report:
            expected = indexed(self.data).report.totals._replace(scanned_files=0)
            assert report.totals._replace(scanned_files=0) == expected

    @rule(numbers=st.lists(st.integers(0, 30), min_size=1, max_size=4))
    def open_at_once(self, numbers):
        if not self.model:
            return
        names = [self.names[number % len(self.names)] for number in numbers]
        late = [name for name in names if name in self.view.backlog.pending]
        found = self.threads.map(lambda name: outcome(self.view, name), names)
        assert [*found] == [outcome(self.model, name) for name in names]
        rows = self.model.contents.catalog.rows
        self.seen["damage at an open"] += any(not rows[name].is_whole for name in late)

    @precondition(lambda self: self.view)
    @rule()
    def scan_behind(self):
        self.stack.callback(self.threads.submit(self.view.backlog.go_through).result)

    @precondition(lambda self: self.view)
    @rule()
    def another_rank_scans(self):
        self.stack.callback(self.threads.submit(indexed, self.data, self.folder / "index").result)

    @precondition(lambda self: self.view)
    @rule()
    def catch_up(self):
        self.view.backlog.catch_up()

    @precondition(lambda self: self.model)
    @rule()
    def reload(self):
        self.view.reload()


@pytest.mark.slow
def test_an_open_gets_what_it_would_after_a_whole_scan():
    explore(Race, {"pending", "refused at the start", "damage at an open"}, histories=12, steps=4)
