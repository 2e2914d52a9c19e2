"""The commands with their operands, switches and help, and the parser that is built from them."""

import os
import sys
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from typing import NamedTuple, NoReturn

from tfrecordfs.tools.options import groups as options
from tfrecordfs.tools.output.terminal import Terminal, wrap

from .groups import (
    CHECKS,
    EXPECTATIONS,
    INDEXING,
    LIMITS,
    MOUNTING,
    REPAIRING,
    REPLICAS,
    RUNNING,
    SERVING,
    Group,
)

_SCAN = (INDEXING, LIMITS, CHECKS)
_SCAN_AFRESH = INDEXING.without("--rescan", "--time-budget", "--frozen")
_JSON = ("--json", "print JSON, for programs")


class Command(NamedTuple):
    name: str
    module: str
    summary: str
    operands: str
    examples: tuple[str, ...]
    groups: tuple[Group, ...] = ()
    switches: tuple[tuple[str, ...], ...] = ()  # flags, then help


COMMANDS = {
    "read a dataset": (
        Command(
            "mount",
            "mounting",
            "index as needed, and serve the clean view",
            "source mountpoint",
            ("data /mnt/clean", "data data   # in place", "data /mnt/clean --encoding none"),
            (*_SCAN, SERVING, MOUNTING),
            (("-f", "--foreground", "stay in the foreground, and log to stderr"),),
        ),
        Command(
            "run",
            "run",
            "give one command the clean view, for as long as it runs",
            "source",
            (
                "--in-place data -- python train.py --tfrecords data/train*",
                "--in-place /data --writes out -- python train.py",
                "data -- python train.py --data_dir {}",
            ),
            (RUNNING, *_SCAN, SERVING, MOUNTING),
        ),
        Command(
            "export",
            "export",
            "write the clean view to a folder, with no FUSE",
            "source dest",
            ("data /scratch/clean", "data /scratch/clean --copy"),
            (*_SCAN, SERVING.without("--on-damage")),
            (("--copy", "copy unchanged files too, instead of linking to them"),),
        ),
        Command(
            "cat",
            "cat",
            "stream verified records to stdout, as one shard",
            "shard+",
            ("data/train-* > train.tfrecord", "- < damaged.tfrecord > clean.tfrecord"),
            (LIMITS, CHECKS, SERVING.without("--on-damage", "--other-files")),
        ),
    ),
    "look at a dataset": (
        Command(
            "index",
            "indexing",
            "scan what is new or changed, and print the summary",
            "source",
            ("data --max-loss 0.1", "data --rescan --time-budget 2h"),
            _SCAN,
            (_JSON,),
        ),
        Command(
            "report",
            "indexing",
            "what was lost, where and why, and what to do",
            "source+",
            ("data", "data/train*", "data --damaged > fetch-again.txt"),
            (*_SCAN, REPLICAS),
            (
                _JSON,
                ("--all", "list every file and every range, not only the worst"),
                ("--damaged", "list only the paths of damaged and missing shards"),
                ("-0", "--null", "end each of those paths with NUL, not a newline"),
            ),
        ),
        Command(
            "publish",
            "indexing",
            "write an immutable index, for mounts with --frozen",
            "source dest",
            ("/data/set /data/set.index",),
            (INDEXING.without("--frozen"), LIMITS, CHECKS, REPLICAS),
        ),
    ),
    "keep a dataset whole": (
        Command(
            "check",
            "check",
            "read everything, and fail unless the raw files are whole and fit to read",
            "source",
            ("data", "data --expect-records 1281167 --json", "copy --against /data/set.index"),
            (EXPECTATIONS, _SCAN_AFRESH, CHECKS),
            (_JSON,),
        ),
        Command(
            "repair",
            "repair",
            "put the original bytes of damaged shards back, from other copies",
            "source",
            ("data --from /backup/data --dry-run", "data --from /backup/data --from /mirror/data"),
            (REPAIRING, _SCAN_AFRESH),
            (
                ("--dry-run", "show the plan, and change nothing"),
                (
                    "--quick",
                    "take the index's word for which shards are damaged, and read only those",
                ),
                _JSON,
            ),
        ),
    ),
    "manage a mount": (
        Command(
            "status",
            "mounting",
            "list your mounts, or say what one has served and healed",
            "mountpoint?",
            ("", "/mnt/clean --json"),
            switches=(_JSON,),
        ),
        Command(
            "reload",
            "mounting",
            "take in added, changed and removed files",
            "mountpoint",
            ("/mnt/clean",),
        ),
        Command(
            "unmount",
            "mounting",
            "unmount, or clear a dead mount",
            "mountpoint",
            ("/mnt/clean",),
            switches=(("--lazy", "detach a busy mount now; open files go on working"),),
        ),
    ),
    "set up": (
        Command(
            "doctor",
            "doctor",
            "check that this machine can mount",
            "mountpoint?",
            ("", "/mnt/clean"),
        ),
        Command(
            "cache",
            "cache",
            "list or remove cached indexes",
            "list|remove? source*",
            ("", "remove /data/old", "remove --gone"),
            switches=(
                _JSON,
                ("--gone", "remove those whose source no longer exists"),
                ("--all", "remove all that are not in use"),
            ),
        ),
        Command(
            "completion",
            "install",
            "print a shell completion script",
            "bash|zsh|tcsh",
            ("bash > ~/.local/share/bash-completion/completions/tfrecordfs",),
        ),
        Command(
            "service",
            "install",
            "print the systemd template unit",
            "",
            ("| sudo tee /etc/systemd/system/tfrecordfs@.service",),
        ),
    ),
}
_OPERANDS = {
    "source": "a folder of shards, or one shard",
    "mountpoint": "the folder where the clean view appears",
    "dest": "the folder to write",
    "shard": "a shard, or - for standard input",
}
_ALSO_NEEDED = {"run": " -- COMMAND...", "repair": " --from DIR"}
_FOOTNOTE = """\
example:
  tfrecordfs run --in-place data -- python train.py --tfrecords data/train*

`tfrecordfs COMMAND --help` has each command's options and examples. An option
can also be set by a variable: TFRECORDFS_MAX_LOSS for --max-loss, and so on.

exit codes: 0 done, 1 failed, 2 wrong usage, 3 the data is damaged or missing,
4 no FUSE"""
BY_NAME = {command.name: command for group in COMMANDS.values() for command in group}


