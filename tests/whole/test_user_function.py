"""--check-with, through the installed command."""

import re
import signal

import pytest
from driver import cli, on_terminal, report, started, without_tensorflow
from kit import example, examples, is_running, parse, replace, shard, wait_for, without, write

import tfrecordfs

PAYLOADS = examples(30)
# A trainer as people write them, with eager execution turned off and a start that must not run.
TRAINER = """
import tensorflow.compat.v1 as tf
from limits import CLASSES
tf.disable_v2_behavior()

def parse(record):
    kinds = {"label": tf.int64, "xmax": tf.float32}
    features = {key: tf.FixedLenFeature([], kind) for key, kind in kinds.items()}
    found = tf.parse_single_example(record, features)
    tf.debugging.assert_less_equal(found["xmax"], 1.0, message="a box is outside its image")
    return tf.gather(tf.range(CLASSES), found["label"])

@tf.function
def below_nine(record):
    return parse(record) < 9

def in_range(record):
    assert below_nine.experimental_get_tracing_count() < 2, "it is traced for each record"
    return below_nine(record)

if __name__ == "__main__":
    raise SystemExit("it began to train")
"""


@pytest.fixture
def checking(tmp_path, data):
    """Writes the user's file, and returns the flags that name its function."""
    write(data, {"a": shard(PAYLOADS)})

    def write_file(code, name="check"):
        (tmp_path / "checks.py").write_text(code)
        return ["--check-with", f"{tmp_path}/checks.py:{name}"]

    return write_file


def dropped(source, flags):
    return {s["record"]: s["detail"] for s in report(source, *flags)["files"][0]["skipped"]}


def test_the_trainers_own_parser_drops_what_would_kill_it(tmp_path, data, checking, mount):
    payloads = [example(label=n % 10, xmax=0.5) for n in range(12)]
    payloads += [example(label=10, xmax=0.5), example(label=1, xmax=1.15, filename=b"27.jpg")]
    write(tmp_path, {"limits.py": b"CLASSES = 10", "data/a": shard(payloads)})
    flags = checking(TRAINER, "parse")
    assert parse((mount(data, *flags) / "a").read_bytes()) == payloads[:12]
    text = cli("report", data, *flags).stdout
    assert re.search(
        r"record 12: your function rejects it \(InvalidArgument.*not in \[0, 10\)", text
    )
    assert re.search(r"record 13 \(27.jpg\): .*a box is outside its image", text)
    assert dropped(data, checking(TRAINER, "in_range"))[9] == "in_range returned False"


def test_only_an_exception_or_false_drops_a_record_and_tensorflow_is_not_needed(data, checking):
    flags = checking(f"""
import numpy, sys
results = [None, 0, "", {{}}, True, numpy.array([False, False]), False, numpy.array([False])]
def check(record):
    assert type(record) is bytes and "tensorflow" not in sys.modules
    print("noise")
    return results[{PAYLOADS!r}.index(record)]
""")
    assert "6 records in 1 shard" in without_tensorflow("index", data, *flags).stdout
    found = dropped(data, flags)
    assert [found[6], found[7]] == ["check returned False"] * 2
    assert found[8] == "IndexError: list index out of range" and min(found) == 6


def test_results_are_kept_until_a_file_changes_and_an_index_runs_no_code(
    tmp_path, data, checking, mount
):
    code = f"def check(record):\n open({str(calls := tmp_path / 'calls')!r}, 'a').write('.')\n"
    flags = checking(code + f" return record != {PAYLOADS[3]!r}")
    cli("publish", data, index := tmp_path / "index", *flags)
    frozen = ["--frozen", "--index", index]
    for more, lost in ((flags, [3]), (flags + frozen, [3]), ([], []), (frozen, [])):
        assert parse((mount(data, *more) / "a").read_bytes()) == without(PAYLOADS, *lost)
    point = mount(data, *flags)
    assert len(calls.read_text()) == 30
    assert b"checks.py" not in (index / "data.mdb").read_bytes()

    checking(code)
    assert dropped(data, flags) == {} and len(calls.read_text()) == 60
    assert "this version of" in cli("report", data, *flags, *frozen, code=1).stderr
    replace(data / "a", shard(PAYLOADS[:9]))  # the mount goes by the code that it began with
    assert parse((point / "a").read_bytes()) == without(PAYLOADS[:9], 3)


ODD = """
class Mute(Exception):
    def __str__(self): raise SystemExit
    def __setattr__(self, name, value): raise Mute
class Slow(Exception):
    def __str__(self):
        while True: pass
class Stop(BaseException): pass
class Undecided:
    dtype, shape = "bool", ()
    def __bool__(self): raise Mute
"""


def test_odd_exceptions_drop_a_record_and_odd_results_keep_it(data, checking):
    flags = checking(f"""{ODD}
class Numeric(Exception):
    def __str__(self): return 5
class Features(dict):
    __getattr__ = dict.__getitem__
outcomes = [Mute(), Numeric(), ValueError("a\\udcff\\0"), type("", (Exception,), {{}})()]
outcomes += [Features(), Features(dtype="bool"), Features(dtype="bool", shape=None)]
def check(record):
    outcome = dict(zip({PAYLOADS!r}, outcomes)).get(record)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
""")
    details = ["Mute", "Numeric", r"ValueError: a\udcff\x00", "an exception"]
    assert dropped(data, flags) == dict(enumerate(details))


