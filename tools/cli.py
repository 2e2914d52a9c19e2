"""Runs the command that the command line names, and turns what it raises into an exit code.

Start-up time counts, so a command's module is imported only when it is the one to run.
"""

import io
import logging
import os
import signal
import sys
from argparse import Namespace
from importlib import import_module
from typing import Any, NoReturn

from tfrecordfs import __version__
from tfrecordfs.index.base.errors import Error, UsageError, cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.tools.options.declared import OPTIONS
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.options.usage import COMMANDS, build_parser
from tfrecordfs.tools.output.terminal import tell

# The modules in `commands` that have several. Every other command has a module of its own name.
_MODULES = dict.fromkeys(("index", "report", "publish"), "indexing")
_MODULES |= dict.fromkeys(("mount", "status", "reload", "unmount"), "mounting")
_MODULES |= dict.fromkeys(("completion", "service"), "install")


class _Plain(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def _unknown_command(name: str) -> UsageError:
    from difflib import get_close_matches

    advice = "`tfrecordfs --help` lists the commands."
    if close := get_close_matches(name.lower(), COMMANDS, 1):
        advice = f"Did you mean `tfrecordfs {close[0]}`?"
    elif os.path.exists(name):
        advice = f"Did you mean `tfrecordfs report {quote(name)}`?"
    return UsageError(name, "there is no such command", advice)


def dispatch(argv: list[str]) -> int:
    name = next((word for word in argv if not word.startswith("-")), None)
    if name is not None and name not in COMMANDS and not {"-h", "--help"} & set(argv):
        if argv[0] != name and (meant := next(filter(COMMANDS.__contains__, argv), None)):
            raise UsageError(argv[0], "options go after the command", f"Put `{meant}` first.")
        raise _unknown_command(name)
    cut = argv.index("--") if name == "run" and "--" in argv else len(argv)
    parser = build_parser(name if name in COMMANDS else None)
    if name == "run" and not argv[cut + 1 :]:
        known, unknown = parser.parse_known_args(argv[:cut])
        if unknown and unknown[0].startswith("-") and not known.source[1:]:
            parser.parse_args(argv[:cut])  # which names the wrong option
        example = "For example: tfrecordfs run --in-place data -- python train.py"
        raise UsageError(None, "there is no command after --", example)
    args = parser.parse_args(argv[:cut])
    args.child = argv[cut + 1 :]
    if args.version:
        from tfrecordfs.index.records.loops import CRC_ENGINE, NATIVE

        scanner = "C extension" if NATIVE else "pure Python"
        print(f"tfrecordfs {__version__} (scanner: {scanner}, CRC: {CRC_ENGINE})")
        return 0
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    settings = _settings(args)
    logger = logging.getLogger("tfrecordfs")
    logger.addHandler(_Plain())
    logger.setLevel("ERROR" if settings.quiet else "DEBUG" if settings.verbose else "WARNING")
    module = import_module(f"{__package__}.commands.{_MODULES.get(args.command, args.command)}")
    return getattr(module, args.command)(args, settings) or 0


def _settings(args: Namespace) -> Settings:
    """An option that the command takes, and was not given, may come from the environment."""
    given: dict[str, object] = {name: name in args for name in ("quiet", "verbose")}
    for name in filter(args.__contains__, OPTIONS):
        flag = getattr(args, name)
        given |= {name: OPTIONS[name].from_environment(name) if flag is None else flag}
    return Settings().but(**given)


class _Output(io.FileIO):
    """A reader that leaves, as `head` does, changes neither our work nor our exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _standard_streams() -> None:
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # stand in for any that are closed
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Output(fd, "w", closefd=False)),
            getattr(usual, "encoding", None),
            "backslashreplace",
            line_buffering=fd == 2,
        )
        for fd, usual in ((1, sys.stdout), (2, sys.stderr))
    )


def main(argv: list[str] | None = None) -> NoReturn:
    _standard_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it came ignored, we could not wait
    try:
        try:
            code = dispatch(sys.argv[1:] if argv is None else argv)
        finally:
            sys.stdout.flush()
    except Error as error:
        tell(str(error))
        code = error.exit_code
    except KeyboardInterrupt:
        tell("interrupted; what was indexed so far is kept.")
        code = 128 + signal.SIGINT
    except MemoryError:
        advice = "Raise the limit, or lower --jobs. What was indexed so far is kept."
        tell(f"out of memory. {advice}")
        code = 1
    except OSError as error:
        subject = f"{quote(os.fsdecode(error.filename))}: " if error.filename else ""
        advice = "Put that right, and run the command again."
        tell(f"{subject}{cause_of(error)}. {advice}")
        code = 1
    finish(code)


def finish(code: int) -> NoReturn:
    """Exit at once. There is nothing left to save, and freeing a large catalog takes time."""
    sys.stderr.flush()
    os._exit(code)
