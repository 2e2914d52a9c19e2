"""Prints how many real TensorFlow jobs outlive each kind of damage and outage.

    tools/dev/survival.sh

Each job gets a new mount with default options, and reads the shard that is hit and one on either
side. It survives if it ends with no error, and every record is accounted for: each is either the
right one, or a true record of the set that `status` counts as a stand-in, or is counted as dropped.
It stops on purpose if its set is not ordinary, it gets EIO, and `status` names the shard.
"""

import argparse
import os
import random
import sys
import tempfile
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import NamedTuple

import faultfs
from driver import TensorFlow, cli, status
from kit import MIB, compress, example, flip, is_subsequence, labels, rot, shard, tfds_info, write

SHARDS = 110  # so that one is under 1% of its set
NOISE = random.Random(0).randbytes(MIB).hex().encode()  # it compresses to half
HOLES = {"a bit": 0, "4 KiB": 4096, "128 KiB": 128 << 10, "1 MiB": MIB}
OUTAGES = {"out 5 s": 5, "out 60 s": 60}
FAULTS = [*HOLES, "zeroed", "cut", "deleted", *OUTAGES]


class Set(NamedTuple):
    name: str
    records: int
    size: int
    varies: bool = True
    encoding: str = "none"
    is_protobuf: bool = True
    kind: str = "ordinary"

    def shard(self, number):
        prefix = {"exact": "validation", "tfds": "toy-train.tfrecord"}.get(self.kind, "train")
        return f"{prefix}-{number:05}-of-{SHARDS:05}"

    @property
    def faults(self):
        """An outage is the same for every kind of set."""
        return [each for each in FAULTS if self.kind == "ordinary" or each not in OUTAGES]

    def ids(self, number):
        """They all take the same room in an Example."""
        first = (1 << 28) + number * self.records
        return range(first, first + self.records)

    def data(self, number):
        mixed = zlib.crc32(number.to_bytes(8, "little"))
        size = self.size * (600 + mixed % 800) // 1000 + mixed % 7 if self.varies else self.size
        return NOISE[(at := (mixed >> 8) % MIB) : at + size]

    def content(self, number):
        payloads = (
            example(id=n, data=self.data(n))
            if self.is_protobuf
            else b"\0" + n.to_bytes(8, "little") + self.data(n)
            for n in self.ids(number)
        )
        return compress(shard(payloads), self.encoding, level=1)


SETS = [
    Set("JPEG-like, 110 kB", 100, 110_000),
    Set("Fixed 3 kB", 2000, 3000, varies=False),
    Set("200 B", 100_000, 170),
    Set("gzip, 1 kB", 2000, 1000, encoding="gzip"),
    Set("1 kB", 4, 1000),
    Set("Not protobuf, 20 kB", 200, 20_000, is_protobuf=False),
    Set("In step, 1 kB", 2000, 1000, kind="in_step"),
    Set("TFDS, 1 kB", 2000, 1000, kind="tfds"),
    Set("Validation, 1 kB", 2000, 1000, kind="exact"),
]
STOPPED = "stopped on purpose"


def make(kind, folder):
    folder.mkdir(parents=True)
    for number in range(SHARDS):
        (folder / kind.shard(number)).write_bytes(kind.content(number))
        if kind.kind == "in_step":
            write(folder, {f"labels-{number:05}-of-{SHARDS:05}": shard(labels(kind.records))})
    if kind.kind == "tfds":
        write(folder, {"dataset_info.json": tfds_info(train=[kind.records] * SHARDS)})
    return write(folder, {"train": kind.content(0)} if kind.kind == "exact" else {})