BROKEN = {
    "import os\ndef check(r): return r != BAD or os.abort()": "crashed on record 17 of a",
    "import sys\ndef check(r): return r != BAD or sys.exit(0)": "crashed on record 17 of a",
    "def check(r):\n while r == BAD: pass": "hung for 0.5s on record 17 of a",
    "import time\ntime.sleep(99)": "hung for 2s as its file was loaded",
    "def check(r):\n import no_such_module": "No module named 'no_such_module'",
    "import no_such_module": "can't be loaded (ModuleNotFoundError",
    "import sys\nsys.exit('usage: train.py DATA')": "__main__",
    "def check(r:": "SyntaxError",
    "def other(r): pass": "there is no such function",
    "def check(r, mode): pass": "can't be called with one argument",
    "def check(r): yield False": "would check nothing",
    "def check(r): raise MemoryError": "can't run (MemoryError)",
    ODD + "def check(r): raise Slow": "hung for 0.5s on record 0 of a",
    ODD + "raise Slow": "hung for 2s as its file was loaded",
    ODD + "raise Mute": "can't be loaded (Mute)",
    ODD + "raise Stop": "can't be loaded (Stop)",
    ODD + "def check(r): raise Stop": "crashed on record 0 of a (Stop)",
    ODD + "def check(r): return Undecided()": "crashed on record 0 of a (Mute)",
    ODD + "def __getattr__(name): raise Mute": "crashed as its file was loaded (Mute)",
    "import os, time\nos.fork() or time.sleep(99)\ndef check(r): time.sleep(99)": "hung for 0.5s",
}


@pytest.mark.parametrize("code", BROKEN, ids=lambda code: code.removeprefix(ODD))
def test_a_function_that_cannot_give_a_verdict_is_an_error(data, checking, code):
    flags = checking(f"BAD = {PAYLOADS[17]!r}\n{code}")
    for _ in range(1 + ("abort" in code)):  # the second time shows that no verdict was stored
        error = cli("index", data, *flags, "--check-timeout", 0.5, code=1).stderr
        assert "checks.py" in error and BROKEN[code] in error


def test_a_parser_that_only_builds_a_graph_is_an_error(data, checking):
    code = "def check(r):\n import tensorflow.compat.v1 as tf\n tf.disable_v2_behavior()"
    assert "would check nothing" in cli("index", data, *checking(code), code=1).stderr


def test_a_rescan_and_the_gate_call_it_again(tmp_path, data, checking):
    flags = checking(f"def check(r): open({str(tmp_path / 'vocabulary')!r})")
    assert "FileNotFoundError" in cli("report", data, *flags, code=3).stdout
    (tmp_path / "vocabulary").touch()
    cli("check", data, *flags)
    assert dropped(data, flags) == {}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_process_of_the_function_outlives_the_command(tmp_path, data, checking, how):
    pids = tmp_path / "pids"
    code = f"""
import os, time
def check(record):
    child = os.fork()
    if child:
        open({str(pids)!r}, "w").write(f"{{child}} {{os.getpid()}} {{os.getppid()}}")
    time.sleep(99)
"""
    with started("index", data, *checking(code), "--check-timeout", 0) as job:
        left = wait_for(lambda: pids.exists() and pids.read_text().split())
        job.send_signal(how)
        wait_for(lambda: not any(map(is_running, left)), 20)


def test_wrong_usage_and_a_function_that_rejects_everything(data, checking):
    assert "FILE:FUNCTION" in cli("index", data, "--check-with", "checks.py", code=2).stderr
    assert "no.py: can't read it" in cli("index", data, "--check-with", "no.py:f", code=1).stderr
    twice = ["--check-with", "a.py:f", "--check-with", "a.py:g"]
    assert "takes one function" in cli("index", data, *twice, code=2).stderr
    output = cli("index", data, *checking("def check(r): return False"), code=3).stdout
    assert "check that your function is meant for this shard" in output


def test_a_file_as_editors_save_it_and_paths_from_the_working_folder(tmp_path, data, monkeypatch):
    code = (
        "\ufeff# café\r\nLIMIT = int(open('limit').read())\r\ncheck = lambda r: len(r) < LIMIT\r\n"
    )
    write(
        tmp_path, {"my checks.py": code.encode(), "limit": b"3", "data/a": shard([b"x", b"long"])}
    )
    monkeypatch.chdir(tmp_path)
    with tfrecordfs.open_shard("data/a", check_with="my checks.py:check") as records:
        assert list(records) == [b"x"]


def test_progress_moves_within_one_small_shard(data, checking):
    write(data, {"a": shard(examples(3000, 10))})
    output = on_terminal("index", data, *checking("import time\ndef check(r): time.sleep(0.001)"))
    assert len(set(re.findall(r"([0-9.]+) kB of [^\r]* left", output))) > 3
