"""What a job is shown of a source that it may change: links, hidden files and earlier outputs."""

import json
import os
import subprocess
import sys

import pytest
from driver import COMMAND, cli, started
from kit import examples, replace, shard, spoil, tree, without, write

PAYLOADS = examples(20)
CLEAN, RAW = shard(without(PAYLOADS, 3)), spoil(PAYLOADS, 3)


def in_place(data, script, *options, code=0):
    command = ["run", "--in-place", ".", *options, "--", "bash", "-ec", script]
    return cli(*command, cwd=data, code=code)


def sizes(*contents):
    return "".join(f"{len(each)}\n" for each in contents)


@pytest.fixture
def elsewhere(data, tmp_path):
    write(data, {"train-0": RAW, "v2/train-0": RAW})
    return write(tmp_path / "runs/5", {"sub/more-0": RAW, "model.pkl": b"weights"})


LINKS = {
    "absolute": str,
    "relative": lambda target: "../runs/5",
    "through another link": lambda target: "current",
}


@pytest.mark.parametrize("how", LINKS)
def test_a_link_to_a_folder_of_shards_is_a_link_and_its_shards_are_clean(data, elsewhere, how):
    (data / "current").symlink_to(elsewhere)
    (data / "latest").symlink_to(text := LINKS[how](elsewhere))
    (data / "inner").symlink_to("v2")
    before = tree(elsewhere.parent)
    script = f"""
        readlink latest inner; find . -type l | wc -l
        wc -c < latest/sub/more-0; wc -c < inner/train-0; wc -c < $(realpath latest)/sub/more-0
        echo more > latest/new; rm latest/new; ! rm latest/sub/more-0
        rm -rf latest current inner; ln -s v2 latest
        wc -c < {elsewhere}/sub/more-0; wc -c < latest/train-0
    """
    assert in_place(data, script).stdout == f"{text}\nv2\n3\n" + sizes(*[CLEAN] * 5)
    assert tree(elsewhere.parent) == before
    assert sorted(os.listdir(data)) == ["latest", "train-0", "v2"]


def test_our_commands_inside_the_job_see_the_real_files_behind_a_link(data, elsewhere):
    (data / "latest").symlink_to(elsewhere)
    totals = json.loads(in_place(data, f"{COMMAND} report . --json").stdout)["totals"]
    assert (totals["shards"], totals["lost_records"]) == (3, 3)


def test_in_a_mount_elsewhere_such_a_link_stays_in_the_view(data, elsewhere, mount, binding):
    (data / "latest").symlink_to(elsewhere)
    (data / "inner").symlink_to(data / "v2")
    view = mount(data, "--writes", data)
    assert sorted(os.listdir(view)) == ["inner", "latest", "train-0", "v2"]
    assert (view / "latest").is_symlink() and (view / "inner/train-0").read_bytes() == CLEAN
    with open(view / "latest/sub/more-0", "rb") as reader:
        replace(elsewhere / "sub/more-0", shard(PAYLOADS[:5]))
        cli("reload", view)
        assert (view / "latest/sub/more-0").stat().st_size == len(shard(PAYLOADS[:5]))
        assert reader.read() == CLEAN
    (view / "latest/model.pkl").write_bytes(b"new")
    (view / "latest").unlink()
    assert (elsewhere / "model.pkl").read_bytes() == b"new" and not (view / "latest").exists()
    assert "2 shards" not in cli("reload", view).stdout


def test_what_the_view_hides_cannot_be_overwritten(data):
    hidden = {"scores.csv": b"mine", "train_notes.txt": b"mine"}
    write(data, {"train-0": RAW, "new": b"new", **hidden})
    attempts = [
        "mv -n new",
        "mv new",
        "cp new",
        "ln -f new",
        "dd if=new conv=notrunc >/dev/null of",
    ]
    script = "; ".join(f"! {each}{'=' if 'dd' in each else ' '}scores.csv" for each in attempts)
    script += (
        "; ls; mv -n new train_notes.txt || true; ! mv new train_notes.txt; : > train_notes.txt"
    )
    result = in_place(data, script, "--exclude=*.csv", code=1)
    assert (
        result.stdout == "new\ntrain-0\n" and "The view hides a file of that name" in result.stderr
    )
    assert {name: (data / name).read_bytes() for name in hidden} == hidden
    # A job that has not listed the folder knows the name, and means that file.
    in_place(data, "echo again > train_notes.txt")
    assert (data / "train_notes.txt").read_text() == "again\n"


