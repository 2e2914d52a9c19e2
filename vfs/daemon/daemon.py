"""The process behind a mount: mounts a view, answers its control socket, and ends cleanly."""

import gc
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tfrecordfs.index.base import allocator as heap
from tfrecordfs.index.base.errors import Error, FuseUnavailable, LossError
from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.index.base.text import quote
from tfrecordfs.vfs.fuse import adapter
from tfrecordfs.vfs.fuse.libfuse import Session
from tfrecordfs.vfs.fuse.requirements import WITHOUT_FUSE, Binding
from tfrecordfs.vfs.view.view import View

from . import control, mountpoint
from .control import Reply

log = logging.getLogger(__name__)

READ_AHEAD_KB = 1024  # more is no faster, and lets fewer hung readers fill the kernel's queue
_STATES = ("intact", "salvaged", "suspect", "unusable", "left_out")


class MountOptions(NamedTuple):
    point: str
    binding: Binding
    metrics: tuple[str, int] | None = None
    read_ahead: int = READ_AHEAD_KB
    log: str | None = None


class Daemon:
    def __init__(self, view: View, options: MountOptions) -> None:
        self._view = view
        self._options = options
        self._handlers = adapter.create(options.binding, view, self._mounted)
        self._ready: Callable[[], None] = lambda: None
        self._mount: Mounted | None = None
        self._metrics: str | None = None
        self._started = time.time()
        self._stderr = -1

    def run(self, ready: Callable[[], None]) -> None:
        """Serve until unmounted or signalled. `ready` is called once reads work."""
        self._ready = ready
        self._view.dataset.store.must_save = False
        _tune_process()
        if self._options.metrics:
            from . import metrics

            self._metrics = metrics.serve(self._options.metrics, self._view.stats, self._shards)
        # libfuse and its helper explain a failure only on stderr.
        self._stderr, (complaints, writing) = os.dup(2), os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.dup2(writing, 2)
        os.write(writing, b"\n")
        # mfusepy's loop also ends in RuntimeError after a signal, so `_mount` tells what happened.
        with suppress(RuntimeError):
            try:
                self._handlers.run(self._options.point, self._view.dataset.tree.source)
            finally:
                os.dup2(self._stderr, 2)
        if self._mount is None:
            raise self._refusal(os.fsdecode(os.read(complaints, 1 << 16)))
        stats = self._view.stats
        log.info(
            "Unmounted %s. Healed reads: %d, stand-ins: %d, failed reads: %d.",
            quote(self._options.point),
            stats.healed_reads,
            stats.substituted_records,
            stats.failed_reads,
        )

    def _refusal(self, complaint: str) -> Error:
        cause = "can't mount: " + (
            complaint.strip().rpartition("\n")[2] or "libfuse gave no reason"
        )
        if "write access" in complaint or "mountpoint" in complaint or "mount point" in complaint:
            return Error(
                self._options.point, cause, "Choose a folder that you own and can write to."
            )
        advice = f"Run `tfrecordfs doctor`; a container needs CAP_SYS_ADMIN. {WITHOUT_FUSE}"
        return FuseUnavailable(self._options.point, cause, advice)

    def _mounted(self, fuse: int) -> None:
        """Inside libfuse's first request, where touching the mount would deadlock."""
        os.dup2(self._stderr, 2)
        self._mount = mount = mountpoint.top_at(self._options.point)
        assert mount
        self._handlers.inodes.start(Session(self._options.binding, fuse, mount))
        control.listen(
            mount, {"status": self._status, "reload": self._reload, "beneath": self._beneath}
        )
        threading.Thread(target=self._announce, args=(mount,), daemon=True).start()

    def _announce(self, mount: Mounted) -> None:
        with suppress(OSError):
            os.stat(mount.point)  # returns once the kernel has our answer to its first request
        if self._options.read_ahead:  # only root may
            with (
                suppress(OSError),
                open(f"/sys/class/bdi/{mount.device}/read_ahead_kb", "w") as knob,
            ):
                knob.write(str(self._options.read_ahead))
        source = quote(self._view.dataset.tree.source)
        log.info("Serving %s at %s with %s.", source, quote(mount.point), self._options.binding)
        self._ready()
        heap.trim()

    def _beneath(self) -> Reply:
        return {"pid": os.getpid(), "path": self._view.dataset.tree.reach(self._options.point)}

    def _shards(self) -> dict[str, int]:
        suspects, entries = self._view.dataset.suspects, self._view.context.catalog.entries
        states: Counter[str] = Counter(dict.fromkeys(_STATES, 0))
        for path, kind, skips in entries.scan("path", "kind", "skips"):
            if kind == "shard":
                states["suspect" if path in suspects else "salvaged" if skips else "intact"] += 1
            elif kind != "other":
                states["unusable" if kind == "unusable" else "left_out"] += 1
        return dict(states)

    def _status(self) -> Reply:
        view, stats, dataset = self._view, self._view.stats, self._view.dataset
        checks = dataset.options.checks
        assert dataset.store.location
        return {
            "format": 1,
            "source": dataset.tree.source,
            "mountpoint": self._options.point,
            "pid": os.getpid(),
            "started": int(self._started),
            "binding": self._options.binding.name,
            "libfuse": "{}.{}".format(*self._options.binding.version),
            "index": dataset.store.location.folder,
            "log": self._options.log,
            "metrics": self._metrics,
            "options": {
                **view.options._asdict(),
                "exclude": dataset.options.exclude,
                "max_loss": dataset.options.max_loss,
                "allow_empty": dataset.options.allow_empty,
                "frozen": dataset.options.frozen,
                "check_example": checks.example,
                "require_feature": checks.features,
                "check_image": checks.images,
            },
            "fingerprint": view.fingerprint(),
            "shards": self._shards(),
            "records": sum(
                n
                for n, kind in view.context.catalog.entries.scan("records", "kind")
                if kind == "shard"
            ),
            "open_files": self._handlers.open_files,
            "bytes_served": stats.bytes_served,
            "healed_reads": stats.healed_reads,
            "failed_reads": stats.failed_reads,
            "substituted_records": stats.substituted_records,
            "substitutions": [each._asdict() for each in stats.substitutions],
        }

    def _reload(self) -> Reply:
        try:
            totals = self._view.reload().totals
        except LossError as error:
            advice = "Nothing has changed. Mend those files, or mount again with other limits."
            raise LossError(error.path, error.cause, advice) from None
        if failure := self._handlers.inodes.settle():
            cause = f"reloaded, but the kernel keeps some old sizes ({failure})"
            raise Error(
                self._options.point, cause, "Mount it again when its readers have finished."
            )
        heap.trim()
        log.info("Reloaded: %d shards, %d records.", totals.shards, totals.records)
        return {"totals": totals._asdict()}


def _tune_process() -> None:
    os.chdir("/")
    # libfuse unmounts on these, but only takes over those that are at their defaults.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    heap.reuse_buffers()
    gc.freeze()


def notify_systemd() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1\n", "\0" + address[1:] if address[0] == "@" else address)
