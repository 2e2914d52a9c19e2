"""What an option is, and how its value is read from a flag, a variable or a keyword argument.

All three go through the same parser, so a value is accepted or refused alike on every route.
"""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.paths import refuse_url
from tfrecordfs.index.base.text import quote

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Option(NamedTuple):
    help: str
    value: str | tuple[str, ...] | None = None  # its name in the help, or choices; None: a switch
    parse: Callable[[str], object] = str
    repeats: bool = False

    def from_keyword(self, name: str, value: object) -> object:
        """A repeatable option takes one value or several."""
        if self.value is None:
            return bool(value)
        if not self.repeats:
            return self._convert(name, str(value))
        several = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return [self._convert(name, str(each)) for each in several]

    def from_environment(self, name: str) -> object:
        variable = f"TFRECORDFS_{name.rstrip('_').upper()}"
        if not (text := os.environ.get(variable)):
            return None
        if self.repeats:
            values = re.split(":(?!//)", text)  # a URL stays whole, to be refused as one
            return [self._convert(variable, each) for each in values if each]
        return self._convert(variable, text)

    def _convert(self, origin: str, text: str) -> object:
        choices = self.value or _YES + _NO
        try:
            if isinstance(choices, str):
                return self.parse(text)
            if text.lower() not in choices:
                raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        except ArgumentTypeError as error:
            raise UsageError(origin, str(error), "Correct it, or leave it unset.") from None
        return text.lower() if self.value else text.lower() in _YES


def flag_for(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Options, by their names in Python, as one would type them."""
    flags = []
    for name, setting in values.items():
        for value in setting if isinstance(setting, list | tuple) else [setting]:
            if value is True:
                flags.append(flag_for(name))
            elif value is not None and value is not False:
                joint = "=" if str(value).startswith("-") else " "
                flags.append(flag_for(name) + joint + quote(str(value)))
    return flags


def path(text: str) -> str:
    refuse_url(text)
    return text


def number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and low <= int(text) <= high):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) <= 100:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100, such as 0.5")


def duration(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd]?)", text)):
        raise ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m or 2h")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2], 1)


def function(text: str) -> str:
    file, _, name = text.rpartition(":")
    if not (file and name.isidentifier()):
        raise ArgumentTypeError(f"{text!r} is not FILE:FUNCTION, such as checks.py:parse")
    return text


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host:
        raise ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9464")
    return host.strip("[]"), number(0, 65535)(port)
