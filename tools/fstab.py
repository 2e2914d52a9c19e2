"""`mount.fuse.tfrecordfs`, which mount(8) runs for `-t fuse.tfrecordfs` and for /etc/fstab.

An option is the command's flag without its dashes: `allow_other,index=/srv/index,frozen`. The
standard options of mount(8) are all accepted, and a warning names any that can't be applied.
"""

import ctypes
import os
import re
import sys
from argparse import ArgumentParser
from typing import NoReturn

from tfrecordfs.index.base.errors import Error, UsageError
from tfrecordfs.index.base.text import printable, quote
from tfrecordfs.tools import cli
from tfrecordfs.tools.options.option import flag_for
from tfrecordfs.tools.options.usage import COMMANDS
from tfrecordfs.tools.output.terminal import tell
from tfrecordfs.vfs.daemon import mountpoint

# The flags of mount(2) that the kernel keeps for each mount point. They can change at any time
# without the daemon's help. The command itself sets the first two.
_KERNEL_FLAGS = {"ro": 1, "noexec": 8, "nosymfollow": 256}
_KERNEL_FLAGS |= {"noatime": 1024, "nodiratime": 2048, "strictatime": 1 << 24}
_ALWAYS = 2 | 4 | 32 | 4096 | 1 << 21  # MS_NOSUID, MS_NODEV, MS_REMOUNT, MS_BIND and MS_RELATIME
_ST_NOSYMFOLLOW = 8192
# These concern mount(8) or systemd, say what is so by default, or make no difference to a view.
_NO_EFFECT = re.compile(
    r"rw|defaults|remount|nofail|_netdev|[xX]-.*|comment|u?helper|async|silent|loud|exec|symfollow"
    r"|no(dev|suid|mand|strictatime)|(dir)?atime|r?(shared|slave|private|unbindable)|seclabel"
    r"|(no)?(auto|relatime|lazytime|iversion|users?|owner|group)|default_permissions"
)
_NOT_SUPPORTED = re.compile(r"(fs|def|root)?context|smackfs.*|dev|suid|mand|(dir)?sync")


def _sort_options(text: str, sloppy: bool) -> tuple[list[str], set[str], list[str]]:
    """The flags for `tfrecordfs mount`, the names of those for the kernel, and what is neither."""
    known = set(map(flag_for, COMMANDS["mount"].options))
    flags, unsupported = [], []
    for_kernel: set[str] = set()
    for setting in re.findall(r'(?:[^,"]|"[^"]*")+', text):
        name, equals, value = setting.replace('"', "").partition("=")
        # Of two opposite options, the later one counts.
        for_kernel -= {"ro" if name == "rw" else f"no{name}", name.removeprefix("no")}
        if name in _KERNEL_FLAGS:
            for_kernel.add(name)
        elif (flag := "--" + name.replace("_", "-")) in known:
            flags.append(flag + equals + value)
        elif not _NO_EFFECT.fullmatch(name):
            if not (sloppy or _NOT_SUPPORTED.fullmatch(name)):
                advice = "Options are those of `tfrecordfs mount`, such as index=DIR."
                raise UsageError(name, "unknown mount option", advice)
            unsupported.append(name)
    return flags, for_kernel, unsupported


def _set_kernel_flags(point: str, names: set[str]) -> None:
    """Like `mount -o remount,bind`, which leaves the daemon and its open files alone."""
    flags = _ALWAYS | sum(_KERNEL_FLAGS[name] for name in names)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(None, os.fsencode(point), None, ctypes.c_ulong(flags), None):
        cause = f"the kernel did not apply {','.join(sorted(names)) or 'rw'}"
        advice = "It takes root, and for `ro`, that no file is open for writing."
        raise Error(point, f"{cause} ({os.strerror(ctypes.get_errno())})", advice)
    if "nosymfollow" in names and not os.statvfs(point).f_flag & _ST_NOSYMFOLLOW:
        raise Error(point, "the kernel did not apply nosymfollow", "It takes Linux 5.10 or later.")


def _remount(point: str, flags: list[str], for_kernel: set[str]) -> None:
    there = mountpoint.require(point)
    if mountpoint.is_dead(there):
        raise Error(point, "its daemon has ended", "Mount it again, without `remount`.")
    names = [each.removeprefix("--").partition("=")[0].replace("-", "_") for each in flags]
    fixed = [name for name in names if name not in there.options]
    if "ro" in there.options and "ro" not in for_kernel:  # it was mounted without `writes=DIR`
        for_kernel.add("ro")
        fixed.append("rw")
    _set_kernel_flags(there.point, for_kernel)
    _not_applied(point, fixed, "These stay as they were. To change them, unmount and mount again.")


def _mount(source: str, point: str, flags: list[str], for_kernel: set[str]) -> None:
    there = mountpoint.ours_at(point)
    same = there and there.source == printable(os.path.realpath(source))
    if there and same and not mountpoint.is_dead(there):  # `mount -a` asks again
        return
    flags = [each for each in flags if not ("ro" in for_kernel and each.startswith("--writes"))]
    command = ["mount", *flags, *["--noexec"] * ("noexec" in for_kernel), "--", source, point]
    late = sorted(for_kernel - {"ro", "noexec"})
    if not late or "--foreground" in flags:
        _not_applied(point, late, "Give it to `mount -o remount` once this is mounted.")
        cli.main(command)
    if not (child := os.fork()):  # the command ends its process, and there is more to do after it
        cli.main(command)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        sys.exit(code)
    there = mountpoint.require(point)
    try:
        _set_kernel_flags(there.point, for_kernel | {"ro"}.intersection(there.options))
    except Error as error:
        _not_applied(point, late, error.advice)


def _not_applied(point: str, names: list[str], advice: str) -> None:
    if names:
        tell(f"{quote(point)}: not applied: {', '.join(map(quote, names))}. {advice}")


def main() -> NoReturn:
    parser = ArgumentParser(prog="mount.fuse.tfrecordfs", description=__doc__)
    parser.add_argument("source")
    parser.add_argument("mountpoint")
    parser.add_argument("-o", dest="options", action="append", default=[])
    parser.add_argument("-t", dest="type")
    for letter, name in (("s", "sloppy"), ("f", "fake"), ("n", "no_mtab"), ("v", "verbose")):
        parser.add_argument(f"-{letter}", dest=name, action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")  # mount(8) removes it
    options = ",".join(args.options)
    if is_remount := "remount" in options.split(","):
        options = re.sub(r",(user|group)_id=\d+", "", options)  # from the kernel's table of mounts
    try:
        flags, for_kernel, unsupported = _sort_options(options, args.sloppy)
        _not_applied(args.mountpoint, unsupported, "tfrecordfs has no such setting, so remove it.")
        if args.fake:
            sys.exit(0)
        if is_remount:
            _remount(args.mountpoint, flags, for_kernel)
        else:
            _mount(args.source, args.mountpoint, flags + ["-q"] * (not args.verbose), for_kernel)
    except Error as error:
        parser.exit(1, f"{parser.prog}: {printable(str(error))}\n")
    sys.exit(0)
