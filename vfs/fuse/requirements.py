"""Finds libfuse and the Python binding for it, or says what to install."""

import ctypes
import os
import shutil
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from tfrecordfs.index.base.errors import FuseUnavailable, cause_of

WITHOUT_FUSE = "Without FUSE, `tfrecordfs export SOURCE DEST` writes the same view to a folder."

_LIBFUSE_3 = ("libfuse3.so.4", "libfuse3.so.3")
_LIBFUSE_2 = ("libfuse.so.2",)
_CHOICES = {
    "mfusepy": [("mfusepy", name) for name in _LIBFUSE_3 + _LIBFUSE_2],
    "fusepy": [("fusepy", name) for name in _LIBFUSE_2],
    None: [*(("mfusepy", name) for name in _LIBFUSE_3), ("fusepy", _LIBFUSE_2[0])],
}
_INSTALL_3 = "Install it: `sudo apt install fuse3` or `sudo dnf install fuse3 fuse3-libs`."
_INSTALL_2 = "Install it with `sudo apt install libfuse2` (or libfuse2t64), or leave out --binding."


class Binding(NamedTuple):
    name: str
    module: ModuleType
    library: ctypes.CDLL
    version: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} on libfuse {self.version[0]}.{self.version[1]}"


def load(wanted: str | None = None) -> Binding:
    """mfusepy where libfuse 3 is present, else fusepy on libfuse 2."""
    chosen = os.environ.get("FUSE_LIBRARY_PATH")
    for name, soname in _CHOICES[wanted]:
        try:
            library = ctypes.CDLL(chosen or soname)
            number = library.fuse_version()
        except (OSError, AttributeError):
            continue
        version = divmod(number, 10 if number < 100 else 100)
        if name == "mfusepy" or version[0] == 2:
            return Binding(name, _import(name, chosen or soname), library, version)
    if wanted == "fusepy":
        raise FuseUnavailable(chosen, "libfuse 2 was not found", f"{_INSTALL_2} {WITHOUT_FUSE}")
    raise FuseUnavailable(chosen, "libfuse was not found", f"{_INSTALL_3} {WITHOUT_FUSE}")


def _import(name: str, library: str) -> ModuleType:
    before = os.environ.get("FUSE_LIBRARY_PATH")
    os.environ["FUSE_LIBRARY_PATH"] = library  # both bindings read this when they are imported
    try:
        module = import_module("fuse" if name == "fusepy" else name)
        if not hasattr(module, "FUSE"):
            raise ImportError("its module `fuse` was overwritten, probably by fuse-python")
    except (ImportError, OSError) as error:
        advice = f"Run `pip install --force-reinstall {name}`. {WITHOUT_FUSE}"
        raise FuseUnavailable(None, f"{name} does not load: {cause_of(error)}", advice) from None
    finally:
        if before is None:
            del os.environ["FUSE_LIBRARY_PATH"]
    return module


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
        raise FuseUnavailable("/dev/fuse", cause_of(error), f"{advice} {WITHOUT_FUSE}") from None


def helper() -> str:
    """The setuid program that mounts and unmounts for users other than root."""
    if found := shutil.which("fusermount3") or shutil.which("fusermount"):
        return found
    raise FuseUnavailable(None, "fusermount3 was not found", f"{_INSTALL_3} {WITHOUT_FUSE}")


def others_allowed() -> bool:
    """Whether this user may pass --allow-other."""
    try:
        with open("/etc/fuse.conf", "rb") as settings:
            lines = [line.partition(b"#")[0].strip() for line in settings]
    except OSError:
        lines = []
    return os.geteuid() == 0 or b"user_allow_other" in lines


ALLOW_OTHERS = "Ask the administrator to add the line `user_allow_other` to /etc/fuse.conf."


def prepare(wanted: str | None, allow_other: bool) -> Binding:
    """Everything that can be known about FUSE before trying to mount."""
    binding = load(wanted)
    check_device()
    if os.geteuid():
        helper()
    if allow_other and not others_allowed():
        raise FuseUnavailable(None, "only root may use --allow-other here", ALLOW_OTHERS)
    return binding
