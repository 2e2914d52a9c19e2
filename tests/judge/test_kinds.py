"""Which kind each set has, when a source is refused by default, and the words that lift that."""

import re
import shlex

import pytest
from driver import cli, report
from inprocess import indexed, published, read, view_of
from kit import (
    SAMPLES,
    compress,
    example,
    examples,
    labels,
    needs_samples,
    npy,
    overwrite,
    parse,
    rot,
    shard,
    spoil,
    tfds_info,
    without,
    write,
    zipped,
)

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.glimpses import Glimpser

IMAGES, LABELS = examples(60, (300, 500)), labels(60)
X, Y = shard(IMAGES), shard(LABELS)
MANY = examples(3000, 20)
TOY = "toy-{}.tfrecord-00000-of-00001".format


def kinds(data, files, **options):
    return {e.name: e.kind for e in indexed(write(data, files), **options).report.sets}


@pytest.mark.parametrize(
    "files",
    [
        {"images.rec": X, "labels.rec": Y},
        {"images/part-0": X, "labels/part-0": Y},
        {"train_x.rec": X, "train_y.rec": Y, "train_z.rec": X},
        {"train.rec": X, "labels.rec": Y},
        {"images.rec": compress(X, "gzip"), "labels.rec": compress(Y, "zlib")},
        {"large.rec": shard([b"\0" * 784] * 60), "small.rec": shard([b"\0"] * 60)},
        {"a/images.rec": X, "a/depth.rec": Y, "b/labels.rec": Y},
        {"images.rec": overwrite(X, 3000, bytes(4096)), "labels.rec": Y},
        {"images.rec": X[:9000], "labels.rec": Y},
        {"images.rec": X[:-5], "labels.rec": Y[:700]},
        {"images/train.rec": X, "labels/train.rec": Y[:700]},
        {"images.rec": X[:9000] + bytes(99), "labels.rec": Y},
        {"view1/part": X, "view2/part": Y},
        {"train_images": X, "train_predictions": Y},
    ],
    ids=range(14),
)
def test_sets_that_are_in_step(data, files):
    assert kinds(data, files) == dict.fromkeys(files, "in_step")


@pytest.mark.parametrize(
    "files",
    [
        {"cats.rec": X, "dogs.rec": shard(examples(60, (600, 900), 500))},
        {"cats.rec": X, "dogs.rec": shard([example(id=0, data=b"x" * 400, more=1), *IMAGES[1:]])},
        {"images.rec": X, "labels.rec": shard(LABELS[1:])},
        {"images.rec": spoil(IMAGES, 5), "labels.rec": shard(LABELS[1:])},
        {"images.rec": shard(IMAGES[:19]), "labels.rec": shard(LABELS[:19])},
        {"users.rec": overwrite(X, 3000, bytes(999)), "items.rec": shard(labels(500))},
        {"one/users.rec": X[:9000], "two/items.rec": shard(labels(500))},
    ],
    ids=["same kind", "an optional key", "counts", "counted", "too few", "a hole", "cut, apart"],
)
def test_sets_that_are_left_alone(data, files):
    assert kinds(data, files) == dict.fromkeys(files, "ordinary")


def test_splits_are_not_in_step_nor_are_the_pairs_of_other_folders(data):
    files = {f"{at}/{name}": each for at in "ab" for name, each in (("x", X), ("y", Y))}
    files |= {"a/x": spoil(IMAGES, 3), "c/train.rec": X, "c/val.rec": Y}
    records = {each.name: each.records for each in indexed(write(data, files)).report.sets}
    assert records == dict.fromkeys(files, 60) | {"a/x": 59, "a/y": 59}


@pytest.mark.parametrize(
    ("damaged", "twin", "more"),
    [
        ("train.rec", "labels.rec", {"test.rec": X + X}),
        ("size256-0", "size64-0", {"size256-1": X, "size64-1": Y}),
    ],
    ids=["beside another split", "one name for both"],
)
def test_twins_that_are_easily_missed(data, damaged, twin, more):
    with view_of(write(data, {damaged: spoil(IMAGES, 3), twin: Y, **more})) as view:
        assert parse(read(view, twin)) == without(LABELS, 3)


def test_a_longer_set_keeps_its_end_where_no_pair_can_shift(data):
    write(data / "a", {"users": spoil(IMAGES, 3)[:-5], "ratings": shard(labels(5000))})
    write(data / "b", {f"wiki-{n:05}-of-00003": X for n in range(3)} | {"books-00000-of-00003": Y})
    found = indexed(data).report
    assert [each.records for each in found.sets] == [4999, 58, 60, 180] and not found.refusal
    assert found.sets[1].lost_records == 2


def test_an_array_shows_that_an_empty_shard_is_a_loss_and_intact_shards_refute_one(data):
    write(data, {"p-0": X, "p-1": b"", "p-2": X, "y.npy": npy(120)})
    assert not indexed(data).report.refusal
    assert indexed(write(data, {"y.npy": npy(180)})).report.refusal
    assert not indexed(write(data, {"p-1": X[:15_000], "y.npy": npy(40)})).report.refusal


