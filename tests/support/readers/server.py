"""Answers a JSON question on each line of stdin with TensorFlow 1.15 or 2, used as usual."""

import json
import os
import sys
import zlib

import tensorflow as tf

LEGACY = tf.__version__.startswith("1.")


def identify(record, parse):
    if not parse:
        return record
    return tf.io.parse_single_example(record, {"id": tf.io.FixedLenFeature([], tf.int64)})["id"]


def queue_reader(files, compression, parse):
    return from_queue(files, compression, lambda r, names: identify(r.read(names)[1], parse))


def from_queue(files, compression, step):
    with tf.Graph().as_default():
        names = tf.train.string_input_producer(files, num_epochs=1, shuffle=False)
        options = tf.python_io.TFRecordOptions(compression)
        record = step(tf.TFRecordReader(options=options), names)
        with tf.Session() as session:
            session.run(tf.local_variables_initializer())
            coordinator = tf.train.Coordinator()
            threads = tf.train.start_queue_runners(session, coordinator)
            try:
                while True:
                    yield session.run(record)
            except tf.errors.OutOfRangeError:
                pass
            finally:
                coordinator.request_stop()
                coordinator.join(threads)


def tf_data(files, compression, parse):
    for record in tf.data.TFRecordDataset(files, compression_type=compression):
        yield identify(record, parse).numpy()


def drain(items):
    found = []
    try:
        for item in items:
            found.append(item)
    except Exception as error:
        return found, f"{type(error).__name__}: {error}"
    return found, None


def read(patterns, compression, parse):
    files = [name for pattern in patterns for name in sorted(tf.io.gfile.glob(pattern))]
    records = (queue_reader if LEGACY else tf_data)(files, compression, parse)
    return drain(map(int if parse else zlib.crc32, records))


def train(files, compression, is_protobuf):
    """One epoch in batches. For each record: its id, and the CRC of its data."""

    def parse(batch):
        if not is_protobuf:
            number = tf.io.decode_raw(tf.strings.substr(batch, 1, 8), tf.int64)[:, 0]
            return number, tf.strings.substr(batch, 9, 1 << 30)
        kinds = {"id": tf.int64, "data": tf.string}
        features = {key: tf.io.FixedLenFeature([], kind) for key, kind in kinds.items()}
        parsed = tf.io.parse_example(batch, features)
        return parsed["id"], parsed["data"]

    if LEGACY:
        batches = from_queue(
            files, compression, lambda r, names: parse(r.read_up_to(names, 256)[1])
        )
    else:
        records = tf.data.TFRecordDataset(files, compression_type=compression)
        batches = ([each.numpy() for each in parse(batch)] for batch in records.batch(256))
    return drain((int(n), zlib.crc32(data)) for batch in batches for n, data in zip(*batch))


def read_in_step(patterns, compression=""):
    """The `id` of each record of some globs under `Dataset.zip`. Errors are ignored."""
    sets = (tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(p)), compression) for p in patterns)
    ids = (each.ignore_errors().map(lambda record: identify(record, True)) for each in sets)
    return drain([int(each) for each in row] for row in tf.data.Dataset.zip(tuple(ids)))


def decode_images(path, key):
    def shapes():
        for record in tf.data.TFRecordDataset(path):
            parsed = tf.io.parse_single_example(record, {key: tf.io.FixedLenFeature([], tf.string)})
            yield tf.io.decode_image(parsed[key]).shape.as_list()

    return drain(shapes())


def make_images():
    pixels = tf.cast(tf.random.stateless_uniform([32, 32, 3], [1, 2], 0, 255), tf.uint8)
    return [encode(pixels).numpy().hex() for encode in (tf.io.encode_jpeg, tf.io.encode_png)]


def write_snappy(source, path):
    dataset = tf.data.TFRecordDataset(source)
    tf.raw_ops.DatasetToTFRecord(
        input_dataset=dataset._variant_tensor, filename=path, compression_type="SNAPPY"
    )


def write_snapshot(path, elements, floats):
    pairs = tf.data.Dataset.range(elements).map(lambda n: (n, tf.random.uniform([floats], seed=1)))
    for _ in pairs.snapshot(path, shard_func=lambda n, _: n * 0):
        pass


def write_checkpoint(path):
    tf.train.Checkpoint(weights=tf.Variable([1.0, 2.0])).write(path)


def save_pairs(folder, count, compression=None, shards=1):
    pairs = tf.data.Dataset.range(count).map(lambda n: (n, n + 1000, n % 2))
    pairs.save(folder, compression=compression, shard_func=lambda n, *_: n % shards)


def load_pairs(folder, compression=None):
    """Also returns the length that the dataset claims."""
    dataset = tf.data.Dataset.load(folder, compression=compression)
    return (*drain([int(each) for each in element] for element in dataset), len(dataset))


def offline_tfds():
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def tfds_describe(folder):
    tfds = offline_tfds()
    features = tfds.features.FeaturesDict({"id": tf.int64, "data": tf.string})
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features=features,
        filename_template="{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
    )


def tfds_read(split, folder=None, name=None, data_dir=None):
    tfds = offline_tfds()

    def records():
        config = tfds.ReadConfig(interleave_cycle_length=1)
        if folder:
            dataset = tfds.builder_from_directory(folder).as_dataset(split, read_config=config)
        else:
            dataset = tfds.load(
                name, split=split, data_dir=data_dir, read_config=config, download=False
            )
        for record in dataset:
            yield int(record.get("id", -1))

    return drain(records())


answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    question, arguments = json.loads(line)
    print(json.dumps(globals()[question](**arguments)), file=answers, flush=True)
