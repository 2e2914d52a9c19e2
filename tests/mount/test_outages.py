"""A source that goes out or hangs below a real mount, and a short form of the survival table."""

import os
import random
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import faultfs
import pytest
import survival
from driver import cli, log_of, status
from kit import MIB, compress, examples, is_running, raises_eio, shard, uncache, wait_for, write

CLEAN = shard(examples(30, 100_000))
FILES = {"p-0": CLEAN, "p-1": CLEAN, "z-0": compress(CLEAN, "gzip", level=0), "labels": b"cat"}


def test_reads_and_opens_wait_and_it_shows(data, faulty, mount):
    source, inject = faulty
    write(data, FILES)
    point = mount(source, "--metrics", "127.0.0.1:0")

    def metric(name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{status(point)['metrics']}", timeout=30) as reply:
            lines = reply.read().decode().splitlines()
        return next(
            float(line.split()[1]) for line in lines if line.startswith(f"tfrecordfs_{name}")
        )

    with ThreadPoolExecutor(4) as pool, open(point / "p-0", "rb") as early:
        inject({"fault": "EIO", "out": 60})
        with raises_eio():
            (source / "p-0").read_bytes()
        began = time.time()
        results = {"p-0": pool.submit(early.read)}
        results |= {name: pool.submit((point / name).read_bytes) for name in [*FILES][1:]}
        since = wait_for(lambda: status(point)["waiting_since"])
        assert began - 1 < since < time.time() + 1 and abs(metric("waiting_since") - since) < 2
        assert "for the source, which is out, since 20" in cli("status", point).stdout
        assert "is out (Input/output error). Reads are waiting" in log_of(point)
        assert sorted(os.listdir(point)) == ["labels", "p-0", "p-1", "z-0"]
        assert not any(each.done() for each in results.values())
        inject()
        assert {name: each.result(30) for name, each in results.items()} == FILES
    state = status(point)
    assert (state["outages"], state["waiting_since"], state["shards"]["suspect"]) == (1, None, 0)
    assert state["substituted_records"] == state["failed_reads"] == state["dropped_records"] == 0
    assert metric("waiting_since") == 0 and "The source is back" in log_of(point)


def test_a_source_that_dies_and_is_mounted_again(data, tmp_path, mount):
    write(data, FILES)
    with ExitStack() as first, ThreadPoolExecutor(2) as pool:
        inject = first.enter_context(faultfs.mounted(data, source := tmp_path / "nfs"))
        point = mount(source, "--read-ahead", 0)
        with open(point / "p-0", "rb", buffering=0) as early:
            head = early.read(5000)
            inject.stop()
            rest = pool.submit(early.readall)
            wait_for(lambda: status(point)["waiting_since"])
            first.close()
            other = pool.submit((point / "z-0").read_bytes)
            with faultfs.mounted(data, source) as inject:
                inject({"fault": "renumber"})
                assert head + rest.result(30) == CLEAN and other.result(30) == FILES["z-0"]
    assert "indexed again" not in log_of(point) and not status(point)["shards"]["suspect"]


def test_shards_that_stop_giving_errors_one_by_one_are_waited_for(data, faulty, mount):
    source, inject = faulty
    write(data, FILES | {"p-2": CLEAN, "p-3": CLEAN})
    point, late = mount(source), ["p-0", "p-1", "z-0"]
    with ThreadPoolExecutor(1) as pool:
        inject({"fault": "EIO", "out": 60})
        for name in [*late]:
            result = pool.submit((point / name).read_bytes)
            wait_for(lambda: status(point)["waiting_since"])
            late.remove(name)
            inject(*({"fault": "EIO", "name": each} for each in late))
            assert result.result(30) == FILES[name]
    assert not status(point)["shards"]["suspect"]


def test_a_read_fails_after_the_wait_and_not_twice_as_late(data, faulty, mount):
    source, inject = faulty
    write(data, FILES)
    point = mount(source, "--wait", "0.5s")
    inject({"fault": "ETIMEDOUT", "out": 60})
    with raises_eio():
        (point / "p-0").read_bytes()
    assert "for longer than --wait 0.5s" in log_of(point) and status(point)["outages"] == 1
    inject()
    assert (point / "p-0").read_bytes() == CLEAN and not status(point)["shards"]["suspect"]


READER = """
import os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: None)
how, path = sys.argv[1:]
fd = how != "open" and os.open(path, os.O_RDONLY | os.O_DIRECT * (how == "direct"))
print(flush=True)
sys.stdin.readline()
os.pread(fd or os.open(path, os.O_RDONLY), 4096, 0)
"""


@pytest.mark.parametrize("fault", ["stall", "ENOTCONN"])
def test_a_reader_can_be_killed_and_the_mount_can_go(data, faulty, mount, binding, fault):
    """A request around the page cache is one that the kernel waits for, whatever the signal."""
    source, inject = faulty
    write(data, FILES)
    point = mount(source)
    pipes, pid = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, status(point)["pid"]
    ways = [("open", "p-0"), ("open", "z-0"), ("cached", "p-0"), ("direct", "p-1")]
    with ExitStack() as stack:
        readers = [
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", READER, how, point / name], **pipes)
            )
            for how, name in [*ways, ("direct", "labels"), ("open", "p-1")]
        ]
        stack.callback(inject)
        for reader in readers:
            reader.stdout.readline()
        inject({"fault": fault, "out": 120})
        for reader in readers:
            reader.stdin.close()
        time.sleep(0.5)
        for reader in readers:
            reader.send_signal(signal.SIGUSR1)  # which it outlives, so it must go on waiting
        time.sleep(0.5)
        assert all(reader.poll() is None for reader in readers)
        *killed, patient = readers
        for number, reader in enumerate(killed):
            reader.send_signal(signal.SIGKILL if number else signal.SIGTERM)
        assert all(reader.wait(10) < 0 for reader in killed)
        assert not status(point)["failed_reads"]
        cli("unmount", point, "--lazy", timeout=10)
        inject()
        assert patient.wait(30) == 0
    wait_for(lambda: not is_running(pid))