@pytest.mark.parametrize("name", ["model_{}.pkl", "train_log_{}.csv", "out-{}-of-9", "{}.csv"])
def test_a_job_that_numbers_its_output_sees_that_of_earlier_runs(data, name):
    write(data, {"train-0": RAW, "train_test_split.txt": b"a stray"})
    script = f"shopt -s nullglob; old=({name.format('*')}); echo x > {name.format('${#old[@]}')}"
    for _ in range(3):
        in_place(data, script, "--exclude=[0-9].csv")
    assert {name.format(n) for n in range(3)} < set(os.listdir(data))
    assert "train_test_split.txt" not in in_place(data, "ls").stdout


WRITERS = {
    "has side files": "rm -r out; mkdir out; echo x >out/pred.json; cp $1 out/pred.tfrecord",
    "moves an excluded folder": "mkdir tmp; cp $1 tmp/pred.tfrecord; rm -r out; mv tmp out",
    "rewrites": "cat $1 > out/pred.tfrecord",
    "renames": "cat $1 > out/draft; mv out/draft out/pred.tfrecord",
    "starts afresh": "rm -rf out; mkdir out; cat $1 > out/pred.tfrecord",
    "swaps folders": "mkdir new; cat $1 > new/pred.tfrecord; rm -rf out; mv new out",
    "keeps the last folder": "rm -rf old; mv out old; mkdir out; cat $1 > out/pred.tfrecord",
    "removes, and appends": "rm -f out/pred.tfrecord; cat $1 >> out/pred.tfrecord",
}


@pytest.mark.parametrize("how", WRITERS)
def test_a_job_that_writes_records_can_run_again(data, tmp_path, binding, how):
    (write(data, {"train-0": RAW}) / "out").mkdir()
    outputs = write(tmp_path / "outputs", {"0": RAW, "1": shard(PAYLOADS[:5])})
    script = f"set -- {outputs}/%d; {WRITERS[how]}; cmp $1 out/pred.tfrecord; ! rm train-0"
    in_place(data, script % 0, "--exclude=tmp")
    # Until it is changed, it is served like any shard.
    again = in_place(data, "wc -c < out/pred.tfrecord; " + script % 1, "--exclude=tmp")
    assert again.stdout == sizes(CLEAN)
    assert (data / "out/pred.tfrecord").read_bytes() == shard(PAYLOADS[:5])


def test_records_with_any_name_stay_the_jobs_and_nothing_else_becomes_so(data, elsewhere):
    write(data, {"kept/notes": b"", "kept/a.csv": b"mine"})
    script = f"""
        mkdir more new; ln -s {elsewhere} linked; ! mv -T new kept; : >> kept/a.csv
        cat train-0 > more/written; cat train-0 >> more/appended; gzip < train-0 > more/packed
    """
    in_place(data, script, "--exclude=*.csv")
    write(data, {"more/downloaded": RAW})
    script = """
        rm more/written more/packed; : <> more/appended; wc -c < more/downloaded
        for name in more/downloaded linked/sub/more-0 kept/a.csv; do
            (: > $name) || echo refused
        done
        rm more/appended
    """
    assert in_place(data, script, "--exclude=*.csv").stdout == sizes(CLEAN) + "refused\n" * 3


def test_an_output_that_is_opened_for_writing_and_left_alone_stays_clean(data):
    write(data, {"train-0": RAW}), write(data.parent, {"raw": RAW})
    in_place(data, "cat ../raw > out.tfrecord")
    script = f"""
        : <> out.tfrecord; ln out.tfrecord twin
        until [ $(wc -c < out.tfrecord) = {len(CLEAN)} ]; do sleep 0.01; done
    """
    assert in_place(data, script).returncode == 0


def test_an_output_with_no_records_is_itself_and_stops_no_run(data):
    write(data, {"train-0": RAW})
    in_place(data, "mkdir o; echo 1 > o/text-0-of-1; head -c 50 train-0 > o/cut.tfrecord")
    assert in_place(data, "sed -i s/1/2/ o/text-0-of-1; wc -c < o/cut.tfrecord").stdout == "50\n"
    assert (data / "o/text-0-of-1").read_text() == "2\n"


def test_what_a_job_leaves_out_of_its_output_is_no_loss_but_a_cut_is(data):
    write(data, {"train-0": CLEAN})
    for size in (len(CLEAN), len(shard(PAYLOADS[:2])), len(shard(PAYLOADS[:2]))):
        in_place(
            data, f"head -c {size} train-0 > out.tfrecord; seq 99 > text-0-of-1", "--max-loss=0"
        )
    in_place(data, "true", "--max-loss=0")
    os.truncate(data / "out.tfrecord", len(shard(PAYLOADS[:1])))
    assert "out.tfrecord" in in_place(data, "true", "--max-loss=0", code=3).stderr


