"""The report as text: a short summary, and a full form with a map of each shard's losses."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from tfrecordfs.index.base.text import amount, count, quote, shorten, some_names
from tfrecordfs.index.content.schema import AGREEMENT, Schema
from tfrecordfs.index.content.traits import Trait
from tfrecordfs.index.judge.findings import Code
from tfrecordfs.index.judge.roles import Role
from tfrecordfs.index.judge.verdicts import Verdict
from tfrecordfs.index.records.segments import Reason, Skip
from tfrecordfs.index.report import Report
from tfrecordfs.index.storage.rows import Row

from .notes import KINDS, notes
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
    Reason.OUT_OF_STEP: "valid records whose partners are lost, or whose places are in doubt",
    Reason.BAD_EXAMPLE: "TensorFlow can't parse it",
    Reason.MISSING_FEATURE: "it lacks a feature",
    Reason.BAD_IMAGE: "its image won't decode",
    Reason.OFF_SCHEMA: "it differs from its set",
    Reason.REJECTED: "your function rejects it",
}
_ALL_IS_WELL = "Nothing is lost."
_NO_SAMPLE = "Its first records can't be read as they were scanned. To see why, use --rescan."
_NO_SCHEMA = "There is none: the records are not Examples, or agree on no key."


def summary(report: Report, out: Terminal, encoding: str, everything: bool) -> None:
    most = None if everything else 5
    _headline(report, out)
    _say_missing(report, out, most)
    for file in out.some(report.worst, most, 2, "file"):
        out.say(_state(file), 2)
    has_records = report.totals.records or report.verdicts.catalog.pending()
    if has_records and (paths := [each.path for each in islice(report.others(), 4)]):
        out.say(f"Other files beside the shards: {some_names(paths)}")
    for file in out.some([] if has_records else [*report.others()], most, 2, "file"):
        out.say(_state(file), 2)
    for lines in notes(report, encoding, new_counts=True):
        for line in out.some(lines, most, 0, "such line"):
            out.say(line)


def full(
    report: Report, out: Terminal, everything: bool, sample: Callable[[str], Schema | None]
) -> None:
    """`sample` is given the name of a set."""
    most = None if everything else 20
    _headline(report, out)
    if report.worst or report.missing:
        out.write()
        out.say("Losses, worst first", style="bold")
    _say_missing(report, out, most)
    for file in out.some(report.worst, most, 2, "file (--all lists them)"):
        out.say(_state(file), 2)
        if file.row.kind == "shard" and file.skips:
            if out.interactive:
                out.write(f"    {_map(file.row, file.skips, out)}")
            for skip in out.some(file.skips, None if everything else 5, 4, "range"):
                out.say(describe(skip), 4)
    if everything or report.totals.shards <= 20:
        shards = (report.verdicts[row.path] for row in report.verdicts.roles.shards())
        whole = (each for each in shards if each.role == Role.SHARD and not each.findings)
        _section(out, "Whole shards", sorted(map(_state, whole)), None)
    title = "Other files beside the shards" if report.sets else "Files with no records"
    _section(out, title, list(map(_state, report.others())), None if everything else 10)
    sets = sorted(report.sets, key=lambda each: (not each.changed, not each.reason))
    if sets:
        out.write()
        out.say("Sets", style="bold")
    for each in out.some(sets, None if everything else 10, 2, "line"):
        size = f"{count(each.records, 'record')} in {count(each.shards, 'shard')}"
        kind = f"; {KINDS[each.kind]}, as {each.reason}" if each.reason else ""
        out.say(f"{quote(each.name)}: {size}{kind}", 2)
        try:
            schema = None if report.schemas else sample(each.name)
        except OSError:
            out.say(_NO_SAMPLE, 4)
            continue
        if schema:
            held = in_a_line(schema) if everything else shorten(in_a_line(schema), 400)
            out.say(f"Its first {count(schema.records, 'record')}: {held}", 4)
    for name, schema in out.some([*report.schemas.items()], most, 0, "schema"):
        records = count(schema.records, "record")
        title = f"Schema of {quote(name)} (true of at least {AGREEMENT}% of its {records})"
        lines = [f"{quote(key)}: {_feature(rules)}" for key, rules in schema.features().items()]
        if schema.records * (100 - AGREEMENT) < 100:
            lines.append("That is too few records for any to stand out, so none is dropped.")
        _section(out, title, lines or [_NO_SCHEMA], None if everything else 40)
    if groups := [lines for lines in notes(report, "keep", new_counts=False) if lines]:
        out.write()
    for lines in groups:
        for line in out.some(lines, most, 0, "such line"):
            out.say(line)


def describe(skip: Skip) -> str:
    why = REASONS[skip.reason] + (f" ({skip.detail})" if skip.detail else "")
    if skip.record is not None:
        named = f" ({quote(skip.filename)})" if skip.filename else ""
        return f"record {skip.record}{named}: {why}"
    where = "decompressed byte" if skip.decompressed else "byte"
    size = f", {amount(skip.length)}" if skip.length else ""
    return f"at {where} {skip.offset}{size}: {why}"


def in_a_line(schema: Schema) -> str:
    """What a set's records hold."""
    features = (f"{quote(key)} ({_feature(rules)})" for key, rules in schema.features().items())
    return ", ".join(features) or "no Example, or no key that they agree on"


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
    shards = [each for each in report.worst if each.role == Role.SHARD]
    damaged = sum(each.is_damaged for each in shards)
    twins = sum(each.findings[0].code == Code.OUT_OF_STEP for each in shards)
    troubles = [
        f"{count(number, noun)} {'is' if number == 1 else 'are'} {state}"
        for number, noun, state in (
            (damaged, "shard", "damaged"),
            (len(shards) - damaged - twins, "shard", "affected by the content checks"),
            (twins, "shard", "shortened to stay in step"),
            (totals.unusable_files, "file", "unusable"),
            (totals.unreadable_files, "file", "unreadable"),
            (totals.unindexed_files, "file", "not in the index"),
            (totals.missing_shards, "shard", "missing"),
        )
        if number
    ]
    outcome = _ALL_IS_WELL if totals.records else "There are no records."
    if any(each.role == Role.LOG for each in report.worst):
        outcome = "No training data is lost, but a log is damaged."
    elif totals.log_records and not totals.records:
        outcome = "There are only logs."
    outcome = _verdict(report) if totals.lost_records or troubles else outcome
    outcome += f" Restored: {count(totals.restored_records, 'record')}." * bool(
        totals.restored_records
    )
    line = f"{kept} ({amount(totals.shard_bytes)}). {outcome}"
    if pending := report.verdicts.catalog.pending():
        size = amount(sum(row.size for row in pending))
        later = f"{count(len(pending), 'shard')} ({size}) will be scanned while the command runs."
        out.say(f"{quote(report.source)}: {later}")
        line = f"The rest has {line}".replace(_ALL_IS_WELL, "None of those is lost.")
        line = line if totals.shards or troubles else ""
    else:
        line = f"{quote(report.source)}: {line}"
    if line:
        out.say(line, style="green" if outcome == _ALL_IS_WELL else "yellow")
    if troubles:
        skipped = f" {amount(totals.lost_bytes)} is skipped." * bool(totals.lost_bytes)
        cut = totals.cut_shards
        more = f" More may be missing from the end of {count(cut, 'shard')}." * bool(cut)
        out.say(f"{', and '.join(troubles)}.{skipped}{more}", style="yellow")


