"""The sentences of the report that are about the source as a whole, and not about one loss."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tfrecordfs.index.base.text import count, quote, some_names
from tfrecordfs.index.judge.findings import Code
from tfrecordfs.index.judge.kinds.kinds import Kind
from tfrecordfs.index.judge.sets import glob_for_set, is_for_evaluation
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.report import Report

_SERVING = "`tfrecordfs mount`, `run` or `export`"
KINDS = {Kind.IN_STEP.value: "in step", Kind.TFDS.value: "of TFDS", Kind.EXACT.value: "exact"}


def notes(report: Report, encoding: str, new_counts: bool) -> Iterator[list[str]]:
    """Groups of lines that are alike. Some are empty. `encoding` is the one that was asked for."""
    corrections, totals = report.verdicts.corrections, report.totals
    yield [f"{quote(each.path)}: {each.problem} {each.fix}" for each in report.verdicts.shortfalls]
    if totals.logs:
        logs = f"{count(totals.log_records, 'event')} in {count(totals.logs, 'log')}"
        yield [f"Not counted as training data, nor toward any limit: {logs}."]
    if report.gone:
        gone = f"{count(len(report.gone), 'file')} gone since the last run, which is no loss"
        yield [f"{gone}: {some_names(report.gone)}"]
    if report.leftovers:
        names = some_names(report.leftovers)
        yield [f"Left behind by a download or a writer, and not counted as data: {names}"]
    yield [
        f"The set {quote(each.name)} has {count(each.records, 'valid record')}."
        + (f" It is {KINDS[each.kind]}, as {each.reason}." if each.reason else "")
        for each, own in zip(report.sets, report.verdicts.roles.sets, strict=True)
        if each.changed and new_counts and not own.pending
    ]
    yield about_losses_in_evaluation(report)
    splits = defaultdict(list)
    for each in corrections.splits:
        splits[each.metadata].append(each)
    yield [
        f"{quote(path)} is served with corrected counts. The boundaries of slices such as "
        "train[:80%] move, so examples move between slices, such as from validation to train."
        for path in corrections.tfds
        if not all(map(report.kinds.keeps_counts, splits[path]))
    ]
    unusable = corrections.unusable_tfds.items()
    yield [f"TFDS can't use {quote(path)} as it is: {why}." for path, why in unusable]
    yield list(_about_indexes(report))
    yield about_disagreements(report)
    if report.checks.images and not report.checks.schema:
        yield [
            "--check-image accepts any format that tf.io.decode_image does, which may be more than "
            "your trainer can decode. To hold each set to one format, add --check-schema."
        ]
    if encoding != "keep":
        return
    yield [
        f"{quote(each.name)} mixes encodings ({', '.join(each.encodings)}), and a reader takes "
        f"only one. Choose it with --encoding none|gzip|zlib on {_SERVING}."
        for each in report.sets
        if each.encodings[1:]
    ]
    if compressed := sorted({name for each in report.sets for name in each.encodings} - {"none"}):
        yield [
            f"There are {' and '.join(compressed)} shards. If your script reads them with no "
            f"compression_type, add --encoding none to {_SERVING}."
        ]


def about_disagreements(report: Report) -> list[str]:
    return [
        f"Whole shards of {quote(name)} differ from one another: {each.in_words}."
        for name, schema in report.schemas.items()
        for each in schema.disagreements
    ]


def about_losses_in_evaluation(report: Report) -> list[str]:
    """Such a set is refused if the source has other data too, unless its loss is allowed."""
    kinds, lossy = report.kinds, (e for e in report.verdicts.of_data if e.loss.may_be_records)
    found = (each.path for each in lossy if each.code != Code.EMPTY_SHARD)
    paths = (p for p in found if kinds.is_limited(p) and kinds.of(p).kind != Kind.EXACT)
    return about_evaluation(report.source, paths, "has lost records")


def about_evaluation(source: str, shards: Iterable[str], what: str) -> list[str]:
    """A warning for each set among the shards that is named like validation or test data."""
    globs = {
        glob_for_set(path): None
        for path in shards
        if is_for_evaluation(f"{os.path.basename(source)}/{path}")
    }
    return [
        f"Warning: {quote(glob)} is named like validation or test data, and {what}, which changes "
        f"what you measure. To refuse that, pass --exact {quote(glob)}."
        for glob in globs
    ]


def _about_indexes(report: Report) -> Iterator[str]:
    corrections = report.verdicts.corrections
    unfit, corrected = set(corrections.unfit_indexes), {e[0].path for e in corrections.indexes}
    for path in sorted(unfit | corrected):
        served = "is served with the offsets of the view"
        if path not in unfit:
            yield f"{quote(path)} {served}."
        elif path in corrected:
            yield f"{quote(path)} does not fit its shard, and {served}."
        else:
            yield f"{quote(path)} does not fit the shard of that name. Make it again."


def age(found: Snapshot, frozen: bool, always: bool = False) -> str:
    """How old the verdict is, unless this run has scanned every file."""
    times = [row.verified for row in found.catalog.rows.values() if row.verified]
    read = found.catalog.scanned
    if not times or (read >= len(times) and not always):
        return ""
    since = time.strftime("%Y-%m-%d %H:%M", time.localtime(min(times) // 1000))
    days = int(time.time() - min(times) / 1000) // 86400
    line = f"This run scanned {min(read, len(times)):,} of {count(len(times), 'file')}. "
    line += f"The oldest scan was on {since}"
    line += f", {count(days, 'day')} ago." if days > 0 else "."
    if always:
        return line
    command = "`tfrecordfs publish --rescan`" if frozen else "--rescan"
    return f"{line} To find damage since then, use {command}."
