"""For demo.sh: `make FOLDER` writes a damaged dataset, and `read FOLDER` reads it with tf.data."""

import random
import sys
from pathlib import Path

from tfrecordfs.index.records.framing import frame


def make(folder: Path) -> None:
    rng = random.Random(0)
    shards = [bytearray().join(frame(rng.randbytes(1000)) for _ in range(250)) for _ in range(4)]
    shards[0][500] ^= 1
    shards[1][102_400:106_496] = bytes(4096)
    del shards[3][-30_000:]
    folder.mkdir()
    for number, shard in enumerate(shards):
        (folder / f"train-{number:05}-of-00004.tfrecord").write_bytes(shard)
    (folder / "train_test_split.txt").write_text("0001 train\n0002 test\n")
    print("Made 1,000 records with a flipped bit, a zeroed page, a cut tail and a stray file.")


def read(folder: Path) -> None:
    import tensorflow as tf

    count = 0
    try:
        for _ in tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(f"{folder}/train*"))):
            count += 1
    except tf.errors.DataLossError as error:
        message = error.message.rpartition("}} ")[2].partition(" [Op")[0]
        print(f"DataLossError after {count} records: {message}")
        sys.exit(1)
    print(f"Read {count} records with no error.")


{"make": make, "read": read}[sys.argv[1]](Path(sys.argv[2]))
