"""A mount as a service: systemd, fstab, metrics, and re-export by real servers on 127.0.0.1."""

import contextlib
import getpass
import http.client
import os
import re
import signal
import socket
import subprocess
from importlib.resources import files

import pytest
from driver import COMMAND, cli, status
from kit import examples, is_mounted, needs_root, rot, shard, spoil, wait_for, without, write
from prometheus_client.parser import text_string_to_metric_families

PAYLOADS = examples(20_000, 100)
CLEAN = shard(without(PAYLOADS, 3))


@pytest.fixture
def source(data):
    return write(data, {"a": spoil(PAYLOADS, 3), "a_stray.txt": b"text"})


def get(port, path, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client:
        client.request("GET", path, headers=headers)
        response = client.getresponse()
        return response.status, response.read()


def test_the_units_command_tells_systemd_when_reads_work(source, tmp_path, mount):
    unit = cli("service").stdout
    mount.points.append(point := tmp_path / "mnt")
    env = {**os.environ, "SOURCE": str(source), "MOUNTPOINT": str(point)}
    start, reload = (re.search(rf"^Exec{verb}=(.*)", unit, re.M)[1] for verb in ("Start", "Reload"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(60)
        env["NOTIFY_SOCKET"] = manager.getsockname()
        with subprocess.Popen(f"exec {start}", shell=True, env=env) as daemon:
            try:
                assert manager.recv(100) == b"READY=1\n"
                assert (point / "a").read_bytes() == CLEAN
                subprocess.run(reload, shell=True, env=env, check=True, timeout=60)
            finally:
                daemon.terminate()
    assert daemon.returncode == 0 and not is_mounted(point)


def test_systemd_accepts_the_unit(tmp_path):
    shipped = (files("tfrecordfs.tools") / "service/tfrecordfs@.service").read_text()
    for text, good in (
        (shipped, True),
        (cli("service").stdout, True),
        (shipped.replace("Restart=", "Rstart="), False),
    ):
        (tmp_path / "tfrecordfs@.service").write_text(text)
        command = ["systemd-analyze", "verify", tmp_path / "tfrecordfs@imagenet.service"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (result.returncode == 0 and "tfrecordfs" not in result.stderr) == good, result.stderr


@pytest.fixture
def with_helper(tmp_path):
    """Runs a script in a private namespace, with the helper in /sbin as the docs have it."""
    for name in ("helper", "mnt"):
        (tmp_path / name).mkdir()
    (tmp_path / "helper/mount.fuse.tfrecordfs").symlink_to(
        os.path.dirname(COMMAND) + "/mount.fuse.tfrecordfs"
    )

    def run(script):
        start = """mount --bind helper "$(realpath /sbin)"; trap 'umount -ql mnt || :' EXIT"""
        command = ["unshare", "--mount", "sh", "-ec", start + script]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@needs_root
def test_mount_t_and_fstab(source, tmp_path, with_helper):
    cli("publish", source, tmp_path / "published")
    settings = f"nofail,_netdev,allow_other,frozen,index={tmp_path}/published,other_files=show"
    (tmp_path / "fstab").write_text(f"{source} {tmp_path}/mnt fuse.tfrecordfs {settings} 0 0\n")
    script = f"""
mount -t fuse.tfrecordfs {source} mnt -o ro,encoding=none
ls mnt; cp mnt/a copy; umount mnt
mount -a -T fstab; mount -a -T fstab
ls mnt; grep -c "$PWD/mnt .*allow_other" /proc/mounts; umount mnt
mount -t fuse.tfrecordfs {source} mnt -o strictatime,lazytime,async,noexec,defaults
grep -c "$PWD/mnt .*noexec" /proc/mounts; umount mnt
mount -t fuse.tfrecordfs {source} mnt -o colour=red 2>&1 | grep -o 'unknown mount option'
"""
    assert with_helper(script) == "a\na\na_stray.txt\n1\n1\nunknown mount option\n"
    assert (tmp_path / "copy").read_bytes() == CLEAN


@needs_root
def test_standard_options_are_applied_or_named_and_a_remount_keeps_files_open(
    source, tmp_path, with_helper
):
    """mount(8) removes SELinux's options on a host without it, so the helper gets them directly."""
    output = with_helper(f"""
exec 2>&1
flags() {{ findmnt -no VFS-OPTIONS mnt; }}
helper/mount.fuse.tfrecordfs {source} mnt \
    -o 'context="u:r:t:s0:c1,c2",nosymfollow,noatime,sync,writes={tmp_path}/own'
flags; exec 3< mnt/a
ln -s a mnt/link; cat mnt/link 2>&- || echo no link
mount -o remount,ro,noexec mnt; flags
touch mnt/new 2>&- || echo no write
mount -o remount,rw,exec,symfollow,atime,wait=1s mnt; flags
exec 4> mnt/new; mount -o remount,ro mnt || flags
cmp mnt/link - <&3; exec 3<&- 4>&-; umount mnt
mount -t fuse.tfrecordfs {source} mnt -o nosymfollow,allow_other
mount -o remount,rw mnt; flags; umount mnt
helper/mount.fuse.tfrecordfs {source} mnt -o remount || echo refused
""")
    expected = [
        ".*: not applied: context, sync. .*",
        "rw,nosuid,nodev,noatime,nosymfollow",
        "no link",
        "ro,nosuid,nodev,noexec,noatime,nosymfollow",
        "no write",
        ".*: not applied: wait. .*",
        "rw,nosuid,nodev,relatime",
        ".*: the kernel did not apply ro .*",
        "rw,nosuid,nodev,relatime",
        ".*: not applied: rw. .*",
        "ro,nosuid,nodev,relatime,nosymfollow",
        ".*: this is not a tfrecordfs mount point. .*",
        "refused\n",
    ]
    output = re.sub("tfrecordfs: Lost: 1 record .*\n", "", output)
    assert re.fullmatch("\n".join(expected), output), output


@pytest.mark.usefixtures("no_parity")
def test_metrics(source, mount):
    assert status(mount(source))["metrics"] is None
    point = mount(source, "--metrics", "127.0.0.1:0")
    rot(source / "a", 20)
    (point / "a").read_bytes()
    address = status(point)["metrics"]
    text = get(int(address.split(":")[1]), "/metrics")[1].decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    found = {(s.name.removeprefix("tfrecordfs_"), *s.labels.values()): s.value for s in samples}
    assert found["served_bytes_total",] == status(point)["bytes_served"] >= len(CLEAN)
    assert [
        found[f"{name}_total",] for name in ("substituted_records", "healed_reads", "failed_reads")
    ] == [1, 0, 0]
    assert found["read_seconds_count",] == found["read_seconds_bucket", "+Inf"] > 0
    assert (found["shards", "suspect"], found["shards", "intact"]) == (1, 0)
    assert {label for s in samples for label in s.labels} == {"le", "state"}
    assert not is_mounted(mount(source, "--metrics", address, code=1))
    assert "can't serve metrics" in mount.result.stderr and not mount.result.stdout  # no scan


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(port, *command):
    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            wait_for(listening)
            yield
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def test_nginx(source, tmp_path, mount):
    point, port = mount(source), free_port()
    temporary = "".join(
        f"{kind}_temp_path {tmp_path};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(f"""
daemon off; master_process off; pid {tmp_path}/pid; user {getpass.getuser()};
events {{}}
http {{
    access_log off; sendfile on; {temporary}
    server {{ listen 127.0.0.1:{port}; root {point}; autoindex on; }}
}}""")
    with server(port, "/usr/sbin/nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"):
        assert get(port, "/a", Range="bytes=1048000-1100000") == (206, CLEAN[1048000:1100001])
        assert get(port, "/a", Range="bytes=-100") == (206, CLEAN[-100:])
        assert get(port, "/a") == (200, CLEAN)
        assert b'"a"' in get(port, "/")[1] and b"stray" not in get(port, "/")[1]


@needs_root
def test_samba(source, tmp_path, mount):
    point, port = mount(source, "--allow-other"), free_port()
    folders = (
        "private dir",
        "lock directory",
        "state directory",
        "cache directory",
        "pid directory",
        "ncalrpc dir",
    )
    (tmp_path / "smb").mkdir()
    (config := tmp_path / "smb.conf").write_text(f"""
[global]
interfaces = 127.0.0.1
bind interfaces only = yes
smb ports = {port}
disable netbios = yes
load printers = no
map to guest = bad user
guest account = root
log file = {tmp_path}/smb/log
{chr(10).join(f"{name} = {tmp_path}/smb" for name in folders)}
[clean]
path = {point}
read only = yes
guest ok = yes
""")
    client = ["smbclient", "//127.0.0.1/clean", "-N", "-p", str(port), "-s", config]
    with server(port, "/usr/sbin/smbd", "--foreground", "--no-process-group", "-s", config):
        listing = subprocess.check_output(
            [*client, "-c", f"ls; get a {tmp_path}/copy"], text=True, timeout=60
        )
    assert str(len(CLEAN)) in listing and "stray" not in listing
    assert (tmp_path / "copy").read_bytes() == CLEAN
