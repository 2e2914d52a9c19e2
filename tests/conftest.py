import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import faultfs
import pytest
from driver import TensorFlow, cli, read_preloaded
from hypothesis import settings
from kit import SUPPORT, is_mounted, shard, wait_for, write

from tfrecordfs.index.records import parity

os.environ.update(NO_GCE_CHECK="true", CUDA_VISIBLE_DEVICES="-1", TF_CPP_MIN_LOG_LEVEL="3")
# A shell starts a background job with SIGINT ignored, and the commands under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and `nohup` does the same with this one
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a test that needs something missing fails. Only the sample files are optional."""
    result = yield
    if result.skipped and os.environ.get("CI") and "optional:" not in str(result.longrepr):
        result.outcome, result.longrepr = "failed", f"skipped in CI: {result.longrepr}"
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("unit", "view") and not item.get_closest_marker("slow"):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in [*os.environ]:
        if name.startswith("TFRECORDFS_") or name == "NO_COLOR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "cache" / "tfrecordfs"


@pytest.fixture
def no_parity(monkeypatch):
    """Indexes get none, as in earlier formats. So one bad bit is enough to lose a record."""
    monkeypatch.setattr(parity, "_NARROWEST", parity.GROUP)
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT / "no_parity"))


@pytest.fixture
def impatient(monkeypatch):
    """`run` takes any scan to be too slow to wait for."""
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT / "impatient"))


@pytest.fixture
def open_folder():
    """For `tmp_path` in tests with other users, because only root may enter pytest's own."""
    folder = Path(tempfile.mkdtemp(prefix="tfrecordfs-test-"))
    folder.chmod(0o1777)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


class Mounter:
    """Mounts with the installed command. `result` is that of the last call."""

    def __init__(self, folder):
        self._folder = folder
        self.points = []  # to unmount afterwards; a test adds those that it mounts by other means
        self.result = None

    def __call__(self, source, *args, at=None, **options):
        self.points.append(at or self._folder / f"mnt{len(self.points)}")
        self.result = cli("mount", source, self.points[-1], *args, **options)
        return self.points[-1]


@pytest.fixture
def mount(tmp_path):
    mounter = Mounter(tmp_path)
    yield mounter
    for point in reversed(mounter.points):
        if is_mounted(point):
            subprocess.run(["fusermount3", "-uz", point], timeout=30, check=True)


@pytest.fixture(params=["mfusepy", "fusepy"])
def binding(request, cache, monkeypatch):
    monkeypatch.setenv("TFRECORDFS_BINDING", request.param)
    return request.param


@pytest.fixture
def faulty(data, tmp_path):
    """The data folder, seen through a filesystem that injects faults, and the way to set them."""
    with faultfs.mounted(data, tmp_path / "faulty") as inject:
        yield tmp_path / "faulty", inject


@pytest.fixture
def cluster(tmp_path):
    """The address of a Dask scheduler, and the processes of its two workers."""
    dask = [Path(sys.executable).with_name("dask")]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    local += ["--scheduler-file", file := tmp_path / "scheduler.json"]
    with contextlib.ExitStack() as stack:

        def start(*args):
            process = subprocess.Popen(
                [*dask, *args, *local], stderr=subprocess.DEVNULL, cwd=tmp_path
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        wait_for(lambda: file.exists() and file.read_text().endswith("}"), 60)
        workers = [
            start("worker", "--no-nanny", "--nthreads", "1", "--local-directory", tmp_path)
            for _ in "12"
        ]
        yield json.loads(file.read_text())["address"], workers


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "none", disk], check=True)
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


@pytest.fixture(scope="session")
def tf1():
    python = os.environ.get("TF1_PYTHON")
    if not python:
        pytest.skip("set TF1_PYTHON to a Python with TensorFlow 1.15, as tools/dev/test.sh does")
    with contextlib.closing(TensorFlow(python)) as tensorflow:
        yield tensorflow


@pytest.fixture(scope="session")
def tf2():
    with contextlib.closing(TensorFlow(sys.executable)) as tensorflow:
        yield tensorflow


@pytest.fixture(params=["tf1", "tf2"])
def tf(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def preloaded_pair(tf1, tf2):
    """Both TensorFlows again, with the preloaded reader. Each starts when it is first asked."""
    with contextlib.ExitStack() as stack:
        both = (TensorFlow(each.python, is_preloaded=True) for each in (tf1, tf2))
        yield [stack.enter_context(contextlib.closing(each)) for each in both]


@pytest.fixture(params=[0, 1], ids=["tf1", "tf2"])
def preloaded_tf(request, preloaded_pair):
    return preloaded_pair[request.param]


@pytest.fixture(params=[Path.read_bytes, read_preloaded], ids=["FUSE", "preloaded"])
def read(request):
    """Reads a whole file, by each route."""
    return request.param


@pytest.fixture
def crowd(data):
    """Enough files for several threads, with every sort that the fast path leaves among them."""
    write(data, {f"{n:04}": shard([b"x" * (n % 7)]) for n in range(2500)})
    write(data, {"0500.d/inner": shard([b"x"]), "1000\udcff\n": shard([b"y"])})
    (data / "1500.link").symlink_to("0001")
    (data / "1500.nowhere").symlink_to("absent")
    os.mkfifo(data / "2000.fifo")
    for name, seconds in (("0007", -86400), ("0008", 13_000_000_000)):  # in 1969 and in 2381
        os.utime(data / name, (seconds, seconds))
    return data


@pytest.fixture
def pauses(monkeypatch):
    """Retries here do not wait. Each pause takes a function off the list and calls it."""
    actions = []
    clock = SimpleNamespace(sleep=lambda _: actions and actions.pop(0)(), monotonic=time.monotonic)
    monkeypatch.setattr("tfrecordfs.index.sources.file.time", clock)
    return actions
