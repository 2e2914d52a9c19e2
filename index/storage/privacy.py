"""Keeps a published index from showing the content of a shard to those who can't read the shard.

Parity shows some of a shard's bytes, and so does a patch. The whole CRC of a short record is enough
to guess it. So a shard that is more private than the index is published with none of them.
"""

import os
from collections.abc import Hashable, Iterable
from functools import cache

from tfrecordfs.index.records.framing import HEADER, claimed_length
from tfrecordfs.index.records.patches import Patch
from tfrecordfs.index.sources.gates import PASS, READ, folders_above, gate
from tfrecordfs.index.sources.tree import Tree

from .rows import Row

HOW_TO_SHARE = "publish into a folder with the same owner, group and restrictions"


def more_private(tree: Tree, rows: Iterable[Row], index: str) -> set[str]:
    """The shards that someone who can read the file `index` may be unable to read.

    A folder that holds them both does not vouch for any other gate, because an index gets copied.
    """
    gate_of = cache(lambda folder: gate(tree.reach(folder), PASS))
    above_index, own = set(folders_above(index)), gate(index, READ)

    @cache
    def gates_for(folder: str) -> tuple[set[Hashable], set[Hashable]]:
        """The gates that only a shard in a folder has above it, and those that the index has."""
        above = {folder, *folders_above(folder)}
        return {*map(gate_of, above - above_index)}, {None, own, *map(gate_of, above_index - above)}

    def is_private(path: str) -> bool:
        try:
            shards, allowed = gates_for(os.path.dirname(real := tree.real(path)))
            return not {gate(tree.reach(real), READ), *shards} <= allowed
        except OSError:
            return True

    return {row.path for row in rows if row.records and is_private(row.path)}


def shows_content(patch: Patch) -> bool:
    """A header only gives a length, and the index has a byte of each record in any case."""
    is_header = len(patch.data) == HEADER and claimed_length(patch.data) is not None
    return len(patch.data) > 1 and not is_header
