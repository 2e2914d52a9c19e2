"""A read-only mapping from very many paths to named tuples, kept as columns sorted by path.

A tuple for each of 100,000 files takes more memory than the daemon may use. So a tuple is made only
when it is asked for, and questions about all files are put to the columns.

Queries name fields by string, which mypy can't check. So they stay inside `index`, and other code
asks `Catalog`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress, islice, pairwise
from operator import ne
from typing import Any, NamedTuple, TypeVar

from .columns import Repeated, Texts, compact

T = TypeVar("T", bound=NamedTuple)

_AT_ONCE = 4096  # tuples, while a table is being made of them


class Table(Mapping[str, T]):
    def __init__(
        self, kind: type[T], paths: Sequence[str] = (), columns: Sequence[Sequence[Any]] = ()
    ) -> None:
        """`columns` has a sequence for each field of `kind`. A repeated path is a ValueError."""
        if not all(earlier < later for earlier, later in pairwise(paths)):
            places = {path: at for at, path in enumerate(paths)}
            if len(places) < len(paths):
                raise ValueError("a path has two rows")
            paths = sorted(places)
            order = [places[path] for path in paths]
            columns = [_picked(column, order) for column in columns]
        self._kind = kind
        self._paths = paths if isinstance(paths, Texts) else Texts(paths)
        self._columns = dict(zip(kind._fields, columns or [()] * len(kind._fields), strict=True))
        if "path" in self._columns:
            self._columns["path"] = self._paths

    @classmethod
    def of(cls, kind: type[T], items: Iterable[tuple[str, T]]) -> "Table[T]":
        """From paths with their tuples. Only a few of those are held at a time."""
        rest, paths = iter(items), Texts()
        parts: list[list[Sequence[Any]]] = [[] for _ in kind._fields]
        while some := dict(islice(rest, _AT_ONCE)):
            paths.extend(some)
            for part, column in zip(parts, zip(*some.values(), strict=True), strict=True):
                part.append(compact(column))
        return cls(kind, paths, [_joined(part) for part in parts])

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __contains__(self, path: Any) -> bool:
        return path in self._paths

    def __getitem__(self, path: str) -> T:
        if (at := self._paths.place(path)) is None:
            raise KeyError(path)
        return tuple.__new__(self._kind, [column[at] for column in self._columns.values()])

    def changed(self, put: Mapping[str, T], drop: Collection[str] = ()) -> "Table[T]":
        """A table that has what is `put`, and then lacks the paths to `drop`."""
        if not put and not any(path in self for path in drop):
            return self
        new = Table.of(self._kind, (item for item in put.items() if item[0] not in drop))
        kept = [at for at, path in enumerate(self) if path not in put and path not in drop]
        columns = [
            _joined([_picked(ours, kept), new._columns[field]])
            for field, ours in self._columns.items()
        ]
        return Table(self._kind, [*_picked(self._paths, kept), *new], columns)

    def every(self) -> Iterator[T]:
        """As `values`, but several times faster."""
        return map(partial(tuple.__new__, self._kind), zip(*self._columns.values(), strict=True))

    def column(self, field: str) -> Iterator[Any]:
        return iter(self._columns[field])

    def in_order(self, *fields: str) -> Iterator[Any]:
        """Each path with some of its fields."""
        return zip(self, *map(self.column, fields), strict=True)

    def passing(self, field: str, test: Callable[[Any], object] = bool) -> Iterator[str]:
        """The paths whose field passes a test. Each distinct value is tested once."""
        passes = set(filter(test, set(self.column(field))))
        return compress(self, map(passes.__contains__, self.column(field))) if passes else iter(())

    def where(self, field: str, test: Callable[[Any], object] = bool) -> set[str]:
        """As `passing`, for when few paths are expected."""
        return set(self.passing(field, test))

    def not_in(self, other: "Table[Any]") -> set[str]:
        return set() if self._paths == other._paths else set(self).difference(other)

    def unlike(self, other: "Table[Any]", field: str) -> set[str]:
        """The paths that the other table lacks, or has with another value in this field."""
        theirs = other.column(field)
        if self._paths != other._paths:
            theirs = map(dict(other.in_order(field)).get, self)
        return set(compress(self, map(ne, self.column(field), theirs)))


def _picked(column: Sequence[Any], places: list[int]) -> Sequence[Any]:
    if isinstance(column, Repeated):
        return Repeated(column.value, len(places))
    return compact(list(map(list(column).__getitem__, places)))


def _joined(parts: list[Sequence[Any]]) -> Sequence[Any]:
    return compact(list(chain.from_iterable(parts)))
