"""The report as text: a short summary, and a full form with a map of each shard's losses."""

from collections.abc import Mapping
from itertools import islice

from tfrecordfs.index.base.text import amount, count, quote, some_names
from tfrecordfs.index.content.schema import AGREEMENT
from tfrecordfs.index.content.traits import Trait
from tfrecordfs.index.file_report import FileReport
from tfrecordfs.index.judge.limits import how_many
from tfrecordfs.index.records.segments import Reason, Skip
from tfrecordfs.index.report import Report

from .notes import Note, notes
from .terminal import Terminal

REASONS = {
    Reason.BAD_HEADER: "no valid header",
    Reason.ZEROED_HEADER: "zeros where a header should be",
    Reason.BAD_PAYLOAD: "the payload fails its CRC",
    Reason.TRUNCATED: "the record is cut short",
    Reason.TOO_LARGE: "the record is 4 GiB or more, past the limit",
    Reason.UNREADABLE: "the storage could not read it",
    Reason.NO_RECORDS: "no records",
    Reason.OTHER_FORMAT: "another format",
    Reason.NOT_INDEXED: "not in the frozen index",
    Reason.BAD_STREAM_HEADER: "the compression header is damaged",
    Reason.BAD_DEFLATE: "the compressed data is damaged",
    Reason.BAD_TRAILER: "the compression checksum is wrong",
    Reason.UNCLOSED_STREAM: "the compressed stream was never closed",
    Reason.TRAILING_DATA: "junk or padding after the compressed stream",
    Reason.COPY: "copies of earlier records, which their writer did not put here",
    Reason.BROKEN_ELEMENT: "valid records that can't be put together into whole elements",
    Reason.BAD_EXAMPLE: "TensorFlow can't parse it",
    Reason.MISSING_FEATURE: "it lacks a feature",
    Reason.BAD_IMAGE: "its image won't decode",
    Reason.OFF_SCHEMA: "it differs from its set",
    Reason.REJECTED: "your function rejects it",
}
_ALL_IS_WELL = "Nothing is lost."
_NO_SCHEMA = "There is none: the records are not Examples, or agree on no key."


def summary(report: Report, out: Terminal, encoding: str, everything: bool) -> None:
    most = None if everything else 5
    _headline(report, out)
    _say_missing(report, out, most)
    for file in out.some(report.problems, most, 2, "file"):
        out.say(f"{quote(file.path)}: {_state(file)}", 2)
    if report.totals.records and (paths := list(islice(report.stray_paths(), 4))):
        out.say(f"Other files beside the shards: {some_names(paths)}")
    for file in out.some([] if report.totals.records else report.strays, most, 2, "file"):
        out.say(f"{quote(file.path)}: {_state(file)}", 2)
    _say_notes(notes(report, encoding, new_counts=True), out, most)


def full(report: Report, out: Terminal, everything: bool) -> None:
    most = None if everything else 20
    _headline(report, out)
    if report.problems or report.missing:
        out.write()
        out.say("Losses, worst first", style="bold")
    _say_missing(report, out, most)
    for file in out.some(report.problems, most, 2, "file (--all lists them)"):
        out.say(f"{quote(file.path)}: {_state(file)}", 2)
        if file.kind == "shard" and file.skipped:
            if out.interactive:
                out.write(f"    {_map(file, out)}")
            for skip in out.some(file.skipped, None if everything else 5, 4, "range"):
                out.say(describe(skip), 4)
    whole = []
    if everything or report.totals.shards <= 20:
        troubled = {file.path for file in report.problems}
        whole = [
            file for file in report.files if file.kind == "shard" and file.path not in troubled
        ]
    _section(out, "Whole shards", [f"{quote(f.path)}: {_state(f)}" for f in whole], None)
    strays = [f"{quote(file.path)}: {_state(file)}" for file in report.strays]
    title = "Other files beside the shards" if report.sets else "Files with no records"
    _section(out, title, strays, None if everything else 10)
    sets = [
        f"{quote(each.name)}: {count(each.records, 'record')} in {count(each.shards, 'shard')}"
        for each in sorted(report.sets, key=lambda each: not each.changed)
    ]
    _section(out, "Sets", sets, None if everything else 10)
    for name, schema in out.some([*report.schemas.items()], most, 0, "schema"):
        records = count(schema.records, "record")
        title = f"Schema of {quote(name)} (true of at least {AGREEMENT}% of its {records})"
        lines = [f"{quote(key)}: {_feature(rules)}" for key, rules in schema.features().items()]
        if schema.records * (100 - AGREEMENT) < 100:
            lines.append("That is too few records for any to stand out, so none is dropped.")
        _section(out, title, lines or [_NO_SCHEMA], None if everything else 40)
    if found := notes(report, "keep", new_counts=False):
        out.write()
    _say_notes(found, out, most)


def describe(skip: Skip) -> str:
    why = REASONS[skip.reason] + (f" ({skip.detail})" if skip.detail else "")
    if skip.record is not None:
        named = f" ({quote(skip.filename)})" if skip.filename else ""
        return f"record {skip.record}{named}: {why}"
    where = "decompressed byte" if skip.decompressed else "byte"
    size = f", {amount(skip.length)}" if skip.length else ""
    return f"at {where} {skip.offset}{size}: {why}"


