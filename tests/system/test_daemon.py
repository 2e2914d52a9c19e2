"""The daemon's control socket and its start, when things go wrong. Each runs in its own process."""

import subprocess
import sys

from kit import is_mounted, shard, write


def test_the_control_socket_waits_when_it_is_out_of_descriptors():
    program = """
import os, resource, socket, threading, time
from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.vfs.daemon import control
calls = []
def accept(self):
    calls.append(1)
    raise OSError(24, "Too many open files")
real, socket.socket.accept = socket.socket.accept, accept
mount = Mounted(0, f"test-{os.getpid()}", "/", "", "", [f"user_id={os.geteuid()}"])
control.listen(mount, {"ping": lambda: {"pong": 1}})
time.sleep(0.3)
socket.socket.accept = real
assert control.ask(mount, "ping") == {"pong": 1}
assert 0 < len(calls) < 100, len(calls)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_daemon_that_fails_once_it_has_mounted_says_so_and_unmounts(
    data, tmp_path, mount, binding
):
    program = """
from tfrecordfs.vfs.daemon import control
def listen(*_): raise OSError(97, "Address family not supported")
control.listen = listen
import tfrecordfs.__main__
"""
    mount.points.append(point := tmp_path / "mnt")
    command = [sys.executable, "-c", program, "mount", write(data, {"a": shard([b"x"])}), point]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "Address family not supported" in result.stderr
    assert not is_mounted(point)


def test_a_daemon_that_lingers_does_not_answer_for_the_next_mount():
    program = """
import os
from tfrecordfs.index.base.mounts import Mounted
from tfrecordfs.vfs.daemon import control
mount = Mounted(0, f"test-{os.getpid()}", "/", "", "", [f"user_id={os.geteuid()}"])
for age in range(8):
    control.listen(mount, {"age": lambda age=age: {"age": age}})
    assert control.ask(mount, "age") == {"age": age}
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
