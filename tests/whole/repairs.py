"""A whole dataset, and the way to run `repair`, for the tests of that command."""

import contextlib
import hashlib
import json
import os
import subprocess

from driver import cli, started
from kit import compress, examples, header, shard

NAMES = [f"train-{n:05}-of-00006" for n in range(6)]
PAYLOADS = {name: examples(50, first=100 * n) for n, name in enumerate(NAMES)}
WHOLE = {name: shard(payloads) for name, payloads in PAYLOADS.items()}
JUNK = {
    "an empty file": b"",
    "an empty gzip stream": compress(b"", "gzip"),
    "an empty zlib stream": compress(b"", "zlib"),
    "two empty members": compress(b"", "gzip") * 2,
    "compressed text": compress(b"Not found", "gzip"),
    "an error page": b"<html>503</html>",
    "zeros": bytes(4096),
    "garbage": bytes(range(256)) * 9,
    "a few bytes": b"\x01\x02\x03",
    "a bare header": header(100),
    "a bad record": header(4) + b"12345678",
}


def pointer(data):
    digest = hashlib.sha256(data).hexdigest()
    lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{digest}"]
    return "\n".join([*lines, f"size {len(data)}\n"]).encode()


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def make_old(folder):
    """`repair` waits to see whether a new file on shared storage is still growing."""
    for path in folder.rglob("*"):
        if path.exists():
            os.utime(path, (1e9, 1e9))


@contextlib.contextmanager
def two_hosts(folder, points):
    """Two mounts of one folder. As on two hosts, they share no locks and no caches."""
    with contextlib.ExitStack() as mounted:
        for point in (hosts := [points / "host1", points / "host2"]):
            point.mkdir()
            subprocess.run(["bindfs", folder, point], timeout=30, check=True)
            mounted.callback(subprocess.run, ["fusermount3", "-uz", point], timeout=30)
        yield hosts


def repair_at_once(*commands):
    """Each has the arguments of one repair. Returns their exit codes."""
    with contextlib.ExitStack() as running:
        jobs = [running.enter_context(started("repair", *words)) for words in commands]
        errors = [job.communicate(timeout=120)[1] for job in jobs]
    assert "Traceback" not in str(errors)
    return [job.returncode for job in jobs]


def repair(source, *copies, flags=(), code=0):
    words = [word for copy in copies for word in ("--from", copy)]
    found = json.loads(cli("repair", source, *words, *flags, "--json", code=code).stdout)
    return found | {"by_path": {each["path"]: each for each in found["shards"]}}
