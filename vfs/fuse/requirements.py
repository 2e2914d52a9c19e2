"""What a machine needs for a mount besides libfuse, and what to tell a user who lacks it."""

import os
import resource
import shutil

from tfrecordfs.index.base.errors import Error, FuseUnavailable, cause_of

WITHOUT_FUSE = "Without FUSE, `tfrecordfs export SOURCE DEST` writes the same view to a folder."

INSTALL_3 = "Install it: `sudo apt install fuse3` or `sudo dnf install fuse3 fuse3-libs`."
INSTALL_2 = "Install it with `sudo apt install libfuse2` (or libfuse2t64), or leave out --binding."
_LEAST_DESCRIPTORS = 32


def check_device() -> None:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        if isinstance(error, PermissionError):
            advice = "Ask the administrator for `chmod 666 /dev/fuse`, its usual mode."
        else:
            advice = (
                "On a host, ask the administrator for `modprobe fuse`. "
                "Start a container with `--device /dev/fuse --cap-add SYS_ADMIN`."
            )
        raise FuseUnavailable("/dev/fuse", cause_of(error), advice) from None


def fusermount() -> str:
    """The setuid program that mounts and unmounts for users other than root."""
    if found := shutil.which("fusermount3") or shutil.which("fusermount"):
        return found
    raise FuseUnavailable(None, "fusermount3 was not found", INSTALL_3)


def others_allowed() -> bool:
    """Whether this user may pass --allow-other."""
    try:
        with open("/etc/fuse.conf", "rb") as settings:
            lines = [line.partition(b"#")[0].strip() for line in settings]
    except OSError:
        lines = []
    return os.geteuid() == 0 or b"user_allow_other" in lines


ALLOW_OTHERS = "Ask the administrator to add the line `user_allow_other` to /etc/fuse.conf."


def check(allow_other: bool) -> None:
    """Everything that can be known before trying to mount."""
    if (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _LEAST_DESCRIPTORS:
        cause = f"a mount needs {_LEAST_DESCRIPTORS} open files, and the hard limit is {most}"
        raise Error(None, cause, "Raise `ulimit -Hn`, or the container's `--ulimit nofile`.")
    check_device()
    if os.geteuid():
        fusermount()
    if allow_other and not others_allowed():
        raise FuseUnavailable(None, "only root may use --allow-other here", ALLOW_OTHERS)
