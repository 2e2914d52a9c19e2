"""What one source has served a job, and the sum of that over all of the job's sources."""

from collections.abc import Sequence
from typing import Any

from tfrecordfs.index.base.paths import join
from tfrecordfs.index.report import ReportTotals
from tfrecordfs.vfs.daemon.control import Reply
from tfrecordfs.vfs.stats import Substitutions
from tfrecordfs.vfs.view.trail import Trail

from .receipt import Facts

# The fields of `status` that a receipt has too, and that are numbers.
COUNTS = (
    *("bytes_served", "bytes_in_process", "healed_reads", "failed_reads", "outages"),
    *("dropped_records", "substituted_records", "restored_records"),
    *("unscanned_shards", "unscanned_bytes"),
)
_OF_ONE = ("source", "served_by", "complete", "fingerprint", "layout", "totals", "log")


class Share:
    """It is filled in as the run goes on."""

    def __init__(self, source: str, folder: str) -> None:
        """`folder` is put before the paths of its shards."""
        self.folder = folder
        self.facts: Facts = dict.fromkeys(_OF_ONE) | {"source": source, "complete": False}
        self.facts |= {"losses": [], "missing": [], "unscanned_shards": 0, "unscanned_bytes": 0}
        self.state: Reply = {}  # the daemon's last status
        self.stand_ins: list[Substitutions] = []
        self.trail = Trail()  # what a command that has failed was reading
        self.late_losses = ""  # a line about what was found only after the command had started

    def counts(self) -> Facts:
        """If no daemon has given a status, all that is known is what was lost at the start."""
        found = dict.fromkeys(COUNTS, 0) | self.facts
        if self.facts["totals"]:
            start = ReportTotals(**self.facts["totals"])
            found["dropped_records"] = start.dropped_records
            found["substituted_records"] = start.stand_ins
            found["restored_records"] = start.restored_records
        return {name: self.state.get(name, found[name]) for name in COUNTS}

    def named(self, path: str) -> str:
        return join(self.folder, path)


def added_up(shares: Sequence[Share]) -> Facts:
    """The fields of a receipt that are about the data."""
    counts, every = [each.counts() for each in shares], [each.facts for each in shares]
    facts = {name: next(filter(None, (e[name] for e in every)), None) for name in _OF_ONE[1:]}
    facts |= {name: sum(each[name] for each in counts) for name in COUNTS}
    facts["complete"] = all(each["complete"] for each in every)
    facts["missing"] = [each.named(path) for each in shares for path in each.facts["missing"]]
    facts["losses"] = [
        file | {name: each.named(file[name]) for name in ("path", "set") if file[name]}
        for each in shares
        for file in each.facts["losses"]
    ]
    facts["dropped_by_shard"] = {
        each.named(path): records
        for each in shares
        for path, records in each.state.get("dropped_by_shard", {}).items()
    }
    facts["exact_failures"] = [
        each.named(path) for each in shares for path in each.state.get("exact_failures", ())
    ]
    if shares[1:]:
        totals = [each["totals"] for each in every]
        facts |= {
            "fingerprint": None,
            "layout": None,
            "totals": _sum(totals) if all(totals) else None,
        }
        own = ({name: each[name] for name in _OF_ONE} for each in every)
        facts["sources"] = [each | more for each, more in zip(own, counts, strict=True)]
    return facts


def _sum(totals: list[dict[str, Any]]) -> dict[str, Any]:
    found = {name: sum(each[name] for each in totals) for name in totals[0]}
    sizes = [e["shard_bytes"] + e["absent_bytes"] - e["repeated_bytes"] for e in totals]
    lost = sum(each["loss_percent"] * size for each, size in zip(totals, sizes, strict=True))
    is_exact = all(each["lost_records_exact"] for each in totals)
    return found | {"loss_percent": lost / max(sum(sizes), 1), "lost_records_exact": is_exact}