def _feature(rules: Mapping[Trait, int | str]) -> str:
    """Such as "20 int64 values", or "1 bytes value in JPEG format"."""
    noun = f"{rules.get('type', '')} value".lstrip()

    def number_of(trait: Trait, noun: str) -> str:
        number = rules.get(trait)
        return count(number, noun) if isinstance(number, int) else f"any number of {noun}s"

    text = number_of("values", noun)
    if "bytes" in rules:
        text += f" of {number_of('bytes', 'byte')}"
    if "format" in rules:
        text += f" in {rules['format']} format"
    if rules.get("kind") == "feature list":
        return f"{number_of('steps', 'step')}, each with {text}"
    return text if "kind" in rules else f"{text}, where it is present"


def _say_missing(report: Report, out: Terminal, most: int | None) -> None:
    for path in out.some(report.missing, most, 2, "missing shard"):
        out.say(f"{quote(path)}: missing from its series", 2)


def _section(out: Terminal, title: str, lines: list[str], most: int | None) -> None:
    if lines:
        out.write()
        out.say(title, style="bold")
    for line in out.some(lines, most, 2, "line"):
        out.say(line, 2)


def _headline(report: Report, out: Terminal) -> None:
    totals = report.totals
    kept = f"{count(totals.records, 'record')} in {count(totals.shards, 'shard')}"
    damaged = sum(file.damaged for file in report.problems if file.kind == "shard")
    troubles = [
        f"{count(number, noun)} {'is' if number == 1 else 'are'} {state}"
        for number, noun, state in (
            (damaged, "shard", "damaged"),
            (totals.damaged_shards - damaged, "shard", "affected by the content checks"),
            (
                totals.unusable_files + sum(f.kind == "other" for f in report.problems),
                "file",
                "unusable",
            ),
            (totals.unreadable_files, "file", "unreadable"),
            (totals.unindexed_files, "file", "not in the index"),
            (totals.missing_shards, "shard", "missing"),
        )
        if number
    ]
    outcome = _ALL_IS_WELL if totals.records else "There are no records."
    outcome = _verdict(report) if totals.lost_records or troubles else outcome
    line = f"{quote(report.source)}: {kept} ({amount(totals.shard_bytes)}). {outcome}"
    out.say(line, style="green" if outcome == _ALL_IS_WELL else "yellow")
    if troubles:
        skipped = f" {amount(totals.lost_bytes)} is skipped." * bool(totals.lost_bytes)
        cut = sum(file.cut_short for file in report.problems)
        more = f" More may be missing from the end of {count(cut, 'shard')}." * bool(cut)
        out.say(f"{', and '.join(troubles)}.{skipped}{more}", style="yellow")


def _verdict(report: Report) -> str:
    totals = report.totals
    if not (totals.lost_records or totals.loss_percent) and totals.records:
        return "No record is lost." if totals.lost_records_exact else "No loss can be counted."
    share = f"{totals.loss_percent:.2f}" if totals.loss_percent >= 0.01 else "under 0.01"
    lost = how_many(totals.lost_records, totals.lost_records_exact)
    return f"Lost: {lost} ({share}%)." if totals.loss_percent else f"Lost: {lost}."


def _state(file: FileReport) -> str:
    diagnosis = "; ".join(filter(None, (file.diagnosis, file.advice)))
    lost = how_many(file.lost_records, not file.uncounted_loss)
    if file.kind != "shard":
        return f"{diagnosis} ({lost} lost)" if file.lost_records else diagnosis
    has_lost = file.lost_records or file.uncounted_loss
    state = f"{count(file.records, 'record')}" + (" kept" if file.skipped or has_lost else "")
    if file.encoding != "none":
        state += f" ({file.encoding})"
    if has_lost:
        state += f", {lost} lost"
    if file.skipped:
        state += f", {amount(file.lost_bytes)} skipped in {count(len(file.skipped), 'range')}"
    return f"{state}; {diagnosis}" if diagnosis else state


def _map(file: FileReport, out: Terminal) -> str:
    """One cell for each stretch of the file, marked if any of it is lost."""
    cells = min(out.width - 6, 64)
    inflated = file.kept_bytes + sum(skip.length for skip in file.skipped if skip.decompressed)
    lost: set[int] = set()
    for skip in file.skipped:
        size = max(inflated if skip.decompressed else file.size, 1)
        first = min(skip.offset * cells // size, cells - 1)
        lost.update(range(first, max(first, (skip.offset + skip.length - 1) * cells // size) + 1))
    bad, good = "█·" if out.unicode else "#."
    marks = (out.paint(bad, "red") if cell in lost else good for cell in range(cells))
    return f"[{''.join(marks)}]"


def _say_notes(found: list[Note], out: Terminal, most: int | None) -> None:
    for lines, noun in found:
        for line in out.some(lines, most, 0, noun):
            out.say(line)
