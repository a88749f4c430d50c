"""Dicts and lists that note their changes and leave the stored data alone.

They hold what is assigned to them by reference, as plain ones do. It is checked and copied at
the commit, so aliases, moves and later changes all come out as they would in plain Python.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from contextvars import ContextVar
from itertools import chain, count, filterfalse, islice
from typing import Any, NamedTuple, Self

from perdure.errors import ConflictError, InvalidValueError
from perdure.plain import Json, to_plain
from perdure.state.large import CONTAINERS, DICTS, LargeList
from perdure.state.layout import COLD, HISTORY, Reference, Shape, below, kind_of
from perdure.state.patch import Stored
from perdure.state.snapshot import DictFace, FrozenDict, FrozenList, History, ListFace, Snapshot
from perdure.state.source import Source

committing: ContextVar["Editing | None"] = ContextVar("perdure_committing", default=None)
_moments = count()


class Editing:
    """What the parts of one draft share."""

    __slots__ = ("_began", "_ended", "is_open", "source")

    def __init__(self, source: Source) -> None:
        self.source, self.is_open = source, True
        self._began = self._ended = next(_moments)

    def close(self) -> None:
        self.is_open, self._ended = False, next(_moments)

    def check(self) -> None:
        if self.is_open:
            return
        # A draft that was open beside this one may hold parts of it, which its commit must copy.
        other = committing.get()  # Ctrl-C may have left one there that has ended since
        if other is None or not other.is_open or other._began > self._ended:
            raise ConflictError(
                "This draft's transaction has ended. Read the state or begin another transaction. "
                "To keep a part of a draft, copy it inside the block with perdure.to_plain()."
            )

    def opened(self, stored: Stored, shape: Shape | None) -> Any:
        kind, reference = kind_of(stored, shape), None
        if kind == HISTORY:
            return DraftHistory(stored, self)
        if kind == COLD:
            reference, stored, shape = stored, self.source.cold(stored).value, None
        if type(stored) not in CONTAINERS:
            return stored
        return (DraftDict if type(stored) in DICTS else DraftList)(stored, shape, self, reference)


class Untouched(NamedTuple):
    """A stored part that the draft's user never looked at."""

    stored: Stored
    shape: Shape | None


class DraftPart:
    """`_children` are the stored containers handed out so far, by their stored key or index."""

    __slots__ = ("_base", "_children", "_cold", "_editing", "_shape")

    def __init__(
        self, base: Stored, shape: Shape | None, editing: Editing, cold: Reference | None
    ) -> None:
        self._base, self._shape, self._editing, self._cold = base, shape, editing, cold
        self._children: dict[Any, Any] = {}

    def _kept(self, key: str | int) -> Any:
        stored = self._base[key]
        if type(stored) not in CONTAINERS:
            return stored
        if key not in self._children:
            self._children[key] = self._editing.opened(stored, below(self._shape, key))
        return self._children[key]

    def _unopened(self, key: str | int) -> Any:
        if key in self._children:
            return self._children[key]
        return Untouched(self._base[key], below(self._shape, key))

    def _is_child(self, key: str | int, value: Any) -> bool:
        return value is not None and self._children.get(key) is value


def _thawed(value: Any) -> Any:
    """A part of a snapshot can be changed once it is in a draft."""
    return to_plain(value) if type(value) in _FROZEN else value


_FROZEN = frozenset({Snapshot, FrozenDict, FrozenList, History})


