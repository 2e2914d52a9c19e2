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

from tfrecordfs.index.records.framing import frame, header, masked
from tfrecordfs.index.records.loops import crc32c

_COUNTS = (10_000, 100_000)
_IMAGES = 300_000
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
    small, large = _COUNTS
    found = rig.medians({count: partial(_round, rig, count) for count in _COUNTS})
    for name, peer in (("frozen mount", "find"), ("remount", "find"), ("ls -l", "bindfs")):
        what = f"{large:,} shards: time of {name} against {peer}"
        ours, theirs = found[name, large], found[peer, large]
        detail = f"{ours:.2f} and {theirs:.2f} s"
        yield Row(what, times(ours / theirs), detail)
    yield from _long_life(rig, large)
    yield from _other_files(rig)
    measured = ("first index", "frozen mount", "remount", "ls -l", "memory")
    for name in (*measured, "ls -l of the source", "bindfs"):
        before, after = found[name, small], found[name, large]
        what = (
            f"growth from {small:,} to {large:,} shards" if name in measured else "for comparison"
        )
        detail = f"{before:.2f} to {after:.2f} {'MB' if name == 'memory' else 's'}"
        yield Row(f"{what}: {name}", times(after / before), detail)


def _long_life(rig: Rig, count: int) -> Iterator[Row]:
    what = f"{count:,} shards: daemon's peak memory"
    with rig.mounted(rig.data / f"{count}-small-shards"):
        for path in rig.point.iterdir():
            drain(str(path))
        descriptors = os.listdir(f"/proc/{rig.status()['pid']}/fd")
        held = f"{len(descriptors)} descriptors"
        peak = f"{rig.daemon_megabytes():.0f} MB"
        yield Row(f"{what}, after listing and reading them all", peak, held)
        for _ in range(3):
            timed(COMMAND, "reload", rig.point)
        yield Row(f"{what}, after three reloads too", f"{rig.daemon_megabytes():.0f} MB")


def _other_files(rig: Rig) -> Iterator[Row]:
    for place, folders in (("beside the shards", 0), ("in 1,000 subfolders", 1000)):
        source = rig.data / f"images-in-{folders}-folders"
        if not source.exists():
            _make_shards(source, 8)
            for number in range(_IMAGES):
                folder = source / f"n{number % folders:08}" if folders else source
                folder.mkdir(exist_ok=True)
                (folder / f"image_{number:06}.JPEG").write_bytes(b"\xff\xd8\xff\xe0" + bytes(300))
            os.sync()
        what = f"{_IMAGES:,} images {place}"
        yield Row(f"{what}: first index", f"{rig.index(source, 4 * 8):.1f} s")
        with rig.mounted(source, 0, "--index", rig.scratch / "index"):
            peaks = [rig.daemon_megabytes()]
            timed("ls", "-lR", rig.point)
            peaks.append(rig.daemon_megabytes())
            for _ in range(3):
                timed(COMMAND, "reload", rig.point)
            peak = f"{rig.daemon_megabytes():.0f} MB"
        detail = "{:.0f} MB when mounted, and {:.0f} after listing".format(*peaks)
        yield Row(f"{what}: daemon's peak memory after `ls -lR` and three reloads", peak, detail)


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


def _round(rig: Rig, count: int) -> dict[Any, float]:
    folder, published = rig.data / f"{count}-small-shards", rig.scratch / f"published-{count}"
    if not folder.exists():
        _make_shards(folder, count)
    if not published.exists():
        timed(COMMAND, "publish", folder, published)

    def listing(where: Path) -> float:
        seconds, output = timed("ls", "-l", where)
        if output.count(" train-") != count:
            raise AssertionError("the listing is wrong")
        return seconds

    for path in folder.iterdir():  # into the page cache
        path.read_bytes()
    found = {"first index": rig.index(folder, 4 * count)}
    found["ls -l of the source"] = listing(folder)
    found["find"] = timed("find", folder, "-printf", "%s\n")[0]
    with rig.mounted(folder, 0, "--index", published, "--frozen") as found["frozen mount"]:
        if rig.status()["records"] != 4 * count:
            raise AssertionError("the frozen mount has other records")
    with rig.mounted(folder) as found["remount"]:
        found["ls -l"] = listing(rig.point)
        found["memory"] = rig.daemon_megabytes()
    with rig.bindfs(folder):
        found["bindfs"] = listing(rig.point)
    return {(name, count): value for name, value in found.items()}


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
        yield Row(f"peak memory: {name}", result, f"{size:,} bytes compared")


def _one_record(piece: bytes, count: int) -> Iterator[bytes]:
    yield header(count * len(piece))
    crc = 0
    for _ in range(count):
        crc = crc32c(piece, crc)
        yield piece
    yield masked(crc)