def test_the_words_of_a_refusal_match_no_other_set(data):
    files = {"val0.rec": spoil(IMAGES, 3), "val1.rec": X, "b/val0.rec": X, "val_train.rec": X + X}
    advice = indexed(write(data, files)).report.refusal.advice
    assert "--exclude '/val[0-9]*.rec'" in advice
    assert len(indexed(data, exclude=["/val[0-9]*.rec"]).report.sets) == 2
    write(data, {f"test_{name}.rec": spoil(IMAGES, 3) for name in "abcdefghijklmnop"})
    assert indexed(data).report.refusal.advice.endswith("add `--allow-loss '*'`.")


@pytest.mark.parametrize("form", ["{kind}/{subject}.rec", "{subject}_{kind}.rec"])
@pytest.mark.parametrize("subjects", [["left", "right"], ["cats", "dogs", "owls"]], ids=len)
def test_many_subjects_with_twins_of_their_own_stay_apart(data, form, subjects):
    for subject in subjects:
        write(data, {form.format(kind=k, subject=subject): v for k, v in (("x", X), ("y", Y))})
    write(data, {form.format(kind="x", subject=subjects[0]): spoil(IMAGES, 3)})
    assert indexed(data).report.totals.lost_records == (2 if subjects[2:] else 4)


@pytest.mark.parametrize(
    "name", ["test.rec", "val/part", "dev-set.rec", "predict.tf_record", "holdout.rec", "x_eval"]
)
def test_a_set_for_evaluation_is_exact_beside_other_data(data, name):
    assert kinds(data, {name: X}) == {name: "ordinary"}
    assert kinds(data, {"train.rec": Y[:-99]}) == {name: "exact", "train.rec": "ordinary"}


@pytest.mark.parametrize(
    ("name", "content", "role", "kind"),
    [
        ("birds-rxx.labels", npy(60), "sidecar", "exact"),
        ("birds.npy", npy(120), "sidecar", "exact"),
        ("birds-1.index.npz", zipped("arr_0.npy", npy(60)), "sidecar", "exact"),
        ("birds_mean.npy", npy(61), "stray", "ordinary"),
        ("birds.npz", zipped("a.npy", npy(60))[:-30], "stray", "ordinary"),
        ("elsewhere/birds.npy", npy(60), "other", "ordinary"),
    ],
    ids=range(6),
)
def test_an_array_with_a_row_for_each_record(data, name, content, role, kind):
    write(data, {"birds-1.rec": spoil(IMAGES, 1), "birds-2.rec": X, name: content})
    found = indexed(data).report
    assert [each.kind for each in found.sets] == [kind]
    assert {each.path: each.role for each in found.files}[name] == role
    assert (name in str(found.refusal)) == (kind == "exact")


def test_a_healthy_folder_with_labels_lists_them_and_passes_the_check(data):
    with view_of(write(data, {"birds-r02.tfrecords": X, "birds-rxx.labels": npy(60)})) as view:
        assert view.contents.names("") == ["birds-r02.tfrecords", "birds-rxx.labels"]
    cli("check", data)


def test_the_lowest_kind_wins_and_the_report_says_why(data):
    files = {TOY("train"): X, TOY("test"): X, "dataset_info.json": tfds_info(train=[60], test=[60])}
    files = {f"toy/{name}": each for name, each in files.items()}
    write(data, files | {"x.rec": X, "y.rec": Y, "fold-0": Y[:-5], "fold-1": Y, "z": X + X})
    found = {e["name"]: (e["kind"], e["reason"]) for e in report(data, "--exact", "fold-1")["sets"]}
    assert found == {
        "fold-#": ("exact", "--exact names 1 shard of it"),
        "x.rec": ("in_step", "it has a record for each one of y.rec"),
        "y.rec": ("in_step", "it has a record for each one of x.rec"),
        "z": ("ordinary", ""),
        f"toy/{TOY('test')}": ("exact", "it is named for evaluation or prediction"),
        f"toy/{TOY('train')}": ("tfds", "toy/dataset_info.json counts its records"),
    }
    assert "; in step, as it has a record for each one of y.rec" in cli("report", data).stdout


