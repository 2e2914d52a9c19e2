"""Finds the open file that a request is for, in a mount and in an export. Any thread may call."""

import os
import resource
import struct
import threading
from collections.abc import Mapping
from contextlib import suppress
from hmac import compare_digest

from tfrecordfs.index.base.paths import open_private
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.vfs.read.readers import Unservable
from tfrecordfs.vfs.view.opener import File
from tfrecordfs.vfs.view.view import View

from .lease import Lease
from .protocol import GET_TICKET, READ, Request
from .server import Server

# Nothing tells us when a file of an export is closed. It is opened again if it is wanted again.
_MOST_KEPT = 1024
_MOST_VERSIONS = 16_384


class MountLeases:
    """A lease lasts as long as the kernel's open file, which all its descriptors share."""

    def __init__(self, view: View) -> None:
        self.server = Server(view, self.take)
        self._lock = threading.Lock()
        self._secrets: dict[File, bytes] = {}
        self._leases: dict[bytes, Lease] = {}

    def ticket(self, file: File, opener: int | None) -> bytes:
        with self._lock:
            if not (secret := self._secrets.get(file)):
                secret = self._secrets[file] = os.urandom(16)
                self._leases[secret] = Lease(file, opener)
        return self.server.ticket(secret)

    def close(self, file: File) -> None:
        """For any file of the mount, with a lease or without."""
        with self._lock:
            lease = self._leases.pop(self._secrets.pop(file, b""), None)
        (lease or file).close()

    def take(self, request: Request) -> Lease | None:
        with self._lock:
            return (lease := self._leases.get(request.secret)) and lease.share()


class ExportLeases:
    """A reader's file is known by its device and inode number, and opened when it first asks."""

    def __init__(self, view: View, folder: str, is_copy: Mapping[str, bool], ticket: str) -> None:
        """`is_copy` has each path of the export in `folder`. `ticket` is the file to write."""
        self._view = view
        self._folder = folder
        self._is_copy = is_copy
        self._secret = os.urandom(16)
        self._most_kept = min(_MOST_KEPT, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._lock = threading.Lock()
        self._leases: dict[object, Lease] = {}  # the one that was used longest ago comes first
        self._versions: dict[object, int] = {}  # a reader with no slot can't remember its own
        rows = view.contents.catalog.rows
        shards = (path for path in is_copy if (row := rows.get(path)) and row.kind == "shard")
        self._paths = {found: path for path in shards if (found := self._identity(path))}
        with open(ticket, "wb", opener=open_private) as file:
            file.write(struct.pack("Q", GET_TICKET) + Server(view, self.take).ticket(self._secret))
            file.writelines(struct.pack("QQ", *identity) for identity in sorted(self._paths))

    def take(self, request: Request) -> Lease | None:
        if not compare_digest(request.secret, self._secret):
            return None
        identity = request.device, request.inode
        key = identity, request.process, request.descriptor
        with self._lock:
            if kept := self._leases.pop(key, None):
                return self._keep(key, kept, request)
            version = request.version or self._versions.get(key)
        path = self._paths.get(identity)
        if path is None or not (version or self._is_ours_to_serve(path, identity)):
            return None
        lease = Lease(self._view.open(path), is_new=not version)
        if version and version != lease.version:
            lease.close()
            changed = Unservable("it has other records than when its reader opened it")
            raise self._view.failures.report("read", path, changed)
        self._view.stats.opened(self._view.contents.catalog.rows.get(path))
        with self._lock:
            if other := self._leases.pop(key, None):  # another thread has opened it too
                other.close()
            return self._keep(key, lease, request)

    def _keep(self, key: object, lease: Lease, request: Request) -> Lease:
        self._versions.pop(key, None)
        self._versions[key] = lease.version
        if len(self._versions) > _MOST_VERSIONS:
            del self._versions[next(iter(self._versions))]
        if request.question == READ and request.offset + request.most >= lease.size:
            return lease  # its reader has come to the end
        if len(self._leases) >= self._most_kept:
            self._leases.pop(next(iter(self._leases))).close()
        self._leases[key] = lease
        return lease.share()

    def _is_ours_to_serve(self, path: str, identity: tuple[int, int]) -> bool:
        """A deleted file's number may be another's now. A copy is better than a changed source."""
        if self._identity(path) != identity:
            return False
        if not self._is_copy[path]:
            return True
        with suppress(OSError):
            source = Stat.of(os.stat(self._view.tree.locate(path)))
            return self._view.lookup(path).describes(source)
        return False

    def _identity(self, path: str) -> tuple[int, int] | None:
        with suppress(OSError):
            return (found := os.stat(os.path.join(self._folder, path))).st_dev, found.st_ino
        return None
