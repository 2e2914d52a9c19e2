"""What a file's name suggests. Content decides what a file is; names only explain."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

_COMPRESSED = r"(?:\.(?:gz|gzip|z|zz|zlib|deflate|snappy|sz|zst|zstd|bz2|xz|lz4))?"
_EXTENSION = r"\.(?:tf_?records?|tfrec|record)"
_SHARD = re.compile(rf"(?:{_EXTENSION}|-\d+-of-\d+){_COMPRESSED}\Z", re.I)
_SAYS_TFRECORD = re.compile(rf"{_EXTENSION}[^/]*\Z", re.I)
_SERIES = re.compile(r"-\d+-of-\d+\Z")
_LOOSE_SERIES = re.compile(r"[-_]\d+[-_]of[-_]\d+\Z")
_CHECKPOINT = re.compile(r"\.(?:data|ckpt(?:-\d+)?)-\d{5}-of-\d{5}\Z")
_OTHER_FORMAT = re.compile(r"\.(?:array_record|parquet|riegeli)-\d+-of-\d+\Z")
_COMPANION = re.compile(
    r"(?:\A|/)(?:_SUCCESS|(?:dataset_info|features|metadata)\.json|snapshot\.metadata"
    r"|dataset_spec\.pb|[^/]*(?:\.pbtxt|label[^/]*\.(?:txt|json|csv)))\Z",
    re.I,
)

DOWNLOAD_ENDINGS = "part|partial|filepart|crdownload|download|gstmp|gztmp|incomplete|_COPYING_"
OFFSET_INDEX_SUFFIXES = (".idx", ".index", ".tfindex")
# The files of `Dataset.save` and `snapshot`, which have a record for each tensor of an element.
SAVED_SHARD = re.compile(r"(?:\.snapshot(?<=\d{8}\.snapshot)|chunk_\d+_\d+_\d+)(?=\0|\Z)")

_PARTIAL = re.compile(rf"\.(?:{DOWNLOAD_ENDINGS})\Z")
_BACKUP = re.compile(r"(.+)(?:\.(?:bak|backup|old|orig)|~)", re.S)
_FIRST_WORD = re.compile(r"[^\W\d_]+|\d|.", re.S)
_SEARCHED_AT_ONCE = 10_000


class Hint(NamedTuple):
    """All that a scan may know of a file's name. It decides how hard to look, and for what."""

    is_shard: bool
    is_gzip: bool
    is_offset_index: bool
    is_unfinished: bool


def hint_for(path: str) -> Hint:
    lower = path.lower()
    return Hint(
        is_shard_name(path),
        lower.endswith(".gz"),
        lower.endswith(OFFSET_INDEX_SUFFIXES),
        is_partial_download(path),
    )


def is_shard_name(path: str) -> bool:
    return bool(_SHARD.search(path)) and not _is_of_other_series(path)


def may_be_shard_name(path: str) -> bool:
    """As `is_shard_name`, and also for a series with underscores, such as `train_0_of_4`."""
    return bool(_SHARD.search(path) or _LOOSE_SERIES.search(path)) and not _is_of_other_series(path)


def _is_of_other_series(path: str) -> bool:
    """The weights in a TensorFlow checkpoint are named like a series too, and hold no records."""
    return bool(_CHECKPOINT.search(path)) or names_other_format(path)


def says_tfrecord(path: str) -> bool:
    """Whether the name gives the format, and not only a place in a series."""
    return bool(_SAYS_TFRECORD.search(path))


def names_other_format(path: str) -> bool:
    """Whether it is named as TFDS names the shards of its other formats."""
    return bool(_OTHER_FORMAT.search(path))


def ends_with_series(path: str) -> bool:
    """Whether it ends as `-00003-of-00010` does, with no extension that could name a format."""
    return bool(_SERIES.search(path))


def first_word(name: str) -> str:
    """How the shortest glob that people write for a shard starts."""
    match = _FIRST_WORD.match(name)
    return match[0] if match else ""


def resembles_shards(name: str, first_words: Iterable[str]) -> bool:
    """Whether `train*`, `*.tfrecord*` or `*.record` would match it, as it does the shards."""
    is_named_so = ".tfrec" in name.lower().replace(".tf_", ".tf") or is_shard_name(name)
    return is_named_so or name.startswith(tuple(first_words))


def without_compression(path: str) -> str:
    return re.sub(rf"{_COMPRESSED}\Z", "", path, flags=re.I)


def is_partial_download(path: str) -> bool:
    return bool(_PARTIAL.search(path))


def backed_up(path: str) -> str:
    """The file of which this is named as a backup, or ""."""
    match = _BACKUP.fullmatch(path)
    return match[1] if match else ""


def is_companion(path: str) -> bool:
    """Whether it belongs beside shards: a label map, a dataset's metadata or a writer's marker."""
    return bool(_COMPANION.search(path))


def is_saved_shard(path: str) -> bool:
    """Whether a record's meaning depends on its position in the file."""
    return bool(SAVED_SHARD.search(path))


def containing(pattern: re.Pattern[str], paths: Iterable[str]) -> set[str]:
    """The paths in which a match starts.

    Many are searched as one text with NULs between them, which is many times faster than singly.
    """
    found, rest = set[str](), iter(paths)
    while some := list(islice(rest, _SEARCHED_AT_ONCE)):
        text = "\0" + "\0".join(some) + "\0"
        places = (match.start() for match in pattern.finditer(text))
        found |= {text[text.rfind("\0", 0, at) + 1 : text.find("\0", at)] for at in places}
    return found
