"""What the benchmarks share: the command, the readers, the mounts and interleaved rounds."""

import json
import mmap
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import corpus
from corpus import Corpus

from tfrecordfs.index.base.mounts import holding
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.vfs.preload import library

COMMAND = str(Path(sys.executable).with_name("tfrecordfs"))
PRELOAD = {"LD_PRELOAD": library.locate()}
TUNINGS = (0, Settings().read_ahead) if os.geteuid() == 0 else (0,)


class Row(NamedTuple):
    what: str
    result: str
    detail: str = ""
    tuned: str = ""


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def rate(size: float, seconds: float) -> str:
    return f"{size / seconds / 1e6:,.0f}"


def timed(*command: object) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return time.perf_counter() - started, output.decode()


def touch_memory(size: int) -> None:
    """Before a pass that fills the page cache.

    A virtual machine may give its free pages back to the host within seconds. Getting them again
    is slower than any filesystem, and would cost whichever peer happens to follow a pause.
    """
    mmap.mmap(-1, size * 5 // 4, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE).close()


def check_count(summary: str, records: int) -> None:
    if f": {records:,} record" not in summary:
        raise AssertionError(f"expected {records} records: {summary}")


def megabytes(pid: int, measure: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{measure}:\s+(\d+)", status)[0]) * 1024 / 1e6


def bytes_read(pid: int) -> int:
    return int(re.findall(r"rchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[0])


class Rig:
    def __init__(self, data: Path, scratch: Path, rounds: int) -> None:
        os.environ.update(NO_GCE_CHECK="true", CUDA_VISIBLE_DEVICES="-1")
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        os.environ["XDG_STATE_HOME"] = str(scratch / "state")
        self.data = data
        self.scratch = scratch
        self.point = scratch / "mnt"
        self.point.mkdir()
        self._rounds = rounds
        self._readers: dict[tuple[str, bool], subprocess.Popen[str]] = {}
        self._resources = ExitStack()
        self._warm: set[Path] = set()

    def close(self) -> None:
        self._resources.close()

    def corpus(self, name: str) -> Corpus:
        made = corpus.make(name, self.data)
        self.keep_warm(made.folder)
        return made

    def keep_warm(self, folder: Path) -> None:
        if folder not in self._warm:
            self._warm.add(folder)
            self._resources.enter_context(corpus.warm(folder))

    def medians(
        self, peers: Mapping[Any, Callable[[], float | dict[Any, float]]]
    ) -> dict[Any, float]:
        """Each round runs every peer once. A peer may return several named measurements."""
        samples: dict[Any, list[float]] = defaultdict(list)
        for _ in range(self._rounds):
            for name, measure in peers.items():
                found = measure()
                for key, value in (found if isinstance(found, dict) else {name: found}).items():
                    samples[key].append(value)
        return {name: statistics.median(values) for name, values in samples.items()}

    def index(self, folder: Path, records: int, *options: object) -> float:
        """Seconds for the whole process, from an empty index."""
        shutil.rmtree(self.scratch / "index", ignore_errors=True)
        seconds, summary = timed(
            COMMAND, "index", folder, "--index", self.scratch / "index", *options
        )
        check_count(summary, records)
        return seconds

    def epoch(
        self,
        data: Corpus,
        root: Path | None = None,
        compression: str = "",
        parallel: int | None = None,
        legacy: bool = False,
        most: int | None = None,
        preloaded: bool = False,
        decode: bool = False,
    ) -> float:
        """Seconds for one pass, by a TensorFlow that is already running."""
        reader = self._reader(os.environ["TF1_PYTHON"] if legacy else sys.executable, preloaded)
        assert reader.stdin and reader.stdout
        files = data.files(root, most)
        batch = 16 if data.size > 10_000 * data.records else 1024
        if root == self.point and not preloaded:
            touch_memory(data.size * len(files) // len(data.files()))
        request = json.dumps([files, compression, batch, parallel, decode])
        print(request, file=reader.stdin, flush=True)
        records, seconds = json.loads(reader.stdout.readline())
        if records != data.records * len(files) // len(data.files()):
            raise AssertionError(f"a pass over {root or data.folder} gave {records} records")
        return float(seconds)

    @contextmanager
    def mounted(self, source: Path, read_ahead: int = 0, *options: object) -> Iterator[float]:
        """Yields the seconds that the command took."""
        seconds, _ = timed(
            COMMAND, "mount", source, self.point, "--read-ahead", read_ahead, *options
        )
        try:
            yield seconds
        finally:
            timed(COMMAND, "unmount", self.point)

    @contextmanager
    def bindfs(self, source: Path, read_ahead: int = 0, *options: str) -> Iterator[None]:
        timed("bindfs", "-r", "--no-allow-other", *options, source, self.point)
        try:
            os.stat(self.point)
            if read_ahead and (mount := holding(str(self.point))):
                Path(f"/sys/class/bdi/{mount.device}/read_ahead_kb").write_text(str(read_ahead))
            yield
        finally:
            timed("fusermount3", "-u", self.point)

    def status(self) -> Any:
        return json.loads(timed(COMMAND, "status", self.point, "--json")[1])

    def daemon_megabytes(self) -> float:
        """The daemon's peak resident memory, plus its index helper's less the mapped index."""
        state = self.status()
        total = megabytes(state["pid"], "VmHWM")
        for maps in Path("/proc").glob("[0-9]*/maps"):
            with suppress(OSError):
                if f"{state['index']}/data.mdb" in maps.read_text():
                    total += megabytes(int(maps.parent.name), "RssAnon")
        return total

    def _reader(self, python: str, preloaded: bool) -> "subprocess.Popen[str]":
        if (python, preloaded) not in self._readers:
            command = [python, str(Path(__file__).with_name("reader.py"))]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            env = {**os.environ, **(PRELOAD if preloaded else {})}
            process = subprocess.Popen(
                command, stderr=subprocess.DEVNULL, text=True, env=env, **pipes
            )
            self._readers[python, preloaded] = self._resources.enter_context(process)
        return self._readers[python, preloaded]
