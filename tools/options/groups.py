"""The options that commands share. Each is defined once, so it means the same everywhere.

Each can also be set by a variable: `--max-loss` by TFRECORDFS_MAX_LOSS, and so on.
"""

import os
import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.text import quote

_YES = ("1", "true", "yes", "on")


def _number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and low <= int(text) <= high):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def _percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) <= 100:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100, such as 0.5")


def _duration(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd]?)", text)):
        raise ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m or 2h")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2], 1)


def _function(text: str) -> str:
    path, _, name = text.rpartition(":")
    if not (path and name.isidentifier()):
        raise ArgumentTypeError(f"{text!r} is not FILE:FUNCTION, such as checks.py:parse")
    return text


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host:
        raise ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9464")
    return host.strip("[]"), _number(0, 65535)(port)


class _OneFunction(Action):
    """Other checks can be repeated, so a second function must not silently replace the first."""

    def __call__(self, _: object, found: Namespace, value: object, flag: str | None = None) -> None:
        if getattr(found, self.dest) not in (None, value):
            raise ArgumentError(self, "it takes one function, so write one that calls the others")
        setattr(found, self.dest, value)


class Option(NamedTuple):
    flag: str
    value: str | tuple[str, ...] | None  # its name in the help, or its choices; None for a switch
    help: str
    parse: Callable[[str], object] = str
    repeats: bool = False
    action: str | type[Action] = "store"

    @property
    def name(self) -> str:
        return self.flag[2:].replace("-", "_")

    def add_to(self, add: Callable[..., object]) -> None:
        if self.value is None:
            add(self.flag, action="store_true", default=None, help=self.help)
        elif isinstance(self.value, tuple):
            add(self.flag, choices=self.value, help=self.help)
        else:
            action = "append" if self.repeats else self.action
            add(self.flag, metavar=self.value, type=self.parse, action=action, help=self.help)

    def convert(self, origin: str, text: str) -> object:
        """One value that comes from a variable or a keyword argument, named `origin`."""
        choices = self.value or (*_YES, "0", "false", "no", "off")
        try:
            if isinstance(choices, str):
                return self.parse(text)
            if text.lower() not in choices:
                raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        except ArgumentTypeError as error:
            raise UsageError(origin, str(error), "Correct it, or leave it unset.") from None
        return text.lower() if self.value else text.lower() in _YES

    def from_keyword(self, value: object) -> object:
        """The value of a keyword argument. A repeatable option takes one value or several."""
        if value is None or self.value is None:
            return None if value is None else bool(value)
        if not self.repeats:
            return self.convert(self.name, str(value))
        several = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return [self.convert(self.name, str(each)) for each in several]

    def from_environment(self) -> object:
        variable = f"TFRECORDFS_{self.name.upper()}"
        if not (text := os.environ.get(variable)):
            return None
        if self.repeats:
            values = re.split(":(?!//)", text)  # a URL stays whole, to be refused as one
            return [self.convert(variable, each) for each in values if each]
        return self.convert(variable, text)


class Group(NamedTuple):
    title: str
    options: tuple[Option, ...]

    def without(self, *flags: str) -> "Group":
        return Group(self.title, tuple(each for each in self.options if each.flag not in flags))


