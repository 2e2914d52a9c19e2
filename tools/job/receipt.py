"""The file that --receipt names. Ranks that run at the same time may all name one.

Each holds a shared lock on its first byte for as long as it runs. So a rank that finds no such lock
takes the file for an earlier job's, and starts it afresh, unless the launcher's numbers show that
it has only come late. Any other adds to what is there, under a lock on the second byte.
"""

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import IO, Any

from tfrecordfs.index.base.errors import Error, UsageError, cause_of

Facts = dict[str, Any]

_STREAM = re.compile(r"/dev/(std|fd/)|/proc/")
_JSON_OR_EMPTY = re.compile(rb'\Z|\s*\{\s*["}]')
_RUNNING, _WRITING = range(2)
_ADDED_UP = ("bytes_served", "bytes_in_process", "healed_reads", "failed_reads", "outages")
_COUNTED_ONCE = ("dropped_records", "substituted_records", "restored_records")
_LEFT_BY_ALL = ("unscanned_shards", "unscanned_bytes")
_OF_A_FILE = ("lost_records", "lost_bytes", "stand_ins", "restored_records")
# The variables in which launchers give a rank its number, and the number of ranks.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}
_THE_FIRST = ("exit_code", "command_exit_code", "error", "log")


class Receipt:
    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._rank = f"{os.uname().nodename}:{os.getpid()}:{os.urandom(4).hex()}"
        name = next(filter(os.environ.get, _LAUNCHERS), "")
        self._number, self._count = map(_number_in, (name, _LAUNCHERS.get(name, "")))
        self._file: IO[str] | None = None
        self._is_stream = bool(_STREAM.match(self._path)) or (
            os.path.exists(path) and not os.path.isfile(path)
        )
        with self._errors():
            self._file = open(path, "a") if self._is_stream else None  # noqa: SIM115

    def write(self, facts: Facts, stand_ins: Iterable[Facts]) -> None:
        """A stream gets only the last version."""
        facts = {
            **facts,
            "rank": self._rank,
            "rank_number": self._number,
            "rank_count": self._count,
        }
        with self._errors():
            if self._is_stream:
                if facts["ended"] and self._file:
                    _dump(facts, stand_ins, self._file)
                return
            with self._locked() as file:
                if others := [each for each in _ranks_in(file) if each["rank"] != self._rank]:
                    facts = _together([*others, {**facts, "substitutions": list(stand_ins)}])
                    stand_ins = facts.pop("substitutions")
                file.truncate(0)
                _dump(facts, stand_ins, file)

    @contextmanager
    def _locked(self) -> Iterator[IO[str]]:
        """The file is opened anew if the command has cleared the folder that it is in."""
        is_new, is_first = True, not self._file
        with suppress(FileNotFoundError):
            is_new = not (self._file and os.path.samefile(self._file.fileno(), self._path))
        if is_new or not self._file:
            if self._file:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._file = open(self._path, "a+", errors="replace")  # noqa: SIM115
        _lock(file := self._file, _WRITING, fcntl.LOCK_EX)
        try:
            if is_new:
                if not _JSON_OR_EMPTY.match(os.pread(file.fileno(), 64, 0)):
                    cause = "this file is no receipt, and would be overwritten"
                    raise UsageError(self._path, cause, "Give --receipt another name.")
                is_alone = is_first and _lock(file, _RUNNING, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if is_alone and not self._is_missing_from(_ranks_in(file)):
                    file.truncate(0)
            _lock(file, _RUNNING, fcntl.LOCK_SH)  # each time, since a scan of the file gives it up
            yield file
        finally:
            _lock(file, _WRITING, fcntl.LOCK_UN)

    def _is_missing_from(self, ranks: list[Facts]) -> bool:
        """Whether these are other ranks of our job, such as one that has failed at its start."""
        return self._number is not None and all(
            each.get("rank_number") not in (None, self._number)
            and each["rank_count"] == self._count
            for each in ranks
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "Give --receipt a file in a folder that you can write to."
            raise Error(self._path, f"can't write the receipt: {cause_of(error)}", advice) from None


def _number_in(variable: str) -> int | None:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else None


def _lock(file: IO[str], byte: int, how: int) -> bool:
    """False if another process has it. Storage with no locks lets everyone have them all."""
    try:
        fcntl.lockf(file, how, 1, byte)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def _ranks_in(file: IO[str]) -> list[Facts]:
    file.seek(0)
    with suppress(ValueError):  # it is empty, or a kill has cut it
        found = json.load(file)
        return [each for each in found.get("ranks", [found]) if "rank" in each]
    return []


def _together(ranks: list[Facts]) -> Facts:
    """A receipt for the whole job, with that of each rank in it."""
    ranks = sorted(ranks, key=lambda each: (each["started"], each["rank"]))
    own, ranks = ranks, [_with_finds_of_others(each, ranks) for each in ranks]
    sources = set(map(_sources_of, ranks))

    def every(name: str) -> list[Any]:
        return [each[name] for each in ranks]

    def once(pick: Callable[[Iterable[int]], int], value: Callable[[Facts], int]) -> int:
        """The ranks that read one source may all meet the same damaged record."""
        return sum(pick(value(e) for e in ranks if _sources_of(e) == each) for each in sources)

    def named(rank: Facts, shard: str) -> str:
        return os.path.join(rank["source"], shard) if len(sources) > 1 else shard

    has_ended = all(every("ended"))
    indexed = [each for each in ranks if each["totals"]] or ranks
    alike = [each for each in indexed if _sources_of(each) == _sources_of(indexed[0])]
    facts: Facts = min(alike, key=itemgetter("unscanned_shards")) | {
        "rank": None,
        "rank_number": None,
    }
    facts |= {name: once(min, itemgetter(name)) for name in _LEFT_BY_ALL}
    facts |= {name: sum(every(name)) for name in _ADDED_UP}
    facts |= {name: once(max, itemgetter(name)) for name in _COUNTED_ONCE}
    for name in _THE_FIRST:  # the job has not succeeded until every rank has
        facts[name] = next(filter(None, every(name)), facts[name] if has_ended else None)
    facts |= {"started": min(every("started")), "complete": all(every("complete"))}
    facts["ended"] = max(every("ended")) if has_ended else None
    facts["exact_failures"] = sorted({named(e, s) for e in ranks for s in e["exact_failures"]})
    pairs = ((named(e, s), n) for e in ranks for s, n in e["dropped_by_shard"].items())
    facts["dropped_by_shard"] = dropped = dict(sorted(pairs))  # a shard's largest count comes last
    at_the_start = once(min, lambda e: e["dropped_records"] - sum(e["dropped_by_shard"].values()))
    facts["dropped_records"] = max(facts["dropped_records"], at_the_start + sum(dropped.values()))
    renamed = (s | {"shard": named(e, s["shard"])} for e in ranks for s in e["substitutions"])
    stand_ins = {(each["shard"], each["record"]): each for each in renamed}
    facts["substituted_records"] = max(facts["substituted_records"], len(stand_ins))
    return facts | {"ranks": own, "substitutions": [stand_ins[key] for key in sorted(stand_ins)]}


def _with_finds_of_others(rank: Facts, ranks: list[Facts]) -> Facts:
    """With the losses in those shards that it has not scanned, and a rank on another host has."""
    alike = [each for each in ranks if _sources_of(each) == _sources_of(rank)]
    known = {each["path"] for each in rank["losses"]}
    known.update(path for each in alike for path in each["dropped_by_shard"])
    finds = {e["path"]: e for each in alike for e in each["losses"] if e["path"] not in known}
    if not (finds and rank["unscanned_shards"]):
        return rank
    more = {name: sum(each[name] for each in finds.values()) for name in _OF_A_FILE}
    totals = rank["totals"] | {name: rank["totals"][name] + more[name] for name in _OF_A_FILE}
    totals["lost_records_exact"] &= not any(each["uncounted_loss"] for each in finds.values())
    return rank | {
        "totals": totals,
        "losses": [*rank["losses"], *finds.values()],
        "dropped_records": rank["dropped_records"] + more["lost_records"] - more["stand_ins"],
        "restored_records": rank["restored_records"] + more["restored_records"],
    }


def _sources_of(rank: Facts) -> tuple[str, ...]:
    return tuple(sorted(each["source"] for each in rank.get("sources", [rank])))


def _dump(facts: Facts, stand_ins: Iterable[Facts], file: IO[str]) -> None:
    """The stand-ins, which may be millions, go one by one."""
    file.write(f'{json.dumps(facts, indent=1)[:-2]},\n "substitutions": [')
    for number, each in enumerate(stand_ins):
        file.write(f"{',' * bool(number)}\n  {json.dumps(each)}")
    file.write("\n ]\n}\n")
    file.flush()
