"""The functions of the API. Their keywords are the options of the command line."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

from tfrecordfs.tools.options import declared, option
from tfrecordfs.tools.options.declared import OPTIONS, StrPath
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.steps.indexing import open_dataset

from .mount import Mount
from .report import Report
from .shard import Recipe, Shard, open_by
from .wording import in_python_terms

if sys.version_info >= (3, 11):
    from typing import Unpack
else:
    from typing_extensions import Unpack

_Function = TypeVar("_Function", bound=Callable[..., Any])


class IndexKeywords(declared.Indexing, declared.Limits, declared.ContentChecks):
    pass


class ShardKeywords(declared.Indexing, declared.ContentChecks, declared.Recovery):
    pass


class MountKeywords(IndexKeywords, declared.Serving, declared.Recovery, declared.Mounting):
    pass


def _spelled_out(function: _Function) -> _Function:
    """Name each keyword of `**options` in the signature, which `help` and notebooks go by."""
    signature = inspect.signature(function)
    *operands, options = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in get_type_hints(get_args(options.annotation)[0]).items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=operands + keywords)
    return function


def _settings(function: Callable[..., object], keywords: Mapping[str, object]) -> Settings:
    inspect.signature(function).bind_partial(**keywords)  # raises TypeError for an unknown one
    given = {k: OPTIONS[k].from_keyword(k, v) for k, v in keywords.items() if v is not None}
    return Settings().but(**given, quiet=True)


@_spelled_out
@in_python_terms()
def build_index(source: StrPath, **options: Unpack[IndexKeywords]) -> Report:
    """Bring the index up to date, as `tfrecordfs index` does, and return the report.

    Loss raises nothing here. `Report.enforce()` raises what `mount` would.
    """
    with open_dataset(os.fspath(source), _settings(build_index, options)) as dataset:
        return Report(dataset.update().report)


@_spelled_out
@in_python_terms()
def open_shard(
    source: StrPath, path: StrPath | None = None, **options: Unpack[ShardKeywords]
) -> Shard:
    """Open the shard `source`, or the shard at `path` in the folder `source`. Needs no FUSE.

    Only that one file is looked at and indexed, however many the folder has, unless the limit on
    stand-ins or `check_schema` needs the rest of its set. Lost records are dropped.
    """
    settings = _settings(open_shard, {**options, "on_damage": options.get("on_damage") or "fail"})
    name = None if path is None else os.fspath(path)
    return open_by(Recipe(os.fspath(source), name, settings.but(encoding="none")))


@_spelled_out
@in_python_terms()
def mount(
    source: StrPath, mountpoint: StrPath | None = None, **options: Unpack[MountKeywords]
) -> Mount:
    """Mount, by default in a temporary folder, until `close()` or the end of a `with` block.

    The daemon is another process, which unmounts by itself if this one dies.
    """
    point = None if mountpoint is None else option.path(os.fspath(mountpoint))
    return Mount(option.path(os.fspath(source)), point, _settings(mount, options))
