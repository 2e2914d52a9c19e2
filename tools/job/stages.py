"""The two ways to put the view before a command: a mount, and where there is no FUSE, an export.

A mount for --in-place is made in a private folder like any other. The command's namespace takes a
copy of it at the source's path, and the first is then detached. So the daemon stays outside and
sees the real source, and the mount ends with the last process that can see it.
"""

import logging
import os
from contextlib import ExitStack, closing, suppress

from tfrecordfs.index.base.errors import Error, FuseUnavailable
from tfrecordfs.index.base.process import is_dying
from tfrecordfs.index.base.text import quote, some_names
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.storage.location import refuse_inside
from tfrecordfs.tools.output.terminal import tell
from tfrecordfs.tools.steps import exporter
from tfrecordfs.tools.steps.indexing import open_dataset
from tfrecordfs.tools.steps.layout import note_layout
from tfrecordfs.tools.steps.serving import Site, site_for
from tfrecordfs.vfs.daemon import background, control, mountpoint
from tfrecordfs.vfs.daemon.daemon import Exported, MountOptions
from tfrecordfs.vfs.fuse import requirements
from tfrecordfs.vfs.preload.protocol import EXPORT_VARIABLE
from tfrecordfs.vfs.view.view import View
from tfrecordfs.vfs.writes.links import Links

from . import namespace
from .account import Account
from .arguments import redirected
from .private_folder import PrivateFolder
from .share import Share
from .sources import Source
from .stage import Stage

log = logging.getLogger(__name__)

_GRACE = 2.0  # seconds
_CHECKED = "Only reads through the preloaded reader, such as TensorFlow's, are checked."
_UNCHECKED = "Reads are not checked: damage from now on will reach it."
_LINKS = "Intact files are links, so a write to one changes the source."
_USE_BRACES = "leave out --in-place, and write {} in the command where the folder belongs"


class Mount(Stage):
    def open(self, until_served: ExitStack, patience: float | None) -> Dataset:
        settings, place = self._settings, self._settings.at
        self._forbidden = namespace.why_forbidden() if settings.in_place else ""
        if self._forbidden:
            place = self._over_the_source(self._forbidden)
        elif not place:
            self._folder = self._resources.enter_context(closing(PrivateFolder()))
            place = self._folder.view
        site = site_for(self._source, place, settings.but(patience=patience))
        self._site = until_served.enter_context(site)
        return self._site.dataset

    def serve(self) -> None:
        view, options = self._site.view(self._accepted())
        tree, forbidden = view.tree, self._forbidden
        is_private = self._settings.in_place and not forbidden
        self.point = tree.source if is_private else options.point
        if is_private:
            self.covers[tree.source] = os.path.join(options.point, tree.only or ".")
            if view.options.writes == tree.source:
                for target, alias in Links(view, True).hold_targets(options.point).items():
                    self.covers[target] = os.path.join(options.point, alias)
        self._note_view(view, "mount")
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
        super().on_ready()
        if self.covers and self._folder and self._daemon:
            mountpoint.detach(self._daemon.point, lazy=True)
            self._folder.close()

    def _stop(self, daemon: int, point: str) -> None:
        """What the command has left running, such as a `tee`, may still be writing its files."""
        if self.covers and self._daemon and self._share.state:
            with suppress(Error):  # the daemon may end before it can answer
                control.ask(self._daemon, "linger")
            # A daemon that is ending may still be held up by a read of the source.
            if not (mountpoint.ends_within(daemon, _GRACE) or is_dying(daemon)):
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
    def __init__(
        self,
        lack: FuseUnavailable,
        source: Source,
        share: Share,
        account: Account,
        resources: ExitStack,
    ) -> None:
        """`lack` says why there is no mount."""
        super().__init__(source, share, account, resources)
        self._lack = lack

    def open(self, until_served: ExitStack, patience: float | None) -> Dataset:
        """An export has to be whole before the command starts, however long that takes."""
        settings, source, lack = self._settings, self._source, self._lack
        is_source = os.path.realpath(settings.view.writes or source) == os.path.realpath(source)
        if settings.view.writes and not (settings.in_place and is_source):
            raise _refusal(lack, "an export can't keep the command's files", "leave out --writes")
        at = settings.at and mountpoint.prepare(settings.at, source)
        if at:
            refuse_inside(os.path.realpath(source), at, "the export")
        self._resources.callback(self._name_what_is_left)
        self._folder = folder = self._resources.enter_context(closing(PrivateFolder(True, at)))
        dataset = until_served.enter_context(open_dataset(source, settings))
        refuse_inside(dataset.tree.source, folder.view, "TMPDIR")
        self._site = Site(dataset, settings, folder.view, None)
        return dataset

    def serve(self) -> None:
        assert self._folder
        settings, folder, lack = self._settings, self._folder, self._lack
        dataset, found = self._site.dataset, self._accepted()
        export = exporter.Export(dataset, found, settings, folder.view)
        export.write(folder.ledger)
        note_layout(export.view, folder.view)
        self._note_view(export.view, "export")
        self.point = dataset.tree.source if settings.in_place else folder.view
        beyond = self._put_in_place(export, folder.view, lack) if settings.in_place else _LINKS
        if self.environment and self._share is self._account.shares[0]:  # a reader takes one ticket
            options = self._site.mount_options(found)
            self._check_reads(View(dataset, found, settings.view), options, export, folder)
        why = ": ".join(filter(None, (lack.path, lack.cause)))
        checked = _CHECKED if self._daemon else _UNCHECKED
        what = "an export" + f" of {quote(self._source)}" * (len(self._account.shares) > 1)
        tell(f"There is no FUSE here ({why}), so the command reads {what}. {checked} {beyond}")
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
