"""`practice_data.py FOLDER` makes the folder in which the demo and the guides run."""

import random
import shutil
import sys
from pathlib import Path

from tfrecordfs.index.records.framing import frame
from tfrecordfs.index.records.protobuf import varint

TRAINER = Path(__file__).parents[2] / "docs/guides/train.py"
TRAINING = [f"train-{number:05}-of-00004.tfrecord" for number in range(4)]

rng = random.Random(0)


def field(number: int, data: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(data)) + data


def record(label: int, pixels: int = 784) -> bytes:
    """An Example with a `label` and the `pixels` of a small grey image."""
    features = {
        b"label": field(3, field(1, varint(label))),
        b"pixels": field(1, field(1, rng.randbytes(pixels))),
    }
    entries = (field(1, field(1, key) + field(2, value)) for key, value in features.items())
    return frame(field(1, b"".join(entries)))


def records(count: int) -> list[bytes]:
    return [record(number % 10) for number in range(count)]


def write(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def main(folder: Path) -> None:
    whole = {name: b"".join(records(250)) for name in TRAINING}
    whole["validation.tfrecord"] = b"".join(records(100))
    flipped, zeroed, _, cut = (bytearray(whole[name]) for name in TRAINING)
    flipped[500] ^= 1
    zeroed[40_960:45_056] = bytes(4096)
    del cut[-3000:]
    damaged = {TRAINING[0]: bytes(flipped), TRAINING[1]: bytes(zeroed), TRAINING[3]: bytes(cut)}
    odd = records(200)
    odd[40], odd[77] = record(0, pixels=783), record(10)

    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "backup", whole)
    write(folder / "data", whole | damaged | {"train_test_split.txt": b"0001 train\n0002 test\n"})
    write(folder / "odd", {"train.tfrecord": b"".join(odd)})
    shutil.copy(TRAINER, folder)


main(Path(sys.argv[1]))
