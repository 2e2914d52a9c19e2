"""TFDS's `dataset_info.json`: which shards it lists, and the same file with true counts."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import shorten
from tfrecordfs.index.records.framing import OVERHEAD
from tfrecordfs.index.storage.rows import Row

INFO = "dataset_info.json"
LARGEST = 64 << 20

_MOST_SHARDS = 1_000_000
_LONGEST_NAME = 255
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Audit(NamedTuple):
    missing: list[str]  # listed with records, and not to be had
    corrected: bytes | None  # None if the counts are true as they stand
    stated: dict[str, int]  # the counts of the shards that are not intact with just that many
    fault: str = ""  # why it can't be used, if it is spoilt and not merely some other file


def is_info(path: str) -> bool:
    return path == INFO or path.endswith("/" + INFO)


def audit(path: str, content: bytes, rows: Mapping[str, Row]) -> Audit:
    """A file that is not what TFDS writes has nothing missing and nothing to correct."""
    try:
        info = json.loads(content)
        missing, changed, doubtful = [], False, {}
        for each, shards in _splits(info, split(path)[0]):
            key = _key(each, "shardLengths", "shard_lengths")
            stated = [int(length) for length in each[key]]
            if not all(0 <= length < 1 << 48 for length in stated):
                raise ValueError("it has an impossible count")
            found = [r if (r := rows.get(shard)) and r.is_shard else None for shard in shards]
            missing += [s for s, r, n in zip(shards, found, stated, strict=True) if n and not r]
            counts = [row.records if row else 0 for row in found]
            for shard, row, number in zip(shards, found, stated, strict=True):
                if not (row and row.intact and row.records == number):
                    doubtful[shard] = number
            if counts != stated and any(found):
                changed = True
                each[key] = [str(count) for count in counts]
                payloads = sum(r.kept - OVERHEAD * r.records for r in found if r)
                each[_key(each, "numBytes", "num_bytes")] = str(payloads)
    except ValueError as error:
        return Audit([], None, {}, shorten(str(error), 100))
    except (TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        return Audit([], None, {})
    corrected = json.dumps(info, indent=2).encode() + b"\n" if changed else None
    return Audit(missing, corrected, doubtful)


def _key(message: dict[str, Any], camel: str, snake: str) -> str:
    """Protobuf's JSON allows both spellings."""
    return snake if snake in message else camel


def _splits(info: dict[str, Any], folder: str) -> Iterator[tuple[dict[str, Any], list[str]]]:
    if info.get(_key(info, "fileFormat", "file_format"), "tfrecord") != "tfrecord":
        return
    room = _MOST_SHARDS
    for each in info["splits"]:
        total = len(each.get(_key(each, "shardLengths", "shard_lengths"), ()))
        if (room := room - total) < 0:
            raise ValueError("it lists too many shards")
        width = max(5, len(str(total)))
        name = each.get(_key(each, "filepathTemplate", "filepath_template")) or _TEMPLATE
        for variable, value in {
            "{DATASET}": info["name"],
            "{SPLIT}": each["name"],
            "{FILEFORMAT}": "tfrecord",
            "{SHARD_X_OF_Y}": "{SHARD_INDEX}-of-{NUM_SHARDS}",
            "{NUM_SHARDS}": f"{total:0{width}}",
        }.items():
            name = _plain(name).replace(variable, _plain(value) if variable in name else "")
        template = join(folder, os.path.normpath(_plain(name)))
        if total:
            yield each, [template.replace("{SHARD_INDEX}", f"{n:0{width}}") for n in range(total)]


def _plain(name: str) -> str:
    """Names from the file end up in lists that people give to rsync, so they must stay inside."""
    is_inside = not name.startswith("/") and ".." not in name.split("/")
    if not (len(name) <= _LONGEST_NAME and name.isprintable() and is_inside):
        raise ValueError("it has a name that TFDS does not write")
    return name
