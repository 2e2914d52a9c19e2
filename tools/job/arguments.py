"""The paths in a command line: taking out the strays, and leading the shards to an export.

The user's shell has expanded `data/train*`, and all that is left of that glob is a row of paths in
the shell's order. A path in it that is no shard is taken for a stray if some glob matches both it
and the nearest shard, and all that this glob matches is in the row. Paths that were typed by hand
seldom pass that test.
"""

import locale
import logging
import os
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache
from glob import iglob
from typing import NamedTuple

from tfrecordfs.index.base.paths import split, within
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.judge.names import is_companion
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
    position: int
    word: str
    folder: str  # a path that opens it, beneath any mount of ours
    name: str
    is_shard: bool


def without_strays(command: list[str], view: View) -> tuple[list[str], list[str]]:
    """The command, and the words that were taken out."""
    with suppress(locale.Error):
        locale.setlocale(locale.LC_COLLATE, "")
    names_in = cache(os.listdir)
    rows = _rows(_paths(command, view))
    strays = {position for row in rows for position in _strays(row, command, names_in)}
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


def _paths(command: list[str], view: View) -> Iterator[_Path]:
    """The arguments that name something in the source."""
    rows, inside, locate = (
        view.contents.catalog.rows,
        _finder(view),
        cache(view.tree.locate),
    )
    for position, word in enumerate(command[1:], 1):
        if not word.startswith("-") and (path := inside(word)):
            folder, name = split(path)
            with suppress(OSError):
                os.lstat(os.path.join(place := locate(folder), name))
                row = rows.get(path)
                yield _Path(position, word, place, name, bool(row and row.is_shard))


def _rows(paths: Iterable[_Path]) -> Iterator[list[_Path]]:
    row: list[_Path] = []
    for path in paths:
        if row and not (path.position == row[-1].position + 1 and _are_in_order(row[-1], path)):
            yield row
            row = []
        row.append(path)
    yield row


def _strays(
    row: list[_Path], command: list[str], names_in: Callable[[str], list[str]]
) -> Iterator[int]:
    shards = [path for path in row if path.is_shard]
    present = {(path.folder, path.name) for path in row}

    @cache
    def is_all_there(folder: str, glob: re.Pattern[str]) -> bool:
        return all((folder, name) in present for name in filter(glob.match, names_in(folder)))

    for path in row:
        if path.is_shard:
            continue
        nearest = shards[max(0, (after := bisect(shards, path)) - 1) : after + 1]
        globs = (glob for shard in nearest for glob in _globs_for(path.name, shard.name))
        if any(is_all_there(path.folder, glob) for glob in globs):
            if not (part := _part_of(path, row, command[path.position - 1])):
                yield path.position
            else:
                said = "%s is no shard, but it stays among the arguments, because it may be %s."
                log.warning(said, quote(path.word), part)


def _part_of(path: _Path, row: list[_Path], before: str) -> str:
    """What a path may be meant as, if it may have been typed although a glob would match it."""
    if path is row[0] and before.startswith("-") and "=" not in before:
        return "" if _OPTION_FOR_SHARDS.match(before) else f"the value of {quote(before)}"
    if path is row[0] and path.name.endswith(_SCRIPTS) and not before.endswith(_SCRIPTS):
        return "the script"
    if path in (row[0], row[-1]) and os.path.isdir(os.path.join(path.folder, path.name)):
        return "a folder for the command's output"
    is_one_of_two = len(row) == 2 and is_companion(path.name) and not path.name.startswith("_")
    return "a label map or metadata" if is_one_of_two else ""


def _are_in_order(one: _Path, other: _Path) -> bool:
    """As a shell sorts them, with or without the locale."""
    return one.word < other.word or locale.strcoll(one.word, other.word) < 0


def _globs_for(one: str, other: str) -> Iterator[re.Pattern[str]]:
    """The narrowest globs of the forms `start*end` and `*middle*` that match two names."""
    start = os.path.commonprefix([one, other])
    end = os.path.commonprefix([one[len(start) :][::-1], other[len(start) :][::-1]])[::-1]
    at, _, size = SequenceMatcher(None, one, other, autojunk=False).find_longest_match()
    no_dot = "" if one.startswith(".") else r"(?!\.)"  # `*` does not match such names
    yield re.compile(rf"{no_dot}{re.escape(start)}.*{re.escape(end)}\Z", re.S)
    if size > 3:
        yield re.compile(rf"{no_dot}.*{re.escape(one[at : at + size])}", re.S)
