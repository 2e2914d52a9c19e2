"""The process behind a mount: mounts a view, answers its control socket, and ends cleanly."""

import gc
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tfrecordfs.index.base import allocator
from tfrecordfs.index.base.errors import Error, FuseUnavailable, LossError
from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.report import ReportTotals
from tfrecordfs.vfs.fuse.adapter import Filesystem
from tfrecordfs.vfs.fuse.libfuse import mounting
from tfrecordfs.vfs.fuse.libfuse.loading import Binding
from tfrecordfs.vfs.fuse.writable import WritableFilesystem
from tfrecordfs.vfs.preload import library
from tfrecordfs.vfs.view.trail import trail_of
from tfrecordfs.vfs.view.view import View

from . import control, mountpoint
from .control import Reply

log = logging.getLogger(__name__)

_MOST_LISTED = 10_000  # stand-ins in the status


class Exported(NamedTuple):
    """What stands in for a mount where there is no FUSE."""

    name: str  # of the control socket
    seen_at: str  # where the command finds it
    is_copy: dict[str, bool]  # for each of its paths; the others are links
    ticket_file: str


class MountOptions(NamedTuple):
    point: str
    binding: Binding | None  # None goes with `export`
    shown: Mapping[str, object]  # the options that `status` shows besides those of the view
    totals: ReportTotals  # when the mount began
    metrics: tuple[str, int] | None
    read_ahead: int
    log: str | None
    noexec: bool = False
    # The mount is about to be detached from `point`, and live on at the source's path in the
    # mount namespace of one job.
    is_private: bool = False
    export: Exported | None = None


