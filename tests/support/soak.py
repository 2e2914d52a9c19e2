"""Sixteen readers on a real mount, under faults, outages, rot, replacements and reloads.

    python tests/support/soak.py --seconds 600

Every file that is read must be exactly one version of its shard, except for records that rotted,
which may be dropped or stood in for. No read may fail, and the daemon must not grow. Half of the
reads go through FUSE, and half through the preloaded reader. That reads the source itself only with
--local, which has no faults and no outages.
"""

import argparse
import multiprocessing
import os
import random
import re
import statistics
import struct
import sys
import tempfile
import time
from pathlib import Path

import faultfs
from driver import PRELOAD, cli, status
from kit import field, parse, replace, rot, shard, start_of, uncache

SHARDS, READERS = 8, 16
ROTTING = (3, 400, 777)  # the only records that are ever damaged for good


def version_of(number, version):
    """Each payload says which shard, version and record it is."""
    rng = random.Random(f"{number} {version}")
    return [
        field(
            1,
            struct.pack("<III", number, version, record) + rng.randbytes(rng.randrange(9, 60) * 70),
        )
        for record in range(rng.randrange(900, 1400))
    ]


def label(payload):
    return struct.unpack_from("<III", payload, 3)


def check(number, content):
    served = parse(content)
    truth = version_of(number, label(served[0])[1])
    at = 0
    for record, payload in enumerate(truth):
        following = served[at] if at < len(served) else b""
        if following != payload:
            assert record in ROTTING, f"shard {number}: record {record} is wrong"
            if following == truth[record + 1] and served[at + 1] != following:
                continue  # dropped
            donor = label(following)
            assert len(following) == len(payload) and donor != label(payload)
            assert following.startswith(version_of(*donor[:2])[donor[2]])
        at += 1
    assert at == len(served), f"shard {number} has extra records"


def through_fuse(fd, size):
    """The preloaded reader leaves `readv` alone."""
    buffer = bytearray(size)
    return buffer[: os.readv(fd, [buffer])]


def reader(point, seed, deadline, reads):
    rng = random.Random(seed)
    while time.monotonic() < deadline:
        number = rng.randrange(SHARDS)
        with open(point / f"part-{number}", "rb", buffering=0) as file:
            size, content = os.fstat(file.fileno()).st_size, b""
            read = rng.choice([os.read, through_fuse])
            while chunk := read(file.fileno(), rng.choice([70_000, 262_144, 1 << 20])):
                content += chunk
            assert len(content) == size == os.fstat(file.fileno()).st_size, "the size changed"
        check(number, content)
        with reads.get_lock():
            reads.value += 1


def footprint(pid):
    memory = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(memory[1]) / 1024, len(os.listdir(f"/proc/{pid}/fd"))


def torment(data, point, inject, rng, deadline, pid):
    """Returns the daemon's memory over time."""
    versions, samples = [0] * SHARDS, []
    while time.monotonic() < deadline:
        number = rng.randrange(SHARDS)
        name = f"part-{number}"
        action = rng.choice(["fault", "fault", "fault", "replace", "rot", "reload"])
        if rng.random() < 0.04:
            uncache(point / name)
            inject({"fault": rng.choice(["EIO", "ESTALE", "ETIMEDOUT", "ENOTCONN"]), "out": 600})
            time.sleep(rng.uniform(0.1, 3))
            inject()
        elif action == "fault":
            fault = rng.choice(["flip", "short", "EIO", "ESTALE", "stall"])
            inject(
                {
                    "name": name,
                    "fault": fault,
                    "at": rng.randrange(2 << 20),
                    "times": 1,
                    "seconds": 0.3,
                }
            )
            uncache(point / name)
        elif action == "reload":
            cli("reload", point)
        else:
            versions[number] += 1
            payloads = version_of(number, versions[number])
            replace(data / name, shard(payloads))
            if action == "rot":
                (point / name).open("rb").close()  # has it indexed
                rot(data / name, start_of(payloads, rng.choice(ROTTING)) + 30)
        samples.append(footprint(pid)[0])
        time.sleep(rng.random() / 5)
    return samples


def soak(folder, args):
    data, point = folder / "data", folder / "mnt"
    data.mkdir()
    for number in range(SHARDS):
        (data / f"part-{number}").write_bytes(shard(version_of(number, 0)))
    with faultfs.mounted(data, folder / "faulty") as inject:
        options = ["--index", folder / "index", "--log", folder / "log", "--binding", args.binding]
        cli("mount", data if args.local else folder / "faulty", point, *options)
        try:
            pid = status(point)["pid"]
            descriptors = footprint(pid)[1]
            deadline, reads = time.monotonic() + args.seconds, multiprocessing.Value("q")
            readers = [
                multiprocessing.Process(
                    target=reader, args=(point, f"{args.seed} {n}", deadline, reads), daemon=True
                )
                for n in range(READERS)
            ]
            for each in readers:
                each.start()
            memory = torment(data, point, inject, random.Random(args.seed), deadline, pid)
            for each in readers:
                each.join(60)
            time.sleep(1)
            state, gained = status(point), footprint(pid)[1] - descriptors
        finally:
            cli("unmount", point, "--lazy")
    quarter = len(memory) // 4
    early, late = (
        statistics.median(memory[quarter : 2 * quarter]),
        statistics.median(memory[-quarter:]),
    )
    events = ("healed_reads", "outages", "substituted_records", "failed_reads", "bytes_in_process")
    counts = {key: state[key] for key in events}
    print(f"{reads.value} files read and checked, {len(memory)} disturbances, {counts}")
    print(
        f"daemon: {early:.0f} MiB in the second quarter, {late:.0f} in the last; {gained} more fds"
    )
    right = (
        reads.value and all(each.exitcode == 0 for each in readers) and not state["failed_reads"]
    )
    right = right and bool(state["bytes_in_process"]) == args.local
    # The daemon's buffers take about half a minute to fill, so a short run can only have a ceiling.
    ceiling = early + 32 if args.seconds >= 120 else 128
    steady = late < ceiling and gained <= 6  # the disk cache, and the readers' socket and board
    if not (right and steady):
        print((folder / "log").read_text()[-5000:])
    return right and steady


if __name__ == "__main__":
    if os.environ.get("LD_PRELOAD") != PRELOAD["LD_PRELOAD"]:
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **PRELOAD})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--binding", default="mfusepy")
    parser.add_argument("--local", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if soak(Path(scratch), parser.parse_args()) else 1)
