"""The paths in a command line: taking out the strays, and leading the shards to an export.

The user's shell has expanded `data/train*` in the source, and the command should get what that
glob gives in the view. All that is left of the glob is a row of paths in the shell's order. So a
path that the view does not list is taken out if some glob matches both it and two shards, and all
that this glob matches is in the row. Paths that were typed by hand seldom pass that test.
"""

import locale
import logging
import os
import re
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, reduce
from glob import iglob
from itertools import pairwise
from typing import NamedTuple

from tfrecordfs.index.base.paths import join, split, within
from tfrecordfs.index.base.text import some_names
from tfrecordfs.vfs.view.view import View

log = logging.getLogger(__name__)

_SCRIPTS = (".py", ".sh", ".ipynb")
# The word after any other option is that option's own value, as in `--map labels.txt data/train*`.
_OPTION_FOR_SHARDS = re.compile(
    r"(?!.*(label|map|vocab|class|config|meta|info|split|dir|folder|out|log|ckpt))"
    r"(-[-dfi]$|.*(rec|data|input|file|shard|paths|pattern|train|val|test))",
    re.I,
)


class _Path(NamedTuple):
    position: int  # in the command
    folder: str  # from the top of the source
    name: str
    is_shard: bool


def without_strays(command: list[str], view: View) -> tuple[list[str], list[str]]:
    """The command, and the words that were taken out."""

    @cache
    def in_source(folder: str) -> set[str]:
        with suppress(OSError):
            return set(os.listdir(view.tree.locate(folder)))
        return set()

    @cache
    def in_view(folder: str) -> set[str]:
        """An excluded folder counts as listed, because that is where a job keeps its own files."""
        paths = {join(folder, name): name for name in in_source(folder)}
        excluded = filter(view.tree.excludes, paths)
        own = {paths[each] for each in excluded if os.path.isdir(view.tree.locate(each))}
        with suppress(FileNotFoundError):
            return own.union(view.contents.names(folder))
        return own

    strays, doubts = set(), []
    for row in _rows(command, view, in_source):
        is_one_shard = sum(path.is_shard for path in row) == 1
        for path in _from_globs(row, in_source):
            is_the_first = path is row[0] and _has_a_purpose(path.name, command[path.position - 1])
            if is_one_shard or is_the_first or path.name in in_view(path.folder):
                doubts.append(command[path.position])
            else:
                strays.add(path.position)
    if doubts:
        said = "No shard, but left in the arguments: %s. If a glob has added that, narrow the glob."
        log.warning(said, some_names(doubts))
    kept = [word for position, word in enumerate(command) if position not in strays]
    return kept, [command[position] for position in sorted(strays)]


def redirected(command: list[str], view: View, export: str) -> list[str] | None:
    """With each shard, and each quoted glob for shards, in `export`. None if there is neither."""
    rows, inside = view.contents.catalog.rows, _finder(view)

    def led(value: str) -> str:
        if "," in value and not os.path.exists(value):
            return ",".join(map(led, value.split(",")))
        paths = (inside(match) for match in ([value] if os.path.exists(value) else iglob(value)))
        is_for_shards = any((row := rows.get(path or "")) and row.is_shard for path in paths)
        return os.path.join(export, path) if is_for_shards and (path := inside(value)) else value

    words = command[:1]
    for word in command[1:]:
        value = word.partition("=")[2] if word.startswith("-") else word
        words.append(word.removesuffix(value) + led(value))
    return words if words != command else None


def _finder(view: View) -> Callable[[str], str | None]:
    """A function that gives a word's path from the top of the source, or None if it is outside."""
    root = view.tree.root

    @cache
    def of_folder(folder: str) -> str | None:
        """A link in the source may lead out of it, so only the start of the path is resolved."""
        inner = ""
        with suppress(OSError):  # the working folder may be gone
            outer = os.path.abspath(folder)
            while not within(real := os.path.realpath(outer), root) and outer != "/":
                outer, name = os.path.split(outer)
                inner = os.path.join(name, inner)
            if within(real, root):
                return os.path.join(os.path.relpath(real, root), inner)
        return None

    def inside(word: str) -> str | None:
        folder, name = os.path.split(word)
        above = of_folder(folder) if name else None
        return above and os.path.normpath(os.path.join(above, name))

    return inside


def _rows(
    command: list[str], view: View, in_source: Callable[[str], set[str]]
) -> Iterator[list[_Path]]:
    """The runs of arguments that name something in the source, and are sorted as by a shell."""
    with suppress(locale.Error):
        locale.setlocale(locale.LC_COLLATE, "")
    inside, row = _finder(view), list[_Path]()
    for position, (before, word) in enumerate(pairwise(command), 1):
        path = "" if word.startswith("-") else inside(word) or ""
        folder, name = split(path)
        is_there = path and name in in_source(folder)
        if row and not (is_there and (before < word or locale.strcoll(before, word) < 0)):
            yield row
            row = []
        if is_there:
            found = view.contents.catalog.rows.get(path)
            row.append(_Path(position, folder, name, bool(found and found.is_shard)))
    yield row


def _from_globs(row: list[_Path], in_source: Callable[[str], set[str]]) -> Iterator[_Path]:
    """The paths of a row that are no shards, and that a glob for its shards may have given."""
    if not (shards := [path for path in row if path.is_shard]):
        return
    given = {(path.folder, path.name) for path in row}

    @cache
    def is_all_there(folder: str, glob: re.Pattern[str]) -> bool:
        return all((folder, name) in given for name in filter(glob.match, in_source(folder)))

    for path in (each for each in row if not each.is_shard):
        after = bisect(shards, path)
        # One glob usually explains the whole row. Where several have made it, its shards are near.
        for pair in (shards[0], shards[-1]), *pairwise(shards[max(0, after - 2) : after + 2]):
            globs = _globs_for([path.name, *(shard.name for shard in pair)])
            folders = {path.folder, *(shard.folder for shard in pair)}
            if any(all(is_all_there(each, glob) for each in folders) for glob in globs):
                yield path
                break


def _globs_for(names: list[str]) -> Iterator[re.Pattern[str]]:
    """The narrowest globs of the forms `start*end` and `*middle*` that match some names."""

    def shared(one: str, other: str) -> str:
        at, _, size = SequenceMatcher(None, one, other, autojunk=False).find_longest_match()
        return one[at : at + size]

    start = os.path.commonprefix(names)
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
    no_dot = "" if names[0].startswith(".") else r"(?!\.)"  # `*` does not match such names
    yield re.compile(rf"{no_dot}{re.escape(start)}.*{re.escape(end)}\Z", re.S)
    if len(middle := reduce(shared, names)) > 3:
        yield re.compile(rf"{no_dot}.*{re.escape(middle)}", re.S)


def _has_a_purpose(name: str, before: str) -> bool:
    """Whether the first path of a row may be the script, or the value of an option."""
    if before.startswith("-") and "=" not in before:
        return not _OPTION_FOR_SHARDS.match(before)
    return name.endswith(_SCRIPTS) and not before.endswith(_SCRIPTS)
