"""What a job was served, lost and saw twice: as the last lines of `run`, and as its receipt."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tfrecordfs import __version__
from tfrecordfs.index.base.errors import Error, UsageError, cause_of
from tfrecordfs.index.base.text import quote, some_names
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.report import ReportTotals, file_json
from tfrecordfs.tools.output.events import events
from tfrecordfs.tools.output.notes import about_evaluation
from tfrecordfs.vfs.daemon.control import Reply
from tfrecordfs.vfs.stats import Substitutions
from tfrecordfs.vfs.view.view import View

_STREAM = re.compile(r"/dev/(std|fd/)|/proc/")
_JSON_OR_EMPTY = re.compile(rb'\Z|\s*\{\s*["}]')
_DID_NOT_FAIL = 126  # from this exit code on, a command could not start or was killed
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


class Account:
    """It is filled in as the run goes on, and holds nothing large unless there is a receipt."""

    def __init__(self, source: str, command: list[str], receipt: str | None) -> None:
        """The receipt is written at once, so that a wrong path shows and no older one is left."""
        self.state: Reply | None = None  # the daemon's last status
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
        self._receipt = receipt and os.path.abspath(receipt)
        self._stream = _open_if_a_stream(self._receipt) if self._receipt else None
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

    def closing_lines(self, code: int, how_to_read: str, quiet: bool) -> Iterator[str]:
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
        elif 0 < code < _DID_NOT_FAIL and state.get("opens") == 0 and state["binding"]:
            yield f"The command failed, and opened nothing in the view. {how_to_read}"
        if (log := self.fields["log"]) or not quiet:
            nothing = "No record was lost"
            if not self.fields["complete"]:
                nothing = "What it served is not known"
            elif (self.fields["totals"] or {}).get("logs"):  # their losses are not counted here
                nothing = "No training record was lost"
            yield f"{', '.join(events(state)) or nothing}." + (f" Log: {quote(log)}" if log else "")

    def _write(self) -> None:
        """A stream gets only the last version. A file is opened anew for each, because a command
        may clear the folder that it is in. The stand-ins, which may be millions, go one by one.
        """
        if not self._receipt or (self._stream and not self.fields["ended"]):
            return
        state = self._status()
        head = json.dumps(self.fields | {name: state[name] for name in _EVENTS}, indent=1)
        with _writing(self._receipt):
            os.makedirs(os.path.dirname(self._receipt), exist_ok=True)
            with self._stream or open(self._receipt, "w") as file:
                file.write(f'{head[:-2]},\n "substitutions": [')
                for number, each in enumerate(e for group in self.stand_ins for e in group.each()):
                    file.write(f"{',' * bool(number)}\n  {json.dumps(each._asdict())}")
                file.write("\n ]\n}\n")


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


def _open_if_a_stream(path: str) -> IO[str] | None:
    """A file is only checked, so that no data of the user's is overwritten."""
    with _writing(path):
        if _STREAM.match(path) or (os.path.exists(path) and not os.path.isfile(path)):
            return open(path, "a")
        with open(path, "ab+") as old:
            if not _JSON_OR_EMPTY.match(os.pread(old.fileno(), 64, 0)):
                cause = "this file is no receipt, and would be overwritten"
                raise UsageError(path, cause, "Give --receipt another name.")
    return None


@contextmanager
def _writing(receipt: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Give --receipt a file in a folder that you can write to."
        raise Error(receipt, f"can't write the receipt: {cause_of(error)}", advice) from None
