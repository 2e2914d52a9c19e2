"""The pending shards whose scans the judge can't do without.

A *pending* shard is one that a job has been allowed to start before. That is safe only if its scan
can change nothing but its own bytes, and can refuse the job only by a loss past the default limit.
An answer may bring up more, so the caller asks again until there is none.
"""

from collections.abc import Iterator

from tfrecordfs.index.base.paths import split
from tfrecordfs.index.judge import names
from tfrecordfs.index.judge.sets import set_of
from tfrecordfs.index.judge.sidecars import pairing
from tfrecordfs.index.judge.verdicts import Verdicts

from . import arrays
from .kinds import Kind, Kinds
from .refusals import LEAST_SCANNED, Refusals


def before_the_start(refusals: Refusals) -> set[str]:
    verdicts, kinds = refusals.verdicts, refusals.kinds
    if not (pending := {row.path for row in verdicts.catalog.pending()}):
        return set()
    return pending.intersection(_of_sets(verdicts, kinds)).union(
        _described(verdicts, kinds, pending), yardsticks(refusals), kinds.undecided & pending
    )


def yardsticks(refusals: Refusals) -> Iterator[str]:
    """A set with a loss needs one sound start of a shard, for its encoding and its records' size.

    While none turns up, ever more are asked for. Before a set is refused for the share that it has
    lost, a few more are, from all over it.
    """
    verdicts, guessed = refusals.verdicts, refusals.guessed_sets()
    lossy = {set_of(each.path) for each in verdicts.of_data if each.loss.may_be_records}
    for each in (each for each in verdicts.roles.sets if each.pending and each.name in lossy):
        rows = [row for row in map(verdicts.catalog.rows.get, each.paths) if row]
        pending = [row.path for row in rows if row.pending]
        if not any(row.records and not row.headless for row in rows):
            yield from pending[: max(1, each.scanned // 2)]
        elif each.name in guessed:
            wanted = LEAST_SCANNED - each.scanned
            yield from pending[:: -max(1, len(pending) // wanted)][:wanted]


def _of_sets(verdicts: Verdicts, kinds: Kinds) -> Iterator[str]:
    """Exact sets, those that an array may make exact, and those that a job may write again."""
    roles = verdicts.roles
    folders = {split(row.path)[0] for row in arrays.beside_shards(roles)}
    for each in roles.sets:
        is_exact = kinds.of(each.paths[0]).kind == Kind.EXACT and each.paths[0] not in kinds.named
        if is_exact or split(each.name)[0] in folders or roles.is_output(each.paths[0]):
            yield from each.paths


def _described(verdicts: Verdicts, kinds: Kinds, pending: set[str]) -> Iterator[str]:
    """Those that --exact names, and those whose sidecars may have to be corrected.

    Stand-ins keep TFDS's metadata true, unless a shard has lost its end. The sizes show that.
    """
    catalog = verdicts.catalog
    stems = set(map(pairing.stem_of, pairing.indexes_in(catalog)))
    for path in pending:
        if path in kinds.named or (stems and stems & names.stems_of(split(path)[1])):
            yield path
    for listed in verdicts.corrections.splits:
        size = sum(found.size for found in map(catalog.listing.files.get, listed.paths) if found)
        if not (listed.lengths and size == listed.size and kinds.keeps_counts(listed)):
            yield from pending.intersection(listed.paths)
