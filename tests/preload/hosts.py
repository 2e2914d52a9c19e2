"""Builds `host.c`: to be given the installed reader, or with the reader and a sanitizer in it."""

import os
import subprocess

from kit import ROOT, SUPPORT

from tfrecordfs.vfs.preload import library

SANITIZERS = {"installed": "", "ASan and UBSan": "address,undefined", "TSan": "thread"}


def build(kind, folder):
    """Returns the start of its command line."""
    program, flags = folder / "host", ["-O2", "-D_FORTIFY_SOURCE=2"]
    start = ["env", f"LD_PRELOAD={library.locate()}"]
    if checks := SANITIZERS[kind]:
        flags = ["-O1", f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-Wextra", "-Werror"]
        flags.append("-DSLOTS=128")
        # TSan maps memory before it is ready for code that it checks, such as our `mmap`.
        sources = (ROOT / "vfs/preload").glob("*.c")
        flags += [each for each in sources if (checks, each.name) != ("thread", "own_files.c")]
        # The sanitizers of gcc 12 fail where addresses are as random as newer kernels make them.
        start = ["setarch", os.uname().machine, "--addr-no-randomize"]
    subprocess.run(["gcc", "-g", "-Wall", *flags, SUPPORT / "host.c", "-o", program], check=True)
    return [*start, program]
