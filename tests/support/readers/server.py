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
    with tf.Graph().as_default():
        names = tf.train.string_input_producer(files, num_epochs=1, shuffle=False)
        options = tf.python_io.TFRecordOptions(compression)
        record = identify(tf.TFRecordReader(options=options).read(names)[1], parse)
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
