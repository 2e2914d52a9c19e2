"""Keeps a published index from showing the content of a shard to those who can't read the shard.

Parity shows some of a shard's bytes, and so does a patch. The whole CRC of a short record is enough
to guess it. So a shard that is more private than the index is published with none of them.
"""

import os
from collections.abc import Iterable
from functools import cache

from tfrecordfs.index.records.framing import HEADER, claimed_length
from tfrecordfs.index.records.patches import Patch
from tfrecordfs.index.sources.gates import PASS, READ, Gate, folders_above, gate
from tfrecordfs.index.sources.tree import Tree

from .rows import Row

HOW_TO_SHARE = "publish into a folder that only you, or only the group of the shards, can enter"


def more_private(tree: Tree, rows: Iterable[Row], index: str) -> set[str]:
    """The shards that someone who can read the file `index` may be unable to read.

    A folder that holds them both does not vouch for any other gate, because an index gets copied.
    """
    gate_of = cache(lambda folder: gate(tree.reach(folder), PASS))
    above_index, own = set(folders_above(index)), gate(index, READ)

    @cache
    def gates_for(folder: str) -> tuple[set[Gate | None], set[Gate | None]]:
        """The gates that only a shard in a folder has above it, and those that the index has."""
        above = {folder, *folders_above(folder)}
        return {*map(gate_of, above - above_index)}, {own, *map(gate_of, above_index - above)}

    def is_private(path: str) -> bool:
        try:
            above, kept = gates_for(os.path.dirname(real := tree.real(path)))
            needed = filter(None, {gate(tree.reach(real), READ), *above})
            return not all(
                any(e.is_as_strict_as(one) for e in filter(None, kept)) for one in needed
            )
        except OSError:
            return True

    return {row.path for row in rows if row.records and is_private(row.path)}


def shows_content(patch: Patch) -> bool:
    """A header only gives a length, which the index has in any case."""
    return len(patch.data) != HEADER or claimed_length(patch.data) is None
