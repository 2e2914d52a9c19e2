"""Ordinary users: mounting as one, working without FUSE, and reading a root daemon's mount."""

import json
import os
import subprocess
import sys

import namespace
import pytest
from driver import cli, report, status
from kit import examples, needs_root, rot, shard, spoil, without, write

pytestmark = needs_root

PAYLOADS = examples(20)
CLEAN = shard(without(PAYLOADS, 3))
ALICE, BOB, TEAM = 61001, 61002, 61003


@pytest.fixture
def tmp_path(open_folder):
    return open_folder


def run(prefix, *command):
    return subprocess.run([*prefix, *command], capture_output=True, timeout=60)


@pytest.mark.usefixtures("no_parity")
def test_an_ordinary_user_mounts(data, tmp_path, binding):
    write(data, {"a": spoil(PAYLOADS, 3), "sub/b": shard(PAYLOADS), "secret": shard(PAYLOADS)})
    (data / "secret").chmod(0o600)
    point = tmp_path / "mnt"
    with namespace.entered(True, tmp_path) as as_user:
        user = as_user()
        result = cli("mount", data, point, prefix=user)
        try:
            assert "secret: unreadable: Permission denied" in result.stdout
            assert run(user, "cat", point / "a").stdout == CLEAN
            assert status(point, prefix=user)["bytes_served"] == len(CLEAN)
            assert run(user, "cat", point / "sub/b").stdout == shard(PAYLOADS)
            write(data, {"sub/b": spoil(PAYLOADS, 3)})
            cli("reload", point, prefix=user)
            assert run(user, "stat", "-c%s", point / "sub/b").stdout == b"%d\n" % len(CLEAN)
            assert "belongs to user" in cli("unmount", point, prefix=as_user(BOB), code=1).stderr
        finally:
            cli("unmount", point, prefix=user)
        assert run(user, "ls", point).stdout == b""
        assert cli("run", data, "--", "cat", "{}/a", prefix=user, text=False).stdout == CLEAN
        assert "ok    trial mount" in cli("doctor", prefix=user).stdout
        assert "that you own" in cli("mount", data, data, prefix=user, code=1).stderr


def test_every_command_with_no_fuse_device_and_no_home(data, tmp_path):
    write(data, {"a": spoil(PAYLOADS, 3)})
    with namespace.entered(False, tmp_path) as as_user:
        user = {"prefix": as_user()}
        assert f"using {tmp_path}/tfrecordfs-65534" in cli("index", data, **user).stderr
        assert report(data, **user)["totals"]["scanned_files"] == 0
        cli("export", data, tmp_path / "out", **user)
        assert (
            (tmp_path / "out/a").read_bytes()
            == cli("cat", data / "a", text=False, **user).stdout
            == CLEAN
        )
        cli("publish", data, tmp_path / "published", **user)
        assert str(data) in cli("cache", **user).stdout
        message = cli("mount", data, tmp_path / "mnt", code=4, **user).stderr
        assert "--device /dev/fuse" in message and "tfrecordfs export" in message
        diagnosis = cli("doctor", code=4, **user).stdout
        assert "FAIL  /dev/fuse" in diagnosis and "modprobe" in diagnosis and "export" in diagnosis
        for command in ("status", "reload", "unmount"):
            assert "not a tfrecordfs mount" in cli(command, data, code=1, **user).stderr


def test_any_user_mounts_a_published_index_from_a_read_only_folder(data, tmp_path):
    cli(
        "publish", write(data, {"a": spoil(PAYLOADS, 3)}), published := tmp_path / "pub", umask=0o77
    )
    with namespace.entered(True, tmp_path) as as_user:
        command = ["run", data, "--index", published, "--frozen", "--", "cat", "{}/a"]
        assert cli(*command, prefix=as_user(), text=False).stdout == CLEAN
    assert sorted(os.listdir(published)) == ["data.mdb", "tfrecordfs-published-3"]


def user(uid, groups=()):
    listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", listed]


def own(path, uid, gid, mode):
    os.chown(path, uid, gid)
    path.chmod(mode)


