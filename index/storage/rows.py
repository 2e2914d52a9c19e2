"""The values that the index stores about a file, and their encoding.

Each is stored as a JSON object without the fields that have their defaults. A reader fills in the
defaults and ignores the keys that it does not know. So a new field that has a default
needs no new format; docs/architecture.md has the steps. A field's type is str, int or bool, and its
name is its key, so it must never be renamed. The path comes first, and the order of the other
fields means nothing, so give them by name.
"""

import json
import time
from collections.abc import Iterable
from hashlib import blake2b
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeVar

from tfrecordfs.index.base.errors import Malformed
from tfrecordfs.index.records.inflate import Encoding

NAME_DIGITS = 24  # the length of a map block's name, in hexadecimal

_NAMING_BLOCKS = ("map_blocks", "file_crcs", "stand_ins", "parity", "patches")


class Row(NamedTuple):
    """What a finished scan found in one version of a file.

    A "shard" holds a valid record, or is a valid stream of none. Any "other" file has `lost` bytes
    only if it starts with a valid header. The judge recasts one that should have been a shard as
    "unusable", and it is then served as an empty shard.
    """

    path: str
    size: int
    mtime: int
    kind: Literal["shard", "unusable", "other"]
    content: str = ""  # what is wrong with it as a whole, or what it is, as a key of `DIAGNOSES`
    encoding: Encoding = "none"
    expected: Encoding = "none"  # for plain records found in a ruined stream: the stream's encoding
    map_blocks: str = ""  # their names, run together
    records: int = 0
    kept: int = 0  # bytes of the valid records, with their framing and after inflating
    skips: int = 0
    lost: int = 0  # bytes of the file; in proportion, for bytes that were skipped after inflating
    file_crcs: str = ""  # compressed shards: the map block with a CRC for each MiB of the file
    parity: str = ""  # the map blocks with a stripe for each 64 MiB; see `records.parity`
    patches: str = ""  # the map block with its restored bytes; all else describes it with those
    restored: int = 0  # records that it would have lost without them
    patched_inside: bool = False  # some of them are for the bytes after inflating
    unpatched: str = ""  # its `identity` without them, which shows a change from a mere touch
    tried: bool = False  # `build.patching` has tried to restore what it skips
    stand_ins: str = ""  # the map block that lists its stand-ins, if it has any; see `layout`
    keeps: str = ""  # if stand-ins keep the offsets of an earlier row: that row's `offsets`
    members: int = 0  # compressed shards: how many, or 0 if the compression itself is damaged
    listed_records: int = 0  # offset indexes: how many records they list
    listed_bytes: int = 0  # offset indexes: where the last of those records ends
    retry: bool = False  # parts could not be read, so the next run tries again
    verified: int = 0  # when the scan began, in milliseconds of Unix time
    examined: bool = False  # whether `build.examine` has worked out what it has lost
    lost_records: int = 0
    exact: bool = False  # whether that is a count, and not an estimate
    absent: int = 0  # bytes that the file itself shows to be missing from it
    repeated: int = 0  # those of the `lost` bytes that a download fetched twice
    headless: bool = False  # plain shards: it does not start with a valid record
    inner: str = ""  # compressed files with no records: what is inside, as a key of `DIAGNOSES`
    nearly: bool = False  # files with no records: its start suggests that patches may give some
    known_size: int = 0  # if the shard has shrunk: the size that it had; see `build.memory`
    known_records: int = 0  # and its `written_records` then
    opaque: bool = False  # plain shards: its first record is known not to be a protobuf message
    saved: bool = False  # it is a shard of a saved dataset, so its records' places have meaning
    was: str = ""  # if it was damaged after it was indexed whole: its `identity` then
    pending: bool = False  # it is only presumed to be a shard, until its scan; this is never stored

    @property
    def is_shard(self) -> bool:
        """Whether readers meet it as a shard, even an empty one."""
        return self.kind != "other"

    @property
    def has_records(self) -> bool:
        """Or is presumed to."""
        return bool(self.records) or self.pending

    @property
    def readable_records(self) -> int:
        """With those of an intact Snappy file, which is passed through."""
        return self.listed_records if self.content == "snappy" and not self.lost else self.records

    @property
    def outward_encoding(self) -> Encoding:
        """The encoding that the shard's readers expect."""
        return self.expected if self.encoding == "none" else self.encoding

    @property
    def intact(self) -> bool:
        """Whether it is served whole, with any patches: nothing skipped, and at most one member."""
        is_altered = self.skips or self.stand_ins or self.patched_inside
        return self.kind == "shard" and not is_altered and self.members == (self.encoding != "none")

    @property
    def blocks(self) -> list[str]:
        """The names of all the map blocks that it needs."""
        return blocks_named_by(self._asdict())

    @property
    def identity(self) -> str:
        """The same for files with the same bytes, as far as their checksums tell."""
        return digest_of(self.map_blocks, self.file_crcs)

    @property
    def stamp(self) -> str:
        """Tells this scan of the file, with its content checks, from any other."""
        return digest_of(self.map_blocks, self.size, self.verified)

    @property
    def offsets(self) -> str:
        """The same for rows whose records are served at the same offsets, stand-ins or not."""
        return self.keeps or self.map_blocks

    @property
    def is_whole(self) -> bool:
        """Whether it has records, and nothing shows that it has lost any."""
        return bool(self.records) and not (self.skips or self.known_size)

    @property
    def is_empty_stream(self) -> bool:
        """An empty file may be a failed copy, but only a writer compresses no records."""
        return self.intact and bool(self.size) and not self.has_records

    @property
    def whole_identity(self) -> str:
        """Its `identity` when it was last indexed whole, or "" if it never was."""
        return self.identity if self.is_whole else self.was

    @property
    def written_records(self) -> int:
        """How many records it would have with no damage, or 0 if there is no telling."""
        return self.records + self.lost_records if self.exact or not self.skips else 0

    def lost_if_keeping(self, kept: int) -> int:
        """What `lost` becomes when valid records are dropped, so that only `kept` bytes remain."""
        return self.lost + round((self.size - self.lost) * (self.kept - kept) / max(self.kept, 1))

    def with_nothing_left(self) -> "Row":
        """For a shard that is gone, or can't be read at all. It remembers what it had."""
        row = Row(self.path, self.size, self.mtime, "unusable", content="damaged", lost=self.size)
        known = self.known_records or self.written_records
        return row._replace(known_size=self.known_size or self.size, known_records=known)

    def same_content(self, other: "Row") -> bool:
        """Whether the two are served alike."""
        return _what_is_served(self) == _what_is_served(other)


