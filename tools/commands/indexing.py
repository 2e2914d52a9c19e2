"""The commands `index`, `report` and `publish`."""

import json
import os
import sys
from argparse import Namespace

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.text import amount, quote
from tfrecordfs.index.dataset import LiveDataset
from tfrecordfs.index.report import Report
from tfrecordfs.index.storage.publish import check_destination
from tfrecordfs.tools.common import open_dataset, say_age, summarise, update
from tfrecordfs.tools.output import render
from tfrecordfs.tools.settings import Settings


def index(args: Namespace, settings: Settings) -> None:
    with open_dataset(args.source, settings) as dataset:
        found = update(dataset, settings)
    if args.json:
        print(json.dumps(found.report.to_json()))
        found.report.enforce()
    else:
        summarise(found, settings, sys.stdout)


def report(args: Namespace, settings: Settings) -> None:
    if args.json and (args.damaged or args.null):
        raise UsageError(None, "--json and --damaged are different outputs", "Choose one.")
    with open_dataset(args.source, settings) as dataset:
        snapshot = update(dataset, settings)
    found = snapshot.report
    if args.json:
        print(json.dumps(found.to_json()))
    elif args.damaged or args.null:
        _print_damaged(found, args.null)
    else:
        render.full(found, out := render.Terminal(sys.stdout), args.all or settings.verbose)
        say_age(snapshot, settings, out)
    found.enforce()


def publish(args: Namespace, settings: Settings) -> None:
    with open_dataset(args.source, settings) as dataset:
        assert isinstance(dataset, LiveDataset)  # this command has no --frozen
        check_destination(args.dest, dataset.tree.source, dataset.store.folder)
        found = update(dataset, settings)
        summarise(found, settings, sys.stdout)
        size = dataset.publish(found.catalog, args.dest)
    if not settings.quiet:
        flags = f"--index {quote(args.dest)} --frozen"
        print(f"Published {amount(size)}. Give `tfrecordfs mount` these: {flags}")


def _print_damaged(found: Report, null: bool) -> None:
    for path in sorted({*(file.path for file in found.problems if file.damaged), *found.missing}):
        if null:
            sys.stdout.buffer.write(os.fsencode(path) + b"\0")
        else:
            print(path if path.isprintable() else quote(path))
