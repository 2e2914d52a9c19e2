"""Asks TensorFlow whether it can parse payloads. The only module that imports it, on the CPU."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tfrecordfs.index.base.text import shorten
from tfrecordfs.index.records.segments import Reason

os.environ.update(CUDA_VISIBLE_DEVICES="-1", NO_GCE_CHECK="true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

with suppress(RuntimeError):  # a Dask worker may have started TensorFlow for other work
    tf.config.set_visible_devices([], "GPU")

_FILENAME = re.compile(r"(.*[/_])?(file_?name|file_?path|path)", re.I)
_MOST_KEYS = 40
_ABSENT = {"tfrecordfs/absent": tf.io.VarLenFeature(tf.string)}


class Fault(NamedTuple):
    reason: Reason
    detail: str
    filename: str = ""


class Checker:
    def __init__(self, features: tuple[str, ...], images: tuple[str, ...]) -> None:
        self._features = features
        self._images = images
        self._keys: set[str] = set()

    def keys_seen(self) -> str:
        return ", ".join(shorten(key, 100) for key in sorted(self._keys))

    def faults(self, payloads: list[bytes]) -> dict[int, Fault]:
        """What is wrong with which payloads, by position."""
        with tf.device("CPU"):
            faults = dict(_unparsed(payloads, 0))
            images: list[tuple[int, Fault, bytes]] = []
            for at, payload in enumerate(payloads):
                if at not in faults and (fault := self._inspect(payload, at, images)):
                    faults[at] = fault
            for at, fault, image in images:
                if at not in faults and (problem := _undecodable(image)):
                    faults[at] = fault._replace(detail=f"{fault.detail}: {problem}")
        return faults

    def _inspect(
        self, payload: bytes, at: int, images: list[tuple[int, Fault, bytes]]
    ) -> Fault | None:
        try:
            # On the wire, an Example is a SequenceExample that has only a context.
            example = tf.train.SequenceExample.FromString(payload)
        except Exception as error:  # protobuf's DecodeError, or UnicodeDecodeError for a key
            return Fault(Reason.BAD_EXAMPLE, _gist(str(error)))
        context, lists = example.context.feature, example.feature_lists.feature_list
        if len(self._keys) < _MOST_KEYS:
            self._keys.update([*context, *lists][:_MOST_KEYS])
        for key in self._features:
            if key not in lists and not (key in context and context[key].WhichOneof("kind")):
                return Fault(Reason.MISSING_FEATURE, key, _filename(context))
        for key in self._images:
            features = [context[key]] if key in context else lists[key].feature
            values = [value for feature in features for value in feature.bytes_list.value]
            fault = Fault(Reason.BAD_IMAGE, key, _filename(context))
            if not values:
                return fault._replace(detail=f"{key}: it holds no bytes")
            images += [(at, fault, value) for value in values]
        return None


def _unparsed(payloads: list[bytes], first: int) -> Iterator[tuple[int, Fault]]:
    """TensorFlow fails a whole batch for one bad payload, so failed batches are halved."""
    try:
        tf.io.parse_example(payloads, _ABSENT)
    except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # its complaint quotes the payload
        if len(payloads) == 1:
            yield first, Fault(Reason.BAD_EXAMPLE, "not an Example or SequenceExample")
            return
        half = len(payloads) // 2
        yield from _unparsed(payloads[:half], first)
        yield from _unparsed(payloads[half:], first + half)


def _undecodable(image: bytes) -> str:
    try:
        tf.io.decode_image(image)
    except tf.errors.OpError as error:
        return _gist(error.message)
    except UnicodeDecodeError:
        return "it does not decode"
    return ""


def _filename(context: Any) -> str:
    for key in sorted(context):
        if _FILENAME.fullmatch(key) and (values := context[key].bytes_list.value):
            return os.fsdecode(values[0][:255])
    return ""


def _gist(message: str) -> str:
    return re.sub(r"\{\{.*?\}\}|\[Op:.*", "", message, flags=re.S).strip()[:200]
