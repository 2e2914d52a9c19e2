"""Runs the commands of a page of the manual, in a new practice folder, and compares their output.

A `console` block has commands after "$ ", and what they print. All those of a page run in one
shell. A `python` block that starts with a comment such as "# loader.py" is saved under that name
first. `pycon` blocks go through doctest. Other blocks are not run. "..." stands for any text.

`python tests/support/guides.py PAGE...` writes the real output into the pages, where it differs.
"""

import doctest
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from kit import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)
_STEP = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.M)
_PROGRESS = re.compile(r"^(scanning|examining|checking|exporting|repairing): .*\n", re.M)
# Times, and names that are made up for each run.
_VARYING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d|\d{8}-\d{6}-\w+|-[0-9a-f]{16}\b|pid \d+")


def blocks(text, kind):
    return [match[2] for match in _BLOCK.finditer(text) if match[1] == kind]


def steps(text):
    """Each command, with the output that the page gives it."""
    return [step for block in blocks(text, "console") for step in _STEP.findall(block)]


def agree(shown, printed):
    shown, printed = (_VARYING.sub("#", each) for each in (shown, printed))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


def python_variable(page):
    """The variable that names the `python` of a page, unless that is our own.

    The trainer prints the same under both TensorFlows, and 1.15 starts in half the time.
    """
    if "import torch" in (text := page.read_text()):
        return "TORCH_PYTHON"
    needs_current = page == PAGES[0] or "--check-with train.py" in text or "```pycon" in text
    return None if needs_current else "TF1_PYTHON"


def run(page, home):
    """What each command prints. Raises AssertionError if a `pycon` block is wrong."""
    text, folder = page.read_text(), home / "practice"
    python = os.environ[name] if (name := python_variable(page)) else sys.executable
    env = {name: value for name, value in os.environ.items() if not name.startswith("RCLONE_")}
    env.update(
        PATH=f"{Path(python).parent}:{Path(sys.executable).parent}:{env['PATH']}",
        XDG_CACHE_HOME=f"{home}/.cache",
    )
    env.update(RCLONE_CONFIG=f"{home}/rclone.conf", LC_ALL="C.UTF-8")
    env.pop("TF_CPP_MIN_LOG_LEVEL", None)
    subprocess.run([sys.executable, ROOT / "tools/dev/practice_data.py", folder], check=True)
    for block in blocks(text, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (folder / named[1]).write_text(block)
    (home / "cells.txt").write_text("\n".join(blocks(text, "pycon")))
    # The marker between two commands must leave $? as it was.
    script = "".join(f"{command}s=$?; printf '\\0'; (exit $s)\n" for command, _ in steps(text))
    options = {"cwd": folder, "env": env, "timeout": 170, "stdin": subprocess.DEVNULL}
    try:
        with open(home / "output", "wb") as output:  # a daemon would hold a pipe open
            subprocess.run(["bash", "-c", script], stdout=output, stderr=output, **options)
        command = [python, "-m", "doctest", "-o", "ELLIPSIS", home / "cells.txt"]
        cells = subprocess.run(command, capture_output=True, text=True, **options)
    finally:
        left = [point for point in _mount_points() if point.startswith(f"{home}/")]
        for point in left:
            subprocess.run(["fusermount3", "-uz", point], timeout=30)
    assert cells.returncode == 0, cells.stdout.replace(str(home), "/home/me")
    assert left == []
    printed = _PROGRESS.sub("", (home / "output").read_text().replace("\0", "\0\n"))
    return printed.replace(str(home), "/home/me").split("\0\n")[:-1]


def _mount_points():
    return [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]


def _rewrite(page):
    with tempfile.TemporaryDirectory() as home:
        printed = iter(run(page, Path(home)))

    def step(match):
        output = next(printed)
        return match[0] if agree(match[2], output) else f"$ {match[1]}{output}"

    def block(match):
        return f"```console\n{_STEP.sub(step, match[2])}```" if match[1] == "console" else match[0]

    page.write_text(_BLOCK.sub(block, page.read_text()))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        _rewrite(Path(name))
