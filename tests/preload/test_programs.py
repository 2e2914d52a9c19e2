"""The preloaded reader never keeps a program from starting, nor makes its loader complain."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from driver import PRELOAD, cli
from kit import examples, needs_root, shard, write

CLEAN = shard(examples(20))
CAT = """
#include <fcntl.h>
#include <unistd.h>
int main(int count, char **arguments) {
    char buffer[999];
    int fd = open(arguments[1], O_RDONLY);
    for (long got; (got = read(fd, buffer, sizeof buffer)) > 0;) write(1, buffer, got);
}
"""
LIBC_32 = "/lib32/libc.so.6"  # which prints its version when it is run
STARTERS = {
    "directly": [],
    "execvp": ["env"],
    "execve": ["sh", "-c", '"$0"'],
    "execv": [sys.executable, "-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"],
    "posix_spawn": [
        sys.executable,
        "-c",
        "import os, sys; os.waitpid(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)",
    ],
    "execl": [
        sys.executable,
        "-c",
        "import ctypes, sys; ctypes.CDLL(None).execl(*[sys.argv[1].encode()] * 2, None)",
    ],
}


@pytest.fixture(autouse=True)
def source(data):
    write(data, {"train-0": CLEAN})


def complaints(result):
    """What others than `run` have written to stderr."""
    return [line for line in result.stderr.splitlines() if not line.startswith("tfrecordfs: ")]


@pytest.mark.parametrize("compiler", ["musl-gcc", "gcc -fsanitize=address"])
def test_a_program_with_another_runtime_reads_in_its_own_process(data, tmp_path, compiler):
    program = tmp_path / "cat"
    subprocess.run([*compiler.split(), "-xc", "-", "-o", program], input=CAT.encode(), check=True)
    # The sanitizers of gcc 12 fail where addresses are as random as newer kernels make them.
    command = ["setarch", os.uname().machine, "--addr-no-randomize", program, "{}/train-0"]
    result = cli("run", data, "-q", "--receipt", tmp_path / "r", "--", *command, text=False)
    assert (result.stdout, result.stderr) == (CLEAN, b"")
    assert json.loads((tmp_path / "r").read_text())["bytes_in_process"] == len(CLEAN)


def test_it_asks_for_no_version_of_the_c_library():
    command = ["readelf", "--dynamic", "--version-info", PRELOAD["LD_PRELOAD"]]
    said = subprocess.check_output(command, text=True)
    assert "libdl.so.2" in said and "GLIBC" not in said and "libc.so" not in said


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="optional: needs a 32-bit x86 program")
@pytest.mark.parametrize("starter", STARTERS)
def test_a_32_bit_program(data, starter):
    assert (
        "wrong ELF class"
        in subprocess.run(LIBC_32, env=PRELOAD, capture_output=True).stderr.decode()
    )
    result = cli("run", data, "-q", "--", *STARTERS[starter], LIBC_32)
    assert result.stdout.startswith("GNU C Library") and not complaints(result)


@needs_root
def test_a_sandbox_that_lacks_it_keeps_the_users_own_preload(data):
    folder, shell = os.path.dirname(PRELOAD["LD_PRELOAD"]), shutil.which("sh")
    script = f"mount -t tmpfs none {folder}; {shell} -c 'env | grep ^LD_PRELOAD'"
    command = ["unshare", "--mount", shell, "-c", script]
    result = cli("run", data, "-q", "--", *command, env={"LD_PRELOAD": "libm.so.6"})
    assert result.stdout == "LD_PRELOAD=libm.so.6:\n" and not complaints(result)
