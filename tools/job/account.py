"""What a job was served, lost and saw twice: as the last lines of `run`, and as its receipt."""

import os
import signal
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tfrecordfs import __version__
from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.text import quote, some_names
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.report import ReportTotals, file_json
from tfrecordfs.tools.output.events import events
from tfrecordfs.tools.output.notes import about_evaluation
from tfrecordfs.vfs.daemon.control import Reply
from tfrecordfs.vfs.stats import Substitutions
from tfrecordfs.vfs.view.trail import Trail
from tfrecordfs.vfs.view.view import View

from .receipt import Receipt

# The exit codes by which `timeout` and shells tell of a command that they did not see finish.
_STOPPED = range(124, 128 + signal.NSIG)
_FOR_OTHER_WORKERS = (
    "Workers outside the command, such as a tf.data service, get the raw files: start each of them "
    "under `tfrecordfs run`, or give them a `tfrecordfs mount`."
)
# The fields of `status` that a receipt has too, as they are before anything has happened.
_EVENTS: Reply = {
    "bytes_served": 0,
    "bytes_in_process": 0,
    "healed_reads": 0,
    "failed_reads": 0,
    "outages": 0,
    "dropped_records": 0,
    "dropped_by_shard": {},
    "exact_failures": [],
    "substituted_records": 0,
    "restored_records": 0,
}


class Ending(NamedTuple):
    """How the command ended."""

    code: int  # as a shell would give it
    has_started: bool
    was_told_to_stop: bool


class Account:
    """It is filled in as the run goes on, and holds nothing large unless there is a receipt."""

    def __init__(self, source: str, command: list[str], receipt: str | None) -> None:
        """The receipt is written at once, so that a wrong path shows and no older one is left."""
        self.state: Reply | None = None  # the daemon's last status
        self._ending = Ending(0, False, False)
        self.trail = Trail()  # what a command that has failed was reading
        self.stand_ins: list[Substitutions] = []
        self.fields: dict[str, Any] = {
            "format": 1,
            "version": __version__,
            "source": os.path.realpath(source),
            "command": command,
            "removed_arguments": [],
            "started": int(time.time()),
            **dict.fromkeys(("ended", "exit_code", "command_exit_code", "error", "served_by")),
            "preloaded": False,
            "complete": False,
            **dict.fromkeys(("fingerprint", "layout", "totals", "log")),
            "losses": [],
            "missing": [],
        }
        self._receipt = Receipt(receipt) if receipt else None
        self._write()

    def indexed(self, found: Snapshot) -> None:
        self.fields |= {"totals": found.report.totals._asdict(), "missing": found.report.missing}
        if self._receipt:
            self.fields["losses"] = list(map(file_json, found.report.problems))

    def serving(self, view: View, served_by: str, is_preloaded: bool) -> None:
        self.stand_ins = view.stats.stand_ins
        self.fields |= {"served_by": served_by, "preloaded": is_preloaded}
        if self._receipt:
            contents = view.contents
            self.fields |= {"fingerprint": contents.fingerprint, "layout": contents.layout.hex()}
        self._write()

    def ended(self, ending: Ending) -> None:
        self._ending, self.fields["command_exit_code"] = ending, ending.code

    def finish(self, code: int, error: BaseException | None) -> None:
        cause = "interrupted" if isinstance(error, KeyboardInterrupt) else error and cause_of(error)
        self.fields |= {"ended": int(time.time()), "exit_code": code, "error": cause}
        self.fields["complete"] |= self.fields["command_exit_code"] is None  # nothing was served
        self._write()

    def _status(self) -> Reply:
        """If no daemon has given one, all that is known is what was lost at the start."""
        totals = self.fields["totals"]
        start = ReportTotals(**totals) if totals else None
        dropped, substituted = (start.dropped_records, start.stand_ins) if start else (0, 0)
        counts = {"dropped_records": dropped, "substituted_records": substituted}
        counts["restored_records"] = start.restored_records if start else 0
        return self.state or {**_EVENTS, "totals_at_start": totals, **counts}

    def may_be_due_to_the_data(self, state: Reply) -> bool:
        """Whether the command has failed by itself, and for no reason that we know of."""
        code, _, was_told_to_stop = self._ending
        has_failed = bool(code) and code not in _STOPPED and not was_told_to_stop
        return has_failed and not (state["failed_reads"] or state["refused_write"])

    def closing_lines(
        self, code: int, how_to_read: str, causes: Iterable[str], quiet: bool
    ) -> Iterator[str]:
        """The warnings, and then the line that counts."""
        state = self._status()
        hit = [*state["dropped_by_shard"], *(group.shard for group in self.stand_ins)]
        yield from about_evaluation(self.fields["source"], hit, "was damaged during the run")
        if failed := state["exact_failures"]:
            names = some_names(failed)
            yield f"No record may go missing from {names}, which got damaged during the run."
        if code and (moved := state["dropped_by_shard"]):
            yield (
                f"Records have moved in {some_names([*moved])} during this run. If the job was "
                "resuming from a checkpoint of its iterator, start the epoch afresh."
            )
        if code and (refused := state.get("refused_write")):
            yield f"A write to {quote(refused['path'])} was refused. {_advice_on(refused)}"
        elif _has_read_no_shard(state) and self._ending.has_started:
            what = "The command failed, and" if code else "The command"
            but = " but files that are no shards" * bool(state["opens"])
            yield f"{what} opened nothing in the view{but}. {how_to_read} {_FOR_OTHER_WORKERS}"
        yield from causes
        if (log := self.fields["log"]) or not quiet:
            nothing = "No record was lost"
            if not self.fields["complete"]:
                nothing = "What it served is not known"
            elif (self.fields["totals"] or {}).get("logs"):  # their losses are not counted here
                nothing = "No training record was lost"
            yield f"{', '.join(events(state)) or nothing}." + (f" Log: {quote(log)}" if log else "")

    def _write(self) -> None:
        if self._receipt:
            state = self._status()
            stand_ins = (each._asdict() for group in self.stand_ins for each in group.each())
            self._receipt.write(self.fields | {name: state[name] for name in _EVENTS}, stand_ins)


def _has_read_no_shard(state: Reply) -> bool:
    """Only a mount sees every open."""
    has_shards = state.get("binding") and state["totals_at_start"]["records"]
    return bool(has_shards) and not state["shard_opens"]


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
