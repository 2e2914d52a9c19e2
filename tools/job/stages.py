"""The two ways to put the view before a command: a mount, and where there is no FUSE, an export.

A mount for --in-place is made in a private folder like any other. The command's namespace takes a
copy of it at the source's path, and the first is then detached. So the daemon stays outside and
sees the real source, and the mount ends with the last process that can see it.
"""

import logging
import os
import sys
from contextlib import ExitStack, closing, suppress

from tfrecordfs.index.base.errors import Error, FuseUnavailable
from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.index.base.text import count, quote, some_names
from tfrecordfs.index.storage.location import refuse_inside
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.events import is_eventful
from tfrecordfs.tools.output.terminal import tell
from tfrecordfs.tools.steps import exporter
from tfrecordfs.tools.steps.indexing import open_dataset, summarise, update
from tfrecordfs.tools.steps.layout import note_layout
from tfrecordfs.tools.steps.serving import mount_options, prepared
from tfrecordfs.vfs.daemon import background, control, mountpoint
from tfrecordfs.vfs.daemon.daemon import Exported, MountOptions
from tfrecordfs.vfs.fuse import requirements
from tfrecordfs.vfs.preload import library
from tfrecordfs.vfs.preload.protocol import EXPORT_VARIABLE
from tfrecordfs.vfs.stats import Substitutions
from tfrecordfs.vfs.view.trail import Trail
from tfrecordfs.vfs.view.view import View
from tfrecordfs.vfs.writes.links import Links

from . import namespace
from .account import Account
from .arguments import redirected, without_strays
from .private_folder import PrivateFolder

log = logging.getLogger(__name__)

_GRACE = 2.0  # seconds
_CHECKED = "Only reads through the preloaded reader, such as TensorFlow's, are checked."
_UNCHECKED = "Reads are not checked: damage from now on will reach it."
_LINKS = "Intact files are links, so a write to one changes the source."
_USE_BRACES = "leave out --in-place, and write {} in the command where the folder belongs"


class Stage:
    """What is set up is undone by `resources`."""

    point: str  # where the command finds the view
    _daemon: Mounted | None = None  # how to reach it
    _log: str

    def __init__(
        self, source: str, settings: Settings, account: Account, resources: ExitStack
    ) -> None:
        self.covers: dict[str, str] = {}  # for the command's namespace
        self.environment: dict[str, str] = {}  # what the command gets besides our own
        reader = not settings.no_preload and library.path()
        if reader and library.fits(reader, account.fields["command"][0]):
            self.environment["LD_PRELOAD"] = library.preloading(reader)
        self._folder: PrivateFolder | None = None
        self._source = source
        self._settings = settings
        self._account = account
        self._resources = resources

    def on_ready(self) -> None:
        """The command's namespace has been made."""

    def conclude(self) -> None:
        """The command has ended, and the account is to be filled in."""
        account = self._account
        if not self._daemon:
            account.fields["complete"] = True
            return
        try:
            state = control.ask(self._daemon, "status")
            groups = control.ask(self._daemon, "stand_ins", timeout=None)["groups"]
        except Error:
            tell("The daemon ended before the command.")
            account.fields["log"] = self._log
            return
        account.fields["complete"] = True
        account.state, account.stand_ins = state, [Substitutions(*each) for each in groups]
        if account.may_be_due_to_the_data(state):
            with suppress(Error):  # the account is complete without it
                account.trail = Trail(**control.ask(self._daemon, "trail"))
        if is_eventful(state):
            account.fields["log"] = self._log
        elif self._folder and not self._settings.log:
            with suppress(FileNotFoundError):
                os.unlink(self._log)

    def _serve(self, view: View, served_by: str) -> None:
        settings, fields = self._settings, self._account.fields
        if settings.in_place and view.options.other_files != "show" and not view.tree.only:
            fields["command"], strays = without_strays(fields["command"], view)
            fields["removed_arguments"] = strays
            if strays:
                names = ", ".join(map(quote, strays)) if settings.verbose else some_names(strays)
                taken = f"Took {count(len(strays), 'stray')} out of the arguments"
                tell(f"{taken}: {names}")
        self._account.serving(view, served_by, "LD_PRELOAD" in self.environment)


