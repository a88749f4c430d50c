"""Tells a listener of each commit, in order, away from the writers' path."""

import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from perdure.errors import PerdureError
from perdure.ids import now_ms
from perdure.log import Journal, Moved, View
from perdure.state.fold import StateFold
from perdure.state.source import is_rewrite
from perdure.state.versions import Change, changes_from, last_seq_of
from perdure.waiting import Bell, Wait, Work, block, call, wait

RETRY_SECONDS = 1
STOP_PATIENCE_SECONDS = 5

_listening: ContextVar["Feed | None"] = ContextVar("perdure_listening", default=None)


class Feed:
    def __init__(self, journal: Journal[StateFold], listener: Callable[[Change], Any]) -> None:
        self._journal, self._listener = journal, listener
        self._bell = Bell()
        self._is_stopped = self._is_silenced = False
        with journal.mutex:
            self._heard = self._newest = journal.read()
            self._unwatch = journal.watch(self._moved)
        self._version = self._heard.fold.version

    def _moved(self, view: View[StateFold]) -> None:
        if not self._is_stopped:
            self._newest = view
            self._bell.ring()

    def run(self) -> Work[None]:
        _listening.set(self)
        try:
            while True:
                self._bell.rung = False
                is_last, view, delay = self._is_stopped, self._newest, None
                try:
                    yield from self._tell(view)
                except PerdureError as error:
                    delay = RETRY_SECONDS
                    if not isinstance(error, Moved):
                        _report("The changes of %s could not be read.", view)
                if is_last:
                    return
                yield Wait((), delay, self._bell)
        finally:
            self._unwatch()

    def _tell(self, view: View[StateFold]) -> Work[None]:
        for change in self._news(view):
            if self._is_silenced:
                return
            self._version = change.version
            try:
                yield from call(self._listener, change)
            except Exception:
                _report("A listener to %s raised an exception.", view)
        self._heard, self._version = view, view.fold.version

    def _news(self, view: View[StateFold]) -> Iterator[Change]:
        heard, fold = self._heard, view.fold
        if view is heard:
            return
        if heard.position and fold.loaded is heard.fold.loaded:
            changes = changes_from(view, heard.seq + 1)
        elif heard.position is None or is_rewrite(heard, view):
            is_gap = fold.oldest > self._version or fold.lost > heard.fold.lost
            if view.position and (is_gap or (heard.position is None and not fold.version)):
                version = fold.version if fold.lost else fold.oldest
                yield Change(version, ("",), fold.updated)
            changes = changes_from(view, last_seq_of(view, self._version) + 1)
        else:
            yield Change(fold.version, ("",), now_ms())
            return
        yield from (change for change in changes if change.version > self._version)

    def stop(self) -> None:
        """The commits already seen are still told, unless it is the listener that stops."""
        self._is_silenced = self._is_silenced or _listening.get() is self
        self._is_stopped = True
        self._bell.ring()

    def start_task(self) -> Callable[[], None]:
        import asyncio

        asyncio.create_task(wait(self.run()))  # noqa: RUF006 (`wait` keeps it alive)
        return self.stop

    def start_thread(self) -> Callable[[], None]:
        work = self.run()
        thread = threading.Thread(target=block, args=(work,), name="perdure-feed", daemon=True)
        thread.start()

        def stop() -> None:
            self.stop()
            if _listening.get() is None:
                thread.join(STOP_PATIENCE_SECONDS)

        return stop


def _report(message: str, view: View[StateFold]) -> None:
    import logging

    logging.getLogger("perdure").exception(message, view.stream.where)
