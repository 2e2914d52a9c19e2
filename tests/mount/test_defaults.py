"""With no option a job is right, or is refused before it starts. Real TensorFlow is the judge."""

import os
import sys

import pytest
from driver import READERS, cli, digests, status
from kit import (
    examples,
    labels,
    npy,
    overwrite,
    rot,
    shard,
    spoil,
    start_of,
    without,
    write,
)

import tfrecordfs

IMAGES = examples(1000, (100, 300))
DAMAGED = {"train.tfrecord": spoil(IMAGES, 11)}


def test_zipped_sets_keep_their_pairs(tf2, data, mount):
    for number in range(2):
        first = 500 * number
        write(data, {f"images-{number}": shard(IMAGES[first : first + 500])})
        write(data, {f"labels-{number}": shard(labels(500, first))})
    rot(data / "images-0", start_of(IMAGES, 11) + 20)
    rot(data / "labels-1", start_of(labels(500, 500), 100), bytes(len(shard(labels(3, 600)))))

    def pairs(folder):
        return tf2.ask("read_in_step", patterns=[f"{folder}/images*", f"{folder}/labels*"])[0]

    assert sum(image != label for image, label in pairs(data)) > 400
    assert pairs(mount(data)) == [[n, n] for n in without(range(1000), 11, 600, 601, 602)]


@pytest.mark.parametrize(
    "files",
    [{"test.tfrecord": spoil(IMAGES, 11)}, {**DAMAGED, "train.labels": npy(1000)}],
    ids=["predictions", "an array of labels"],
)
def test_what_goes_by_position_is_refused_before_the_job_starts(tf2, data, tmp_path, files):
    write(data, {"train.tfrecord": shard(labels(50)), **files})
    assert "DataLossError" in tf2.read(data / "*.tfrecord")[1]
    said = cli("run", "-q", data, "--", "touch", tmp_path / "ran", code=3).stderr
    assert "To go on with the loss, add `--allow-loss " in said and not (tmp_path / "ran").exists()
    with pytest.raises(tfrecordfs.LossError, match="add `allow_loss="):
        tfrecordfs.mount(data)


def test_no_stand_in_comes_from_the_fold_that_is_held_out(tf2, data, mount):
    write(data, {f"fold-{n}": shard(IMAGES[200 * n :][:200]) for n in range(5)})
    point = mount(data, "--max-stand-ins", 50)
    rot(data / "fold-1", 3000, bytes(20_000))
    assert tf2.read(data / "fold-1")[1]
    ids, error = tf2.read(point / "fold-1", parse=True)
    assert not error and len(ids) == 200 and set(ids) < set(range(200, 400))


def test_tfdss_slices_hold_the_same_examples(tf2, data, mount):
    names = [f"things/1.0.0/things-train.tfrecord-{n:05}-of-00002" for n in range(2)]
    write(data, {names[0]: shard(IMAGES[:500]), names[1]: shard(IMAGES[500:])})
    tf2.ask("tfds_describe", folder=data / "things/1.0.0")
    lost = [*range(5, 500, 6), 899, 900]
    write(
        data, {names[0]: spoil(IMAGES[:500], *lost[:-2]), names[1]: spoil(IMAGES[500:], 399, 400)}
    )
    assert "DataLossError" in tf2.ask("tfds_read", split="train", name="things", data_dir=data)[1]
    point, info = mount(data), "things/1.0.0/dataset_info.json"
    assert (point / info).read_bytes() == (data / info).read_bytes()
    slices = {"[900:]": (900, 1000), "[:900]": (0, 900), "[:10%]": (0, 100), "[37%:]": (370, 1000)}
    for text, bounds in slices.items():
        ids, error = tf2.ask("tfds_read", split=f"train{text}", name="things", data_dir=point)
        assert not error and len(ids) == len(range(*bounds))
        assert set(ids) == set(range(*bounds)) - set(lost)
    state = status(point)
    assert (state["substituted_records"], state["dropped_records"]) == (len(lost), 0)


@pytest.mark.usefixtures("no_parity")
def test_an_iterator_checkpoint_restores_after_a_record_rots_in_the_first_run(data, tmp_path):
    write(data, {"train": shard(IMAGES)})
    resume = [sys.executable, READERS / "resume.py", data, tmp_path / "ckpt"]
    spoil_one = f"from kit import *; rot(Path('/proc/{{}}/root{data}/train'), 5000)"
    script = f'"$0" -c "{spoil_one.format(os.getpid())}" && exec "$@"'
    first = ["sh", "-c", script, sys.executable, *resume, 100]
    env = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{READERS.parent}"}
    assert "1 record substituted" in cli("run", "--in-place", data, "--", *first, env=env).stderr
    second = cli("run", "--in-place", data, "--", *resume, 50)
    assert list(map(int, second.stdout.split())) == digests(IMAGES[100:150])
    assert "have moved" not in second.stderr and "1 record substituted" in second.stderr


def test_a_loss_is_told_in_one_line_under_quiet_and_by_the_api(data, tmp_path, mount, caplog):
    write(data, DAMAGED)
    job = ["--", "sh", "-c", "cat {}/train.tfrecord > /dev/null"]
    commands = [["run", data, *job], ["index", data], ["export", data, tmp_path / "out"]]
    commands += [["publish", data, tmp_path / "published"]]
    results = [cli(name, "-q", *rest) for name, *rest in commands]
    results += [cli("reload", "-q", mount(data, "-q")), mount.result]
    for result in results:
        assert not result.stdout and result.stderr.count("\n") == 1 and "1 record" in result.stderr
    assert cli("cat", "-q", data / "train.tfrecord", text=False).stderr.count(b"1 record lost") == 1
    with tfrecordfs.mount(data):
        assert "Lost: 1 record" in caplog.text
    write(data, {"train.tfrecord": shard(IMAGES)})
    assert "Records have moved" in cli("run", "-q", data, *job).stderr
    assert not cli("run", "-q", data, *job).stderr


@pytest.mark.parametrize("stray", ["train_test_split.txt", "train_dataset.json"])
def test_the_commonest_glob_needs_no_option(tf2, data, mount, stray):
    write(data, {"train-0": overwrite(shard(IMAGES), 0, b"x"), "train-1": shard(IMAGES)})
    write(data, {stray: b'{"train": [1, 2, 3]}', "notes.txt": b"Read me."})
    assert tf2.read(data / "train*")[1]
    point = mount(data)
    assert tf2.read(point / "train*") == (digests(IMAGES + IMAGES), None)
    assert (point / stray).exists() and point / "notes.txt" in point.iterdir()
    globbed = sorted(data.glob("train*"))
    words = cli("run", "--in-place", data, "--", "echo", *globbed).stdout.split()
    assert words == [str(data / "train-0"), str(data / "train-1")]


def test_what_a_killed_job_has_left_half_written_costs_the_next_run_nothing(data, tmp_path):
    write(data, {"train": shard(IMAGES)})
    write(tmp_path, {"cut": shard(labels(1000))[:9999]})
    script = f"wc -c < {data}/train; cat {tmp_path}/cut | tee {data}/eval.rec > {data}/codes.rec"
    for _ in range(2):
        said = cli("run", "--in-place", data, "--", "sh", "-c", script).stdout
        assert int(said) == len(shard(IMAGES))