def test_a_daemon_that_is_waiting_can_be_stopped(data, faulty, mount, binding):
    source, inject = faulty
    write(data, FILES)
    pid = status(point := mount(source))["pid"]
    inject({"fault": "ESTALE", "out": 120})
    with subprocess.Popen(["cat", point / "p-0"], stderr=subprocess.DEVNULL) as reader:
        try:
            wait_for(lambda: status(point)["waiting_since"])
            os.kill(pid, signal.SIGTERM)
            assert reader.wait(10) == 1
            wait_for(lambda: not is_running(pid), 10)
        finally:
            reader.kill()


def test_a_new_inode_number_alone_causes_no_scan(data, faulty, mount):
    source, inject = faulty
    write(data, FILES)
    point, before = mount(source), (source / "p-0").stat().st_ino
    inject({"fault": "renumber"})
    fetched = inject.fetched()
    assert (source / "p-0").stat().st_ino != before and (point / "p-0").read_bytes() == CLEAN
    assert len(CLEAN) <= inject.fetched() - fetched < 1.1 * len(CLEAN)  # the open reads one record
    assert "scanning 0 files" in cli("reload", point).stdout


@pytest.mark.parametrize("encoding", ["keep", "none"])
def test_a_shard_that_is_checked_whole_is_downloaded_once(data, faulty, mount, encoding):
    source, inject = faulty
    write(data, FILES)
    point = mount(source, "--encoding", encoding)
    fetched = inject.fetched()
    with open(point / "z-0", "rb") as file:
        assert inject.fetched() - fetched == len(FILES["z-0"]) > 2 * MIB
        assert file.read() == (CLEAN if encoding == "none" else FILES["z-0"])
    uncache(point / "z-0")
    assert (point / "z-0").read_bytes() and inject.fetched() - fetched == len(FILES["z-0"])


@pytest.mark.parametrize(
    ("number", "faults"),
    [
        (0, ["1 MiB", "deleted"]),
        (1, ["128 KiB", "cut", "out 5 s"]),
        (2, ["zeroed"]),
        (3, ["a bit", "deleted", "out 5 s"]),
        (4, ["4 KiB"]),
        (5, ["4 KiB"]),
    ],
)
def test_survival(tmp_path, tf1, tf2, preloaded_pair, number, faults):
    kind, rng = survival.SETS[number], random.Random(number)
    kind = kind._replace(records=max(4, kind.records // (10, 20, 200, 20, 1, 20)[number]))
    data = survival.make(kind, tmp_path / "set" / "data")
    for turn, fault in enumerate(faults, number):
        tf = (tf1, tf2, *preloaded_pair)[turn % 4]
        raw, ours = survival.trial(kind, data, fault, tf, rng, seconds=2)
        assert raw and not ours, fault
