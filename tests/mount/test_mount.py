"""A real mount as a filesystem, and the life of its daemon, on both bindings."""

import errno
import mmap
import os
import random
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from driver import COMMAND, cli, status
from kit import (
    MIB,
    SAMPLES,
    examples,
    is_mounted,
    is_running,
    needs_samples,
    rot,
    shard,
    spoil,
    wait_for,
    without,
    write,
)

pytestmark = pytest.mark.usefixtures("binding")

PAYLOADS = examples(20)
FILES = {"train.tfrecord": spoil(PAYLOADS, 3)}
CLEAN = shard(without(PAYLOADS, 3))


def test_names_sizes_modes_times_and_inodes(data, mount, binding):
    write(data, {**FILES, "a/b/val.tfrecord": shard(PAYLOADS), "docs/README": b"hello"})
    (data / "empty").mkdir(0o750)
    (data / "train.tfrecord").chmod(0o640)
    os.utime(data / "train.tfrecord", ns=(5, 1_234_567_890_123_456_789))
    first, second = mount(data), mount(data)
    assert status(first)["binding"] == binding
    paths = sorted(path.relative_to(data) for path in data.rglob("*"))
    assert sorted(path.relative_to(first) for path in first.rglob("*")) == paths
    for path in paths:
        raw, served = (data / path).stat(), (first / path).stat()
        for name in ("st_mode", "st_mtime_ns", "st_uid", "st_gid"):
            assert getattr(served, name) == getattr(raw, name)
        assert served.st_ino == (second / path).stat().st_ino
        if stat.S_ISREG(raw.st_mode):
            assert served.st_size == len((first / path).read_bytes())
    assert len({(first / path).stat().st_ino for path in paths}) == len(paths)
    assert all(entry.inode() == entry.stat().st_ino for entry in list(os.scandir(first)))
    assert (first / "train.tfrecord").read_bytes() == CLEAN


def test_every_write_is_refused(data, mount):
    point = mount(write(data, FILES))
    file = point / "train.tfrecord"
    for attempt in (
        lambda: file.open("ab"),
        (point / "new").touch,
        (point / "new").mkdir,
        lambda: (point / "new").symlink_to("x"),
        lambda: file.rename(point / "new"),
        lambda: file.chmod(0o777),
        lambda: os.truncate(file, 0),
        file.unlink,
    ):
        with pytest.raises(OSError) as refusal:
            attempt()
        assert refusal.value.errno == errno.EROFS
    assert os.statvfs(point).f_flag & os.ST_RDONLY


def test_any_offset_many_threads_and_mmap_agree(data, mount):
    payloads = examples(400, (0, 40_000)) + examples(1, 3 * MIB) + examples(9000)
    write(data, {"a.tfrecord": spoil(payloads, 0, 17, 200, 5000)})
    expected = shard(without(payloads, 0, 17, 200, 5000))

    def probe(seed):
        rng = random.Random(seed)
        with open(point / "a.tfrecord", "rb") as file:
            for _ in range(40):
                at, size = rng.randrange(len(expected) + 9), rng.choice([1, 5000, 2 * MIB])
                os.posix_fadvise(file.fileno(), at, size, os.POSIX_FADV_DONTNEED)
                assert os.pread(file.fileno(), size, at) == expected[at : at + size]

    point = mount(data)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(probe, range(8)))
    # In another process: a page fault waits with the GIL held, where no timeout could reach it.
    program = "import mmap, sys; sys.stdout.buffer.write(mmap.mmap(0, 0, prot=int(sys.argv[1])))"
    with open(mount(data) / "a.tfrecord", "rb") as file:
        command = [sys.executable, "-c", program, str(mmap.PROT_READ)]
        assert subprocess.check_output(command, stdin=file, timeout=60) == expected


def test_a_second_pass_comes_from_the_kernels_cache(data, mount):
    point = mount(write(data, FILES))
    assert (point / "train.tfrecord").read_bytes() == (point / "train.tfrecord").read_bytes()
    assert status(point)["bytes_served"] == len(CLEAN)


@pytest.mark.usefixtures("no_parity")
def test_a_mismatch_is_eio_and_never_a_short_file(data, mount):
    point = mount(write(data, FILES), "--on-damage", "fail")
    rot(data / "train.tfrecord", 20)
    with pytest.raises(OSError) as failure:
        (point / "train.tfrecord").read_bytes()
    assert failure.value.errno == errno.EIO
    assert (point / "train.tfrecord").stat().st_size == len(CLEAN)
    state = status(point)
    assert state["failed_reads"] > 0 and state["bytes_served"] == 0
    with open(state["log"]) as log:
        assert "train.tfrecord: read failed (EIO): a checksum mismatch" in log.read()


