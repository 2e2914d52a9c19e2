"""What was kept and lost, as plain values. Text and JSON are both made from these."""

from collections import Counter
from functools import cached_property
from itertools import chain, compress
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import LossError
from tfrecordfs.index.base.text import count, some_names
from tfrecordfs.index.classify.diagnoses import CONTENTS
from tfrecordfs.index.classify.names import is_partial_download, is_shard_name
from tfrecordfs.index.classify.sets import group_into_sets, missing_from_series
from tfrecordfs.index.records.segments import Reason, Skip
from tfrecordfs.index.sidecars.corrections import Corrections, find_corrections
from tfrecordfs.index.storage.rows import Entry, outward

from .dataset import ABSENT, Catalog, Dataset
from .limits import CONTENT_REASONS, Loss, is_uncounted, require_within
from .storage import map_blocks as page


class FileReport(NamedTuple):
    path: str
    kind: str
    encoding: str
    size: int
    records: int
    kept_bytes: int  # of the records with their framing, after inflating
    lost_bytes: int
    skipped: tuple[Skip, ...]
    uncounted_loss: bool  # records may have been lost, and there is no telling how many
    content: str
    diagnosis: str
    advice: str

    @property
    def damaged(self) -> bool:
        """Whether a better copy of the file would give more."""
        return any(skip.reason not in CONTENT_REASONS for skip in self.skipped)

    @property
    def cut_short(self) -> bool:
        """Whether its end is gone, and with it an unknown number of bytes."""
        ends = (Reason.TRUNCATED, Reason.UNCLOSED_STREAM)
        return any(skip.reason in ends for skip in self.skipped)


class SetReport(NamedTuple):
    name: str
    shards: int
    records: int
    encodings: tuple[str, ...]
    changed: bool  # it has fewer records than was intended, or may have


class Totals(NamedTuple):
    files: int
    shards: int
    damaged_shards: int
    unusable_files: int
    unreadable_files: int
    unindexed_files: int
    other_files: int
    missing_shards: int
    records: int
    shard_bytes: int
    lost_bytes: int
    skipped_ranges: int
    loss_percent: float
    scanned_files: int


