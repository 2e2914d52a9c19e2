"""How soon a job gets its data from a slow bucket that has never been indexed."""

import os
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rig import COMMAND, Rig, Row, bytes_read, times
from storage import rclone_mount

from tfrecordfs.index.records.framing import frame

_SHARD = b"".join(frame(random.Random(n).randbytes(100_000)) for n in range(100))
# To compare its checksum, rclone would read each local file a second time.
_SLOW = "--bwlimit", "9766K", "--no-checksum"  # 10 MB/s


def _fill(shards: int, folder: Path) -> None:
    (first := folder / "train-00000").write_bytes(_SHARD)
    for number in range(1, shards):
        os.link(first, folder / f"train-{number:05}")


def _until(rig: Rig, bucket: Path, paths: list[Path], size: int, is_ours: bool) -> float:
    """Seconds from the start of the whole command until `cat` has given so many bytes."""
    shutil.rmtree(index := rig.scratch / "index", ignore_errors=True)
    prefix = [
        COMMAND,
        "run",
        "-q",
        "--in-place",
        str(bucket),
        "--index",
        str(index),
        "--",
    ] * is_ours
    started = time.perf_counter()
    with subprocess.Popen([*prefix, "cat", *paths], stdout=subprocess.PIPE) as job:
        assert job.stdout
        found, seconds = job.stdout.read(size), time.perf_counter() - started
        job.stdout.read()
    if found != (_SHARD * len(paths))[:size]:
        raise AssertionError("the job got other bytes")
    return seconds


def first_record(rig: Rig) -> Iterator[Row]:
    """The job starts with the last shard, which no scan has reached."""
    for shards in (40, 400):
        with rclone_mount(rig, partial(_fill, shards), *_SLOW) as (bucket, _):
            wait = partial(_until, rig, bucket, [max(bucket.iterdir())], len(_SHARD) // 100)
            found = rig.medians({is_ours: partial(wait, is_ours) for is_ours in (True, False)})
        what = f"the first record of {shards * 10:,} MB behind 10 MB/s"
        yield Row(what, f"{found[True]:.2f} s", f"raw {found[False]:.3f} s")


def first_epoch(rig: Rig) -> Iterator[Row]:
    def epoch(is_ours: bool) -> dict[Any, float]:
        before, paths = bytes_read(pid), random.Random(0).sample(sorted(bucket.iterdir()), shards)
        seconds = _until(rig, bucket, paths, size, is_ours)
        return {is_ours: seconds, (is_ours, "fetched"): bytes_read(pid) - before}

    shards = 10
    size = shards * len(_SHARD)
    with rclone_mount(rig, partial(_fill, shards), *_SLOW) as (bucket, pid):
        found = rig.medians({is_ours: partial(epoch, is_ours) for is_ours in (True, False)})
    fetched = f"it fetches {times(found[True, 'fetched'] / size)}"
    what = "a shuffled first epoch of 100 MB behind 10 MB/s"
    yield Row(what, f"{times(found[False] / found[True])} raw", f"{found[True]:.1f} s; {fetched}")