def test_a_job_may_remove_its_link_to_a_shard_and_not_write_through_it(data, elsewhere):
    in_place(data, f"ln -s {elsewhere}/sub/more-0 more-0")
    script = "wc -c < more-0; (: > more-0) || truncate -s0 more-0 || rm more-0"
    assert in_place(data, script).stdout == sizes(CLEAN)
    assert (elsewhere / "sub/more-0").read_bytes() == RAW and not os.path.lexists(data / "more-0")


def test_a_job_can_run_again_through_a_link_to_its_scratch_folder(data, tmp_path):
    (tmp_path / "scratch").mkdir()
    (write(data, {"train-0": RAW}) / "out").symlink_to(tmp_path / "scratch")
    script = "ls out/; rm -f out/*; cat train-0 > out/pred.tfrecord; echo x > out/pred.json"
    assert [in_place(data, script).stdout for _ in "12"] == ["", "pred.json\npred.tfrecord\n"]


def test_the_file_that_a_shard_leads_to_cannot_be_moved_away(data):
    (write(data, {"blobs/ab/cd": RAW}) / "train-0").symlink_to("blobs/ab/cd")
    in_place(data, "mv blobs/ab blobs/old || mv blobs old", "--exclude=blobs", code=1)
    assert (data / "train-0").read_bytes() == RAW


def test_odd_links_do_not_stop_a_listing(data, mount):
    write(data, {"train-0": RAW, "ckpt/x": b""})
    links = {"train_loop": "train_loop", "through": "train-0/x", "train_latest": data / "ckpt"}
    for name, target in links.items():
        (data / name).symlink_to(target)
    mount(data, "--writes", data, at=data)  # so an absolute link leads into the mount
    listing = subprocess.check_output(["ls", data], text=True, timeout=30)
    assert listing.split() == ["ckpt", "through", "train-0", "train_latest"]
    script = f"mkdir new; ln -s {data}/not-yet new/link; mv new moved; ls moved"
    assert subprocess.check_output(["sh", "-ec", script], cwd=data, timeout=30) == b"link\n"


def test_a_rank_sees_the_records_that_another_is_writing(data):
    write(data, {"train-0": RAW})
    in_place(data, "cat train-0 > old.tfrecord")
    script = "wc -c < old.tfrecord; read; ls; wc -c < old.tfrecord; wc -c < new.tfrecord"
    with started("run", "--in-place", ".", "--", "bash", "-ec", script, cwd=data) as other:
        assert other.stdout.readline() == sizes(CLEAN)
        in_place(data, "cat train-0 >> old.tfrecord; cat train-0 > new.tfrecord")
        listing = "new.tfrecord\nold.tfrecord\ntrain-0\n"
        assert other.communicate("\n", timeout=30)[0] == listing + sizes(CLEAN * 2, CLEAN)


def test_every_route_lists_the_same_names(data, tmp_path, mount):
    listed = ["README.md", "labels.txt", "model.ckpt-5.index", "train-0", "train-0.idx", "train.py"]
    strays = ["._train-0", ".DS_Store", "_SUCCESS", "train_class_weights.txt", "train_dataset.json"]
    write(data, {**dict.fromkeys(listed + strays, b"text"), "train-0": RAW})
    cli("export", data, tmp_path / "export")
    views = [mount(data), mount(data, "--writes", data), mount(data, "--writes", tmp_path / "kept")]
    for folder in (*views, tmp_path / "export"):
        assert sorted(os.listdir(folder)) == listed
    assert all((view / name).read_bytes() == b"text" for view in views for name in strays)


def test_access_and_a_folders_times_are_true(data, mount, binding):
    write(data, {"train-0": RAW, "plain": b"", "script": b""})
    (data / "script").chmod(0o755)
    for view in (mount(data), mount(data, "--writes", data)):
        names = ("train-0", "plain", "script", ".")
        assert [os.access(view / name, os.X_OK) for name in names] == [False, False, True, True]
    assert [os.access(view / name, os.W_OK) for name in names] == [False, True, True, True]
    os.utime(data, (1, 1))
    assert view.stat().st_mtime == 1
    (view / "new").touch()
    assert view.stat().st_mtime == data.stat().st_mtime > 1


def test_a_path_may_be_as_long_as_on_the_raw_folder(data, binding):
    program = """
import os
folder = "/".join(["d" * 255] * 15)
os.makedirs(folder)
path = f"{folder}/{'f' * 255}"
open(path, "w").close(), os.chmod(path, 0o600), os.rename(path, path[:-1]), os.link(path[:-1], path)
os.chdir(folder), os.makedirs(folder), os.chdir(folder), os.symlink("x" * 4095, "link")
print(len(path), len(os.readlink("link")), os.listdir())
"""
    command = ["run", "--in-place", ".", "--", sys.executable, "-c", program]
    assert cli(*command, cwd=write(data, {"train-0": RAW})).stdout == "4095 4095 ['link']\n"