class DraftDict(DraftPart, DictFace, MutableMapping[str, Any]):
    """A key that was dropped and set again is in `_dropped` and `_added`, so it comes last."""

    __slots__ = ("_added", "_dropped", "_replaced", "_unpopped")

    def __init__(
        self, base: Stored, shape: Shape | None, editing: Editing, cold: Reference | None = None
    ) -> None:
        DraftPart.__init__(self, base, shape, editing, cold)
        self._replaced: dict[str, Any] = {}
        self._added: dict[str, Any] = {}
        self._dropped: dict[str, None] = {}
        self._unpopped: Iterator[str] | None = None  # the stored keys, from the last one back

    def __getitem__(self, key: str) -> Any:
        self._editing.check()
        if key in self._added:
            return self._added[key]
        if key in self._replaced:
            return self._replaced[key]
        if key in self._dropped:
            raise KeyError(key)
        return self._kept(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._editing.check()
        if type(key) is not str:
            if not isinstance(key, str):
                raise InvalidValueError(f"The key {key!r} cannot be stored: keys must be text.")
            key = str.__str__(key)
        if key in self._dropped or key not in self._base:
            self._added[key] = _thawed(value)
        elif self._is_child(key, value):
            self._replaced.pop(key, None)
        else:
            self._replaced[key] = _thawed(value)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        if key in self._added:
            del self._added[key]
        else:
            self._replaced.pop(key, None)
            self._dropped[key] = None

    def __contains__(self, key: object) -> bool:
        self._editing.check()
        return key in self._added or (key in self._base and key not in self._dropped)

    def __len__(self) -> int:
        self._editing.check()
        return len(self._base) - len(self._dropped) + len(self._added)

    def __iter__(self) -> Iterator[str]:
        self._editing.check()
        return chain(filterfalse(self._dropped.__contains__, self._base), iter(self._added))

    def __reversed__(self) -> Iterator[str]:
        self._editing.check()
        kept = filterfalse(self._dropped.__contains__, reversed(self._base))
        return chain(reversed(self._added), kept)

    def __ior__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        self.update(other)
        return self

    def popitem(self) -> tuple[str, Any]:
        self._editing.check()
        if self._added:
            return self._added.popitem()
        keys, self._unpopped = self._unpopped or reversed(self._base), None  # `pop` may raise
        for key in filterfalse(self._dropped.__contains__, keys):
            value, self._unpopped = self.pop(key), keys
            return key, value
        raise KeyError("popitem(): dictionary is empty")

    def clear(self) -> None:
        self._editing.check()
        self._replaced, self._added, self._dropped = {}, {}, dict.fromkeys(self._base)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for key in self:
            is_assigned = key in self._added or key in self._replaced
            yield key, self[key] if is_assigned else self._unopened(key)

    def __plain__(self) -> Json:
        return self.copy()

    def __repr__(self) -> str:
        return repr(self.copy()) if self._editing.is_open else "<ended draft>"


class DraftList(DraftPart, ListFace, MutableSequence[Any]):
    """Each of `_slots` is an index into the stored list, or a new value in a tuple of one."""

    __slots__ = ("_slots",)

    def __init__(
        self, base: Stored, shape: Shape | None, editing: Editing, cold: Reference | None = None
    ) -> None:
        DraftPart.__init__(self, base, shape, editing, cold)
        self._slots = LargeList(range(len(base)))

    def __len__(self) -> int:
        self._editing.check()
        return len(self._slots)

    def _item(self, index: int) -> Any:
        slot = self._slots[index]
        return self._kept(slot) if type(slot) is int else slot[0]

    def _splice(self, start: int, stop: int, values: Iterable[Any]) -> None:
        self._slots.splice(start, max(start, stop), [(_thawed(value),) for value in values])

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, slice):
            place = self._place(index)
            slot = self._slots[place]
            if type(slot) is not int or not self._is_child(slot, value):
                self._splice(place, place + 1, [value])
            return
        values, places = list(value), range(len(self))[index]
        if places.step == 1:
            self._splice(places.start, places.stop, values)
            return
        if len(values) != len(places):
            raise ValueError(f"cannot assign {len(values)} items to a slice of {len(places)}")
        for place, item in zip(places, values, strict=True):
            self[place] = item

    def __delitem__(self, index: Any) -> None:
        if not isinstance(index, slice):
            place = self._place(index)
            self._splice(place, place + 1, ())
        elif (places := range(len(self))[index]).step == 1:
            self._splice(places.start, places.stop, ())
        else:
            for place in sorted(places, reverse=True):
                del self[place]

    def insert(self, index: int, value: Any) -> None:
        self[index:index] = [value]

    def extend(self, values: Iterable[Any]) -> None:
        self[len(self) :] = values

    def clear(self) -> None:
        del self[:]

    def reverse(self) -> None:
        self[:] = self[::-1]

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self[:] = sorted(self, key=key, reverse=reverse)

    def __imul__(self, times: int) -> Self:  # type: ignore[override]
        self[:] = self * times
        return self

    def _parts(self) -> Iterator[tuple[int, Any]]:
        for index, slot in enumerate(self._slots):
            yield index, self._unopened(slot) if type(slot) is int else slot[0]


class DraftHistory(History):
    """`_written` is where its entries, the new ones included, are to be found after the commit."""

    __slots__ = ("_appended", "_editing", "_reference", "_written")

    def __init__(self, reference: Reference, editing: Editing) -> None:
        super().__init__(reference, editing.source)
        self._reference, self._editing = reference, editing
        self._appended: list[Any] = []
        self._written: Reference | None = None

    def __len__(self) -> int:
        self._editing.check()
        return self._length + len(self._appended)

    def _run(self, start: int, stop: int) -> Iterator[Any]:
        old = self._length
        new = islice(self._appended, max(0, start - old), max(0, stop - old))
        return chain(super()._run(start, min(stop, old)), new)

    def append(self, entry: Any) -> None:
        self.extend([entry])

    def extend(self, entries: Iterable[Any]) -> None:
        self._editing.check()
        self._appended += list(entries)

    def __iadd__(self, entries: Iterable[Any]) -> Self:  # type: ignore[override]
        self.extend(entries)
        return self
