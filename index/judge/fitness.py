"""What `check` finds besides losses: why a stock reader of the raw files would fail or be misled.

These findings need a look at every shard, so no other command works them out.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import chain

from tfrecordfs.index.base.paths import is_inside, split
from tfrecordfs.index.base.text import amount, count, quote
from tfrecordfs.index.storage.rows import Row

from . import names
from .findings import Code, Finding
from .roles import Role
from .series import Stale
from .sets import kin_of, purposes_of, set_of
from .verdicts import IF_MEANT, Verdicts

_ENCODINGS = {"none": "not compressed", "gzip": "gzip", "zlib": "zlib"}
_MOVE = "Move it out of the folder. If no glob of yours matches it, name it with --exclude."


def all_findings(verdicts: Verdicts, more: Iterable[Finding], allow_empty: bool) -> list[Finding]:
    """Those of the verdicts, of this module and `more`, in order, without any that are moot."""
    shards = list(verdicts.roles.shards())
    stale, identical = Stale(shards), [*_identical(shards)]
    fix = "Move the shards that you don't want out of the folder."
    every = [
        *(
            each
            for each in verdicts.findings
            if not (allow_empty and each.code == Code.EMPTY_SHARD)
        ),
        *(() if allow_empty else _no_records(verdicts)),
        *(
            Finding(Code.STALE_SERIES, path, f"It is {why}, and a glob would read it too.", fix)
            for path, why in stale.why.items()
        ),
        *chain(identical, _mixed_encodings(shards), _odd_shards(shards), _strays(verdicts), more),
    ]
    spare = {each.path for each in identical}
    failed = {each.path for each in every if each.code in (Code.DAMAGED, Code.UNFIT_SIDECAR)}
    distinct: dict[tuple[int, str], Finding] = {}
    for each in every:
        # Nobody is told to mend what is to be thrown away, or to move what has to be fetched again.
        is_moot = (
            (each.code in (Code.MISSING_SHARD, Code.DAMAGED) and each.path in stale)
            or (each.code == Code.MIXED_ENCODINGS and (each.path in stale or each.path in spare))
            or (each.code == Code.STRAY and any(each.path in e for e in (stale, spare, failed)))
        )
        if not is_moot:
            distinct.setdefault((list(Code).index(each.code), each.path), each)
    return [distinct[key] for key in sorted(distinct)]


def _no_records(verdicts: Verdicts) -> Iterator[Finding]:
    if not (verdicts.has_records or any(e.loss.skipped for e in verdicts.findings)):
        problem = "There are no TFRecord records here."
        if found := max(verdicts, key=lambda each: each.row.size, default=None):
            what = found.explanation.diagnosis or "an empty shard"
            problem += f" The largest file, {quote(found.path)}, is {what}."
        yield Finding(Code.NO_RECORDS, ".", problem, "Check the path and --exclude.")


def _odd_shards(shards: list[Row]) -> Iterator[Finding]:
    paths = {row.path for row in shards}
    for row in (row for row in shards if row.records):
        if row.members > 1:
            problem = (
                f"It is {row.members:,} compressed streams end to end, and TensorFlow may silently "
                "read only the first."
            )
            fix = "Write it again as one, with `tfrecordfs cat SHARD > NEW`."
            yield Finding(Code.SEVERAL_MEMBERS, row.path, problem, fix)
        if names.is_partial_download(row.path):
            problem = "It is named like an unfinished download."
            yield Finding(Code.STRAY, row.path, problem, "Finish the download, or delete it.")
        elif names.backed_up(row.path) in paths:
            problem = "It is named like a backup of a shard, and a glob would read it too."
            yield Finding(Code.STRAY, row.path, problem, "Move it out of the folder.")


def _identical(shards: list[Row]) -> Iterator[Finding]:
    """Not only within a set, since a glob also matches `train (1).tfrecord` or a backup."""

    def likeness(row: Row) -> Hashable:
        return row.map_blocks, split(row.path)[0], purposes_of(row.path)

    for group in _grouped((row for row in shards if row.records and not row.saved), likeness):
        first, *rest = sorted((row.path for row in group), key=lambda path: (len(path), path))
        problem = f"It has the same records as {quote(first)}, so they would be read twice."
        fix = "If it is a spare copy, delete it. If not, one of the two is wrong: fetch both again."
        yield from (Finding(Code.IDENTICAL_SHARDS, path, problem, fix) for path in rest)


def _mixed_encodings(shards: list[Row]) -> Iterator[Finding]:
    # A compressed shard that has lost its start can look plain, and it has its own finding.
    known = [row for row in shards if (row.records or row.is_empty_stream) and not row.headless]
    if len({row.outward_encoding for row in known}) < 2:
        return
    sets = _grouped(known, lambda row: set_of(names.without_compression(row.path)))
    # Two names of one length are alike by chance, but more are a set whose names differ by letters.
    lettered = (group for group in _grouped(known, lambda row: kin_of(row.path)) if group[2:])
    for group in chain(sets, lettered):
        voters = [row for row in group if row.records] or group
        usual = Counter(row.outward_encoding for row in voters).most_common(1)[0][0]
        others = count(sum(row.outward_encoding == usual for row in group), "other shard")
        for row in (row for row in group if row.outward_encoding != usual):
            problem = (
                f"It is {_ENCODINGS[row.outward_encoding]}, unlike {others} of its set "
                f"({_ENCODINGS[usual]}), and a reader takes only one encoding."
            )
            fix = f"Write it again with `tfrecordfs cat --encoding {usual} SHARD > NEW`."
            yield Finding(Code.MIXED_ENCODINGS, row.path, problem, fix)


def _strays(verdicts: Verdicts) -> Iterator[Finding]:
    """The strays and leftovers that a glob would match, and that a reader would stumble over."""
    roles, catalog = verdicts.roles, verdicts.catalog
    for path in catalog.without_records():
        role, row = roles.of(path), catalog.rows[path]
        if role not in (Role.STRAY, Role.LEFTOVER) or is_inside(path, roles.temporary_folders):
            continue
        reads_as_empty = (not row.size or row.inner == "empty") and role == Role.STRAY
        is_harmless = reads_as_empty or names.is_of_hadoop(path)
        if roles.matches_glob(path) and (names.is_partial_download(path) or not is_harmless):
            what = verdicts[path].explanation.diagnosis
            problem = f"It is not a shard, but {what}. A glob for the shards would match it."
            fix = _MOVE if role == Role.STRAY else "Delete it, once its writer has stopped."
            yield Finding(Code.STRAY, path, problem, fix, is_doubt=roles.is_doubtful_stray(path))
    for path in catalog.listing.folders.keys() - {""}:
        folder, name = split(path)
        several = [word for word, number in roles.first_words.get(folder, {}).items() if number > 1]
        if path in roles.temporary_folders:
            problem = "It is a writer's temporary folder, and a glob for the shards would match it."
            yield Finding(Code.STRAY, path, problem, "Delete it, once its writer has stopped.")
        elif folder in roles.shard_folders and names.matches_glob(name, several):
            problem = "It is a folder, and a glob for the shards beside it would match it."
            yield Finding(Code.STRAY, path, problem, _MOVE)


def against_count(verdicts: Verdicts, expected: int) -> Iterator[Finding]:
    if expected != (found := sum(row.records for row in verdicts.roles.shards())):
        problem = f"It has {count(found, 'valid record')}, and --expect-records is {expected:,}."
        fix = "Compare its shards with those of a good copy. `tfrecordfs report` counts each set."
        yield Finding(Code.WRONG_COUNT, ".", problem, fix)


def against_index(verdicts: Verdicts, published: Mapping[str, Row]) -> Iterator[Finding]:
    """`published` has the rows of a published index, by path."""
    catalog, context = verdicts.catalog, verdicts.context
    theirs = {p: row for p, row in published.items() if row.records and not names.is_log(p)}
    for path in (row.path for row in verdicts.roles.shards() if row.path not in published):
        fix = "Remove it, or publish the index again if it belongs here."
        yield Finding(Code.NOT_IN_INDEX, path, "The index has no such shard.", fix)
    for path, other in published.items():
        mine = catalog.unchecked.get(path)
        if mine and (path in theirs or verdicts.roles.is_data(path)):
            if (mine.size, mine.identity) != (other.size, other.identity):
                sizes = (f"{count(r.records, 'record')} in {amount(r.size)}" for r in (mine, other))
                problem = "It has other bytes than the index describes: {} here, and {} there."
                fix = "Copy it again from the dataset that the index was made of."
                yield Finding(Code.DIFFERS_FROM_INDEX, path, problem.format(*sizes), fix)
        elif path in theirs and verdicts.catalog.listing.is_whole and not context.is_excluded(path):
            problem, fix = "It is in the index, and is missing here.", f"Copy it again. {IF_MEANT}"
            if path not in catalog.failures:
                yield Finding(Code.MISSING_SHARD, path, problem, fix)


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> Iterable[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups.values()
