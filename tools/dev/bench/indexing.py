"""How fast the index is built, and how large it is."""

import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import corpus
from rig import Rig, Row, rate, times

from tfrecordfs.index.base.text import count
from tfrecordfs.index.records.framing import HEADER, frame
from tfrecordfs.index.records.patches import MOST_PATCHES
from tfrecordfs.index.records.scanner import Scanner
from tfrecordfs.index.records.segments import Segment
from tfrecordfs.index.sources.file import SourceFile


def index(rig: Rig) -> Iterator[Row]:
    """tf.data reads only 16 of the shards, which shows its speed as well."""
    for name in ("much 110 kB", "much 1 kB", "much 100 B", "gzip", "one shard"):
        data = corpus.make(name, rig.data)
        peers = {
            jobs: partial(rig.index, data.folder, data.records, "--jobs", jobs) for jobs in (1, 2)
        }
        peers[0] = partial(rig.epoch, data, compression="GZIP" * (name == "gzip"), most=16)
        with corpus.warm(data.folder):
            took = rig.medians(peers)
        whole_pass = took[0] * len(data.files()) / len(data.files(most=16))
        detail = f"{rate(data.size, took[1])} and {rate(data.size, whole_pass)} MB/s"
        what = f"`index --jobs 1` against a tf.data pass, {name}"
        yield Row(what, times(whole_pass / took[1]), detail)
        detail = f"{took[2]:.2f} and {took[1]:.2f} s"
        yield Row(f"`--jobs 2` against `--jobs 1`, {name}", times(took[1] / took[2]), detail)
    yield _ceiling(rig)


def _ceiling(rig: Rig) -> Row:
    """What a second core is worth on this machine, with nothing shared and nothing serial."""
    data = rig.corpus("110 kB")

    def side_by_side(scans: int) -> float:
        started = time.perf_counter()
        with ProcessPoolExecutor(scans) as pool:
            list(pool.map(_scan, [data.folder] * scans, [data.records] * scans))
        return time.perf_counter() - started

    took = rig.medians({scans: partial(side_by_side, scans) for scans in (1, 2)})
    return Row("for comparison: two independent scans against one", times(2 * took[1] / took[2]))


def search(rig: Rig) -> Iterator[Row]:
    clean = rig.corpus("1 kB")
    for name in ("random junk", "zeros"):
        folder = rig.data / name.replace(" ", "-")
        if not folder.exists():
            folder.mkdir()
            with open(folder / "shard", "wb") as file:
                file.write(frame(b"first"))
                for number in range(1000):
                    file.write(
                        bytes(10**6) if name == "zeros" else random.Random(number).randbytes(10**6)
                    )
                file.write(frame(b"last"))
            os.sync()
        rig.keep_warm(folder)
        took = rig.medians(
            {
                "junk": partial(_scan, folder, 2),
                "clean": partial(_scan, clean.folder, clean.records),
                "whole": partial(rig.index, folder, 2, "--jobs", 1),
            }
        )
        ratio = 1e9 / took["junk"] / (clean.size / took["clean"])
        detail = f"{rate(1e9, took['junk'])} and {rate(clean.size, took['clean'])} MB/s; "
        detail += f"the whole command, which reads it again from disk, {rate(1e9, took['whole'])}"
        yield Row(f"searching {name} against scanning 1 kB records", times(ratio), detail)
    yield from _dense(rig)


def _dense(rig: Rig) -> Iterator[Row]:
    """400,000 records, of which every second has one bit flipped."""
    cases = {
        "payloads, records of 100 B": (20, 0),
        "payloads, records of 80 to 120 B": (20, 20),
        "headers, records of 80 to 120 B": (0, 20),
    }
    for number, (name, (at, spread)) in enumerate(cases.items()):
        (folder := rig.scratch / f"dense-{number}").mkdir()
        rng, content = random.Random(number), bytearray()
        for record in range(400_000):
            start = len(content)
            content += frame(rng.randbytes(100 + rng.randint(-spread, spread)))
            content[start + at] ^= record % 2
        (folder / "shard").write_bytes(content)
        os.sync()
        kept = 200_000 + MOST_PATCHES * (at < HEADER)
        took = rig.medians({name: partial(rig.index, folder, kept)})[name]
        yield Row(
            f"indexing 200,000 bad {name}", f"{rate(len(content), took)} MB/s", f"{took:.2f} s"
        )


def _scan(folder: Path, expected: int) -> float:
    started, records = time.perf_counter(), 0
    for path in folder.iterdir():
        with SourceFile(str(path)) as file:
            records += sum(
                each.record_count for each in Scanner(file).scan() if isinstance(each, Segment)
            )
    if records != expected:
        raise AssertionError(f"{folder} gave {records} records")
    return time.perf_counter() - started


def size(rig: Rig) -> Iterator[Row]:
    for name in ("110 kB", "1 kB", "100 B", "one shard"):
        data = rig.corpus(name)
        rig.index(data.folder, data.records)
        used = (rig.scratch / "index" / "data.mdb").stat().st_size
        allowed = 7 * data.records + 1000 * corpus.RECIPES[name].shards + data.size // 5000
        shards = count(corpus.RECIPES[name].shards, "shard")
        detail = f"{used / 1000:,.0f} kB for {data.records:,} records in {shards}"
        what = f"index size against 7 B a record, 1 kB a shard and 0.02%, {name}"
        yield Row(what, times(used / allowed), detail)
