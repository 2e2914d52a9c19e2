"""The commands with their operands, switches and help, and the parser that is built from them."""

import sys
from argparse import (
    SUPPRESS,
    Action,
    ArgumentError,
    ArgumentParser,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NoReturn

from tfrecordfs.tools.output.terminal import Terminal, wrap

from . import declared
from .declared import OPTIONS, SECTIONS, options_of
from .option import Option, flag_for, function, path

_INDEXING = {*options_of(declared.Indexing)}
_CHECKS = {*options_of(declared.ContentChecks)}
_JUDGING = {*options_of(declared.Limits), *_CHECKS}
_SCANNING = _INDEXING | _JUDGING
_AFRESH = _INDEXING - {"rescan", "time_budget", "frozen"}
_MOUNTING = _SCANNING | {*options_of(declared.Serving, declared.Recovery, declared.Mounting)}
_JSON = {"--json": "print JSON, for programs"}
_VERBOSITY = {
    "-q --quiet": "print only what was asked for, errors and warnings",
    "-v --verbose": "say more",
}


class Command(NamedTuple):
    operands: str  # each may end in +, * or ?, as for argparse's `nargs`
    summary: str
    examples: tuple[str, ...]
    options: Collection[str] = ()
    switches: Mapping[str, str] = {}  # those of this command alone, which have no variables


COMMANDS = {
    "run": Command(
        "source+",
        "give one command the clean view, for as long as it runs",
        (
            "--in-place data -- python train.py --tfrecords data/train*",
            "--in-place /data --writes out -- python train.py",
            "--in-place wiki books -- python pretrain.py",
            "data -- python train.py --data_dir {}",
        ),
        {*_MOUNTING, *options_of(declared.Running)},
    ),
    "mount": Command(
        "source mountpoint",
        "index as needed, and serve the clean view",
        ("data /mnt/clean", "data data   # in place", "data /mnt/clean --encoding none"),
        _MOUNTING,
        {"-f --foreground": "stay in the foreground, and log to stderr"},
    ),
    "export": Command(
        "source dest",
        "write the clean view to a folder, with no FUSE",
        ("data /scratch/clean", "data /scratch/clean --copy"),
        _SCANNING | {"encoding", "other_files", "replica"},
        {"--copy": "copy unchanged files too, instead of linking to them"},
    ),
    "cat": Command(
        "shard+",
        "stream verified records to stdout, as one shard",
        ("data/train-* > train.tfrecord", "- < damaged.tfrecord > clean.tfrecord"),
        _JUDGING | {"encoding", "replica"},
    ),
    "index": Command(
        "source",
        "scan what is new or changed, and print the summary",
        ("data --max-loss 0.1", "data --rescan --time-budget 2h"),
        _SCANNING,
        _JSON,
    ),
    "report": Command(
        "source+",
        "what was lost, where and why, and what to do",
        ("data", "data/train*", "data --damaged > fetch-again.txt"),
        _SCANNING | {"replica"},
        {
            **_JSON,
            "--all": "list every file and every range, not only the worst",
            "--damaged": "list only the paths of damaged and missing shards",
            "-0 --null": "end each of those paths with NUL, not a newline",
        },
    ),
    "publish": Command(
        "source dest",
        "write an immutable index, for mounts with --frozen",
        ("/data/set /data/set.index",),
        _SCANNING - {"frozen"} | {"replica"},
    ),
    "check": Command(
        "source",
        "read everything, and fail unless the raw files are whole and fit to read",
        ("data", "data --expect-records 1281167 --json", "copy --against /data/set.index"),
        {*_AFRESH, *_CHECKS, *options_of(declared.Expecting), "allow_empty"},
        _JSON,
    ),
    "repair": Command(
        "source",
        "put the original bytes of damaged shards back, from the index or from other copies",
        (
            "data",
            "data --from /backup/data --dry-run",
            "data --from /backup/data --from /mirror/data",
        ),
        {*_AFRESH, *options_of(declared.Repairing)},
        {
            "--dry-run": "show the plan, and change nothing",
            "--quick": "take the index's word for which shards are damaged, and read only those",
            **_JSON,
        },
    ),
    "status": Command(
        "mountpoint?",
        "list your mounts, or say what one has served and healed",
        ("", "/mnt/clean --json"),
        switches=_JSON,
    ),
    "reload": Command("mountpoint", "take in added, changed and removed files", ("/mnt/clean",)),
    "unmount": Command(
        "mountpoint",
        "unmount, or clear a dead mount",
        ("/mnt/clean",),
        switches={"--lazy": "detach a busy mount now; open files go on working"},
    ),
    "doctor": Command("mountpoint?", "check that this machine can mount", ("", "/mnt/clean")),
    "cache": Command(
        "list|remove? source*",
        "list or remove cached indexes",
        ("", "remove /data/old", "remove --gone"),
        switches={
            **_JSON,
            "--gone": "remove those whose source no longer exists",
            "--all": "remove all that are not in use",
        },
    ),
    "completion": Command(
        "bash|zsh|tcsh",
        "print a shell completion script",
        ("bash > ~/.local/share/bash-completion/completions/tfrecordfs",),
    ),
    "service": Command(
        "",
        "print the systemd template unit",
        ("| sudo tee /etc/systemd/system/tfrecordfs@.service",),
    ),
}
_OPERANDS = {
    "source": "a folder of shards, or one shard",
    "mountpoint": "the folder where the clean view appears",
    "dest": "the folder to write",
    "shard": "a shard, or - for standard input",
}
_COMPLETE_FILES = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}  # for shtab
_FOOTNOTE = """\
example:
  tfrecordfs run --in-place data -- python train.py --tfrecords data/train*

`tfrecordfs COMMAND --help` has each command's options and examples. An option
can also be set by a variable: TFRECORDFS_MAX_LOSS for --max-loss, and so on.

exit codes: 0 done, 1 failed, 2 wrong usage, 3 the data is damaged or missing,
4 no FUSE"""


