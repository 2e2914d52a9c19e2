"""Chooses the files that can be taken for shards before their scan, so that a job can start.

A file is presumed to be a shard if its fellows start like one, and the listing shows nothing odd
about it. Whether the judge can then do without its scan is for `judge.kinds.awaited` to say.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tfrecordfs.index.judge import names
from tfrecordfs.index.judge.sets import set_of, shape_of
from tfrecordfs.index.sources.listing import Listing
from tfrecordfs.index.sources.tree import Tree
from tfrecordfs.index.storage.rows import Row

from .jobs import ScanJob
from .no_records import STARTS_AS_A_SHARD, at_a_glance

# A file may be a failed copy if it has fewer bytes than this, or so many times fewer than is usual.
_TINY, _ODD = 1024, 16
_GLANCES = 3  # at each group of fellows


def presumed_among(jobs: Iterable[ScanJob], listing: Listing, tree: Tree) -> Iterator[Row]:
    """Files with other owners or modes are no fellows, since they may be unreadable."""
    groups = defaultdict[object, list[ScanJob]](list)
    for job in filter(_is_unremarkable, jobs):
        found, has_name = listing.files[job.path], names.is_shard_name(job.path)
        name = shape_of(job.path) if has_name else set_of(job.path)
        groups[name, found.mode, found.uid, found.gid].append(job)
    for fellows in groups.values():
        least = max(_TINY, sum(job.size for job in fellows) / len(fellows) / _ODD)
        paths = [job.path for job in fellows if job.size >= least]
        if paths[1:] or (paths and names.is_shard_name(paths[0])):
            if any(at_a_glance(tree, p).content in STARTS_AS_A_SHARD for p in paths[:_GLANCES]):
                for path in paths:
                    found = listing.files[path]
                    yield Row(path, found.size, found.mtime, "shard", pending=True)


def _is_unremarkable(job: ScanJob) -> bool:
    """What the index knows of a file must give no cause to expect damage, or moved records."""
    path, old = job.path, job.before
    if job.fresh or (old and not (old.is_whole and job.size >= old.size)):
        return False
    if names.is_log(path) or names.may_be_saved(path) or names.is_partial_download(path):
        return False
    return shape_of(path) != "#"  # a number or a hash alone may name anything
