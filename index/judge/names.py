"""What the name of one file suggests. `roles` weighs that against its content and its fellows."""

import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tfrecordfs.index.base.paths import DRAFT, join, split

# Shards

_COMPRESSED = r"(?:\.(?:gz|gzip|z|zz|zlib|deflate|snappy|sz|zst|zstd|bz2|xz|lz4))?"
_EXTENSION = r"\.(?:tf_?records?|tfrec|record)"
_SHARD = re.compile(rf"(?:{_EXTENSION}|-\d+-of-\d+){_COMPRESSED}\Z", re.I)
_SAYS_TFRECORD = re.compile(rf"{_EXTENSION}[^/]*\Z", re.I)
# TFDS names the shards of its other formats as a series too, and TensorFlow a model's weights.
_OTHER_FORMAT = re.compile(r"\.(?:array_record|parquet|riegeli)-\d+-of-\d+\Z")
_WEIGHTS = re.compile(r"\.(?:data|ckpt(?:-\d+)?)-\d{5}-of-\d{5}\Z")
_FIRST_WORD = re.compile(r"[^\W\d_]+|\d|.", re.S)


def is_shard_name(path: str) -> bool:
    return bool(_SHARD.search(path)) and not (names_weights(path) or names_other_format(path))


def says_tfrecord(path: str) -> bool:
    """Whether the name gives the format, and not only a place in a series."""
    return bool(_SAYS_TFRECORD.search(path))


def names_other_format(path: str) -> bool:
    return bool(_OTHER_FORMAT.search(path))


def names_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(path))


def without_compression(path: str) -> str:
    return re.sub(rf"{_COMPRESSED}\Z", "", path, flags=re.I)


def extension_of(path: str) -> str:
    return os.path.splitext(without_compression(path))[1]


def first_word(name: str) -> str:
    """How the shortest glob that people write for a shard starts."""
    match = _FIRST_WORD.match(name)
    return match[0] if match else ""


def matches_glob(name: str, first_words: Iterable[str]) -> bool:
    """Whether `*.tfrecord*` or `*.record` would match it, or a glob such as `train*`."""
    is_named_so = ".tfrec" in name.lower().replace(".tf_", ".tf") or is_shard_name(name)
    return is_named_so or name.startswith(tuple(first_words))


# Saved datasets, which have a record for each tensor of an element

SAVED_METADATA = "snapshot.metadata"
_SAVED = re.compile(r"\d{8}\.snapshot|chunk_\d+_\d+_\d+")
_SAVED_FOLDER = re.compile(r"\d{8}\.shard")


def may_be_saved(path: str) -> bool:
    """Whether `Dataset.save` or `snapshot` gives a file this name. Its folder must confirm that."""
    return bool(_SAVED.fullmatch(path, path.rfind("/") + 1))


def is_in_saved_folder(path: str) -> bool:
    return bool(_SAVED_FOLDER.fullmatch(split(split(path)[0])[1]))


# Logs


def is_log(path: str) -> bool:
    """TensorBoard's event files are made of records, but are no training data."""
    return path.rfind(".tfevents.") > path.rfind("/") and not is_shard_name(path)


# Sidecars, and the other files that lie beside shards

TFDS_INFO, TFDS_FEATURES = "dataset_info.json", "features.json"
_OFFSET_INDEX = (".idx", ".index", ".tfindex")
_METADATA = re.compile(
    r"(?:dataset_info|features|metadata)\.json|snapshot\.metadata|dataset_spec\.pb"
    r"|.*(?:\.pbtxt|label.*\.(?:txt|json|csv))",
    re.I | re.S,
)
_OF_SYSTEMS = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.nfs[0-9a-f]+", re.S)
_OF_HADOOP = re.compile(r"\..+\.crc|_SUCCESS|_(started|committed)_\d+|.+_\$folder\$", re.S)
_CHECKPOINT_OR_MODULE = re.compile(
    r".*(checkpoint|ckpt).*|graph\.pbtxt|.*\.data-\d{5}-of-\d{5}"
    r"|.*\.(index|meta|lockfile|h5|hdf5|keras|pt|pth|safetensors|py|pyc|so)",
    re.S,
)


def is_metadata(name: str) -> bool:
    """A label map, or a dataset's description of itself."""
    return bool(_METADATA.fullmatch(name))


def is_offset_index(path: str) -> bool:
    return path.lower().endswith(_OFFSET_INDEX)


def is_npz(path: str) -> bool:
    return path.lower().endswith(".npz")


def stems_of(name: str) -> set[str]:
    """What the offset index of a shard may be called, without its ending."""
    shorter = os.path.splitext(name)[0]
    return {name, shorter, os.path.splitext(shorter)[0], name.replace(".tfrecord", "")}


