import contextlib
import itertools
import os
import signal
import subprocess
import sys

import faultfs
import pytest
from driver import Judge, cli
from hypothesis import settings
from kit import is_mounted

os.environ.update(NO_GCE_CHECK="true", CUDA_VISIBLE_DEVICES="-1", TF_CPP_MIN_LOG_LEVEL="3")
# A shell starts a background job with SIGINT ignored, and the commands under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a test that needs something missing fails. Only the sample files are optional."""
    result = yield
    if result.skipped and os.environ.get("CI") and "optional:" not in str(result.longrepr):
        result.outcome, result.longrepr = "failed", f"skipped in CI: {result.longrepr}"
    return result


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in [*os.environ]:
        if name.startswith("TFRECORDFS_") or name == "NO_COLOR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tfrecordfs"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def mount(tmp_path):
    """Mounts with the installed command, and always cleans up."""
    points = []
    numbers = itertools.count()

    def mount(source, *args, at=None, **options):
        points.append(at or tmp_path / f"mnt{next(numbers)}")
        mount.result = cli("mount", source, points[-1], *args, **options)
        return points[-1]

    mount.cleanup = points
    yield mount
    for point in reversed(points):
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
    with contextlib.closing(Judge(python)) as judge:
        yield judge


@pytest.fixture(scope="session")
def tf2():
    with contextlib.closing(Judge(sys.executable)) as judge:
        yield judge


@pytest.fixture(params=["tf1", "tf2"])
def tf(request):
    return request.getfixturevalue(request.param)
