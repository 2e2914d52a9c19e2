"""Has the errors of the API speak of its keywords, where a command's speak of its options."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tfrecordfs.index.base.errors import Error
from tfrecordfs.tools.options.declared import OPTIONS
from tfrecordfs.tools.options.option import flag_for

_NAMES = {flag_for(name): name for name in OPTIONS}
_QUOTED = r"(?<!\w)\$?'(?:[^'\\]|\\.)*'(?!\w)"  # a user's text, which stays as it is
_SPOKEN_OF = re.compile(rf"`((?:{_QUOTED}|[^`])*)`|{_QUOTED}|(?<![\w/-])(--[a-z][a-z-]*)")
_CALLS = {"tfrecordfs report": "build_index()", "tfrecordfs reload": "Mount.reload()"}


@contextmanager
def in_python_terms() -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.cause, error.advice = (
            _SPOKEN_OF.sub(_reworded, e) for e in (error.cause, error.advice)
        )
        error.args = (error.path, error.cause, error.advice)[: len(error.args)]
        raise


def _reworded(found: re.Match[str]) -> str:
    words, flag = found.groups()
    if flag in _NAMES:
        return _NAMES[flag] + "=True" * (OPTIONS[_NAMES[flag]].value is None)
    if words and words.startswith("--") and "$'" not in words:
        with suppress(KeyError, ValueError, StopIteration):
            return f"`{_keywords(shlex.split(words))}`"
    return f"`{_CALLS[words]}`" if words in _CALLS else found[0]


def _keywords(words: list[str]) -> str:
    given: dict[str, object] = {}
    rest = iter(words)
    for word in rest:
        flag, _, value = word.partition("=")
        option = OPTIONS[name := _NAMES[flag]]
        parsed = True if option.value is None else option.parse(value or next(rest))
        earlier = given.get(name)
        given[name] = (
            [*(earlier if isinstance(earlier, list) else ()), parsed] if option.repeats else parsed
        )
    return ", ".join(f"{name}={value!r}" for name, value in given.items())
