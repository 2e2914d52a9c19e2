"""The command `doctor`: checks what a mount needs, and says how to get what is missing."""

import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tfrecordfs.index.base.cachedir import cache_folder
from tfrecordfs.index.base.errors import Error, FuseUnavailable, cause_of
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.records import loops
from tfrecordfs.index.records.framing import frame
from tfrecordfs.tools.api import functions as api
from tfrecordfs.tools.job import namespace
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.terminal import Terminal
from tfrecordfs.vfs.fuse import requirements
from tfrecordfs.vfs.fuse.libfuse import loading
from tfrecordfs.vfs.preload import library


def _device() -> str:
    requirements.check_device()
    return "open to this user"


def _others() -> str:
    if not requirements.others_allowed():
        raise Error(None, "not set, so --allow-other is for root only", requirements.ALLOW_OTHERS)
    return "root needs no setting" if os.geteuid() == 0 else "set"


def _hardware_crc() -> str:
    if loops.CRC_ENGINE == "software":
        advice = "Unset CRC32C_SW_MODE; in a VM, ask for a CPU model with SSE4.2 or ARMv8 CRC."
        raise Error(None, "CRCs are computed in software, which is slower", advice)
    return loops.CRC_ENGINE


def _extension() -> str:
    if not loops.NATIVE:
        advice = "Run `sudo apt install gcc python3-dev`, and install tfrecordfs again."
        raise Error(None, "not in use, so small records are indexed much more slowly", advice)
    return "in use"


def _reader() -> str:
    try:
        return quote(library.locate())
    except Error as error:
        cause = f"{error.cause}, so all reads go through FUSE, which is slower"
        raise Error(None, cause, error.advice) from None


def _namespaces() -> str:
    if forbidden := namespace.why_forbidden():
        cause = f"forbidden ({forbidden}), so `run --in-place` has to mount over the folder itself"
        raise Error(None, cause, namespace.ALLOW_THEM)
    return "allowed, so `run --in-place` needs no write permission"


def _trial(at: str | None) -> str:
    good = frame(b"first") + frame(b"second")
    with tempfile.TemporaryDirectory() as folder:
        shard = os.path.join(folder, "trial.tfrecord")
        with open(shard, "wb") as file:
            file.write(b"damage" + good)
        # The log goes to the cache folder, where it is still there if an error names it.
        index = os.path.join(folder, "index")
        with _removed_if_new(at), api.mount(shard, at, index=index) as point:
            if (point / "trial.tfrecord").read_bytes() != good:
                raise Error(None, "the mount gave wrong bytes", "Please report this as a bug.")
    return "a damaged shard read clean" + (f" at {quote(at)}" if at else "")


@contextmanager
def _removed_if_new(folder: str | None) -> Iterator[None]:
    path = Path(os.path.abspath(folder or "/"))
    new = [each for each in (path, *path.parents) if not os.path.lexists(each)]
    try:
        yield
    finally:
        for each in filter(Path.is_dir, new):
            each.rmdir()


def doctor(args: Namespace, settings: Settings) -> int:
    # Each with the exit code that its failure gives. 0 marks what is only worth knowing.
    checks: list[tuple[str, Callable[[], object], int]] = [
        ("libfuse", loading.load, FuseUnavailable.exit_code),
        ("helper", requirements.fusermount, FuseUnavailable.exit_code if os.geteuid() else 0),
        ("/dev/fuse", _device, FuseUnavailable.exit_code),
        ("user_allow_other", _others, 0),
        ("cache folder", lambda: quote(cache_folder()), Error.exit_code),
        ("hardware CRC", _hardware_crc, 0),
        ("C extension", _extension, 0),
        ("preloaded reader", _reader, 0),
        ("namespaces", _namespaces, 0),
        ("trial mount", partial(_trial, None), FuseUnavailable.exit_code),
    ]
    if args.mountpoint:
        checks.append(("mount point", partial(_trial, args.mountpoint), Error.exit_code))
    out = Terminal(sys.stdout)
    worst = 0
    for name, check, code in checks:
        if isinstance(check, partial) and worst == FuseUnavailable.exit_code:
            out.say(f"FAIL  {name}: not tried, for the reasons above", style="red")
            continue
        try:
            finding = check()
            if not settings.quiet:
                out.say(f"ok    {name}: {finding}", hang=6)
        except (Error, OSError) as error:
            problem = error if isinstance(error, Error) else Error(None, cause_of(error), "")
            verdict, style = ("FAIL", "red") if code else ("note", "yellow")
            out.say(f"{verdict}  {name}: {problem.cause}", style=style, hang=6)
            out.say(problem.advice, 6, hang=0)
            worst = max(worst, code)
    if worst == FuseUnavailable.exit_code:
        out.say(requirements.WITHOUT_FUSE)
    return worst
