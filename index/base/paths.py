"""Paths as text. Inside a source they are relative, and the top folder is ""."""

import os


def split(path: str) -> tuple[str, str]:
    """The folder and name of a relative path."""
    folder, _, name = path.rpartition("/")
    return folder, name


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def open_private(path: str, flags: int) -> int:
    """An `opener` for files that only their owner may read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