class _Help(RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return wrap(text, width)


class _Parser(ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords, formatter_class=_Help, allow_abbrev=False, add_help=False)

    def add_general_options(self) -> None:
        """They come last in the help, and may stand before or after the command."""
        group = self.add_argument_group("general")
        for flags, meaning in _VERBOSITY.items():
            group.add_argument(*flags.split(), action="store_true", default=SUPPRESS, help=meaning)
        group.add_argument("-h", "--help", action="help", help="show this help")

    def error(self, message: str) -> NoReturn:
        Terminal(sys.stderr).say(f"{self.prog}: {message}. See `{self.prog} --help`.")
        self.exit(2)


class _OneFunction(Action):
    """Other checks can be repeated, so a second function must not silently replace the first."""

    def __call__(self, _: object, found: Namespace, value: object, flag: str | None = None) -> None:
        if getattr(found, self.dest) not in (None, value):
            raise ArgumentError(self, "it takes one function, so write one that calls the others")
        setattr(found, self.dest, value)


def build_parser(only: str | None = None) -> ArgumentParser:
    """With `only`, the other commands are not built, which makes for a quicker start."""
    parser = _Parser(
        prog=f"tfrecordfs {only}" if only else "tfrecordfs",  # for its error messages
        usage="tfrecordfs [-q | -v] COMMAND ...",
        description="Serve only the verified records of TFRecord shards.",
        epilog=_FOOTNOTE,
    )
    parser.add_argument("--version", action="store_true", help="print the version and the scanner")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name in [only] if only else COMMANDS:
        summary, prog = COMMANDS[name].summary, f"tfrecordfs {name}"
        examples = "".join(f"\n  {prog} {each}".rstrip() for each in COMMANDS[name].examples)
        subparser = subparsers.add_parser(
            name,
            prog=prog,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"examples:{examples}",
        )
        _add_arguments(subparser, name)
        subparser.add_general_options()
    parser.add_general_options()
    return parser


def _add_arguments(parser: ArgumentParser, name: str) -> None:
    command, usage = COMMANDS[name], "%(prog)s [options]"
    parse = str if name == "cache" else path  # `cache` only looks its sources up by name
    for operand in command.operands.split():
        word = operand.rstrip("+*?")
        count = operand[len(word) :] or None
        if "|" in word:
            parser.add_argument("choice", choices=word.split("|"), nargs=count)
        else:
            meaning, dest, word = _OPERANDS[word], word, word.upper()
            action = parser.add_argument(dest, metavar=word, nargs=count, type=parse, help=meaning)
            vars(action)["complete"] = _COMPLETE_FILES
        usage += {None: " {}", "+": " {}...", "*": " [{}...]", "?": " [{}]"}[count].format(word)
    parser.usage = usage + " -- COMMAND..." * (name == "run")
    for flags, meaning in command.switches.items():
        parser.add_argument(*flags.split(), action="store_true", help=meaning)
    sections = {title: options_of(section) for title, section in SECTIONS.items()}
    left = {*command.options}
    for title, names in {"most used": declared.MOST_USED, **sections}.items():
        group = parser.add_argument_group(title)  # the help leaves out those that stay empty
        for dest in (dest for dest in names if dest in left):
            left.remove(dest)
            meaning = (option := OPTIONS[dest]).help + "; repeatable" * option.repeats
            group.add_argument(flag_for(dest), dest=dest, help=meaning, **_how_to_read(option))


def _how_to_read(option: Option) -> dict[str, Any]:
    if option.value is None:
        return {"action": "store_true", "default": None}
    if isinstance(option.value, tuple):
        return {"choices": option.value}
    action = "append" if option.repeats else _OneFunction if option.parse is function else "store"
    return {"metavar": option.value, "type": option.parse, "action": action}
