"""Random file operations from several processes, under two `run --in-place` and on a raw folder."""

import fcntl
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from driver import started
from kit import examples, spoil, tree, write

ACTOR = Path(__file__).with_name("actor.py")
FILES = {"train-0": spoil(examples(20), 3), "a": b"old" * 2000, "d/a": b"inner"}
NAMES = ["a", "a", "b", "c \udcff", "d", "e", "d/a", "d/b", "e/a"]
# Each is a group and a number in it: two processes of one rank, one of another, and one outside.
PROCESSES = [(0, 0), (0, 1), (1, 0), (2, 0)]
FIRST_SEED, SEEDS = map(int, os.environ.get("SAME_AS_RAW_SEEDS", "1 1").split())
STEPS = 4000


def random_step(rng):
    slot, byte, one, other = rng.randrange(2), rng.randrange(256), *rng.sample(NAMES, 2)
    size, offset = rng.choice([1, 100, 5000, 5000, 150_000]), rng.randrange(10_000)
    flags = rng.choice([os.O_RDONLY, os.O_WRONLY, *[os.O_RDWR] * 5])
    for flag, chance in ((os.O_CREAT, 0.6), (os.O_APPEND, 0.3), (os.O_EXCL, 0.1)):
        flags |= flag * (rng.random() < chance)
    kind = rng.choice([fcntl.F_RDLCK, fcntl.F_WRLCK])
    place = rng.randrange(3), rng.randrange(3)
    return rng.choice(
        [
            *[("open", slot, one, flags)] * 5,
            ("open", slot, one, os.O_RDWR | os.O_CREAT | os.O_TRUNC),
            ("open", slot, rng.choice([".", "d"]), os.O_RDONLY),
            ("close", slot),
            ("read", slot, size),
            ("pread", slot, size, offset),
            *[("write", slot, byte, size)] * 2,
            ("pwrite", slot, byte, size, offset),
            ("seek", slot, rng.choice([os.SEEK_SET, os.SEEK_CUR, os.SEEK_END])),
            ("set_flags", slot, flags & os.O_APPEND),
            ("fstat", slot),
            ("has_name", slot, one),
            ("on_fd", slot, "ftruncate", offset),
            ("on_fd", slot, "posix_fallocate", offset, size),
            ("on_fd", slot, "fchmod", rng.choice([0o700, 0o755])),
            ("on_fd", slot, "fsync"),
            ("flock", slot, rng.choice([fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN])),
            ("lock", slot, rng.choice([fcntl.F_SETLK, fcntl.F_OFD_SETLK]), kind, *place),
            ("lock", slot, fcntl.F_SETLK, rng.choice([kind, fcntl.F_UNLCK]), *place),
            ("lock", slot, fcntl.F_GETLK, kind, *place),
            ("map", slot),
            ("unmap", slot),
            *[("poke", slot, byte, offset)] * 2,
            ("stat", one),
            ("whole", one),
            ("listing", rng.choice([".", "d"])),
            ("enter", rng.choice([".", ".", ".", "d", "e"])),
            ("link", one, other),
            ("on_names", "rename", one, other),
            ("on_names", "unlink", one),
            ("on_names", rng.choice(["mkdir", "rmdir"]), rng.choice(["d", "e"])),
            ("on_names", "symlink", rng.choice("abd"), one) if byte < 60 else ("stat", other),
            ("on_names", "readlink", one),
            ("on_names", "access", one, rng.choice([os.R_OK, os.W_OK, os.X_OK])),
            ("on_names", "truncate", one, offset),
        ]
    )


@contextmanager
def processes(folder, run=None):
    """Yields a function that has one of `PROCESSES` take a step. `run` is for the first three."""
    with ExitStack() as stack:
        groups = []
        for count, prefix in ((2, run), (1, run), (1, None)):
            command = [sys.executable, ACTOR, folder, str(count)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            group = started(*prefix, *command) if prefix else subprocess.Popen(command, **pipes)
            groups.append(stack.enter_context(group))

        def take(process, step):
            group = groups[process[0]]
            print(json.dumps([process[1], *step]), file=group.stdin, flush=True)
            return json.loads(group.stdout.readline())

        for process in PROCESSES:
            take(process, ("stat", "."))
        yield take
        for group in groups:
            group.communicate(timeout=30)
            assert group.returncode == 0


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEEDS))
@pytest.mark.parametrize("preload", [True, False], ids=["preloaded", "FUSE alone"])
def test_the_same_results_and_the_same_tree(data, tmp_path, binding, preload, seed):
    raw, rng, done = write(tmp_path / "raw", FILES), random.Random(seed + 1000 * preload), Counter()
    run = ["run", "--in-place", write(data, FILES), *["--no-preload"] * (not preload), "--"]
    with processes(raw) as on_raw, processes(data, run) as in_view:
        for number in range(STEPS):
            process, step = rng.choice(PROCESSES), random_step(rng)
            if not preload and step[0] == "flock":
                if isinstance(on_raw(process, ("fstat", step[1])), int):
                    continue  # it is a folder, whose lock FUSE keeps to one mount
            found = in_view(process, step)
            if found == "ENODEV" and step[0] == "map" and not preload:
                done["refused"] += 1
                on_raw(process, ("close_a_twin", step[1]))  # as Python has, which ends record locks
                continue
            expected = on_raw(process, step)
            # The lock of a file that was just closed may last a moment longer.
            for _ in range(200 * (found != expected and step[0] in ("flock", "lock"))):
                time.sleep(0.01)
                if (found := in_view(process, step)) == expected:
                    break
            assert found == expected, (number, process, step)
            if not preload and step[0] == "write":  # FUSE can't give an append's position
                for world in (on_raw, in_view):
                    world(process, ("seek", step[1], os.SEEK_END))
            is_error = isinstance(found, str) and found.startswith("E")
            done["held" if found == "EAGAIN" else "error" if is_error else step[0]] += 1
    assert tree(data) == tree(raw)
    assert min(done[each] for each in ("write", "link", "held", "poke", "flock", "lock")) > 0
    assert bool(done["refused"]) != preload
