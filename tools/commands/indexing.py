"""The commands `index`, `report` and `publish`."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from itertools import islice

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.content.sampling import Sampler
from tfrecordfs.index.content.schema import Schema
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judge.sets import label_of
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.live import LiveDataset
from tfrecordfs.index.report import Report
from tfrecordfs.index.sources.tree import unusable_source
from tfrecordfs.index.storage.publish import check_destination
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output import render
from tfrecordfs.tools.output.terminal import Terminal
from tfrecordfs.tools.steps.indexing import (
    command_for,
    describe,
    enforce_given_limits,
    open_dataset,
    repair_command,
    say_age,
    summarise,
    update,
)


def index(args: Namespace, settings: Settings) -> None:
    with open_dataset(args.source, settings) as dataset:
        found = update(dataset, settings)
        if args.json:
            print(json.dumps(found.report.to_json()))
        else:
            describe(dataset, found, settings, sys.stdout)
        enforce_given_limits(found)


def report(args: Namespace, settings: Settings) -> None:
    if args.json and (args.damaged or args.null):
        raise UsageError(None, "--json and --damaged are different outputs", "Choose one.")
    source, only = _one_source(args.source)
    with open_dataset(source, settings) as dataset:
        snapshot = update(dataset, settings, only)
        is_list = args.damaged or args.null
        gains = {} if is_list else _repairable(dataset, snapshot, settings)
        if not (is_list or args.json):
            everything, sample = args.all or settings.verbose, _sampling(dataset, snapshot)
            render.full(snapshot.report, Terminal(sys.stdout), everything, sample)
    found = snapshot.report
    if args.json:
        listed = [{"path": path, "records": number} for path, number in gains.items()]
        print(json.dumps({**found.to_json(), "repairable": listed}))
    elif is_list:
        _print_damaged(found, args.null)
    else:
        (out := Terminal(sys.stdout)).write()
        say_age(snapshot, dataset.options, out)
        if gains:
            records, shards = sum(gains.values()), count(len(gains), "shard")
            gain = f"bring back {count(records, 'record')}, in {shards}"
            purpose = (
                f"A repair with the replicas would {gain if records else f'make {shards} whole'}"
            )
            out.offer(purpose, repair_command(source, settings))
    enforce_given_limits(snapshot)
    if found.totals.records and not (args.json or is_list or settings.quiet or found.refusal):
        purpose = "Next, put this in front of your training command"
        out.offer(purpose, command_for("run --in-place", source, settings, "--"))


def _sampling(dataset: Dataset, found: Snapshot) -> Callable[[str], Schema | None]:
    """For the name of a set in the report: what the first records of its first shard hold."""
    sampler, rows = Sampler(dataset.tree, dataset.map_block), found.catalog.rows
    sets = {label_of(each.name, each.paths): each.paths for each in found.roles.sets}

    def sample(name: str) -> Schema | None:
        shards = (row for row in map(rows.get, sets[name]) if row and row.records and not row.saved)
        return sampler.schema_of(islice(shards, 1))

    return sample


def _repairable(dataset: Dataset, found: Snapshot, settings: Settings) -> dict[str, int]:
    """How many records `repair` would bring back from --replica, for each shard that it writes."""
    if not (settings.view.replicas and found.report.damaged_paths()):
        return {}
    from tfrecordfs.index.repair.copies import Replica
    from tfrecordfs.index.repair.planning import Planner

    replicas = [Replica(path, "--replica", dataset.options.jobs) for path in settings.view.replicas]
    planner, gains = Planner(dataset, found, replicas), {}
    for path in planner.targets.damaged:
        with planner.plan(path) as plan:
            if plan.result:
                gains[path] = plan.gain
    return gains


def _one_source(paths: list[str]) -> tuple[str, list[str] | None]:
    """For several paths: the folder that holds them all, and their files' paths in it."""
    if len(paths) == 1:
        return paths[0], None
    files = []
    for path in paths:
        try:
            os.lstat(path)
        except OSError as error:
            raise unusable_source(path, error) from None
        if os.path.isdir(path):
            files += [os.path.join(f, name) for f, _, names in os.walk(path) for name in names]
        else:
            files.append(path)
    top = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    shown = top if os.path.isabs(paths[0]) else os.path.relpath(top)
    return shown, sorted({os.path.relpath(path, top) for path in files})


def publish(args: Namespace, settings: Settings) -> None:
    with open_dataset(args.source, settings) as dataset:
        assert isinstance(dataset, LiveDataset)  # this command has no --frozen
        check_destination(args.dest, dataset.tree.source, dataset.store.folder)
        found = update(dataset, settings)
        summarise(dataset, found, settings, sys.stdout)
        size = dataset.publish(found.catalog, args.dest)
    if not settings.quiet:
        flags = f"--index {quote(args.dest)} --frozen"
        Terminal(sys.stdout).offer(
            f"Published {amount(size)}. To use it, add this to `run` or `mount`", flags
        )


def _print_damaged(found: Report, null: bool) -> None:
    for path in found.damaged_paths():
        if null:
            sys.stdout.buffer.write(os.fsencode(path) + b"\0")
        else:
            print(path if path.isprintable() else quote(path))
