"""Very many shards, and very large shards and records."""

import gzip
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from reading import drain
from rig import COMMAND, Rig, Row, check_count, timed, times

from tfrecordfs.index.framing import frame, header, masked
from tfrecordfs.index.kernel import crc32c

_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _index_megabytes(folder: Path, records: int) -> float:
    """The peak of the whole command with one worker. A small parent keeps its own memory out."""
    output = timed(sys.executable, "-c", _PEAK, COMMAND, "index", folder, "--rescan", "--jobs", 1)[
        1
    ]
    check_count(output, records)
    return int(output.split()[-1]) * 1024 / 1e6


def many(rig: Rig) -> Iterator[Row]:
    small, large = (_measure(rig, count) for count in (10_000, 100_000))
    for name, peer, must in (
        ("frozen mount", "find", "2x"),
        ("remount", "find", "5x"),
        ("ls -l", "bindfs", "2x"),
    ):
        what = f"100,000 shards: time of {name} against {peer}"
        detail = f"{large[name]:.2f} and {large[peer]:.2f} s"
        yield Row(what, times(large[name] / large[peer]), "", f"at most {must}", "", detail)
    detail = f"{large['descriptors']:.0f} descriptors after listing and reading"
    yield Row(
        "100,000 shards: daemon's peak memory",
        f"{large['memory']:.0f} MB",
        "",
        "256 MB",
        "",
        detail,
    )
    for name in ("first index", "frozen mount", "remount", "ls -l", "memory"):
        unit = "MB" if name == "memory" else "s"
        detail = f"{small[name]:.2f} to {large[name]:.2f} {unit}"
        what = f"growth from 10,000 to 100,000 shards: {name}"
        yield Row(what, times(large[name] / small[name]), "", "at most 10x", "", detail)


def _make_shards(folder: Path, count: int) -> None:
    """Four records each, of varied sizes. One in a thousand is damaged, and there is a stray."""
    folder.mkdir(parents=True)
    rng = random.Random(count)
    for number in range(count):
        records = b"".join(frame(rng.randbytes(rng.randint(80, 120))) for _ in range(4))
        junk = b"" if number % 1000 else b"junk" * 10
        (folder / f"train-{number:06}-of-{count:06}").write_bytes(records + junk)
    (folder / "README").write_text("Not a shard.")
    os.sync()


def _measure(rig: Rig, count: int) -> dict[Any, float]:
    folder = rig.data / f"{count}-small-shards"
    if not folder.exists():
        _make_shards(folder, count)
    published = rig.scratch / f"published-{count}"
    timed(COMMAND, "publish", folder, published)

    def listing() -> float:
        seconds, output = timed("ls", "-l", rig.point)
        if output.count(" train-") != count:
            raise AssertionError("the listing is wrong")
        return seconds

    def mount(name: str, *options: object) -> dict[Any, float]:
        with rig.mounted(folder, 0, *options) as seconds:
            if name == "frozen mount":
                return {name: seconds}
            listed = listing()
            for path in sorted(rig.point.iterdir())[:2000]:
                drain(str(path))
            held = len(os.listdir(f"/proc/{rig.status()['pid']}/fd"))
            return {
                name: seconds,
                "ls -l": listed,
                "memory": rig.daemon_megabytes(),
                "descriptors": held,
            }

    def bindfs() -> float:
        with rig.bindfs(folder):
            return listing()

    return rig.medians(
        {
            "first index": partial(rig.index, folder, 4 * count),
            "find": lambda: timed("find", folder, "-printf", "%s\n")[0],
            "frozen mount": partial(mount, "frozen mount", "--index", published, "--frozen"),
            "remount": partial(mount, "remount"),
            "bindfs": bindfs,
        }
    )


def large(rig: Rig) -> Iterator[Row]:
    piece = os.urandom(1 << 20)
    cases = {
        "a shard of 4.5 GB": (iter([frame(piece[:100_000]) * 10] * 4500), 45_000, False),
        "a record of 1 GiB": (_one_record(piece, 1024), 1, False),
        "gzip that inflates 1,000-fold, to 1 GiB": (_one_record(bytes(1 << 20), 1024), 1, True),
        "16 million empty records": (iter([frame(b"") * 65536] * 256), 1 << 24, False),
    }
    for number, (name, (chunks, records, compress)) in enumerate(cases.items()):
        (folder := rig.scratch / f"large-{number}").mkdir()
        path = folder / "shard"
        with gzip.open(path, "wb") if compress else open(path, "wb") as file:
            size = sum(map(file.write, chunks))
        indexer = _index_megabytes(folder, records)
        with rig.mounted(folder, 0, "--encoding", "none"):
            script = 'gzip -dcf "$1" | cmp - "$2"' if compress else 'cmp "$1" "$2"'
            subprocess.run(["sh", "-c", script, "sh", path, rig.point / "shard"], check=True)
            daemon = rig.daemon_megabytes()
        path.unlink()
        result = f"index {indexer:.0f} MB, daemon {daemon:.0f} MB"
        yield Row(
            f"peak memory: {name}", result, "", "150 and 256 MB", "", f"{size:,} bytes compared"
        )


def _one_record(piece: bytes, count: int) -> Iterator[bytes]:
    yield header(count * len(piece))
    crc = 0
    for _ in range(count):
        crc = crc32c(piece, crc)
        yield piece
    yield masked(crc)