def test_what_the_judge_reads_is_read_once(data, tmp_path, monkeypatch):
    write(data, {"x.rec": X, "y.rec": shard(example(key=p) for p in IMAGES), "a.npy": npy(7)})
    first = indexed(data, tmp_path / "index").report.sets
    for name in ("_read_keys", "_read_lengths"):
        monkeypatch.setattr(Glimpser, name, None)
    assert indexed(data, tmp_path / "index").report.sets == first and first[0].kind == "in_step"


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize %d\n" % len(shard(MANY))
REFUSED = {
    "evaluation": {"train.rec": X, "test.rec": spoil(IMAGES, 3)},
    "odd name": {"train.rec": X, "-it's [a] test*.rec": spoil(IMAGES, 3)},
    "evaluation, lost whole": {"train.rec": X, "test.tfrecord": bytes(999)},
    "evaluation in step": {"train": X + X, "test_x": spoil(IMAGES, 3), "test_y": Y},
    "array": {"a.rec": spoil(IMAGES, 3), "labels.npy": npy(60)},
    "much": {f"p-{n}.tfrecord": LFS if n else shard(MANY) for n in range(4)},
    "much in step": {"x": spoil(MANY, *range(0, 2400, 2)), "y": shard(labels(3000))},
    "TFDS, no donor": {TOY("train"): X[:9000], "dataset_info.json": tfds_info(train=[60])},
    "TFDS, renumbered": {TOY("train")[:-1] + "2": X, "dataset_info.json": tfds_info(train=[60])},
    "TFDS, more": {TOY("train"): X, "dataset_info.json": tfds_info(train=[50])},
    "TFDS, no split": {TOY("train"): X, "dataset_info.json": tfds_info(train=[60], extra=[9])},
}
REFUSED["several"] = {f"{n}/{k}": v for n, e in enumerate(REFUSED.values()) for k, v in e.items()}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_gives_words_that_work_and_a_published_index_remembers_them(data, tmp_path, case):
    write(data, REFUSED[case])
    said = cli("export", "-q", data, tmp_path / "out", code=3).stderr
    assert said.count("\n") == 1 and not (tmp_path / "out").exists()
    offers = re.findall(r"add `(.*?)`", said)
    assert len(offers) == 1 + ("val" in case or case in ("odd name", "several")) + (
        case in ("much in step", "several")
    )
    for words in offers:
        cli("publish", "-q", data, tmp_path / "published", *shlex.split(words))
        with view_of(data, tmp_path / "published", frozen=True) as view:
            assert view.contents.catalog.records
            if case == "evaluation in step" and "--allow-loss" in words:
                assert parse(read(view, "test_y")) == without(LABELS, 3)
            if case == "much in step" and "--max-loss" in words:
                assert len(parse(read(view, "y"))) == 1800


def test_commands_that_serve_nothing_only_say_so_and_single_files_drop(data):
    write(data, REFUSED["evaluation"])
    for command in ("index", "report"):
        assert "will refuse this source" in cli(command, data).stderr
    assert "--allow-loss test.rec" in report(data)["refusal"]
    assert cli("cat", data / "test.rec", text=False).stdout == shard(without(IMAGES, 3))
    with pytest.raises(LossError):
        indexed(data).report.enforce()


@pytest.mark.parametrize(("records", "lost"), [(3000, 1000), (12_000, 1200)])
@pytest.mark.usefixtures("no_parity")
def test_a_set_may_lose_a_tenth_or_a_thousand_records(data, records, lost):
    content, size = shard([b"%08d" % n for n in range(records)]), 24
    for more in (0, 1):
        write(data, {"a": overwrite(content, size, bytes(size * (lost + more)))})
        assert bool(indexed(data).report.refusal) == more
    assert not indexed(data, max_loss=50).report.refusal


def test_empty_shards_and_a_part_of_a_series_are_not_refused_until_one_goes_missing(data, tmp_path):
    names = [f"{split}-{n:05}-of-00100" for split in ("train", "test") for n in range(3)]
    write(data, dict(zip(names, [shard(MANY), shard(MANY), b""] * 2, strict=True)))
    assert not indexed(data, tmp_path / "index").report.refusal
    (data / names[3]).unlink()
    assert "test-" in indexed(data, tmp_path / "index").report.refusal.cause


def test_a_frozen_mount_is_held_to_the_publishers_limit_and_no_further(data, tmp_path):
    write(data, {f"p-{n}": shard(MANY) for n in range(4)} | {"p-0": bytes(len(shard(MANY)))})
    cli("publish", "-q", data, tmp_path / "published", "--max-loss", 30)
    assert not indexed(data, tmp_path / "published", frozen=True).report.refusal
    (data / "p-1").unlink()
    assert indexed(data, tmp_path / "published", frozen=True).report.refusal


@pytest.mark.usefixtures("pauses")
@pytest.mark.parametrize("how", ["zeroed", "cut", "deleted"])
def test_the_default_limit_does_not_stop_a_job_that_has_begun(data, tmp_path, how):
    write(data, {f"p-{n}": shard(MANY) for n in range(2)})
    with view_of(data, published(data, tmp_path / "index"), frozen=True) as view:
        if how == "zeroed":
            rot(data / "p-0", 0, bytes(len(shard(MANY))))
        else:
            write(data, {"p-0": shard(MANY[:9])}) if how == "cut" else (data / "p-0").unlink()
        assert parse(read(view, "p-0")) == MANY[: 9 * (how == "cut")]


@needs_samples
def test_every_healthy_public_sample_is_served_whole():
    for folder in [SAMPLES, *(each for each in SAMPLES.rglob("*") if each.is_dir())]:
        with view_of(folder) as view:
            for path in (str(each.relative_to(folder)) for each in folder.rglob("*")):
                if (folder / path).is_file():
                    assert read(view, path) == (folder / path).read_bytes(), path
