"""Processes that use the job's own files at the same time, in one mount or in several."""

import fcntl
import os
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from driver import cli, started, status
from kit import MIB, examples, needs_root, outcome, replace, shard, wait_for, write

FILES = {"train-0": shard(examples(20))}
RANKS = 3


def on_ranks(data, program, *options):
    """Runs a program in the source under several `run`s. They start on it together."""
    start = "import sys; rank = int(sys.argv[1]); print(flush=True); input()\n"
    command = ["run", "--in-place", ".", *options, "--", sys.executable, "-c", start + program]
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(*command, n, cwd=data)) for n in range(RANKS)]
        assert [rank.stdout.readline() for rank in ranks] == ["\n"] * RANKS
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        ends = [rank.communicate(timeout=120) for rank in ranks]
        return [(rank.returncode, said) for rank, (_, said) in zip(ranks, ends, strict=True)]


def open_in_daemon(view):
    links = Path(f"/proc/{status(view)['pid']}/fd").iterdir()
    return [os.path.realpath(link) for link in links]


def test_no_rank_loses_anothers_rows_slices_lines_or_counts(data, binding):
    program = """
import fcntl, mmap, os, sqlite3
database = sqlite3.connect("runs.db", timeout=60)
log = os.open("lines", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
with open("slices", "r+b") as file, mmap.mmap(file.fileno(), 0) as slices:
    for n in range(40):
        with database:
            database.execute("insert into rows values (?)", [rank])
        for at in range(1500 * n + rank, 1500 * (n + 1), 3):
            slices[at] = rank + 1
        line = b"%d" % rank * (1_200_000 if n % 10 == 0 else 9)
        os.writev(log, [line, b"\\n"]) if n % 20 else os.write(log, line + b"\\n")
        for name, lock in (("flocked", fcntl.flock), ("lockfed", fcntl.lockf)):
            with open(name, "r+") as counter:
                lock(counter, fcntl.LOCK_EX)
                os.pwrite(counter.fileno(), b"%d" % (int(counter.read()) + 1), 0)
"""
    write(data, {**FILES, "slices": bytes(60_000), "flocked": b"0", "lockfed": b"0"})
    with closing(sqlite3.connect(data / "runs.db")) as database:
        database.executescript("pragma journal_mode = wal; create table rows (rank)")
    ends = on_ranks(data, program)
    assert [code for code, _ in ends] == [0] * RANKS, ends
    with closing(sqlite3.connect(data / "runs.db")) as database:
        assert Counter(database.execute("select * from rows")) == {(n,): 40 for n in range(RANKS)}
    assert (data / "slices").read_bytes() == b"\1\2\3" * 20_000
    lines = Counter((*set(line), len(line)) for line in (data / "lines").read_text().split())
    assert lines == {(n, size): times for n in "012" for size, times in ((9, 36), (1_200_000, 4))}
    assert (data / "flocked").read_text() == (data / "lockfed").read_text() == "120"


def test_without_the_preloaded_reader_sqlites_wal_fails_and_loses_nothing(data):
    with closing(sqlite3.connect(write(data, FILES) / "runs.db")) as database:
        database.executescript("pragma journal_mode = wal; create table rows as select 1")
    program = "import sqlite3; sqlite3.connect('runs.db').execute('insert into rows values (2)')"
    for code, said in on_ranks(data, program, "--no-preload"):
        assert code == 1 and "sqlite3.OperationalError" in said
    with closing(sqlite3.connect(data / "runs.db")) as database:
        assert [*database.execute("select * from rows")] == [(1,)]


def test_ranks_that_append_to_a_file_of_the_source_share_one_copy(data, tmp_path):
    program = """
import os, threading
def append():
    for n in range(12):
        with open(f"notes-{n}", "a") as file:
            file.write("+")
threads = [threading.Thread(target=append) for _ in "12"]
[each.start() for each in threads], [each.join() for each in threads]
"""
    notes = {f"notes-{n}": b"-" * MIB for n in range(12)}
    on_ranks(write(data, FILES | notes), program, "--writes", kept := tmp_path / "kept")
    assert {p.name: p.read_bytes()[MIB - 1 :] for p in kept.iterdir()} == dict.fromkeys(
        notes, b"-" + b"++" * RANKS
    )
    assert {name: (data / name).read_bytes() for name in notes} == notes


