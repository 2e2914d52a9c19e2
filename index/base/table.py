"""A named tuple for each of very many paths, kept as columns that are sorted by path.

Making, hashing and visiting a tuple for every file costs several times what its `stat` does. So a
row is made only when it is asked for, and questions about all rows are put to the columns. Those
never change, and copies share them: a row that is set later lies over them.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import chain, compress, islice
from operator import itemgetter, lt, ne
from typing import Any, NamedTuple, TypeVar

Row = TypeVar("Row", bound=NamedTuple)

_MOST_LATER = 2000  # past that, `update` makes new columns


class Table(Mapping[str, Row]):
    def __init__(
        self, row: type[Row], paths: Sequence[str] = (), columns: Sequence[Sequence[Any]] = ()
    ) -> None:
        """`columns` has a sequence for each field of `row`. Raises ValueError if a path repeats."""
        if not _ascending(paths):
            order = sorted(range(len(paths)), key=paths.__getitem__)
            paths, *columns = (compact([each[at] for at in order]) for each in (paths, *columns))
            if not _ascending(paths):
                raise ValueError("a path has two rows")
        self._row = row
        self._paths = paths
        self._columns = columns or [[] for _ in row._fields]
        self._later: dict[str, Row] = {}
        self._added: list[str] = []  # those of the later paths that are not in the columns

    def __len__(self) -> int:
        return len(self._paths) + len(self._added)

    def __iter__(self) -> Iterator[str]:
        return chain(self._paths, self._added)

    def __contains__(self, path: Any) -> bool:
        return path in self._later or self._place(path) is not None

    def __getitem__(self, path: str) -> Row:
        if row := self._later.get(path):
            return row
        if (at := self._place(path)) is None:
            raise KeyError(path)
        return tuple.__new__(self._row, map(itemgetter(at), self._columns))

    def __setitem__(self, path: str, row: Row) -> None:
        if path not in self:
            self._added.append(path)
        self._later[path] = row

    def update(self, rows: Mapping[str, Row]) -> None:
        for path, row in rows.items():
            self[path] = row
        if len(self._later) > _MOST_LATER:
            vars(self).update(vars(self._rebuilt([True] * len(self))))

    def rows(self, paths: Iterable[str]) -> list[Row]:
        """Sorted by path."""
        return [self[path] for path in sorted(paths)]

    def every(self) -> Iterator[Row]:
        """As `values`, but several times faster."""
        return map(partial(tuple.__new__, self._row), self.scan(*self._row._fields))

    def column(self, field: str) -> Sequence[Any]:
        """One field of every row, in the order of iteration."""
        number = self._row._fields.index(field)
        if not (later := self._later.copy()):
            return self._columns[number]
        values = [*self._columns[number], *(later.pop(path)[number] for path in self._added)]
        for path, row in later.items():
            values[bisect_left(self._paths, path)] = row[number]
        return values

    def scan(self, *fields: str) -> Iterator[tuple[Any, ...]]:
        return zip(*map(self.column, fields), strict=True)

    def where(self, field: str, test: Callable[[Any], object] = bool) -> set[str]:
        """The paths whose field passes a test. Each distinct value is tested once."""
        values = self.column(field)
        passing = set(filter(test, set(values)))
        return set(compress(self, map(passing.__contains__, values))) if passing else set()

    def not_in(self, other: "Table[Any]") -> set[str]:
        return set() if self._aligned_with(other) else set(self).difference(other)

    def unlike(self, other: "Table[Any]", field: str) -> set[str]:
        """The paths that the other table lacks, or has with another value in this field."""
        theirs: Iterable[Any] = other.column(field)
        if not self._aligned_with(other):
            theirs = map(dict(zip(other, theirs, strict=True)).get, self)
        return set(compress(self, map(ne, self.column(field), theirs)))

    def without(self, paths: Collection[str] = ()) -> "Table[Row]":
        """A copy, less these paths."""
        if paths:
            return self._rebuilt([path not in paths for path in self])
        twin = copy(self)
        twin._later, twin._added = self._later.copy(), self._added.copy()
        return twin

    def _rebuilt(self, kept: list[bool]) -> "Table[Row]":
        columns = [compact(list(compress(self.column(f), kept))) for f in self._row._fields]
        return Table(self._row, list(compress(self, kept)), columns)

    def _place(self, path: str) -> int | None:
        at = bisect_left(self._paths, path)
        return at if at < len(self._paths) and self._paths[at] == path else None

    def _aligned_with(self, other: "Table[Any]") -> bool:
        return (self._paths, self._added) == (other._paths, other._added)


def compact(values: Sequence[Any]) -> Any:
    """Whole numbers as an array, if they fit in one."""
    with suppress(OverflowError):  # a time in the 23rd century, say
        if values and type(values[0]) is int:
            return array("q", values)
    return values


def _ascending(paths: Sequence[str]) -> bool:
    return all(map(lt, paths, islice(paths, 1, None)))
