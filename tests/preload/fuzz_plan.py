"""Gives the reader, under ASan and UBSan, the replies of a daemon that has gone wrong.

    tools/dev/fuzz.sh plan [SECONDS]

Whatever the plan says, the reader must not crash or hang, and may give only the true bytes.
"""

import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from array import array
from collections import Counter
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

import hosts
from crc32c import crc32c
from kit import masked, shard

from tfrecordfs.vfs.preload import protocol

PROOF = b"p" * 16
ODD = [0, 1, 2, 255, 1 << 16, (1 << 16) + 1, 1 << 20, (1 << 20) + 1, 1 << 31, 1 << 63, 2**64 - 1]


def true_plan(rng, payloads):
    """How many segments it has, the plan, and the table."""
    firsts = sorted({0, len(payloads), *rng.sample(range(len(payloads)), rng.randrange(3, 12))})
    parts = [shard(payloads[a:b]) for a, b in pairwise(firsts)]
    starts = array("Q", accumulate(map(len, parts), initial=0))
    flags = bytes(rng.choice([0, 0, 0, 1, 2]) for _ in parts)
    plan = b"".join((starts, starts[:-1], array("I", map(crc32c, parts)), flags))
    table = [array("Q", firsts), array("I", map(len, payloads)), *map(masked, payloads)]
    return len(parts), plan, b"".join(table)


def mutated(rng, message):
    message = bytearray(message)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        at, way = rng.randrange(len(message) - 8), rng.random()
        if way < 0.5:
            struct.pack_into("Q", message, at // 8 * 8, rng.choice(ODD))
        elif way < 0.95:
            message[at] ^= 1 << rng.randrange(8)
        else:
            return message[:at]
    return message + rng.choice([b"", b"", bytes(100_000)])


def answer(connection, rng, payloads, data, fds):
    request = protocol.Request(*protocol.REQUEST.unpack(connection.recv(protocol.REQUEST.size)))
    if request.question == protocol.READ:
        part = data[request.offset :][: request.most]
        connection.sendall(
            protocol.REPLY.pack(PROOF, 0, 1, 0, 0, rng.randrange(2), len(part)) + part
        )
        return
    count, plan, table = true_plan(rng, payloads)
    message = mutated(rng, protocol.REPLY.pack(PROOF, 0, 1, len(data), 0, 0, count) + plan)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(mutated(rng, table))
        every = [*fds, file.fileno()]
        sent = rng.choice([fds, every, every, every, fds[::-1], every * 2, []])
        socket.send_fds(connection, [message], sent)


def fuzz(host, folder, goes_on, seed=0):
    """Returns how many readings came to the end, and how many did not."""
    rng, outcomes = random.Random(seed), Counter()
    payloads = [rng.randbytes(rng.randrange(80_000)) for _ in range(28)]
    (path := folder / "shard").write_bytes(data := shard(payloads))
    (board := folder / "board").write_bytes(bytes(16))
    address = os.urandom(24).hex().encode()
    ticket = struct.pack("Q", protocol.GET_TICKET) + protocol.TICKET.pack(address, b"", PROOF)
    identity = struct.pack("QQ", path.stat().st_dev, path.stat().st_ino)
    (folder / "ticket").write_bytes(ticket + identity)

    def serve():
        with suppress(OSError):
            while True:
                with server.accept()[0] as connection, suppress(OSError):
                    answer(connection, rng, payloads, data, [shared.fileno(), source.fileno()])

    env = {**os.environ, protocol.EXPORT_VARIABLE: str(folder / "ticket")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        socket.socket(socket.AF_UNIX) as server,
        open(path) as source,
        open(board, "r+") as shared,
    ):
        server.bind(b"\0" + address)
        server.listen()
        threading.Thread(target=serve, daemon=True).start()
        with subprocess.Popen([*host, "on_request", path, path, path], env=env, **pipes) as job:
            while goes_on(outcomes.total()):
                job.stdin.write(b"\n")
                outcomes[int(job.stdout.readline()) == len(data)] += 1
            assert len(os.listdir(f"/proc/{job.pid}/fd")) == 3, "descriptors have leaked"
        server.shutdown(socket.SHUT_RDWR)
    assert job.returncode == 0 and any(board.read_bytes())
    return outcomes[True], outcomes[False]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        program = hosts.build("ASan and UBSan", Path(scratch))
        deadline, seed = time.monotonic() + float(sys.argv[1]), random.randrange(1 << 32)
        print(f"The seed is {seed}.", flush=True)
        counts = fuzz(program, Path(scratch), lambda _: time.monotonic() < deadline, seed)
        print("{:,} readings came to the end, and {:,} ended early.".format(*counts))
