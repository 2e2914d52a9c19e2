"""Processes that do to files what they are told, one step at a time.

    actor.py FOLDER COUNT

Each line of input is the JSON of a process's number, a method of `Actor`, and its arguments. Each
line of output is the JSON of the result, or of the name of the error.
"""

import errno
import fcntl
import json
import mmap
import multiprocessing
import os
import stat
import struct
import sys
import zlib

FLOCK = struct.Struct("hhqqi4x")


def described(found):
    if stat.S_ISDIR(found.st_mode):
        return found.st_mode
    return found.st_mode, found.st_size, found.st_nlink


class Actor:
    """A slot holds a descriptor, and another a mapping."""

    def __init__(self, folder):
        self.top, self.fds, self.maps = folder, {}, {}
        os.chdir(folder)

    def fd(self, slot):
        return self.fds.get(slot, 999)

    def open(self, slot, name, flags):
        fd = os.open(name, flags, 0o644)
        if slot in self.fds:
            self.close(slot)
        self.fds[slot] = fd

    def close(self, slot):
        os.close(self.fds.pop(slot, 999))

    def close_a_twin(self, slot):
        os.close(os.dup(self.fd(slot)))

    def read(self, slot, size):
        return zlib.crc32(os.read(self.fd(slot), size))

    def pread(self, slot, size, offset):
        return zlib.crc32(os.pread(self.fd(slot), size, offset))

    def write(self, slot, byte, size):
        return os.write(self.fd(slot), bytes([byte]) * size)

    def pwrite(self, slot, byte, size, offset):
        return os.pwrite(self.fd(slot), bytes([byte]) * size, offset)

    def seek(self, slot, whence):
        if stat.S_ISREG(os.fstat(self.fd(slot)).st_mode):
            return os.lseek(self.fd(slot), 0, whence)
        return None

    def set_flags(self, slot, flags):
        fcntl.fcntl(self.fd(slot), fcntl.F_SETFL, flags)

    def fstat(self, slot):
        return described(os.fstat(self.fd(slot)))

    def has_name(self, slot, name):
        return os.path.samestat(os.fstat(self.fd(slot)), os.stat(name))

    def on_fd(self, slot, function, *arguments):
        getattr(os, function)(self.fd(slot), *arguments)

    def flock(self, slot, operation):
        fcntl.flock(self.fd(slot), operation | fcntl.LOCK_NB)

    def lock(self, slot, command, kind, start, length):
        if not stat.S_ISREG(os.fstat(self.fd(slot)).st_mode):
            return None
        found = fcntl.fcntl(self.fd(slot), command, FLOCK.pack(kind, 0, start, length, 0))
        return FLOCK.unpack(found)[0] == fcntl.F_UNLCK

    def map(self, slot):
        if size := os.fstat(self.fd(slot)).st_size:
            self.maps[slot] = mmap.mmap(self.fd(slot), size)

    def unmap(self, slot):
        self.maps.pop(slot, None)

    def poke(self, slot, byte, offset):
        """Returns all that the mapping then holds."""
        mapping = self.maps.get(slot)
        if not (size := mapping and min(len(mapping), mapping.size())):
            return None
        mapping[offset % size] = byte
        return zlib.crc32(mapping[:size])

    def stat(self, name):
        return described(os.lstat(name))

    def whole(self, name):
        with open(name, "rb") as file:
            return zlib.crc32(file.read())

    def listing(self, name):
        return sorted((each.name, each.is_symlink()) for each in os.scandir(name))

    def enter(self, name):
        os.chdir(os.path.join(self.top, name))

    def link(self, old, new):
        os.link(old, new, follow_symlinks=False)

    def on_names(self, function, *arguments):
        return getattr(os, function)(*arguments)


def serve(folder, connection):
    actor = Actor(folder)
    while step := connection.recv():
        try:
            connection.send(getattr(actor, step[0])(*step[1:]))
        except OSError as error:
            connection.send(errno.errorcode[error.errno])


if __name__ == "__main__":
    context, connections = multiprocessing.get_context("fork"), []
    for _ in range(int(sys.argv[2])):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(sys.argv[1], theirs), daemon=True).start()
        theirs.close()
        connections.append(ours)
    for line in sys.stdin:
        number, *step = json.loads(line)
        connections[number].send(step)
        print(json.dumps(connections[number].recv()), flush=True)
