"""What a record costs when it is read at random, and what an open costs."""

import json
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from corpus import Corpus
from rig import PRELOAD, Rig, Row, bytes_read, timed, times

_READER = Path(__file__).with_name("shuffled_reader.py")
_VARIABLE = f"LD_PRELOAD={PRELOAD['LD_PRELOAD']}"


def _offsets(rig: Rig, data: Corpus) -> Path:
    """A folder with an offset index for each shard, as `tfrecord2idx` writes them."""
    (folder := rig.scratch / f"offsets-{data.folder.name}").mkdir(exist_ok=True)
    for path in map(Path, data.files()):
        with open(path, "rb") as shard, open(folder / path.name, "w") as index:
            while header := shard.read(12):
                size = int.from_bytes(header[:8], "little") + 16
                print(shard.seek(size - 12, os.SEEK_CUR) - size, size, file=index)
    return folder


def _through(rig: Rig, data: Corpus, route: str, python: str, *words: object) -> dict[Any, float]:
    """The seconds, processor seconds and bytes read that the reader and the daemon have taken."""

    def run(root: Path, *variables: str) -> list[float]:
        found: list[float] = json.loads(timed("env", *variables, python, _READER, root, *words)[1])
        return found

    def spent(pid: int) -> list[float]:
        return [0, time.clock_gettime(~pid << 3 | 2), bytes_read(pid)]

    if route in ("raw", "open_shard"):
        found = run(data.folder)
    else:
        as_under_run = ["--writes", data.folder] * (route == "preloaded")
        with rig.mounted(data.folder, 0, *as_under_run):
            before = spent(pid := rig.status()["pid"])
            found = run(rig.point, *[_VARIABLE] * bool(as_under_run))
            if route == "FUSE":  # the reader's own bytes came from the daemon, not the source
                found[-1] = 0
            found = [a + b - c for a, b, c in zip(found, spent(pid), before, strict=True)]
    return {(route, what): e for what, e in zip(("time", "cpu", "bytes"), found, strict=True)}


def shuffled(rig: Rig) -> Iterator[Row]:
    for name, count in (("3 kB", 50_000), ("110 kB", 2000)):
        offsets = _offsets(rig, data := rig.corpus(name))
        ways = dict.fromkeys(("raw", "preloaded", "FUSE"), "pread") | {"open_shard": "api"}
        timed(sys.executable, "-m", "tfrecordfs", "index", data.folder)
        run = partial(_through, rig, data)
        found = rig.medians(
            {e: partial(run, e, sys.executable, way, offsets, count) for e, way in ways.items()}
        )
        for route in [*ways][1:]:
            size, cpu = (found[route, e] / found["raw", e] for e in ("bytes", "cpu"))
            each = "{:.1f} µs; raw {:.1f}".format(
                *(found[e, "cpu"] / count * 1e6 for e in (route, "raw"))
            )
            result = f"{times(size)} the bytes, {times(cpu)} the CPU"
            yield Row(f"{route}: a shuffled record of {name}", result, each)


def pytorch(rig: Rig) -> Iterator[Row]:
    offsets, count = _offsets(rig, data := rig.corpus("3 kB")), 100_000
    routes, python = ("raw", "preloaded", "FUSE"), os.environ["TORCH_PYTHON"]
    run = partial(_through, rig, data)
    found = rig.medians({e: partial(run, e, python, "loader", offsets, count) for e in routes})
    for route in routes[1:]:
        ours, raw = found[route, "time"], found["raw", "time"]
        detail = f"{count / ours:,.0f} records a second; raw {count / raw:,.0f}"
        yield Row(f"{route}: a shuffling PyTorch loader, 3 kB", f"{times(raw / ours)} raw", detail)


def opens(rig: Rig) -> Iterator[Row]:
    data, routes = rig.corpus("110 kB"), ("raw", "preloaded")
    run = partial(_through, rig, data)
    found = rig.medians({e: partial(run, e, sys.executable, "opens") for e in routes})
    raw, ours = (found[each, "time"] / len(data.files()) * 1000 for each in routes)
    what = "preloaded: a shard's first open, with a read of 256 KiB and the close"
    yield Row(what, f"{ours - raw:.2f} ms beyond raw", f"{ours:.2f} ms; raw {raw:.2f}")