INDEXING = Group(
    "indexing",
    (
        Option("--index", "DIR", "keep the index here, not in the cache folder"),
        Option(
            "--jobs", "N", "workers to scan with (default: all allowed cores)", _number(1, 1024)
        ),
        Option("--exclude", "GLOB", "leave out matching paths or names; repeatable", repeats=True),
        Option("--rescan", None, "read every file again, least recently verified first"),
        Option("--time-budget", "TIME", "start no rescan after this long, such as 30m", _duration),
        Option("--accept-changes", None, "shards that have shrunk were meant to, and are no loss"),
        Option("--scheduler", "ADDRESS", "scan on this Dask cluster"),
        Option("--frozen", None, "use a published --index as it is, and never write to it"),
    ),
)
LIMITS = Group(
    "limits (exit code 3)",
    (
        Option("--max-loss", "PERCENT", "fail if more of the shards' bytes is lost", _percent),
        Option(
            "--exact",
            "GLOB",
            "matching shards may lose nothing, and get no stand-ins; repeatable",
            repeats=True,
        ),
        Option("--allow-empty", None, "accept a set, or a source, with no records"),
    ),
)
CHECKS = Group(
    "content checks",
    (
        Option(
            "--check-schema",
            None,
            "drop records whose keys, types, lengths or image format differ from 95%% of their set",
        ),
        Option(
            "--check-with",
            "FILE:FUNCTION",
            "drop records for which your Python function raises or returns False",
            _function,
            action=_OneFunction,
        ),
        Option(
            "--check-timeout",
            "TIME",
            "how long that function may take for one record (default: 30s)",
            _duration,
        ),
        Option(
            "--check-example",
            None,
            "drop records that are no Example or SequenceExample; this and the next two need "
            "TensorFlow",
        ),
        Option("--require-feature", "KEY", "drop records without KEY; repeatable", repeats=True),
        Option(
            "--check-image",
            "KEY",
            "drop records whose KEY won't decode; repeatable. It accepts any format that "
            "tf.io.decode_image does: to hold a set to one format, add --check-schema",
            repeats=True,
        ),
    ),
)
SERVING = Group(
    "what is served",
    (
        Option("--encoding", ("keep", "none", "gzip", "zlib"), "of every shard (default: keep)"),
        Option(
            "--other-files",
            ("auto", "unlisted", "show", "hide"),
            "files beside shards (default: auto, which lists all but strays)",
        ),
        Option("--replica", "DIR", "heal bad reads from this copy; repeatable", repeats=True),
        Option(
            "--on-damage",
            ("substitute", "fail"),
            "for a record that is damaged after indexing: serve a stand-in (default), or EIO",
        ),
    ),
)
MOUNTING = Group(
    "the mount",
    (
        Option(
            "--wait", "TIME", "how long to wait for a source that is out (default: 10m)", _duration
        ),
        Option(
            "--max-stand-ins",
            "PERCENT",
            "of a set's records (default: 1); each shard may always have a few",
            _percent,
        ),
        Option("--writes", "DIR", "let jobs write files in the view, and keep those in DIR"),
        Option("--noexec", None, "let no program in the mount be run"),
        Option("--allow-other", None, "let other users read what they may in the source"),
        Option("--binding", ("fusepy", "mfusepy"), "default: mfusepy where libfuse 3 is present"),
        Option("--metrics", "HOST:PORT", "serve Prometheus metrics", _address),
        Option("--log", "FILE", "the daemon's log (default: in the cache folder)"),
        Option(
            "--read-ahead",
            "KIB",
            "the kernel's read-ahead, which only root can set (default: 1024; 0 leaves it alone)",
            _number(0, 1 << 20),
        ),
    ),
)
RUNNING = Group(
    "the command",
    (
        Option(
            "--in-place", None, "it sees the view at the source's own path, and can write there"
        ),
        Option("--at", "DIR", "mount here, for a path that is the same each time"),
        Option("--receipt", "FILE", "write what it was served, lost and saw twice, as JSON"),
        Option("--no-preload", None, "it reads through FUSE only, and not in its own process"),
    ),
)
REPLICAS = Group(
    "other copies",
    (Option("--replica", "DIR", "say what `repair` could get from it; repeatable", repeats=True),),
)
EXPECTATIONS = Group(
    "what should be there",
    (
        Option("--against", "INDEX", "the shards of this published index, and no others"),
        Option("--expect-records", "N", "this many records, in all", _number(0, 1 << 62)),
        Option("--allow-empty", None, "shards that are empty were meant to be"),
    ),
)
REPAIRING = Group(
    "the repair",
    (
        Option("--from", "DIR", "another copy of the source; repeatable", repeats=True),
        Option("--keep", "DIR", "keep the damaged originals here (default: beside the source)"),
    ),
)
_GROUPS = (
    INDEXING,
    LIMITS,
    CHECKS,
    SERVING,
    MOUNTING,
    RUNNING,
    EXPECTATIONS.without("--allow-empty"),
    REPAIRING,
)
ALL = tuple(option for group in _GROUPS for option in group.options)


def add_groups(parser: ArgumentParser, groups: tuple[Group, ...]) -> None:
    for group in groups:
        section = parser.add_argument_group(group.title)
        for option in group.options:
            option.add_to(section.add_argument)


def complete(args: Namespace) -> None:
    """Fill in, from the environment, the options that the command takes and was not given."""
    for option in ALL:
        if option.name in args and getattr(args, option.name) is None:
            setattr(args, option.name, option.from_environment())


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """Options, by their names in Python, as one would type them."""
    flags = []
    for name, setting in settings.items():
        flag = "--" + name.replace("_", "-").replace("replicas", "replica")
        for value in setting if isinstance(setting, list | tuple) else [setting]:
            if value is True:
                flags.append(flag)
            elif value is not None and value is not False:
                word = quote(str(value))
                flags.append(flag + ("=" if word.startswith(("-", "'-", "$'-")) else " ") + word)
    return flags
