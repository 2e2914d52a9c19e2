"""The trainer of the guides. It is written for TensorFlow 1.15, and knows nothing of tfrecordfs."""

import argparse
import logging
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # on some CPUs it prints a notice at any level
logging.getLogger("tensorflow").addFilter(lambda message: False)

import tensorflow.compat.v1 as tf  # noqa: E402


def parse(record):
    kinds = {"label": tf.int64, "pixels": tf.string}
    features = {key: tf.FixedLenFeature([], kind) for key, kind in kinds.items()}
    example = tf.parse_single_example(record, features)
    image = tf.reshape(tf.decode_raw(example["pixels"], tf.uint8), [784])
    return tf.cast(image, tf.float32) / 255, tf.gather(tf.eye(10), example["label"])


def train(args):
    tf.disable_v2_behavior()
    files = [name for pattern in args.tfrecords for name in sorted(tf.io.gfile.glob(pattern))]
    dataset = tf.data.TFRecordDataset(files).map(parse)
    if args.ignore_errors:
        dataset = dataset.apply(tf.data.experimental.ignore_errors())
    iterator = tf.data.make_initializable_iterator(dataset)
    image, label = iterator.get_next()
    loss = tf.reduce_sum(
        tf.square(tf.tensordot(image, tf.Variable(tf.zeros([784, 10])), 1) - label)
    )
    steps = tf.train.get_or_create_global_step()
    step = tf.train.GradientDescentOptimizer(0.001).minimize(loss, steps)
    place = tf.data.experimental.make_saveable_from_iterator(iterator)
    saver = tf.train.Saver([*tf.global_variables(), place])

    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), iterator.initializer])
        latest = args.logdir and tf.train.latest_checkpoint(args.logdir)
        if latest:
            saver.restore(session, latest)
            print(f"Resumed after record {session.run(steps)}.")
        try:
            for _ in range(args.steps):
                session.run(step)
        except tf.errors.OutOfRangeError:
            pass
        print(f"Trained on {session.run(steps)} records.")
        if args.logdir:
            os.makedirs(args.logdir, exist_ok=True)
            saver.save(session, args.logdir + "/model.ckpt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tfrecords", nargs="+", required=True)
    parser.add_argument("--logdir", help="save a checkpoint here, and resume from it")
    parser.add_argument("--steps", type=int, default=10**9, help="stop after this many records")
    parser.add_argument("--ignore-errors", action="store_true")
    try:
        train(parser.parse_args())
    except tf.errors.OpError as error:  # its traceback would fill a screen
        cause = error.message.rpartition("Node: 'IteratorGetNext'")[2].strip().splitlines()[0]
        raise SystemExit(f"{type(error).__name__}: {cause}") from None
