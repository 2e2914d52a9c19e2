"""What has gone wrong with one version of a shard since it was indexed. Its readers share it."""

import threading

from tfrecordfs.index.layout.layout import Layout, StandIns
from tfrecordfs.index.records.patches import Patches
from tfrecordfs.index.restore.rot import Rot
from tfrecordfs.vfs.read.disk_cache import Kept

from .delivery import Delivery


class DamageState:
    def __init__(self, layout: Layout, delivery: Delivery) -> None:
        self.layout = layout  # another takes its place whenever records get stand-ins
        self.delivery = delivery
        self.readers = 0
        self.lock = threading.Lock()  # held while stand-ins are chosen or copied
        self.patches = Patches(layout.patches)  # with those that its readers have needed
        self.rot: Rot | None = None  # which finds them
        self.restoring = threading.Lock()  # held while it does
        self.kept: dict[int, Kept] = {}  # the finished segments that have stand-ins
        self.unannounced: list[StandIns] = []  # those that are not yet counted and logged
        self.lasting: set[int] = set()  # segments that reading again did not heal
        self.unmended: set[int] = set()  # segments that have needed stand-ins, and got none
        self.is_deleted = False  # the file was found gone while the rest of the source was there
        self.rewritten = False  # the file holds other records now, whatever its signature says

    def is_clean(self) -> bool:
        found = self.lasting or self.rot or self.unmended or self.layout.count_new_stand_ins()
        return not (found or self.is_deleted or self.rewritten)

    def replaced(self, segment: int) -> set[int]:
        """The numbers of the records that start in a segment, and have stand-ins."""
        return set(self.layout.stand_ins.get(segment, ()))
