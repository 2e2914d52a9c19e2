"""What a file's name suggests. Content decides what a file is; names only explain."""

import re
from collections.abc import Collection
from itertools import compress, repeat

_COMPRESSED = r"(?:\.(?:gz|gzip|z|zz|zlib|deflate|snappy|sz|zst|zstd|bz2|xz|lz4))?"
_SHARD = re.compile(rf"(?:\.(?:tfrecords?|tfrec|record)|-\d+-of-\d+){_COMPRESSED}\Z", re.I)
_CHECKPOINT = re.compile(r"\.data-\d{5}-of-\d{5}\Z")
_DOWNLOAD_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".gstmp", ".incomplete")

OFFSET_INDEX_SUFFIXES = (".idx", ".index", ".tfindex")


def is_shard_name(path: str) -> bool:
    # The weights in a TensorFlow checkpoint are named like a series, and hold no records.
    return bool(_SHARD.search(path)) and not _CHECKPOINT.search(path)


def is_partial_download(path: str) -> bool:
    return path.endswith(_DOWNLOAD_SUFFIXES)


def finished_name(path: str) -> str:
    """What a partial download will be called."""
    return path.rpartition(".")[0]


def download_copies(paths: Collection[str]) -> set[str]:
    """The partial downloads whose finished files are there too."""
    partial = compress(paths, map(str.endswith, paths, repeat(_DOWNLOAD_SUFFIXES)))
    return {path for path in partial if finished_name(path) in paths}
