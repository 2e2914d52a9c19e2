"""The few calls into a running libfuse session that neither binding wraps.

They can block on requests in progress, so they must never be made from a FUSE handler.
"""

import ctypes
import errno
import os
import struct
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

from tfrecordfs.index.base.mounts import Mounted, mounts

from .requirements import Binding

_ROOT = 1
_RENAME = 12  # the opcode, from the kernel's fuse.h
_NO_SUCH_REQUEST = 1 << 62  # the kernel drops a reply to a request that it never made


class _Buffer(ctypes.Structure):
    """libfuse's fuse_buf."""

    _fields_ = (
        ("size", c_size_t),
        ("flags", c_int),
        ("mem", c_char_p),
        ("fd", c_int),
        ("pos", c_int64),
        ("mem_size", c_size_t),
    )


class Session:
    def __init__(self, binding: Binding, fuse: int, mount: Mounted) -> None:
        """`fuse` is the address of libfuse's struct fuse."""
        self._library = library = binding.library
        self._mount = mount
        library.fuse_get_session.restype = c_void_p
        self._session = self._channel = c_void_p(library.fuse_get_session(c_void_p(fuse)))
        if binding.version[0] == 2:
            library.fuse_session_next_chan.restype = c_void_p
            self._channel = c_void_p(library.fuse_session_next_chan(self._session, None))

    def node_id(self, path: bytes) -> int:
        """The number by which the kernel and libfuse know a path. An NFS file handle holds it."""
        if not path:
            return _ROOT
        try:
            return self._ask_kernel(path)
        except OSError:  # a folder above the mount point may have been renamed
            self._mount = next(
                (each for each in mounts() if each.id == self._mount.id), self._mount
            )
            return self._ask_kernel(path)

    def _ask_kernel(self, path: bytes) -> int:
        handle = ctypes.create_string_buffer(struct.pack("I", 12), 20)
        mount_id = c_int()
        absolute = os.fsencode(self._mount.point) + b"/" + path
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.name_to_handle_at(-1, absolute, handle, ctypes.byref(mount_id), 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        if mount_id.value != self._mount.id:
            raise OSError(errno.EXDEV, "another filesystem is at the mount point now")
        high, low = struct.unpack_from("II", handle, 8)
        return int(high << 32 | low)

    def rename(self, folder: int, old: bytes, new: bytes) -> None:
        """Rename in libfuse's table of nodes alone, by handing it the kernel's form of request."""
        body = struct.pack("Q", folder) + old + b"\0" + new + b"\0"
        head = struct.pack("IIQQ16x", 40 + len(body), _RENAME, _NO_SUCH_REQUEST, folder)
        request = _Buffer(len(head + body), 0, head + body)
        self._library.fuse_session_process_buf(self._session, ctypes.byref(request), self._channel)

    def forget_name(self, folder: int, name: bytes) -> None:
        notify = self._library.fuse_lowlevel_notify_inval_entry
        notify(self._channel, c_uint64(folder), name, c_size_t(len(name)))

    def forget_content(self, node: int) -> None:
        """Drop the kernel's copy of a node's attributes and pages."""
        notify = self._library.fuse_lowlevel_notify_inval_inode
        notify(self._channel, c_uint64(node), c_int64(0), c_int64(0))
