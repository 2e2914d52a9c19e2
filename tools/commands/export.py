"""The command `export`: the clean view as a plain folder, for machines without FUSE."""

import os
import sys
from argparse import Namespace

from tfrecordfs.index.base.text import count, quote
from tfrecordfs.index.storage.location import refuse_inside
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.terminal import Terminal
from tfrecordfs.tools.steps.exporter import Export
from tfrecordfs.tools.steps.indexing import open_dataset, summarise, update
from tfrecordfs.tools.steps.ledger import ledger_path


def export(args: Namespace, settings: Settings) -> None:
    dest = os.path.realpath(args.dest)
    with open_dataset(args.source, settings) as dataset:
        refuse_inside(dataset.tree.source, dest, "the export")
        found = update(dataset, settings)
        summarise(dataset, found, settings, sys.stdout)
        job = Export(dataset, found, settings, dest, args.copy)
        job.write(ledger_path(dataset.tree.source, dest))
    if not settings.quiet:
        _explain(job, dest)


def _explain(job: Export, dest: str) -> None:
    out = Terminal(sys.stdout)
    files, links = count(len(job.written), "file"), len(job.outputs) - len(job.written)
    out.say(
        f"Exported to {quote(dest)}: {files} written, and {count(links, 'link')} to the source."
    )
    out.say(
        "A plain folder can't hold unlisted files, so other files are listed, or left out "
        "(--other-files show|hide)."
    )
    for path in out.some(job.left_out, 5, 2, "file"):
        out.say(f"left out, as a glob for the shards would match it: {quote(path)}", 2)
    for path in out.some(job.removed, 5, 2, "file"):
        out.say(f"removed, as it has left the view: {quote(path)}", 2)
    out.say("Nothing checks these files on read: damage from now on will reach the reader.")
