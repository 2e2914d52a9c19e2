"""One version of one file or folder in the view.

A version's size and attributes never change. When its source has other records, the view makes a
new `Version`, and those who have the old one open keep it. So two are the same version only if they
are the same object.
"""

import marshal
import os
from copy import copy
from hashlib import blake2b

from tfrecordfs.index.sources.attributes import Signature, Stat
from tfrecordfs.vfs.read.gzip_wrap import Trailer
from tfrecordfs.vfs.recovery.damage import DamageState

from .contents import Item


class Version:
    """There may be one for each of 100,000 files, so it holds as little as it can."""

    __slots__ = (
        "_packed_stat",
        "accepted",
        "damage",
        "delivered",
        "is_folder",
        "path",
        "size",
        "trailer",
    )

    def __init__(self, item: Item) -> None:
        self.path = item.path
        self.size = item.size
        self.is_folder = item.row is None
        # `Opener` looks after these three, which the readers of a shard have in common.
        self.damage: DamageState | None = None
        self.trailer: Trailer | None = None
        self.delivered = b""  # `Delivery.kept`, while the version has no readers
        self.accepted: Signature | None = None  # the source's, after damage that replicas heal
        self._packed_stat = marshal.dumps(tuple(item.stat))  # a third of the tuple's size

    @property
    def stat(self) -> Stat:
        """The source's attributes. The view's own size is `size`."""
        return Stat(*marshal.loads(self._packed_stat))

    @property
    def signature(self) -> Signature:
        return self.accepted or self.stat.signature

    def grown_to(self, now: Stat) -> "Version":
        """For a log: a twin with the size and times to show, if its source has been added to."""
        if now.inode != self.stat.inode or now.size <= self.stat.size:
            return self
        twin = copy(self)
        twin.size += now.size - self.stat.size
        twin._packed_stat = marshal.dumps(tuple(now))
        return twin

    def describes(self, found: Stat) -> bool:
        """Whether a source file can be served as this version."""
        is_rewritten = (damage := self.damage) and damage.rewritten
        return not is_rewritten and found.signature.matches(self.signature)

    @property
    def st_ino(self) -> int:
        """The same for a path in every mount, on every host."""
        digest = blake2b(os.fsencode(self.path), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1 | 2 if self.path else 1
