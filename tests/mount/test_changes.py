"""Sources that change under a mount."""

import mmap
import os
import shutil
import subprocess
import sys

import pytest
from driver import cli, status
from kit import MIB, SUPPORT, examples, frame, parse, raises_eio, replace, shard, spoil, write

pytestmark = pytest.mark.usefixtures("binding")

OLD = shard(examples(3000, 1000, first=200))
SAME_SIZE = shard(examples(3000, 1000, first=5000))
SHORTER, LONGER = shard(examples(700)), shard(examples(4000, 1000, first=1))


@pytest.mark.parametrize(
    ("name", "new"),
    [("a.tfrecord", SHORTER), ("deep/er/a.tfrecord", SAME_SIZE), ("deep/a.tfrecord", LONGER)],
    ids=["shorter", "same size", "longer"],
)
@pytest.mark.parametrize("reload", [False, True])
def test_old_and_new_readers_each_keep_their_version(data, mount, name, new, reload):
    point = mount(write(data, {name: OLD}), "--read-ahead", 0)
    with open(point / name, "rb", buffering=0) as before:
        head = before.read(5000)
        replace(data / name, new)
        if reload:
            cli("reload", point)
            assert (point / name).stat().st_size == len(new)
        with open(point / name, "rb") as after:
            assert os.fstat(after.fileno()).st_size == len(new)
            with mmap.mmap(after.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                assert mapped[:] == after.read() == new
        assert os.fstat(before.fileno()).st_size == len(OLD)
        assert head + before.readall() == OLD
    assert (point / name).read_bytes() == new
    assert os.listdir((point / name).parent) == ["a.tfrecord"]


def test_no_stale_page_even_with_the_same_size_and_mtime(data, mount):
    point = mount(write(data, {"a": OLD}))
    assert (point / "a").read_bytes() == OLD
    before = (data / "a").stat()
    replace(data / "a", SAME_SIZE)
    os.utime(data / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (point / "a").read_bytes() == SAME_SIZE


@pytest.mark.parametrize(
    "new", [SHORTER, SAME_SIZE, LONGER], ids=["shorter", "same size", "longer"]
)
def test_a_rewrite_in_place_is_never_blended_in(data, mount, new):
    point = mount(write(data, {"a": OLD}), "--read-ahead", 0)
    with open(point / "a", "rb", buffering=0) as before:
        got = before.read(5000)
        (data / "a").write_bytes(new)
        with raises_eio():
            while chunk := before.read(4096):
                got += chunk
        assert OLD.startswith(got)
        assert (point / "a").read_bytes() == new


def test_a_rewrite_caught_half_way_is_not_mistaken_for_damage(data, mount):
    point = mount(write(data, {"a": OLD}))
    with open(point / "a", "rb") as before:
        with open(data / "a", "r+b") as source:
            source.write(SAME_SIZE[:9500])  # nine new records, and a torn one
        with raises_eio():
            before.read()
    assert status(point)["substituted_records"] == 0


def test_a_file_being_written_serves_its_whole_records_so_far(data, mount):
    with open(data / "a.tfrecord", "wb", buffering=0) as writer:
        writer.write(OLD + SHORTER[:10])
        point = mount(data)
        with open(point / "a.tfrecord", "rb") as early:
            writer.write(SHORTER[10:-3])
            assert parse((point / "a.tfrecord").read_bytes()) == parse(OLD + SHORTER)[:-1]
            writer.write(SHORTER[-3:])
            assert (point / "a.tfrecord").read_bytes() == OLD + SHORTER
            assert early.read() == OLD
        writer.truncate(len(OLD) - 1)
        assert parse((point / "a.tfrecord").read_bytes()) == parse(OLD)[:-1]


def test_opening_a_file_that_never_stops_growing(data, mount):
    point = mount(write(data, {"a": OLD}))
    program = f"import os, time\nwhile True: os.write(1, {frame(b'more')!r}); time.sleep(0.001)"
    with (
        open(data / "a", "ab") as file,
        subprocess.Popen([sys.executable, "-c", program], stdout=file) as writer,
    ):
        try:
            counts = [len(parse((point / "a").read_bytes())) for _ in range(15)]
        finally:
            writer.kill()
    assert counts == sorted(counts) and counts[-1] > 3000


def test_a_shard_replaced_by_junk_is_never_served_raw(data, mount):
    point = mount(write(data, {"a-0": OLD, "a-1": OLD}))
    replace(data / "a-0", b"<html>")
    assert (point / "a-0").read_bytes() == b""
    replace(data / "a-1", b"<html>")
    with raises_eio():  # its set would have no records
        (point / "a-1").read_bytes()


def test_other_files_change_too(data, mount):
    point = mount(write(data, {"a": OLD, "labels.txt": b"one", "b.txt": b"text"}))
    with open(point / "labels.txt", "rb") as before:
        write(data, {"labels.txt": b"one two", "b.txt": spoil(parse(SHORTER), 0)})
        assert (point / "labels.txt").read_bytes() == b"one two"
        with raises_eio():
            before.read()
    assert parse((point / "b.txt").read_bytes()) == parse(SHORTER)[1:]


def test_a_deleted_source_still_opens_and_then_fails(data, mount):
    """TensorFlow's ignore_errors() spins for ever on a listed file that won't open."""
    point = mount(write(data, {"a": OLD}))
    (data / "a").unlink()
    with open(point / "a", "rb") as file, raises_eio():
        file.read()


def test_reload_takes_in_added_changed_and_removed(data, mount):
    write(data, {"same": OLD, "gone/a": OLD, "becomes-folder": OLD, "kept/a": OLD})
    point = mount(data, "--read-ahead", 0)
    assert (point / "same").read_bytes() == OLD and not (point / "new").exists()
    list(point.rglob("*"))
    folder = os.open(point / "kept", os.O_RDONLY)
    with open(point / "gone/a", "rb") as removed:
        shutil.rmtree(data / "gone")
        (data / "becomes-folder").unlink()
        write(data, {"new": SHORTER, "becomes-folder/a": SHORTER, "kept/b": SHORTER})
        (data / "kept").chmod(0o700)
        assert "scanning 3 files" in cli("reload", point).stdout
        assert sorted(os.listdir(point)) == ["becomes-folder", "kept", "new", "same"]
        assert not (point / "gone").exists() and not (point / "gone/a").exists()
        assert removed.read() == OLD and os.fstat(removed.fileno()).st_size == len(OLD)
    assert sorted(os.listdir(folder)) == ["a", "b"] and os.fstat(folder).st_mode & 0o777 == 0o700
    os.close(folder)
    assert (point / "becomes-folder/a").read_bytes() == (point / "new").read_bytes() == SHORTER
    served = status(point)["bytes_served"]
    assert (point / "same").read_bytes() == OLD and status(point)["bytes_served"] == served


@pytest.mark.parametrize("frozen", [False, True], ids=["live", "frozen"])
def test_a_reload_that_would_lose_too_much_changes_nothing(data, tmp_path, mount, frozen):
    def publish():
        return frozen and cli("publish", data, tmp_path / "published", "--max-loss=100")

    def seen():
        state = {
            name: status(point)[name] for name in ("fingerprint", "records", "dropped_records")
        }
        return state, {path.name: path.stat().st_size for path in point.iterdir()}

    write(data, {"a": OLD, "b": OLD})
    options = ["--frozen", "--index", tmp_path / "published"] if publish() else []
    point = mount(data, "--max-loss", 1, *options)
    before = seen()
    replace(data / "b", SHORTER + bytes(MIB))
    write(data, {"c": SHORTER})
    publish()
    cli("reload", point, code=3)
    with raises_eio():
        (point / "b").read_bytes()
    assert (point / "a").read_bytes() == OLD and seen() == before


def test_a_rename_does_not_get_round_max_loss_under_run(data, tmp_path):
    write(data, {"a-0": OLD, "a-1": OLD})
    (tmp_path / "cut").write_bytes(OLD[: len(OLD) // 10])
    script = 'mv "$1" "$2" && cat "$3"/a-0 > /dev/null'
    command = ["sh", "-c", script, "sh", tmp_path / "cut", data / "a-0", tmp_path / "view"]
    cli("run", data, "--max-loss", 0, "--at", tmp_path / "view", "--", *command, code=1)


def test_a_short_soak(binding):
    options = ["--binding", binding, *["--local"] * (binding == "fusepy")]
    soak = SUPPORT / "soak.py"
    command = [sys.executable, soak, "--seconds", "5", "--seed", "1", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stdout + result.stderr


def test_reload_after_a_folder_above_the_mount_point_was_renamed(data, tmp_path, mount):
    point = mount(write(data, {"sub/a": OLD}), at=tmp_path / "before/mnt")
    assert (point / "sub/a").stat().st_size == len(OLD)
    mount.points.append(point := point.parent.rename(tmp_path / "after") / "mnt")
    replace(data / "sub/a", SHORTER)
    cli("reload", point)
    assert (point / "sub/a").stat().st_size == len(SHORTER)
