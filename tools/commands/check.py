"""The command `check`: a gate that fails unless the raw files are whole and fit to read."""

import json
import logging
import os
import sys
from argparse import Namespace
from contextlib import closing
from itertools import groupby

from tfrecordfs.index.base.errors import Error, LossError
from tfrecordfs.index.base.text import amount, count, quote, some_names
from tfrecordfs.index.judge import fitness
from tfrecordfs.index.judge.findings import Finding
from tfrecordfs.index.judge.sidecars.audit import SidecarAudit
from tfrecordfs.index.storage.rows import Row
from tfrecordfs.index.storage.stores import PublishedStore
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.notes import about_disagreements
from tfrecordfs.tools.output.terminal import Terminal
from tfrecordfs.tools.steps.indexing import open_dataset, update

log = logging.getLogger(__name__)

_MOST_SHOWN = 20  # of one code


def check(args: Namespace, settings: Settings) -> int:
    published = _published_rows(against) if (against := settings.given.get("against")) else None
    settings = settings.without_stores().as_raw_files().but(rescan=True)
    with open_dataset(args.source, settings) as dataset:
        found = update(dataset, settings)
        verdicts, tree = found.report.verdicts, dataset.tree
        more = list(SidecarAudit(verdicts, tree, dataset.map_block).findings())
    if published is not None:
        more += fitness.against_index(verdicts, published)
    if (expected := settings.given.get("expect_records")) is not None:
        more += fitness.against_count(verdicts, expected)
    every = fitness.all_findings(verdicts, more, found.report.limits.allow_empty)
    findings = [each for each in every if not each.is_doubt]
    for each in [each for each in every if each.is_doubt][:_MOST_SHOWN]:
        log.warning("%s: %s That may be meant.", quote(each.path), each.problem)
    for line in about_disagreements(found.report)[:_MOST_SHOWN]:
        log.warning("%s", line)
    source, totals, out = found.report.source, found.report.totals, Terminal(sys.stdout)
    kept = f"{count(totals.records, 'record')} in {count(totals.shards, 'shard')}"
    kept += f" ({amount(totals.shard_bytes)})"
    if gone := [p for p in found.report.gone if found.catalog.former[p].records]:
        log.warning("These shards were here when it was last indexed: %s.", some_names(gone))
    if args.json:
        listed = [
            {"code": each.code.value, "path": each.path, "problem": each.problem, "fix": each.fix}
            for each in findings
        ]
        rest = {"passed": not findings, "findings": listed, "totals": totals._asdict()}
        print(json.dumps({"format": 1, "source": source, **rest}))
    elif findings:
        _say_findings(findings, args.source, out, None if settings.verbose else _MOST_SHOWN)
        problems = count(len(findings), "finding")
        out.say(f"{quote(source)} fails the check, with {problems}. It has {kept}.", style="red")
    elif not settings.quiet:
        out.say(f"{quote(source)} passes the check. It has {kept}.", style="green")
    return LossError.exit_code if findings else 0


def _published_rows(folder: str) -> dict[str, Row]:
    try:
        with closing(PublishedStore(os.path.realpath(folder), b"")) as store:
            return dict(store.load(lambda: None)[0].rows)
    except Error as error:
        error.advice = "Give --against the DEST that `tfrecordfs publish SOURCE DEST` writes."
        raise


def _say_findings(findings: list[Finding], source: str, out: Terminal, most: int | None) -> None:
    """Neighbours that have the same fix share one line for it."""
    for code, alike in groupby(findings, lambda each: each.code):
        listed = list(alike)
        for fix, same in groupby(listed[:most], lambda each: each.fix):
            for each in (fixed := list(same)):
                path = source if each.path == "." else each.path
                out.say(f"{quote(path)} [{code.value}]: {each.problem}")
            out.say(f"Fix{f' for these {len(fixed):,}' * (len(fixed) > 1)}: {fix}", 2, "dim")
        if more := len(listed[most:]) if most else 0:
            out.say(f"... and {more:,} more of [{code.value}], which -v lists", 0, "dim")
