"""Read-only faces of stored data. They are made on demand, so a snapshot costs nothing to take."""

from collections.abc import Iterator, Mapping, Sequence
from functools import total_ordering
from operator import index as as_index
from typing import Any, NoReturn, overload
from weakref import WeakValueDictionary

from perdure.errors import PerdureError
from perdure.log import Journal, View
from perdure.plain import Json, to_plain
from perdure.state.fold import BLOCK, StateFold
from perdure.state.large import CONTAINERS, DICTS
from perdure.state.layout import COLD, HISTORY, Reference, Shape, below, kind_of
from perdure.state.patch import Stored, flat
from perdure.state.source import Source
from perdure.waiting import twin


class FrozenError(PerdureError, TypeError):
    """Something tried to change a snapshot, or a past entry of a history."""


class Face:
    """Shared by snapshots and drafts: `copy.deepcopy` and pickling give plain data."""

    __slots__ = ()

    def __deepcopy__(self, _: object) -> Json:
        return to_plain(self)

    def __reduce__(self) -> tuple[Any, ...]:
        value = to_plain(self)
        return type(value), (value,)


class DictFace(Face, Mapping[str, Any]):
    __slots__ = ()

    def copy(self) -> dict[str, Any]:
        """A plain dict with the same values."""
        return dict(self.items())

    def __copy__(self) -> dict[str, Any]:
        return self.copy()

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    aget = twin(get)


@total_ordering
class ListFace(Face, Sequence[Any]):
    __slots__ = ()

    def _item(self, index: int) -> Any:
        raise NotImplementedError

    def _items(self, indices: range) -> list[Any]:
        return list(map(self._item, indices))

    def _place(self, index: int) -> int:
        index, length = as_index(index), len(self)
        if not -length <= index < length:
            raise IndexError("list index out of range")
        return index % length

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._items(range(len(self))[index])
        return self._item(self._place(index))

    def copy(self) -> list[Any]:
        """A plain list with the same items."""
        return list(self)

    def __copy__(self) -> list[Any]:
        return list(self)

    def __plain__(self) -> Json:
        return list(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | ListFace):
            return NotImplemented
        return len(self) == len(other) and list(self) == list(other)

    def __lt__(self, other: object) -> bool:
        return list(self) < list(other) if isinstance(other, list | ListFace) else NotImplemented

    def __add__(self, other: Sequence[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Any]) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return list(self) * times

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return repr(list(self))


def _refuse(*_: object, **__: object) -> NoReturn:
    raise FrozenError(
        "A snapshot cannot be changed, and nor can a past entry of a history. Change the state "
        "in a transaction, or take a plain copy with perdure.to_plain()."
    )


class _Frozen:
    __slots__ = ("__weakref__", "_shape", "_source", "_stored")

    def __init__(self, stored: Stored, shape: Shape | None, source: Source) -> None:
        self._stored, self._shape, self._source = stored, shape, source

    def __len__(self) -> int:
        return len(self._stored)

    __setitem__ = __delitem__ = clear = pop = _refuse


class FrozenDict(_Frozen, DictFace):
    __slots__ = ()

    def __getitem__(self, key: str) -> Any:
        return frozen(self._stored[key], below(self._shape, key), self._source)

    def __contains__(self, key: object) -> bool:
        return key in self._stored

    def __iter__(self) -> Iterator[str]:
        keys: Iterator[str] = iter(self._stored)
        return keys

    def __reversed__(self) -> Iterator[str]:
        yield from reversed(self._stored)

    def __plain__(self) -> Json:
        return self.copy() if self._shape else flat(self._stored)

    def __repr__(self) -> str:
        def shown(key: str) -> str:
            is_cold = kind_of(self._stored[key], below(self._shape, key)) == COLD
            return f"{key!r}: {'<cold>' if is_cold else repr(self[key])}"

        return "{" + ", ".join(map(shown, self)) + "}"

    update = setdefault = popitem = __ior__ = _refuse


