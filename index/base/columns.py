"""Sequences that hold very many values in little memory. They are the columns of a `Table`."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from operator import countOf
from typing import Any

_CHUNK = 64  # texts


class Texts(Sequence[str]):  # noqa: PLW1641
    """Paths or names, joined by NULs a few dozen at a time.

    A string of its own costs each some 60 bytes more, and makes it hard for Python to give memory
    back. The searching methods need the texts to be sorted.
    """

    __slots__ = ("_chunks", "_length")

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._chunks: list[str] = []
        self._length = 0
        self.extend(texts)

    def extend(self, texts: Iterable[str]) -> None:
        """Only for whoever is still making it. A text with a NUL is a ValueError."""
        rest = iter(texts)
        if unfilled := self._length % _CHUNK:
            rest = chain(self._chunks.pop().split("\0"), rest)
            self._length -= unfilled
        while some := list(islice(rest, _CHUNK)):
            if (chunk := "\0".join(some)).count("\0") >= len(some):
                raise ValueError("a path has a NUL")
            self._chunks.append(chunk)
            self._length += len(some)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(chunk.split("\0") for chunk in self._chunks)

    def __getitem__(self, at: Any) -> Any:
        number, within = divmod(range(self._length)[at], _CHUNK)
        return self._chunks[number].split("\0")[within]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Texts) and self._chunks == other._chunks

    def __contains__(self, text: Any) -> bool:
        return self.place(text) is not None

    def place(self, text: str) -> int | None:
        # The last chunk that starts with this text or an earlier one. A NUL sorts before all else.
        number = bisect_left(self._chunks, text + "\1") - 1
        if number < 0 or "\0" in text:
            return None
        chunk = self._chunks[number]
        if (at := f"\0{chunk}\0".find(f"\0{text}\0")) < 0:
            return None
        return number * _CHUNK + chunk.count("\0", 0, at)


class Repeated(Sequence[Any]):
    """One value many times, as most fields have it."""

    def __init__(self, value: object, length: int) -> None:
        self.value = value
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return repeat(self.value, self._length)

    def __getitem__(self, at: Any) -> Any:
        return self.value


def compact(values: Sequence[Any]) -> Sequence[Any]:
    """The values in the smallest form that holds them."""
    if not values:
        return values
    if values[0] == values[-1] and countOf(values, values[0]) == len(values):
        return Repeated(values[0], len(values))
    if type(values[0]) is str:
        # Equal texts become one object. Scattered copies would keep the memory of all their rows.
        firsts: dict[str, str] = {}
        return [firsts.setdefault(text, text) for text in values]
    for code in "BIq" if type(values[0]) is int else "":
        with suppress(OverflowError):  # even the last is too small for a time in the 23rd century
            return array(code, values)
    return values
