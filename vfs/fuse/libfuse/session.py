"""The few calls of libfuse that neither binding wraps. They are here to retire inodes.

Why inodes are retired
----------------------
The kernel keeps a file's size and cached pages with its inode, and not with each open descriptor.
Both bindings use libfuse's path API, which keeps a table with one inode for each path and never
gives a path a second one. So if a shard is replaced while a job has it open, and we simply served
the new version, that job would see the size change and would read pages of both versions.

On a local filesystem the old inode lives on without a name, and the path gets a new one. We get
the same effect by *retiring* the old inode:

1. `Session.rename` hands libfuse a rename request, built as the kernel would have sent it. libfuse
   moves the old inode, in its own table only, to a random name that no listing shows.
2. `Session.forget_name` tells the kernel to drop its cached entry for the path.
3. The next lookup finds no inode for the path, so libfuse makes a new one, with an empty cache.

Why that is safe
----------------
- Open files do not notice. Their reads name a file handle, which holds its own version. Their
  `fstat` comes under the random name, and `inodes` answers that with the old attributes.
- libfuse locks a path while it renames it. It waits for the requests on that path that are being
  answered, and holds back new ones. So none is answered from a mix of the two versions. A lookup
  takes no such lock, so the rename also waits a moment for the last one; see `Inodes.renaming`.
- The kernel never made the rename request, so it discards libfuse's reply. We tell it from a job's
  own renames by the random name, so nothing in the source is touched.
- Right bytes never depend on it. If retiring fails or is slow, a new version is opened under the
  old inode with `direct_io`, which bypasses that inode's size and cache. `stat` is then stale, and
  reading through `mmap`, which needs the cache, fails.

`inodes` decides when to retire, and `handles` covers an `open` that is first to find a change.
"""

import ctypes
import errno
import os
import struct
import threading
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

from tfrecordfs.index.base.mounts import Mounted, mounts
from tfrecordfs.index.base.process import call_libc

from .loading import Binding

# Constants from the kernel's headers.
ROOT_ID = 1
_LOOKUP, _RENAME = 1, 12

_NO_SUCH_REQUEST = 1 << 62


class _Thread(threading.local):
    is_asking = False  # whether the request that libfuse is answering is our own


class _Buffer(ctypes.Structure):
    """libfuse's struct fuse_buf."""

    _fields_ = (
        ("size", c_size_t),
        ("flags", c_int),
        ("mem", c_char_p),
        ("fd", c_int),
        ("pos", c_int64),
        ("mem_size", c_size_t),
    )


class Session:
    """The `inodes.Kernel` of a real mount.

    Its calls wait for callbacks of the path API to end, so from one of those they would deadlock.
    """

    mount: Mounted

    def __init__(self, binding: Binding, fuse: c_void_p) -> None:
        self._library = library = binding.library
        self.thread = _Thread()
        library.fuse_get_session.restype = c_void_p
        self.pointer = self._channel = c_void_p(library.fuse_get_session(fuse))
        if binding.version[0] == 2:
            library.fuse_session_next_chan.restype = c_void_p
            self._channel = c_void_p(library.fuse_session_next_chan(self.pointer, None))

    def node_id(self, path: bytes) -> int:
        if not path:
            return ROOT_ID
        try:
            return self._ask_kernel(path)
        except OSError:  # a folder above the mount point may have been renamed
            self.mount = next((m for m in mounts() if m.id == self.mount.id), self.mount)
            return self._ask_kernel(path)

    def _ask_kernel(self, path: bytes) -> int:
        """The path API never shows a node id, but the kernel puts it in NFS file handles."""
        handle = ctypes.create_string_buffer(struct.pack("I", 12), 20)
        mount_id = c_int()
        absolute = os.fsencode(self.mount.point) + b"/" + path
        call_libc("name_to_handle_at", -1, absolute, handle, ctypes.byref(mount_id), 0)
        if mount_id.value != self.mount.id:
            raise OSError(errno.EXDEV, "another filesystem is at the mount point now")
        high, low = struct.unpack_from("II", handle, 8)
        return int(high << 32 | low)

    def rename(
        self, folder: int, old: bytes, new: bytes, new_folder: int = 0, requester: int = 0
    ) -> None:
        body = struct.pack("Q", new_folder or folder) + old + b"\0" + new + b"\0"
        self._ask_libfuse(_RENAME, folder, body, requester)

    def look_up(self, folder: int, name: bytes, requester: int) -> None:
        """The callback learns the path. It must answer with an error, or an inode would be made."""
        self._ask_libfuse(_LOOKUP, folder, name + b"\0", requester)

    def _ask_libfuse(self, opcode: int, node: int, body: bytes, requester: int) -> None:
        """The request starts with the kernel's struct fuse_in_header."""
        head = struct.pack("IIQQ8xI4x", 40 + len(body), opcode, _NO_SUCH_REQUEST, node, requester)
        request = ctypes.byref(_Buffer(len(head + body), 0, head + body))
        self.thread.is_asking = True
        self._library.fuse_session_process_buf(self.pointer, request, self._channel)
        self.thread.is_asking = False

    def forget_name(self, folder: int, name: bytes) -> None:
        notify = self._library.fuse_lowlevel_notify_inval_entry
        notify(self._channel, c_uint64(folder), name, c_size_t(len(name)))

    def forget_content(self, node: int, start: int = 0, size: int = 0) -> None:
        notify = self._library.fuse_lowlevel_notify_inval_inode
        notify(self._channel, c_uint64(node), c_int64(start), c_int64(size))
