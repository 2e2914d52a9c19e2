"""What was kept and lost, as plain values. Text and JSON are both made from these."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from .base.allocator import collector_paused
from .base.errors import LossError
from .base.paths import Globs, join, split
from .base.text import count, quote, shorten, some_names
from .catalog import Catalog, Failure
from .classify.diagnoses import DIAGNOSES, diagnosis_of
from .classify.parts import parts_from
from .content.schema import Schema, learn
from .evidence import Evidence
from .file_report import FileReport, is_harmless, report_failure, report_row
from .judge.leftovers import is_inside
from .judge.limits import require_exact, require_within, starved
from .judge.losses import Loss, percent_lost
from .judge.sets import family_of, set_of
from .options import IndexOptions
from .records.segments import Skip
from .sidecars.corrections import Corrections
from .sources.tree import Tree
from .storage import map_blocks
from .storage.map_blocks import BlockReader
from .storage.rows import Row, block_names

_LONGEST_TEXT = 500


class SetReport(NamedTuple):
    name: str
    shards: int
    records: int
    encodings: tuple[str, ...]
    changed: bool  # it has fewer records than was intended, or may have
    lost_records: int = 0


class ReportTotals(NamedTuple):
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
    lost_records: int = 0
    lost_records_exact: bool = True
    absent_bytes: int = 0
    repeated_bytes: int = 0
    cut_shards: int = 0


class Report:
    """The state of a source when it was indexed. It holds nothing open."""

    def __init__(
        self,
        tree: Tree,
        catalog: Catalog,
        corrections: Corrections,
        options: IndexOptions,
        read_block: BlockReader,
    ) -> None:
        self.source = tree.source
        self.corrected_tfds = list(corrections.tfds)
        self.corrected_indexes = [index.path for index, _, _ in corrections.indexes]
        self.unfit_indexes = corrections.unfit_indexes
        self._catalog = catalog
        self._options = options
        self.checks = options.checks
        self._sets = list(catalog.sets())
        folders = {each.folder for each in self._sets}
        self.unusable_tfds = {
            path: why
            for path, why in corrections.unusable_tfds.items()
            if split(path)[0] in folders
        }
        self._skips = {row.path: _skips_of(row, read_block) for row in catalog.salvaged}
        evidence = Evidence(tree, catalog, self._sets, corrections, self._skips)
        self._losses, self.missing = evidence.losses, evidence.missing
        for path in self._other_outputs():
            self._losses.pop(path, None)
        self.short_datasets = evidence.short
        incomplete = set(map(set_of, self.missing))
        self.gone = sorted(path for path in catalog.gone if set_of(path) not in incomplete)
        self.sets = self._report_sets()
        self.totals = self._add_up(len(self.missing) + evidence.unnamed)

    @cached_property
    def files(self) -> list[FileReport]:
        """Every file, by path."""
        failed = map(self._report_failure, self._catalog.failures.values())
        return sorted([*map(self._report_row, self._catalog.rows.every()), *failed])

    @cached_property
    def problems(self) -> list[FileReport]:
        """The files that lost something or are left out, worst first."""
        catalog = self._catalog
        rows = (row for row in map(catalog.rows.get, self._losses) if row and self._counts(row))
        failed = map(self._report_failure, catalog.failures.values())

        def share(file: FileReport) -> float:
            lost = file.lost_bytes + file.absent_bytes - file.repeated_bytes
            return lost / max(file.size + file.absent_bytes, 1)

        return sorted(
            [*map(self._report_row, rows), *failed], key=lambda file: (-share(file), file.path)
        )

    @cached_property
    def strays(self) -> list[FileReport]:
        return [self._report_row(self._catalog.rows[path]) for path in self.stray_paths()]

    def stray_paths(self) -> Iterator[str]:
        """Files beside shards that a glob could mistake for one. With no shards, all files."""
        catalog, folders = self._catalog, {each.folder for each in self._sets}
        for path in catalog.rows.passing("kind", "shard".__ne__):
            if split(path)[0] in folders or not self.totals.records:
                row, is_named_elsewhere = catalog.rows[path], path in self.unfit_indexes
                is_named_elsewhere |= path in catalog.leftovers or self._counts(row)
                if not (is_named_elsewhere or is_harmless(row)):
                    yield path

    @cached_property
    def leftovers(self) -> list[str]:
        """Temporary folders, and the unfinished downloads outside them."""
        folders = self._catalog.temporary_folders
        files = (path for path in self._catalog.leftovers if not is_inside(path, folders))
        return sorted([*folders, *files])

    @cached_property
    def schemas(self) -> dict[str, Schema]:
        """What --check-schema has learned, by the name of each set."""
        learned = sorted(learn(self._catalog.checks.values()).items())
        members = defaultdict(list)
        for path in self._catalog.checks if learned else ():
            members[family_of(path)].append(path)
        return {name if members[name][1:] else members[name][0]: each for name, each in learned}

    def damaged_paths(self) -> list[str]:
        """The shards of which a better copy would give more, missing ones included."""
        return sorted({*(file.path for file in self.problems if file.damaged), *self.missing})

    def written_records(self, path: str) -> int | None:
        """How many records a shard that has lost some should have, if that is known exactly."""
        loss, row = self._losses.get(path), self._catalog.rows.get(path)
        return loss.records + (row.records if row else 0) if loss and loss.exact else None

    def unguarded_losses(self) -> list[str]:
        """The shards that have lost records, or may have, and that --exact does not name."""
        exact = Globs(self._options.exact)
        lossy = (each.path for each in self._losses.values() if each.records or each.is_uncounted)
        return [path for path in lossy if path not in exact]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "source": self.source,
            "files": list(map(file_json, self.files)),
            "sets": [{**each._asdict(), "encodings": list(each.encodings)} for each in self.sets],
            "missing": self.missing,
            "gone": self.gone,
            "leftovers": self.leftovers,
            "corrected_tfds": self.corrected_tfds,
            "corrected_indexes": self.corrected_indexes,
            "unfit_indexes": self.unfit_indexes,
            "unusable_tfds": list(self.unusable_tfds),
            "schemas": [
                {"set": name, "records": each.records, "features": dict(each.features())}
                for name, each in self.schemas.items()
            ],
            "totals": self.totals._asdict(),
        }

    def enforce(self) -> None:
        """Raise LossError if more is lost than the options allow."""
        options, losses = self._options, list(self._losses.values())
        require_exact(options.exact, self.source, losses)
        require_within(
            options.max_loss, self.source, self.totals.shard_bytes, losses, options.how_to_accept
        )
        if options.allow_empty:
            return
        bad = {
            shown.name: each.paths[0]
            for shown, each in zip(self.sets, self._sets, strict=True)
            if not each.records and not all(map(self._may_be_empty, each.paths))
        }
        if empty := starved(bad, [each.paths[0] for each in self._sets if each.records]):
            cause = f"{count(len(empty), 'set')} with no records: {some_names(empty)}"
            advice = "`tfrecordfs report` says why. Replace it, or pass --exclude or --allow-empty."
            raise LossError(self.source, cause, advice)
        if not self.totals.records:
            raise self._no_records()

    def _no_records(self) -> LossError:
        cause = "there are no TFRecord records here"
        advice = "Check the path and --exclude, or pass --allow-empty."
        if files := self.problems + self.strays or self.files:
            cause += f" ({quote(files[0].path)}: {files[0].diagnosis or 'an empty shard'})"
            advice = f"`tfrecordfs report` says what each file is. {advice}"
        return LossError(self.source, cause, advice)

    def _counts(self, row: Row) -> bool:
        """Whether a file is a shard, or was plainly meant to be one."""
        return row.is_shard or bool((loss := self._losses.get(row.path)) and loss.skipped)

    def _other_outputs(self) -> Iterator[str]:
        """A job's files that are named like a set of shards, and were never meant to be one."""
        for path in (path for each in self._sets if not each.records for path in each.paths):
            row = self._catalog.rows.get(path)
            if row and not diagnosis_of(row.content).failed_copy and self._options.made_at(path):
                yield path

    def _may_be_empty(self, path: str) -> bool:
        """Pipelines write empty side outputs, and a job's own need hold no records at all."""
        row = self._catalog.rows.get(path)
        return bool(row and (row.intact or not row.size or self._options.made_at(path)))

    def _report_sets(self) -> list[SetReport]:
        lost: Counter[str] = Counter()
        for path, loss in self._losses.items():
            lost[set_of(path)] += loss.records
        return [
            SetReport(
                each.name if each.paths[1:] else each.paths[0],
                len(each.paths),
                each.records,
                tuple(sorted(each.encodings)),
                each.name in lost,
                lost[each.name],
            )
            for each in self._sets
        ]

    def _add_up(self, missing: int) -> ReportTotals:
        catalog, losses = self._catalog, list(self._losses.values())
        kinds = Counter(file.kind for file in self.problems)
        others, others_size = catalog.other_files()
        meant = sum(row.size for row in catalog.spoilt if not row.is_shard and self._counts(row))
        left_out = sum(each.size for each in catalog.failures.values() if each.is_shard)
        size = catalog.total("size") - others_size + meant + left_out
        return ReportTotals(
            files=len(catalog.rows) + len(catalog.failures),
            shards=len(catalog.rows) - len(catalog.non_shards),
            damaged_shards=kinds["shard"],
            unusable_files=kinds["unusable"],
            unreadable_files=kinds["unreadable"],
            unindexed_files=kinds["unindexed"],
            other_files=others,
            missing_shards=missing,
            records=catalog.total("records"),
            shard_bytes=size,
            lost_bytes=sum(loss.skipped for loss in losses),
            skipped_ranges=sum(len(file.skipped) for file in self.problems),
            loss_percent=percent_lost(losses, size),
            scanned_files=catalog.scanned,
            lost_records=sum(loss.records for loss in losses),
            lost_records_exact=all(loss.exact for loss in losses),
            absent_bytes=sum(loss.absent for loss in losses),
            repeated_bytes=sum(loss.repeated for loss in losses),
            cut_shards=sum(file.cut_short for file in self.problems),
        )

    def _report_row(self, row: Row) -> FileReport:
        path, checked = row.path, self._catalog.checks.get(row.path)
        loss = (self._counts(row) and self._losses.get(path)) or Loss(path)
        keys = checked.keys_seen if checked else None
        file = report_row(row, self._skips.get(path, ()), loss, keys, self._options.how_to_accept)
        if path in self._parts:
            name, advice = DIAGNOSES["split_part"][:2]
            return file._replace(content="split_part", diagnosis=name, advice=advice)
        return file

    def _report_failure(self, failure: Failure) -> FileReport:
        return report_failure(failure, self._losses.get(failure.path) or Loss(failure.path))

    @cached_property
    def _parts(self) -> set[str]:
        """The files that look like the parts of one that was split."""
        catalog, found = self._catalog, set[str]()

        def size_of(first: Row, name: str) -> int | None:
            row = catalog.rows.get(join(split(first.path)[0], name))
            is_later_part = row and (row.headless or row.content == "unknown")
            return row.size if row and (is_later_part or row.path == first.path) else None

        for row in catalog.salvaged:
            if not (row.headless or row.exact):
                folder, name = split(row.path)
                names = catalog.listing.children.get(folder, ())
                parts = parts_from(name, names, partial(size_of, row))
                found.update(join(folder, part) for part in parts)
        return found


@collector_paused()
def _skips_of(row: Row, read_block: BlockReader) -> tuple[Skip, ...]:
    blocks = (read_block(row, name) for name in block_names(row.map_blocks))
    found = chain.from_iterable(map(map_blocks.skips, blocks))
    skips = [_bounded(skip) if skip.detail or skip.filename else skip for skip in found]
    skips.sort(key=attrgetter("offset"))
    return tuple(sorted(skips, key=attrgetter("decompressed")))


def _bounded(skip: Skip) -> Skip:
    """A record's text is untrusted, and the index of an older release may hold all of it."""
    detail, filename = (shorten(text, _LONGEST_TEXT) for text in (skip.detail, skip.filename))
    return skip._replace(detail=detail, filename=filename)


def file_json(file: FileReport) -> dict[str, Any]:
    skipped = [{**skip._asdict(), "reason": skip.reason.value} for skip in file.skipped]
    return {**file._asdict(), "skipped": skipped}
