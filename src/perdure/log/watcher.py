"""Notices other processes' commits. One thread polls, so that writers pay nothing for it."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import sleep
from typing import TYPE_CHECKING, Any

from perdure.errors import PerdureError
from perdure.log.contract import Position, Stream

if TYPE_CHECKING:
    from perdure.log.journal import Journal

POLL_SECONDS = 0.025


class Watcher:
    def __init__(
        self, moved: Callable[[Sequence[tuple[Stream, Position | None]]], Sequence[bool]]
    ) -> None:
        self._moved = moved
        self._journals: set[Journal[Any]] = set()
        self._mutex = threading.Lock()
        self._running = False

    def add(self, journal: "Journal[Any]") -> None:
        with self._mutex:
            self._journals.add(journal)
            if not self._running:
                threading.Thread(target=self._poll, name="perdure-watcher", daemon=True).start()
                self._running = True

    def remove(self, journal: "Journal[Any]") -> None:
        with self._mutex:
            self._journals.discard(journal)

    def stop(self) -> None:
        with self._mutex:
            self._journals.clear()

    def _poll(self) -> None:
        while True:
            sleep(POLL_SECONDS * (1 + len(self._journals) / 250))
            with self._mutex:
                journals = list(self._journals)
                if not journals:
                    self._running = False
                    return
            try:
                self._refresh(journals)
            except Exception:  # a listener's fault, which must not stop the others' news
                sys.excepthook(*sys.exc_info())

    def _refresh(self, journals: list["Journal[Any]"]) -> None:
        # Storage errors are left for whoever next uses the stream, who can report them.
        with suppress(PerdureError):
            moved = self._moved([(each.stream, each.view.position) for each in journals])
            for journal, has_moved in zip(journals, moved, strict=True):
                if has_moved:
                    with suppress(PerdureError):
                        journal.read()
