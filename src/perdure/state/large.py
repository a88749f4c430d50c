"""Dicts and lists that are too long to copy for each change, so their versions share storage.

A copy may be changed until it is published. The original is never touched.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

LONG = 256  # up to this length, copying is faster than sharing
BUCKETS = 128

_GONE: Any = object()
_UNCHANGED = (0, _GONE)


class LargeDict(Mapping[str, Any]):
    """A plain dict, and the keys changed since, spread over buckets that are copied on write.

    A changed key maps to (rank, value). Rank 0 keeps its place in the plain dict; the others
    follow it in rising order.
    """

    __slots__ = ("_base", "_buckets", "_length", "_writes")

    _base: dict[str, Any]
    _buckets: list[dict[str, tuple[int, Any]]]
    _writes: int

    def __init__(self, original: "dict[str, Any] | LargeDict") -> None:
        self._length = len(original)
        if isinstance(original, LargeDict) and 8 * original._writes > self._length:
            original = original.whole()  # paid for by the writes since the last time
        if isinstance(original, LargeDict):
            self._base, self._writes = original._base, original._writes
            self._buckets = original._buckets.copy()
        else:
            self._base, self._writes, self._buckets = original, 0, [{}] * BUCKETS

    def __getitem__(self, key: str) -> Any:
        changed = self._buckets[hash(key) % BUCKETS].get(key)
        if changed is None:
            return self._base[key]
        if changed[1] is _GONE:
            raise KeyError(key)
        return changed[1]

    def __setitem__(self, key: str, value: Any) -> None:
        index, is_new = hash(key) % BUCKETS, key not in self
        bucket = self._buckets[index]
        self._writes += 1
        self._length += is_new - (value is _GONE)
        rank = self._writes if is_new or value is _GONE else bucket.get(key, _UNCHANGED)[0]
        self._buckets[index] = bucket | {key: (rank, value)}

    def __delitem__(self, key: str) -> None:
        self[key] = _GONE

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        yield from filter(self._is_in_place, self._base)
        yield from self._added()

    def __reversed__(self) -> Iterator[str]:
        yield from reversed(self._added())
        yield from filter(self._is_in_place, reversed(self._base))

    def _is_in_place(self, key: str) -> bool:
        return not self._buckets[hash(key) % BUCKETS].get(key, _UNCHANGED)[0]

    def _changes(self) -> Iterator[tuple[str, tuple[int, Any]]]:
        return chain.from_iterable(map(dict.items, self._buckets))

    def _added(self) -> list[str]:
        ranked = [
            (rank, key) for key, (rank, item) in self._changes() if rank and item is not _GONE
        ]
        return [key for _, key in sorted(ranked)]

    def whole(self) -> dict[str, Any]:
        fields = self._base.copy()
        for key, (rank, value) in self._changes():
            if rank:
                fields.pop(key, None)
            else:
                fields[key] = value
        fields.update((key, self[key]) for key in self._added())
        return fields


class LargeList:
    """A list in chunks, which a splice replaces and never changes."""

    __slots__ = ("_ends", "chunks")

    chunks: list[Sequence[Any]]

    def __init__(self, original: "Sequence[Any] | LargeList") -> None:
        self.chunks = original.chunks.copy() if isinstance(original, LargeList) else _cut(original)
        self._ends = list(accumulate(map(len, self.chunks)))

    def __getitem__(self, index: int) -> Any:
        chunk = bisect_right(self._ends, index)
        return self.chunks[chunk][index - self._ends[chunk]]

    def __setitem__(self, index: int, value: Any) -> None:
        self.splice(index, index + 1, [value])

    def __len__(self) -> int:
        return self._ends[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.chunks)

    def splice(self, start: int, stop: int, items: Iterable[Any]) -> None:
        chunks, ends = self.chunks, self._ends
        first = min(bisect_right(ends, start), len(chunks) - 1)
        last = max(first, bisect_left(ends, stop))
        begins, last_begins = ends[first] - len(chunks[first]), ends[last] - len(chunks[last])
        joined = [*chunks[first][: start - begins], *items, *chunks[last][stop - last_begins :]]
        chunks[first : last + 1] = _cut(joined) if joined or last - first + 1 == len(chunks) else []
        ends[first:] = list(accumulate(map(len, chunks[first:]), initial=begins))[1:]

    def whole(self) -> list[Any]:
        return list(self)


def _cut(items: Sequence[Any]) -> list[Sequence[Any]]:
    if len(items) <= 2 * LONG:
        return [items]
    return [items[start : start + LONG] for start in range(0, len(items), LONG)]


DICTS = frozenset({dict, LargeDict})
LISTS = frozenset({list, LargeList})
CONTAINERS = DICTS | LISTS
