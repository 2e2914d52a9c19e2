"""Prints the tables of docs/performance.md. Run it through tools/dev/bench.sh."""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import indexing
import preloaded
import reading
import restoring
import scale
import shuffling
import starting
import storage
from rig import Rig

PARTS = {
    part.__name__: part
    for part in (
        indexing.index,
        indexing.search,
        indexing.size,
        restoring.parity_cost,
        restoring.flips,
        restoring.rot,
        preloaded.preloaded,
        preloaded.preloaded_sorts,
        preloaded.cold,
        preloaded.images,
        preloaded.bystanders,
        preloaded.own_files,
        reading.passes,
        reading.queue,
        reading.parallel,
        reading.slow,
        reading.inflating,
        reading.memory,
        reading.crowd,
        starting.first_record,
        starting.first_epoch,
        storage.rclone,
        storage.checking,
        shuffling.opens,
        shuffling.shuffled,
        shuffling.pytorch,
        scale.many,
        scale.large,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--data", type=Path, help="make the data here, and keep it (about 35 GB)")
args = parser.parse_args()
if unknown := set(args.parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")

with tempfile.TemporaryDirectory(prefix="tfrecordfs-bench-") as scratch:
    folder = (args.data or Path(scratch) / "data").resolve()
    with closing(Rig(folder, Path(scratch), args.rounds)) as rig:
        print("| what | result | behind the result | as root, tuned |")
        print("|---|---|---|---|", flush=True)
        for name in args.parts or PARTS:
            for row in PARTS[name](rig):
                print(f"| {' | '.join(row)} |", flush=True)
