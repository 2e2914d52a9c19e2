"""Habits of the command line, its output on a real terminal, and the shape of the package."""

import ast
import contextlib
import fcntl
import graphlib
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios
import zipfile
from pathlib import Path

import pytest
from driver import COMMAND, cli, report
from kit import ROOT, copy_checkout, examples, shard, spoil, write

from tfrecordfs.index.classify.diagnoses import CONTENTS
from tfrecordfs.index.records.segments import Reason
from tfrecordfs.tools import options
from tfrecordfs.tools.cli import COMMANDS
from tfrecordfs.tools.output import render

PAYLOADS = examples(100, 50)
NAMES = [command.name for group in COMMANDS.values() for command in group]


def on_terminal(*args, columns=80, code=0, **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = {**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8", **env}
    output = b""
    with subprocess.Popen([COMMAND, *args], stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == code, output
    return output.decode().replace("\r\n", "\n")


def test_maps_show_where_bytes_were_lost_worst_first(data):
    write(data, {"a": spoil(PAYLOADS, 0), "b": spoil(PAYLOADS, *range(90, 100))})
    assert "\x1b[31m█" in on_terminal("report", data)
    plain = on_terminal("report", data, NO_COLOR="1")
    assert "\x1b" not in plain
    assert re.findall(r"\[([█·]+)\]", plain) == ["·" * 57 + "█" * 7, "█" + "·" * 63]
    narrow = on_terminal("report", data, columns=30, NO_COLOR="1")
    assert max(map(len, narrow.splitlines())) <= 30 and "█" in narrow
    assert "[#...." in on_terminal("report", data, NO_COLOR="1", PYTHONIOENCODING="ascii")
    assert "█" not in cli("report", data).stdout


def test_the_report_stays_short(data):
    write(data, {f"{n}-of-{n}/a": spoil(PAYLOADS, *range(0, 40, 2)) for n in range(300)})
    assert len(cli("index", data).stdout.splitlines()) < 20
    assert len(cli("report", data).stdout.splitlines()) < 170
    assert len(cli("report", data, "--all").stdout.splitlines()) > 300 * 20


def test_a_terminal_gets_a_progress_bar_and_no_binary(data, faulty):
    source, inject = faulty
    write(data, {"a": shard(PAYLOADS), "b": shard(PAYLOADS)})
    inject({"name": "b", "fault": "stall", "seconds": 1.5, "times": 1})
    assert re.search(r"scanning .*━.* left", on_terminal("index", source))
    assert "Redirect it" in on_terminal("cat", data / "a", code=2)


def test_quiet_and_verbose(data):
    write(data, {"a": spoil(PAYLOADS, 0)})
    for args in (["-q", "index", data], ["index", data, "--quiet"]):
        assert (cli(*args).stdout, cli(*args).stderr) == ("", "")
    assert "The index is in" in cli("index", "-v", data).stderr


def test_variables_set_options_and_flags_win(data, tmp_path):
    write(data, {"a": spoil(PAYLOADS, 0), "b": shard(PAYLOADS), "c": shard(PAYLOADS)})
    env = {"TFRECORDFS_MAX_LOSS": "0", "TFRECORDFS_INDEX": str(tmp_path / "index")}
    cli("index", data, env=env, code=3)
    cli("index", data, "--max-loss", 5, env=env)
    assert (tmp_path / "index/data.mdb").exists()
    assert list(report(data, env={"TFRECORDFS_EXCLUDE": "a:b"})["by_path"]) == ["c"]
    for variable in ("TFRECORDFS_JOBS", "TFRECORDFS_RESCAN"):
        assert variable in cli("index", data, env={variable: "many"}, code=2).stderr


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["nonsense"],
        ["index"],
        ["index", ".", "--jobs", "0"],
        ["index", ".", "--max-loss", "nan"],
        ["index", ".", "--frozen"],
        ["mount", ".", "x", "--metrics", "9464"],
    ],
    ids=str,
)
def test_wrong_usage_is_exit_code_2(args):
    assert cli(*args, code=2).stderr


def test_help():
    overview = cli("--help").stdout
    for name in NAMES:
        assert f"\n  {name} " in overview
        assert f"examples:\n  tfrecordfs {name}" in cli(name, "--help").stdout


def test_bash_completion():
    script = cli("completion", "bash").stdout
    (function,) = re.findall(r"^complete .*-F (\S+) tfrecordfs", script, re.M)

    def complete(*words):
        ask = f"COMP_WORDS=({' '.join(words)}); COMP_CWORD={len(words) - 1}; {function}; "
        ask += 'echo "${COMPREPLY[@]}"'
        result = subprocess.run(
            ["bash", "-c", script + ask], capture_output=True, text=True, timeout=30
        )
        return result.stdout.split()

    assert complete("tfrecordfs", "mou") == ["mount"]
    assert complete("tfrecordfs", "mount", "--enc") == ["--encoding"]
    assert complete("tfrecordfs", "mount", "--encoding", "g") == ["gzip"]
    assert "#compdef tfrecordfs" in cli("completion", "zsh").stdout


def test_doctor():
    found = cli("doctor").stdout
    for name in ("libfuse", "helper", "/dev/fuse", "cache folder", "C extension", "trial mount"):
        assert f"ok    {name}: " in found
    slow = cli("doctor", env={"TFRECORDFS_PURE_PYTHON": "1", "CRC32C_SW_MODE": "force"}).stdout
    assert "note  hardware CRC" in slow and "apt install gcc" in slow
    assert "apt install fuse3" in cli("doctor", env={"FUSE_LIBRARY_PATH": "absent"}, code=4).stdout


def imports_of(path):
    """The product's modules that one imports, at its top or in a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = path.parent.relative_to(ROOT).parts if node.level else []
            parts = [*base, *(node.module or "").removeprefix("tfrecordfs.").split(".")]
            places = [ROOT.joinpath(*parts, name) for name in ("", *(n.name for n in node.names))]
            yield from filter(Path.exists, (Path(f"{place}.py") for place in places))


def test_imports_point_one_way_and_never_in_a_circle():
    layers = ["index", "vfs", "tools"]
    graph = {p: set(imports_of(p)) for layer in layers for p in (ROOT / layer).rglob("*.py")}
    assert ROOT / "index/dataset.py" in graph[ROOT / "vfs/view/view.py"]
    for path, imported in graph.items():
        allowed = layers[: layers.index(path.relative_to(ROOT).parts[0]) + 1]
        assert {each.relative_to(ROOT).parts[0] for each in imported} <= set(allowed), path
    graphlib.TopologicalSorter(graph).prepare()


def test_the_map_has_every_module():
    text = (ROOT / "docs/architecture.md").read_text()
    names = {path.stem for layer in ("index", "vfs") for path in (ROOT / layer).glob("[!_]*.py")}
    assert {name for name in names if f"`{name}`" not in text} == set()


def test_the_manual_has_every_command_option_reason_and_diagnosis():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    words = [
        *NAMES,
        *(option.flag for option in options.ALL),
        *(r.value for r in Reason),
        *CONTENTS,
    ]
    assert [word for word in words if f"`{word}" not in manual] == []
    assert set(render.REASONS) == set(Reason)


def test_a_wheel_builds_with_no_compiler_and_runs_outside_the_checkout(data, tmp_path):
    copy_checkout(tmp_path / "checkout")
    build = [
        sys.executable,
        "-c",
        "from setuptools.build_meta import build_wheel; build_wheel('..')",
    ]
    env = {**os.environ, "CC": "/nonexistent/cc"}
    subprocess.run(
        build, cwd=tmp_path / "checkout", env=env, check=True, capture_output=True, timeout=120
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    shutil.rmtree(tmp_path / "checkout")
    # -S keeps the development install out, and the second path brings its dependencies back.
    env["PYTHONPATH"] = f"{tmp_path / 'site'}:{Path(pytest.__file__).parents[1]}"

    def installed(*args):
        command = [sys.executable, "-S", "-m", "tfrecordfs", *args]
        return subprocess.check_output(command, cwd="/", env=env, timeout=60)

    write(data, {"a": spoil(PAYLOADS, 0)})
    assert b"pure Python" in installed("--version") and b"Type=notify" in installed("service")
    assert installed("run", "-q", data, "--", "cat", "{}/a") == shard(PAYLOADS[1:])
