"""Mounts a filesystem with a binding, and puts our callbacks in the place of the binding's."""

import ctypes
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.index.base.text import printable
from tfrecordfs.vfs.fuse.adapter import Filesystem
from tfrecordfs.vfs.fuse.writable import WritableFilesystem

from .callbacks import Callbacks
from .loading import Binding
from .writing import WritingCallbacks

# With no path for an open file, libfuse holds no lock on its name during a slow read.
_FEATURES = "use_ns flag_nullpath_ok flag_nopath flag_utime_omit_ok"
_CACHE_SECONDS = 60  # we tell the kernel of every change, so this is only a backstop
_REMEMBER_SECONDS = 60  # for which libfuse keeps a node id that the kernel has forgotten
_BEYOND_FUSEPY = ("flock", "fallocate")  # its table ends before these


class Place(NamedTuple):
    """Where and how a filesystem is mounted."""

    point: str
    source: str
    allow_other: bool
    noexec: bool


def serve(
    binding: Binding, filesystem: Filesystem, place: Place, on_mounted: Callable[[], Mounted]
) -> None:
    """Mount, and serve until unmounted or signalled. If mounting fails, this simply returns.

    `on_mounted` is called inside the first request, where touching the mount would deadlock. What
    it raises ends the mount, and is raised from here.
    """
    has_writes = isinstance(filesystem, WritableFilesystem)
    # Other processes and hosts may change the job's files, and libfuse has one time for all files.
    cache_seconds = 0 if has_writes else _CACHE_SECONDS
    options: dict[str, object] = {
        "ro": not has_writes,
        "noexec": place.noexec,
        "fsname": _as_latin1(printable(place.source).replace("\\", "\\\\").replace(",", "\\,")),
        "subtype": "tfrecordfs",
        "use_ino": True,
        "attr_timeout": min(cache_seconds, 1) if filesystem.has_logs else cache_seconds,
        "entry_timeout": cache_seconds,
        "allow_other": place.allow_other,
        "default_permissions": place.allow_other,
    }
    # Node ids must last for retiring inodes, and for ever for NFS re-export. A mount with writes is
    # never exported, and would keep a node for every temporary file.
    options |= {"remember": _REMEMBER_SECONDS} if has_writes else {"noforget": True}
    if binding.version[0] == 2:
        options["nonempty"] = bool(os.listdir(place.point))
        # Without hard_remove, a rename over an open file would be two steps, and leave a file.
        options["big_writes"] = options["hard_remove"] = has_writes
    elif binding.version >= (3, 12):
        # So that reads which hang can't take them all. Each wait for a lock takes one too.
        options["max_threads"] = 100_000 if has_writes else 160
    callbacks = (WritingCallbacks if has_writes else Callbacks)(binding, filesystem, on_mounted)
    # The binding looks at this only to learn which callbacks and features are wanted.
    names = {name for name in dir(type(callbacks)) if name[0] != "_"}.difference(_BEYOND_FUSEPY)
    wanted = SimpleNamespace(**dict.fromkeys([*names, *_FEATURES.split()], True))
    with (
        _in_the_table(binding, callbacks),
        suppress(RuntimeError),  # a failed mount, or with mfusepy also an end by a signal
    ):
        binding.module.FUSE(
            wanted, _as_latin1(place.point), encoding="latin-1", foreground=True, **options
        )
    # libfuse 2 leaves SIGPIPE fatal, and Python expects an exception for a pipe that is closed.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    if callbacks.failure:
        raise callbacks.failure


@contextmanager
def _in_the_table(binding: Binding, callbacks: Callbacks) -> Iterator[None]:
    """Put our callbacks in place of the binding's, as it fills in libfuse's table.

    That table follows libfuse's ABI, whereas the methods of a binding's `FUSE` class change between
    its releases.
    """
    module: Any = binding.module
    usual = module.fuse_operations
    fields = list(usual._fields_)
    if binding.name == "fusepy":
        info = POINTER(module.fuse_file_info)
        fields += [
            *((name, c_void_p) for name in ("poll", "write_buf", "read_buf")),
            ("flock", CFUNCTYPE(c_int, c_char_p, info, c_int)),
            ("fallocate", CFUNCTYPE(c_int, c_char_p, c_int, c_int64, c_int64, info)),
        ]

    def start(table: Any) -> None:
        for name in filter(partial(hasattr, callbacks), _BEYOND_FUSEPY):
            setattr(table, name, getattr(table, name))

    def set_field(table: Any, name: str, value: Any) -> None:
        prototype = type(value)
        if callable(value):  # the other fields are flags
            value = prototype(partial(callbacks, name))
        ctypes.Structure.__setattr__(table, name, value)

    members = {"_fields_": fields, "__init__": start, "__setattr__": set_field}
    module.fuse_operations = type(usual)(usual.__name__, (ctypes.Structure,), members)
    try:
        yield
    finally:
        module.fuse_operations = usual


def _as_latin1(text: str) -> str:
    """fusepy can't encode a name that is not UTF-8, but Latin-1 carries any bytes."""
    return os.fsencode(text).decode("latin-1")