class FrozenList(_Frozen, ListFace):
    __slots__ = ()

    def _item(self, index: int) -> Any:
        return frozen(self._stored[index], below(self._shape, index), self._source)

    def __iter__(self) -> Iterator[Any]:
        shape = below(self._shape, 0)
        return (frozen(item, shape, self._source) for item in self._stored)

    append = extend = insert = remove = sort = reverse = __iadd__ = __imul__ = _refuse


class Snapshot(FrozenDict):
    """A state's document at one version: a mapping that is frozen at every depth."""

    __slots__ = ()

    def __init__(self, source: Source) -> None:
        super().__init__(source.fold.document, source.shape, source)

    @property
    def version(self) -> int:
        return self._source.fold.version


class History(ListFace):
    """A list that only grows. Its length is at hand, and entries are read when asked for."""

    __slots__ = ("_length", "_ref", "_source")

    def __init__(self, reference: Reference, source: Source) -> None:
        self._ref: str = reference["ref"]
        self._length: int = reference["length"]
        self._source = source

    def __len__(self) -> int:
        return self._length

    def _run(self, start: int, stop: int) -> Iterator[Any]:
        source = self._source
        return (frozen(entry, None, source) for entry in source.entries(self._ref, start, stop))

    def _item(self, index: int) -> Any:
        return next(self._run(index, index + 1))

    def _items(self, indices: range) -> list[Any]:
        if abs(indices.step) > BLOCK or not indices:
            return super()._items(indices)
        low, high = sorted((indices[0], indices[-1]))
        return list(self._run(low, high + 1))[:: indices.step]

    def __iter__(self) -> Iterator[Any]:
        return self._run(0, len(self))

    def __reversed__(self) -> Iterator[Any]:
        stop, count = len(self), 1
        while stop:
            yield from reversed(self[max(0, stop - count) : stop])
            stop, count = max(0, stop - count), min(4 * count, BLOCK)

    def tail(self, count: int) -> list[Any]:
        """The last `count` entries, oldest first."""
        return self[max(0, len(self) - count) :]

    def slice(self, start: int | None = None, stop: int | None = None) -> list[Any]:
        return self[start:stop]

    atail, aslice = twin(tail), twin(slice)

    def __repr__(self) -> str:
        return f"<history of {len(self):,}>"

    def append(self, entry: Any) -> None:
        _refuse()

    def extend(self, entries: Any) -> None:
        _refuse()

    def _only_grows(self, *_: object, **__: object) -> NoReturn:
        raise FrozenError("A history only grows: append to it, or extend it, in a transaction.")

    __setitem__ = __delitem__ = __imul__ = _only_grows
    clear = pop = insert = remove = sort = reverse = _only_grows


def frozen(stored: Stored, shape: Shape | None, source: Source) -> Any:
    if type(stored) not in CONTAINERS:
        return stored
    kind = kind_of(stored, shape)
    if kind == HISTORY:
        return History(stored, source)
    if kind == COLD:
        in_use, key = source.fold.loaded.in_use, (stored["ref"], stored["length"])
        value = in_use.get(key)
        if value is None:
            value = frozen(source.cold(stored).value, None, source)
            if isinstance(value, _Frozen) and stored["ref"] not in source.unwritten:
                in_use[key] = value
        return value
    return (FrozenDict if type(stored) in DICTS else FrozenList)(stored, shape, source)


_snapshots: WeakValueDictionary[object, Snapshot] = WeakValueDictionary()


def shared_snapshot(journal: Journal[StateFold], view: View[StateFold]) -> Snapshot:
    """The one snapshot of this view in the process, however often its store was opened."""
    loaded = view.fold.loaded
    seen, snapshot = loaded.latest
    if seen is not view:
        with journal.mutex:
            key = (view.stream.where, view.position)
            snapshot = _snapshots.setdefault(key, Snapshot(Source(journal, view)))
            loaded.latest = (view, snapshot)
    return snapshot  # type: ignore[no-any-return]
