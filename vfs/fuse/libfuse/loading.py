"""Finds libfuse, and the binding that goes with it."""

import ctypes
import os
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from tfrecordfs.index.base.errors import FuseUnavailable, cause_of
from tfrecordfs.vfs.fuse.requirements import INSTALL_2, INSTALL_3

_LIBFUSE_3, _LIBFUSE_2 = ("libfuse3.so.4", "libfuse3.so.3"), "libfuse.so.2"
_CHOICES = {
    "mfusepy": [("mfusepy", name) for name in (*_LIBFUSE_3, _LIBFUSE_2)],
    "fusepy": [("fusepy", _LIBFUSE_2)],
    None: [*(("mfusepy", name) for name in _LIBFUSE_3), ("fusepy", _LIBFUSE_2)],
}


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
        raise FuseUnavailable(chosen, "libfuse 2 was not found", INSTALL_2)
    raise FuseUnavailable(chosen, "libfuse was not found", INSTALL_3)


def _import(name: str, library: str) -> ModuleType:
    before = os.environ.get("FUSE_LIBRARY_PATH")
    os.environ["FUSE_LIBRARY_PATH"] = library  # both bindings read this when they are imported
    try:
        module = import_module("fuse" if name == "fusepy" else name)
        if not hasattr(module, "FUSE"):
            raise ImportError("its module `fuse` was overwritten, probably by fuse-python")
    except (ImportError, OSError) as error:
        advice = f"Run `pip install --force-reinstall {name}`."
        raise FuseUnavailable(None, f"{name} does not load: {cause_of(error)}", advice) from None
    finally:
        if before is None:
            del os.environ["FUSE_LIBRARY_PATH"]
    return module