_what_is_served = attrgetter(
    *("path", "size", "mtime", "kind", "content", "encoding", "expected", "members"),
    *("map_blocks", "file_crcs", "stand_ins", "listed_records", "listed_bytes"),
)


class Checkpoint(NamedTuple):
    """A plain shard whose scan has got as far as `scanned`. The rest is as in `Row`, so far."""

    path: str
    size: int
    mtime: int
    scanned: int = 0
    content: str = ""  # what the file is, should it turn out to have no records
    expected: Encoding = "none"
    map_blocks: str = ""
    parity: str = ""
    records: int = 0
    kept: int = 0
    skips: int = 0
    retry: bool = False
    verified: int = 0
    known_size: int = 0
    known_records: int = 0
    opaque: bool = False
    junk: int = 0  # one reading has found no valid header after byte 0 and before this offset


class CheckResult(NamedTuple):
    """What one set of content checks left of a shard."""

    path: str
    basis: str  # the `identity` of the row that was checked; the result holds for no other
    map_blocks: str = ""
    records: int = 0
    kept: int = 0
    skips: int = 0
    lost: int = 0
    keys_seen: str = ""  # if every record failed: the feature keys that they do have
    census: str = ""  # for --check-schema: what its records are like; see `content.schema`
    enforced: str = ""  # the rules that its records were held to, of those that some may break

    def applied_to(self, row: Row) -> Row:
        return _applied(self._asdict(), row)