def harm(path, fault, rng):
    size = path.stat().st_size
    if fault == "a bit":
        at = rng.randrange(size)
        rot(path, at, flip(path.read_bytes()[at : at + 1], 0, rng.randrange(8)))
    elif fault in HOLES:
        length = min(HOLES[fault], size)
        rot(path, rng.randrange(size - length + 1) // 4096 * 4096, bytes(length))
    elif fault == "zeroed":
        rot(path, 0, bytes(size))
    elif fault == "cut":
        os.truncate(path, rng.randrange(size // 10, size * 9 // 10))
    else:
        path.unlink()


def what_went_wrong(kind, found, error, victim, state):
    """None if the job survived."""
    if error:
        is_told = state.get("exact_failures") == [kind.shard(victim)]
        return STOPPED if is_told and "Input/output error" in error else error
    ids = [number for number, _ in found]
    in_set = range(kind.ids(0).start, kind.ids(SHARDS).start)
    assert all(n in in_set and crc == zlib.crc32(kind.data(n)) for n, crc in found), "wrong record"
    wanted = [n for number in range(victim - 1, victim + 2) for n in kind.ids(number)]
    if dropped := state.get("dropped_records", 0) // (2 if kind.kind == "in_step" else 1):
        is_right = len(ids) == len(wanted) - dropped and is_subsequence(ids, wanted)
        is_right &= not state["substituted_records"]
    else:
        replaced = sum(a != b for a, b in zip(ids, wanted, strict=False))
        is_right = len(ids) == len(wanted) and replaced == state.get("substituted_records", 0)
    return (
        None if is_right else f"{len(ids):,} records of {len(wanted):,}, and none accounts for it"
    )


def trial(kind, data, fault, tf, rng, seconds=None):
    """What went wrong with one job on the raw files, and with one through a mount."""
    victim = rng.randrange(1, SHARDS - 1)
    path, point = data / kind.shard(victim), data.with_name("mnt")
    content = path.read_bytes()

    def job(folder, state):
        files = [folder / kind.shard(number) for number in range(victim - 1, victim + 2)]
        compression = "GZIP" * (kind.encoding == "gzip")
        outcome = tf.ask(
            "train", files=files, compression=compression, is_protobuf=kind.is_protobuf
        )
        return what_went_wrong(kind, *outcome, victim, state())

    with ExitStack() as stack:
        source = data.with_name("faulty") if fault in OUTAGES else data
        if fault in OUTAGES:
            inject = stack.enter_context(faultfs.mounted(data, source))
        index = data.with_name(f"index-of-{source.name}")
        cli("mount", source, point, "--index", index, "--log", f"{point}.log", timeout=900)
        stack.callback(cli, "unmount", point, "--lazy")
        if fault not in OUTAGES:
            harm(path, fault, rng)
            stack.callback(path.write_bytes, content)
            return job(source, dict), job(point, lambda: status(point))
        rule = {
            "name": path.name,
            "at": rng.randrange(len(content)),
            "out": seconds or OUTAGES[fault],
        }
        rule["fault"] = rng.choice(["EIO", "ESTALE", "ETIMEDOUT", "ENOTCONN"])
        inject(rule)
        raw = job(source, dict)
        inject(rule)
        ours, state = job(point, lambda: status(point)), status(point)
        assert not state["substituted_records"] and not state["shards"]["suspect"], state
        return raw, ours or (None if state["outages"] else "it met no outage")


def row_of(kind, folder, args):
    """Returns how the jobs ended for each fault, and how many jobs survived on the raw files."""
    data, rng, cells, raw = make(kind, folder / "data"), random.Random(args.seed), [], 0
    with ExitStack() as stack:
        ways = product((sys.executable, args.tf1), (False, True))
        readers = [stack.enter_context(closing(TensorFlow(*way))) for way in ways]
        for fault in kind.faults:
            outcomes = [trial(kind, data, fault, tf, rng) for tf in readers * args.trials]
            cells.append(ends := Counter(ours for _, ours in outcomes))
            for problem in ends.keys() - {None, STOPPED}:
                print(f"{kind.name}, {fault}, {ends[problem]} times: {problem}", file=sys.stderr)
            raw += sum(not theirs for theirs, _ in outcomes)
    return cells, raw


def main(folder, args):
    os.environ.update(NO_GCE_CHECK="true", CUDA_VISIBLE_DEVICES="-1")
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    with ProcessPoolExecutor(7) as pool:  # most of the time goes to waiting out outages
        folders = [folder / str(number) for number in range(len(SETS))]
        rows = list(pool.map(row_of, SETS, folders, [args] * len(SETS)))
    print(f"| set (records in a shard) | {' | '.join(FAULTS)} |\n{'|---' * (len(FAULTS) + 1)}|")
    for kind, (cells, _) in zip(SETS, rows, strict=True):
        texts = [f"{ends[None]}/{ends.total()}" + "*" * bool(ends[STOPPED]) for ends in cells]
        print(f"| {kind.name} ({kind.records:,}) | {' | '.join(texts)} |")
    ends = sum((each for cells, _ in rows for each in cells), Counter())
    print(f"\nOf {ends.total()} jobs, {ends[None]} survived, and {ends[STOPPED]} {STOPPED} (*).")
    print(f"With no mount, {sum(raw for _, raw in rows)} survived.")
    return ends.keys() <= {None, STOPPED}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1, help="for each reader, route and cell")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tf1", default=os.environ.get("TF1_PYTHON"), help="its Python")
    with tempfile.TemporaryDirectory(prefix="tfrecordfs-survival-") as scratch:
        sys.exit(0 if main(Path(scratch), parser.parse_args()) else 1)
