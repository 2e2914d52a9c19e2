"""How fast TensorFlow reads with the preloaded reader, as it does under `run --in-place`."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import corpus
from corpus import Corpus
from reading import slowed
from rig import COMMAND, PRELOAD, Rig, Row, rate, timed, times, touch_memory

_SMALL_READS = """
import os, sys, time
started = time.perf_counter()
for _ in range(50_000):
    fd = os.open(sys.argv[1], os.O_RDONLY)
    for _ in range(int(sys.argv[2])):
        os.read(fd, 4096)
    os.close(fd)
print(time.perf_counter() - started)
"""
_OWN_FILES = """
import json, os, sys, tempfile, time
def large():
    with open("large", "wb", buffering=0) as file:
        for _ in range(64):
            file.write(block)
def again():
    with open("large", "rb", buffering=0) as file:
        while file.read(len(block)):
            pass
def small():
    for number in range(1000):
        with open(f"small{number}", "wb", buffering=0) as file:
            file.write(block[:1000])
        os.unlink(f"small{number}")
def lines():
    with open("log", "ab", buffering=0) as file:
        for _ in range(1000):
            file.write(block[:100])
block, took = os.urandom(4 << 20), []
with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
    os.chdir(folder)
    for work in (large, again, small, lines):
        started = time.perf_counter()
        work()
        took.append(time.perf_counter() - started)
    os.chdir("/")
print(json.dumps(took))
"""


def _processor_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) gives


def _compared(
    rig: Rig, what: str, data: Corpus, source: Path | None = None, **how: Any
) -> Iterator[Row]:
    def through() -> dict[Any, float]:
        with rig.mounted(folder, 0, "--writes", folder):
            before = _processor_seconds(pid := rig.status()["pid"])
            took = rig.epoch(data, rig.point, preloaded=True, **how)
            spent = _processor_seconds(pid) - before
            return {"ours": took, "daemon": spent / rig.status()["bytes_served"] * 1e9}

    folder = source or data.folder
    size = data.size * len(data.files(most=how.get("most"))) / len(data.files())
    found = rig.medians({"ours": through, "raw": partial(rig.epoch, data, folder, **how)})
    speeds = f"{rate(size, found['ours'])} MB/s; raw {rate(size, found['raw'])}"
    detail = f"{speeds}; the daemon takes {found['daemon']:.3f} s a GB"
    yield Row(f"preloaded: {what}", f"{times(found['raw'] / found['ours'])} raw", detail)


def preloaded(rig: Rig) -> Iterator[Row]:
    large, small = rig.corpus("110 kB"), rig.corpus("1 kB")
    yield from _compared(rig, "tf.data, 110 kB", large)
    yield from _compared(rig, "tf.data, 1 kB", small)
    yield from _compared(rig, "TF 1.15's queue reader, 110 kB", large, legacy=True, most=32)
    yield from _compared(rig, "TF 1.15's queue reader, 1 kB", small, legacy=True, most=4)
    yield from _compared(rig, "tf.data on 16 shards at once, 110 kB", large, parallel=16)


def preloaded_sorts(rig: Rig) -> Iterator[Row]:
    yield from _compared(rig, "tf.data, 110 kB in one shard", rig.corpus("one shard"))
    yield from _compared(rig, "tf.data, 5 MB", rig.corpus("5 MB"))
    yield from _compared(rig, "tf.data, gzip", rig.corpus("gzip"), compression="GZIP", most=32)
    with slowed(rig, (data := rig.corpus("110 kB")).folder) as source:
        yield from _compared(rig, "a source with 5 ms added to every read", data, source, most=4)


def _routes(
    rig: Rig, data: Corpus, measure: Callable[[str, Path, bool], dict[Any, float]]
) -> dict[Any, float]:
    def through(name: str) -> dict[Any, float]:
        with rig.mounted(data.folder):
            return measure(name, rig.point, name == "preloaded")

    peers = {name: partial(through, name) for name in ("preloaded", "FUSE")}
    return rig.medians({**peers, "raw": partial(measure, "raw", data.folder, False)})


def _speed(what: str, name: str, size: int, found: dict[Any, float]) -> Row:
    detail = f"{rate(size, found[name])} MB/s; raw {rate(size, found['raw'])}"
    return Row(f"{name}: {what}", f"{times(found['raw'] / found[name])} raw", detail)


def cold(rig: Rig) -> Iterator[Row]:
    def cached() -> int:
        return int(re.findall(r"\nCached: +(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024

    def measure(name: str, root: Path, is_preloaded: bool) -> dict[Any, float]:
        for path in data.files():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        touch_memory(data.size)
        before = cached()
        took = rig.epoch(data, root, preloaded=is_preloaded)
        return {name: took, (name, "cached"): cached() - before}

    data = corpus.make("cold", rig.data)
    found = _routes(rig, data, measure)
    for name in ("preloaded", "FUSE"):
        row = _speed("tf.data, 110 kB, from the disk", name, data.size, found)
        kept = f"{found[name, 'cached'] / data.size:.2f} bytes of page cache for each byte"
        yield row._replace(detail=f"{row.detail}; {kept}")


def images(rig: Rig) -> Iterator[Row]:
    def measure(name: str, root: Path, is_preloaded: bool) -> dict[Any, float]:
        return {name: rig.epoch(data, root, preloaded=is_preloaded, decode=True)}

    found = _routes(rig, data := rig.corpus("JPEG"), measure)
    for name in ("preloaded", "FUSE"):
        yield _speed("tf.data that decodes and resizes JPEGs", name, data.size, found)


def bystanders(rig: Rig) -> Iterator[Row]:
    def run(reads: int, *variables: str) -> float:
        return float(timed("env", *variables, sys.executable, "-c", _SMALL_READS, path, reads)[1])

    path, variable = rig.corpus("1 kB").files()[0], f"LD_PRELOAD={PRELOAD['LD_PRELOAD']}"
    for reads, what in ((1, "open another file, read 4 kB"), (32, "the same with 32 reads")):
        found = rig.medians({"ours": partial(run, reads, variable), "raw": partial(run, reads)})
        each = "{:.2f} and {:.2f} µs".format(*(found[name] * 20 for name in ("ours", "raw")))
        yield Row(f"preloaded: {what}", f"{times(found['raw'] / found['ours'])} raw", each)


def own_files(rig: Rig) -> Iterator[Row]:
    def run(name: str, *prefix: object) -> dict[Any, float]:
        took = json.loads(timed(*prefix, sys.executable, "-c", _OWN_FILES, folder)[1])
        return {(name, what): seconds for what, seconds in zip(works, took, strict=True)}

    works = ("write 256 MiB", "read it", "make and remove 1,000 files", "append 1,000 lines")
    folder = rig.corpus("5 MB").folder
    prefix = COMMAND, "run", "-q", "--in-place", folder, "--"
    found = rig.medians({"ours": partial(run, "ours", *prefix), "raw": partial(run, "raw")})
    for what in works:
        ours, raw = found["ours", what], found["raw", what]
        detail = f"{ours * 1000:.0f} ms; raw {raw * 1000:.1f}"
        yield Row(f"own files: {what}", f"{times(raw / ours)} raw", detail)
