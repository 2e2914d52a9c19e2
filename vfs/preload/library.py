"""Finds the preloaded reader, and makes the environment that loads it."""

import ctypes
import os
import re
from collections.abc import Mapping
from importlib.util import find_spec

from tfrecordfs.index.base.errors import Error


def locate() -> str:
    """Raises `Error` if it can't be used. pip builds it as a module, but nothing imports it."""
    if not ((spec := find_spec(f"{__package__}._reader")) and spec.origin):
        advice = "Run `sudo apt install gcc libc6-dev`, and install tfrecordfs again."
        raise Error(None, "it was not built", advice)
    if re.search("[ :$]", spec.origin):
        advice = "Install tfrecordfs in a folder with a plainer path."
        raise Error(spec.origin, "LD_PRELOAD can't hold a space, a colon or a $", advice)
    return spec.origin


def path() -> str | None:
    try:
        return locate()
    except Error:
        return None


def fits(library: str, program: str) -> bool:
    """Whether a program could load it. One that is built for another machine can't."""
    ask = ctypes.CDLL(library).tfrecordfs_fits
    ask.restype = ctypes.c_bool
    return bool(ask(os.fsencode(program)))


def preloading(library: str, environment: Mapping[str, str] = os.environ) -> str:
    """The value for LD_PRELOAD. What the user already preloads comes first."""
    others = re.findall("[^ :]+", environment.get("LD_PRELOAD", ""))
    return ":".join([*(each for each in others if each != library), library])