def test_users_read_exactly_what_they_could_read_directly(data, tmp_path, mount, binding):
    names = ["open", "alices", "teams", "denied-to-bob", "closed/inside", "acl-folder/inside"]
    write(data, dict.fromkeys(names, shard(PAYLOADS)))
    write(tmp_path, {"vault/shard": shard(PAYLOADS), "vault/folder/shard": shard(PAYLOADS)})
    own(data / "alices", ALICE, ALICE, 0o600)
    own(data / "teams", 0, TEAM, 0o640)
    own(data / "closed", ALICE, ALICE, 0o700)
    own(tmp_path / "vault", ALICE, ALICE, 0o700)
    (data / "link").symlink_to(tmp_path / "vault/shard")
    (data / "linked").symlink_to(tmp_path / "vault/folder")
    for name in ("denied-to-bob", "acl-folder"):
        subprocess.run(["setfacl", "-m", f"u:{BOB}:-", data / name], check=True)
    point = mount(data, "--allow-other")
    allowed = {}
    for who in (user(ALICE), user(BOB), user(BOB, [TEAM])):  # Alice's reads fill the page cache
        for name in [*names, "link", "linked/shard", "closed", "acl-folder", "linked"]:
            tool = "ls" if (data / name).is_dir() else "cat"
            direct, served = run(who, tool, data / name), run(who, tool, point / name)
            assert (served.returncode, served.stdout) == (direct.returncode, direct.stdout), name
            allowed.setdefault(" ".join(who[1::2]), []).extend([name] * (not served.returncode))
    assert [len(each) for each in allowed.values()] == [10, 1, 2]
    assert b"Permission denied" in run(user(BOB), "cat", mount(data) / "open").stderr


@pytest.mark.parametrize("target", ["vault/shard", "vault/text"])
def test_a_path_swapped_after_indexing(data, tmp_path, mount, target):
    write(data, {"a": shard(PAYLOADS), "b": shard(PAYLOADS)})
    write(tmp_path, {"vault/shard": shard(examples(20, first=9)), "vault/text": b"secret"})
    (tmp_path / "vault").chmod(0o700)
    point = mount(data, "--allow-other")
    (data / "a").unlink()
    (data / "a").symlink_to(tmp_path / target)
    for _ in range(2):
        result = run(user(BOB), "cat", point / "a")
        assert result.stdout == b"" and b"Permission denied" in result.stderr
        (point / "a").read_bytes()  # root's read must not open the way


@pytest.mark.parametrize("privacy", [None, "folder", "mode", "acl", "link"])
@pytest.mark.usefixtures("no_parity")
def test_a_private_replica_heals_nothing_for_others(data, tmp_path, mount, privacy):
    replica = write(tmp_path / "replica", {"a": CLEAN})
    if privacy in ("folder", "mode"):
        (replica if privacy == "folder" else replica / "a").chmod(0o700)
    elif privacy == "acl":
        subprocess.run(["setfacl", "-m", f"u:{BOB}:-", replica / "a"], check=True)
    elif privacy == "link":
        (tmp_path / "vault").mkdir(0o700)
        (replica / "a").symlink_to((replica / "a").rename(tmp_path / "vault/a"))
    options = ["--allow-other", "--replica", replica, "--on-damage", "fail"]
    point = mount(write(data, {"a": CLEAN}), *options)
    rot(data / "a", 20)
    assert run(user(BOB), "cat", point / "a").stdout == (b"" if privacy else CLEAN)


def test_only_the_owner_or_root_controls_a_mount(data, tmp_path, mount):
    point = mount(write(data, {"a": CLEAN}), "--allow-other")
    write(data, {"b": CLEAN})
    # The daemon decides, not the client: here the client's own check is taken out.
    program = """
from tfrecordfs.vfs.daemon import control
control.require_owner = lambda mount: None
import tfrecordfs.__main__
"""
    with namespace.entered(True, tmp_path) as as_user:
        for command in ("reload", "unmount", "status"):
            assert (
                "Only its owner or root" in cli(command, point, prefix=as_user(BOB), code=1).stderr
            )
        result = run(as_user(BOB), sys.executable, "-c", program, "reload", point)
        assert result.returncode == 1 and b"does not answer" in result.stderr
        assert os.listdir(point) == ["a"]
        assert json.loads(cli("status", point, "--json", prefix=as_user(0)).stdout)["records"] == 19


def test_a_swapped_sidecar_is_not_read_on_anyones_behalf(data, tmp_path, mount):
    def info(description):
        return json.dumps(
            {
                "name": "x",
                "description": description,
                "splits": [{"name": "a", "shardLengths": ["20"]}],
            }
        ).encode()

    name = "x-a.tfrecord-00000-of-00001"
    point = mount(
        write(data, {name: shard(PAYLOADS), "dataset_info.json": info("open")}),
        "--allow-other",
        "--allow-loss=*",
    )
    write(tmp_path / "vault", {"info": info("secret")}).chmod(0o700)
    (data / "dataset_info.json").rename(tmp_path / "aside")
    (data / "dataset_info.json").symlink_to(tmp_path / "vault/info")
    write(data, {name: CLEAN})
    assert (point / name).read_bytes() == CLEAN
    (tmp_path / "aside").rename(data / "dataset_info.json")
    served = json.loads(run(user(BOB), "cat", point / "dataset_info.json").stdout)
    assert (served["description"], served["splits"][0]["shardLengths"]) == ("open", ["19"])