def checksum_files(paths: Iterable[str]) -> dict[str, str]:
    """Each of Hadoop's `.NAME.crc` files, with the path of NAME."""
    found = (split(path) for path in paths if path.endswith(".crc"))
    return {join(at, name): join(at, name[1:-4]) for at, name in found if is_of_hadoop(name)}


def is_web_page(path: str) -> bool:
    return ".htm" in split(path)[1].lower()


def is_of_hadoop(path: str) -> bool:
    """A checksum file or a marker, which Hadoop and Spark put beside the shards on purpose."""
    return bool(_OF_HADOOP.fullmatch(split(path)[1]))


def is_litter(name: str) -> bool:
    return bool(_OF_SYSTEMS.fullmatch(name)) or is_of_hadoop(name)


def is_found_by_listing(name: str) -> bool:
    """TensorFlow finds checkpoints and logs by listing their folder, as Python finds modules."""
    is_one = is_log(name) or _CHECKPOINT_OR_MODULE.fullmatch(name)
    return bool(is_one) and not (is_litter(name) or is_shard_name(name))


# What a download or a writer leaves behind

_ENDINGS = "part|partial|filepart|crdownload|download|gstmp|gztmp|incomplete|_COPYING_"
_PARTIAL = re.compile(rf"\.(?:{_ENDINGS})\Z")
# Each gives the finished file's name as its first group. With that file there, nothing more is
# needed of a name, so these may be loose.
_UNFINISHED = [
    re.compile(pattern, re.S)
    for pattern in (
        rf"(.+)\.(?:{_ENDINGS}|tmp|temp)",
        r"(.+)_\.g[sz]tmp",  # gsutil and gcloud
        r"(.+)\.[0-9a-z]{8}\.partial",  # rclone
        r"(.+)[0-9a-z_]{8}\.part",  # gdown
        r"(.+)\.(?=[0-9]*[a-fA-F])[0-9a-fA-F]{8}",  # the AWS command line
        r"\.(.+)\.[0-9a-zA-Z]{6}",  # rsync
        r"\.azDownload-[0-9a-f-]{36}-(.+)",
    )
]
_DRAFT = re.compile(rf"{re.escape(DRAFT)}|incomplete\.[0-9a-f]{{32}}\.")  # ours, and TFDS's
# Only names with one of these signs are tried against all the patterns above.
_SIGNS = re.compile(rf"\.(?:(?<![^/]\.)|(?<=incomplete\.)|(?:{_ENDINGS}|te?mp|[0-9a-fA-F]{{8}})\Z)")
_TEMPORARY_FOLDER = re.compile(
    r"_temporary|\.(spark|hive)-staging.*|_staging|beam-temp-.+|\.temp-beam.*"
    r"|incomplete\..+|.+\.incomplete[0-9A-Za-z_]{4,}|\.rsync-partial|\.~tmp~",
    re.S,
)
_BACKUP = re.compile(r"(.+)(?:\.(?:bak|backup|old|orig)|~)", re.S)


def is_partial_download(path: str) -> bool:
    return bool(_PARTIAL.search(path))


def is_draft(path: str) -> bool:
    """Whether its writer will rename it when it is finished."""
    return bool(_DRAFT.match(split(path)[1]))


def finished_names(path: str) -> list[str]:
    """The files of which this may be an unfinished download."""
    folder, name = split(path)
    matches = (pattern.fullmatch(name) for pattern in _UNFINISHED)
    return [join(folder, match[1]) for match in matches if match]


def unfinished_among(paths: Collection[str]) -> set[str]:
    """The drafts, and the unfinished downloads whose finished files are there too."""
    return {
        path
        for path in filter(_SIGNS.search, paths)
        if is_draft(path) or any(name in paths for name in finished_names(path))
    }


def is_temporary_folder(path: str) -> bool:
    """Whether Spark, Hadoop, Beam, TFDS or rsync keeps unfinished output in it."""
    return bool(_TEMPORARY_FOLDER.fullmatch(split(path)[1]))


def backed_up(path: str) -> str:
    """The file of which this is named as a backup, or ""."""
    match = _BACKUP.fullmatch(path)
    return match[1] if match else ""


class Hint(NamedTuple):
    """All that a scan may know of a file's name. It decides how hard to look, and for what."""

    is_shard: bool
    is_gzip: bool
    is_offset_index: bool
    is_unfinished: bool


def hint_for(path: str) -> Hint:
    is_gzip = path.lower().endswith(".gz")
    return Hint(is_shard_name(path), is_gzip, is_offset_index(path), is_partial_download(path))
