"""A whole dataset, and the way to run `repair`, for the tests of that command."""

import hashlib
import json

from driver import cli
from kit import examples, shard

NAMES = [f"train-{n:05}-of-00006" for n in range(6)]
PAYLOADS = {name: examples(50, first=100 * n) for n, name in enumerate(NAMES)}
WHOLE = {name: shard(payloads) for name, payloads in PAYLOADS.items()}


def pointer(data):
    digest = hashlib.sha256(data).hexdigest()
    lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{digest}"]
    return "\n".join([*lines, f"size {len(data)}\n"]).encode()


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def repair(source, *copies, flags=(), code=0):
    words = [word for copy in copies for word in ("--from", copy)]
    found = json.loads(cli("repair", source, *words, *flags, "--json", code=code).stdout)
    return found | {"by_path": {each["path"]: each for each in found["shards"]}}
