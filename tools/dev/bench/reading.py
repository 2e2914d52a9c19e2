"""How fast TensorFlow reads through the mount. Every first pass gets a new mount."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from corpus import Corpus
from rig import TUNINGS, Rig, Row, bytes_read, rate, timed, times

Epoch = Callable[[Path], float]
_BINDFS_MODES = ((), ("--multithreaded",))


def _through(rig: Rig, source: Path, tuning: int, epoch: Epoch, *options: str) -> float:
    with rig.mounted(source, tuning, *options):
        return epoch(rig.point)


def _through_bindfs(rig: Rig, source: Path, tuning: int, epoch: Epoch, *options: str) -> float:
    with rig.bindfs(source, tuning, *options):
        return epoch(rig.point)


def _peers(rig: Rig, source: Path, epoch: Epoch, bindfs: bool) -> dict[Any, Any]:
    peers: dict[Any, Any] = {"raw": partial(epoch, source)}
    for tuning in TUNINGS:
        peers["ours", tuning] = partial(_through, rig, source, tuning, epoch)
        for mode in _BINDFS_MODES if bindfs else ():
            peers[mode, tuning] = partial(_through_bindfs, rig, source, tuning, epoch, *mode)
    return peers


def _row(what: str, size: float, took: dict[Any, float], ours: str = "ours") -> Row:
    """Against raw, and against bindfs where that was run, in its faster mode and tuned alike."""
    cells = []
    for tuning in TUNINGS:
        cell = f"{times(took['raw'] / took[ours, tuning])} raw"
        if ours == "ours" and (_BINDFS_MODES[0], tuning) in took:
            peer = min(took[mode, tuning] for mode in _BINDFS_MODES)
            cell = f"{times(peer / took[ours, tuning])} bindfs, {cell}"
        cells.append(cell)
    detail = f"{rate(size, took[ours, 0])} MB/s; raw {rate(size, took['raw'])}"
    return Row(what, cells[0], detail, "".join(cells[1:]))


def passes(rig: Rig) -> Iterator[Row]:
    def twice(data: Corpus, tuning: int) -> dict[Any, float]:
        with rig.mounted(data.folder, tuning):
            return {(name, tuning): epoch(rig.point) for name in ("ours", "second")}

    for name, most in (("110 kB", 32), ("1 kB", 8)):  # half of the shards
        data = rig.corpus(name)
        epoch = partial(rig.epoch, data, most=most)
        peers = _peers(rig, data.folder, epoch, bindfs=True)
        took = rig.medians(
            peers | {("ours", tuning): partial(twice, data, tuning) for tuning in TUNINGS}
        )
        yield _row(f"tf.data, first pass, {name}", data.size / 2, took)
        yield _row(f"tf.data, second pass, {name}", data.size / 2, took, "second")


def queue(rig: Rig) -> Iterator[Row]:
    for name, most in (("110 kB", 32), ("1 kB", 4)):
        data = rig.corpus(name)
        epoch = partial(rig.epoch, data, legacy=True, most=most)
        took = rig.medians(_peers(rig, data.folder, epoch, bindfs=False))
        size = data.size * most / len(data.files())
        yield _row(f"TF 1.15's queue reader, first pass, {name}", size, took)


def parallel(rig: Rig) -> Iterator[Row]:
    data = rig.corpus("110 kB")
    took = rig.medians(
        _peers(rig, data.folder, partial(rig.epoch, data, parallel=16, most=32), bindfs=True)
    )
    yield _row("tf.data on 16 shards at once, 110 kB", data.size / 2, took)


@contextmanager
def slowed(rig: Rig, source: Path) -> Iterator[Path]:
    """The source behind the tests' faulty filesystem, which stalls every read."""
    faultfs = Path(__file__).parents[3] / "tests" / "support" / "faultfs.py"
    (rules := rig.scratch / "rules").write_text(json.dumps([{"fault": "stall", "seconds": 0.005}]))
    (point := rig.scratch / "slow").mkdir(exist_ok=True)
    with subprocess.Popen(
        [sys.executable, faultfs, source, point, rules], stderr=subprocess.DEVNULL
    ):
        try:
            while not point.is_mount():
                time.sleep(0.01)
            yield point
        finally:
            timed("fusermount3", "-uz", point)


