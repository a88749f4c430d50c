"""A mapping that is cheap to copy, for what a fold may hold many of."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Self, TypeVar

V = TypeVar("V")


class Layered(MutableMapping[str, V]):
    """Copies share `_old`, which never changes. In `_new`, None marks a key that was removed."""

    __slots__ = ("_new", "_old", "_owned")

    def __init__(self, items: dict[str, V] | None = None) -> None:
        self._old: dict[str, V] = items or {}
        self._new: dict[str, V | None] = {}
        self._owned: dict[str, V] = {}  # the values that no copy shares

    def copy(self) -> Self:
        other = object.__new__(type(self))
        if (size := len(self._new)) > 16 and size * size > len(self._old):  # balances both costs
            other._old, other._new = self.whole(), {}
        else:
            other._old, other._new = self._old, self._new.copy()
        self._owned, other._owned = {}, {}
        return other

    def own(self, key: str, copy: Callable[[V], V]) -> V:
        """The value, to change in place. It is copied once, however many changes follow."""
        if key not in self._owned:
            self._owned[key] = self._new[key] = copy(self[key])
        return self._owned[key]

    def whole(self) -> dict[str, V]:
        merged: dict[str, Any] = self._old | self._new
        for key, value in self._new.items():
            if value is None:
                del merged[key]
        return merged

    def get(self, key: str, default: Any = None) -> Any:
        value = self._new[key] if key in self._new else self._old.get(key)
        return default if value is None else value

    def __getitem__(self, key: str) -> V:
        value = self._new[key] if key in self._new else self._old[key]
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: V) -> None:
        self._new[key] = value

    def __delitem__(self, key: str) -> None:
        self[key]
        self._new[key] = None

    def __iter__(self) -> Iterator[str]:
        return iter(self.whole())

    def __len__(self) -> int:
        return len(self.whole())

    def __repr__(self) -> str:
        return repr(self.whole())
