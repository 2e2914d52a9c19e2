"""The command `repair`: puts the original bytes of damaged shards back."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import Literal, NamedTuple

from tfrecordfs.index.base.errors import Error, LossError, UsageError, cause_of
from tfrecordfs.index.base.text import amount, count, quote, some_names
from tfrecordfs.index.judge.names import is_draft
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.repair.copies import Replica
from tfrecordfs.index.repair.planning import Plan, Planner
from tfrecordfs.index.repair.replacing import (
    Originals,
    Replacer,
    require_replaceable,
    sole_repairer,
)
from tfrecordfs.index.repair.targets import names_on_the_way, on_any_mount
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.progress import Meter
from tfrecordfs.tools.output.terminal import Terminal, tell
from tfrecordfs.tools.steps.indexing import open_dataset, update

_MOST_SHOWN = 20  # of the shards that can't be repaired
_ONLY_REMOVES = (
    "{}: the repair only takes out {} that the copy does not have. If that copy was itself cleaned "
    "of damage, as an export is, those bytes were records, and you should keep the original."
)
_IS_SHORT = (
    "{}: the copy has only {}, far fewer than the other shards of its set. If it was cut short "
    "between two records, the rest are lost, and no report will show that."
)
_IS_LINKED_TO = (
    "{} is a link to it that was not repaired, and would get its records; "
    "repair or remove that link first"
)


class _Outcome(NamedTuple):
    """Of one shard. The fields are public, as those of the JSON."""

    path: str
    state: Literal["repaired", "improved", "damaged", "failed"]
    records: int  # that it has now
    records_back: int = 0
    used: tuple[str, ...] = ()
    passed_over: dict[str, str] = {}  # noqa: RUF012
    problem: str = ""
    original: str | None = None
    used_index: bool = False

    @property
    def is_written(self) -> bool:
        return self.state in ("repaired", "improved")


def repair(args: Namespace, settings: Settings) -> None:
    folders = settings.given.get("from_", ())
    replicas = [Replica(folder, "--from", settings.given.get("jobs")) for folder in folders]
    settings = settings.without_stores().as_raw_files().but(rescan=not args.quick)
    out = Terminal(sys.stdout)
    is_text = not (args.json or settings.quiet)
    outcomes, hopeless, most = [], 0, sys.maxsize if settings.verbose else _MOST_SHOWN
    with open_dataset(args.source, settings) as dataset:
        tree = dataset.tree
        if single := next((each for each in replicas if each.is_one_file and not tree.only), None):
            advice = "Give --from a folder, or give the one shard as the source."
            raise UsageError(single.path, "this is one file, and the source is a folder", advice)
        originals = Originals(tree, settings.given.get("keep"))
        with nullcontext() if args.dry_run else sole_repairer(tree, originals) as replacer:
            planner = Planner(dataset, found := update(dataset, settings), replicas)
            if replacer:
                paths = [*planner.targets.damaged, *filter(is_draft, found.catalog.rows)]
                replacer.begin(path for path in paths if not planner.is_in_a_copy(path))
            for outcome in _repair_each(tree, found, planner, replacer, settings.quiet):
                outcomes.append(outcome)
                hopeless += outcome.state == "damaged"
                if is_text and (outcome.state != "damaged" or hopeless <= most):
                    _say_outcome(outcome, args.dry_run, out)
        doubts = dict(planner.targets.doubts())
    outcomes.sort(key=lambda each: each.path)
    if args.json:
        shards = [each._asdict() for each in outcomes]
        rest = {"dry_run": args.dry_run, "originals": originals.folder, "doubts": doubts}
        print(json.dumps({"format": 1, "source": tree.source, "shards": shards, **rest}))
    elif is_text:
        if hopeless > most:
            out.say(f"... and {hopeless - most:,} more can't be repaired, which -v lists")
        for path in out.some([*doubts], None if settings.verbose else 10, 0, "such shard"):
            out.say(
                f"{quote(path)}: left alone; {doubts[path]}. If that is right, copy it by hand."
            )
        for line in _closing_lines(outcomes, originals, args.dry_run):
            out.say(line)
    _require_whole(found, outcomes, args.dry_run)


def _repair_each(
    tree: Tree, found: Snapshot, planner: Planner, replacer: Replacer | None, quiet: bool
) -> Iterator[_Outcome]:
    """A shard may be a symlink to another, and then gets whatever the other is given.

    That is right if records survive, which show the two to be one shard. If none do, they may be
    two failed downloads that a cache has joined. So such a link gets a file of its own first.
    """
    ways = {path: names_on_the_way(tree, path) for path in planner.targets.damaged}
    with_records = {path for path, row in found.catalog.rows.items() if row.records}
    written: set[str] = set()
    needed_by: dict[object, str] = {}  # for a name: a link to it that has no records of its own
    for other in planner.targets.other_links(ways.keys() - with_records):
        needed_by |= {on_any_mount(tree, each): other for each in names_on_the_way(tree, other)[1:]}

    def turn(path: str) -> tuple[int, bool]:
        """Of two paths to one name, the one that a copy has comes first."""
        links = len(ways[path])
        return links if path in with_records else -links, not planner.targets.has_copy(path)

    for path in sorted(ways, key=turn):
        name, *further = ways[path]
        if not written.isdisjoint(ways[path]):
            continue
        with planner.plan(path) as plan:
            if plan.result and (link := needed_by.get(on_any_mount(tree, name))):
                problem = _IS_LINKED_TO.format(quote(link))
                outcome = _predicted(plan._replace(result=None, problem=problem))
            else:
                outcome = _carry_out(plan, tree, planner, replacer, quiet)
        if outcome.is_written:
            written.add(name)
        elif path not in with_records:
            needed_by |= {on_any_mount(tree, each): path for each in further}
        yield outcome


def _predicted(plan: Plan) -> _Outcome:
    found = _Outcome(plan.path, "damaged", plan.records, 0, (), plan.passed_over, plan.problem)
    if not plan.result:
        return found
    return found._replace(
        state="repaired" if plan.result.is_whole else "improved",
        records=len(plan.result.keys),
        records_back=plan.gain,
        used=tuple(plan.used),
        used_index=plan.is_restored,
    )


def _carry_out(
    plan: Plan, tree: Tree, planner: Planner, replacer: Replacer | None, quiet: bool
) -> _Outcome:
    """With no `replacer`, it is a dry run."""
    if not plan.result:
        return _predicted(plan)
    size, kept = plan.result.data.size, None
    with closing(Meter(quiet)) as meter:
        try:
            require_replaceable(tree, plan)
            if replacer:
                model = planner.model_for(plan.path)
                kept = replacer.replace(plan, model, lambda done: meter("repairing", done, size))
        except OSError as error:
            unchanged = _predicted(plan._replace(result=None))
            return unchanged._replace(state="failed", problem=cause_of(error))
    if plan.removed:
        tell(_ONLY_REMOVES.format(quote(plan.path), amount(plan.removed)))
    if plan.is_short:
        tell(_IS_SHORT.format(quote(plan.path), count(len(plan.result.keys), "record")))
    return _predicted(plan)._replace(original=kept)


def _say_outcome(outcome: _Outcome, is_plan: bool, out: Terminal) -> None:
    back = f"which brings back {count(outcome.records_back, 'record')}"
    used = [*["the index"] * outcome.used_index, *map(quote, outcome.used)]
    how = f"from {' and '.join(used)}, {back}"
    why = f": {outcome.problem}" if outcome.problem else " with no copy" * (not outcome.passed_over)
    state = {
        "repaired": f"{'would be ' * is_plan}repaired {how}",
        "improved": f"{'would be ' * is_plan}partly repaired {how}; the rest needs another copy",
        "damaged": f"can't be repaired{why}",
        "failed": f"can't be written: {outcome.problem}",
    }[outcome.state]
    style = None if outcome.state == "repaired" else "yellow"
    out.say(f"{quote(outcome.path)}: {state}.", style=style)
    for name, why in outcome.passed_over.items():
        out.say(f"{quote(name)} is not used: {why}.", 2)


def _closing_lines(outcomes: list[_Outcome], originals: Originals, is_plan: bool) -> Iterator[str]:
    written = [each for each in outcomes if each.is_written]
    shards = count(len(written), "shard")
    records = count(sum(each.records_back for each in written), "record")
    if not outcomes:
        yield "No damage was found, so there is nothing to repair."
    elif is_plan and written:
        yield f"Nothing was changed. A repair would write {shards}, and bring back {records}."
        yield f"It would keep the damaged originals under {quote(originals.parent)}"
    elif written:
        yield f"Wrote {shards}, and brought back {records}."
        if any(each.original for each in written) and originals.folder:
            yield f"The damaged originals are kept in {quote(originals.folder)}"
        yield "If the source has a published index, publish it again. If it is mounted, reload it."


def _require_whole(found: Snapshot, outcomes: list[_Outcome], is_plan: bool) -> None:
    report = found.report
    if failed := [each for each in outcomes if each.state == "failed"]:
        cause = f"{some_names([each.path for each in failed])} can't be written"
        advice = "Nothing is lost. Put that right, and run the command again."
        raise Error(report.source, f"{cause} ({failed[0].problem})", advice)
    left = [each.path for each in outcomes if each.state != "repaired"]
    if left := [*left, *(each.path for each in report.verdicts.shortfalls)]:
        cause = f"damage {'would remain' if is_plan else 'remains'} in {some_names(left)}"
        advice = "Give --from another folder with the same tree, or fetch those shards again."
        raise LossError(report.source, cause, advice)
    if more := report.totals.missing_shards - len(report.missing):
        cause = f"{count(more, 'more shard')} of a series are missing than one run takes on"
        raise LossError(report.source, cause, "Run the command again.")
    if not (report.totals.records or outcomes):
        advice = "Check the path. To fill an empty folder, copy the dataset into it."
        raise LossError(report.source, "there are no TFRecord records here", advice)
