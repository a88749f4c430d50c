"""What a back end provides for a whole store, and the journals that it shares."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from perdure.ids import checked_id
from perdure.log.contract import F, Kind, Position, Query, Stream, Summary
from perdure.log.journal import Journal
from perdure.log.watcher import Watcher
from perdure.waiting.threads import after_fork

WARM_JOURNALS = 256

_logs: WeakSet["Log"] = WeakSet()


class Log(ABC):
    location: str  # for messages, so it holds no password

    def __init__(self) -> None:
        self._journals: WeakValueDictionary[tuple[str, str], Journal[Any]] = WeakValueDictionary()
        self._warm: OrderedDict[tuple[str, str], Journal[Any]] = OrderedDict()
        self._mutex = threading.Lock()
        self.watcher = Watcher(self.moved)
        _logs.add(self)

    def journal(self, kind: Kind[F], id: str) -> Journal[F]:
        """The one journal of this stream. It lives while it is in use or was used lately."""
        key = (kind.name, checked_id(id))
        with self._mutex:
            journal = self._journals.get(key)
            if journal is None:
                journal = self._journals[key] = Journal(self, kind, self.stream(kind, id))
            self._warm[key] = journal
            self._warm.move_to_end(key)
            if len(self._warm) > WARM_JOURNALS:
                self._warm.popitem(last=False)
        return journal

    @abstractmethod
    def stream(self, kind: Kind[Any], id: str) -> Stream:
        """Touches no storage."""

    @abstractmethod
    def summaries(self, kind: Kind[Any], query: Query) -> list[Summary]:
        """List streams without reading those that have not changed."""

    @abstractmethod
    def due(self, kind: Kind[Any], now: int) -> list[Summary]:
        """The streams due by `now`, earliest first, leased or not. No crash can hide one.

        The cost does not grow with the number of streams that are never due.
        """

    @abstractmethod
    def moved(self, seen: Sequence[tuple[Stream, Position | None]]) -> Sequence[bool]:
        """For each stream, cheaply: might it have changed since that position?"""

    @abstractmethod
    def exists(self) -> bool:
        """Whether the store has been created, which its first write does."""

    @abstractmethod
    def stamps(self, kind: Kind[Any]) -> dict[str, str]:
        """Each stream's `stamp`, by its id."""

    def cache_secret(self) -> bytes:
        """Where an erasure cannot remove the file of `cache_path`, this changes instead."""
        return b""

    def cache_path(self, name: str) -> str | None:
        """A private local file for a cache of the whole store, or None if none can be kept.

        Replacing or deleting a stream removes it, since it may hold that stream's text.
        """
        return None

    def close(self) -> None:
        """Let go of files, connections and leases. They are opened again on further use."""
        self.watcher.stop()
        with self._mutex:
            self._warm.clear()

    def forked(self) -> None:
        """In a new child process, which has none of the threads that may have held these."""
        self._mutex = threading.Lock()
        self.watcher = Watcher(self.moved)
        for journal in self._journals.values():
            journal.mutex, journal.listeners = threading.RLock(), ()


def _reset_in_child() -> None:
    for log in _logs:
        log.forked()


after_fork(_reset_in_child)
