"""Says why a command may have failed, from what it was reading. We never see its error."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from tfrecordfs.index.base.helper import Helper
from tfrecordfs.index.base.paths import join
from tfrecordfs.index.base.process import JOB_SIGNALS
from tfrecordfs.index.base.text import quote, shorten
from tfrecordfs.index.content.sampling import Sampler
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.tools.output.render import in_a_line
from tfrecordfs.tools.steps.indexing import open_dataset
from tfrecordfs.vfs.view.trail import Trail

from .sources import Source

_SECONDS = 10
_HOLD, _ODD = "hold", "odd"  # what a look at the records can find
_CURES = {
    "none": "If the script sets no compression_type, add --encoding none.",
    "gzip": "If the script expects GZIP, add --encoding gzip.",
}


def likely_causes(source: Source, trail: Trail) -> Iterator[str]:
    """At most three lines, the likeliest first."""
    view, found = source.settings.view, _look(source, trail) if trail.shards else {}
    shard, stray = (
        quote(join(source.folder, e)) for e in (next(iter(trail.shards), ""), trail.stray)
    )
    if odd := found.get(_ODD):
        yield f"{odd}. If that is what failed, add --check-schema."
    if trail.stray and view.other_files in ("auto", "show"):
        yield (
            f"One of the last files that the command opened is {stray}, which is no shard. If its "
            "glob took that for one, add --other-files unlisted."
        )
    if trail.encoding:
        yield _about_encoding(shard, trail.encoding, view.encoding)
    if (hold := found.get(_HOLD)) and not odd:
        yield (
            f"The command was reading {shard}, whose records hold {hold}. If it can't parse some "
            "of them, --check-with drops those."
        )


def _about_encoding(shard: str, encoding: str, asked: str) -> str:
    how = "not compressed" if encoding == "none" else f"compressed with {encoding}"
    why = f", as --encoding {asked} asks" * (asked != "keep")
    cures = (cure for other, cure in _CURES.items() if other != encoding)
    left = f"The command may have left {shard} at its first read."
    return f"{left} That shard is {how}{why}. {' '.join(cures)}"


def _look(source: Source, trail: Trail) -> dict[str, str]:
    """A helper does it, which can be ended wherever it is. What it has found by then counts."""

    def cut_short() -> None:
        signal.sigtimedwait(JOB_SIGNALS, _SECONDS)  # `supervise` has blocked them
        helper.kill()

    found: dict[str, str] = {}
    # Whatever goes wrong here must not take the place of the command's own exit code.
    with suppress(Exception), closing(Helper()) as helper:
        threading.Thread(target=cut_short, daemon=True).start()
        helper.send(_look_in_helper, os.getcwd(), source, trail, emits=True)
        helper.receive(found.update)
    return found


def _look_in_helper(
    emit: Callable[[dict[str, str]], None], cwd: str, source: Source, trail: Trail
) -> None:
    os.chdir(cwd)
    with open_dataset(source.path, source.settings) as dataset:
        rows = dataset.as_indexed([*trail.shards, *trail.fellows])
        sampler = Sampler(dataset.tree, dataset.map_block)
        paths = dict.fromkeys([trail.shards[0], *trail.fellows])
        if not (schema := sampler.schema_of(filter(None, map(rows.get, paths)))):
            return
        emit({_HOLD: shorten(in_a_line(schema), 300)})
        for row in filter(None, map(rows.get, trail.shards)):
            if set_of(row.path) == set_of(trail.shards[0]):
                if odd := sampler.first_odd_record(row, schema):
                    shard = quote(join(source.folder, row.path))
                    where = f"The command was reading {shard}, whose record {odd[0]}"
                    emit({_ODD: f"{where} differs from a sample of its set: {odd[1]}"})
                    return