class _Help(RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        """argparse would import shutil, on every run, only to learn the width."""
        columns = os.get_terminal_size().columns if os.isatty(1) else 0
        super().__init__(prog, max_help_position=28, width=(columns or 80) - 2)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return wrap(text, width)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        Terminal(sys.stderr).say(f"{self.prog}: {message}. See `{self.prog} --help`.")
        self.exit(2)


def build_parser(only: str | None = None, for_completion: bool = False) -> ArgumentParser:
    """With `only`, the other commands' options are not built."""
    overview = "\n\n".join(
        "\n".join([f"{title}:", *(f"  {each.name:<12}{each.summary}" for each in commands)])
        for title, commands in COMMANDS.items()
    )
    parser = _Parser(
        prog=f"tfrecordfs {only}" if only in BY_NAME else "tfrecordfs",  # for its error messages
        usage="tfrecordfs [-q | -v] COMMAND ...",
        description=f"Serve only the verified records of TFRecord shards.\n\n{overview}",
        epilog=_FOOTNOTE,
        formatter_class=_Help,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and the scanner")
    _add_verbosity(parser, False)
    subparsers = parser.add_subparsers(
        dest="command", metavar="COMMAND", help=None if for_completion else SUPPRESS
    )
    for command in [BY_NAME[only]] if only in BY_NAME else BY_NAME.values():
        examples = "\n".join(
            f"  tfrecordfs {command.name} {each}".rstrip() for each in command.examples
        )
        subparser = subparsers.add_parser(
            command.name,
            prog=f"tfrecordfs {command.name}",
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog=f"examples:\n{examples}",
            formatter_class=_Help,
            allow_abbrev=False,
        )
        _add_arguments(subparser, command)
    return parser


def _add_arguments(parser: ArgumentParser, command: Command) -> None:
    parser.set_defaults(module=command.module)
    usage = ["%(prog)s [options]"]
    for operand in command.operands.split():
        name = operand.rstrip("+*?")
        count = operand[len(name) :] or None
        if "|" in name:
            parser.add_argument("choice", choices=name.split("|"), nargs=count)
        else:
            action = parser.add_argument(
                name, metavar=name.upper(), nargs=count, help=_OPERANDS[name]
            )
            vars(action)["complete"] = {
                "bash": "_shtab_compgen_files",
                "zsh": "_files",
                "tcsh": "f",
            }  # for shtab
            name = name.upper()
        usage.append({None: "{}", "+": "{}...", "*": "[{}...]", "?": "[{}]"}[count].format(name))
    parser.usage = " ".join(usage) + _ALSO_NEEDED.get(command.name, "")
    for *flags, meaning in command.switches:
        parser.add_argument(*flags, action="store_true", help=meaning)
    _add_verbosity(parser, SUPPRESS)
    options.add_groups(parser, command.groups)


def _add_verbosity(parser: ArgumentParser, default: object) -> None:
    for flags, meaning in (
        (("-q", "--quiet"), "print only what was asked for, errors and warnings"),
        (("-v", "--verbose"), "say more"),
    ):
        parser.add_argument(*flags, action="store_true", default=default, help=meaning)