class Report:
    """The state of a source when it was indexed. It holds nothing open."""

    def __init__(
        self, dataset: Dataset, catalog: Catalog, corrections: Corrections | None = None
    ) -> None:
        corrections = corrections or find_corrections(dataset, catalog)
        self.source = dataset.tree.source
        self._entries = entries = catalog.entries
        self._options = dataset.options
        self._skips: dict[str, tuple[Skip, ...]] = {}
        self._odd = entries.rows(
            entries.where("kind", lambda kind: kind != "shard") | entries.where("skips")
        )
        for entry in self._odd:
            if entry.skips:
                with dataset.store.decoding():
                    found = [s for data in dataset.store.pages(entry) for s in page.skips(data)]
                self._skips[entry.path] = tuple(sorted(found, key=_position))
        self.sets: list[SetReport] = []
        self.missing = list(corrections.missing)
        self.corrected_tfds = list(corrections.tfds)
        self.corrected_indexes = [index.path for index, _ in corrections.indexes]
        self._shard_folders: set[str] = set()
        self._group(catalog)
        absent = {p for p in self.missing if p not in entries and not dataset.tree.excludes(p)}
        self.missing = sorted(absent)
        self.totals = self._add_up(catalog.scanned)

    @cached_property
    def files(self) -> list[FileReport]:
        """Every file, by path."""
        return [self._file(entry) for entry in sorted(self._entries.every())]

    @cached_property
    def problems(self) -> list[FileReport]:
        """The files that lost something or are left out, worst first."""
        found = [self._file(entry) for entry in self._odd if entry.kind != "other"]
        return sorted(found, key=lambda file: (-file.lost_bytes / max(file.size, 1), file.path))

    @cached_property
    def strays(self) -> list[FileReport]:
        """Files beside shards that a glob could mistake for one."""
        beside = (e for e in self._odd if e.path.rpartition("/")[0] in self._shard_folders)
        return [self._file(entry) for entry in beside if entry.kind == "other"]

    def to_json(self) -> dict[str, Any]:
        files = [
            {**file._asdict(), "skipped": [_skip_json(skip) for skip in file.skipped]}
            for file in self.files
        ]
        return {
            "format": 1,
            "source": self.source,
            "files": files,
            "sets": [{**each._asdict(), "encodings": list(each.encodings)} for each in self.sets],
            "missing": self.missing,
            "corrected_tfds": self.corrected_tfds,
            "corrected_indexes": self.corrected_indexes,
            "totals": self.totals._asdict(),
        }

    def enforce(self) -> None:
        """Raise LossError if more is lost than the options allow."""
        losses = [Loss(file.path, file.lost_bytes, file.uncounted_loss) for file in self.problems]
        require_within(self._options.max_loss, self.source, self.totals.shard_bytes, losses)
        if self._options.allow_empty:
            return
        if empty := [each.name for each in self.sets if not each.records]:
            cause = f"{count(len(empty), 'set')} with no records: {some_names(empty)}"
            advice = "`tfrecordfs report` says why. Mend it, or pass --exclude or --allow-empty."
            raise LossError(self.source, cause, advice)
        if not self.totals.records:
            advice = "Check the path and --exclude, or pass --allow-empty."
            raise LossError(self.source, "there are no TFRecord records here", advice)

    def _group(self, catalog: Catalog) -> None:
        entries, (files, folders, _, _) = catalog.entries, catalog.listing
        present = (e for e in self._odd if e.path in files or e.path in folders)
        changed = {entry.path for entry in self._odd}
        apart = changed - {entry.path for entry in present if _meant_as_shard(entry)}
        columns = [entries.column(field) for field in ("path", "records", "encoding", "expected")]
        for (folder, name), runs in sorted(group_into_sets(columns[0], apart).items()):
            paths, records, *encodings = (
                [*chain(*(each[run] for run in runs))] for each in columns
            )
            used = set(compress(zip(*encodings, strict=True), records))
            self._shard_folders.add(folder)
            self.missing += (missing := list(missing_from_series(sorted(paths))))
            self.sets.append(
                SetReport(
                    name if paths[1:] else paths[0],
                    len(paths),
                    sum(records),
                    tuple(sorted({outward(*pair) for pair in used})),
                    bool(missing or (changed and changed.intersection(paths))),
                )
            )

    def _add_up(self, scanned: int) -> Totals:
        entries = self._entries
        kinds: Counter[str] = Counter(entry.kind for entry in self._odd)
        rest = [entry for entry in self._odd if entry.kind != "shard"]
        size = sum(entries.column("size")) - sum(e.size for e in rest if not _meant_as_shard(e))
        lost = sum(file.lost_bytes for file in self.problems)
        return Totals(
            files=len(entries),
            shards=len(entries) - len(rest),
            damaged_shards=kinds["shard"],
            unusable_files=kinds["unusable"],
            unreadable_files=kinds["unreadable"],
            unindexed_files=kinds["unindexed"],
            other_files=kinds["other"],
            missing_shards=len(self.missing),
            records=sum(entries.column("records")) - sum(entry.records for entry in rest),
            shard_bytes=size,
            lost_bytes=lost,
            skipped_ranges=sum(len(file.skipped) for file in self.problems),
            loss_percent=100 * lost / size if size else 0.0,
            scanned_files=scanned,
        )

    def _file(self, entry: Entry) -> FileReport:
        skipped, lost = self._skips.get(entry.path, ()), entry.lost
        if entry.kind != "shard" and _meant_as_shard(entry):
            skipped, lost = (Skip(0, entry.size, _why_left_out(entry)),), entry.size
        uncounted = is_uncounted(skipped)
        kept = (entry.records, entry.kept) if entry.kind == "shard" else (0, 0)
        known = (entry.path, entry.kind, entry.outward_encoding, entry.size, *kept)
        return FileReport(*known, lost, skipped, uncounted, entry.content, *_diagnose(entry))


def _position(skip: Skip) -> tuple[bool, int]:
    return skip.decompressed, skip.offset


def _meant_as_shard(entry: Entry) -> bool:
    return entry.is_shard or (
        entry.kind != "other" and (entry.lost > 0 or is_shard_name(entry.path))
    )


def _why_left_out(entry: Entry) -> Reason:
    if entry.kind == "unusable":
        return Reason.OTHER_FORMAT if CONTENTS[entry.content].container else Reason.NO_RECORDS
    return Reason.UNREADABLE if entry.kind == "unreadable" else Reason.NOT_INDEXED


def _diagnose(entry: Entry) -> tuple[str, str]:
    """What the file is, and the next step."""
    if entry.note == ABSENT:
        return f"unreadable: {ABSENT}", "restore the file, or run `tfrecordfs publish` again"
    if entry.kind == "unreadable":
        return f"unreadable: {entry.note}", "check its permissions and its storage; it is left out"
    if entry.kind == "unindexed":
        return f"not served: {entry.note}", "restore the file, or run `tfrecordfs publish` again"
    if entry.kind != "shard":
        return CONTENTS[entry.content][:2]
    if entry.basis and entry.skips and not entry.records:
        keys = f"their keys are {entry.note}" if entry.note else "none has any key"
        return "every record fails the content checks", f"check the key that you gave: {keys}"
    if is_partial_download(entry.path):
        return CONTENTS["partial_download"][:2]
    if entry.members > 1:
        return f"{entry.members:,} compressed members", "they are served as one"
    return "", ""


def _skip_json(skip: Skip) -> dict[str, Any]:
    return {**skip._asdict(), "reason": skip.reason.value}
