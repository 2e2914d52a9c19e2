"""The shape of an Example or a SequenceExample, found with protobuf and without TensorFlow."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf import descriptor_pb2, message, message_factory

from .traits import TEXT, Shape

T = TypeVar("T")

_FILENAME = re.compile(rb"(.*[/_])?(file_?name|file_?path|path)", re.I)
_IMAGE = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n)|(?P<GIF>GIF8[79]a)|(?P<WebP>RIFF....WEBP)"
    rb"|(?P<BMP>BM....\0\0\0\0)|(?P<TIFF>II\*\0|MM\0\*)|(?P<AVIF>....ftypavif)",
    re.S,
)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
_LONGEST_TEXT = 255
# The fields of each message, numbered from 1. A star marks one that repeats. On the wire, a map is
# a list of entries, and an Example is a SequenceExample that has only a context.
_MESSAGES = {
    "SequenceExample": {"context": "Features", "lists": "FeatureLists"},
    "Features": {"entries": "*FeatureEntry"},
    "FeatureEntry": {"key": "bytes", "feature": "Feature"},
    "FeatureLists": {"entries": "*FeatureListEntry"},
    "FeatureListEntry": {"key": "bytes", "list": "FeatureList"},
    "FeatureList": {"steps": "*Feature"},
    "Feature": {"bytes": "BytesList", "float": "FloatList", "int64": "Int64List"},
    "BytesList": {"values": "*bytes"},
    "FloatList": {"values": "*float"},
    "Int64List": {"values": "*int64"},
}


def _sequence_example() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tfrecordfs.proto", package="tfrecordfs")
    for name, fields in _MESSAGES.items():
        added = file.message_type.add(name=name)
        for number, (field_name, written) in enumerate(fields.items(), 1):
            kind = written.lstrip("*")
            label = field_type.LABEL_OPTIONAL if kind == written else field_type.LABEL_REPEATED
            field = added.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".tfrecordfs.{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            added.oneof_decl.add(name="type")
    return message_factory.GetMessages([file])["tfrecordfs.SequenceExample"]


_SequenceExample = _sequence_example()


def shape_of(payload: bytes) -> Shape:
    """It is empty for a payload that does not parse. Of two entries for a key, the last counts."""
    try:
        example = _SequenceExample.FromString(payload)
    except message.DecodeError:
        return {}
    shape: Shape = {}
    for name, feature in {each.key: each.feature for each in example.context.entries}.items():
        shape[key := os.fsdecode(name), "kind"] = "feature"
        kind = feature.WhichOneof("type")
        values = getattr(feature, kind).values if kind else ()
        shape[key, "values"] = len(values)
        _add_values(shape, key, kind, values)
    for name, steps in {each.key: each.list.steps for each in example.lists.entries}.items():
        if (key := os.fsdecode(name), "kind") not in shape:
            _add_feature_list(shape, key, steps)
    return shape


def filename_in(payload: bytes) -> str:
    """The record's file-name feature, by which people can find the sample that it was made of."""
    with suppress(message.DecodeError):
        entries = _SequenceExample.FromString(payload).context.entries
        for entry in sorted(entries, key=lambda each: each.key):
            if _FILENAME.fullmatch(entry.key) and (values := entry.feature.bytes.values):
                return os.fsdecode(values[0][:_LONGEST_TEXT])
    return ""


def _add_feature_list(shape: Shape, key: str, steps: Sequence[Any]) -> None:
    shape[key, "kind"], shape[key, "steps"] = "feature list", len(steps)
    kinds = [step.WhichOneof("type") for step in steps]
    lists = [getattr(s, kind).values if kind else () for s, kind in zip(steps, kinds, strict=True)]
    if steps:
        shape[key, "values"] = _common(map(len, lists))
    if len(typed := set(filter(None, kinds))) > 1:
        shape[key, "typed"], shape[key, "type"] = 1, None
    else:
        values = [value for each in lists for value in each] if "bytes" in typed else ()
        _add_values(shape, key, _common(typed), values)


def _add_values(shape: Shape, key: str, kind: str | None, values: Sequence[Any]) -> None:
    if kind:
        shape[key, "typed"], shape[key, "type"] = 1, kind
    if kind == "bytes" and (values := list(values)):
        shape[key, "bytes"] = _common(map(len, values))
        shape[key, "format"] = _common(map(_format_of, values))


def _format_of(value: bytes) -> str | None:
    if image := _IMAGE.match(value):
        return image.lastgroup
    # Raw pixels of one shade can look like a letter that is repeated.
    if len(value) <= _LONGEST_TEXT and (len(value) < 4 or value.strip(value[:1])):
        with suppress(UnicodeDecodeError):
            return None if _CONTROL.search(value.decode()) else TEXT
    return None


def _common(values: Iterable[T]) -> T | None:
    """The one value that all have."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
