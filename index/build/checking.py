"""Decides which shards need their content checks, and in how many rounds. One thread."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tfrecordfs.index.catalog import Failure
from tfrecordfs.index.content import schema
from tfrecordfs.index.content.schema import Schema
from tfrecordfs.index.judge.names import is_log
from tfrecordfs.index.storage.rows import CheckResult, Row

from .jobs import CheckJob, Job, ScanJob
from .schedule import Result

RunJobs = Callable[[str, Sequence[Job]], dict[str, Result]]  # given a label for the progress bar


class Checking:
    def __init__(self, rows: Iterable[Row], stored: Mapping[str, CheckResult]) -> None:
        self._shards = {row.path: row for row in rows if _is_checked(row)}
        known = filter(None, map(stored.get, self._shards))
        self.results = {e.path: e for e in known if e.basis == self._shards[e.path].identity}
        self.rescanned: dict[str, Result] = {}  # for shards that were not as their rows said

    def unchecked(self) -> list[Row]:
        return [row for path, row in self._shards.items() if path not in self.results]

    def forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.results.pop(path, None)

    def finish(self, run: RunJobs) -> None:
        """A round of checks may change the schemas, and then some shards need another."""
        while True:
            schemas = schema.learn(self.results.values())
            outdated = (p for p, e in self.results.items() if not schema.is_current(e, schemas))
            if not (due := self.unchecked() or [self._shards[path] for path in outdated]):
                return
            self.check(due, schemas, run)

    def check(self, rows: list[Row], schemas: Mapping[str, Schema], run: RunJobs) -> None:
        """A check may be the first read of a shard since its scan, and the first to meet damage.

        So a shard whose check fails is scanned again, and then checked once more.
        """
        failed = [self._shards.pop(path) for path in self._try(rows, schemas, run)]
        again = run("scanning", [ScanJob(row.path, row.size, row, fresh=True) for row in failed])
        rows = [row for row in again.values() if isinstance(row, Row) and _is_checked(row)]
        self.rescanned |= again | self._try(rows, schemas, run)
        self._shards |= {row.path: row for row in rows if row.path in self.results}

    def _try(
        self, rows: list[Row], schemas: Mapping[str, Schema], run: RunJobs
    ) -> dict[str, Failure]:
        jobs = [CheckJob(r.path, r.size, r, schema.rules_for(r.path, schemas)) for r in rows]
        failures = {}
        for path, found in run("checking", jobs).items():
            self.results.pop(path, None)
            if isinstance(found, CheckResult):
                self.results[path] = found
            elif isinstance(found, Failure):
                failures[path] = found
        return failures


def _is_checked(row: Row) -> bool:
    """Whether content checks apply. Saved datasets and logs hold no Examples."""
    return row.kind == "shard" and not (row.saved or is_log(row.path))
