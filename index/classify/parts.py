"""Recognises the parts of a shard that was cut up with `split`, and never joined again."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

_MOST_DIFFERING = 3  # characters at the end of the names, as in `.aa` or `.001`


def parts_from(first: str, names: Sequence[str], size_of: Callable[[str], int | None]) -> list[str]:
    """The names of all the parts, if `first` is followed by files that look like the rest of it.

    `first` is a shard that starts well and is cut, and `names` are those of its folder, sorted.
    `size_of` gives None for any other file that starts with a record, since that is no later part.
    """
    stem, size = first[:-_MOST_DIFFERING], size_of(first)
    parts = [first]
    following = (names[at] for at in range(bisect_right(names, first), len(names)))
    for name in following:
        found = len(name) == len(first) and name.startswith(stem) and size_of(name)
        if not (found and size and found <= size):
            break
        parts.append(name)
        if found < size:  # only the last part is smaller
            break
    return parts if parts[1:] else []
