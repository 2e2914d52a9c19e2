"""What a job was served, lost and saw twice: as the last lines of `run`, and as its receipt."""

import os
import signal
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tfrecordfs import __version__
from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.text import quote, some_names
from tfrecordfs.tools.output.events import events, unscanned
from tfrecordfs.tools.output.notes import about_evaluation
from tfrecordfs.vfs.daemon.control import Reply
from tfrecordfs.vfs.stats import Substitutions

from .receipt import Facts, Receipt
from .share import Share, added_up
from .sources import Sources

# The exit codes by which `timeout` and shells tell of a command that they did not see finish.
_STOPPED = range(124, 128 + signal.NSIG)
_FOR_OTHER_WORKERS = (
    "Workers outside the command, such as a tf.data service, get the raw files: start each of them "
    "under `tfrecordfs run`, or give them a `tfrecordfs mount`."
)


class Ending(NamedTuple):
    """How the command ended."""

    code: int  # as a shell would give it
    has_started: bool
    was_told_to_stop: bool


class Account:
    """It is filled in as the run goes on, and holds nothing large unless there is a receipt."""

    def __init__(self, sources: Sources, command: list[str]) -> None:
        """The receipt is written at once, so that a wrong path shows and no older one is left."""
        self.shares = [Share(os.path.realpath(each.path), each.folder) for each in sources.each]
        self._ending = Ending(0, False, False)
        self.fields: dict[str, Any] = {
            "format": 1,
            "version": __version__,
            "source": sources.top,
            "command": command,
            "removed_arguments": [],
            "started": int(time.time()),
            **dict.fromkeys(("ended", "exit_code", "command_exit_code", "error")),
            "preloaded": False,
        }
        self.receipt = Receipt(path) if (path := sources.settings.receipt) else None
        self.write()

    @property
    def refusals(self) -> list[str]:
        """Those that came after the command had started."""
        return [text for each in self.shares if (text := each.state.get("refusal"))]

    def ended(self, ending: Ending) -> None:
        self._ending, self.fields["command_exit_code"] = ending, ending.code

    def finish(self, code: int, error: BaseException | None) -> None:
        cause = "interrupted" if isinstance(error, KeyboardInterrupt) else error and cause_of(error)
        cause = cause or next(iter(self.refusals), None)
        self.fields |= {"ended": int(time.time()), "exit_code": code, "error": cause}
        for each in self.shares:
            each.facts["complete"] |= self.fields["command_exit_code"] is None  # nothing was served
        self.write()

    def may_be_due_to_the_data(self) -> bool:
        """Whether the command has failed by itself, and for no reason that we know of."""
        code, _, was_told_to_stop = self._ending
        has_failed = bool(code) and code not in _STOPPED and not was_told_to_stop
        known = ("failed_reads", "refused_write", "refusal")
        return has_failed and not any(e.state.get(name) for e in self.shares for name in known)

    def closing_lines(self, how_to_read: str, causes: Iterable[str], quiet: bool) -> Iterator[str]:
        """The warnings, and then the line that counts."""
        facts, code = added_up(self.shares), self._ending.code
        yield from (late := [each.late_losses for each in self.shares if each.late_losses])
        hit = [*facts["dropped_by_shard"], *(group.shard for group in self._stand_ins())]
        yield from about_evaluation(self.fields["source"], hit, "was damaged during the run")
        if failed := facts["exact_failures"]:
            names = some_names(failed)
            yield f"No record may go missing from {names}, which got damaged during the run."
        if code and (moved := facts["dropped_by_shard"]):
            yield (
                f"Records have moved in {some_names([*moved])} during this run. If the job was "
                "resuming from a checkpoint of its iterator, start the epoch afresh."
            )
        refused = [(e, write) for e in self.shares if (write := e.state.get("refused_write"))]
        if code and refused:
            share, write = refused[0]
            yield f"A write to {quote(share.named(write['path']))} was refused. {_advice_on(write)}"
        elif self._has_read_no_shard() and self._ending.has_started:
            what = "The command failed, and" if code else "The command"
            but = " but files that are no shards" * any(e.state["opens"] for e in self.shares)
            yield f"{what} opened nothing in the view{but}. {how_to_read} {_FOR_OTHER_WORKERS}"
        yield from causes
        yield from self.refusals
        logs = dict.fromkeys(quote(log) for each in self.shares if (log := each.facts["log"]))
        if logs or late or not quiet:
            yield _in_sum(facts) + (f" Log: {' '.join(logs)}" if logs else "")

    def write(self) -> None:
        if self.receipt:
            stand_ins = (each._asdict() for group in self._stand_ins() for each in group.each())
            self.receipt.write(self.fields | added_up(self.shares), stand_ins)

    def _stand_ins(self) -> Iterator[Substitutions]:
        for each in self.shares:
            yield from (group._replace(shard=each.named(group.shard)) for group in each.stand_ins)

    def _has_read_no_shard(self) -> bool:
        """Only a mount sees every open."""
        states = [each.state for each in self.shares]
        if not all(each.get("binding") for each in states):
            return False
        has_shards = any(e["totals_at_start"]["records"] or e["unscanned_shards"] for e in states)
        return has_shards and not any(each["shard_opens"] for each in states)


def _in_sum(facts: Facts) -> str:
    totals, left = facts["totals"], unscanned(facts)
    nothing = "No record was lost"
    if not facts["complete"]:
        nothing = "What it served is not known"
    elif totals["logs"]:  # their losses are not counted here
        nothing = "No training record was lost"
    counted = ", ".join(events({**facts, "totals_at_start": totals})) or nothing
    if not (left and facts["complete"]):
        return f"{counted}."
    never = f"{left} {'was' if facts['unscanned_shards'] == 1 else 'were'} never scanned."
    return f"{counted} in what was scanned. {never}"


def _advice_on(refused: Reply) -> str:
    if refused["hidden"]:
        return (
            "The view hides a file of that name, which would have been lost. Move or delete it, "
            "or if it is only unlisted, pass --other-files show."
        )
    if refused["protected"]:
        return (
            "It belongs to the dataset. If it is an earlier run's output, name its folder with "
            "--exclude."
        )
    return "To keep the command's files in a folder of yours, pass --writes DIR."
