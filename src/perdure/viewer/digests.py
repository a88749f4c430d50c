"""What only a whole log can tell. It is read once, and from then on only as it grows."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Self

from perdure.log import Journal, Record, View


class Digest:
    def add(self, record: Record) -> None:
        raise NotImplementedError

    @classmethod
    @contextmanager
    def of(cls, journal: Journal[Any]) -> Iterator[tuple[Self, View[Any]]]:
        """The digest as of the view that comes with it, for this thread alone."""
        slot = _slot(cls.__name__, journal)
        with slot.mutex:
            view = journal.read()
            generation = view.position.generation if view.position else None
            if slot.digest is None or slot.generation != generation or slot.seq > view.seq:
                slot.digest, slot.generation, slot.seq = cls(), generation, 0
            for record in view.records(slot.seq + 1):
                slot.digest.add(record)
                slot.seq += 1
            yield slot.digest, view


class _Slot:
    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.digest: Any = None
        self.generation: str | None = None
        self.seq = 0


@lru_cache(8)
def _slot(digest: str, journal: Journal[Any]) -> _Slot:
    return _Slot()
