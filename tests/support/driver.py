"""Runs the installed command, and the real TensorFlows that judge what it serves."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("tfrecordfs"))
READERS = Path(__file__).with_name("readers")


def cli(*args, code=0, prefix=(), env=None, text=True, timeout=120, **options):
    result = subprocess.run(
        [*prefix, COMMAND, *map(str, args)],
        capture_output=True,
        encoding="utf-8" if text else None,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        **options,
    )
    assert result.returncode == code, result
    assert "Traceback" not in str(result.stderr), result.stderr
    return result


def report(source, *args, **options):
    found = json.loads(cli("report", source, "--json", *args, **options).stdout)
    found["by_path"] = {file["path"]: file for file in found["files"]}
    return found


def status(point, **options):
    return json.loads(cli("status", point, "--json", **options).stdout)


def log_of(point):
    return Path(status(point)["log"]).read_text()


def digests(payloads):
    return [zlib.crc32(payload) for payload in payloads]


class TensorFlow:
    """One TensorFlow process, kept for many questions because it is slow to start."""

    def __init__(self, python):
        self.python = python
        self._process = None

    def ask(self, question, **arguments):
        self._process = self._process or subprocess.Popen(
            [self.python, READERS / "server.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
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
