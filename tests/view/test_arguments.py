"""Which words `run --in-place` takes out of a command line that a real shell has expanded."""

import subprocess
from itertools import compress

import pytest
from inprocess import view_of
from kit import examples, shard, write

from tfrecordfs.tools.job.arguments import redirected, without_strays

SHARDS = ["train-0.tfrecord", "train-1.tfrecord", "val-0.tfrecord", "a/part-0", "b/part-0"]
OTHERS = [
    "train-0.tfrecord.md5",
    "train-1.tfrecord.crdownload",
    "train_test_split.txt",
    "labels.txt",
    "label_map.pbtxt",
    "README",
    "a/_SUCCESS",
    "b/_SUCCESS",
    "ckpt/checkpoint",
]
TRAIN = "data/train-0.tfrecord data/train-1.tfrecord"


@pytest.fixture
def clean(data, tmp_path, monkeypatch):
    write(data, dict.fromkeys(SHARDS, shard(examples(3))) | dict.fromkeys(OTHERS, b"some text"))
    write(tmp_path, {"notes.txt": b"text"})
    (tmp_path / "link").symlink_to("data")
    monkeypatch.chdir(tmp_path)

    def cleaned(line):
        script = f"printf '%s\\n' {line}"
        words = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
        kept, strays = without_strays(words, view)
        assert sorted(kept + strays) == sorted(words)
        return " ".join(kept)

    with view_of(data) as view:
        yield cleaned


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        (
            "x --tfrecords data/train* --logdir data/ckpt",
            f"x --tfrecords {TRAIN} --logdir data/ckpt",
        ),
        ("x data/train* data/val*", f"x {TRAIN} data/val-0.tfrecord"),
        ("x --in data/*.tfrecord*", f"x --in {TRAIN} data/val-0.tfrecord"),
        ("x data/[ab]/*", "x data/a/part-0 data/b/part-0"),
        ("x link/train*", f"x {TRAIN}".replace("data", "link")),
        ("x --map data/labels.txt data/train*", f"x --map data/labels.txt {TRAIN}"),
        ("x data/train* --map data/label_map.pbtxt", None),
        ("x --map data/label_map.pbtxt data/train*", None),
        ("x data/train* data/labels.txt", f"x {TRAIN} data/labels.txt"),
        ("x data/train* data/ckpt", f"x {TRAIN} data/ckpt"),
        ("x data/val* data/train*", f"x data/val-0.tfrecord {TRAIN}"),
        ("x data/train* notes.txt", f"x {TRAIN} notes.txt"),
    ],
)
def test_strays_among_shards_are_taken_out(clean, line, kept):
    assert clean(line) == (kept or line.replace("data/train*", TRAIN))


@pytest.mark.parametrize(
    "line",
    [
        "x data/train_test_split.txt",
        "x data/train-0.tfrecord --split data/train_test_split.txt",
        "x data/train-0.tfrecord data/label_map.pbtxt",
        "x data/labels.txt data/val-0.tfrecord",
        "x data/train-0.tfrecord data/labels.txt data/val-0.tfrecord",
        "x --out data/new data/train-0.tfrecord data/absent data",
        "x --tfrecords=data/train* '' - --",
    ],
)
def test_what_was_typed_by_hand_stays(clean, line):
    assert clean(line) == line.replace("''", "")


@pytest.mark.parametrize("policy", ["auto", "unlisted", "hide"])
@pytest.mark.parametrize("glob", ["*", "train*", "*.tfrecord*", "[ab]/*"])
def test_a_glob_gives_what_it_would_in_the_view(clean, data, glob, policy):
    words = sorted(str(path.relative_to(data.parent)) for path in data.glob(glob))
    with view_of(data, other_files=policy) as view:
        paths = [word.removeprefix("data/").rpartition("/") for word in words]
        listed = [name in view.contents.names(folder) for folder, _, name in paths]
        kept, strays = without_strays(["x", "--input", *words], view)
    assert strays and kept[2:] == list(compress(words, listed))


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ("train.tfrecord train.vocab", "x train.tfrecord train.vocab"),
        ("_SUCCESS part-0", "x _SUCCESS part-0"),
        ("train.vocab train_0 train_1", "x --vocab train.vocab train_0 train_1"),
        ("train.sh train_0 train_1", "sh train.sh train_0 train_1"),
        ("train_0 train_1 train_out/old", "x train_0 train_1 train_out"),
        ("train_0 train_1 train_own/old", "x train_0 train_1 train_own"),
        ("train_0 train_1 train_label_map.pbtxt", "x train_0 train_1 train_label_map.pbtxt"),
    ],
)
def test_what_may_have_been_typed_stays_and_is_named(data, monkeypatch, caplog, files, line):
    shards = {name for name in files.split() if name.endswith(("0", "1", "tfrecord"))}
    write(data, dict.fromkeys(files.split(), b"text") | dict.fromkeys(shards, shard(examples(3))))
    monkeypatch.chdir(data)
    with view_of(data, exclude=["train_own"]) as view:
        assert without_strays(line.split(), view) == (line.split(), [])
    (other,) = set(files.split()) - shards
    assert caplog.records[-1].args == (other.partition("/")[0],)


def test_typed_pairs_of_a_shard_and_its_file_stay(data, monkeypatch):
    files = {f"{split}.tfrecord": shard(examples(3)) for split in ("test", "train", "val")}
    monkeypatch.chdir(write(data, files | {"train.vocab": b"text", "val.vocab": b"text"}))
    words = ["x", "train.tfrecord", "train.vocab", "val.tfrecord", "val.vocab"]
    with view_of(data) as view:
        assert without_strays(words, view) == (words, [])


def test_a_value_that_a_glob_gives_again_is_taken_out_only_there(data, monkeypatch):
    files = dict.fromkeys(["train_0", "train_1"], shard(examples(3))) | {"train.txt": b"text"}
    monkeypatch.chdir(write(data, files))
    with view_of(data) as view:
        kept, _ = without_strays(["x", "--vocab", "train.txt", *sorted(files)], view)
    assert kept == ["x", "--vocab", "train.txt", "train_0", "train_1"]


def test_shards_and_quoted_globs_are_led_to_an_export(clean, data):
    words = ["x", "data/a/part-0", "--in=link/train*", "data/*/part-?", "data/ckpt", "data/*.txt"]
    with view_of(data) as view:
        led = ["x", "/out/a/part-0", "--in=/out/train*", "/out/*/part-?", *words[4:]]
        assert redirected(words, view, "/out") == led
        joined = redirected(["x", "--in=data/a/part-0,data/b/part-0"], view, "/out")
        assert joined == ["x", "--in=/out/a/part-0,/out/b/part-0"]
        assert redirected(["x", "--data_dir", "data", "data/labels.txt"], view, "/out") is None
