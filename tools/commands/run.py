"""The command `run`: the clean view, for the life of one command. Its parts are in `job`."""

import signal
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from tfrecordfs.index.base.errors import Error, FuseUnavailable, LossError
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.tools.job import private_folder
from tfrecordfs.tools.job.account import Account
from tfrecordfs.tools.job.command import supervise
from tfrecordfs.tools.job.postmortem import likely_causes
from tfrecordfs.tools.job.share import Share
from tfrecordfs.tools.job.sources import Source, Sources
from tfrecordfs.tools.job.stage import Stage
from tfrecordfs.tools.job.stages import Export, Mount
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.terminal import tell


def run(args: Namespace, settings: Settings) -> int:
    # As PID 1 we would ignore a signal that has no handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # which is how `nohup` leaves it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    sources = Sources.of(args.source, settings)
    account = Account(sources, args.child)
    code, failure = 1, None
    try:
        code = _run(sources, account)
    except BaseException as error:
        is_interrupt, failure = isinstance(error, KeyboardInterrupt), error
        code = error.exit_code if isinstance(error, Error) else 130 if is_interrupt else 1
        raise
    finally:
        account.finish(code, failure)
    return code


def _run(sources: Sources, account: Account) -> int:
    settings, shares = sources.settings, account.shares
    private_folder.sweep()
    with ExitStack() as resources:
        try:
            stages = _set_up(Mount, sources, account, resources)
        except FuseUnavailable as lack:
            if settings.binding or settings.view.allow_other:  # these ask for a mount outright
                raise
            resources.close()
            stages = _set_up(partial(Export, lack), sources, account, resources)
        point = sources.top if stages[1:] else stages[0].point
        if not settings.in_place:  # there, the command line is the one that the user always had
            words = account.fields["command"]
            account.fields["command"] = [word.replace("{}", point) for word in words]
        account.ended(ending := supervise(account.fields["command"], point, stages))
        for stage in stages:
            stage.conclude()
    how_to_read = "Write {} in it where the folder belongs, or pass --in-place."
    if settings.in_place or settings.at:
        how_to_read = "Check that it reads its data from there."
    causes: Iterable[str] = ()
    if account.may_be_due_to_the_data():
        source, share = max(zip(sources.each, shares, strict=True), key=lambda e: e[1].trail.time)
        causes = likely_causes(source, share.trail)
    for line in account.closing_lines(how_to_read, causes, settings.quiet):
        tell(line)
    if account.refusals or any(each.state.get("exact_failures") for each in shares):
        return LossError.exit_code
    is_in_doubt = settings.given.get("exact") and not all(e.facts["complete"] for e in shares)
    return ending.code or (LossError.exit_code if is_in_doubt else 0)


def _set_up(
    make: Callable[[Source, Share, Account, ExitStack], Stage],
    sources: Sources,
    account: Account,
    resources: ExitStack,
) -> list[Stage]:
    pairs = zip(sources.each, account.shares, strict=True)
    stages = [make(source, share, account, resources) for source, share in pairs]
    with ExitStack() as opened:
        _index(sources, stages, [stage.open(opened, sources.patience) for stage in stages])
        for stage in stages:
            stage.serve()
    return stages


def _index(sources: Sources, stages: list[Stage], datasets: list[Dataset]) -> None:
    """All the sources are described before any is refused."""
    found, together = sources.update(datasets)
    for stage, own in zip(stages, found, strict=True):
        stage.take(own)
    is_tied = any(each.report.kinds.ties for each in found)
    if together and is_tied and (refusal := together.report.refusals.error(with_limit=False)):
        raise refusal  # its advice tells the sources apart
    for each in found:
        each.report.enforce()
