"""What has gone wrong with one version of a shard since it was indexed. Its readers share it."""

import threading
from array import array
from typing import NamedTuple

from tfrecordfs.index.storage.rows import Row
from tfrecordfs.vfs.read.disk_cache import Kept

from .delivery import Delivery


class Place(NamedTuple):
    """The place of a record in its segment."""

    start: int
    size: int  # with its framing
    tag: int


class Gifts(NamedTuple):
    """The donors that one shard gives to one patch. Each array has an item for each donor."""

    lender: Row
    donors: "array[int]"  # its number in the lender
    records: "array[int]"  # the number of the record that it stands in for
    lengths: "array[int]"  # the length of that record's payload


class Patch(NamedTuple):
    """Stand-ins that were chosen together, for records that start in one segment.

    Its bytes are its stand-ins end to end, in the order of their records, cut into parts of SEGMENT
    bytes. Only a large record has more than one part.
    """

    gifts: list[Gifts]
    runs: list[range]  # where its bytes go, from the start of the segment
    crcs: list[int]  # of each part
    kept: list[Kept | None]  # each part, unless there was no room and it is made again when needed


class DamageState:
    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.lock = threading.Lock()  # held while stand-ins are chosen
        self.lasting: set[int] = set()  # segments that reading again did not heal
        self.no_donor: set[int] = set()  # segments for which a search found no stand-ins
        self.is_deleted = False  # the file was found gone while the rest of the source was there
        self.rewritten = False  # the file holds other records now, whatever its signature says
        # By the segment that their records start in. Readers need no lock for a tuple.
        self.stand_ins: dict[int, tuple[Patch, ...]] = {}
        self.unannounced: list[Patch] = []  # those that are not yet counted and logged

    def is_clean(self) -> bool:
        found = self.lasting or self.no_donor or self.stand_ins
        return not (found or self.is_deleted or self.rewritten)

    def replaced(self, segment: int) -> set[int]:
        """The numbers of the records that start in a segment, and have stand-ins."""
        patches = self.stand_ins.get(segment, ())
        return {number for patch in patches for each in patch.gifts for number in each.records}

    def replaced_bytes(self, segment: int) -> int:
        return sum(len(run) for patch in self.stand_ins.get(segment, ()) for run in patch.runs)