@pytest.mark.parametrize(
    "sabotage",
    ["raise OSError('no errno')", "raise OSError(34, '')", "raise SystemExit", "1 / 0", "return 5"],
)
def test_no_exception_becomes_an_end_of_file(data, mount, tmp_path, sabotage):
    program = f"""
from tfrecordfs.vfs.view.opener import File
from tfrecordfs.tools.cli import main
def read_into(*_): {sabotage}
File.read_into = read_into
main()
"""
    mount.points.append(point := tmp_path / "mnt")
    command = [sys.executable, "-c", program, "mount", write(data, FILES), point]
    subprocess.run(command, check=True, timeout=60, capture_output=True)
    with pytest.raises(OSError) as failure:
        (point / "train.tfrecord").read_bytes()
    assert failure.value.errno == errno.EIO
    assert status(point)["failed_reads"] > 0


@pytest.mark.parametrize(
    ("policy", "listed", "opens"),
    [("unlisted", False, True), ("show", True, True), ("hide", False, False)],
)
def test_other_files(data, mount, policy, listed, opens):
    write(data, {**FILES, "labels.pbtxt": b"item {}", "notes/a.txt": b"a"})
    point = mount(data, "--other-files", policy)
    assert sorted(os.listdir(point)) == ["labels.pbtxt"] * listed + ["notes", "train.tfrecord"]
    assert (point / "labels.pbtxt").exists() == opens
    assert not opens or (point / "labels.pbtxt").read_bytes() == b"item {}"
    assert [path.read_bytes() for path in (point / "notes").iterdir()] == [b"a"]


def test_awkward_names_and_files(tmp_path, mount):
    source = tmp_path / os.fsdecode(b"a, b\\ \xff")
    names = [os.fsdecode(b"\xff\xfe.tfrecord"), "new\nline", "/".join(["d" * 200] * 4) + "/x", "é"]
    write(source, dict.fromkeys(names, FILES["train.tfrecord"]))
    write(tmp_path, {"elsewhere/real": FILES["train.tfrecord"]})
    (source / "link").symlink_to("../elsewhere/real")
    (source / "folder").symlink_to(tmp_path / "elsewhere")
    (source / "loop").symlink_to("loop")
    (source / "up").symlink_to(".")
    os.mkfifo(source / "fifo.tfrecord")
    point = mount(source, at=tmp_path / os.fsdecode(b"m, \xfe"))
    served = {str(path.relative_to(point)) for path in point.rglob("*") if not path.is_dir()}
    assert served == {*names, "link", "folder/real"}
    assert {(point / name).read_bytes() for name in served} == {CLEAN}
    cli("unmount", point)
    assert not is_mounted(point)


def test_one_file_as_the_source(data, mount):
    point = mount(write(data, {**FILES, "other.tfrecord": CLEAN}) / "train.tfrecord")
    assert {path.name: path.read_bytes() for path in point.iterdir()} == {"train.tfrecord": CLEAN}


def test_a_large_folder_is_listed_whole(data, mount):
    names = [f"part-{number}" for number in range(1500)]
    point = mount(write(data, dict.fromkeys(names, CLEAN)))
    assert sorted(os.listdir(point)) == sorted(names)