class Mount(Stage):
    def set_up(self) -> None:
        settings, source = self._settings, self._source
        place = settings.at
        forbidden = namespace.why_forbidden() if settings.in_place else ""
        if forbidden:
            place = self._over_the_source(forbidden)
        elif not place:
            self._folder = self._resources.enter_context(closing(PrivateFolder()))
            place = self._folder.view
        is_private = settings.in_place and not forbidden
        with prepared(source, place, settings, sys.stderr, self._account.indexed) as (
            view,
            options,
        ):
            tree = view.tree
            self.point = tree.source if is_private else options.point
            if is_private:
                self.covers[tree.source] = os.path.join(options.point, tree.only or ".")
                if view.options.writes == tree.source:
                    for target, alias in Links(view, True).hold_targets(options.point).items():
                        self.covers[target] = os.path.join(options.point, alias)
            self._serve(view, "mount")
            pid, self._log = background.detach(
                view, options._replace(is_private=is_private), ends_with_parent=True
            )
        self._resources.callback(self._stop, pid, options.point)
        self._daemon = mountpoint.require(options.point)
        if forbidden:
            log.warning(
                "Namespaces are forbidden here (%s), so the view covers %s for everyone on this "
                "host until the command ends.",
                forbidden,
                quote(self.point),
            )

    def on_ready(self) -> None:
        if self.covers and self._folder and self._daemon:
            mountpoint.detach(self._daemon.point, lazy=True)
            self._folder.close()

    def _stop(self, daemon: int, point: str) -> None:
        """What the command has left running, such as a `tee`, may still be writing its files."""
        if self.covers and self._daemon and self._account.state:
            with suppress(Error):  # the daemon may end before it can answer
                control.ask(self._daemon, "linger")
            if not mountpoint.ends_within(daemon, _GRACE):
                log.warning(
                    "The command has left processes behind. They keep the view until they end."
                )
        else:
            mountpoint.stop(daemon, point)

    def _over_the_source(self, forbidden: str) -> str:
        source = self._source
        if mountpoint.ours_at(source):
            why = "another mount is already over it"
        elif os.path.isfile(source):
            why = "a single file can't be mounted over"
        elif os.path.isdir(source) and os.geteuid() and not os.access(source, os.W_OK):
            why = "you can't mount over a folder that you can't write to"
        else:
            return source
        requirements.check_device()  # without FUSE, there is other advice to give
        cause = f"namespaces are forbidden here ({forbidden}), and {why}"
        raise Error(source, cause, f"{namespace.ALLOW_THEM} Or {_USE_BRACES}.")


class Export(Stage):
    def set_up(self, lack: FuseUnavailable) -> None:
        """`lack` says why there is no mount."""
        settings, source = self._settings, self._source
        is_source = os.path.realpath(settings.view.writes or source) == os.path.realpath(source)
        if settings.view.writes and not (settings.in_place and is_source):
            raise _refusal(lack, "an export can't keep the command's files", "leave out --writes")
        at = settings.at and mountpoint.prepare(settings.at, source)
        if at:
            refuse_inside(os.path.realpath(source), at, "the export")
        self._resources.callback(self._name_what_is_left)
        self._folder = folder = self._resources.enter_context(closing(PrivateFolder(True, at)))
        with open_dataset(source, settings) as dataset:
            refuse_inside(dataset.tree.source, folder.view, "TMPDIR")
            is_summarised = (
                self._account.fields["totals"] is not None
            )  # before the mount was refused
            self._account.indexed(found := update(dataset, settings))
            if is_summarised:
                found.report.enforce()
            else:
                summarise(dataset, found, settings, sys.stderr)
            export = exporter.Export(dataset, found, settings, folder.view)
            export.write(folder.ledger)
            note_layout(export.view, folder.view)
            self._serve(export.view, "export")
            self.point = dataset.tree.source if settings.in_place else folder.view
            beyond = self._put_in_place(export, folder.view, lack) if settings.in_place else _LINKS
            if self.environment:
                options = mount_options(dataset, found, settings, folder.view, None)
                self._check_reads(View(dataset, found, settings.view), options, export, folder)
        why = ": ".join(filter(None, (lack.path, lack.cause)))
        checked = _CHECKED if self._daemon else _UNCHECKED
        tell(f"There is no FUSE here ({why}), so the command reads an export. {checked} {beyond}")
        if export.left_out and not settings.in_place:
            names = some_names(export.left_out)
            log.warning("Left out of the export, as a glob for the shards would match: %s", names)

    def _check_reads(
        self, view: View, options: MountOptions, export: exporter.Export, folder: PrivateFolder
    ) -> None:
        """Start a daemon for the preloaded reader."""
        is_copy = {output.item.path: output.link is None for output in export.outputs}
        exported = Exported(f"export-{os.urandom(8).hex()}", self.point, is_copy, folder.ticket)
        options = options._replace(export=exported)
        pid, self._log = background.detach(view, options, ends_with_parent=True)
        self._resources.callback(mountpoint.stop, pid, folder.view)
        self._daemon = control.without_table_entry(exported.name)
        self.environment[EXPORT_VARIABLE] = folder.ticket

    def _put_in_place(self, export: exporter.Export, folder: str, lack: FuseUnavailable) -> str:
        """Returns a sentence about what can still reach the command."""
        fields, root = self._account.fields, export.view.tree.root
        forbidden = namespace.why_forbidden() if export.written else ""
        if not forbidden:
            self.covers = {os.path.join(root, p): os.path.join(folder, p) for p in export.written}
            return "A glob in the script still finds strays."
        if not (command := redirected(fields["command"], export.view, folder)):
            why = f"namespaces are forbidden too ({forbidden}), and no argument names a shard"
            raise _refusal(lack, why, _USE_BRACES)
        fields["command"] = command
        return "Namespaces are forbidden too, so only the shards in its arguments are clean."

    def _name_what_is_left(self) -> None:
        if (folder := self._folder) and os.path.isdir(folder.view) and os.listdir(folder.view):
            tell(f"The command wrote files into the export. They are kept in {quote(folder.view)}.")


def _refusal(lack: FuseUnavailable, why: str, advice: str) -> FuseUnavailable:
    return FuseUnavailable(lack.path, f"{lack.cause}, and {why}", f"{lack.advice} Or {advice}.")
