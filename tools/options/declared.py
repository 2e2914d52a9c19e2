"""Every option, declared once. The classes are the sections of a command's help.

The line for `max_loss` makes the flag --max-loss, the variable TFRECORDFS_MAX_LOSS, the fstab
option max_loss, and the API's keyword with its type. The value then goes to the field of that name
in `IndexOptions`, `ViewOptions` or `Settings`, which has the default.
"""

import os
from collections.abc import Iterable
from typing import Annotated, Literal, TypedDict, get_args

from tfrecordfs.vfs.view.options import OnDamage, OtherFiles, ServedEncoding

from .option import Option, address, duration, function, number, path, percent

StrPath = str | os.PathLike[str]
Binding = Literal["fusepy", "mfusepy"]
# What a keyword argument may be. None means the default.
Switch = bool | None
Text = str | None
Texts = str | Iterable[str] | None
Path = StrPath | None
Paths = StrPath | Iterable[StrPath] | None
Count = int | None
Amount = float | str | None  # a number, or a text such as "30m" or "5%"


class Indexing(TypedDict, total=False):
    index: Annotated[Path, Option("keep the index here, not in the cache folder", "DIR", path)]
    jobs: Annotated[
        Count, Option("workers to scan with (default: all cores)", "N", number(1, 1024))
    ]
    exclude: Annotated[Texts, Option("leave out matching paths or names", "GLOB", repeats=True)]
    rescan: Annotated[Switch, Option("read every file again, least recently verified first")]
    time_budget: Annotated[Amount, Option("start no rescan after this long", "TIME", duration)]
    accept_changes: Annotated[Switch, Option("shards that shrank were meant to, and are no loss")]
    scheduler: Annotated[Text, Option("scan on this Dask cluster", "ADDRESS")]
    frozen: Annotated[Switch, Option("use a published --index as it is, and never write to it")]


class Limits(TypedDict, total=False):
    max_loss: Annotated[
        Amount,
        Option(
            "fail if more of the shards' bytes is lost (default: 10%% or 1,000 records of a set)",
            "PERCENT",
            percent,
        ),
    ]
    exact: Annotated[
        Texts,
        Option("matching shards may lose nothing, and get no stand-ins", "GLOB", repeats=True),
    ]
    allow_loss: Annotated[
        Texts,
        Option("matching sets simply drop what they have lost, however much", "GLOB", repeats=True),
    ]
    allow_empty: Annotated[Switch, Option("accept shards, sets or a source with no records")]


class ContentChecks(TypedDict, total=False):
    check_schema: Annotated[
        Switch,
        Option(
            "drop records whose keys, types, lengths or image format differ from 95%% of their set"
        ),
    ]
    check_with: Annotated[
        Text,
        Option(
            "drop records for which your Python function raises or returns False",
            "FILE:FUNCTION",
            function,
        ),
    ]
    check_timeout: Annotated[
        Amount,
        Option("how long that function may take for a record (default: 30s)", "TIME", duration),
    ]
    check_example: Annotated[
        Switch, Option("drop records that are no Example or SequenceExample; needs TensorFlow")
    ]
    require_feature: Annotated[
        Texts, Option("drop records without KEY; needs TensorFlow", "KEY", repeats=True)
    ]
    check_image: Annotated[
        Texts,
        Option(
            "drop records whose KEY won't decode. It accepts any format that tf.io.decode_image "
            "does: to hold a set to one format, add --check-schema",
            "KEY",
            repeats=True,
        ),
    ]


class Serving(TypedDict, total=False):
    encoding: Annotated[
        ServedEncoding | None,
        Option(
            "the compression to serve every shard with (default: keep)", get_args(ServedEncoding)
        ),
    ]
    other_files: Annotated[
        OtherFiles | None,
        Option("files beside shards (default: auto lists all but strays)", get_args(OtherFiles)),
    ]


class Recovery(TypedDict, total=False):
    replica: Annotated[
        Paths,
        Option("another copy, to heal bad reads and plan repairs from", "DIR", path, repeats=True),
    ]
    on_damage: Annotated[
        OnDamage | None, Option("serve a stand-in (default), or EIO", get_args(OnDamage))
    ]
    wait: Annotated[
        Amount, Option("how long to wait for a source that is out (default: 10m)", "TIME", duration)
    ]
    max_stand_ins: Annotated[Amount, Option("of a set's records (default: 1)", "PERCENT", percent)]


class Mounting(TypedDict, total=False):
    writes: Annotated[Path, Option("let jobs write files, and keep those in DIR", "DIR", path)]
    noexec: Annotated[Switch, Option("let no program in the mount be run")]
    allow_other: Annotated[Switch, Option("let other users read what they may in the source")]
    binding: Annotated[Binding | None, Option("default: mfusepy on libfuse 3", get_args(Binding))]
    metrics: Annotated[Text, Option("serve Prometheus metrics", "HOST:PORT", address)]
    log: Annotated[Path, Option("the daemon's log (default: in the cache folder)", "FILE", path)]
    read_ahead: Annotated[
        Count,
        Option(
            "which only root can set (default: 1024; 0 leaves it alone)", "KIB", number(0, 1 << 20)
        ),
    ]


class Running(TypedDict, total=False):
    in_place: Annotated[
        Switch, Option("put the view at the source's own path, and let the command write there")
    ]
    at: Annotated[Path, Option("mount here, for a path that is the same each time", "DIR", path)]
    receipt: Annotated[Path, Option("write what it was served and lost, as JSON", "FILE", path)]
    no_preload: Annotated[Switch, Option("it reads through FUSE only, and not in its own process")]


class Expecting(TypedDict, total=False):
    against: Annotated[
        Path, Option("the shards of this published index, and no others", "INDEX", path)
    ]
    expect_records: Annotated[
        Count, Option("fail unless there are this many records, in all", "N", number(0, 1 << 62))
    ]


class Repairing(TypedDict, total=False):
    from_: Annotated[Paths, Option("another copy of the source", "DIR", path, repeats=True)]
    keep: Annotated[
        Path, Option("keep the damaged originals here (default: beside the source)", "DIR", path)
    ]


# A command's help shows those of these that it takes before all sections.
MOST_USED = (
    "in_place",
    "from_",
    "expect_records",
    "exclude",
    "allow_loss",
    "encoding",
    "check_schema",
)
SECTIONS = {
    "the command": Running,
    "what should be there": Expecting,
    "the repair": Repairing,
    "indexing": Indexing,
    "limits (exit code 3)": Limits,
    "content checks": ContentChecks,
    "what is served": Serving,
    "damage after indexing": Recovery,
    "the mount": Mounting,
}


def options_of(*sections: type) -> dict[str, Option]:
    hints = (hint for section in sections for hint in section.__annotations__.items())
    return {name: hint.__metadata__[0] for name, hint in hints}


OPTIONS = options_of(*SECTIONS.values())
