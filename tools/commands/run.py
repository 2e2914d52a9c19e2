"""The command `run`: the clean view, for the life of one command. Its parts are in `job`."""

import os
import signal
from argparse import Namespace
from contextlib import ExitStack

from tfrecordfs.index.base.errors import Error, FuseUnavailable, LossError, UsageError
from tfrecordfs.tools.job import private_folder
from tfrecordfs.tools.job.account import Account
from tfrecordfs.tools.job.command import supervise
from tfrecordfs.tools.job.postmortem import likely_causes
from tfrecordfs.tools.job.stages import Export, Mount, Stage
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.terminal import tell
from tfrecordfs.vfs.daemon import mountpoint


def run(args: Namespace, settings: Settings) -> int:
    # As PID 1 we would ignore a signal that has no handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # which is how `nohup` leaves it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if settings.in_place and settings.at:
        raise UsageError(None, "--in-place and --at are different places", "Choose one.")
    account = Account(args.source, args.child, settings.receipt)
    code, failure = 1, None
    try:
        code = _run(args.source, settings, account)
    except BaseException as error:
        is_interrupt, failure = isinstance(error, KeyboardInterrupt), error
        code = error.exit_code if isinstance(error, Error) else 130 if is_interrupt else 1
        raise
    finally:
        account.finish(code, failure)
    return code


def _run(source: str, settings: Settings, account: Account) -> int:
    private_folder.sweep()
    if settings.in_place:
        mountpoint.clear_dead(source)
        if not (settings.view.writes or settings.view.allow_other) and os.path.isdir(source):
            settings = settings.but(writes=source)
    with ExitStack() as resources:
        stage = _set_up(source, settings, account, resources)
        if not settings.in_place:  # there, the command line is the one that the user always had
            words = account.fields["command"]
            account.fields["command"] = [word.replace("{}", stage.point) for word in words]
        account.ended(ending := supervise(account.fields["command"], stage))
        code = ending.code
        stage.conclude()
    how_to_read = "Write {} in it where the folder belongs, or pass --in-place."
    if settings.in_place or settings.at:
        how_to_read = "Check that it reads its data from there."
    causes = likely_causes(source, settings, account.trail)
    for line in account.closing_lines(code, how_to_read, causes, settings.quiet):
        tell(line)
    if account.state:
        return LossError.exit_code if account.state["exact_failures"] else code
    is_in_doubt = settings.given.get("exact") and not account.fields["complete"]
    return code or (LossError.exit_code if is_in_doubt else 0)


def _set_up(source: str, settings: Settings, account: Account, resources: ExitStack) -> Stage:
    try:
        (mount := Mount(source, settings, account, resources)).set_up()
        return mount
    except FuseUnavailable as lack:
        if settings.binding or settings.view.allow_other:  # these ask for a mount in so many words
            raise
        resources.close()
        (stage := Export(source, settings, account, resources)).set_up(lack)
        return stage