def _verdict(report: Report) -> str:
    totals = report.totals
    if not (totals.lost_records or totals.loss_percent) and totals.records:
        return "No record is lost." if totals.lost_records_exact else "No loss can be counted."
    return f"Lost: {loss_in_words(report)}."


def loss_in_words(report: Report) -> str:
    percent, stand_ins = report.totals.loss_percent, report.totals.stand_ins
    share = f" ({percent:.2f}%)" if percent >= 0.01 else " (under 0.01%)" * bool(percent)
    return report.loss.in_words + share + f", with {count(stand_ins, 'stand-in')}" * bool(stand_ins)


def _state(file: Verdict) -> str:
    row, loss, name = file.row, file.loss, quote(file.path)
    diagnosis = "; ".join(filter(None, (file.explanation.diagnosis, file.explanation.advice)))
    if row.kind != "shard":
        return f"{name}: {diagnosis}" + f" ({loss.in_words} lost)" * bool(loss.records)
    state = f"{name}: {count(file.records, 'record')}"
    if file.skips or loss.may_be_records:
        state += " kept"
    if row.outward_encoding != "none":
        state += f" ({row.outward_encoding})"
    if file.restored:
        state += f", {file.restored:,} of them restored"
    if loss.may_be_records:
        state += f", {loss.in_words} lost"
    if file.stand_ins:
        state += f", {count(file.stand_ins, 'stand-in')}"
    if file.skips:
        state += f", {amount(loss.skipped)} skipped in {count(len(file.skips), 'range')}"
    return f"{state}; {diagnosis}" if diagnosis else state


def _map(file: Row, skips: Sequence[Skip], out: Terminal) -> str:
    """One cell for each stretch of the file, marked if any of it is lost."""
    cells = min(out.width - 6, 64)
    inflated = file.kept + sum(skip.length for skip in skips if skip.decompressed)
    lost: set[int] = set()
    for skip in skips:
        size = max(inflated if skip.decompressed else file.size, 1)
        first = min(skip.offset * cells // size, cells - 1)
        lost.update(range(first, max(first, (skip.offset + skip.length - 1) * cells // size) + 1))
    bad, good = "█·" if out.unicode else "#."
    marks = (out.paint(bad, "red") if cell in lost else good for cell in range(cells))
    return f"[{''.join(marks)}]"
