"""What puts one source's view before a command, and accounts for it. `stages` has the two kinds.

A stage is opened, is given the verdicts on its source, serves them, and is concluded.
"""

import os
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.index.base.text import count, quote, some_names
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.tools.output.events import is_eventful
from tfrecordfs.tools.output.terminal import tell
from tfrecordfs.tools.steps.indexing import command_for, describe
from tfrecordfs.tools.steps.serving import Site
from tfrecordfs.vfs.daemon import control, mountpoint
from tfrecordfs.vfs.preload import library
from tfrecordfs.vfs.stats import Substitutions
from tfrecordfs.vfs.view.trail import Trail
from tfrecordfs.vfs.view.view import View

from .account import Account
from .arguments import without_strays
from .private_folder import PrivateFolder
from .share import Share
from .sources import Source


class Stage(ABC):
    """What is set up is undone by `resources`."""

    point: str  # where the command finds the view
    _daemon: Mounted | None = None  # how to reach it
    _log: str
    _site: Site
    _found: Snapshot

    def __init__(self, source: Source, share: Share, account: Account, resources: ExitStack):
        path, _, settings = source
        if settings.in_place:
            mountpoint.clear_dead(path)
            if not (settings.view.writes or settings.view.allow_other) and os.path.isdir(path):
                settings = settings.but(writes=path)
        self.covers: dict[str, str] = {}  # for the command's namespace
        self.environment: dict[str, str] = {}  # what the command gets besides our own
        reader = not settings.no_preload and library.path()
        if reader and library.fits(reader, account.fields["command"][0]):
            self.environment["LD_PRELOAD"] = library.preloading(reader)
        self._folder: PrivateFolder | None = None
        self._source, self._settings, self._share = path, settings, share
        self._account, self._resources = account, resources
        self._is_described = share.facts["totals"] is not None  # before a mount was refused
        self._damaged_at_first: set[str] | None = None  # only if shards are pending
        self._has_ended = False

    @abstractmethod
    def open(self, until_served: ExitStack, patience: float | None) -> Dataset:
        """Do all that can fail before the scan. The dataset is then to be updated."""

    def take(self, found: Snapshot) -> None:
        """Note the verdicts, which may yet be refused."""
        self._found, report = found, found.report
        self._share.facts |= {"totals": report.totals._asdict(), "missing": report.missing}
        if self._account.receipt:
            self._share.facts |= report.in_a_receipt()
        if pending := found.catalog.pending():
            self._damaged_at_first = {each.path for each in report.worst}
            sizes = [row.size for row in pending]
            self._share.facts |= {"unscanned_shards": len(sizes), "unscanned_bytes": sum(sizes)}
        if not (self._settings.quiet or self._is_described):
            describe(self._site.dataset, found, self._settings, sys.stderr)

    @abstractmethod
    def serve(self) -> None: ...

    def on_ready(self) -> None:
        """The command's namespace has been made."""
        if self._damaged_at_first is not None:
            threading.Thread(target=self._tell_of_refusal, daemon=True).start()

    def conclude(self) -> None:
        """The command has ended, and its share of the account is to be filled in."""
        share, self._has_ended = self._share, True
        if not self._daemon:
            share.facts["complete"] = True
            return
        try:
            self._take_late_scans(self._daemon)
            state = control.ask(self._daemon, "status")
            groups = control.ask(self._daemon, "stand_ins", timeout=None)["groups"]
        except Error:
            tell("The daemon ended before the command.")
            share.facts["log"] = self._log
            return
        share.facts |= {"complete": True, "totals": state["totals_at_start"]}
        if self._damaged_at_first is not None:
            share.facts |= {name: state[name] for name in ("fingerprint", "layout")}
        share.state, share.stand_ins = state, [Substitutions(*each) for each in groups]
        if self._account.may_be_due_to_the_data():
            with suppress(Error):  # the account is complete without it
                share.trail = Trail(**control.ask(self._daemon, "trail"))
        if is_eventful(state):
            share.facts["log"] = self._log
        elif self._folder and not self._settings.log:
            with suppress(FileNotFoundError):
                os.unlink(self._log)

    def _accepted(self) -> Snapshot:
        """The verdicts, which are given up here so that no daemon holds them for ever."""
        found = self._found
        del self._found
        if self._settings.quiet and not self._is_described:  # a refusal names the loss itself
            describe(self._site.dataset, found, self._settings, sys.stderr)
        return found

    def _note_view(self, view: View, served_by: str) -> None:
        settings, fields = self._settings, self._account.fields
        if settings.in_place and view.options.other_files != "show" and not view.tree.only:
            fields["command"], strays = without_strays(fields["command"], view)
            fields["removed_arguments"] += strays
            if strays:
                names = ", ".join(map(quote, strays)) if settings.verbose else some_names(strays)
                taken = f"Took {count(len(strays), 'stray')} out of the arguments"
                tell(f"{taken}: {names}")
        fields["preloaded"] = "LD_PRELOAD" in self.environment
        self._share.stand_ins, self._share.facts["served_by"] = view.stats.stand_ins, served_by
        if self._account.receipt:
            self._share.facts |= view.identity()
        self._account.write()

    def _tell_of_refusal(self) -> None:
        assert self._daemon
        with suppress(Error):
            refusal = control.ask(self._daemon, "late_refusal", timeout=None)["refusal"]
            if refusal and not self._has_ended:
                tell(f"{refusal} Damaged shards no longer open, and `run` will exit with 3.")

    def _take_late_scans(self, daemon: Mounted) -> None:
        if self._damaged_at_first is None:
            return
        share = self._share
        with suppress(Error):  # its source may hang, and the status has the totals too
            share.facts |= control.ask(daemon, "late_scans")
        paths = (each["path"] for each in share.facts["losses"])
        if late := [share.named(path) for path in paths if path not in self._damaged_at_first]:
            report = command_for("report", self._source, self._settings)
            found = f"Found damaged after the start: {some_names(late)}."
            share.late_losses = f"{found} For details: {report}"
