"""TFDS's `dataset_info.json`: its splits and their slices, and the file with other counts."""

import json
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.paths import join, split
from tfrecordfs.index.base.text import amount, quote, shorten
from tfrecordfs.index.catalog import Catalog
from tfrecordfs.index.judge.series import Place, place_of
from tfrecordfs.index.records.framing import OVERHEAD

LARGEST = 32_000_000  # bytes
DEEPEST = 200  # levels of JSON
MOST_SHARDS = 200_000

_LONGEST_NAME = 255
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Slices(NamedTuple):
    """Where a job may cut the split that a shard is part of. By default it is part of none."""

    start: int = 0  # the split's records before the shard
    total: int = 0

    def around(self, record: int) -> range:
        """The shard's records in the same percent of the split, or tenth of a small one."""
        if not self.total:
            return range(1 << 62)
        step = 1 if self.total >= 1000 else 10
        percent = self._percent(record) // step * step
        return range(self._edge(percent) - self.start, self._edge(percent + step) - self.start)

    def apart(self, one: int, other: int) -> int:
        """How many of the other usual cuts, such as `[:5000]` and `[:85%]`, part two records."""
        if not self.total:
            return 0
        percents = self._percent(one), self._percent(other), (1, 5)
        places = self.start + one, self.start + other, (10, 100, 1000)
        return sum(a // unit != b // unit for a, b, units in (percents, places) for unit in units)

    def _percent(self, record: int) -> int:
        return bisect_right(range(101), self.start + record, key=self._edge) - 1

    def _edge(self, percent: int) -> int:
        return round(percent * self.total / 100)  # as TFDS rounds it


class Split:
    def __init__(self, metadata: str, paths: list[str], lengths: Sequence[int]) -> None:
        """There are no `lengths` if the metadata is about other shards than these."""
        self.metadata, self.paths, self.lengths = metadata, paths, lengths
        self.size = 0  # of its files together, if the metadata tells
        self._numbers = {path: number for number, path in enumerate(paths)}
        self._starts = list(accumulate(lengths, initial=0))

    def length_of(self, path: str) -> int | None:
        return self.lengths[self._numbers[path]] if self.lengths else None

    def slices(self, path: str) -> Slices:
        start = self._starts[self._numbers[path]] if self.lengths else 0
        return Slices(start, self._starts[-1])


class Audit(NamedTuple):
    splits: list[Split]
    missing: list[str]  # listed with records, and not to be had
    stated: dict[str, int]  # the counts of the shards that are not intact with just that many
    # For each split whose files are numbered otherwise: its records, and those files.
    renumbered: list[tuple[int, list[str]]]
    corrected: bytes | None = None  # None if the counts are true as they stand
    fault: str = ""  # what is wrong with it, unless it is merely some other file


class _Split(NamedTuple):
    fields: dict[str, Any]
    template: str  # the path of its shards, with the variables for the two numbers left in

    def paths(self, total: int) -> list[str]:
        width = max(5, len(str(total)))
        template = self.template.replace("{NUM_SHARDS}", f"{total:0{width}}")
        return [template.replace("{SHARD_INDEX}", f"{n:0{width}}") for n in range(total)]

    def key(self, camel: str, snake: str) -> str:
        """Protobuf's JSON allows both spellings."""
        return snake if snake in self.fields else camel


def past_limit(path: str, what: str) -> Error:
    cause = f"it is past the limit for a dataset's metadata, which is {what}"
    return Error(path, cause, "Write it again with TFDS, or name it with --exclude.")


def audit(
    path: str, content: bytes, catalog: Catalog, keeps_counts: Callable[[Split], bool]
) -> Audit:
    """A file that is not what TFDS writes has nothing missing and nothing to correct.

    Nor is a split corrected whose shards are to be served with the counts that it has.
    """
    rows, children = catalog.rows, catalog.listing.children
    if len(content) > LARGEST:
        raise past_limit(path, amount(LARGEST))
    found, is_changed = Audit([], [], {}, []), False
    try:
        info = _parse(path, content)
        for each in list(_splits(path, info)):
            key = each.key("shardLengths", "shard_lengths")
            lengths = stated = [int(length) for length in each.fields[key]]
            if not all(0 <= length < 1 << 48 for length in stated):
                raise ValueError("it has an impossible count")
            paths = each.paths(len(stated))
            if not any(p in rows for p in paths) and (total := _other_total(paths[0], children)):
                fault = f"it lists {len(stated):,} shards of {quote(each.fields['name'])}"
                found = found._replace(fault=f"{fault}, and their names say {total:,}")
                found.renumbered.append((sum(stated), paths := each.paths(total)))
                lengths = [rows[p].written_records for p in paths if p in rows]
                is_whole = len(lengths) == total and sum(lengths) == sum(stated)
                lengths, stated = lengths if is_whole else [], []
            found.splits.append(listed := Split(path, paths, lengths))
            if (size := str(each.fields.get(each.key("numBytes", "num_bytes")))[:20]).isdecimal():
                listed.size = int(size) + OVERHEAD * sum(lengths)
            shards = {p: row for p in paths if (row := rows.get(p)) and row.is_shard}
            for shard, number in zip(paths, lengths, strict=False):
                row = shards.get(shard)
                if not (row and row.intact and (row.records == number or row.pending)):
                    found.stated[shard] = number
                if number and not row:
                    found.missing.append(shard)
            counts = [shards[p].records if p in shards else 0 for p in paths]
            if keeps_counts(listed):
                counts = lengths
            if counts != stated and shards:
                is_changed = True
                each.fields[key] = list(map(str, counts))
                payloads = sum(row.kept - OVERHEAD * row.records for row in shards.values())
                each.fields[each.key("numBytes", "num_bytes")] = str(payloads)
    except ValueError as error:
        return Audit([], [], {}, [], fault=shorten(str(error), 100))
    except (TypeError, KeyError, AttributeError, OverflowError):
        return Audit([], [], {}, [])
    return found._replace(corrected=json.dumps(info).encode() + b"\n" if is_changed else None)


def _parse(path: str, content: bytes) -> Any:
    try:
        level = [info := json.loads(content)]
    except RecursionError:
        raise past_limit(path, f"{DEEPEST} levels") from None
    for _ in range(DEEPEST + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [e for each in inner for e in each if isinstance(e, dict | list)]):
            return info
    raise past_limit(path, f"{DEEPEST} levels")


def _splits(path: str, info: dict[str, Any]) -> Iterator[_Split]:
    """Those that have TFRecord shards."""
    others = info.get("alternativeFileFormats", info.get("alternative_file_formats", ()))
    if "tfrecord" not in (info.get("fileFormat", info.get("file_format", "tfrecord")), *others):
        return
    room = MOST_SHARDS
    for fields in info["splits"]:
        total = len(fields.get("shardLengths", fields.get("shard_lengths", ())))
        if (room := room - total) < 0:
            raise past_limit(path, f"{MOST_SHARDS:,} shards")
        name = fields.get("filepathTemplate") or fields.get("filepath_template") or _TEMPLATE
        for variable, value in {
            "{DATASET}": info["name"],
            "{SPLIT}": fields["name"],
            "{FILEFORMAT}": "tfrecord",
            "{SHARD_X_OF_Y}": "{SHARD_INDEX}-of-{NUM_SHARDS}",
        }.items():
            name = _plain(name).replace(variable, _plain(value) if variable in name else "")
        if total:
            yield _Split(fields, join(split(path)[0], os.path.normpath(_plain(name))))


def _other_total(listed: str, children: Mapping[str, Collection[str]]) -> int:
    """The commonest total of the files that are named as a listed shard is but for that, or 0."""
    folder, name = split(listed)
    if not (ours := place_of(name)):
        return 0
    alike = (each for each in children.get(folder, ()) if each.startswith(ours.before))
    places: list[Place] = list(filter(None, map(place_of, alike)))
    totals = Counter(e.total for e in places if (e.before, e.ending) == (ours.before, ours.ending))
    total = max(totals, key=totals.__getitem__, default=0)
    return total if total <= MOST_SHARDS else 0


def _plain(name: str) -> str:
    """Names from the file end up in lists that people give to rsync, so they must stay inside."""
    is_inside = not name.startswith("/") and ".." not in name.split("/")
    if not (len(name) <= _LONGEST_NAME and name.isprintable() and is_inside):
        raise ValueError("it has a name that TFDS does not write")
    return name
