"""Runs the installed command, and the real TensorFlows that judge what it serves."""

import contextlib
import errno
import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import zlib
from pathlib import Path

from kit import is_mounted, wait_for

from tfrecordfs.vfs.preload import library

COMMAND = str(Path(sys.executable).with_name("tfrecordfs"))
READERS = Path(__file__).with_name("readers")
PRELOAD = {"LD_PRELOAD": library.locate()}


def cli(*args, code=0, prefix=(), env=None, text=True, timeout=120, **options):
    result = subprocess.run(
        [*prefix, COMMAND, *map(str, args)],
        capture_output=True,
        encoding="utf-8" if text else None,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        **options,
    )
    assert code in (None, result.returncode), result
    assert "Traceback" not in str(result.stderr), result.stderr
    return result


def without_tensorflow(*args):
    program = "import sys; sys.modules['tensorflow'] = None; import tfrecordfs.__main__"
    command = [sys.executable, "-c", program, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def on_terminal(*args, columns=80, code=0, cwd=None, **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = {**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8", **env}
    command, output = [COMMAND, *args], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env, cwd=cwd) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == code, output
    return output.decode().replace("\r\n", "\n")


@contextlib.contextmanager
def started(*args, prefix=(), **options):
    """The command, in a session of its own and with text pipes. It is killed if it is left over."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*prefix, COMMAND, *map(str, args)]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes, **options) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


@contextlib.contextmanager
def rclone_mount(folder, point, *flags):
    """Mounts a folder as rclone does a bucket, and yields rclone's process."""
    point.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RCLONE_")}
    command = ["rclone", "mount", "--config", "", *flags, folder, point]
    with subprocess.Popen(command, env=env) as rclone:
        try:
            wait_for(lambda: is_mounted(point))
            yield rclone
        finally:
            subprocess.run(["fusermount3", "-uz", point], timeout=30)
            rclone.kill()


def report(source, *args, **options):
    found = json.loads(cli("report", source, *args, "--json", **options).stdout)
    found["by_path"] = {file["path"]: file for file in found["files"]}
    return found


def status(point, **options):
    return json.loads(cli("status", point, "--json", **options).stdout)


def log_of(point):
    return Path(status(point)["log"]).read_text()


def read_preloaded(path):
    """As `Path.read_bytes`, in a process that has the preloaded reader."""
    command, env = ["dd", f"if={path}", "bs=256K", "status=none"], {**PRELOAD, "LC_ALL": "C"}
    result = subprocess.run(command, capture_output=True, env=env, timeout=120)
    if b"Input/output error" in result.stderr:
        raise OSError(errno.EIO, result.stderr.decode())
    assert result.returncode == 0, result.stderr
    return result.stdout


def digests(payloads):
    return [zlib.crc32(payload) for payload in payloads]


class TensorFlow:
    """One TensorFlow process, kept for many questions because it is slow to start."""

    def __init__(self, python, is_preloaded=False):
        self.python = python
        self._env = PRELOAD if is_preloaded else {}
        self._process = None

    def ask(self, question, **arguments):
        self._process = self._process or subprocess.Popen(
            [self.python, READERS / "server.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, **self._env},
        )
        try:
            print(
                json.dumps([question, arguments], default=str), file=self._process.stdin, flush=True
            )
            return json.loads(self._process.stdout.readline())
        except BaseException:
            self.close()
            raise

    def read(self, *patterns, encoding="none", parse=False):
        """One epoch: the queue reader on 1.15, and tf.data otherwise. Returns (records, error).

        A record is its payload's CRC, or with `parse` its `id` feature.
        """
        compression = "" if encoding == "none" else encoding.upper()
        return tuple(self.ask("read", patterns=patterns, compression=compression, parse=parse))

    def close(self):
        if process := self._process:
            self._process = None
            with process:
                process.kill()