class Amendment(NamedTuple):
    """How a shard is served, where that differs from its scan; see `layout.amending`."""

    path: str
    basis: str  # the `stamp` of the row that it amends; it holds for no other
    plan: str = ""  # a digest of all else that it follows from
    written: int = 0  # the `written_records` of the row whose offsets it keeps
    withheld: int = 0  # valid records that are not served
    map_blocks: str = ""  # this and the rest are as in `Row`
    records: int = 0
    kept: int = 0
    skips: int = 0
    stand_ins: str = ""
    keeps: str = ""

    @classmethod
    def of(cls, row: Row, served: Row, plan: str = "", withheld: int = 0) -> "Amendment":
        fields = {name: getattr(served, name) for name in cls._fields if name in row._fields}
        return cls(basis=row.stamp, plan=plan, withheld=withheld, **fields)

    def applied_to(self, row: Row) -> Row:
        return _applied(self._asdict(), row)


def _applied(fields: dict[str, Any], row: Row) -> Row:
    return row._replace(**{name: fields[name] for name in fields.keys() & row._fields})


class Glimpse(NamedTuple):
    """What the judge has asked of a file's content; see `glimpses`."""

    path: str
    basis: str  # the `stamp` of the file's row
    seen: str  # JSON


class Terms(NamedTuple):
    """What the publisher of an index allowed. There is one, and its path is empty."""

    path: str
    options: str  # a JSON object, with some fields of `IndexOptions`


class SuspectMark(NamedTuple):
    """A reader found damage. The shard is scanned again unless its last scan began after `time`."""

    path: str
    time: int
    patches: str = ""  # as in `Row`, with those that readers have needed since its scan


Value = Row | Checkpoint | CheckResult | Amendment | Glimpse | Terms | SuspectMark
V = TypeVar("V", Row, Checkpoint, CheckResult, Amendment, Glimpse, Terms, SuspectMark)


def digest_of(*parts: object) -> str:
    return blake2b(" ".join(map(str, parts)).encode(), digest_size=8).hexdigest()


def now() -> int:
    """The time, as stored values have it."""
    return time.time_ns() // 1_000_000


def block_names(joined: str) -> list[str]:
    return [joined[at : at + NAME_DIGITS] for at in range(0, len(joined), NAME_DIGITS)]


def blocks_named_by(fields: dict[str, Any]) -> list[str]:
    """Every map block that a stored value needs. Those that no value needs are deleted."""
    return block_names("".join(fields.get(name, "") for name in _NAMING_BLOCKS))


def encode(value: Value) -> bytes:
    defaults = value._field_defaults
    fields = {name: each for name, each in value._asdict().items() if each != defaults.get(name)}
    return json.dumps(fields, separators=(",", ":")).encode()


def decode(kind: type[V], objects: Iterable[dict[str, Any]]) -> dict[str, V]:
    """Parsed JSON objects as values, by path. Keys that a later release has added are ignored."""
    types = {
        name: each if each in (int, bool) else str for name, each in kind.__annotations__.items()
    }
    found: dict[str, V] = {}
    for fields in objects:
        known: dict[str, Any] = {k: v for k, v in fields.items() if type(v) is types.get(k)}
        if len(known) < len(fields) and (wrong := fields.keys() & types.keys() - known.keys()):
            raise Malformed(f"the field {min(wrong)} has the wrong type")
        try:
            value = kind(**known)
        except TypeError:
            raise Malformed("a field is missing") from None
        if "\0" in value.path or found.setdefault(value.path, value) is not value:
            raise Malformed("a path has a NUL, or has two rows")
    return found
