"""Answers preloaded readers. `protocol` says what they ask."""

import ctypes
import fcntl
import logging
import mmap
import os
import select
import socket
import struct
import threading
import time
from array import array
from collections.abc import Sequence
from contextlib import closing, suppress
from hashlib import blake2b
from typing import Protocol
from weakref import WeakValueDictionary

from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.segments import SEGMENT
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.view.view import View
from tfrecordfs.vfs.writes.storage import Descriptor

from .lease import Lease
from .protocol import (
    BYTES_READ,
    FAILED,
    GENERATION,
    READ,
    REAL_FILE,
    REPLY,
    REQUEST,
    SERVED,
    TICKET,
    UNANSWERED,
    Reply,
    Request,
)

log = logging.getLogger(__name__)

_MOST_IDLE, _MOST_THREADS = 8, 256
_PATIENCE = 10  # seconds, for a request to arrive
_MFD_FLAGS = 3  # MFD_CLOEXEC and MFD_ALLOW_SEALING
_F_ADD_SEALS, _SEALED_SIZE = 1033, 7


class Leases(Protocol):
    def take(self, request: Request) -> Lease | None:
        """A share of the lease that a request is for, to be closed after it. May raise OSError."""


class Server:
    def __init__(self, view: View, leases: Leases) -> None:
        self._view = view
        self._leases = leases
        self._key = os.urandom(16)
        self._address = f"tfrecordfs-reader/{os.urandom(15).hex()}".encode()
        self._socket: socket.socket
        self._lock = threading.Lock()  # over all that follows
        self._threads = self._idle = 0
        self._generation = 0
        # Each user has a board, so that none can disturb another's readers.
        self._boards: dict[int, tuple[int, memoryview]] = {}
        self._offers = WeakValueDictionary[bytes, Descriptor]()  # by secret, while they are open

    def ticket(self, secret: bytes) -> bytes:
        """The first ticket starts the server."""
        with self._lock:
            if not self._threads:
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.bind(b"\0" + self._address)
                self._socket.listen(socket.SOMAXCONN)
                self._view.add_listener(self)
                self._add_thread()
        return TICKET.pack(self._address, secret, self._proof(secret))

    def offer(self, handle: int, real: Descriptor) -> bytes:
        """The ticket for the real file behind an open file of the job's."""
        secret = self._proof(b"%d" % handle)
        with self._lock:
            self._offers[secret] = real
        return self.ticket(secret)

    def _proof(self, secret: bytes) -> bytes:
        return blake2b(secret, key=self._key, digest_size=16).digest()

    # The view's `Listener`

    def bytes_changed(self, path: str) -> None:
        """Readers get their plans again, and so learn of the new stand-ins."""
        with self._lock:
            self._generation += 1
            for _, words in self._boards.values():
                words[GENERATION] = self._generation

    def versions_replaced(self, paths: list[str]) -> None:
        """An open file keeps its version."""

    def forget(self, version: Version, start: int, stop: int) -> bool:
        return True

    # The threads. One is always free to accept, because the others may wait out an outage.

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, name="readers", daemon=True).start()
        self._threads += 1
        self._idle += 1

    def _work(self) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:  # we are out of descriptors for now
                time.sleep(0.1)
                continue
            with self._lock, suppress(RuntimeError):  # or out of threads
                self._idle -= 1
                if not self._idle and self._threads < _MOST_THREADS:
                    self._add_thread()
            try:
                with connection, suppress(OSError, errands.Abandoned):  # the reader has gone
                    self._answer(connection)
            except Exception:
                log.exception("Could not answer a preloaded reader.")
            with self._lock:
                if self._idle >= _MOST_IDLE:
                    self._threads -= 1
                    return
                self._idle += 1

    def _answer(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        process, user, _ = struct.unpack("iII", credentials)
        if user not in (0, os.geteuid()) and not self._view.options.allow_other:
            return
        connection.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _PATIENCE, 0)
        )
        if len(received := connection.recv(REQUEST.size, socket.MSG_WAITALL)) != REQUEST.size:
            return
        request = Request(*REQUEST.unpack(received))
        if request.question == REAL_FILE:
            real = self._offers.get(request.secret)
            reply, fds = Reply(SERVED if real else UNANSWERED), [real.fd] if real else []
            self._send(connection, request, reply, fds=fds)
            return
        errands.answer_while(lambda: _is_there(connection))
        try:
            lease = self._leases.take(request)
        except OSError:
            self._send(connection, request, Reply(FAILED))
            return
        if lease is None:
            self._send(connection, request, Reply(UNANSWERED))
            return
        with closing(lease):
            if request.question == READ:
                self._send_bytes(connection, request, lease, process)
            else:
                self._send_plan(connection, request, lease, process, user)

    def _send_bytes(
        self, connection: socket.socket, request: Request, lease: Lease, process: int
    ) -> None:
        buffer = memoryview(bytearray(min(request.most, SEGMENT)))
        try:
            done, is_exposed = lease.read_into(buffer, request, process)
        except OSError:
            self._send(connection, request, Reply(FAILED))
        else:
            reply = Reply(SERVED, is_exposed=is_exposed, following=done)
            self._send(connection, request, reply, buffer[:done])

    def _send_plan(
        self, connection: socket.socket, request: Request, lease: Lease, process: int, user: int
    ) -> None:
        generation = self._generation  # before the plan, or a stand-in could come between them
        count, plan = lease.plan(request, process)
        fds = [self._board_of(user)] if count else []
        # The source's descriptor gives more than the view does, and so needs the source's rights.
        may_read = count and user in (0, os.geteuid(), lease.opener)
        if may_read and (source := lease.source()) is not None:
            fds.append(source)
        reply = Reply(SERVED, lease.version, lease.size, generation, following=count)
        self._send(connection, request, reply, plan, fds)

    def _send(
        self,
        connection: socket.socket,
        request: Request,
        reply: Reply,
        body: Bytes = b"",
        fds: Sequence[int] = (),
    ) -> None:
        head = REPLY.pack(self._proof(request.secret), *reply)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        if rest := memoryview(body)[connection.sendmsg([head, body], rights) - len(head) :]:
            connection.sendall(rest)

    def _board_of(self, user: int) -> int:
        with self._lock:
            if user not in self._boards:
                # conda's Pythons have no os.memfd_create.
                fd = ctypes.CDLL(None).memfd_create(b"tfrecordfs-board", _MFD_FLAGS)
                os.ftruncate(fd, mmap.PAGESIZE)
                fcntl.fcntl(fd, _F_ADD_SEALS, _SEALED_SIZE)  # or a reader could have us crash
                words = memoryview(mmap.mmap(fd, mmap.PAGESIZE)).cast("Q")
                words[GENERATION] = self._generation
                self._view.stats.tallies.append(words[BYTES_READ : BYTES_READ + 1])
                self._boards[user] = fd, words
            return self._boards[user][0]


def _is_there(connection: socket.socket) -> bool:
    """A reader sends nothing after its request, so anything to read is its end."""
    watch = select.poll()
    watch.register(connection, select.POLLIN)
    return not watch.poll(0)
