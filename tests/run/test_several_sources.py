"""`run --in-place` with more than one source."""

import json
import sys
from pathlib import Path

import namespace
import pytest
from driver import cli, report, started
from kit import (
    examples,
    labels,
    needs_root,
    parse,
    rot,
    shard,
    spoil,
    start_of,
    tree,
    without,
    write,
)

WIKI, BOOKS, LABELS = examples(60, 300, 1000), examples(50, 300, 2000), labels(60, 1000)
FILES = {
    "wiki/part-0": shard(WIKI),
    "wiki/part-1": spoil(WIKI, 3),
    "wiki/part.txt": b"a stray",
    "books/part-0": spoil(BOOKS, 4, 5),
}
CLEAN = shard(WIKI + without(WIKI, 3) + without(BOOKS, 4, 5))
PAIRS = {f"images/part-{n}": shard(WIKI) for n in range(2)}
PAIRS |= {f"labels/part-{n}": shard(LABELS) for n in range(2)}
BERT = """
import sys, tensorflow as tf
files = [name for glob in sys.argv[1].split(",") for name in tf.io.gfile.glob(glob)]
print(sum(1 for _ in tf.data.TFRecordDataset(files)))
"""


@pytest.fixture
def tmp_path(open_folder):
    return open_folder


@pytest.fixture(autouse=True)
def in_the_data(data, monkeypatch):
    monkeypatch.chdir(data)


@pytest.fixture(params=["scanned first", "started at once"])
def either_way(request):
    if request.param == "started at once":
        request.getfixturevalue("impatient")


def files_in(folder):
    return {path: content for path, (_, content) in tree(folder).items() if content is not None}


def run(words, script, **options):
    return cli("run", "--in-place", *words.split(), "--", "sh", "-c", script, **options)


def test_one_summary_for_each_and_one_last_line_and_receipt(data, tf2):
    write(data, FILES)
    assert "DataLoss" in tf2.read(data / "books/*")[1]
    cli("index", "wiki")
    job = [sys.executable, "-c", BERT, "wiki/part*,books/*"]
    result = cli("run", "--in-place", "wiki", "books", "--receipt", "../receipt", "--", *job)
    assert int(result.stdout) == 167
    assert f"{data}/wiki: 119 records" in result.stderr and f"{data}/books: 48 r" in result.stderr
    assert result.stderr.count("dropped") == 1 and result.stderr.endswith("3 records dropped.\n")
    receipt = json.loads(Path("../receipt").read_text())
    whole = report(data)["totals"]
    assert receipt["totals"] == pytest.approx(whole | {"scanned_files": 1})
    assert [each["path"] for each in receipt["losses"]] == ["wiki/part-1", "books/part-0"]
    assert receipt["source"] == str(data) and receipt["bytes_served"] == len(CLEAN)
    own = [(each["source"], each["dropped_records"]) for each in receipt["sources"]]
    assert own == [(f"{data}/wiki", 1), (f"{data}/books", 2)]


@pytest.mark.usefixtures("either_way")
def test_strays_leave_the_arguments_and_the_job_writes_in_each(data):
    write(data, FILES)
    script = 'cat "$@"; echo 1 > wiki/a.ckpt; echo 2 > books/b.ckpt'
    command = ["sh", "-c", script, "sh", *FILES]
    assert cli("run", "--in-place", "wiki", "books", "--", *command, text=False).stdout == CLEAN
    assert files_in(data) == FILES | {"wiki/a.ckpt": b"1\n", "books/b.ckpt": b"2\n"}


@pytest.mark.usefixtures("either_way")
def test_twins_in_two_sources_stay_in_step(data):
    write(data, PAIRS | {"images/part-1": spoil(WIKI, 3), "labels/part-1": spoil(LABELS, 9)})
    result = run("images labels", "cat images/part-1 labels/part-1", text=False)
    assert parse(result.stdout) == without(WIKI, 3, 9) + without(LABELS, 3, 9)
    assert b"4 records dropped" in result.stderr and b"It is in step" in result.stderr
    assert parse(run("labels", "cat labels/part-1", text=False).stdout) == without(LABELS, 9)


