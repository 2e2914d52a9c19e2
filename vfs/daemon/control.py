"""The daemon's control socket, both ends: one line of JSON each way.

The socket is in the abstract namespace, so there is no file to protect or to leave behind. Each
end checks who the other is.
"""

import json
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tfrecordfs.index.base import errors
from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.mounts import OUR_TYPE, Mounted, mounts

log = logging.getLogger(__name__)

Reply = dict[str, Any]


def _prefix(mount: Mounted) -> str:
    return f"tfrecordfs/{mount.device}/"


def _peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def pack_error(error: Error) -> Reply:
    return {"error": [type(error).__name__, error.path, error.cause, error.advice]}


def unpack(reply: Reply) -> Reply:
    if "error" in reply:
        name, *fields = reply["error"]
        raise getattr(errors, name, Error)(*fields)
    return reply


def listen(mount: Mounted, commands: Mapping[str, Callable[[], Reply]]) -> None:
    server = socket.socket(socket.AF_UNIX)
    # A device number is used again once its mount is gone, when that daemon may still be ending.
    # So the newest socket counts. The random part keeps anyone from taking the name first.
    server.bind(f"\0{_prefix(mount)}{time.monotonic_ns():020}-{os.urandom(8).hex()}")
    server.listen()

    def answer(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(10)
            name = connection.recv(64).decode("ascii", "replace")
            try:
                reply = commands[name]()
            except Error as error:
                reply = pack_error(error)
            except Exception as error:
                log.exception("%s failed", name)
                reply = pack_error(Error(mount.point, cause_of(error), "See the mount's log."))
            connection.sendall(json.dumps(reply).encode())

    def accept() -> None:
        while True:
            try:
                connection, _ = server.accept()
                if _peer_uid(connection) in (0, os.geteuid()):
                    threading.Thread(target=answer, args=(connection,), daemon=True).start()
                else:
                    connection.close()
            except (OSError, RuntimeError):  # we are out of descriptors or threads for now
                time.sleep(0.1)

    threading.Thread(target=accept, name="control", daemon=True).start()


def require_owner(mount: Mounted) -> None:
    if os.geteuid() not in (0, mount.owner):
        cause = f"this mount belongs to user {mount.owner}"
        raise Error(mount.point, cause, "Only its owner or root can control it.")


def _sockets() -> list[str]:
    """The names of all daemons' sockets, the newest of each device first."""
    with open("/proc/net/unix", errors="replace") as table:
        names = {line.split()[-1] for line in table}
    return sorted((name for name in names if name.startswith("@tfrecordfs/")), reverse=True)


def unseen_mounts() -> list[Mounted]:
    """Those with a daemon and no line in our table of mounts. Any of them may be this user's."""
    devices = {name.split("/")[1] for name in _sockets()} - {each.device for each in mounts()}
    return list(map(without_table_entry, sorted(devices)))


def without_table_entry(device: str) -> Mounted:
    """Enough of a mount of this user's to reach its daemon."""
    return Mounted(0, device, "", OUR_TYPE, "", [f"user_id={os.geteuid()}"])


def pid_of(mount: Mounted) -> int | None:
    """That of its daemon, or None if that does not answer soon."""
    with suppress(Error):
        return int(ask(mount, "beneath", timeout=2)["pid"])
    return None


def ask(mount: Mounted, command: str, timeout: float | None = 30) -> Reply:
    require_owner(mount)
    for name in _sockets():
        if name.startswith("@" + _prefix(mount)):
            with socket.socket(socket.AF_UNIX) as connection, suppress(OSError, ValueError):
                connection.settimeout(timeout)
                connection.connect("\0" + name[1:])
                if _peer_uid(connection) == mount.owner:
                    connection.sendall(command.encode())
                    with connection.makefile("rb") as stream:
                        return unpack(json.load(stream))
    advice = "If it has died, `tfrecordfs unmount` or `tfrecordfs mount` clears the mount."
    raise Error(mount.point, "the daemon does not answer", advice)
