"""What a file's name suggests. Content decides what a file is; names only group and explain."""

import re

_COMPRESSED = r"(?:\.(?:gz|gzip|z|zz|zlib|deflate|snappy|sz|zst|zstd|bz2|xz|lz4))?"
_SHARD = re.compile(rf"(?:\.(?:tfrecords?|tfrec|record)|-\d+-of-\d+){_COMPRESSED}\Z", re.I)
_CHECKPOINT = re.compile(r"\.data-\d{5}-of-\d{5}\Z")
_SERIES = re.compile(r"(.*-)([0-9]{1,9})(-of-([0-9]{1,9})(?![0-9]).*)", re.I | re.S)
_DIGITS = re.compile(r"[0-9]+")
_DOWNLOAD_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".gstmp", ".incomplete")

OFFSET_INDEX_SUFFIXES = (".idx", ".index", ".tfindex")


def split(path: str) -> tuple[str, str]:
    """The folder and name of a relative path. The top folder is ""."""
    folder, _, name = path.rpartition("/")
    return folder, name


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def is_shard_name(path: str) -> bool:
    # The weights in a TensorFlow checkpoint are named like a series, and hold no records.
    return bool(_SHARD.search(path)) and not _CHECKPOINT.search(path)


def is_partial_download(path: str) -> bool:
    return path.endswith(_DOWNLOAD_SUFFIXES)


def set_of(path: str) -> str:
    """The set that a shard belongs to: its path, with # for each number in its name."""
    cut = path.rfind("/") + 1
    return path[:cut] + _DIGITS.sub("#", path[cut:])


def place_in_series(name: str) -> tuple[str, str, str, str] | None:
    """For `train-00003-of-00010.gz`: ("train-", "00003", "-of-00010.gz", "00010")."""
    match = _SERIES.fullmatch(name)
    return (
        (match[1], match[2], match[3], match[4])
        if match and not is_partial_download(name)
        else None
    )