@pytest.mark.parametrize("side", ["in the mount", "outside"])
def test_a_file_that_is_replaced_is_read_as_one_version(data, mount, binding, side):
    def content(version):
        return bytes([version % 256]) * (1000 + version % 256 * 7)

    def read_until_done():
        seen = set()
        while not writing.done():
            with open(view / "state", "rb", buffering=0) as file:
                start, size = file.read(10), os.fstat(file.fileno()).st_size
                assert start + file.read() == content(start[0]) and size == len(content(start[0]))
            os.stat(view / "state")
            seen.add(start[0])
        return len(seen)

    view = mount(write(data, {**FILES, "state": content(0)}), "--writes", data)
    path = (view if side == "in the mount" else data) / "state"

    def write_versions():
        for version in range(1, 150 if side == "in the mount" else 1500):
            replace(path, content(version))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write_versions)
        readers = [pool.submit(read_until_done) for _ in range(3)]
        assert writing.result(120) is None and sum(each.result(120) for each in readers) > 10


def test_a_wait_for_a_lock_ends_with_the_lock_a_signal_or_a_kill(data, mount, binding):
    program = """
import fcntl, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
print(flush=True)
getattr(fcntl, sys.argv[1])(open(sys.argv[2], sys.argv[3]), fcntl.LOCK_SH)
"""
    view = mount(write(data, {**FILES, "lock": b""}), "--writes", data)
    for function, name in (("flock", "lock"), ("lockf", "lock"), ("lockf", "train-0")):
        with ExitStack() as stack, open(data / name, "r+") as holder:
            getattr(fcntl, function)(holder, fcntl.LOCK_EX)
            command = [sys.executable, "-c", program, function, view / name, "r"]
            waiters = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
            for waiter in map(stack.enter_context, waiters):
                waiter.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                waiters[0].wait(0.2)
            waiters[1].send_signal(signal.SIGUSR1)
            waiters[2].kill()
            assert [waiter.wait(30) for waiter in waiters[1:]] == [7, -signal.SIGKILL]
            holder.close()
            assert waiters[0].wait(30) == 0


def test_a_lock_file_can_be_made_while_others_remove_it(data, mount, binding):
    def use_it():
        for _ in range(300):
            os.close(os.open(view / "lock", os.O_RDONLY | os.O_CREAT))
            outcome(os.unlink, view / "lock")
        return True

    view = mount(write(data, FILES), "--writes", data)
    with ThreadPoolExecutor() as pool:
        assert all(each.result(120) for each in [pool.submit(use_it) for _ in range(3)])


def test_waiters_for_a_lock_cannot_take_all_the_daemons_threads(data, mount):
    def wait():
        with open(view / "lock") as file:
            fcntl.flock(file, fcntl.LOCK_SH)

    view = mount(write(data, {**FILES, "lock": b""}), "--writes", data)
    threads = Path(f"/proc/{status(view)['pid']}/task")
    with ThreadPoolExecutor(200) as pool, open(data / "lock") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        waiters = [pool.submit(wait) for _ in range(200)]
        wait_for(lambda: len(os.listdir(threads)) > 200)
        assert (view / "train-0").read_bytes() == FILES["train-0"]
    assert [each.result(30) for each in waiters] == [None] * 200


def test_a_removed_file_stays_whole_while_it_is_open_and_then_frees_its_room(data, mount, binding):
    view = mount(write(data, FILES), "--writes", data)
    (view / "tmp").mkdir()
    with open(view / "tmp/scratch", "w+b", buffering=0) as file:
        os.unlink(file.name)
        (view / "tmp").rmdir()
        file.write(b"kept")
        found = os.fstat(file.fileno())
        assert (found.st_size, found.st_nlink, os.pread(file.fileno(), 9, 0)) == (4, 0, b"kept")
        assert any("scratch" in each for each in open_in_daemon(view))
    wait_for(lambda: not any(str(data) in each for each in open_in_daemon(view)))
    assert os.listdir(data) == ["train-0"]


@needs_root
def test_on_a_full_disk_a_mapped_write_gets_sigbus(data, small_disk):
    program = """
import mmap
with open("big", "w+b") as file:
    file.truncate(2 << 20)
    mmap.mmap(file.fileno(), 0).write(b"x" * (2 << 20))
"""
    command = ["--writes", small_disk, "--", sys.executable, "-c", program]
    cli("run", "--in-place", ".", *command, cwd=write(data, FILES), code=128 + signal.SIGBUS)
