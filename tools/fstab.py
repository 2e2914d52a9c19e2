"""`mount.fuse.tfrecordfs`, which mount(8) runs for `-t fuse.tfrecordfs` and for /etc/fstab.

An option is the command's flag without its dashes: `allow_other,index=/srv/index,frozen`.
"""

import os
import re
import sys
from argparse import ArgumentParser
from typing import NoReturn

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.text import printable
from tfrecordfs.vfs.daemon import mountpoint

from . import cli
from .usage import BY_NAME

# These concern mount(8) or systemd, say what is always so, or make no difference to a view. It is
# read-only unless there is `writes=DIR`.
_NOT_OURS = re.compile(
    r"ro|rw|defaults|nofail|_netdev|default_permissions|[xX]-.*|comment|a?sync|dirsync|silent|loud"
    r"|(no)?(auto|dev|suid|(dir|rel|strict)?atime|lazytime|iversion|mand|users?|owner|group)"
)


def flags_for(text: str, sloppy: bool) -> list[str]:
    known = {option.flag for group in BY_NAME["mount"].groups for option in group.options}
    flags = []
    for setting in re.findall(r'(?:[^,"]|"[^"]*")+', text):
        name, equals, value = setting.replace('"', "").partition("=")
        if (flag := "--" + name.replace("_", "-")) in known:
            flags.append(flag + equals + value)
        elif name == "exec":  # the last of the two counts
            flags = [each for each in flags if each != "--noexec"]
        elif not sloppy and not _NOT_OURS.fullmatch(name):
            advice = "Options are those of `tfrecordfs mount`, such as index=DIR or allow_other."
            raise UsageError(name, "unknown mount option", advice)
    is_read_only = "ro" in text.split(",")
    return [each for each in flags if not (is_read_only and each.startswith("--writes"))]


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
    try:
        flags = flags_for(",".join(args.options), args.sloppy)
    except UsageError as error:
        parser.exit(1, f"{parser.prog}: {printable(str(error))}\n")
    there = mountpoint.ours_at(args.mountpoint)
    same = there and there.source == printable(os.path.realpath(args.source))
    if args.fake or (there and same and not mountpoint.is_dead(there)):  # `mount -a` asks again
        sys.exit(0)
    cli.main(
        ["mount", *flags, *([] if args.verbose else ["-q"]), "--", args.source, args.mountpoint]
    )
