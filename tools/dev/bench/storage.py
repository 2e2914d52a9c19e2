"""What reading costs the source: an object-store mount, and the check at open."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rig import COMMAND, Rig, Row, bytes_read, rate, timed, times

_SHARDS = 16  # of the 64


@contextmanager
def rclone_mount(
    rig: Rig, fill: Callable[[Path], object], *flags: str
) -> Iterator[tuple[Path, int]]:
    """What `fill` puts in a folder, behind `rclone mount`. Yields its path and its process id."""
    store, point = rig.scratch / "store", rig.scratch / "bucket"
    for folder in (store, point):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    fill(store)
    command = ["rclone", "mount", "-q", "--config", "", *flags, str(store), str(point)]
    with subprocess.Popen(command) as rclone:
        try:
            while not point.is_mount() and rclone.poll() is None:
                time.sleep(0.01)
            yield point, rclone.pid
        finally:
            timed("fusermount3", "-uz", point)


def _copy(files: list[str], folder: Path) -> None:
    for name in files:
        shutil.copy(name, folder)


def _silently(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def rclone(rig: Rig) -> Iterator[Row]:
    def counted(name: str, work: Callable[[], float]) -> dict[Any, float]:
        before = bytes_read(pid)
        return {name: work(), (name, "fetched"): bytes_read(pid) - before}

    def through(epoch: Callable[[Path], float]) -> float:
        with rig.mounted(bucket):
            return epoch(rig.point)

    def copy(*command: object) -> float:
        shutil.rmtree(out, ignore_errors=True)
        return _silently(*command, bucket, out) + _silently("sync", "-f", out)

    out = rig.scratch / "out"
    for name, compression in (("110 kB", ""), ("gzip", "GZIP")):
        data = rig.corpus(name)
        size = sum(map(os.path.getsize, data.files(most=_SHARDS)))
        with rclone_mount(rig, partial(_copy, data.files(most=_SHARDS))) as (bucket, pid):
            timed(COMMAND, "index", bucket)
            epoch = partial(rig.epoch, data, compression=compression, most=_SHARDS)
            files = data.files(bucket, _SHARDS)
            pairs = {f"tf.data, {name}": (partial(through, epoch), partial(epoch, bucket))}
            if not compression:
                pairs["`export --copy` against `cp`"] = (
                    partial(copy, COMMAND, "export", "-q", "--copy"),
                    partial(copy, "cp", "-r"),
                )
                pairs["`cat` against the system's"] = (
                    partial(_silently, COMMAND, "cat", *files),
                    partial(_silently, "cat", *files),
                )
            for what, (ours, direct) in pairs.items():
                found = rig.medians({"ours": partial(counted, "ours", ours), "direct": direct})
                fetched = times(found["ours", "fetched"] / size)
                speeds = f"{rate(size, found['ours'])} and {rate(size, found['direct'])} MB/s"
                result = f"{times(found['direct'] / found['ours'])} direct"
                yield Row(f"through rclone: {what}", result, f"{speeds}; it fetches {fetched}")


def checking(rig: Rig) -> Iterator[Row]:
    def twice(compression: str, *options: str) -> dict[Any, float]:
        with rig.mounted(data.folder, 0, *options):
            return {(options, n): rig.epoch(data, rig.point, compression, most=32) for n in (1, 2)}

    unchecked = ("--on-damage", "fail")
    for name, compression in (("gzip", "GZIP"), ("not protobuf", "")):
        data = rig.corpus(name)
        took = rig.medians({each: partial(twice, compression, *each) for each in ((), unchecked)})
        for number, which in ((1, "first"), (2, "second")):
            ours, peer = took[(), number], took[unchecked, number]
            what = f"the check at open against none: tf.data, {which} pass, {name}"
            yield Row(what, times(peer / ours), f"{ours:.2f} and {peer:.2f} s")
