"""The commands `index`, `report` and `publish`."""

import json
import os
import sys
from argparse import Namespace
from contextlib import closing

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.text import amount, quote
from tfrecordfs.index.report import Report
from tfrecordfs.tools.common import index_options, indexed, open_dataset, summarise, update
from tfrecordfs.tools.output import render


def index(args: Namespace) -> None:
    with indexed(args) as found:
        if args.json:
            _print_json(found.report)
            found.report.enforce()
        else:
            summarise(found, args, sys.stdout)


def report(args: Namespace) -> None:
    if args.json and (args.damaged or args.null):
        raise UsageError(None, "--json and --damaged are different outputs", "Choose one.")
    with indexed(args) as found:
        if args.json:
            _print_json(found.report)
        elif args.damaged or args.null:
            _print_damaged(found.report, args.null)
        else:
            render.full(found.report, render.Terminal(sys.stdout), args.all or args.verbose)
        found.report.enforce()


def publish(args: Namespace) -> None:
    from tfrecordfs.index.storage import publish

    with closing(open_dataset(args.source, index_options(args))) as dataset:
        publish.check_destination(dataset, args.dest)
        found = update(dataset, args.quiet)
        summarise(found, args, sys.stdout)
        size = publish.publish(dataset, found.catalog, args.dest)
    if not args.quiet:
        print(f"Published {amount(size)}. Mount with: --index {quote(args.dest)} --frozen")


def _print_json(found: Report) -> None:
    print(json.dumps(found.to_json()))


def _print_damaged(found: Report, null: bool) -> None:
    for path in sorted({*(file.path for file in found.problems if file.damaged), *found.missing}):
        if null:
            sys.stdout.buffer.write(os.fsencode(path) + b"\0")
        else:
            print(path if path.isprintable() else quote(path))
