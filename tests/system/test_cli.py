"""Habits of the command line, and its output on a real terminal."""

import os
import re
import subprocess

import pytest
from driver import cli, on_terminal, report
from kit import examples, shard, spoil, write

from tfrecordfs.tools.options.usage import COMMANDS

PAYLOADS = examples(100, 50)


def test_maps_show_where_bytes_were_lost_worst_first(data):
    write(data, {"a": spoil(PAYLOADS, 0), "b": spoil(PAYLOADS, *range(90, 100))})
    assert "\x1b[31m█" in on_terminal("report", data)
    plain = on_terminal("report", data, NO_COLOR="1")
    assert "\x1b" not in plain
    assert re.findall(r"\[([█·]+)\]", plain) == ["·" * 57 + "█" * 7, "█" + "·" * 63]
    narrow = on_terminal("report", data, columns=30, NO_COLOR="1")
    assert [len(line) for line in narrow.splitlines() if "█" in line] == [30, 30]
    assert "[#...." in on_terminal("report", data, NO_COLOR="1", PYTHONIOENCODING="ascii")
    assert "█" not in cli("report", data).stdout


def test_text_wraps_between_words_and_commands_can_be_copied(data):
    name = "a-name-that-is-too-long-for-what-is-left-of-any-line-of-this-terminal.tfrecord"
    write(data, {name: spoil(PAYLOADS, 0)})
    lines = on_terminal("report", "data", cwd=data.parent, columns=40, NO_COLOR="1").splitlines()
    assert any(name in line for line in lines)
    assert all(len(line) <= 40 or len(line.split()) == 1 for line in lines[:-1])
    assert lines[-1] == "  tfrecordfs run --in-place data --"
    error = on_terminal("index", data / "absent", columns=40, code=1).splitlines()
    assert len(error) > 2 and all(len(line) <= 40 or len(line.split()) == 1 for line in error)


def test_report_takes_the_files_of_a_glob(data):
    names = ["train-0-of-3", "train-1-of-3", "train-2-of-3", "val-0"]
    write(data, {**dict.fromkeys(names, spoil(PAYLOADS, 0)), "train.txt": b"stray"})
    found = report("data/train-0-of-3", "data/train-1-of-3", "data/train.txt", cwd=data.parent)
    assert list(found["by_path"]) == [*names[:2], "train.txt"]
    assert (found["totals"]["lost_records"], found["missing"]) == (2, [])
    damaged = cli("report", *names[1:3], "--damaged", cwd=data).stdout.split()
    assert [os.path.basename(path) for path in damaged] == names[1:3]
    assert "absent" in cli("report", names[0], "absent", cwd=data, code=1).stderr
    assert report(data)["totals"]["scanned_files"] == 1


def test_a_bare_status_lists_mounts_and_mounting_over_the_shell_warns(data, mount):
    mount(".", at=write(data, {"a": spoil(PAYLOADS, 0)}), cwd=data)
    assert "still sees the old folder" in mount.result.stderr
    assert f"{data}\n  from {data}: 99 records, 1 record dropped" in cli("status").stdout


def test_the_report_stays_short(data):
    write(data, {f"{n}-of-{n}/a": spoil(PAYLOADS, *range(0, 40, 2)) for n in range(300)})
    assert len(cli("index", data).stdout.splitlines()) < 20
    assert len(cli("report", data).stdout.splitlines()) < 180
    assert len(cli("report", data, "--all").stdout.splitlines()) > 300 * 20


def test_a_terminal_gets_a_progress_bar_and_no_binary(data, faulty):
    source, inject = faulty
    write(data, {"a": shard(PAYLOADS), "b": shard(PAYLOADS)})
    inject({"name": "b", "fault": "stall", "seconds": 1.5, "times": 1})
    assert re.search(r"scanning .*━.* of 19.0 kB", on_terminal("index", source))
    assert "Redirect it" in on_terminal("cat", data / "a", code=2)


def test_quiet_and_verbose(data):
    write(data, {"a": spoil(PAYLOADS, 0)})
    for args in (["-q", "index", data], ["index", data, "--quiet"]):
        assert not (result := cli(*args)).stdout and result.stderr.count("\n") == 1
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
    ("args", "complaint"),
    [
        ([], "usage: tfrecordfs"),
        (["nonsense"], "nonsense: there is no such command"),
        (["reprot", "."], "Did you mean `tfrecordfs report`?"),
        (["umount", "."], "Did you mean `tfrecordfs unmount`?"),
        (["/usr"], "Did you mean `tfrecordfs report /usr`?"),
        (["index"], "required: SOURCE"),
        (["index", ".", "--jobs", "0"], "'0' is not a whole number from 1"),
        (["index", ".", "--max-loss", "nan"], "'nan' is not a percentage"),
        (["index", ".", "--frozen"], "--frozen needs a published index"),
        (["mount", ".", "x", "--metrics", "9464"], "'9464' is not HOST:PORT"),
    ],
    ids=str,
)
def test_wrong_usage_is_exit_code_2(args, complaint):
    assert complaint in cli(*args, code=2).stderr


def test_help():
    overview = cli("--help").stdout
    for name in COMMANDS:
        assert f"\n    {name} " in overview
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
