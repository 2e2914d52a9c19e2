"""Works out, for each damaged shard, the best that can be made of it. It writes nothing."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tfrecordfs.index.base.errors import cause_of
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.sources.attributes import Stat
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.segment_map import SegmentMap

from .copies import Copy, Replica, has_remains, open_copy, scan_bytes
from .merging import OtherVersion
from .pieces import Joined, Result, keys_of
from .rebuilding import rebuild
from .targets import Targets, own_name
from .versions import Known, stated_digest

_AMBIGUOUS = (
    "its copies differ from each other, and nothing shows which is the original; give only one"
)
_STALE = "it is of a stale series, and `tfrecordfs check` says which shards to move out"
_NO_HELP = "it is damaged too, and can't make up for the damage"
_INSIDE = (
    "it was damaged before it was compressed; give --from a copy, or put the file that "
    "`tfrecordfs export` makes of it in its place"
)
_NO_RECORDS = "it has no valid record"
_TOO_SHORT = (
    "it may be cut short, as it ends after {} where more are expected, and a part of a shard "
    "would hide the loss of the rest; if you want it even so, copy it by hand"
)


class Plan(NamedTuple):
    path: str
    records: int  # that survive in the source
    result: Result | None  # None if nothing can be done for it
    used: list[str]  # the copies that the result takes bytes from
    passed_over: dict[str, str]  # the copies that can't be used, and why
    problem: str = ""  # what else is in the way
    scanned: Stat | None = None  # the source's file that it was made for; None if that is missing
    removed: int = 0  # bytes, if all that it does is to take out what the copy does not have
    gain: int = 0  # records that come back
    is_restored: bool = False  # it has bytes that the index has restored
    is_short: bool = False  # it looks whole, but is far shorter than the rest of its set


class Planner:
    def __init__(self, dataset: Dataset, found: Snapshot, replicas: Sequence[Replica]) -> None:
        self._dataset = dataset
        self._catalog, self._verdicts = found.catalog, found.report.verdicts
        self._replicas = replicas
        self.targets = Targets(dataset.tree, found, replicas)

    @contextmanager
    def plan(self, path: str) -> Iterator[Plan]:
        """The result can be read until the block ends."""
        with ExitStack() as opened:
            try:
                plan = self._plan(path, opened)
            except OSError as error:
                row = self._catalog.rows.get(path)
                plan = Plan(path, row.records if row else 0, None, [], {}, cause_of(error))
            yield plan._replace(scanned=self._catalog.listing.files.get(path))

    def model_for(self, path: str) -> Stat | None:
        """The attributes of a shard, or if it is missing, those of a fellow."""
        files = self._catalog.listing.files
        return files.get(path) or next(
            (files[row.path] for row in self.targets.fellows(path)), None
        )

    def _plan(self, path: str, opened: ExitStack) -> Plan:
        if path in self.targets.stale:
            raise OSError(_STALE)
        if self.is_in_a_copy(path):
            folder = os.path.dirname(own_name(self._dataset.tree, path))
            raise OSError(
                f"its folder is a link to {quote(folder)}, and copies are never written to"
            )
        ours = self._open_ours(path, opened)
        alone = self._restored(ours) if ours and ours.row.patches else None
        # A stream that gives the right records may yet differ from the original, which a copy has.
        if alone and alone.is_whole and alone.encoding == "none":
            plan = Plan(path, len(alone.keys), None, [], {})
        else:
            plan = self._from_copies(path, ours, opened)
        if not (ours and alone):
            return plan
        if not plan.result and ours.is_restored:
            plan = plan._replace(result=alone, problem="")
        if not plan.result:
            return plan._replace(problem=plan.problem or _INSIDE)
        is_ours = any(each.file is ours.whole.file for each in plan.result.data.ranges)
        return plan._replace(gain=plan.gain + ours.row.restored, is_restored=is_ours)

    def _restored(self, ours: Copy) -> Result:
        is_whole = ours.is_whole and not self._verdicts[ours.row.path].loss.may_be_records
        pieces, encoding = ours.pieces, ours.row.encoding
        if ours.row.patched_inside:  # those patches can't be written
            pieces = scan_bytes(ours.whole.file, encoding)[0]
        return Result(Joined([ours.whole]), encoding, keys_of(pieces), is_whole)

    def _from_copies(self, path: str, ours: Copy | None, opened: ExitStack) -> Plan:
        known, records = self._known(path, ours), ours.row.records if ours else 0
        remains = ours if ours and has_remains(ours.row) else None
        copies: list[Copy] = []
        passed_over: dict[str, str] = {}
        result = None
        # Each copy is first tried alone, so that one wrong version does not spoil the others.
        for replica in self._replicas:
            try:
                copy = replica.open(path, opened)
                if not records:
                    known.require_same_origin(copy, replica)
                self._require_encoding(path, ours, copy)
                result = rebuild(remains, [copy], known)
                copies.append(copy)
            except OtherVersion as error:
                passed_over[replica.name_of(path)] = f"it may be another version, as {error}"
            except OSError as error:
                passed_over[replica.name_of(path)] = cause_of(error)
        try:
            result = rebuild(remains, copies, known) if len(copies) > 1 else result
        except OtherVersion:
            return Plan(path, records, None, [], passed_over, _AMBIGUOUS)
        names = [copy.name for copy in copies]
        if not result or (why := self._why_not(path, ours, known, result)):
            unused = dict.fromkeys(names, why if result else _NO_HELP)
            return Plan(path, records, None, [], passed_over | unused)
        files = {each.file for each in result.data.ranges}
        used = [copy.name for copy in copies if copy.whole.file in files]
        # A copy that only shows some bytes to be junk lends none of its own.
        removed = 0 if used or not ours else ours.row.size - result.data.size
        gain = (Counter(result.keys) - Counter(keys_of(ours.pieces if ours else ()))).total()
        plan = Plan(path, records, result, used or names[:1], passed_over)
        is_unproven = not (records or known.records or known.digest or known.original)
        is_short = is_unproven and 2 * len(result.keys) < min(known.beside, default=0)
        return plan._replace(removed=removed, gain=gain, is_short=is_short)

    def _why_not(self, path: str, ours: Copy | None, known: Known, result: Result) -> str:
        """Why the best that the copies give is not to be written, or "" if it is."""
        records = ours.row.records if ours else 0
        removes_damage = result.is_whole and not (
            ours and records and ours.is_whole and not ours.row.patches
        )
        if not (removes_damage or len(result.keys) > records):
            return _NO_HELP
        if known.digest or self.targets.stated.get(path) == known.records is not None:
            return ""  # a pointer has vouched for it, or metadata will go on showing any loss
        if not result.keys:
            return _NO_RECORDS
        is_as_long = ours and ours.row.size == result.data.size
        if result.encoding == "none" and not is_as_long and known.is_too_short(result, records):
            return _TOO_SHORT.format(count(len(result.keys), "record"))
        return ""

    def is_in_a_copy(self, path: str) -> bool:
        """Whether its folder is a link into one."""
        real = own_name(tree := self._dataset.tree, path)
        return not within(real, tree.root) and any(each.holds(real) for each in self._replicas)

    def _open_ours(self, path: str, opened: ExitStack) -> Copy | None:
        """None if the file is missing, or its storage gives none of its bytes."""
        tree, row = self._dataset.tree, self._catalog.unchecked.get(path)
        if row:
            return open_copy(path, self._dataset, row, opened)
        if failure := self._catalog.failures.get(path):
            location = tree.place(path)
            is_unseen = os.path.exists(location) and not os.access(location, os.R_OK)
            if is_unseen or os.path.isdir(location) or failure.kind == "unindexed":
                raise OSError(failure.cause)
        return None

    def _known(self, path: str, ours: Copy | None) -> Known:
        known = Known(self.targets.written_records(path), beside=self.targets.counts_beside(path))
        known = known._replace(is_last=self.targets.is_last(path))
        if ours and ours.row.records:
            return self._known_with_survivors(ours.row, known)
        if former := self._catalog.former.get(path):
            known = known._replace(
                original=former.whole_identity, size=former.known_size or former.size
            )
        elif ours and ours.row.content == "lfs_pointer":
            known = known._replace(digest=stated_digest(ours.whole.file))
        elif ours:
            size = ours.row.size if ours.row.content == "zeros" else 0
            known = known._replace(original=ours.row.was, least_size=size, size=ours.row.known_size)
        rows, read_block = self.targets.witnesses(path), self._dataset.map_block
        return known._replace(witnesses=[(row, SegmentMap(row, read_block)) for row in rows])

    def _known_with_survivors(self, row: Row, known: Known) -> Known:
        known = known._replace(original=row.was)
        # A count that rests on the file alone is too low if it was also cut between two records.
        is_own_count = not (row.known_size or row.path in self.targets.stated)
        if is_own_count and known.records == row.written_records < known.even_share:
            return known._replace(records=None)
        return known

    def _require_encoding(self, path: str, ours: Copy | None, copy: Copy) -> None:
        """The shard's reader takes only one."""
        fellows = [row for row in self.targets.fellows(path) if set_of(row.path) == set_of(path)]
        rows = [ours.row] if ours and ours.shows_encoding else fellows
        encoding = copy.row.outward_encoding
        if rows and copy.shows_encoding and all(row.outward_encoding != encoding for row in rows):
            raise OtherVersion(f"its encoding is {encoding}, and not {rows[0].outward_encoding}")
