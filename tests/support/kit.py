"""Builds shards and damage, with none of the product's code."""

import contextlib
import errno
import io
import itertools
import json
import os
import random
import shutil
import struct
import time
import zipfile
import zlib
from pathlib import Path

import pytest
from crc32c import crc32c

MIB = 1 << 20
ROOT = Path(__file__).resolve().parents[2]
SUPPORT = ROOT / "tests" / "support"
SAMPLES = ROOT.parent / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="optional: no ../shared/samples")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


def masked(data):
    crc = crc32c(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + masked(struct.pack("<Q", length))


def frame(payload):
    return header(len(payload)) + payload + masked(payload)


def shard(payloads):
    return b"".join(map(frame, payloads))


def parse(data):
    """The payloads of a shard that must be flawless."""
    payloads, at = [], 0
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        payloads.append(data[at + 12 : at + 12 + length])
        assert data[at : at + 16 + length] == frame(payloads[-1]), f"bad record at {at}"
        at += 16 + length
    return payloads


def start_of(payloads, number):
    return sum(len(payload) + 16 for payload in payloads[:number])


def offset_lines(payloads, ending="\n"):
    """The offset index of a shard."""
    starts = itertools.accumulate((len(payload) + 16 for payload in payloads), initial=0)
    return "".join(
        f"{at} {len(p) + 16}{ending}" for p, at in zip(payloads, starts, strict=False)
    ).encode()


def zipped(name, data):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr(name, data)
    return archive.getvalue()


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature(values):
    """A serialized tf.train.Feature: bytes, a whole number or a float, or a list of one of them."""
    values = values if isinstance(values, list) else [values]
    if values and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if values and isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def example(**features):
    """A serialized tf.train.Example. __ in a key stands for /."""
    entries = (
        field(1, field(1, key.replace("__", "/").encode()) + field(2, feature(values)))
        for key, values in features.items()
    )
    return field(1, b"".join(entries))


def examples(count, size=(40, 200), first=0):
    """Examples with an `id` that counts from `first`, and random `data`."""
    rng = random.Random(first)
    low, high = (size, size) if isinstance(size, int) else size
    return [example(id=first + n, data=rng.randbytes(rng.randint(low, high))) for n in range(count)]


def texts(count):
    """Short Examples that compress well, so that deflate refers back to earlier ones."""
    rng, words = random.Random(count), [b"the", b"a", b"cat", b"sat", b"on", b"mat", b"dog"]
    return [example(id=n, text=b" ".join(rng.choices(words, k=40))) for n in range(count)]


def labels(count, first=0):
    """What goes with `examples`: records of another kind, with the same `id`."""
    return [example(id=first + n, label=n % 10) for n in range(count)]


def npy(rows):
    """A NumPy array of so many bytes."""
    text = b"{'descr': '|u1', 'fortran_order': False, 'shape': (%d,), }" % rows
    return b"\x93NUMPY\1\0\x76\0" + text.ljust(117) + b"\n" + bytes(n % 256 for n in range(rows))


def tfds_info(**lengths):
    """The metadata of the dataset `toy`, from the counts of each split's shards."""
    splits = [{"name": k, "shardLengths": list(map(str, v))} for k, v in lengths.items()]
    return json.dumps({"name": "toy", "splits": splits}, indent=1).encode()


def is_subsequence(part, whole):
    rest = iter(whole)
    return all(item in rest for item in part)


def overwrite(data, at, new):
    return data[:at] + new[: len(data) - at] + data[at + len(new) :]


def without(items, *numbers):
    return [item for number, item in enumerate(items) if number not in numbers]


def flip(data, at, bit=0):
    data = bytearray(data)
    data[at] ^= 1 << bit
    return bytes(data)


def spoil(payloads, *numbers):
    """A shard in which these records' payloads are bad."""
    data = shard(payloads)
    for number in numbers:
        data = flip(data, start_of(payloads, number) + 12)
    return data


def compress(data, encoding, level=6, close=True):
    if encoding == "none":
        return data
    packer = zlib.compressobj(level, wbits=31 if encoding == "gzip" else 15)
    return packer.compress(data) + packer.flush(zlib.Z_FINISH if close else zlib.Z_SYNC_FLUSH)


def inflate(data, encoding):
    """Of a stream that must be exactly one member, with a right trailer."""
    if encoding == "none":
        return data
    inflater = zlib.decompressobj(31 if encoding == "gzip" else 15)
    plain = inflater.decompress(data)
    assert inflater.eof and not inflater.unused_data
    return plain


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def tree(folder):
    """All that is below a folder: what each link says, and the modes and bytes of the rest."""

    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def outcome(action, *arguments):
    """The number of the error that an action raises, or None."""
    try:
        action(*arguments)
    except OSError as error:
        return error.errno
    return None


def copy_checkout(folder):
    """What pip needs to build the project, without the products of earlier builds."""
    for name in ("index", "vfs", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)


def replace(path, data):
    draft = path.with_name("draft")
    draft.write_bytes(data)
    draft.replace(path)


def rot(path, at, data=None):
    """Damage a file as a disk would, with no change to its size or mtime.

    By default two bits are flipped, because one alone is found again in a compressed shard.
    """
    before = path.stat()
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data or bytes([os.pread(file.fileno(), 1, at)[0] ^ 3]), at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def uncache(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def raises_eio(match=None):
    with pytest.raises(OSError, match=match) as failure:
        yield
    assert failure.value.errno == errno.EIO


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def is_mounted(path):
    escaped = os.fsencode(path)
    for special in b"\\ \t\n":
        escaped = escaped.replace(bytes([special]), b"\\%03o" % special)
    return any(
        line.split()[1] == escaped for line in Path("/proc/mounts").read_bytes().splitlines()
    )


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def holds_open(pid, name):
    try:
        return any(link.resolve().name == name for link in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False
