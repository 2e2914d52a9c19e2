"""Tells the user of --replica when `repair` would bring records back."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.dataset import Dataset, Snapshot
from tfrecordfs.tools.options.groups import as_flags
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.terminal import Terminal

_BRIEF_SECONDS, _BRIEF_BYTES = 2.0, 1 << 30


class Outlook(NamedTuple):
    """How many records `repair` would bring back, by the path of each shard that it would write."""

    gains: Mapping[str, int] = {}
    is_complete: bool = True  # else some damaged shards were not looked at

    def say(self, source: str, settings: Settings, out: Terminal) -> None:
        flags = as_flags({"from": settings.replica, "exclude": settings.exclude})
        command = " ".join(["tfrecordfs repair", quote(source), *flags])
        records, shards = sum(self.gains.values()), count(len(self.gains), "shard")
        if records:
            number = ("" if self.is_complete else "at least ") + count(records, "record")
            out.offer(f"A repair from the replicas would bring back {number}, in {shards}", command)
        elif self.gains:
            out.offer(f"A repair from the replicas would make {shards} whole", command)
        elif not self.is_complete:
            out.offer("To see whether a repair would bring records back", f"{command} --dry-run")


def outlook_for(dataset: Dataset, found: Snapshot, settings: Settings, is_brief: bool) -> Outlook:
    """This reads the damaged shards of every copy. If it `is_brief`, it stops early."""
    if not (settings.replica and found.report.damaged_paths()):
        return Outlook()
    from tfrecordfs.index.repair.copies import Replica
    from tfrecordfs.index.repair.planning import Planner

    replicas = [Replica(path, "--replica", settings.jobs) for path in settings.replica]
    planner, gains = Planner(dataset, found, replicas), dict[str, int]()
    deadline, budget = time.monotonic() + _BRIEF_SECONDS, _BRIEF_BYTES
    for path in planner.targets.damaged:
        budget -= planner.cost(path)
        if is_brief and (budget < 0 or time.monotonic() > deadline):
            return Outlook(gains, is_complete=False)
        with planner.plan(path) as plan:
            if plan.result:
                gains[path] = plan.gain
    return Outlook(gains)
