"""The benchmark's data. Record sizes vary by a fifth either way, as those of real data do."""

import ctypes
import gzip
import mmap
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tfrecordfs.index.records.framing import frame
from tfrecordfs.index.records.protobuf import varint


class Recipe(NamedTuple):
    record: int
    shards: int
    size: int
    gzip: bool = False
    protobuf: bool = True


RECIPES = {
    "110 kB": Recipe(110_000, 64, 2_000_000_000),
    "3 kB": Recipe(3000, 16, 1_000_000_000),
    "1 kB": Recipe(1000, 16, 1_000_000_000),
    "100 B": Recipe(100, 16, 256_000_000),
    # So much that Python's start is under a tenth of the time that indexing takes.
    "much 110 kB": Recipe(110_000, 256, 8_000_000_000),
    "much 1 kB": Recipe(1000, 96, 6_000_000_000),
    "much 100 B": Recipe(100, 160, 2_560_000_000),
    "one shard": Recipe(110_000, 1, 2_000_000_000),
    "gzip": Recipe(1000, 64, 512_000_000, gzip=True),
    "not protobuf": Recipe(110_000, 32, 1_000_000_000, protobuf=False),
    "5 MB": Recipe(5_000_000, 8, 1_000_000_000),
    "cold": Recipe(110_000, 16, 1_000_000_000),
}
_FEW_SYMBOLS = bytes(b"eeeetttaaoinsr \0"[byte % 16] for byte in range(256))


class Corpus(NamedTuple):
    folder: Path
    records: int
    size: int  # after inflating

    def files(self, root: Path | None = None, most: int | None = None) -> list[str]:
        return [
            str((root or self.folder) / name) for name in sorted(os.listdir(self.folder))[:most]
        ]


def lengths(recipe: Recipe) -> list[int]:
    """Of the records of each shard."""
    rng = random.Random(0)
    count = recipe.size // recipe.shards // (recipe.record + 16)
    return [rng.randint(recipe.record * 4 // 5, recipe.record * 6 // 5) for _ in range(count)]


def make(name: str, root: Path) -> Corpus:
    if name == "JPEG":
        return _images(root / name)
    recipe = RECIPES[name]
    sizes = lengths(recipe)
    folder = root / name.replace(" ", "-")
    if not folder.exists():
        (draft := root / "draft").mkdir(parents=True, exist_ok=True)
        for number in range(recipe.shards):
            path = draft / f"train-{number:05}-of-{recipe.shards:05}"
            with gzip.open(path, "wb", 4) if recipe.gzip else open(path, "wb") as file:
                for chunk in _chunks(sizes, number, recipe):
                    file.write(chunk)
        draft.rename(folder)
        os.sync()
    return Corpus(
        folder, len(sizes) * recipe.shards, (sum(sizes) + 16 * len(sizes)) * recipe.shards
    )


def _images(folder: Path) -> Corpus:
    """Pictures of 500 by 375, as is usual in ImageNet, with enough grain to take about 110 kB."""
    shards, records = 8, 300
    if not folder.exists():
        import tensorflow as tf

        def example(seed: int) -> bytes:
            shapes = tf.image.resize(
                tf.random.stateless_uniform([12, 16, 3], [seed, 0]), (375, 500)
            )
            pixels = 200 * shapes + 50 * tf.random.stateless_uniform([375, 500, 3], [seed, 1])
            made = tf.train.Example()
            jpeg = tf.io.encode_jpeg(tf.cast(pixels, tf.uint8), quality=95)
            made.features.feature["image"].bytes_list.value.append(jpeg.numpy())
            return frame(made.SerializeToString())

        content = b"".join(map(example, range(records)))
        folder.mkdir(parents=True)
        for number in range(shards):
            (folder / f"train-{number:05}-of-{shards:05}").write_bytes(content)
    return Corpus(folder, shards * records, sum(path.stat().st_size for path in folder.iterdir()))


@contextmanager
def warm(folder: Path) -> Iterator[None]:
    """Keep a folder's files in the page cache; for certain, if we may lock memory."""
    with ExitStack() as maps:
        for path in folder.iterdir():
            with open(path, "rb") as file:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                maps.enter_context(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
        ctypes.CDLL(None).mlockall(1)  # MCL_CURRENT
        yield


def _chunks(sizes: list[int], seed: int, recipe: Recipe) -> Iterator[bytes]:
    def payload(size: int) -> bytes:
        width = 3 if size < 1 << 21 else 4
        noise = rng.randbytes(size - 1 - width)
        start = (b"\x0a" if recipe.protobuf else b"\0") + varint(len(noise), width)
        return start + (noise.translate(_FEW_SYMBOLS) if recipe.gzip else noise)

    rng = random.Random(seed)
    order = rng.sample(sizes, len(sizes))
    for first in range(0, len(order), 500):
        yield b"".join(frame(payload(size)) for size in order[first : first + 500])
