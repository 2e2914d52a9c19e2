"""Asks TensorFlow whether it can parse payloads. The only module that imports it, on the CPU."""

import os
from collections.abc import Iterator
from contextlib import suppress

from tfrecordfs.index.base.text import gist, shorten
from tfrecordfs.index.records.segments import Reason

from .checks import Fault

os.environ.update(CUDA_VISIBLE_DEVICES="-1", NO_GCE_CHECK="true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

with suppress(RuntimeError):  # a Dask worker may have started TensorFlow for other work
    tf.config.set_visible_devices([], "GPU")

_MOST_KEYS = 40
_ABSENT = {"tfrecordfs/absent": tf.io.VarLenFeature(tf.string)}


class TensorFlowChecker:
    def __init__(self, features: tuple[str, ...], images: tuple[str, ...]) -> None:
        self._features = features
        self._images = images
        self._keys: set[str] = set()

    def keys_seen(self) -> str:
        return ", ".join(shorten(key, 100) for key in sorted(self._keys))

    def faults(self, payloads: dict[int, bytes]) -> dict[int, Fault]:
        with tf.device("CPU"):
            faults = dict(_unparsed([*payloads.items()]))
            images: list[tuple[int, str, bytes]] = []
            for at, payload in payloads.items():
                if at not in faults and (fault := self._inspect(payload, at, images)):
                    faults[at] = fault
            for at, key, image in images:
                if at not in faults and (problem := _undecodable(image)):
                    faults[at] = Fault(Reason.BAD_IMAGE, f"{key}: {problem}")
        return faults

    def _inspect(
        self, payload: bytes, at: int, images: list[tuple[int, str, bytes]]
    ) -> Fault | None:
        try:
            # On the wire, an Example is a SequenceExample that has only a context.
            example = tf.train.SequenceExample.FromString(payload)
        except Exception as error:  # protobuf's DecodeError, or UnicodeDecodeError for a key
            return Fault(Reason.BAD_EXAMPLE, gist(str(error)))
        context, lists = example.context.feature, example.feature_lists.feature_list
        if len(self._keys) < _MOST_KEYS:
            self._keys.update([*context, *lists][:_MOST_KEYS])
        for key in self._features:
            if key not in lists and not (key in context and context[key].WhichOneof("kind")):
                how = "has no value" if key in context else "is absent"
                return Fault(Reason.MISSING_FEATURE, f"{key} {how}")
        for key in self._images:
            if key not in context and key not in lists:
                return Fault(Reason.BAD_IMAGE, f"{key}: the key is absent")
            features = [context[key]] if key in context else lists[key].feature
            values = [value for feature in features for value in feature.bytes_list.value]
            if not values:
                return Fault(Reason.BAD_IMAGE, f"{key}: the key is there, but holds no bytes")
            images += [(at, key, value) for value in values]
        return None


def _unparsed(records: list[tuple[int, bytes]]) -> Iterator[tuple[int, Fault]]:
    """TensorFlow fails a whole batch for one bad payload, so failed batches are halved."""
    try:
        tf.io.parse_example(tf.constant([payload for _, payload in records], tf.string), _ABSENT)
    except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # its complaint quotes the payload
        if len(records) == 1:
            yield records[0][0], Fault(Reason.BAD_EXAMPLE, "not an Example or SequenceExample")
            return
        half = len(records) // 2
        yield from _unparsed(records[:half])
        yield from _unparsed(records[half:])


def _undecodable(image: bytes) -> str:
    try:
        tf.io.decode_image(image)
    except tf.errors.OpError as error:
        return gist(error.message)
    except UnicodeDecodeError:
        return "it does not decode"
    return ""
