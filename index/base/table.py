"""A read-only mapping from very many paths to named tuples, kept as columns sorted by path.

A tuple for each of 100,000 files costs more time than their `stat` calls, and more memory than the
daemon may use. So a tuple is made only when it is asked for, and questions about all files are put
to the columns. Columns never change. A changed table shares them with the original, and holds its
few new tuples in an overlay, so that changing one file costs little.

Queries name fields by string, which mypy can't check. So they stay inside `index`, and other code
asks `Catalog`.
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

T = TypeVar("T", bound=NamedTuple)

_LARGEST_OVERLAY = 2000  # past that, the overlay is merged into new columns


class Table(Mapping[str, T]):
    def __init__(
        self, kind: type[T], paths: Sequence[str] = (), columns: Sequence[Sequence[Any]] = ()
    ) -> None:
        """`columns` has a sequence for each field of `kind`. A repeated path is a ValueError."""
        if not _ascending(paths):
            order = sorted(range(len(paths)), key=paths.__getitem__)
            paths, *columns = (compact([each[at] for at in order]) for each in (paths, *columns))
            if not _ascending(paths):
                raise ValueError("a path has two rows")
        self._kind = kind
        self._paths = paths
        self._columns = columns or [[] for _ in kind._fields]
        self._overlay: dict[str, T] = {}
        self._added: list[str] = []  # the overlay's paths that are not in the columns

    def __len__(self) -> int:
        return len(self._paths) + len(self._added)

    def __iter__(self) -> Iterator[str]:
        return chain(self._paths, self._added)

    def __contains__(self, path: Any) -> bool:
        return path in self._overlay or self._place(path) is not None

    def __getitem__(self, path: str) -> T:
        if found := self._overlay.get(path):
            return found
        if (at := self._place(path)) is None:
            raise KeyError(path)
        return tuple.__new__(self._kind, map(itemgetter(at), self._columns))

    def changed(self, put: Mapping[str, T], drop: Collection[str] = ()) -> "Table[T]":
        """A table that has what is `put`, and then lacks the paths to `drop`."""
        twin = copy(self)
        twin._overlay = {**self._overlay, **put}
        twin._added = self._added + [path for path in put if path not in self]
        if len(twin._overlay) <= _LARGEST_OVERLAY and not any(path in twin for path in drop):
            return twin
        kept = [path not in drop for path in twin]
        columns = [compact(list(compress(twin.column(f), kept))) for f in self._kind._fields]
        return Table(self._kind, list(compress(twin, kept)), columns)

    def every(self) -> Iterator[T]:
        """As `values`, but several times faster."""
        columns = map(self.column, self._kind._fields)
        return map(partial(tuple.__new__, self._kind), zip(*columns, strict=True))

    def column(self, field: str) -> Sequence[Any]:
        """One field of every path, in the order of iteration."""
        number = self._kind._fields.index(field)
        if not (overlay := self._overlay.copy()):
            return self._columns[number]
        values = [*self._columns[number], *(overlay.pop(path)[number] for path in self._added)]
        for path, replaced in overlay.items():
            values[bisect_left(self._paths, path)] = replaced[number]
        return values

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

    def _place(self, path: str) -> int | None:
        at = bisect_left(self._paths, path)
        return at if at < len(self._paths) and self._paths[at] == path else None

    def _aligned_with(self, other: "Table[Any]") -> bool:
        return (self._paths, self._added) == (other._paths, other._added)


def compact(values: Sequence[Any]) -> Any:
    """Whole numbers as an array of bytes or else of words, if they fit in one."""
    if values and type(values[0]) is int:
        with suppress(ValueError):
            return array("B", bytes(values))
        with suppress(OverflowError):  # a time in the 23rd century, say
            return array("q", values)
    return values


def _ascending(paths: Sequence[str]) -> bool:
    return all(map(lt, paths, islice(paths, 1, None)))
