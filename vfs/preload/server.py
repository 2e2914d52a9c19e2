"""Answers preloaded readers. `protocol` says what they ask."""

import errno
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import blake2b
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from tfrecordfs.index.base.process import call_libc
from tfrecordfs.index.records.framing import Bytes
from tfrecordfs.index.records.segments import SEGMENT
from tfrecordfs.index.storage.record_table import RecordTable
from tfrecordfs.vfs import errands
from tfrecordfs.vfs.view.version import Version
from tfrecordfs.vfs.view.view import View
from tfrecordfs.vfs.writes.storage import Descriptor

from . import protocol
from .lease import Lease
from .protocol import FAILED, READ, REAL_FILE, SERVED, UNANSWERED, Reply, Request

log = logging.getLogger(__name__)

_MOST_THREADS = 256
_PATIENCE = 10  # seconds, for a request to arrive
_MFD_FLAGS = 3  # MFD_CLOEXEC and MFD_ALLOW_SEALING
_F_ADD_SEALS, _SEALED_SIZE, _SEALED_BYTES = 1033, 7, 8
_LARGE_TABLE = 64 << 10  # bytes


class _Answer(NamedTuple):
    reply: Reply
    body: Bytes = b""
    fds: Sequence[int] = ()


class Server:
    def __init__(self, view: View, take: Callable[[Request], Lease | None]) -> None:
        """`take` gives a share of the lease that a request is for. It may raise OSError."""
        self._view = view
        self._take = take
        self._key = os.urandom(16)
        self._address = f"tfrecordfs-reader/{os.urandom(15).hex()}".encode()
        self._socket: socket.socket
        self._lock = threading.Lock()  # over all that follows
        self._threads = self._idle = 0
        self._generation = 0
        # Each user has a board, so that none can disturb another's readers.
        self._boards: dict[int, tuple[int, memoryview]] = {}
        self._offers = WeakValueDictionary[bytes, Descriptor]()  # by secret, while they are open
        self._tables = WeakKeyDictionary[RecordTable, Descriptor]()

    def ticket(self, secret: bytes) -> bytes:
        """The first ticket starts the server."""
        with self._lock:
            if not self._threads:
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.bind(b"\0" + self._address)
                self._socket.listen(socket.SOMAXCONN)
                self._view.news.listeners.append(self)
                self._add_thread()
        return protocol.TICKET.pack(self._address, secret, self._proof(secret))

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
                words[protocol.GENERATION] = self._generation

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
                    self._converse(connection)
            except Exception:
                log.exception("Could not answer a preloaded reader.")
            with self._lock:
                self._idle += 1

    def _converse(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        process, user, _ = struct.unpack("iII", credentials)
        if user not in (0, os.geteuid()) and not self._view.options.allow_other:
            return
        connection.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _PATIENCE, 0)
        )
        received = connection.recv(protocol.REQUEST.size, socket.MSG_WAITALL)
        if len(received) != protocol.REQUEST.size:
            return
        request = Request(*protocol.REQUEST.unpack(received))
        errands.answer_while(lambda: _is_there(connection))
        with ExitStack() as until_sent:
            try:
                reply, body, fds = self._answer(request, process, user, until_sent)
            except OSError:
                reply, body, fds = _Answer(Reply(FAILED))
            head = protocol.REPLY.pack(self._proof(request.secret), *reply)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
            if rest := memoryview(body)[connection.sendmsg([head, body], rights) - len(head) :]:
                connection.sendall(rest)

    def _answer(self, request: Request, process: int, user: int, held: ExitStack) -> _Answer:
        """`held` gets what must stay open until the answer has gone, for its descriptors."""
        if request.question == REAL_FILE and (real := self._offers.get(request.secret)):
            held.callback(lambda: real)  # it is closed as soon as nothing refers to it
            return _Answer(Reply(SERVED), fds=[real.fd])
        if not (lease := self._take(request)):
            return _Answer(Reply(UNANSWERED))
        held.enter_context(closing(lease))
        if request.question == READ:
            buffer = memoryview(bytearray(min(request.most, SEGMENT)))
            done, is_exposed = lease.read_into(buffer, request, process)
            return _Answer(Reply(SERVED, is_exposed=is_exposed, following=done), buffer[:done])
        generation = self._generation  # before the plan, or a stand-in could come between them
        count, plan = lease.plan(request, process)
        fds = [self._board_of(user)] if count else []
        # The source's descriptor gives more than the view does, and so needs the source's rights.
        may_read = count and user in (0, os.geteuid(), lease.opener)
        if may_read and (source := lease.source()) is not None:
            fds.append(source)
            with suppress(OSError):  # we are out of descriptors or memory
                if table := lease.table(request):
                    fds.append(held.enter_context(self._shared(table)))
        reply = Reply(SERVED, lease.version, lease.size, generation, following=count)
        return _Answer(reply, plan, fds)

    @contextmanager
    def _shared(self, table: RecordTable) -> Iterator[int]:
        """A large table keeps its file, so that all readers have the same pages."""
        if not (file := self._tables.get(table)):
            data = b"".join((array("Q", table.firsts), table.lengths, table.tags))
            file = Descriptor.taking(_memory_file(data, _SEALED_SIZE | _SEALED_BYTES))
            if len(data) > _LARGE_TABLE:
                self._tables[table] = file
        yield file.fd

    def _board_of(self, user: int) -> int:
        with self._lock:
            if user not in self._boards:
                fd = _memory_file(bytes(mmap.PAGESIZE), _SEALED_SIZE)
                words = memoryview(mmap.mmap(fd, mmap.PAGESIZE)).cast("Q")
                words[protocol.GENERATION] = self._generation
                self._view.stats.tallies.append(words[protocol.BYTES_READ :][:1])
                self._boards[user] = fd, words
            return self._boards[user][0]


def _memory_file(data: bytes, seals: int) -> int:
    """With its size sealed, no one who has it can make another's mapping crash."""
    fd = call_libc("memfd_create", b"tfrecordfs", _MFD_FLAGS)  # conda's Pythons lack this
    try:
        if os.write(fd, data) < len(data):
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        fcntl.fcntl(fd, _F_ADD_SEALS, seals)
    except OSError:
        os.close(fd)
        raise
    return fd


def _is_there(connection: socket.socket) -> bool:
    """A reader sends nothing after its request, so anything to read is its end."""
    watch = select.poll()
    watch.register(connection, select.POLLIN)
    return not watch.poll(0)
