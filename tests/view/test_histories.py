"""Random histories of damage, publishing, reloading and opening, judged by a naive model.

The model knows only what was written, and what the view shows to a reader and to `status`.
"""

import json
import os
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest
from histories import explore
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
)
from inprocess import dataset_of, read, view_of
from kit import compress, examples, frame, is_subsequence, parse, replace, rot, shard, spoil, write

from tfrecordfs.index.base.errors import LossError

pytestmark = pytest.mark.usefixtures("pauses")

RECORDS, MAX_LOSS, MOST_LOST = 12, 15, 5  # five of the 36 records are 13.9%, and six are 16.7%
NAMES = [f"toy-train.tfrecord-{n:05}-of-00003" for n in range(3)]
WRITTEN = {name: examples(RECORDS, 300, 1000 + 100 * n) for n, name in enumerate(NAMES)}
SIZE = len(frame(WRITTEN[NAMES[0]][0]))  # of every record
INFO = {"name": "toy", "splits": [{"name": "train", "shardLengths": [str(RECORDS)] * 3}]}

names, numbers = st.sampled_from(NAMES), st.integers(0, RECORDS - 1)


class History(RuleBasedStateMachine):
    def __init__(self, frozen, encoding, tfds, seen):
        super().__init__()
        self.frozen, self.encoding, self.tfds, self.seen = frozen, encoding, tfds, seen
        self.stack = ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.data = write(self.folder / "data", {n: self.packed(shard(WRITTEN[n])) for n in NAMES})
        if tfds:
            write(self.data, {"dataset_info.json": json.dumps(INFO).encode()})
        if frozen:
            self.publish()
        options = {"frozen": frozen, "max_loss": MAX_LOSS, "encoding": "none", "wait": 0}
        self.view = self.stack.enter_context(view_of(self.data, self.folder / "index", **options))
        self.counts = self.told = dict.fromkeys(NAMES, RECORDS)
        self.lost = Counter()  # the records that have left the view, each time that they did
        self.has_reloaded = False

    def teardown(self):
        self.stack.close()

    def packed(self, content):
        """In stored blocks, so that the records can be seen in the file."""
        return compress(content, self.encoding, level=0)

    def on_disk(self, name):
        content = (self.data / name).read_bytes() if (self.data / name).exists() else b""
        return [each for each in WRITTEN[name] if frame(each) in content]

    def shown(self):
        """How many records each shard has, going by its size. Asking changes nothing."""
        counts = dict.fromkeys(NAMES, 0)
        for name in NAMES:
            with suppress(FileNotFoundError):
                counts[name] = self.view.lookup(name).size // SIZE
        return counts

    def outcome(self, name):
        try:
            return parse(read(self.view, name))
        except OSError as error:
            return error.errno

    @rule(name=names, number=numbers)
    def rot(self, name, number):
        if (payload := WRITTEN[name][number]) in self.on_disk(name):
            rot(self.data / name, (self.data / name).read_bytes().index(payload) + 50)

    @rule(name=names, records=st.integers(1, 8), more=st.sampled_from([0, 7]))
    def cut(self, name, records, more):
        if (path := self.data / name).exists():
            os.truncate(path, max(0, path.stat().st_size - records * SIZE + more))

    @rule(name=names, bad=st.sets(numbers, max_size=7), cut=st.sampled_from([0, 0, 2, 9]))
    def rename_over(self, name, bad, cut):
        content = spoil(WRITTEN[name], *bad)[: (RECORDS - cut) * SIZE]
        replace(self.data / name, self.packed(content))

    @rule(name=names)
    def restore(self, name):
        replace(self.data / name, self.packed(shard(WRITTEN[name])))

    @rule()
    def delete(self):
        (self.data / NAMES[2]).unlink(missing_ok=True)

    @precondition(lambda self: self.frozen)
    @rule()
    def publish(self):
        with dataset_of(self.data, self.folder / "working", rescan=True) as dataset:
            dataset.publish(dataset.update().catalog, str(self.folder / "index"))

    @rule(publish=st.booleans())
    def reload(self, publish):
        if publish and self.frozen:
            self.publish()
        for name in NAMES * 2:  # so that the opens have nothing more to find
            self.open(name)
        before = [*map(self.outcome, NAMES)], self.shown(), self.view.contents.fingerprint
        try:
            self.view.reload()
        except LossError:
            self.seen["refused reload"] += 1
            after = [*map(self.outcome, NAMES)], self.shown(), self.view.contents.fingerprint
            assert after == before, "a refused reload has changed what is served"
        else:
            self.seen["reload"] += 1
            self.told, self.has_reloaded = self.shown(), True

    @rule(name=names)
    def open(self, name):
        before, left = self.shown(), self.on_disk(name)
        found = self.outcome(name)
        if isinstance(found, int):
            self.seen["refused open"] += 1
            assert self.shown() == before, "a refused open has changed what is served"
            others = sum(RECORDS - before[each] for each in NAMES if each != name)
            may_be_held = self.tfds or (self.frozen and self.has_reloaded)
            assert may_be_held or others + RECORDS - len(left) > MOST_LOST, "a needless refusal"
            return
        stand_ins = {e.record for e in self.view.stats.substitutions if e.shard == name}
        own = [each for number, each in enumerate(found) if number not in stand_ins]
        assert is_subsequence(own, WRITTEN[name]), "a stand-in was not reported"
        assert set(found) <= set(WRITTEN[name]) and len(found) == self.shown()[name]
        self.seen["stand-in"] += len(set(found)) < len(found)
        self.seen["dropped"] += len(found) < before[name]
        self.losses_are_within_the_limit_and_reported()

    @invariant()
    def losses_are_within_the_limit_and_reported(self):
        counts = self.shown()
        assert 3 * RECORDS - sum(counts.values()) <= MOST_LOST, "more is lost than --max-loss"
        self.lost += Counter(self.counts) - Counter(counts)
        self.counts = counts
        assert self.view.stats.dropped_by_shard == self.lost, "a loss was misreported"

    @precondition(lambda self: self.tfds)
    @invariant()
    def the_counts_that_tfds_was_told_stay_true(self):
        (split,) = json.loads(read(self.view, "dataset_info.json"))["splits"]
        assert [*map(int, split["shardLengths"])] == [*self.told.values()]
        assert self.shown() == self.told


@pytest.mark.parametrize(("frozen", "encoding"), [(False, "gzip"), (True, "none")])
def test_short_histories(frozen, encoding):
    explore(partial(History, frozen, encoding, False), {"refused open"}, histories=4, steps=20)


@pytest.mark.slow
@pytest.mark.parametrize("tfds", [False, True], ids=["ordinary", "tfds"])
@pytest.mark.parametrize("encoding", ["none", "gzip"])
@pytest.mark.parametrize("frozen", [False, True], ids=["live", "frozen"])
def test_more_histories(frozen, encoding, tfds):
    events = {"reload", "refused reload", "refused open", "stand-in" if tfds else "dropped"}
    explore(partial(History, frozen, encoding, tfds), events, histories=10, steps=20)