@needs_samples
def test_intact_samples_come_through_byte_for_byte(mount):
    point = mount(SAMPLES)
    files = [path for path in SAMPLES.rglob("*") if path.is_file()]
    assert len(files) > 10
    for path in files:
        assert (point / path.relative_to(SAMPLES)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_unmounts(data, mount, tmp_path, number):
    mount.points.append(point := tmp_path / "mnt")
    command = [COMMAND, "mount", "-f", write(data, FILES), point]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as daemon:
        next(line for line in daemon.stdout if line.startswith(b"Mounted"))
        assert (point / "train.tfrecord").read_bytes() == CLEAN
        with subprocess.Popen(["sleep", "60"], cwd=point) as holder:
            daemon.send_signal(number)
            assert daemon.wait(30) == 0
            holder.kill()
        assert b"Traceback" not in daemon.stderr.read()
    assert not is_mounted(point)


def test_the_daemon_outlives_its_shell_and_ends_with_the_mount(data, mount, tmp_path):
    mount.points.append(point := tmp_path / "mnt")
    script = [
        "sh",
        "-c",
        '"$@" 3>&1; kill -HUP 0',
        "sh",
        COMMAND,
        "mount",
        write(data, FILES),
        point,
    ]
    shell = subprocess.run(
        script, start_new_session=True, capture_output=True, text=True, timeout=60
    )
    assert shell.returncode == -signal.SIGHUP
    assert (point / "train.tfrecord").read_bytes() == CLEAN
    state = status(point)
    assert f"Log: {state['log']}" in shell.stdout
    assert "already mounted" in cli("mount", data, point, code=1).stderr
    cli("unmount", point)
    assert not is_mounted(point) and not is_running(state["pid"])
    assert "not a tfrecordfs mount" in cli("unmount", point, code=1).stderr


@pytest.mark.parametrize("cure", ["mount", "unmount"])
def test_a_dead_mount_is_cleared(data, mount, cure):
    point = mount(write(data, FILES))
    os.kill(pid := status(point)["pid"], signal.SIGKILL)
    wait_for(lambda: not is_running(pid))
    with pytest.raises(OSError, match=r"not connected|connection abort"):
        os.listdir(point)
    assert "does not answer" in cli("status", point, code=1).stderr
    if cure == "mount":
        assert (mount(data, at=point) / "train.tfrecord").read_bytes() == CLEAN
        assert "dead mount" in mount.result.stderr
    cli("unmount", point)
    assert not is_mounted(point)


def test_a_busy_mount_names_who_holds_it(data, mount):
    point = mount(write(data, FILES))
    held = point / "train.tfrecord"
    with subprocess.Popen(["sleep", "60"], cwd=point) as sleeper, held.open("rb") as file:
        message = cli("unmount", point, code=1).stderr
        sleeper.kill()
        assert f"sleep (pid {sleeper.pid})" in message and f"(pid {os.getpid()})" in message
        cli("unmount", point, "--lazy")
        assert not is_mounted(point) and file.read() == CLEAN


def test_a_mount_point_inside_the_source(data, mount):
    (write(data, FILES) / "clean").mkdir()
    (data / "into").symlink_to("clean")
    point = mount(data, at=data / "clean")
    cli("reload", point)
    assert os.listdir(point) == ["train.tfrecord"]
    assert (point / "train.tfrecord").read_bytes() == CLEAN
    assert "19 records in 1 shard" in cli("index", data).stdout


def test_mount_in_place(data, mount):
    write(data, FILES)
    (data / "alias.tfrecord").symlink_to(data / "train.tfrecord")
    beneath = os.open(data, os.O_RDONLY)
    mount(data, at=data)
    assert (data / "alias.tfrecord").read_bytes() == CLEAN
    assert status(data)["bytes_served"] == len(CLEAN)  # twice that, had it read through itself
    assert "the payload fails its CRC" in cli("report", data).stdout
    with open(os.open("new.tfrecord", os.O_WRONLY | os.O_CREAT, dir_fd=beneath), "wb") as file:
        file.write(spoil(PAYLOADS, 0))
    os.close(beneath)
    cli("reload", data)
    assert (data / "new.tfrecord").read_bytes() == shard(PAYLOADS[1:])
    cli("unmount", data)
    assert (data / "train.tfrecord").read_bytes() == FILES["train.tfrecord"]


def test_unfit_mount_points_are_refused(data, tmp_path):
    write(data, FILES)
    write(tmp_path, {"full/file": b""})
    assert "not empty" in cli("mount", data, tmp_path / "full", code=1).stderr
    assert "Not a directory" in cli("mount", data, tmp_path / "full/file", code=1).stderr
    assert "never written to" in cli("mount", data, data / "new", code=2).stderr
    assert os.listdir(data) == ["train.tfrecord"]


def test_a_mount_that_is_refused_leaves_nothing(data, tmp_path):
    write(data, {"a": shard([b"x"])})
    (tmp_path / "link").symlink_to("target")
    point = tmp_path / "new/point"
    before = sorted(tmp_path.rglob("*"))
    for args, code, why in (
        ([tmp_path / "typo", point], 1, "can't read the source"),
        ([data, point, "--log", data / "a.log"], 2, "inside the source"),
        ([data / "a", point, "--log", data / "a"], 2, "inside the source"),
        ([data, point, "--log", tmp_path / "link"], 1, "symbolic link"),
    ):
        assert why in cli("mount", *args, code=code).stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_missing_libfuse_is_exit_code_4(data, tmp_path):
    env = {"FUSE_LIBRARY_PATH": str(tmp_path / "absent.so")}
    message = cli("mount", write(data, FILES), tmp_path / "mnt", code=4, env=env).stderr
    assert "apt install" in message and "tfrecordfs export" in message
