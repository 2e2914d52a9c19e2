"""The sources of one `run`: where they lie, what the options mean for each, and their indexing.

Several sources are named by their paths from the folder above them all, as in `wiki/part-0`. That
goes for globs, for the receipt, and for their places in a folder that an option gives.
"""

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import permutations
from typing import NamedTuple

from tfrecordfs.index.base.errors import UsageError
from tfrecordfs.index.base.paths import join, refuse_url, within
from tfrecordfs.index.base.text import quote
from tfrecordfs.index.dataset import Dataset
from tfrecordfs.index.judging import Snapshot
from tfrecordfs.index.together import Member, Together
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.progress import Meter
from tfrecordfs.tools.steps.indexing import require_matches, update

MOST_SOURCES = 32  # each has a daemon of its own
PATIENCE = 5.0  # seconds; a job does not wait for a longer scan
LEAST_PATIENCE = 1.5  # for each of many sources


class Source(NamedTuple):
    path: str  # as it was given
    folder: str  # the way from the top to its own folder; "" if it is the only source
    settings: Settings


class Sources(NamedTuple):
    top: str  # the real path of the only source, or of the folder above them all
    each: list[Source]
    settings: Settings  # as they were given

    @classmethod
    def of(cls, paths: Sequence[str], settings: Settings) -> "Sources":
        if settings.in_place and settings.at:
            raise UsageError(None, "--in-place and --at are different places", "Choose one.")
        if len(paths) == 1:
            return cls(os.path.realpath(paths[0]), [Source(paths[0], "", settings)], settings)
        places = [_place_of(path) for path in _checked(paths, settings)]
        top = os.path.commonpath([folder for folder, _ in places])
        found = []
        for path, (folder, name) in zip(paths, places, strict=True):
            way = folder.removeprefix(top).strip("/")
            found.append(Source(path, way, _for_one(settings, way, name)))
        return cls(top, found, settings)

    @property
    def patience(self) -> float | None:
        """None if an option asks for something that only a whole scan can give."""
        options = self.settings.index_options()
        asks = options.checks, options.rescan, options.accept_changes, options.scheduler
        if any(asks) or options.max_loss is not None:
            return None
        return max(PATIENCE / len(self.each), LEAST_PATIENCE)

    def update(self, datasets: Sequence[Dataset]) -> tuple[list[Snapshot], Snapshot | None]:
        """The verdicts on each, and if there are several, on all together."""
        if len(datasets) == 1:
            return [update(datasets[0], self.settings)], None

        def updated(folder: str, dataset: Dataset) -> Member:
            with closing(Meter(quiet := self.settings.quiet)) as meter:
                return Member(folder, dataset, dataset.update(None if quiet else meter))

        members = [*map(updated, (each.folder for each in self.each), datasets)]
        while (together := Together(self.top, members)).found.awaited:
            for number, (folder, dataset, _) in enumerate(members):
                if more := together.awaited(members[number]):
                    more.update(dataset.options.awaited)
                    dataset.options = dataset.options._replace(awaited=more, patience=0)
                    members[number] = updated(folder, dataset)
        catalogs = [together.found.catalog, *(each.found.catalog for each in members)]
        require_matches(self.settings.given.get("exact", ()), self.top, catalogs)
        return [
            each.dataset.tied(each.found, together.ties(each)) for each in members
        ], together.found


def _checked(paths: Sequence[str], settings: Settings) -> Sequence[str]:
    for path in paths:
        refuse_url(path)
    instead = "Give the folder that holds them."
    if len(paths) > MOST_SOURCES:
        raise UsageError(None, f"`run` takes at most {MOST_SOURCES} sources", instead)
    if not settings.in_place:
        advice = "Add it, or give the folder that holds them."
        raise UsageError(None, "several sources need --in-place", advice)
    if settings.metrics:
        raise UsageError(None, "--metrics is for one source", instead)
    for inner, outer in permutations(paths, 2):
        if within(os.path.realpath(inner), os.path.realpath(outer)):
            raise UsageError(inner, f"the source {quote(outer)} covers this too", "Leave it out.")
    return paths


def _place_of(path: str) -> tuple[str, str]:
    """A source's real folder, and its name if it is a single file."""
    if os.path.isfile(path):
        return os.path.realpath(os.path.dirname(path)), os.path.basename(path)
    return os.path.realpath(path), ""


def _for_one(settings: Settings, folder: str, name: str) -> Settings:
    def below(path: str, way: str = folder) -> str:
        return os.path.join(path, way)

    def from_its_folder(glob: str) -> list[str]:
        path = glob.removeprefix("./").strip("/")
        if not (folder and within(path, folder)):
            return [glob]
        return [glob, path.removeprefix(folder) or "*"]

    given = settings.given
    changes: dict[str, object] = {
        option: [each for glob in given[option] for each in from_its_folder(glob)]
        for option in given.keys() & {"exclude", "exact", "allow_loss"}
    }
    if replicas := given.get("replica"):
        changes["replica"] = [*map(below, replicas)]
    if index := given.get("index"):
        changes["index"] = below(index, join(folder, name))
    if writes := given.get("writes"):
        changes["writes"] = below(writes)
    return settings.but(is_one_of_several=True, **changes)
