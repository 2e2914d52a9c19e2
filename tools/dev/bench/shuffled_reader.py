"""`shuffled_reader.py FOLDER WAY [OFFSETS COUNT]` prints what reading took: seconds, CPU, bytes."""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

Place = tuple[str, int, int, int]  # a shard's path, and a record's number, offset and size

folder, way = Path(sys.argv[1]), sys.argv[2]


def some_places() -> list[Place]:
    every = [
        (str(folder / index.name), number, int(offset), int(size))
        for index in sorted(Path(sys.argv[3]).iterdir())
        for number, (offset, size) in enumerate(map(str.split, index.read_text().splitlines()))
    ]
    return random.Random(0).sample(every, int(sys.argv[4]))


def pread() -> Callable[[], object]:
    places = some_places()
    fds = {path: os.open(path, os.O_RDONLY) for path in {each[0] for each in places}}
    reads = [(fds[path], size, offset) for path, _, offset, size in places]

    def work() -> None:
        for fd, size, offset in reads:
            if len(os.pread(fd, size, offset)) != size:
                raise AssertionError("a short read")

    return work


def api() -> Callable[[], object]:
    places, open_shard = some_places(), import_module("tfrecordfs").open_shard
    shards = {e: open_shard(folder, os.path.basename(e)) for e in {each[0] for each in places}}

    def work() -> None:
        for path, number, _, size in places:
            if len(shards[path][number]) != size - 16:
                raise AssertionError("another record")

    return work


def loader() -> Callable[[], object]:
    """Each worker keeps its files open, and seeks to a record as the `tfrecord` package does."""
    places, torch = some_places(), import_module("torch")
    opened = cache(lambda path: open(path, "rb"))  # noqa: SIM115

    class Records:
        def __len__(self) -> int:
            return len(places)

        def __getitem__(self, number: int) -> Any:
            path, _, offset, _ = places[number]
            (file := opened(path)).seek(offset)
            payload = bytearray(int.from_bytes(file.read(12)[:8], "little"))
            file.readinto(payload)
            return torch.frombuffer(payload, dtype=torch.uint8)[:2000].float()

    def work() -> None:
        batches = torch.utils.data.DataLoader(Records(), 256, shuffle=True, num_workers=2)
        if sum(map(len, batches)) != len(places):
            raise AssertionError("records are missing")

    return work


def opens() -> Callable[[], object]:
    paths, buffer = sorted(folder.iterdir()), bytearray(256 << 10)

    def work() -> None:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                if file.readinto(buffer) != len(buffer):
                    raise AssertionError("a short read")

    return work


def spent() -> list[float]:
    read = Path("/proc/self/io").read_text().split()[1]
    return [time.perf_counter(), time.process_time(), int(read)]


work = globals()[way]()
before = spent()
work()
print(json.dumps([after - start for after, start in zip(spent(), before, strict=True)]))