def slow(rig: Rig) -> Iterator[Row]:
    data = rig.corpus("110 kB")
    with slowed(rig, data.folder) as source:
        took = rig.medians(_peers(rig, source, partial(rig.epoch, data, most=4), bindfs=False))
    yield _row("tf.data, a source with 5 ms added to every read", data.size / 16, took)


def inflating(rig: Rig) -> Iterator[Row]:
    data = rig.corpus("gzip")
    peers: dict[Any, Any] = {"raw": partial(rig.epoch, data, compression="GZIP")}
    for tuning in TUNINGS:
        epoch = partial(rig.epoch, data)
        peers["ours", tuning] = partial(
            _through, rig, data.folder, tuning, epoch, "--encoding", "none"
        )
    what = "`--encoding none` against tf.data inflating gzip itself"
    yield _row(what, data.size, rig.medians(peers))


def drain(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        return sum(map(len, iter(partial(file.read, 1 << 18), b"")))


def memory(rig: Rig) -> Iterator[Row]:
    def peak(data: Corpus, tuning: int) -> float:
        with rig.mounted(data.folder, tuning, "--encoding", "none"), ThreadPoolExecutor(64) as pool:
            if sum(pool.map(drain, data.files(rig.point))) != data.size:
                raise AssertionError("the readers did not get every byte")
            return rig.daemon_megabytes()

    for name in ("110 kB", "gzip"):
        data = rig.corpus(name)
        peaks = rig.medians({tuning: partial(peak, data, tuning) for tuning in TUNINGS})
        first, *tuned = (f"{peaks[tuning]:.0f} MB" for tuning in TUNINGS)
        yield Row(f"daemon's peak memory, 64 readers, {name}", first, tuned="".join(tuned))


def crowd(rig: Rig) -> Iterator[Row]:
    """500 gzip shards are open at once, and are read in turns, or else by a thread each."""

    def in_turns(paths: list[Path]) -> int:
        with ExitStack() as opened:
            files = [opened.enter_context(open(path, "rb", buffering=0)) for path in paths]
            return sum(iter(lambda: sum(len(file.read(1 << 18)) for file in files), 0))

    def at_once(paths: list[Path]) -> int:
        with ThreadPoolExecutor(len(paths)) as pool:
            return sum(pool.map(drain, map(str, paths)))

    def peak(read: Callable[[list[Path]], int], tuning: int) -> dict[Any, float]:
        with rig.mounted(folder, tuning, "--encoding", "none"):
            if read(sorted(rig.point.iterdir())) != 500 * (data.size // len(data.files())):
                raise AssertionError("the readers did not get every byte")
            fetched = bytes_read(rig.status()["pid"])
            return {tuning: rig.daemon_megabytes(), ("read", tuning): fetched}

    data = rig.corpus("gzip")
    (folder := rig.scratch / "crowd").mkdir()
    for number, path in zip(range(500), cycle(data.files())):
        (folder / f"part-{number}").symlink_to(path)
    size = sum(path.stat().st_size for path in folder.iterdir())
    for how, read in (("in turns", in_turns), ("by 500 threads", at_once)):
        found = {name: value for each in TUNINGS for name, value in peak(read, each).items()}
        first, *tuned = (f"{found[tuning]:.0f} MB" for tuning in TUNINGS)
        detail = f"it reads {times(found['read', 0] / size)} their size, its disk cache included"
        yield Row(
            f"daemon's peak memory, 500 gzip shards read {how}", first, detail, "".join(tuned)
        )