@pytest.mark.parametrize(("left", "lost"), [(start_of(WIKI, 35) + 20, 50), (0, 120)])
def test_a_twin_in_another_source_tells_how_much_is_lost(data, left, lost):
    write(data, PAIRS | {"images/part-1": shard(WIKI)[:left]})
    assert run("images labels", "true").stderr.endswith(f"tfrecordfs: {lost} records dropped.\n")


@pytest.mark.usefixtures("no_parity")
def test_a_twin_that_is_damaged_under_the_job_gives_an_error_and_never_a_wrong_pair(data):
    write(data, PAIRS)
    script = "echo; read x; cat images/part-1 > /dev/null; true"
    with started("run", "--in-place", "images", "labels", "--", "sh", "-c", script) as job:
        job.stdout.readline()
        rot(data / "images/part-1", start_of(WIKI, 10) + 20)
        told = job.communicate("\n", timeout=60)[1]
    assert job.returncode == 3 and "No record may go missing from images/part-1" in told
    found = parse(run("images labels", "cat */part-1", text=False).stdout)
    assert found == without(WIKI, 10) + without(LABELS, 10)


@pytest.mark.usefixtures("either_way")
def test_a_source_that_is_the_evaluation_data_is_exact(data):
    write(data, {"train/part-0": spoil(WIKI, 1), "val/part-0": spoil(BOOKS, 1)})
    write(data, {"train/part-1": shard(WIKI), "val/part-1": shard(BOOKS)})
    refused = run("train val", "echo started", code=3)
    assert not refused.stdout and "add `--allow-loss 'val/part-*'`" in refused.stderr
    allowed = run("train val --allow-loss val/part-*", "cat val/part-0", text=False)
    assert parse(allowed.stdout) == without(BOOKS, 1)


def test_globs_and_folders_in_options_go_by_the_name_of_each_source(data, tmp_path):
    write(data, FILES)
    assert run("wiki books --exclude wiki/part-0", "ls */part-0").stdout == "books/part-0\n"
    assert "allows no loss in part-0" in run("wiki books --exact books", "true", code=3).stderr
    assert "matches no file" in run("wiki books --exact news", "true", code=3).stderr
    for name in ("wiki", "books"):
        cli("publish", name, tmp_path / "published" / name)
    words = "wiki books --frozen --index ../published --writes ../out"
    assert run(words, "echo 1 > books/log; cat wiki/part* books/part*", text=False).stdout == CLEAN
    assert files_in(tmp_path / "out") == {"books/log": b"1\n"} and files_in(data) == FILES


def test_single_files(data):
    write(data, {"images.rec": spoil(WIKI, 3), "labels.rec": shard(LABELS)})
    found = run("images.rec labels.rec", "cat labels.rec", text=False).stdout
    assert parse(found) == without(LABELS, 3)


def test_a_failure_is_traced_to_the_source_that_was_being_read(data):
    write(data, {f"{at}/part-{n}": shard(WIKI) for at in ("wiki", "books") for n in range(3)})
    told = run("wiki books -q", "cat wiki/part-0 books/part-1 > /dev/null; false", code=1).stderr
    assert "left books/part-1 at its first read" in told and "wiki" not in told
    assert "opened nothing" in run("wiki books", "true").stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("wiki books", "several sources need --in-place"),
        ("--in-place . books", "covers this too"),
        ("--in-place wiki wiki", "covers this too"),
        ("--in-place wiki books --metrics 127.0.0.1:0", "--metrics is for one source"),
        ("--in-place " + " ".join(map(str, range(33))), "at most 32 sources"),
    ],
    ids=range(5),
)
def test_wrong_usage(data, words, said):
    write(data, FILES)
    assert said in cli("run", *words.split(), "--", "true", code=2).stderr


@needs_root
@pytest.mark.parametrize("fuse", [True, False], ids=["FUSE", "no FUSE"])
def test_as_an_ordinary_user(data, tmp_path, fuse):
    write(data, FILES)
    with namespace.entered(fuse, tmp_path) as as_user:
        script = f"cd {data}; cat wiki/part-* books/*"
        found = run(f"{data}/wiki {data}/books", script, prefix=as_user(), text=False)
    assert found.stdout == CLEAN