class Daemon:
    def __init__(self, view: View, options: MountOptions, ready: Callable[[], None]) -> None:
        """`ready` is called once reads work."""
        self._view = view
        self._options = options
        self._ready = ready
        self._filesystem = _filesystem_for(view, options)
        self._mount: Mounted | None = None
        self._metrics: str | None = None
        self._started = time.time()
        self.lingers = False  # see `_linger`
        self._stderr = os.dup(2)
        self._root = os.dup(2) if options.is_private else None  # `_announce` opens it

    def run(self) -> None:
        """Serve until unmounted or signalled."""
        view, options = self._view, self._options
        _tune_process()
        if options.metrics:
            from . import metrics

            self._metrics = metrics.serve(options.metrics, view.stats, self._shards)
        self._serve()

    def _serve(self) -> None:
        view, options = self._view, self._options
        assert options.binding
        # libfuse and fusermount explain a failure only on stderr, so that goes into a pipe until
        # the mount exists.
        complaints, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.dup2(writing, 2)
        os.close(writing)
        try:
            source, others = view.tree.source, view.options.allow_other
            place = mounting.Place(options.point, source, others, options.noexec)
            mounting.serve(options.binding, self._filesystem, place, self._mounted)
        finally:
            os.dup2(self._stderr, 2)
        if self._mount is None:
            raise self._refusal(os.fsdecode(os.read(complaints, 1 << 16)))
        stats = self._view.stats
        log.info(
            "Unmounted %s. Healed reads: %d, restored: %d, stand-ins: %d, failed reads: %d.",
            quote(self._options.point),
            stats.healed_reads,
            stats.restored_records,
            stats.substituted_records,
            stats.failed_reads,
        )

    def _refusal(self, complaint: str) -> Error:
        cause = "can't mount: " + (
            complaint.strip().rpartition("\n")[2] or "libfuse gave no reason"
        )
        if "mounting over filesystem type" in complaint:
            cause = "can't mount: fusermount does not allow it on this type of filesystem"
            advice = "Choose a mount point on a local disk."
            return Error(self._options.point, cause, advice)
        if "write access" in complaint or "mountpoint" in complaint or "mount point" in complaint:
            return Error(
                self._options.point, cause, "Choose a folder that you own and can write to."
            )
        advice = "Run `tfrecordfs doctor`; a container needs CAP_SYS_ADMIN."
        return FuseUnavailable(self._options.point, cause, advice)

    def _mounted(self) -> Mounted:
        os.dup2(self._stderr, 2)
        self._mount = mount = mountpoint.top_at(self._options.point)
        if mount is None:
            cause = "the mount is missing from /proc/self/mountinfo"
            raise Error(self._options.point, cause, "Check that /proc is mounted.")
        self._listen(mount)
        threading.Thread(target=self._announce, args=(mount,), daemon=True).start()
        return mount._replace(point=f"/proc/self/fd/{self._root}") if self._root else mount

    def _listen(self, mount: Mounted) -> None:
        answers = (
            self._status,
            self._reload,
            self._beneath,
            self._stand_ins,
            self._trail,
            self._late_scans,
            self._late_refusal,
            self._linger,
        )
        control.listen(mount, {answer.__name__[1:]: answer for answer in answers})

    def _announce(self, mount: Mounted) -> None:
        with suppress(OSError):
            os.stat(mount.point)  # returns once the kernel has our answer to its first request
            if self._root:
                os.dup2(root := os.open(mount.point, os.O_PATH), self._root, inheritable=False)
                os.close(root)
        if self._options.read_ahead:  # only root may
            with (
                suppress(OSError),
                open(f"/sys/class/bdi/{mount.device}/read_ahead_kb", "w") as knob,
            ):
                knob.write(str(self._options.read_ahead))
        source = quote(self._view.tree.source)
        log.info("Serving %s at %s with %s.", source, quote(mount.point), self._options.binding)
        self._ready()
        threading.Thread(target=self._view.prepare, name="backlog", daemon=True).start()
        allocator.trim()

    def _beneath(self) -> Reply:
        """Our process id, and the path by which others can reach what the mount covers."""
        tree, pid = self._view.tree, os.getpid()
        path = f"/proc/{pid}/root{tree.source}" if self._root else tree.reach(self._options.point)
        others = {each: f"/proc/{pid}/root{each}" for each in tree.held_links.values()}
        return {"pid": pid, "path": path, "others": others}

    def _linger(self) -> Reply:
        """Let go of a private mount. It then ends with the last process that can see it."""
        if self._root:
            self.lingers = True
            os.dup2(self._stderr, self._root, inheritable=False)
        return {}

    def _stand_ins(self) -> Reply:
        """All of them, as the fields of `Substitutions`."""
        groups = self._view.stats.stand_ins
        return {"groups": [(shard, [*records], [*donors]) for shard, records, donors in groups]}

    def _trail(self) -> Reply:
        return trail_of(self._view)._replace(time=self._view.stats.last_open)._asdict()

    def _late_scans(self) -> Reply:
        """What a receipt has of the report, with the pending shards that anyone has scanned."""
        backlog = self._view.backlog
        backlog.catch_up()
        return backlog.report.in_a_receipt() if backlog.report else {}

    def _late_refusal(self) -> Reply:
        """The answer comes only when there is a refusal, or when none can come any more."""
        backlog = self._view.backlog
        backlog.is_settled.wait()
        return {"refusal": backlog.refusal and str(backlog.refusal)}

    def _shards(self) -> dict[str, int]:
        catalog = self._view.contents.catalog
        rows = map(catalog.rows.get, list(self._view.news.suspects))
        suspect = {row.path for row in rows if row and row.kind == "shard"}
        lossy = catalog.lossy()
        salvaged = sum(bool(row.skips) and row.path not in suspect for row in lossy)
        restored = sum(not (row.skips or row.path in suspect) for row in catalog.patched())
        shards = sum(row.kind == "shard" and not row.pending for row in catalog.rows.values())
        return {
            "intact": shards - restored - salvaged - len(suspect),
            "restored": restored,
            "salvaged": salvaged,
            "suspect": len(suspect),
            "unusable": sum(row.kind == "unusable" for row in lossy),
            "left_out": len(catalog.failures),
        }

    def _status(self) -> Reply:
        view, stats, dataset = self._view, self._view.stats, self._view.dataset
        listed = sorted(islice(stats.substitutions, _MOST_LISTED))
        binding, backlog = self._options.binding, view.backlog
        totals = backlog.totals(self._options.totals)
        at_the_start = max(0, totals.dropped_records - backlog.dropped_in_report)
        return {
            "format": 1,
            "source": dataset.tree.source,
            "mountpoint": dataset.tree.source if self._root else self._options.point,
            "private": self._options.is_private,
            "pid": os.getpid(),
            "started": int(self._started),
            "binding": binding and binding.name,
            "libfuse": binding and "{}.{}".format(*binding.version),
            "preload": library.path(),
            "index": dataset.store.folder,
            "log": self._options.log,
            "metrics": self._metrics,
            "options": {**view.options._asdict(), **self._options.shown},
            **view.identity(),
            "shards": self._shards(),
            "refusal": backlog.refusal and str(backlog.refusal),
            "records": view.contents.catalog.records,
            "open_files": len(self._filesystem.handles.open),
            "opens": stats.opens,
            "shard_opens": stats.shard_opens,
            "bytes_served": stats.bytes_served,
            "bytes_in_process": stats.bytes_in_process,
            "healed_reads": stats.healed_reads,
            "failed_reads": stats.failed_reads,
            "outages": stats.outages,
            "waiting_since": stats.waiting_since and round(stats.waiting_since),
            "totals_at_start": totals._asdict(),
            "dropped_records": at_the_start + stats.dropped_records,
            "dropped_by_shard": stats.dropped_by_shard.copy(),
            "exact_failures": sorted(stats.exact_failures.copy()),
            "refused_write": stats.refused_write,
            "restored_records": stats.restored_records,
            "substituted_records": stats.substituted_records,
            "substitutions": [each._asdict() for each in listed],
        }

    def _reload(self) -> Reply:
        try:
            report = self._view.reload()
        except LossError as error:
            advice = f"Nothing has changed. {error.advice} Other limits need a new mount."
            raise LossError(error.path, error.cause, advice) from None
        if failure := self._filesystem.inodes.settle():
            cause = f"reloaded, but the kernel keeps some old sizes ({failure})"
            raise Error(
                self._options.point, cause, "Mount it again when its readers have finished."
            )
        totals, gone = report.totals, report.gone[:10]
        del report
        allocator.trim()
        log.info("Reloaded: %d shards, %d records.", totals.shards, totals.records)
        return {"totals": totals._asdict(), "gone": gone}


def _filesystem_for(view: View, options: MountOptions) -> Filesystem:
    if not (folder := view.options.writes) or options.export:
        return Filesystem(view)
    is_in_place = options.is_private or options.point == view.tree.source
    return WritableFilesystem(view, folder, is_in_place)


def _tune_process() -> None:
    os.chdir("/")
    # libfuse unmounts on these, but only takes over those that are at their defaults.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    allocator.reuse_buffers()
    gc.freeze()  # the collector need not go over the catalog again and again


def notify_systemd() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1\n", "\0" + address[1:] if address[0] == "@" else address)
