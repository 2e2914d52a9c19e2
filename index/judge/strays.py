"""Tells a stray from the other files that lie beside shards. It goes by names alone.

A *stray* is litter, or a file that the shortest usual glob for the shards would match. A view does
not list it, because a reader would take it for a shard.
"""

import re
from collections.abc import Collection

from .names import OFFSET_INDEX_SUFFIXES, is_companion, is_shard_name, resembles_shards

LOGS = "*.tfevents.*"  # the glob for TensorBoard's event files

_LITTER = re.compile(
    r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.nfs[0-9a-f]+"  # of systems
    r"|\..+\.crc|_SUCCESS|_(started|committed)_\d+|.+_\$folder\$",  # of Hadoop and Spark
    re.S,
)
_CHECKPOINT_OR_MODULE = re.compile(
    r".*(checkpoint|ckpt|\.tfevents\.).*|graph\.pbtxt|.*\.data-\d{5}-of-\d{5}"
    r"|.*\.(index|meta|lockfile|h5|hdf5|keras|pt|pth|safetensors|py|pyc|so)",
    re.S,
)


def is_stray(name: str, first_words: Collection[str]) -> bool:
    """For a file that is no shard. `first_words` start the globs for the shards beside it."""
    if _LITTER.fullmatch(name):
        return True
    if not (first_words and resembles_shards(name, first_words)):
        return False
    is_sidecar = name.lower().endswith(OFFSET_INDEX_SUFFIXES) or is_companion(name)
    return not (is_sidecar or is_found_by_listing(name))


def is_found_by_listing(name: str) -> bool:
    """TensorFlow finds checkpoints and logs by listing their folder, as Python finds modules."""
    if _LITTER.fullmatch(name) or is_shard_name(name):
        return False
    return bool(_CHECKPOINT_OR_MODULE.fullmatch(name))
