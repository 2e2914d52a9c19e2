"""The files that the indexes in tests/fixtures were made from. They must never change."""

import os

from kit import compress, example, flip, offset_lines, shard, spoil, write

PAYLOADS = [b"%d" % number * number for number in range(60)]
EXAMPLES = [example(id=n, label=1) if n % 10 else example(id=n) for n in range(30)]

BASIC = {
    "plain.tfrecord": spoil(PAYLOADS, 7),
    "stored.gz": compress(shard(PAYLOADS), "gzip", level=0)[:-8],
    "page.tfrecord": b"<html>",
    "notes.txt": b"text",
}
# For every other kind of stored value. The indexes have results for `--require-feature label`. In
# a working one, "suspect" is marked, and the scan of "unfinished" was interrupted.
FULL = {
    "examples": spoil(EXAMPLES, 1),
    "examples.idx": offset_lines(EXAMPLES),
    "suspect": shard(EXAMPLES),
    "unfinished": shard(EXAMPLES * 20),
}
# From format 3 on: each kind of patch, and parity.
WRITTEN = shard(EXAMPLES * 200)
RESTORED = {
    "header": flip(WRITTEN, 0),
    "inside.gz": compress(flip(WRITTEN, 0), "gzip", level=0),
    "flipped.gz": flip(compress(WRITTEN, "gzip", level=0), 5000),
}
# Format 2 took these for a saved dataset's by their names, and kept only 7 records of each.
CHUNKS = dict.fromkeys(["a_chunk_2024_01_15", "chunks/chunk_2024_11_15"], spoil(PAYLOADS, 7))


def make(folder, files):
    for path in write(folder, files).rglob("*"):
        os.utime(path, ns=(0, 1_700_000_000_000_000_000))
    return folder
