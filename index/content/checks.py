"""Which content checks a command asks for. They drop records whose CRCs are good."""

import json
import os
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.records.segments import Reason


class Fault(NamedTuple):
    """Why a check drops a record."""

    reason: Reason
    detail: str


class UserFunction(NamedTuple):
    """The function of --check-with, which only ever comes from the caller, and never from an index.

    The file is read once. So its stored results, a mount's later checks and Dask's workers all go
    by the same code, whatever then happens to the file.
    """

    path: str
    name: str
    code: bytes
    folder: str  # the caller's working folder
    timeout: float  # seconds, for each record

    @classmethod
    def read(cls, reference: str, timeout: float) -> "UserFunction":
        """`reference` is FILE:FUNCTION."""
        path, _, name = reference.rpartition(":")
        try:
            with open(path, "rb") as file:
                return cls(os.path.abspath(path), name, file.read(), os.getcwd(), timeout)
        except OSError as error:
            advice = "Give --check-with a Python file and a function in it, as in checks.py:parse."
            raise Error(path, f"can't read it: {cause_of(error)}", advice) from None

    @property
    def reference(self) -> str:
        return f"{self.path}:{self.name}"


class Checks(NamedTuple):
    example: bool = False  # TensorFlow parses each record, which the next two need as well
    features: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    schema: bool = False
    function: UserFunction | None = None

    @classmethod
    def of(cls, example: bool, features: Iterable[str], images: Iterable[str]) -> "Checks":
        """In one form, so that requests which mean the same share their stored results."""
        decoded = tuple(sorted(set(images)))
        required = tuple(sorted({*features, *decoded}))
        return cls(example or bool(required), required, decoded)

    def __bool__(self) -> bool:
        return self.example or self.schema or self.function is not None

    @property
    def key(self) -> bytes:
        """Tells this set's results from any other's. Empty when nothing is checked.

        Indexes hold it, so it must never change for checks that a release has had. The function's
        path is no part of it, so that a published index serves hosts that keep the file elsewhere.
        """
        parts: list[object] = [self.example, self.features, self.images]
        if self.schema:
            parts.append("schema")
        if self.function:
            parts.append([self.function.name, blake2b(self.function.code).hexdigest()])
        return blake2b(json.dumps(parts).encode(), digest_size=8).digest() if self else b""
